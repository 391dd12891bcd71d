"""The background jobs of `serve`: restarting one that crashes, and reporting errors that repeat."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import structlog

from coordinator.core.errors import CoordinatorError, TransientError, describe
from coordinator.core.models import Reason
from coordinator.core.tasks import PeriodicJob
from coordinator.status.metrics import Metrics

log = structlog.get_logger()

FIRST_RESTART_SECONDS = 1.0
SLOWEST_RESTART_SECONDS = 60.0
STEADY_SECONDS = 30.0  # A restarted job that runs for so long has recovered.
# Errors count as repeating once there are so many in a row, or two that lie so far apart.
_REPEATS = 3
_REPEAT_SECONDS = 10.0

# No error of these jobs stands in the way of a restore, or else the status finds the harm by itself.
# A name may also hold its subject, as in "sweep-s3".
_HARMLESS = frozenset(
    {
        "catalog",
        "reconcile",
        "heartbeat",
        "rotation",
        "sweep",
        "measure",
        "cache",
        "late-work",
        "retention",
        "journal-tidy",
        "memory",
    }
)


@dataclass
class _Trouble:
    """A job's errors since its last success."""

    since: float
    count: int = 0
    error: str = ""
    repeats: bool = False
    crashed: bool = False


class Supervisor:
    def __init__(self, metrics: Metrics) -> None:
        self._errors = metrics.counter("background_errors", "Errors in background jobs.", "name")
        self._failing = metrics.gauge(
            "background_job_failing", "1 while a background job's errors repeat, else 0.", "name"
        )
        self._troubles: dict[str, _Trouble] = {}

    async def supervised(self, name: str, run: Callable[[], Awaitable[object]]) -> None:
        """Run a job until it returns or is cancelled, and start it again, with backoff, if it crashes."""
        self._register(name)
        loop, supervisor = asyncio.get_running_loop(), asyncio.current_task()
        assert supervisor
        pause = FIRST_RESTART_SECONDS
        while True:
            began = loop.time()
            steady = loop.call_later(STEADY_SECONDS, self._forget_crash, name)
            try:
                # In a task of its own, since a task group that fails can leave its task marked as cancelled.
                await asyncio.ensure_future(run())
                return
            except (Exception, asyncio.CancelledError) as error:
                if supervisor.cancelling():  # Even if the job's clean-up raised something else.
                    if isinstance(error, Exception):
                        log.exception("a background job crashed as it stopped", job=name)
                    raise asyncio.CancelledError from None
                self.crashed(name, error)
            finally:
                steady.cancel()
            if loop.time() - began >= STEADY_SECONDS:
                pause = FIRST_RESTART_SECONDS
            await asyncio.sleep(pause)
            pause = min(SLOWEST_RESTART_SECONDS, pause * 2)

    def crashed(self, name: str, error: BaseException) -> None:
        """Record an error that no code expected. Unlike others, it shows in the status at once."""
        log.error("a background job crashed, and is restarted", job=name, exc_info=error)
        self._record(name, describe(error)).crashed = True

    def failed(self, name: str, error: str) -> None:
        """Record a run that failed. It shows in the status once errors repeat with no success between."""
        known = name in self._troubles and self._troubles[name].repeats
        trouble = self._record(name, error)
        trouble.crashed = False
        if trouble.repeats and not known:
            log.warning("a background job keeps failing", job=name, error=error)

    def succeeded(self, name: str) -> None:
        self._register(name)
        self._failing.labels(name).set(0)
        if (trouble := self._troubles.pop(name, None)) and (trouble.repeats or trouble.crashed):
            log.info("a background job works again", job=name)

    def reasons(self) -> list[Reason]:
        """For the status. Only errors that repeat, in a job that a restore depends on, are a problem."""
        return [
            _reason(name, trouble)
            for name, trouble in sorted(self._troubles.items())
            if trouble.repeats or trouble.crashed
        ]

    def _register(self, name: str) -> None:
        """Export the job's series before its first error, so that `increase` sees that one."""
        self._errors.labels(name)
        self._failing.labels(name)

    def _record(self, name: str, error: str) -> _Trouble:
        trouble = self._troubles.setdefault(name, _Trouble(time.monotonic()))
        trouble.count, trouble.error = trouble.count + 1, error
        trouble.repeats = trouble.count >= _REPEATS or time.monotonic() - trouble.since >= _REPEAT_SECONDS
        self._errors.labels(name).inc()
        self._failing.labels(name).set(trouble.repeats)
        return trouble

    def _forget_crash(self, name: str) -> None:
        if name in self._troubles and self._troubles[name].crashed:
            self.succeeded(name)


def _reason(name: str, trouble: _Trouble) -> Reason:
    harmless = re.sub(r"-(local|s3|keys|history)$", "", name) in _HARMLESS
    if not trouble.crashed:
        what, remedy = f"has failed {trouble.count} times in a row", "It is retried. The log has the details."
    else:
        what = "keeps crashing" if trouble.repeats else "crashed, and is restarted"
        remedy = "This is a bug. Report it with the traceback from the log."
    return Reason(
        level="problem" if trouble.repeats and not harmless else "note",
        text=f"The background job '{name}' {what}: {trouble.error.rstrip('.')}.",
        remedy=remedy,
    )


def reported(
    jobs: Supervisor, name: str, chore: PeriodicJob, *, unfinished: Callable[[], str] | None = None
) -> PeriodicJob:
    """Wrap a chore so that `jobs` learns how each run ends, and only a passing error is retried soon.

    A run that gives False is neither a success nor an error, unless `unfinished` gives the error's text.
    """

    async def run() -> bool:
        try:
            done = await chore()
        except CoordinatorError as error:
            log.debug("a chore failed", job=name, error=str(error))
            jobs.failed(name, str(error))
            return not isinstance(error, TransientError)  # A refusal can wait for the next turn.
        except Exception as error:
            jobs.crashed(name, error)
            return False
        if done:
            jobs.succeeded(name)
        elif unfinished:
            jobs.failed(name, unfinished())
        return done

    return run
