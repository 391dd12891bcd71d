"""Connects the notifications to the status, the rounds, the drills and defrag."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from functools import partial
from itertools import compress

import structlog

from coordinator.app.coordinator import Coordinator
from coordinator.backup.models import Round
from coordinator.core.errors import CoordinatorError, UsageError
from coordinator.core.models import Reason
from coordinator.core.tasks import background
from coordinator.drills.models import EndedDrill
from coordinator.status.notifications.models import State
from coordinator.status.notifications.notifier import Notifier
from coordinator.status.notifications.receivers import Receiver, is_configured, read_receivers, send
from coordinator.status.notifications.state_file import StateFile

log = structlog.get_logger()


@contextlib.asynccontextmanager
async def notifying(coordinator: Coordinator, *, serving: bool) -> AsyncIterator[None]:
    """Send notifications if `notify-url` is set: a service during the block, and a command at its end."""
    if not is_configured(coordinator.settings):
        yield
        return
    async with (_in_service if serving else _after_command)(coordinator):
        yield


@contextlib.asynccontextmanager
async def _in_service(coordinator: Coordinator) -> AsyncIterator[None]:
    notifier, file = await _open(coordinator)
    supervised = coordinator.supervisor.supervised

    async def reasons() -> list[Reason]:
        return notifier.outbox.reasons()

    async def deliver() -> None:
        await notifier.has_met_peers.wait()
        await notifier.outbox.run()

    coordinator.after_round.append(notifier.after_round)
    coordinator.after_drill.append(notifier.after_drill)
    coordinator.defrag.after_run.append(notifier.after_defrag)
    coordinator.defrag.after_followed_run.append(partial(notifier.after_defrag, led=False))
    coordinator.reason_sources.append(reasons)
    coordinator.answer_notifying_peer = notifier.answer_peer
    try:
        async with background(supervised("notifications-send", deliver)):
            async with background(supervised("notifications", notifier.run)):
                yield
            if file.state.outbox:  # A message that is cut off may have arrived, and would be sent again.
                await notifier.outbox.wait_until_idle(coordinator.timeouts.notify_at_stop)
    finally:
        await file.save()


@contextlib.asynccontextmanager
async def _after_command(coordinator: Coordinator) -> AsyncIterator[None]:
    rounds: list[Round] = []
    drills: list[EndedDrill] = []  # Those of `save --verify`.
    coordinator.after_round.append(rounds.append)
    coordinator.after_drill.append(drills.append)
    try:
        yield
    finally:
        if rounds:
            try:
                await _tell_of(coordinator, rounds, drills)
            except Exception:  # The command's own result and exit code matter more.
                log.exception("unexpected error in the notifications")


async def _tell_of(coordinator: Coordinator, rounds: list[Round], drills: list[EndedDrill]) -> None:
    notifier, file = await _open(coordinator)
    for drill in drills:
        notifier.after_drill(drill)
    for round_ in rounds:
        notifier.after_round(round_)
    await notifier.decide_once()
    if file.state.outbox:
        async with background(notifier.outbox.run()):
            await notifier.outbox.wait_until_idle(coordinator.timeouts.notify_at_exit)
    else:
        await _check_urls(coordinator, file.state)
    await file.save()
    if file.state.outbox:
        log.warning("a notification has not reached every receiver; the next save tries again")


async def _check_urls(coordinator: Coordinator, state: State) -> None:
    """Warn of what would keep a later message from being sent. A URL that passed is not checked again."""

    async def passes(receiver: Receiver) -> bool:
        try:
            if receiver.id not in state.well_formed:
                await send(receiver, None, coordinator.timeouts.notify_at_exit)
        except UsageError as error:
            log.warning("a receiver of notifications fails", error=str(error))
            return False
        except CoordinatorError:
            log.warning("a URL for notifications could not be checked", url=receiver.name)
            return False
        return True

    try:
        receivers = await read_receivers(coordinator.settings)
    except UsageError as error:
        log.warning("the URLs for notifications cannot be read", error=str(error))
        return
    passed = await asyncio.gather(*map(passes, receivers))
    state.well_formed = [receiver.id for receiver in compress(receivers, passed)]


async def _open(coordinator: Coordinator) -> tuple[Notifier, StateFile]:
    file = StateFile(coordinator.settings.state_directory, coordinator.clock)
    await file.load()
    notifier = Notifier(
        coordinator.settings,
        file,
        coordinator.status,
        coordinator.rosters,
        coordinator.peers.exchange_notifications,
        coordinator.metrics,
        coordinator.timeouts,
        coordinator.clock,
    )
    return notifier, file
