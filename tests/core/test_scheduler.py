"""The scheduler on a virtual clock, the pauses of backoff, and errors from a group of tasks."""

import asyncio
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta

import pytest
from structlog.testing import capture_logs

from coordinator.core.backoff import Backoff
from coordinator.core.cron import parse_schedule
from coordinator.core.errors import TransientError
from coordinator.core.scheduler import Clock, Scheduler
from coordinator.core.tasks import background

NOON = datetime(2025, 6, 1, 12, tzinfo=UTC)
YEAR = 365 * 24 * 60


def at(minutes):
    return NOON + timedelta(minutes=minutes)


class World:
    """Virtual time, in minutes after noon. As in reality, sleepers do not notice a jump of the wall clock."""

    def __init__(self):
        self.elapsed = timedelta(0)
        self.origin = at(1)
        self.sleepers = {}
        self.job_minutes = 0
        self.job_error = None
        self.runs = []  # (tick, start)
        self.skips = []
        self.running = 0

    def now(self):
        return self.origin + self.elapsed

    def jump(self, minutes):
        self.origin += timedelta(minutes=minutes)

    async def sleep(self, seconds):
        woken = asyncio.Event()
        self.sleepers[woken] = self.elapsed + timedelta(seconds=seconds)
        await woken.wait()

    async def advance(self, minutes):
        end = self.elapsed + timedelta(minutes=minutes)
        while True:
            for _ in range(5):
                await asyncio.sleep(0)
            first = min(self.sleepers, key=self.sleepers.get)
            if self.sleepers[first] > end:
                self.elapsed = end
                return
            self.elapsed = self.sleepers.pop(first)
            first.set()

    async def job(self, tick):
        self.runs.append(tuple(round((t - NOON) / timedelta(minutes=1), 2) for t in (tick, self.now())))
        self.running += 1
        try:
            await self.sleep(self.job_minutes * 60)
        finally:
            self.running -= 1
        if self.job_error:
            raise self.job_error

    @property
    def ticks(self):
        return [tick for tick, _ in self.runs]

    def last_run(self, answer, takes=0):
        async def look_up():
            await self.sleep(takes * 60)
            if isinstance(answer, Exception):
                raise answer
            return answer

        return look_up

    @asynccontextmanager
    async def scheduler(self, text="*/10 * * * *", **options):
        clock = Clock(self.now, self.sleep)
        scheduler = Scheduler(
            parse_schedule(text, UTC), self.job, on_skip=self.skips.append, clock=clock, **options
        )
        task = asyncio.create_task(scheduler.run())
        try:
            await self.advance(0)
            yield scheduler
        finally:
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task


@pytest.fixture
def world():
    with capture_logs() as logs:
        world = World()
        world.logs = logs
        yield world


async def test_runs_each_tick_on_time_and_quietly(world):
    world.jump(0.03)
    async with world.scheduler() as scheduler:
        assert scheduler.next_run == at(10)
        await world.advance(30)
        assert scheduler.next_run == at(40)
    assert world.runs == [(10, 10), (20, 20), (30, 30)]
    assert world.skips == world.logs == []


async def test_ticks_during_a_run_are_skipped_and_counted_as_they_pass(world):
    world.job_minutes = 25
    async with world.scheduler() as scheduler:
        await world.advance(30)
        assert (world.skips, scheduler.next_run) == ([1, 1], at(40))
        await world.advance(10)
    assert world.runs == [(10, 10), (40, 40)]
    assert [(entry["log_level"], entry["schedule"]) for entry in world.logs] == [("warning", "snapshots")] * 2


async def test_a_short_stall_counts_every_skipped_tick(world):
    world.job_minutes = 5
    async with world.scheduler("@every 1s"):
        await world.advance(1 / 60)
        world.jump(0.5)
        await world.advance(1 / 60)
    assert world.skips == [31]


@pytest.mark.parametrize(
    ("last", "runs"),
    [(at(-YEAR), [(0, 1)]), (at(-0.1), [(0, 1)]), (at(0), []), (None, []), (at(YEAR), [])],
    ids=["many missed", "one missed", "none missed", "never ran", "in the future"],
)
async def test_catches_up_once_if_a_tick_was_missed(world, last, runs):
    async with world.scheduler(last_run=world.last_run(last)):
        await world.advance(10)
    assert world.runs == [*runs, (10, 10)]


@pytest.mark.parametrize("takes", [9, 12, YEAR])
async def test_a_slow_look_up_neither_delays_nor_doubles_a_tick(world, takes):
    async with world.scheduler(last_run=world.last_run(at(-60), takes)):
        await world.advance(20)
    assert world.runs == [(10, 10), (20, 20)]
    assert world.skips == []


async def test_a_tick_does_not_stack_on_the_catch_up(world):
    world.job_minutes = 12
    async with world.scheduler(last_run=world.last_run(at(-60))):
        await world.advance(20)
    assert (world.ticks, world.skips) == ([0, 20], [1])


async def test_failures_are_logged_and_the_schedule_goes_on(world):
    world.job_error = KeyError("bug")
    async with world.scheduler(last_run=world.last_run(TransientError("S3 is down"))):
        await world.advance(20)
    assert world.ticks == [10, 20]
    logged = [(entry["error"], entry["exc_info"]) for entry in world.logs]
    assert logged == [("S3 is down", False), ("'bug'", True), ("'bug'", True)]


async def test_a_forward_jump_gives_one_prompt_run(world):
    async with world.scheduler():
        world.jump(YEAR + 2)
        await world.advance(0.1)
        assert world.ticks == [YEAR]
        await world.advance(10)
    assert world.ticks == [YEAR, YEAR + 10]


async def test_a_suspend_during_a_run_gives_one_run_after_it(world):
    world.job_minutes = 2
    async with world.scheduler():
        await world.advance(10)
        world.jump(YEAR)
        await world.advance(0.5)
        assert world.ticks == [10]
        await world.advance(5)
    assert (world.ticks, world.skips) == ([10, YEAR + 10], [])


@pytest.mark.parametrize("back", [2, 55])
async def test_a_small_backward_jump_repeats_no_tick(world, back):
    async with world.scheduler():
        await world.advance(10)
        world.jump(-back)
        await world.advance(back + 10)
    assert world.runs == [(10, 10), (20, 20)]


@pytest.mark.parametrize("minutes_wrong", [1, 10])
async def test_correcting_a_clock_that_was_a_year_ahead_does_not_stop_runs(world, minutes_wrong):
    world.jump(YEAR)
    async with world.scheduler():
        await world.advance(minutes_wrong)
        world.jump(-YEAR)
        await world.advance(30 - minutes_wrong)
    assert world.runs[-2:] == [(20, 20), (30, 30)]


async def test_cancelling_ends_the_job_and_leaves_no_task(world):
    world.job_minutes = 60
    before = asyncio.all_tasks()
    async with world.scheduler(last_run=world.last_run(None, YEAR)):
        await world.advance(10)
        assert world.running == 1
    assert world.running == 0
    assert asyncio.all_tasks() == before


async def test_runs_on_the_real_clock():
    ticks = asyncio.Queue()
    started = datetime.now(UTC)
    task = asyncio.create_task(Scheduler(parse_schedule("@every 1s"), ticks.put).run())
    assert started < await ticks.get() <= datetime.now(UTC)
    task.cancel()
    await asyncio.wait([task])


def test_pauses_double_up_to_the_longest_however_many_failures_there_were():
    assert [Backoff(0.5, 3).pause(failures) for failures in (0, 1, 2, 3, 10**6)] == [0.5, 1, 2, 3, 3]


def test_jitter_only_lengthens_a_pause():
    pauses = {Backoff(2, 8, jitter=0.25).pause(0) for _ in range(50)}
    assert len(pauses) > 1 and all(2 <= pause <= 2.5 for pause in pauses)


async def test_parts_that_fail_together_raise_one_error_that_callers_can_catch():
    async def fail(text):
        raise TransientError(text)

    with pytest.raises(TransientError, match="first") as raised:
        async with background(fail("first"), fail("second")):
            await asyncio.Event().wait()
    assert list(map(str, raised.value.__cause__.exceptions)) == ["second"]
