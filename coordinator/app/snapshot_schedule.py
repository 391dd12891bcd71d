"""Runs a round at each tick of the snapshot schedule, and then applies retention to each store.

A tick lasts until its local copies are compared and the disk is pruned. Uploads and the pruning of remote
stores go on in the background, so that no tick waits for a remote.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial

import structlog

from coordinator.app.service_lock import StartingOverError
from coordinator.app.supervisor import Supervisor
from coordinator.backup.members.roster import Roster, Rosters
from coordinator.backup.models import Round, SaveRequest
from coordinator.backup.round_manager import RoundManager
from coordinator.config.repositories import StoreName
from coordinator.core.cron import Schedule
from coordinator.core.errors import CoordinatorError, NothingToSaveError, describe
from coordinator.core.scheduler import Clock, Scheduler
from coordinator.core.tasks import task_group
from coordinator.core.times import CLOCK_TOLERANCE, format_time
from coordinator.repository.ownership import why_not_ours
from coordinator.repository.repository import Repository
from coordinator.repository.storage import Storage
from coordinator.status.metrics import Metrics

log = structlog.get_logger()

_REMOTE_LISTING_SECONDS = 3.0


@dataclass
class _PendingPrune:
    """The pruning state of one remote store.

    `round` is the newest scheduled round that gave the store a good copy, and `tick_number` its place in the
    order of ticks. `due` is set while the store waits to be pruned after that round.
    """

    tick_number: int = 0
    round: Round | None = None
    due: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class SnapshotSchedule:
    """The job that takes the scheduled snapshots. Their names begin with `prefix`."""

    prefix: str
    storage: Storage
    rosters: Rosters
    rounds: RoundManager
    apply_retention: Callable[[Round, StoreName], Awaitable[list[str]]]  # Returns its errors.
    metrics: Metrics
    supervisor: Supervisor
    clock: Clock
    save_first: bool = False  # Whether to begin with a round, whatever the schedule says.
    _pending: dict[StoreName, _PendingPrune] = field(default_factory=dict, init=False)
    _ticks: int = field(default=0, init=False)
    _newest_round_id: str = field(default="", init=False)

    async def run(self, schedule: Schedule) -> None:
        """Follow the schedule until cancelled. If a tick was missed while down, one round catches up."""
        async with task_group() as tasks:
            for remote in self.storage.remotes:
                prune = self._pending[remote.name] = _PendingPrune()
                tasks.create_task(self._prune_remote(remote.name, prune))
            tick, on_skip = partial(self._tick, tasks), self.metrics.skipped_ticks.inc
            scheduler = Scheduler(schedule, tick, last_run=self._last_run, on_skip=on_skip, clock=self.clock)
            self.metrics.next_run.set_function(lambda: scheduler.next_run.timestamp())
            self.metrics.last_tick.set_function(lambda: schedule.latest_until(self.clock.now()).timestamp())
            first = format_time(scheduler.next_run)
            log.info("schedule set", cron=schedule.text, zone=schedule.zone_name, next=first)
            if schedule.warning:
                log.warning("the schedule may not mean what you intend", detail=schedule.warning)
            if self.save_first:
                self.save_first = False
                await tick(self.clock.now().replace(microsecond=0))
            await scheduler.run()

    async def _tick(self, tasks: asyncio.TaskGroup, tick: datetime) -> None:
        """Start a scheduled round, and prune the local store once the round's local part is done.

        The local part is saving the copies to disk and comparing the members. For each remote, a task that is
        added to `tasks` waits for the uploads, so that a slow remote delays neither a tick nor another.
        """
        try:
            round_ = await self.rounds.start(SaveRequest(name=self.prefix), tick=tick)
        except (NothingToSaveError, StartingOverError) as error:
            log.info("the tick is skipped", reason=str(error))
        except CoordinatorError as error:
            log.error("the scheduled round could not start", error=str(error))
            self.metrics.rounds.labels("scheduled", "failed").inc()
        else:
            self._ticks, self._newest_round_id = self._ticks + 1, round_.id
            await self.rounds.local_part(round_.id)
            for store in self._pending:
                tasks.create_task(self._after_uploads(self._ticks, round_, store))
            await self._prune(round_, self.storage.local.name)

    async def _after_uploads(self, tick_number: int, round_: Round, store: StoreName) -> None:
        """Wait for the round's uploads to one remote, and mark that as due for pruning if it got a good copy.

        Uploads can end out of order, so nothing is done if a round with a higher `tick_number` has marked it
        already.
        """
        await self.rounds.store_part(round_.id, store)
        prune = self._pending[store]
        if store in round_.protected_stores and tick_number > prune.tick_number:
            prune.tick_number, prune.round = tick_number, round_
            prune.due.set()

    async def _prune_remote(self, store: StoreName, prune: _PendingPrune) -> None:
        """Prune one remote whenever that is due. Rounds that end meanwhile share one more pruning."""
        while await prune.due.wait():
            # A later round's copies may be in the store already, and must not count before they are compared.
            await self.rounds.local_part(self._newest_round_id)
            prune.due.clear()
            assert prune.round
            await self._prune(prune.round, store)

    async def _prune(self, round_: Round, store: StoreName) -> None:
        """Apply retention to the store, if the round gave it a good copy. Errors go to the supervisor."""
        if store not in round_.protected_stores:
            return
        try:
            errors = await self.apply_retention(round_, store)
        except Exception as error:
            errors = [describe(error)]
            expected = isinstance(error, CoordinatorError)
            log.error("retention did not run", store=store, error=errors[0], exc_info=not expected)
        self.supervisor.report(f"retention-{store}", errors[0] if errors else "")

    async def _last_run(self) -> datetime | None:
        """Return when the newest scheduled copy in any store was taken, or None if there is none.

        The scheduler uses this to catch up on a missed tick. Once one such copy is known, a remote store that
        is slow to list is skipped.
        """
        roster = await self.rosters.current()
        times = await self._scheduled_times(self.storage.local, roster)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_REMOTE_LISTING_SECONDS if times else None) as limit:

                async def add_times(remote: Repository) -> None:
                    times.extend(await self._scheduled_times(remote, roster))
                    if times and limit.when() is None:
                        limit.reschedule(asyncio.get_running_loop().time() + _REMOTE_LISTING_SECONDS)

                async with task_group() as group:
                    for remote in self.storage.remotes:
                        group.create_task(add_times(remote))
        return max(times, default=None)

    async def _scheduled_times(self, store: Repository, roster: Roster) -> list[datetime]:
        """Return when each of this instance's scheduled copies in the store was taken."""
        try:
            copies = await store.list()
        except CoordinatorError:  # Saves and the status report a store that cannot be listed.
            return []
        limit = self.clock.now() + CLOCK_TOLERANCE  # One copy from a wrong clock must not hide the downtime.
        # A shared store may hold other clusters' copies. With scope node, a peer's copies do not count.
        return [
            copy.created
            for copy in copies
            if (origin := copy.origin)
            and origin.trigger == "scheduled"
            and copy.created <= limit
            and why_not_ours(copy, origin.node, roster.cluster) is None
            and (not store.shared or roster.own in (None, origin.node))
        ]
