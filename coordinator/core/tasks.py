"""Starts, repeats and stops asyncio tasks, so that each has an owner and none outlives it."""

import asyncio
import contextlib
import random
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from typing import Any

import structlog

from coordinator.core.backoff import Backoff
from coordinator.core.timeouts import TIMEOUTS, Timeouts

log = structlog.get_logger()

PeriodicJob = Callable[[], Awaitable[bool]]  # It returns False to ask for an early retry.

_SLOWEST_RETRY = 30.0
_JITTER = 0.05  # So that the nodes do not all run the same job at once.


@contextlib.asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """Open an `asyncio.TaskGroup` that raises its first error instead of an `ExceptionGroup`.

    Tasks that share a connection fail for the same reason, so one error is enough to report. Any further
    errors are grouped in its `__cause__`.
    """
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as errors:
        first, *others = errors.exceptions
        raise first from ExceptionGroup("others failed too", others) if others else first.__cause__


@contextlib.asynccontextmanager
async def background(*work: Coroutine[Any, Any, object]) -> AsyncIterator[None]:
    """Run coroutines as tasks during a `with` block, and cancel them at its end.

    If one of them crashes, so does the block: a service with a dead part must not look healthy.
    """
    async with task_group() as group:
        tasks = [group.create_task(coroutine) for coroutine in work]
        yield
        for task in tasks:
            task.cancel()


@contextlib.contextmanager
def on_stop_signal(handler: Callable[[], object]) -> Iterator[None]:
    """Call `handler` on SIGTERM or SIGINT during a `with` block."""
    loop = asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, handler)
    try:
        yield
    finally:
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.remove_signal_handler(number)


async def wait_for_event(event: asyncio.Event, seconds: float | None) -> None:
    """Wait until the event is set, but for at most `seconds`. None sets no limit."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


async def repeat(
    chore: PeriodicJob, interval: float, wake: asyncio.Event | None = None, timeouts: Timeouts = TIMEOUTS
) -> None:
    """Call the job `chore` now, and again after each `interval` seconds or when `wake` is set.

    If the job returns False or raises, it is retried sooner, with backoff. Runs until cancelled.
    """
    wake, backoff, failures = wake or asyncio.Event(), Backoff(timeouts.first_retry, _SLOWEST_RETRY), 0
    while True:
        wake.clear()
        try:
            done = await chore()
        except Exception:  # The schedule must outlive a bug in a job.
            log.exception("unexpected error in a periodic job")
            done = False
        pause = min(interval, backoff.pause(0 if done else failures))
        failures = 0 if done else failures + 1
        await asyncio.sleep(pause)
        if done:
            with contextlib.suppress(TimeoutError):
                # Not wait_for, which on Python 3.11 loses a cancellation that comes with the result.
                async with asyncio.timeout(interval * random.uniform(1, 1 + _JITTER) - pause):
                    await wake.wait()


class AbandonedError(Exception):
    """Work was cut short by an `Interrupter`, because the coordinator is stopping."""

    def __init__(self) -> None:
        super().__init__("abandoned because the coordinator was told to stop; run it again")


class Interrupter:
    """Ends running work early with an `AbandonedError`.

    Unlike a cancellation, that is an ordinary exception, so the work can still record and report its failure.
    """

    def __init__(self) -> None:
        self._fired = False
        self._scopes: set[asyncio.Timeout] = set()

    def fire(self) -> None:
        """Make every `scope`, present or future, raise `AbandonedError` at its next await."""
        if not self._fired:
            self._fired = True
            for scope in self._scopes:
                scope.reschedule(0)

    @contextlib.asynccontextmanager
    async def scope(self) -> AsyncIterator[None]:
        """Mark a block of work that `fire` interrupts."""
        timeout = asyncio.timeout(0 if self._fired else None)
        try:
            async with timeout:
                self._scopes.add(timeout)
                yield
        except TimeoutError:
            if timeout.expired():
                raise AbandonedError from None
            raise
        finally:
            self._scopes.discard(timeout)
