"""Gathers the facts that the status is computed from, within a few seconds even if a server hangs."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from coordinator.backup.members.database import database_problem
from coordinator.backup.members.roster import Roster, Rosters
from coordinator.backup.members.server_datastore import missing_datastore
from coordinator.backup.replication import Replicator
from coordinator.backup.round_manager import RoundManager
from coordinator.config.repositories import StoreName
from coordinator.config.settings import Settings
from coordinator.core.errors import CoordinatorError, UnavailableError, describe
from coordinator.core.models import Reason
from coordinator.core.scheduler import SYSTEM_CLOCK, Clock
from coordinator.core.timeouts import TIMEOUTS, Timeouts
from coordinator.datastores.kinds import TRAITS
from coordinator.repository.asking import unless_hung
from coordinator.repository.copies import Copy
from coordinator.repository.histories import HistoryStart, Lineage, lineage
from coordinator.repository.notes import list_with_notes, starts_in
from coordinator.repository.repository import Repository
from coordinator.repository.storage import Storage
from coordinator.status import rebuild
from coordinator.status.assessment import LATEST_ROUNDS, RoundRange, assess
from coordinator.status.evidence import OwnKit
from coordinator.status.models import MemberQuota, Status
from coordinator.status.store_reader import Reading, StoreReader, evidence_from

# Reports what one part of the program knows to stand in the way of a restore.
ReasonSource = Callable[[], Awaitable[list[Reason]]]

_CONFIRM_SECONDS = 1.0  # For the read with quorum that confirms the cluster's revision and UID.


@dataclass(frozen=True)
class StatusService:
    """Answers "am I protected?" for `coordinator status`, `/v1/status` and the status page."""

    settings: Settings
    storage: Storage
    rosters: Rosters
    rounds: RoundManager
    replicator: Replicator
    reason_sources: Sequence[ReasonSource]  # All are asked at once. Their reasons are shown in this order.
    job_reasons: Callable[[], list[Reason]]  # The background jobs that keep failing. Needs no I/O.
    timeouts: Timeouts = TIMEOUTS
    clock: Clock = SYSTEM_CLOCK
    own_kit: Callable[[], OwnKit] = OwnKit  # Needs no I/O.

    @cached_property
    def reader(self) -> StoreReader:
        """The reader of the stores, which remembers the answers that are costly to get."""
        settings = self.settings
        return StoreReader(
            self.storage, self.clock, journal_is_on=settings.journal, datastore=settings.datastore
        )

    async def current(self, *, serving: bool = True, shown: RoundRange = LATEST_ROUNDS) -> Status:
        """Compute the present status from the stores, etcd and the `reason_sources`.

        Whatever fails or does not answer in time becomes a reason in the status. Pass `serving=False` when no
        service is running, and a command computes the status in its own process. `shown` chooses the
        rounds that are listed, and does not change the verdict.
        """
        settings, stores = self.settings, self.storage.stores
        began, running = time.monotonic(), self.rounds.running_ids
        # Read before the stores are listed, so that the listing has the copies of every round that is known.
        history = [entry.round for entry in self.rounds.history.entries.values()]
        kit = self.own_kit()  # Likewise.
        async with asyncio.TaskGroup() as group:
            reports = [group.create_task(self._ask(source)) for source in self.reason_sources]
            tasks = {
                name: group.create_task(self.reader.read(store, self.timeouts.status))
                for name, store in stores.items()
            }
            roster = await self._roster()
        readings = {name: task.result() for name, task in tasks.items()}
        pending, pending_by_store = await self._pending_uploads(serving=serving)
        cluster, has_members = roster.cluster, TRAITS[settings.datastore].has_members
        reported = [reason for report in reports for reason in report.result()]
        if has_members:
            problem = await missing_datastore(settings) if roster.error else None
        else:
            problem = database_problem(settings, roster)
        if problem:
            reported.insert(0, problem.reason)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CONFIRM_SECONDS):
                cluster = await self.rosters.confirmed(cluster)
        evidence = replace(
            evidence_from(readings, self.clock.now(), settings, cluster, kit),
            serving=serving,
            history=history,
            own_member=roster.own,
            schedule=settings.schedule,
            schedule_is_unusable=settings.schedule_is_unusable,
            drill_schedule=settings.drill_schedule,
            drills_boot=settings.drill_depth == "boot",
            pending_uploads=pending,
            running_rounds=self.rounds.running,
            journal=readings[self.storage.journal_store.name].facts.journal,
            journal_interval=settings.journal_interval if settings.journal else None,
            reported=[*reported, *self.job_reasons()],
            is_foreign_datastore=not has_members and roster.is_not_served,
            facts={
                name: replace(reading.facts, pending_uploads=pending_by_store.get(name, 0))
                for name, reading in readings.items()
            },
        )
        status = await asyncio.to_thread(assess, evidence, shown)
        status.cluster_name, status.running = settings.cluster_title, running
        status.quotas = self._quotas(began) if has_members else []
        return status

    def _quotas(self, since: float) -> list[MemberQuota]:
        """Return the quotas that members have reported since a monotonic time, as to a reason source."""
        survey = self.rounds.members.survey_since(since)
        full = survey.alarmed("NOSPACE")
        return [
            MemberQuota(
                node=node, size=one.size, quota=one.quota, assumed=one.quota_assumed, alarm=one.id in full
            )
            for node, one in sorted(survey.answering.items())
        ]

    async def judge_rebuilds(
        self, readings: Mapping[StoreName, Reading], kit: OwnKit
    ) -> dict[StoreName, rebuild.Judgement]:
        """Judge whether each of these remote stores would rebuild the cluster. `kit` is from before them."""
        cluster = (await self._roster()).cluster
        evidence = evidence_from(readings, self.clock.now(), self.settings, cluster, kit)
        return await asyncio.to_thread(lambda: {name: rebuild.judge(evidence, name) for name in readings})

    async def present_lineage(self) -> Lineage | None:
        """Return the cluster's current and earlier histories, as the stores that answer show them."""
        copies: list[Copy] = []
        starts: list[HistoryStart] = []
        stores = self.storage.stores.values()

        async def collect(store: Repository) -> None:
            copies.extend(await list_with_notes(store, stores))
            starts.extend(await starts_in(store))

        async def ask(store: Repository) -> None:
            with contextlib.suppress(CoordinatorError):
                # The journal waits for this, so a destination that hangs is left out.
                await unless_hung(store, collect(store), lambda: not store.config.record_kind)

        await asyncio.gather(*map(ask, stores))
        cluster = await self.rosters.confirmed((await self.rosters.current()).cluster)
        return await asyncio.to_thread(lineage, copies, self.clock.now(), cluster, starts)

    async def _ask(self, source: ReasonSource) -> list[Reason]:
        """Return a source's reasons. A source that fails or times out is itself a problem."""
        try:
            async with asyncio.timeout(self.timeouts.status):
                return await source()
        except (CoordinatorError, TimeoutError) as error:
            text = f"A part of the status could not be read: {describe(error)}."
            return [Reason(level="problem", text=text, remedy="Run 'coordinator check'.")]

    async def _roster(self) -> Roster:
        try:
            async with asyncio.timeout(self.timeouts.status):
                return await self.rosters.current()
        except TimeoutError:  # The API server gets less time than this, so it is the datastore that hangs.
            noun = TRAITS[self.settings.datastore].noun
            error = UnavailableError(f"{noun} gives no answer within {self.timeouts.status:g} s")
            return replace(self.rosters.last_seen(), error=error)

    async def _pending_uploads(self, *, serving: bool) -> tuple[int, Mapping[StoreName, int]]:
        """Return the number of waiting uploads: in all, and for each remote store that is configured."""
        replicator = self.replicator
        if not serving:  # Replication is not running, so it has not counted them.
            with contextlib.suppress(CoordinatorError, TimeoutError):  # Its own reasons report such an error.
                async with asyncio.timeout(self.timeouts.status):
                    by_store = await replicator.count_pending_by_store()
                    return sum(by_store.values()), by_store
        return replicator.pending_uploads, replicator.pending_by_store
