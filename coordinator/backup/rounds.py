"""A round: every member saved at once, by this instance or by its peers, each failing alone."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace

from coordinator.backup.members.roster import Roster, Rosters
from coordinator.backup.models import CopyResult, Progress, Round, SaveRequest
from coordinator.backup.outcomes import Outcomes
from coordinator.backup.save import MAX_WAITING, Lane, Save, Saver
from coordinator.catalog.queue import Receipt
from coordinator.core import names
from coordinator.core.errors import (
    BusyError,
    CoordinatorError,
    NothingToSaveError,
    TransientError,
    UsageError,
)
from coordinator.core.tasks import AbandonedError
from coordinator.datastores.etcd.members import Member, Membership
from coordinator.repository.copies import Copy, Failure
from coordinator.repository.sidecars import Origin, Stamp

# Has the instance on a member's node do its part of a round, and gives that part when it has ended.
AskPeer = Callable[[Member, SaveRequest, Progress], Awaitable[Round]]

MAX_SCHEDULED_UPLOADS = 3  # For each member. Each holds memory, descriptors and a spool file.


@dataclass
class RoundState:
    """How far a round has come, for the comparison that runs beside it."""

    roster: Roster | None = None
    own_copies: list[CopyResult] = field(default_factory=list)  # Without those of the peers.
    doubts: dict[str, str] = field(default_factory=dict)  # By node, as the sidecars of those copies say.
    copies_in_doubt: dict[tuple[str, str], Copy] = field(default_factory=dict)  # By node and store.
    changed: asyncio.Event = field(default_factory=asyncio.Event)  # Set at each outcome, and at the end.
    stored_locally: asyncio.Event = field(default_factory=asyncio.Event)  # Each local copy is made or failed.
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class RoundRunner:
    def __init__(
        self,
        rosters: Rosters,
        saver: Saver,
        outcomes: Outcomes,
        *,
        ask_peer: AskPeer,
        token_hash: Callable[[], Awaitable[str]],
        refresh_settings: Callable[[Round], Awaitable[None]] = lambda _: asyncio.sleep(0),
        known_suspects: Callable[[Roster], Awaitable[Mapping[str, str]]] = lambda _: asyncio.sleep(0, {}),
    ) -> None:
        self.streams = 0  # Saves that have not yet made their local copy.
        self._refresh_settings = refresh_settings
        self._known_suspects = known_suspects
        self._scheduled_uploads: Counter[int] = Counter()
        self._rosters = rosters
        self._saver = saver
        self._outcomes = outcomes
        self._ask_peer = ask_peer
        self._token_hash = token_hash
        self._lanes: dict[int, Lane] = defaultdict(Lane)

    async def run(
        self,
        round_: Round,
        request: SaveRequest,
        on_admitted: Callable[[], None],
        state: RoundState | None = None,
    ) -> None:
        """Fill in `round_` as copies are made. Only a refusal raises, and only before `on_admitted`.

        A caller that gives a `state` compares the members, and confirms each copy to `Outcomes` afterwards.
        """
        started, compared, state = time.monotonic(), state is None, state or RoundState()
        roster, token_hash, _ = await asyncio.gather(
            self._rosters.current(), self._token_hash(), self._refresh_settings(round_)
        )
        state.roster = roster
        suspects = await self._known_suspects(roster)
        members = self._admit(roster, request, scheduled=round_.trigger != "on-demand")
        on_admitted()
        origin = Origin(
            prefix=request.name,
            node=self._rosters.node,
            round=round_.id,
            trigger=round_.trigger,
            cluster_uid=roster.uid_given(None) or "",
            token_hash=token_hash,
            members=tuple(roster.members),
        )
        receipts: list[Receipt] = []
        parts: list[Round] = []
        streaming = {node for node in members if self._is_ours(node, roster)}

        def on_outcome(outcome: Copy | Failure) -> None:
            result = self._outcomes.report(outcome, time.monotonic() - started, receipts, compared=compared)
            round_.snapshots.append(result)
            state.own_copies.append(result)
            stamped = (outcome if isinstance(outcome, Copy) else outcome.copy).origin
            if stamped and stamped.doubt:
                state.doubts[result.node] = stamped.doubt
                if isinstance(outcome, Copy):
                    state.copies_in_doubt[result.node, result.store] = outcome
            if result.store == "local":
                streaming.discard(result.node)
            if not streaming:
                state.stored_locally.set()
            state.changed.set()

        def save_of(node: str) -> Save:
            progress = Progress(node=node, uploaded=0 if "s3" in self._saver.stores else None)
            round_.progress.append(progress)
            own = replace(origin, node=node, doubt=suspects.get(node, ""))
            return Save(Stamp(own, roster.facts.extra_metadata), progress, on_outcome)

        async def delegate(save: Save, member: Member) -> None:
            part = SaveRequest(name=request.name, nodes=[save.progress.node], round=round_.id, fan_out=False)
            try:
                async with self._saver.interrupter.scope():
                    theirs = await self._ask_peer(member, part, save.progress)
                parts.append(theirs)
                round_.snapshots += theirs.snapshots
                round_.progress.remove(save.progress)
                state.changed.set()
            except (CoordinatorError, AbandonedError) as error:
                await self._saver.fail(save, error)

        if isinstance(roster.membership, CoordinatorError):
            await self._saver.fail(save_of(self._rosters.node), roster.membership)
        else:
            async with asyncio.TaskGroup() as group:
                for node, member in members.items():
                    if self._is_ours(node, roster):
                        self._lanes[member.id].saves += 1
                        group.create_task(self._save(save_of(node), member, roster.membership))
                    else:
                        group.create_task(delegate(save_of(node), member))

        round_.snapshots.sort(key=lambda copy: (copy.node, copy.store))
        for event in (state.stored_locally, state.ended, state.changed):
            event.set()
        catalog = await self._outcomes.catalog_state(receipts)
        round_.catalog = "pending" if any(part.catalog == "pending" for part in parts) else catalog

    def _is_ours(self, node: str, roster: Roster) -> bool:
        return not self._rosters.per_node or node == roster.own

    def _admit(self, roster: Roster, request: SaveRequest, *, scheduled: bool) -> Mapping[str, Member]:
        here = self._rosters.node
        if not roster.members:
            if roster.learning:
                raise NothingToSaveError(
                    f"the member on {here} is still a learner", "ask the coordinator on another node"
                )
            etcd_nodes = roster.facts.etcd_nodes
            if self._rosters.per_node and etcd_nodes and here not in etcd_nodes:
                raise NothingToSaveError(
                    f"etcd does not answer, and {here} is no etcd node", "ask the coordinator on one that is"
                )
            names.check_prefix(request.name, here)
            return {}
        wanted = {node.lower() for node in request.nodes}
        if self._rosters.per_node and (scheduled or not request.fan_out):
            if roster.own is None:
                cause = "its member is still a learner" if roster.learning else "if it has one, set node-name"
                raise NothingToSaveError(f"no voting etcd member runs on {here}", f"{cause}")
            wanted = {roster.own}
        if unknown := sorted(wanted - roster.members.keys()):
            raise UsageError(
                f"no voting etcd member runs on {unknown[0]!r}", f"the nodes are {', '.join(roster.members)}"
            )
        members = {node: member for node, member in roster.members.items() if not wanted or node in wanted}
        for node, member in members.items():
            names.check_prefix(request.name, node)
            if self._lanes[member.id].full and not scheduled:  # Requests must not crowd out the schedule.
                raise BusyError(
                    f"{MAX_WAITING} saves are waiting for {node} already", "try again when they are done"
                )
        return members

    async def _save(self, save: Save, member: Member, membership: Membership) -> None:
        """Save one member. If too many scheduled uploads still run, leave this one to the late upload."""
        lane, report, cut_off = self._lanes[member.id], save.on_outcome, asyncio.timeout(None)
        streaming, uploading = True, False

        def on_outcome(outcome: Copy | Failure) -> None:
            nonlocal streaming, uploading
            report(outcome)
            if streaming and "local" in save.settled:
                streaming = False
                self.streams -= 1
                if save.stamp.origin.trigger != "scheduled" or save.settled == self._saver.stores.keys():
                    return
                if self._scheduled_uploads[member.id] >= MAX_SCHEDULED_UPLOADS:
                    cut_off.reschedule(0)
                else:
                    uploading = True
                    self._scheduled_uploads[member.id] += 1

        save.on_outcome = on_outcome
        self.streams += 1
        try:
            async with cut_off:
                await self._saver.save(save, member, membership, lane)
        except TimeoutError:
            text = (
                f"the uploads of {MAX_SCHEDULED_UPLOADS} earlier rounds are still running, so the local copy "
                "is uploaded later; check the connection to S3"
            )
            await self._saver.fail(save, TransientError(text))
        finally:
            lane.saves -= 1
            self.streams -= streaming
            self._scheduled_uploads[member.id] -= uploading
