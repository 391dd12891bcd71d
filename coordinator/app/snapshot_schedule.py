"""Runs a round, and then retention, at each tick of the snapshot schedule."""

import asyncio
import contextlib
from datetime import datetime
from functools import partial

import structlog

from coordinator.app.coordinator import Coordinator
from coordinator.backup.members.roster import Roster
from coordinator.backup.models import Round, SaveRequest
from coordinator.config.repositories import StoreName
from coordinator.core.cron import Schedule
from coordinator.core.errors import CoordinatorError, NothingToSaveError, describe
from coordinator.core.scheduler import Scheduler
from coordinator.core.tasks import task_group
from coordinator.core.times import CLOCK_TOLERANCE, format_time, now
from coordinator.repository.ownership import why_not_ours
from coordinator.repository.repository import Repository

log = structlog.get_logger()

_S3_LISTING_SECONDS = 3.0


async def follow_schedule(coordinator: Coordinator, schedule: Schedule) -> None:
    async with task_group() as tasks:
        await _run_scheduler(coordinator, schedule, TickRetention(coordinator, tasks))


async def _run_scheduler(coordinator: Coordinator, schedule: Schedule, retention: "TickRetention") -> None:
    request = SaveRequest(name=coordinator.settings.etcd_snapshot_name)

    async def save(tick: datetime) -> None:
        try:
            started = await coordinator.rounds.start(request, tick=tick)
        except NothingToSaveError as error:
            log.info("the tick is skipped", reason=str(error))
        except CoordinatorError as error:
            log.error("the scheduled round could not start", error=str(error))
            coordinator.metrics.rounds.labels("scheduled", "failed").inc()
        else:
            await retention.follow(started)

    last_run = partial(_last_run, coordinator)
    scheduler = Scheduler(schedule, save, last_run=last_run, on_skip=coordinator.metrics.skipped_ticks.inc)
    coordinator.metrics.next_run.set_function(lambda: scheduler.next_run.timestamp())
    coordinator.metrics.last_tick.set_function(lambda: schedule.latest_until(now()).timestamp())
    log.info(
        "schedule set", cron=schedule.text, zone=schedule.zone_name, next=format_time(scheduler.next_run)
    )
    if schedule.warning:
        log.warning("the schedule may not mean what you intend", detail=schedule.warning)
    await scheduler.run()


async def _last_run(coordinator: Coordinator) -> datetime | None:
    """When the newest scheduled copy was taken. A slow S3 is waited for only if the disk holds none."""
    roster, storage = await coordinator.rosters.current(), coordinator.storage
    times = await _scheduled_times(storage.local, roster)
    if storage.s3:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_S3_LISTING_SECONDS if times else None):
                times += await _scheduled_times(storage.s3, roster)
    return max(times, default=None)


async def _scheduled_times(store: Repository, roster: Roster) -> list[datetime]:
    try:
        copies = await store.list()
    except CoordinatorError:  # Saves and the status report a store that cannot be listed.
        return []
    limit = now() + CLOCK_TOLERANCE  # One copy from a wrong clock must not hide the downtime.
    # A bucket may hold other clusters' copies, and with scope node the peers' say nothing of this node.
    return [
        copy.created
        for copy in copies
        if (origin := copy.origin)
        and origin.trigger == "scheduled"
        and copy.created <= limit
        and why_not_ours(copy, origin.node, roster.cluster) is None
        and (copy.store == "local" or roster.own in (None, origin.node))
    ]


class TickRetention:
    def __init__(self, coordinator: Coordinator, tasks: asyncio.TaskGroup) -> None:
        self._coordinator = coordinator
        self._tasks = tasks
        self._ticks = 0
        self._newest_started = ""
        self._newest_uploaded: tuple[int, Round] | None = None
        self._s3_is_due = self._s3_is_pruning = False

    async def follow(self, round_: Round) -> None:
        """Prune the disk once the round's local copies are compared. S3 follows in the background."""
        self._ticks, self._newest_started = self._ticks + 1, round_.id
        await self._coordinator.rounds.local_part(round_.id)
        if self._coordinator.storage.s3:
            self._tasks.create_task(self._follow_upload(self._ticks, round_))
        await self._prune(round_, "local")

    async def _follow_upload(self, number: int, round_: Round) -> None:
        """Rounds that end while S3 is being pruned share one more pruning, for the newest of them."""
        if round_.status == "running":
            await self._coordinator.rounds.get(round_.id, wait=None)
        overtaken = self._newest_uploaded is not None and self._newest_uploaded[0] > number
        if overtaken or "s3" not in round_.protected_stores:
            return
        self._newest_uploaded, self._s3_is_due = (number, round_), True
        if self._s3_is_pruning:
            return
        self._s3_is_pruning = True
        while self._s3_is_due:
            # A later round's copies may be in S3 already, and must not count before they are compared.
            await self._coordinator.rounds.local_part(self._newest_started)
            self._s3_is_due = False
            await self._prune(self._newest_uploaded[1], "s3")
        self._s3_is_pruning = False

    async def _prune(self, round_: Round, store: StoreName) -> None:
        if store not in round_.protected_stores:
            return
        coordinator, job = self._coordinator, f"retention-{store}"
        try:
            errors = await coordinator.keeper.apply_retention(round_, only=store)
        except Exception as error:
            errors = [describe(error)]
            expected = isinstance(error, CoordinatorError)
            log.error("retention did not run", store=store, error=errors[0], exc_info=not expected)
        if errors:
            coordinator.jobs.failed(job, errors[0])
        else:
            coordinator.jobs.succeeded(job)
