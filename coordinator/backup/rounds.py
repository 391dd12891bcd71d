"""Runs one round. `RoundRunner.run` shows the steps in order.

All members are saved at once, by this instance or by its peers, and each fails alone. The members' data is
compared while the uploads run, and the copies of a member that disagrees are marked as suspect.
"""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

import structlog

from coordinator.backup.gate import Gatekeeper, why_closed
from coordinator.backup.members.comparison import Comparison
from coordinator.backup.members.monitor import MemberMonitor
from coordinator.backup.members.roster import Roster, Rosters
from coordinator.backup.members.survey import STREAM_WAIT_SECONDS
from coordinator.backup.members.suspect_notes import SuspectNotes
from coordinator.backup.models import CopyResult, Progress, Round, RunningUpload, SaveRequest
from coordinator.backup.outcomes import Outcomes
from coordinator.backup.round_log import RoundLog, RoundLogEntry
from coordinator.backup.save import MAX_WAITING, Save, Saver
from coordinator.backup.versions import ClusterVersions, KnownVersions
from coordinator.catalog.queue import Receipt
from coordinator.config.repositories import StoreName, is_shared
from coordinator.core import names
from coordinator.core.durations import parse_duration
from coordinator.core.errors import BusyError, CoordinatorError, NothingToSaveError, UsageError, describe
from coordinator.core.tasks import AbandonedError, task_group
from coordinator.core.times import now
from coordinator.datastores.etcd.members import SMALL_DATABASE, Member
from coordinator.datastores.kinds import TRAITS
from coordinator.repository.copies import Copy, Failure
from coordinator.repository.note_types import Suspicion
from coordinator.repository.sidecars import Origin, Setup, Stamp

log = structlog.get_logger()

# Has the instance on a member's node do its part of a round, and returns that part when it has ended.
AskPeer = Callable[[Member, SaveRequest, Progress], Awaitable[Round]]

REPLY_WAIT_SECONDS = 4.0  # For the comparison of a small database. No reply waits for that of a large one.


class LiveRound:
    """The live progress of a running round, shared by its steps and by those who wait for it."""

    def __init__(
        self, entry: RoundLogEntry, request: SaveRequest, history: RoundLog, stores: Iterable[StoreName]
    ) -> None:
        self.entry, self.round, self.request = entry, entry.round, request
        self._history = history
        self.began = time.monotonic()
        self.admitted = asyncio.Event()  # The round was admitted, unless `refusal` says why not.
        self.refusal: Exception | None = None
        self.stored_locally = asyncio.Event()  # Each local copy is made or has failed.
        self.local_part_ended = asyncio.Event()  # The local copies are also compared and marked.
        self.saves_ended = asyncio.Event()  # Each member and store has a result, or is in `uploading`.
        self.reported = asyncio.Event()  # The catalog was waited for, and any early reply was given.
        self.answered = asyncio.Event()  # The round has its status. Only its comparison may still run.
        self.ended = asyncio.Event()  # Only uploads to optional stores may still run.
        self.part_ended = {store: asyncio.Event() for store in stores}  # A store's copies are all marked.
        self.changed = asyncio.Event()  # Set at each new result, and when a save ends.
        self.gatekeeper: Gatekeeper | None = None
        self.saves: list[Save] = []
        self.marked: set[tuple[str, StoreName]] = set()  # The results that the comparison was applied to.
        self.peer_is_publishing = False  # Whether a peer has yet to publish the records of its copies.
        self.streaming: set[str] = set()  # The nodes whose local copy this instance has yet to make.
        self.own: dict[tuple[str, StoreName], Copy] = {}  # This instance's copies, made or failed.
        self.receipts: list[Receipt] = []
        self.suspects: dict[str, str] | None = None  # Reasons by node. None until the members are compared.

    @property
    def doubts(self) -> dict[str, str]:
        """The nodes that were already suspect when this round saved them, each with its sidecar's reason."""
        return {node: c.origin.doubt for (node, _), c in self.own.items() if c.origin and c.origin.doubt}

    async def answer_early(self) -> None:
        """Set and store the round's status, and release the reply, before the comparison has ended."""
        self.round.status, self.round.progress = self.round.outcome, []
        await self._history.add(self.entry)
        self.answered.set()


@dataclass(frozen=True)
class RoundRunner:
    """Saves and compares the members for a round. `RoundManager` decides when, and owns the task."""

    rosters: Rosters
    saver: Saver
    members: MemberMonitor
    notes: SuspectNotes
    outcomes: Outcomes
    ask_peer: AskPeer
    token_hash: Callable[[], Awaitable[str]]
    refresh_settings: Callable[[Round], Awaitable[None]]
    optional_wait: float  # The seconds that optional stores get once the other copies are made.
    versions: KnownVersions
    setup: Setup = field(default_factory=Setup)

    async def run(self, live: LiveRound, end_early: Callable[[], Awaitable[None]]) -> None:
        """Run a round. Raises only to refuse it, before `live.admitted` is set.

        If uploads to optional stores outlast the rest, `end_early` is called to end the round without them.
        This call returns once they have ended too.
        """
        round_, request = live.round, live.request

        # Discover the members, and choose those to save.
        roster, token_hash, _, _ = await asyncio.gather(
            self.rosters.current(), self.token_hash(), self.refresh_settings(round_), self.versions.load()
        )
        versions = await self.versions.given(roster.facts)
        suspects = await self.members.known_suspects(roster)
        nodes = self._admit(roster, request, scheduled=round_.trigger != "on-demand")
        live.saves = [
            self._new_save(live, roster, n, token_hash, versions, suspects.get(n, "")) for n in nodes
        ]
        live.admitted.set()

        async with task_group() as group:
            # Save each member. The comparison starts once the local copies are made.
            saving = [group.create_task(self._save_member(live, roster, save)) for save in live.saves]
            comparing = group.create_task(self._compare_and_mark(live, roster))
            goes_on = await self._wait_for_saves(live, saving)

            # Report the results.
            round_.snapshots.sort(key=lambda copy: (copy.node, copy.store))
            for event in (live.stored_locally, live.saves_ended, live.changed):
                event.set()
            catalog = await self.outcomes.catalog_state(live.receipts)
            round_.catalog = "pending" if live.peer_is_publishing else catalog
            # Other rounds are followed by retention, which must wait. So must a gate.
            if round_.trigger == "on-demand" and not round_.gate:
                await self._reply_in_time(live, roster, comparing)
            live.reported.set()

            # Prove and hold the copies, once it is known which of them are suspect.
            if round_.gate:
                await comparing
                await self._run_gate(live)

            if goes_on:
                await comparing
                await end_early()
                await self._mark_until(live, lambda: all(task.done() for task in saving))

    async def _run_gate(self, live: LiveRound) -> None:
        """Have the copies drilled and held, and judge the result. A gate that is left running fails."""
        round_, gate = live.round, live.round.gate
        assert gate and live.gatekeeper
        with contextlib.suppress(AbandonedError):
            async with self.saver.interrupter.scope():
                await live.gatekeeper.run(round_, {n for n, _ in live.own}, fan_out=live.request.fan_out)
            gate.errors += why_closed(round_, now())
            gate.status = "failed" if gate.errors else "passed"

    async def _wait_for_saves(self, live: LiveRound, saving: Sequence[asyncio.Task[None]]) -> bool:
        """Wait for the tasks of the saves, but only briefly for their uploads to optional stores.

        Return whether any goes on. Those uploads are then listed in the round's `uploading`.
        """
        for save, task in zip(live.saves, saving, strict=True):
            task.add_done_callback(lambda _: live.changed.set())
            await save.required_ended.wait()
        if saving:  # Not `gather`, which would cancel each save a second time, during its cleanup.
            await asyncio.wait(saving, timeout=self.optional_wait)
        running = [save for save, task in zip(live.saves, saving, strict=True) if not task.done()]
        live.round.uploading += [
            RunningUpload(node=save.progress.node, store=store)
            for save in running
            for store in self.saver.stores
            if store not in save.settled
        ]
        return bool(running)

    def _admit(self, roster: Roster, request: SaveRequest, *, scheduled: bool) -> list[str]:
        """Return the nodes to save, or raise why the round is refused."""
        here, has_members = self.rosters.node, TRAITS[self.saver.datastore.kind].has_members
        if not roster.members:
            if roster.learning:
                raise NothingToSaveError(
                    f"the member on {here} is still a learner", "ask the coordinator on another node"
                )
            etcd_nodes = roster.facts.etcd_nodes
            if has_members and self.rosters.per_node and etcd_nodes and here not in etcd_nodes:
                raise NothingToSaveError(
                    f"etcd does not answer, and {here} is no etcd node", "ask the coordinator on one that is"
                )
            names.check_prefix(request.name, here, self.saver.datastore.kind)
            # Without a member list, this node's save is reported as failed.
            return [here] if isinstance(roster.membership, CoordinatorError) else []
        wanted = {node.lower() for node in request.nodes}
        if self.rosters.per_node and (scheduled or not request.fan_out):
            if roster.own is None:
                hint = "its member is still a learner" if roster.learning else "if it has one, set node-name"
                raise NothingToSaveError(f"no voting etcd member runs on {here}", hint)
            wanted = {roster.own}
        if unknown := sorted(wanted - roster.members.keys()):
            what = "voting etcd member" if has_members else "server of this cluster"
            raise UsageError(
                f"no {what} runs on {unknown[0]!r}", f"the nodes are {', '.join(roster.members)}"
            )
        members = {node: member for node, member in roster.members.items() if not wanted or node in wanted}
        for node, member in members.items():
            names.check_prefix(request.name, node, self.saver.datastore.kind)
            # Requests must not crowd out the schedule.
            if self.saver.queues[member.id].full and not scheduled:
                raise BusyError(
                    f"{MAX_WAITING} saves are waiting for {node} already", "try again when they are done"
                )
        return list(members)

    def _is_saved_here(self, node: str, roster: Roster) -> bool:
        return node in roster.members and (not self.rosters.per_node or node == roster.own)

    def _new_save(
        self,
        live: LiveRound,
        roster: Roster,
        node: str,
        token_hash: str,
        versions: ClusterVersions,
        doubt: str,
    ) -> Save:
        """Add a member's save to the progress and to the member's queue.

        This must not wait, or other rounds could be admitted beyond the queue's limit meanwhile.
        """
        origin = Origin(
            prefix=live.request.name,
            node=node,
            round=live.round.id,
            trigger=live.round.trigger,
            cluster_uid=roster.uid_given(None) or "",
            token_hash=token_hash,
            members=tuple(roster.members),
            doubt=doubt,
            kubernetes_version=versions.kubernetes,
            distribution_version=versions.distribution,
            cluster_kind=versions.kind,
            setup=self.setup,
        )
        progress = Progress(node=node, uploaded=0 if self.saver.remotes else None)
        live.round.progress.append(progress)
        if self._is_saved_here(node, roster):
            live.streaming.add(node)
            self.saver.queues[roster.members[node].id].saves += 1
        save = Save(Stamp(origin, roster.facts.extra_metadata), progress, partial(self._publish, live))
        if live.gatekeeper and live.request.hold:
            save.holding = partial(live.gatekeeper.holding_ahead, duration=parse_duration(live.request.hold))
        return save

    async def _save_member(self, live: LiveRound, roster: Roster, save: Save) -> None:
        """Save one member, here or on its peer."""
        node = save.progress.node
        try:
            if isinstance(roster.membership, CoordinatorError):
                await self.saver.fail(save, roster.membership)
            elif not self._is_saved_here(node, roster):
                await self._save_on_peer(live, roster.members[node], save, roster.own)
            else:
                try:
                    await self.saver.save(save, roster.members[node], roster.membership)
                finally:
                    self.saver.queues[roster.members[node].id].saves -= 1
        finally:
            save.required_ended.set()

    async def _save_on_peer(self, live: LiveRound, member: Member, save: Save, own: str | None) -> None:
        node = save.progress.node
        # One drill is enough. It falls to a peer if no copy will be on this disk.
        is_first = save is live.saves[0] and all(one.progress.node != own for one in live.saves)
        request = SaveRequest(
            name=live.request.name,
            nodes=[node],
            round=live.round.id,
            fan_out=False,
            verify=live.request.verify and is_first,
            hold=live.request.hold,
        )
        try:
            async with self.saver.interrupter.scope():
                theirs = await self.ask_peer(member, request, save.progress)
        except (CoordinatorError, AbandonedError) as error:
            await self.saver.fail(save, error)
            return
        live.round.snapshots += theirs.snapshots
        live.round.uploading += theirs.uploading
        if live.round.gate and theirs.gate:
            live.round.gate.warnings += theirs.gate.warnings
        live.round.progress.remove(save.progress)
        live.peer_is_publishing |= theirs.catalog == "pending"
        live.changed.set()

    def _publish(self, live: LiveRound, outcome: Copy | Failure) -> CopyResult:
        """Report one store's outcome as soon as it is known, and show it in the live progress."""
        result = self.outcomes.report(outcome, time.monotonic() - live.began, live.receipts, compared=False)
        live.round.snapshots.append(result)
        with contextlib.suppress(ValueError):
            live.round.uploading.remove(RunningUpload(node=result.node, store=result.store))
        live.own[result.node, result.store] = outcome if isinstance(outcome, Copy) else outcome.copy
        if not is_shared(result.store):
            live.streaming.discard(result.node)
        if not live.streaming:
            live.stored_locally.set()
        live.changed.set()
        return result

    async def _reply_in_time(self, live: LiveRound, roster: Roster, comparing: asyncio.Task[None]) -> None:
        """Wait briefly for the task `comparing`, and let the reply go out without it if it has not ended.

        The wait is `REPLY_WAIT_SECONDS` for a small database, and zero for a large one. If there is no result
        by then, the reply shows copies as suspect where an earlier comparison found their member suspect.
        """
        round_ = live.round
        await asyncio.wait([comparing], timeout=REPLY_WAIT_SECONDS if _is_small(round_) else 0)
        if round_.comparison == "running" and not round_.comparison_detail:
            known = await self.members.known_suspects(roster)
            for copy in round_.snapshots:
                if not copy.error:
                    copy.suspect = copy.suspect or known.get(copy.node)
        if not comparing.done():
            await live.answer_early()

    async def _compare_and_mark(self, live: LiveRound, roster: Roster) -> None:
        """Compare the members once the local copies are made, then mark each copy as it arrives."""
        round_ = live.round
        await live.stored_locally.wait()
        if not _has_copy(round_):
            live.local_part_ended.set()
            await live.saves_ended.wait()
        elif round_.trigger == "on-demand" and not _is_small(round_):  # Hashing would slow the reply.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(live.reported.wait(), STREAM_WAIT_SECONDS)
        comparison, live.suspects = await self._compare(live, roster)
        round_.comparison_detail = comparison.summary
        await self._mark_until(live, live.saves_ended.is_set)
        round_.comparison = comparison.result

    async def _mark_until(self, live: LiveRound, has_ended: Callable[[], bool]) -> None:
        """Mark each result as it arrives, since uploads and peers may end long after the comparison."""
        while True:
            is_last = has_ended()
            live.changed.clear()
            await self._mark(live, [c for c in live.round.snapshots if (c.node, c.store) not in live.marked])
            if is_last:
                return
            await live.changed.wait()

    async def _compare(self, live: LiveRound, roster: Roster) -> tuple[Comparison, dict[str, str]]:
        """Return the comparison and, by node, why its copies are suspect. Never raises."""
        if not _has_copy(live.round):
            return Comparison(), live.doubts  # An upload that seemed to fail may have made a copy.
        try:
            async with self.saver.interrupter.scope():
                return await self.members.judge(roster, live.doubts)
        except Exception as error:  # The saves must outlive a bug in the comparison.
            expected = isinstance(error, AbandonedError)
            log.warning("the members were not compared", error=describe(error), exc_info=not expected)
            left_out = dict.fromkeys(roster.members, describe(error))
            return Comparison(left_out=left_out), live.doubts | await self.members.known_suspects(roster)

    async def _mark(self, live: LiveRound, copies: Sequence[CopyResult]) -> None:
        """Apply the comparison's result to `copies`.

        A copy from a suspect node gets a note that marks it as suspect. A copy whose sidecar states a doubt
        that no longer applies gets a note that clears it. Copies that this instance made and that are not
        suspect are counted as successes in the metrics.
        """
        remotes: set[StoreName] = set()
        cleared: list[Copy] = []
        suspects = live.suspects or {}
        for copy in copies:
            own, doubt = live.own.get((copy.node, copy.store)), live.doubts.get(copy.node)
            reason = suspects.get(copy.node) or (copy.suspect if own else None)  # The reply has said so.
            if reason and not copy.error:
                copy.suspect = copy.suspect or reason
            # A failed upload gets its note too, since replication may have made the copy by now.
            noted = copy.name and (is_shared(copy.store) or (own and not copy.error)) and (reason or doubt)
            if noted:
                note = Suspicion(reason=noted, round=live.round.id, cleared=not reason)
                self.notes.add(copy.store, copy.name, note)
            if is_shared(copy.store) and (noted or not copy.error):
                remotes.add(copy.store)
            if own and not copy.error:
                self.outcomes.confirm(copy)
                if doubt and not copy.suspect:
                    cleared.append(own)
        live.marked |= {(copy.node, copy.store) for copy in copies}
        for store, count in Counter(store for _, store in live.marked).items():
            if count == len(live.saves) and store in live.part_ended:
                live.part_ended[store].set()
        await self._write_notes(self.saver.local.name)
        live.local_part_ended.set()
        await asyncio.gather(*map(self._write_notes, remotes))
        if catalog := self.outcomes.catalog:
            for stored in cleared:  # Its record may have been written before its note.
                catalog.stored(stored)

    async def _write_notes(self, store: StoreName) -> None:
        try:
            async with self.saver.interrupter.scope() if is_shared(store) else contextlib.nullcontext():
                await self.notes.flush(store)
        except (CoordinatorError, AbandonedError) as error:
            log.error("the result of a comparison is not noted yet; that will be retried", error=str(error))


def _has_copy(round_: Round) -> bool:
    return any(not copy.error for copy in round_.snapshots)


def _is_small(round_: Round) -> bool:
    sizes = [*(member.total for member in round_.progress), *(copy.size for copy in round_.snapshots)]
    return max(sizes, default=0) <= SMALL_DATABASE
