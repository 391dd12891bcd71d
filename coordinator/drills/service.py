"""The drills of `serve`: boot the newest copy, and read an older one again."""

import asyncio
import contextlib
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

import structlog

from coordinator.app.coordinator import Coordinator
from coordinator.backup.members.roster import Roster
from coordinator.config.repositories import StoreName
from coordinator.core import names
from coordinator.core.cron import Schedule
from coordinator.core.disks import disk_at
from coordinator.core.errors import CoordinatorError, describe
from coordinator.core.files import spare_bytes
from coordinator.core.memory import spare_memory
from coordinator.core.scheduler import Scheduler
from coordinator.core.times import Moment, now
from coordinator.datastores.etcd.watch import connect_to_member
from coordinator.drills.child_process import DrillJob, verify_in_subprocess
from coordinator.drills.choice import (
    affordable_depth,
    newest_first,
    next_in_rotation,
    rereading_depth,
    unconfirmed_damage,
)
from coordinator.drills.journal import Expected, location_of
from coordinator.drills.own_copies import own_copies
from coordinator.drills.verify import VerifyResult
from coordinator.journal.models import JOURNAL_DRILL_LABEL, JournalDrill
from coordinator.journal.segment_store import SegmentStore
from coordinator.journal.windows import window_for, windows
from coordinator.repository.copies import Copy, same_snapshot
from coordinator.repository.drill_results import DEPTHS, Depth, NotBooted
from coordinator.repository.notes import list_with_notes, record_drill
from coordinator.restore.config import RestoreConfig

log = structlog.get_logger()

JOB = "drills"
MAX_STAGGER_SECONDS = 20 * 60
_TRIES = 3  # After a damaged copy the next is drilled, so that a good one is known.


class Drills:
    def __init__(self, coordinator: Coordinator, schedule: Schedule) -> None:
        self._coordinator = coordinator
        self._settings = coordinator.settings
        self._schedule = schedule
        self._errors: list[str] = []  # What kept the present drill from a verdict.

    async def run(self) -> None:
        if self._settings.drill_depth == "boot":
            self._coordinator.metrics.expect_boot_drills()
        await Scheduler(self._schedule, self._on_tick, last_run=self._last_run).run()

    async def drill(self, roster: Roster) -> None:
        """Run one drill, and report whether it had an error or ended without a verdict."""
        self._errors.clear()
        try:
            await self._drill(roster)
        except Exception as error:
            self._errors.append(describe(error))
            self._report()
            raise
        self._report()

    def _report(self) -> None:
        if self._errors:
            self._coordinator.jobs.failed(JOB, self._errors[0])
        else:
            self._coordinator.jobs.succeeded(JOB)

    async def _drill(self, roster: Roster) -> None:
        copies = await self._own_copies(roster)
        unread = {(copy.store, copy.name): copy for copy in copies}

        def unread_in(kind: StoreName) -> list[Copy]:
            return [copy for copy in unread.values() if copy.store == kind]

        async def examine(copy: Copy, depth: Depth = self._settings.drill_depth) -> VerifyResult | None:
            del unread[copy.store, copy.name]
            return await self._examine(copy, depth)

        async def prove_newest(kind: StoreName) -> bool:
            for copy in newest_first(unread_in(kind), now())[:_TRIES]:
                if (finding := await examine(copy)) is None:
                    continue
                if finding.result != "damaged":
                    shut = copy.name.endswith(names.AGE_SUFFIX) and not finding.summary
                    return finding.result == "good" and not shut
                # If it was broken when saved, so is the local copy, and no checksum would ever show that.
                if twin := next((c for c in unread_in("local") if same_snapshot(c, copy)), None):
                    await examine(twin)
            return False

        # S3 first, as that is the copy which a disaster leaves. The local one stands in if S3's stays shut.
        if not await prove_newest("s3"):
            await prove_newest("local")
        for kind in self._coordinator.storage.stores:
            for marked in unconfirmed_damage(unread_in(kind))[:_TRIES]:
                await examine(marked, rereading_depth(marked))
            if older := next_in_rotation(unread_in(kind)):
                await examine(older, rereading_depth(older))
        if self._coordinator.journal_state().state in ("writing", "failing"):
            await self.drill_journal()

    async def _on_tick(self, tick: datetime) -> None:
        rosters = self._coordinator.rosters
        roster, period = await rosters.current(), self._schedule.next_after(tick) - tick
        await asyncio.sleep(stagger(roster.own, list(roster.members), period.total_seconds()))
        await self.drill(await rosters.current())

    async def _last_run(self) -> datetime | None:
        """Before the first drill, the oldest copy's time, or frequent restarts would put it off for ever."""
        copies = await self._own_copies(await self._coordinator.rosters.current())
        drilled = max((copy.drill.time for copy in copies if copy.drill), default=None)
        return drilled or min((copy.created for copy in copies if copy.origin), default=None)

    async def _own_copies(self, roster: Roster) -> list[Copy]:
        node, per_node = self._settings.node, self._coordinator.rosters.per_node
        copies: list[Copy] = []
        for store in self._coordinator.storage.stores.values():
            try:
                copies += await own_copies(store, roster, node, per_node=per_node)
            except CoordinatorError as error:
                log.warning("no drill in a store that cannot be listed", store=store.name, error=str(error))
                self._errors.append(str(error))
        return copies

    async def drill_journal(self) -> None:
        """The instance that writes it rolls it to its end, and asks a live member for the hash there."""
        store = self._coordinator.storage.journal_store
        try:
            found = windows(await SegmentStore(store).segments(), await list_with_notes(store))
            window = window_for(Moment(), found, store.now())
            expected = Expected(str(window.span.stretch), window.span.last)
            with contextlib.suppress(CoordinatorError):  # The rest of the drill needs no cluster.
                async with connect_to_member(self._coordinator.etcd, await self._suspect_members()) as line:
                    if live := await line.hash_at(window.span.last):
                        expected = Expected(expected.stretch, expected.revision, *live)
            finding = await self._run(
                expected, location_of(store), window.bases[-1], self._settings.drill_depth
            )
            assert finding
            drill = JournalDrill(**finding.as_drill().model_dump())
            self._coordinator.metrics.journal_drills.labels(drill.result).inc()
            await store.notes.put(JOURNAL_DRILL_LABEL, drill)
        except CoordinatorError as error:
            log.warning("the journal could not be drilled", error=str(error))
            self._errors.append(str(error))

    async def _suspect_members(self) -> list[int]:
        """Their hashes would make a sound journal look damaged."""
        roster = await self._coordinator.rosters.current()
        suspects = await self._coordinator.rounds.members.known_suspects(roster)
        return [roster.members[node].id for node in suspects]

    async def _examine(self, copy: Copy, depth: Depth) -> VerifyResult | None:
        coordinator = self._coordinator
        if (finding := await self._run(copy.name, copy.location, copy, depth)) is None:
            return None
        finding.copy_version = finding.copy_version or copy.version
        drill = finding.as_drill()
        if depth == "boot" and finding.result == "good" and finding.stopped_by:
            drill.not_booted = NotBooted(
                time=drill.time, node=self._settings.node, cause=finding.stopped_by, detail=finding.detail
            )
        coordinator.metrics.observe_drill(copy, drill)
        try:
            await record_drill(coordinator.storage.stores[copy.store], copy.name, drill)
        except CoordinatorError as error:
            log.warning("a drill's result could not be recorded", location=copy.location, error=str(error))
            self._errors.append(str(error))
        if coordinator.catalog:
            coordinator.catalog.changed(copy)
        return finding

    async def _run(
        self, subject: str | Expected, location: str, copy: Copy, depth: Depth
    ) -> VerifyResult | None:
        """Check at `depth`, or as deep as the machine has room for, going by the size of `copy`."""
        settings, stepped_down = self._settings, ""
        toolkit = await asyncio.to_thread(RestoreConfig.of, settings)
        if depth != "checksum":
            room = await disk_at(toolkit.work_directory).run(
                _room, toolkit.work_directory, settings.disk_reserve
            )
            affordable, why = affordable_depth(copy, *room)
            if DEPTHS.index(affordable) < DEPTHS.index(depth):
                depth, stepped_down = affordable, why
        place = self._coordinator.storage.s3_options if copy.store == "s3" else settings.snapshot_directory
        assert place
        logging = settings.log_level, settings.log_format
        finding = await verify_in_subprocess(
            DrillJob(subject, place, settings.distribution, depth, toolkit, logging), location
        )
        if finding is None:
            return None
        finding.detail = "; ".join(filter(None, (finding.detail, stepped_down)))
        if stepped_down:
            finding.stopped_by = "resources"
        if finding.result == "inconclusive":
            self._errors.append(finding.detail)
        report = log.error if finding.result != "good" else log.warning if finding.stopped_by else log.info
        report(
            "drill ended",
            location=location,
            result=finding.result,
            depth=finding.depth,
            detail=finding.detail,
        )
        return finding


def stagger(own: str | None, nodes: Sequence[str], period: float) -> float:
    """Seconds after the tick, so that the control-plane nodes take turns."""
    return sorted(nodes).index(own) * min(MAX_STAGGER_SECONDS, period / len(nodes)) if own else 0


def _room(directory: Path, disk_reserve: int) -> tuple[int, int]:
    existing = next(path for path in (directory, *directory.parents) if path.exists())
    return spare_bytes(existing, disk_reserve), spare_memory()
