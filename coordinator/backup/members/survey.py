"""Asks all members for their state and their hashes: directly, or with scope node through the peers."""

import asyncio
from collections import Counter
from typing import Protocol

from coordinator.backup.members.comparison import Comparison, compare
from coordinator.backup.members.roster import Roster
from coordinator.config.settings import Settings
from coordinator.core.errors import CoordinatorError, NotFoundError, UnavailableError
from coordinator.datastores.etcd.health import hash_seconds
from coordinator.datastores.etcd.members import Member, MemberHash, Membership, MemberState, Survey
from coordinator.datastores.live import Datastore

STREAM_WAIT_SECONDS = 15.0  # How long the hashing of a large database waits for running snapshots.
PEER_STATE_SECONDS = 1.5  # How long a peer waits for its member, so that its answer is in time for a status.

_ATTEMPTS = 8
_RETRY_PAUSE = 0.05


class PeerMembers(Protocol):
    """Asks the coordinator on a member's node about that member. Only scope node has such peers."""

    async def member_state(self, member: Member) -> MemberState: ...

    async def member_hash(self, member: Member, revision: int, seconds: float) -> MemberHash: ...


class MemberSurveyor:
    """Reads the state of every voting member, and compares the hashes of their data."""

    def __init__(self, settings: Settings, datastore: Datastore, peers: PeerMembers) -> None:
        self._datastore = datastore
        self._peers = peers
        self._per_node = settings.scope == "node"
        self.defragmenting: set[int] = set()  # The ids of the members that this process is defragmenting.

    async def state(self, member: Member, membership: Membership, seconds: float) -> MemberState:
        """Ask a member directly for its state. A failure is returned in `error`, not raised."""
        was_paused = member.id in self.defragmenting
        state = await self._datastore.state(member, membership, seconds)
        paused = not state.quorum and (was_paused or member.id in self.defragmenting)
        return state.model_copy(update={"paused": paused})

    async def survey(self, roster: Roster, seconds: float) -> Survey:
        """Ask every voting member for its state, all at once. Never raises, and takes at most `seconds`."""
        membership = roster.membership
        if not isinstance(membership, Membership):
            return Survey()
        ids = {node: f"{member.id:x}" for node, member in roster.members.items()}
        unreachable = set()

        async def ask(node: str) -> MemberState | str:
            if self._is_direct(node, roster):
                return await self.state(roster.members[node], membership, seconds)
            try:
                async with asyncio.timeout(seconds):
                    state = await self._peers.member_state(roster.members[node])
            except NotFoundError:
                return "the coordinator there is too old to report on its member, or has none"
            except (TimeoutError, CoordinatorError) as error:
                unreachable.add(node)
                return str(error) or "the coordinator there does not answer"
            return state if state.id in (ids[node], "") else "the coordinator there reports on another member"

        answers = dict(zip(ids, await asyncio.gather(*map(ask, ids)), strict=True))
        return Survey(
            ids=ids,
            states={node: answer for node, answer in answers.items() if isinstance(answer, MemberState)},
            unasked={node: answer for node, answer in answers.items() if isinstance(answer, str)},
            learner_ids=frozenset(f"{member.id:x}" for member in membership.members if member.is_learner),
            unreachable=frozenset(unreachable),
        )

    async def compare(self, roster: Roster, survey: Survey) -> Comparison:
        """Compare the members that have quorum. A disagreement counts only if two tries find the same."""
        if len(survey.ids) < 2:
            return Comparison()
        left_out = dict(survey.unasked) | {
            node: "no quorum" if state.error is None else "no answer"
            for node, state in survey.states.items()
            if not state.quorum
        }
        seen: Counter[object] = Counter()
        results: list[Comparison] = []
        for _ in range(_ATTEMPTS):
            found = compare(await self._hashes(roster, survey, left_out), survey, left_out)
            seen[found.groups] += 1
            if found.result != "disagreed" or seen[found.groups] > 1:
                if not found.retry:
                    return found
                results.append(found)
            await asyncio.sleep(_RETRY_PAUSE)
        unsteady = Comparison(left_out=dict.fromkeys(survey.ids, "each try gave another result") | left_out)
        return max(results, key=lambda found: (len(found.compared), len(found.groups)), default=unsteady)

    async def _hashes(
        self, roster: Roster, survey: Survey, left_out: dict[str, str]
    ) -> dict[str, MemberHash]:
        """Ask each member that is not in `left_out` for its hash at one common revision. Return them by node.

        The member with the highest revision goes first, and its current revision is used for the others. They
        are asked one at a time, since etcd holds up a member's writes while it hashes. A member that fails is
        added to `left_out`, with the error.
        """
        nodes = sorted(survey.ids.keys() - left_out.keys(), key=lambda n: (-survey.states[n].revision, n))
        if len(nodes) < 2:
            left_out |= dict.fromkeys(nodes, "no other member could be compared with it")
            return {}
        hashes, revision = {}, 0
        for node in nodes:
            try:
                hashes[node] = await self._hash(roster, node, survey.states[node], revision)
                revision = revision or hashes[node].revision
            except CoordinatorError as error:
                left_out[node] = str(error)
        return hashes

    async def _hash(self, roster: Roster, node: str, state: MemberState, revision: int) -> MemberHash:
        if self._is_direct(node, roster):
            answer = await self._datastore.hash(state, revision)
        else:
            seconds = hash_seconds(state) + STREAM_WAIT_SECONDS
            answer = await self._peers.member_hash(roster.members[node], revision, seconds)
        if answer.id != state.id:
            raise UnavailableError("another member answered")
        return answer

    def _is_direct(self, node: str, roster: Roster) -> bool:
        return not self._per_node or node == roster.own
