"""Runs a job on a schedule, one run at a time, and copes with jumps of the wall clock."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import datetime, timedelta

import structlog

from coordinator.core.cron import Schedule
from coordinator.core.errors import CoordinatorError, describe
from coordinator.core.times import now

log = structlog.get_logger()

# Sleeping follows neither a suspend nor a change of the wall clock, so read the clock this often.
_POLL_INTERVAL = timedelta(seconds=5)
# More than this between two readings is a jump or a suspend.
_FORWARD_JUMP = timedelta(minutes=1)
# If the clock goes back by up to this, wait until it has caught up. After a larger jump, follow the new time:
# a repeated tick is better than a long gap in the backups.
_BACKWARD_LIMIT = timedelta(hours=1)


@dataclass(frozen=True)
class Clock:
    """A source of the current time and a way to sleep. Tests pass one that they control."""

    now: Callable[[], datetime]
    sleep: Callable[[float], Awaitable[object]]


SYSTEM_CLOCK = Clock(now=now, sleep=asyncio.sleep)


class Scheduler:
    """Calls `job` at each tick of a schedule, with the time of that tick.

    Ticks that pass while the job is still running are skipped, and `on_skip` gets their number. `last_run`
    returns the time of the newest run before this process started. If a tick has passed since, one run
    catches up.
    """

    def __init__(
        self,
        schedule: Schedule,
        job: Callable[[datetime], Awaitable[object]],
        *,
        last_run: Callable[[], Awaitable[datetime | None]] | None = None,
        on_skip: Callable[[int], None] = lambda count: None,
        clock: Clock = SYSTEM_CLOCK,
        name: str = "snapshots",
    ) -> None:
        self._log = log.bind(schedule=name)  # The drills have a schedule too.
        self._schedule = schedule
        self._job = job
        self._last_run = last_run
        self._on_skip = on_skip
        self._clock = clock
        self._latest_reading = clock.now()
        self._next = schedule.next_after(self._latest_reading)
        self._due: datetime | None = None  # A tick whose run has not started yet.
        self._job_task: asyncio.Task[None] | None = None

    @property
    def next_run(self) -> datetime:
        return self._next

    async def run(self) -> None:
        """Run the schedule until cancelled.

        Cancelling also cancels a running job, and waits for it to end.
        """
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._catch_up(tasks))
            while True:
                self._follow_clock(self._clock.now())
                if self._due and not self._busy:
                    self._job_task = tasks.create_task(self._run_job(self._due))
                    self._due = None
                await self._clock.sleep(min(_POLL_INTERVAL, self._next - self._clock.now()).total_seconds())

    @property
    def _busy(self) -> bool:
        return self._job_task is not None and not self._job_task.done()

    def _follow_clock(self, now: datetime) -> None:
        moved = now - self._latest_reading
        self._latest_reading = max(now, self._latest_reading)
        if moved < -_BACKWARD_LIMIT:
            self._latest_reading, self._next, self._due = now, self._schedule.next_after(now), None
            seconds, next_run = round(-moved.total_seconds()), self._next.isoformat()
            self._log.warning(
                "the clock went back; the schedule follows it", seconds=seconds, next_run=next_run
            )
        elif now < self._next:
            return
        elif moved > _FORWARD_JUMP:
            self._make_latest_tick_due(now)
            self._log.info("the clock jumped past a tick; running once", seconds=round(moved.total_seconds()))
        elif self._busy:
            self._skip_until(now)
        else:
            self._make_latest_tick_due(now)

    def _make_latest_tick_due(self, now: datetime) -> None:
        self._due, self._next = self._schedule.latest_until(now), self._schedule.next_after(now)

    def _skip_until(self, now: datetime) -> None:
        count = 0
        while self._next <= now:
            self._next = self._schedule.next_after(self._next)
            count += 1
        next_run = self._next.isoformat()
        self._log.warning("skipped a tick: the previous run has not ended", count=count, next_run=next_run)
        self._on_skip(count)

    async def _catch_up(self, tasks: asyncio.TaskGroup) -> None:
        """Run the job once at start-up if a tick passed while this process was not running.

        This runs in a separate task, so that a slow `last_run` callback delays no regular tick.
        """
        if self._last_run is None:
            return
        try:
            last = await self._last_run()
        except Exception as error:
            _log_failure("cannot tell whether a scheduled run was missed; waiting for the next tick", error)
            return
        missed = self._schedule.latest_until(self._clock.now())
        overtaken = self._job_task is not None or missed >= self._next
        if last is not None and last < missed and not overtaken:
            self._log.info("catching up on a missed tick", tick=missed.isoformat(), last_run=last.isoformat())
            self._job_task = tasks.create_task(self._run_job(missed))

    async def _run_job(self, tick: datetime) -> None:
        try:
            await self._job(tick)
        except Exception as error:
            _log_failure("the scheduled run failed", error, tick=tick.isoformat())


def _log_failure(message: str, error: Exception, **fields: str) -> None:
    # Only a bug deserves a traceback.
    expected = isinstance(error, CoordinatorError | OSError)
    log.error(message, error=describe(error), exc_info=not expected, **fields)
