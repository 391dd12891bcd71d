"""Surveys the members, and defragments one: directly, or with scope node through the peer on its node.

Whoever saves a member also defragments it, so that one lock keeps the two apart.
"""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import structlog

from coordinator.core.errors import BusyError, CoordinatorError, NotFoundError, TransientError
from coordinator.datastores.etcd.locks import MemberLocks
from coordinator.datastores.etcd.members import Member, Membership, MemberSpace
from coordinator.datastores.etcd.upkeep import MemberUpkeep
from coordinator.defrag import plan
from coordinator.defrag.models import MemberRequest, MemberResult

log = structlog.get_logger()

_SURVEY_ALLOWANCE = 60.0  # More than the surveys before and after one member take.


@dataclass(frozen=True)
class Deadlines:
    """How long the steps of a run may take, in seconds."""

    answer: float = 10.0  # For a member to answer with quorum. Outlasts an election.
    streams: float = 600.0  # For a member's running snapshots.
    stream_poll: float = 1.0
    rewrite: float = 60.0  # For a compaction or a defragmentation, and one more for each `slowest` bytes.
    slowest: int = 5 << 20
    catch_up: float = 120.0
    journal: float = 30.0  # Beyond journal-interval, for the journal to store what is to be compacted.

    def for_size(self, size: int) -> float:
        return self.rewrite + size / self.slowest

    def for_member(self, size: int) -> float:
        """Return the longest time that a member's step takes once its streams have ended."""
        return 2 * self.for_size(size) + self.catch_up + _SURVEY_ALLOWANCE


class Roster(Protocol):
    """The voting members by node, as `backup.members.roster` finds them."""

    @property
    def membership(self) -> Membership | CoordinatorError: ...

    @property
    def members(self) -> Mapping[str, Member]: ...

    @property
    def own(self) -> str | None: ...

    @property
    def error(self) -> CoordinatorError | None: ...


class Rosters(Protocol):
    """The source of the roster. `per_node` is true with scope node."""

    per_node: bool

    async def current(self) -> Roster: ...


class PeerUpkeep(Protocol):
    """Asks the coordinator on a member's node to measure or defragment that member."""

    async def member_space(self, member: Member) -> MemberSpace: ...

    async def defrag_member(self, member: Member, request: MemberRequest, seconds: float) -> MemberResult: ...


@dataclass(frozen=True)
class Cluster:
    """The members at one moment, and what each of them reports."""

    roster: Roster
    membership: Membership
    spaces: plan.Spaces


@dataclass
class Members:
    """Reaches every voting member for a run."""

    rosters: Rosters
    upkeep: MemberUpkeep
    locks: MemberLocks
    peers: PeerUpkeep
    defragmenting: set[int]  # Gets a member's id during its pause, so that the status sees no outage in that.
    deadlines: Deadlines = Deadlines()
    _claimed: set[int] = field(default_factory=set, init=False)  # Those that this process is working on.

    async def roster(self) -> tuple[Roster, Membership]:
        """Return the present members, or raise why etcd does not list them."""
        roster = await self.rosters.current()
        if isinstance(roster.membership, CoordinatorError):
            raise roster.membership
        if roster.error:
            raise roster.error
        return roster, roster.membership

    async def healthy(self, *, claimed: str = "") -> Cluster:
        """Survey the members, and raise unless all are healthy and none but `claimed` is being worked on."""
        roster, membership = await self.roster()
        if any(not (member.name or member.is_learner) for member in membership.members):
            raise TransientError("a member of etcd was added and has not started", "start or remove it")
        found = await asyncio.gather(*(self._space(node, roster, membership) for node in roster.members))
        spaces = dict(zip(roster.members, found, strict=True))
        plan.require_healthy(spaces, claimed=claimed)
        return Cluster(roster, membership, spaces)

    async def own_space(self) -> MemberSpace:
        """Measure the member on this node, for a peer that asks."""
        roster, membership = await self.roster()
        return await self._space(_own(roster), roster, membership)

    async def defragment_own(self, request: MemberRequest) -> MemberResult:
        """Defragment the member on this node, for a peer that asks."""
        roster, membership = await self.roster()
        node = _own(roster)
        if f"{roster.members[node].id:x}" != request.id:
            raise NotFoundError(f"another member runs on {node}")
        size = (await self._space(node, roster, membership)).size
        return await self._defragment_here(node, roster.members[node], size, request.compact_to)

    async def defragment(self, node: str, cluster: Cluster, compact_to: int) -> MemberResult:
        """Defragment one member, and return once it has caught up. After an error it may still be at it."""
        member, size = cluster.roster.members[node], cluster.spaces[node].size
        if self.is_direct(node, cluster.roster):
            return await self._defragment_here(node, member, size, compact_to)
        seconds = self.deadlines.streams + self.deadlines.for_member(size) + _SURVEY_ALLOWANCE
        request = MemberRequest(id=f"{member.id:x}", compact_to=compact_to)
        return await self.peers.defrag_member(member, request, seconds)

    def is_direct(self, node: str, roster: Roster) -> bool:
        return not self.rosters.per_node or node == roster.own

    async def _space(self, node: str, roster: Roster, membership: Membership) -> MemberSpace:
        member = roster.members[node]
        if self.is_direct(node, roster):
            space = await self.upkeep.space(member, membership, self.deadlines.answer)
            return space.model_copy(update={"claimed": member.id in self._claimed})
        try:
            space = await self.peers.member_space(member)
        except NotFoundError:
            return MemberSpace(id="", error="the coordinator there is too old for defrag, or has no member")
        except CoordinatorError as error:
            return MemberSpace(id="", error=error.cause)
        if space.id != f"{member.id:x}":
            return MemberSpace(id="", error="the coordinator there reports on another member")
        return space

    async def _defragment_here(self, node: str, member: Member, size: int, compact_to: int) -> MemberResult:
        """Claim the member, wait until no snapshot is read from it, and defragment it.

        The claim comes before the last survey. So of two instances that each want a member, at least one sees
        the other's claim, and gives up.
        """
        if self._claimed:
            raise BusyError("this instance is defragmenting a member already", "try again afterwards")
        self._claimed.add(member.id)
        limits = self.deadlines
        deadline = time.monotonic() + limits.streams
        try:
            while True:
                wait = max(limits.stream_poll, round(deadline - time.monotonic()))
                async with self.locks.defragmenting(member.id, wait, limits.for_member(size)):
                    # Twice, since etcd may count a stream of ours for a moment after its end.
                    for pause in (limits.stream_poll / 4, 0):
                        cluster = await self.healthy(claimed=node)
                        if node not in cluster.spaces:
                            raise TransientError("it has left the cluster")
                        if not cluster.spaces[node].streams:
                            return await self._rewrite(node, member, cluster, compact_to)
                        await asyncio.sleep(pause)
                # Another program's stream. Our own saves need not wait for that.
                if time.monotonic() >= deadline:
                    raise BusyError(
                        f"another program was still reading a snapshot of it after {limits.streams:g} s",
                        "end that, as a stalled 'etcdctl snapshot save', and try again",
                    )
                log.info("another program is reading a snapshot, so defrag waits", node=node)
                await asyncio.sleep(limits.stream_poll)
        finally:
            self._claimed.discard(member.id)

    async def _rewrite(self, node: str, member: Member, cluster: Cluster, compact_to: int) -> MemberResult:
        space, limits = cluster.spaces[node], self.deadlines
        if compact_to:
            await self.upkeep.compact(space.url, compact_to, limits.for_size(space.size))
            if (await self.healthy(claimed=node)).spaces.get(node, space).streams:
                raise BusyError("another program has begun to read a snapshot of it", "try again afterwards")
        log.info("defragmenting a member", node=node, size=space.size, in_use=space.in_use)
        began = time.monotonic()
        self.defragmenting.add(member.id)
        try:
            await self.upkeep.defragment(space.url, limits.for_size(space.size))
            seconds = round(time.monotonic() - began, 3)
            await self.upkeep.catch_up(space.url, limits.catch_up)
        finally:
            self.defragmenting.discard(member.id)
        after = await self.upkeep.state(member, cluster.membership, limits.answer)
        if after.error:
            raise TransientError(f"it does not answer after its defragmentation: {after.error}")
        log.info("defragmented a member", node=node, size=after.size, seconds=seconds)
        return MemberResult(size=after.size, seconds=seconds)


def _own(roster: Roster) -> str:
    if roster.own is None:
        raise NotFoundError("this instance has no member of its own", "that takes scope node and a voter")
    return roster.own
