"""Delivers the queued messages to each receiver in order, and retries. No receiver waits for another."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import timedelta

import structlog

from coordinator.config.settings import Settings
from coordinator.core.backoff import Backoff
from coordinator.core.errors import CoordinatorError, UsageError
from coordinator.core.models import Reason
from coordinator.core.scheduler import Clock
from coordinator.core.tasks import task_group, wait_for_event
from coordinator.core.timeouts import Timeouts
from coordinator.status.metrics import Metrics
from coordinator.status.notifications.models import Announced, Message, Queued, State
from coordinator.status.notifications.receivers import Receiver, read_receivers, send

log = structlog.get_logger()

MAX_QUEUED = 20
MAX_AGE = timedelta(hours=24)
_SLOWEST_RETRY = 300.0


@dataclass
class _Progress:
    """How sending to one receiver goes."""

    receiver: Receiver
    checked: bool = False  # Whether Apprise has seen the URL.
    busy: bool = False
    error: CoordinatorError | None = None
    failed_attempts: int = 0
    retry_at: float = 0.0  # In the event loop's time.

    @property
    def invalid(self) -> bool:
        return isinstance(self.error, UsageError)


class Outbox:
    """Sends the messages in `state.outbox` while `run` runs. `on_change` is awaited after each delivery."""

    def __init__(
        self,
        settings: Settings,
        state: State,
        on_change: Callable[[], Awaitable[None]],
        metrics: Metrics,
        timeouts: Timeouts,
        clock: Clock,
    ) -> None:
        self._settings, self._state, self._on_change = settings, state, on_change
        self._timeouts, self._clock = timeouts, clock
        self._receivers: dict[str, _Progress] = {}
        self._unreadable: UsageError | None = None
        self._wake, self._idle = asyncio.Event(), asyncio.Event()
        self._count = metrics.notifications
        metrics.failing_receivers.set_function(lambda: len(self._errors()))

    @property
    def can_send(self) -> bool:
        """False if it is known that no URL is usable."""
        if not self._receivers:
            return not self._unreadable
        return not all(one.invalid for one in self._receivers.values())

    def add(self, message: Message, before: Announced) -> None:
        self._state.outbox.append(Queued(message=message, created=self._clock.now(), before=before))
        self.wake()

    def wake(self) -> None:
        """Have the URLs read again, and whatever is due sent."""
        self._idle.clear()
        self._wake.set()

    async def wait_until_idle(self, seconds: float) -> None:
        """Wait until no attempt runs or is due, but for at most `seconds`."""
        await wait_for_event(self._idle, seconds)

    def reasons(self) -> list[Reason]:
        """Return a note for the status on each receiver that fails."""
        return [
            Reason(
                level="note",
                text=f"Notifications fail: {error.cause}.",
                remedy=f"{error.remedy[:1].upper()}{error.remedy[1:]}. "
                "Then test it with 'coordinator check --notify'.",
            )
            for error in self._errors()
        ]

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        async with task_group() as tasks:
            while True:
                self._wake.clear()
                await self._read_receivers()
                if self._drop_finished():
                    await self._on_change()
                # While messages wait, the URLs are read again and old messages dropped.
                pauses = [_SLOWEST_RETRY] if self._state.outbox else []
                for one in self._receivers.values():
                    queued = next((q for q in self._state.outbox if one.receiver.id not in q.sent_to), None)
                    if one.busy or one.invalid or (one.checked and not queued):
                        continue
                    if (pause := one.retry_at - loop.time()) > 0:
                        pauses.append(pause)
                    else:
                        one.busy = True
                        tasks.create_task(self._attempt(one, queued))
                if not (self._wake.is_set() or any(one.busy for one in self._receivers.values())):
                    self._idle.set()
                await wait_for_event(self._wake, min(pauses, default=None))
                self._idle.clear()

    def _errors(self) -> list[CoordinatorError]:
        errors = [self._unreadable, *(one.error for one in self._receivers.values())]
        return [error for error in errors if error]

    async def _read_receivers(self) -> None:
        """Follow the setting. While its file cannot be read, the last URLs stay in use."""
        try:
            receivers = await read_receivers(self._settings)
        except UsageError as error:
            if not self._unreadable:
                log.warning("the URLs for notifications cannot be read", error=str(error))
            self._unreadable = error
            return
        self._unreadable = None
        self._receivers = {one.id: self._receivers.get(one.id) or _Progress(one) for one in receivers}
        for receiver in receivers:
            self._receivers[receiver.id].receiver = receiver  # Its number may have changed.

    def _drop_finished(self) -> bool:
        """Remove the messages that all receivers have, or that exceed the limits. Return whether any went."""
        outbox = self._state.outbox
        usable = {id_ for id_, one in self._receivers.items() if not one.invalid}
        waiting = [queued for queued in outbox if not (usable and usable.issubset(queued.sent_to))]
        kept = [queued for queued in waiting if self._clock.now() - queued.created < MAX_AGE][-MAX_QUEUED:]
        if dropped := len(waiting) - len(kept):
            log.warning("notifications that could not be sent were given up", count=dropped)
            self._count.labels("dropped").inc(dropped)
        changed, outbox[:] = len(kept) < len(outbox), kept
        return changed

    async def _attempt(self, one: _Progress, queued: Queued | None) -> None:
        """Send the message to one receiver. Without a message, only have its URL checked."""
        try:
            await send(one.receiver, queued.message if queued else None, self._timeouts.notify_attempt)
        except CoordinatorError as error:
            if str(error) != str(one.error):
                log.warning("a receiver of notifications fails", error=str(error))
            if queued:
                self._count.labels("failed").inc()
            pause = Backoff(self._timeouts.notify_retry, _SLOWEST_RETRY).pause(one.failed_attempts)
            one.error, one.retry_at = error, asyncio.get_running_loop().time() + pause
            one.failed_attempts += 1
        else:
            one.checked, one.error, one.failed_attempts = True, None, 0
            if queued:
                log.info("notification sent", to=one.receiver.name, title=queued.message.title)
                queued.sent_to.append(one.receiver.id)
                await self._on_change()
                self._count.labels("sent").inc()
        finally:
            one.busy = False
            self.wake()
