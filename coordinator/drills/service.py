"""The scheduled restore drills of `serve`.

In each store, a drill restores the newest copy, reads one older copy again, replays the journal, and reads
the recovery kits. This module picks the copies and records the results. The checks of copies and of the
journal run in a child process, one at a time.
The stores take turns, so one that hangs or is slow keeps no other from being drilled.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

import structlog

from coordinator.backup.members.roster import Roster, Rosters
from coordinator.config.repositories import StoreName
from coordinator.config.settings import Settings
from coordinator.core import names
from coordinator.core.cron import Schedule
from coordinator.core.disks import disk_at
from coordinator.core.errors import CoordinatorError, describe
from coordinator.core.files import spare_bytes
from coordinator.core.memory import spare_memory
from coordinator.core.scheduler import Clock, Scheduler
from coordinator.core.tasks import task_group
from coordinator.core.times import Moment
from coordinator.datastores.etcd.cluster import EtcdCluster
from coordinator.datastores.etcd.watch import connect_to_member
from coordinator.drills import choice
from coordinator.drills.child_process import DrillJob, verify_in, verify_in_subprocess
from coordinator.drills.kits import drill_kits
from coordinator.drills.models import EndedDrill
from coordinator.drills.verify import VerifyResult
from coordinator.drills.verify_journal import JournalTarget, journal_location
from coordinator.journal.models import JOURNAL_DRILL_LABEL, JournalDrill, StoreWriting
from coordinator.journal.segment_store import SegmentStore
from coordinator.journal.windows import window_for, windows
from coordinator.repository.asking import NoAnswerError, ask_each, unless_hung
from coordinator.repository.copies import Copy, same_snapshot
from coordinator.repository.note_types import DEPTHS, Depth, Drill, NotBooted, Result
from coordinator.repository.notes import list_with_notes, record_drill
from coordinator.repository.ownership import why_not_ours
from coordinator.repository.repository import Repository
from coordinator.repository.storage import Storage
from coordinator.restore.config import RestoreConfig

log = structlog.get_logger()

T = TypeVar("T")

MAX_STAGGER_SECONDS = 20 * 60
_MAX_TRIES = 3  # After a damaged copy the next one is drilled, so that a good one is known.
TURN_SECONDS = 30 * 60  # After so long, a check no longer keeps those of other stores waiting.


class DrillMetrics(Protocol):
    """The metrics that drills set."""

    def expect_boot_drills(self) -> None: ...

    def observe_drill(self, copy: Copy, drill: Drill) -> None: ...


def _free_resources(directory: Path, disk_reserve: int) -> tuple[int, int]:
    """Return the bytes of disk and of memory that a drill in `directory` may use. Blocking."""
    existing = next(path for path in (directory, *directory.parents) if path.exists())
    return spare_bytes(existing, disk_reserve), spare_memory()


@dataclass(kw_only=True)
class Drills:
    """Proves on a schedule that this instance's copies, and the journal, can be restored."""

    settings: Settings
    storage: Storage
    etcd: EtcdCluster
    rosters: Rosters
    metrics: DrillMetrics
    clock: Clock
    known_suspects: Callable[[Roster], Awaitable[Mapping[str, str]]]  # Why each suspect node is in doubt.
    journal_state: Callable[[Repository], StoreWriting]
    count_journal_drill: Callable[[StoreName, Result], object]
    publish: Callable[[Copy], object] | None  # Queues an update of the copy's record in the catalog.
    report_error: Callable[[str], None]
    report_success: Callable[[], None]
    on_ended: Callable[[EndedDrill], None] = lambda _: None
    verify: Callable[[DrillJob, str], Awaitable[VerifyResult | None]] = verify_in_subprocess
    free_resources: Callable[[Path, int], tuple[int, int]] = _free_resources
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)  # Held by the check that runs.
    _errors: list[str] = field(default_factory=list)  # What kept the present drill from a verdict.
    _given_up: set[StoreName] = field(default_factory=set)  # The stores that the present drill leaves alone.

    async def run(self, schedule: Schedule) -> None:
        """Drill at each tick of the schedule, until cancelled."""
        if self.settings.drill_depth == "boot":
            self.metrics.expect_boot_drills()
        on_tick = partial(self.on_tick, schedule)
        await Scheduler(schedule, on_tick, last_run=self._last_run, clock=self.clock, name="drills").run()

    async def _last_run(self) -> datetime | None:
        """Return when one of this instance's copies was last drilled, or None if there are no copies.

        The scheduler uses this to catch up on a missed drill. If no copy was ever drilled, the time of the
        oldest one is returned. Otherwise a service that restarts often might never reach its first drill.
        """
        own = partial(self._own_copies, roster=await self.rosters.current())
        listed = await ask_each(self.storage.stores.values(), own)
        copies = [copy for found in listed.results.values() for copy in found]
        drilled = max((copy.drill.time for copy in copies if copy.drill), default=None)
        return drilled or min((copy.created for copy in copies if copy.origin), default=None)

    async def on_tick(self, schedule: Schedule, tick: datetime) -> None:
        """Wait for this node's turn, and then run one drill."""
        roster, period = await self.rosters.current(), schedule.next_after(tick) - tick
        await self.clock.sleep(stagger(roster.own, list(roster.members), period.total_seconds()))
        await self.drill(await self.rosters.current())

    async def drill(self, roster: Roster) -> None:
        """Run one drill. Report an error if any step failed, or if a check ended without a verdict.

        A destination that is not required is left out of that report.
        """
        self._errors.clear()
        self._given_up.clear()
        try:
            await self._drill_stores(roster)
        except Exception as error:
            self.report_error(self._errors[0] if self._errors else describe(error))
            raise
        if self._errors:
            self.report_error(self._errors[0])
        else:
            self.report_success()

    async def _own_copies(self, store: Repository, roster: Roster) -> list[Copy]:
        return await own_copies(store, roster, self.settings.node, per_node=self.rosters.per_node)

    async def _drill_stores(self, roster: Roster) -> None:
        """In each store, drill the newest copy, then check some older ones, and then drill the journal.

        The newest local copy is drilled only if no remote copy could be proven, as when none can be decrypted
        here. The remote ones come first since they survive a disaster.
        """
        local, checked = self.storage.local, set[tuple[StoreName, str]]()

        async def list_copies(store: Repository) -> list[Copy]:
            try:
                return await self._unless_hung(store, self._own_copies(store, roster))
            except CoordinatorError as error:
                log.warning("no drill in a store that cannot be listed", store=store.name, error=str(error))
                self._note_error(store, str(error))
                self._given_up.add(store.name)
                return []

        async def unread_in(store: Repository) -> list[Copy]:
            return [copy for copy in await listings[store.name] if (copy.store, copy.name) not in checked]

        async def check(copy: Copy, depth: Depth = self.settings.drill_depth) -> VerifyResult | None:
            if copy.store in self._given_up or (copy.store, copy.name) in checked:
                return None
            checked.add((copy.store, copy.name))
            return await self.drill_copy(copy, choice.possible_depth(copy, depth))

        async def prove_newest(store: Repository) -> bool:
            for copy in choice.newest_first(await unread_in(store), self.clock.now())[:_MAX_TRIES]:
                if (outcome := await check(copy)) is None:
                    continue
                if outcome.result != "damaged":
                    not_decrypted = copy.name.endswith(names.AGE_SUFFIX) and not outcome.summary
                    return outcome.result == "good" and not not_decrypted
                # If it was broken when saved, so is the local copy, and no checksum would ever show that.
                if local_copy := next((c for c in await unread_in(local) if same_snapshot(c, copy)), None):
                    await check(local_copy)
            return False

        async def prove_local() -> bool:
            for proof in asyncio.as_completed(list(proofs.values())):
                if await proof:
                    return True
            return await prove_newest(local)

        async def drill_store(store: Repository) -> None:
            await (proofs[store.name] if store.shared else prove_local())
            for marked in choice.unconfirmed_damage(await unread_in(store))[:_MAX_TRIES]:
                await check(marked, choice.rereading_depth(marked))
            if older := choice.next_in_rotation(await unread_in(store)):
                await check(older, choice.rereading_depth(older))
            if store.name not in self._given_up and self.journal_state(store).state in ("writing", "failing"):
                await self.drill_journal(store)
            if store.name not in self._given_up and self.settings.recovery_kit_to:
                await self._drill_kits(store, roster)

        async with task_group() as tasks:
            listings = {
                name: tasks.create_task(list_copies(one)) for name, one in self.storage.stores.items()
            }
            proofs = {store.name: tasks.create_task(prove_newest(store)) for store in self.storage.remotes}
            for store in self.storage.stores.values():
                tasks.create_task(drill_store(store))

    async def _unless_hung(self, store: Repository, work: Awaitable[T]) -> T:
        """Await work in a store. With several remotes, raise `NoAnswerError` soon after that one hangs."""
        return await (unless_hung(store, work) if store.shared and self.storage.remotes[1:] else work)

    def _note_error(self, store: Repository, error: str) -> None:
        if store.config.required:
            self._errors.append(error)

    async def drill_copy(self, copy: Copy, depth: Depth) -> VerifyResult | None:
        """Check one copy and record the result. Return None if the copy has been pruned meanwhile."""
        if (outcome := await self._run_job(copy.name, copy.location, copy, depth)) is None:
            return None
        outcome.copy_version = outcome.copy_version or copy.version
        drill = outcome.as_drill(self.clock)
        if depth == "boot" and outcome.result == "good" and outcome.stopped_by:
            drill.not_booted = NotBooted(
                time=drill.time, node=self.settings.node, cause=outcome.stopped_by, detail=outcome.detail
            )
        self.metrics.observe_drill(copy, drill)
        self.on_ended(EndedDrill(copy.store, copy, drill))
        store = self.storage.stores[copy.store]
        try:
            await self._unless_hung(store, record_drill(store, copy.name, drill))
        except CoordinatorError as error:
            log.warning("a drill's result could not be recorded", location=copy.location, error=str(error))
            self._note_error(store, str(error))
        if self.publish:
            self.publish(replace(copy, drill=drill))
        return outcome

    async def _drill_kits(self, store: Repository, roster: Roster) -> None:
        """Read the cluster's recovery kits in a store. With scope node, each member reads its own."""
        peers = set(roster.members) - {roster.own, self.settings.node} if self.rosters.per_node else ()
        try:
            await self._unless_hung(store, drill_kits(store, self.settings, roster.cluster.uid, peers))
        except CoordinatorError as error:
            log.warning("the recovery kits could not be drilled", store=store.name, error=str(error))
            self._note_error(store, str(error))

    async def drill_journal(self, store: Repository | None = None) -> None:
        """Check that a store's journal replays to its end from a base in that store, and note the result.

        By default that is the main store. At depth "boot", the hash of the replayed data is compared with a
        live member's hash at the same revision. An error is logged and kept for `drill`, not raised.
        """
        store, depth = store or self.storage.journal_store, self.settings.drill_depth
        try:
            segments = await SegmentStore(store).segments()
            found = await asyncio.to_thread(windows, segments, await list_with_notes(store))
            window = window_for(Moment(), found, store.now())
            live_hash = None
            with contextlib.suppress(CoordinatorError):  # The rest of the drill needs no cluster.
                roster = await self.rosters.current()
                # A suspect member's hash would make an intact journal look damaged.
                suspects = [roster.members[node].id for node in await self.known_suspects(roster)]
                async with connect_to_member(self.etcd, suspects) as member:
                    live_hash = await member.hash_at(window.span.last)
            expected = JournalTarget(str(window.span.stretch), window.span.last, *live_hash or ())
            outcome = await self._run_job(expected, journal_location(store), window.bases[-1], depth)
            assert outcome
            self.count_journal_drill(store.name, outcome.result)
            drill = JournalDrill(**outcome.as_drill(self.clock).model_dump())
            self.on_ended(EndedDrill(store.name, None, drill))
            await self._unless_hung(store, store.notes.put(JOURNAL_DRILL_LABEL, drill))
        except CoordinatorError as error:
            log.warning("the journal could not be drilled", store=store.name, error=str(error))
            self._note_error(store, str(error))

    async def _run_job(
        self, subject: str | JournalTarget, location: str, copy: Copy, depth: Depth
    ) -> VerifyResult | None:
        """Run one check and log its result. Return None if the copy has been deleted meanwhile.

        `subject` is a copy's name or a point in the journal, and `location` names it in messages. `copy` is
        that copy, or the journal's base snapshot. If this machine lacks the disk or memory to check a copy of
        that size at `depth`, a shallower check is run, and the result says why.
        """
        settings, store, stepped_down = self.settings, self.storage.stores[copy.store], ""
        config = await asyncio.to_thread(RestoreConfig.of, settings)
        with contextlib.suppress(CoordinatorError):  # The check reports an identity file that cannot be used.
            config = await config.for_store(store, self.storage.stores.values())
        async with self._taking_turn() as overran:
            if depth != "checksum":
                directory = config.work_directory
                free = await disk_at(directory).run(self.free_resources, directory, settings.disk_reserve)
                affordable, why = choice.affordable_depth(copy, *free)
                if DEPTHS.index(affordable) < DEPTHS.index(depth):
                    depth, stepped_down = affordable, why
            if address := store.backend.address:
                logging = settings.log_level, settings.log_format
                check = self.verify(
                    DrillJob(subject, address, settings.distribution, depth, config, logging), location
                )
            else:  # No other process can open it.
                check = verify_in(store, subject, depth, config)
            try:
                outcome = await self._unless_hung(store, check)
            except NoAnswerError as error:
                self._given_up.add(store.name)
                outcome = VerifyResult(location=location, result="inconclusive", detail=str(error))
        if outcome is None:
            return None
        if stepped_down:
            outcome.detail = "; ".join(filter(None, (outcome.detail, stepped_down)))
            outcome.stopped_by = "resources"
        if outcome.result == "inconclusive":
            self._note_error(store, outcome.detail)
            if overran.is_set():
                self._given_up.add(store.name)
        report = log.error if outcome.result != "good" else log.warning if outcome.stopped_by else log.info
        report("drill ended", location=location, **outcome.model_dump(include={"result", "depth", "detail"}))
        return outcome

    @contextlib.asynccontextmanager
    async def _taking_turn(self) -> AsyncIterator[asyncio.Event]:
        """Keep other checks waiting during the block, for at most `TURN_SECONDS`. Then the event is set."""
        await self.turn.acquire()
        ended = asyncio.Event()

        def end_turn() -> None:
            ended.set()
            self.turn.release()

        timer = asyncio.get_running_loop().call_later(TURN_SECONDS, end_turn)
        try:
            yield ended
        finally:
            timer.cancel()
            if not ended.is_set():
                self.turn.release()


def stagger(own: str | None, nodes: Sequence[str], period: float) -> float:
    """Return the seconds that node `own` waits after a tick, so that the control-plane nodes take turns."""
    return sorted(nodes).index(own) * min(MAX_STAGGER_SECONDS, period / len(nodes)) if own else 0


async def own_copies(store: Repository, roster: Roster, node: str, *, per_node: bool) -> list[Copy]:
    """List the copies in a store that this instance drills and reports in its metrics.

    In the local store those are all copies, and in a shared store this cluster's. `per_node` is set for scope
    node, and narrows a shared store to the copies taken from this instance's member. The member whose node
    name sorts first also takes the copies of nodes that have left. `node` is this host's name, used if the
    roster does not say which member is ours.
    """

    def is_own(copy: Copy) -> bool:
        if per_node:
            is_member = copy.taken_from in roster.members
            owner = copy.taken_from if is_member else min(roster.members, default=node)
            if owner != (roster.own or node):
                return False
        same_uid = bool(copy.cluster_uid) and copy.cluster_uid == roster.cluster.uid
        return same_uid or why_not_ours(copy, copy.taken_from, roster.cluster) is None

    return [copy for copy in await list_with_notes(store) if not store.shared or is_own(copy)]
