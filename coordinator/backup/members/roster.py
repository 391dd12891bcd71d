"""Maps etcd's members to their nodes, and finds the member that runs on this node."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from coordinator.core import names
from coordinator.core.errors import CoordinatorError, UnavailableError
from coordinator.datastores.etcd.cluster import LearnerError
from coordinator.datastores.etcd.members import Member, Membership
from coordinator.datastores.kinds import TRAITS
from coordinator.datastores.live import Datastore
from coordinator.kube.facts import ClusterFacts, Facts
from coordinator.repository.ownership import Cluster


@dataclass(frozen=True)
class Roster:
    """The cluster at one moment: its voting members by node, and what Kubernetes says about it."""

    facts: Facts
    membership: Membership | CoordinatorError  # Or why it is not known.
    members: Mapping[str, Member]  # The voters.
    own: str | None = None  # With scope node: the key of this node's member, if it is a voter.
    learning: bool = False  # With scope node: this node's member is still a learner.
    error: CoordinatorError | None = None  # Why the datastore gave no answer, even if its members are known.
    behind: tuple[int, int] | None = None  # The revisions of a file out of use, and of the API server.

    @property
    def cluster(self) -> Cluster:
        """This cluster's identity: etcd's cluster id, the UID of kube-system, and the voting members' nodes.

        It tells this cluster's copies from those of other clusters in a shared store.
        """
        known = self.membership if isinstance(self.membership, Membership) else Membership("", ())
        uid = self.uid_given(known.uid)
        return Cluster(known.cluster_id, uid or "", frozenset(self.members), uid_absent=uid == "")

    @property
    def uids_differ(self) -> bool:
        """Whether the datastore and the API server have both just answered, and are of different clusters."""
        stored = self.membership.uid if isinstance(self.membership, Membership) and not self.error else None
        return self.facts.uid_is_current and stored not in (None, self.facts.uid)

    @property
    def is_not_served(self) -> bool:
        """Whether the API server is known to serve another datastore than this one."""
        return self.uids_differ or self.behind is not None

    def uid_given(self, in_etcd: str | None) -> str | None:
        """Return the cluster's UID (that of the kube-system namespace), from etcd or else the API server.

        `in_etcd` is the UID as read from etcd. In it and in the result, an empty string means that the
        namespace does not exist, and None that this is unknown. The API server's value is used only if it has
        just answered, since a cached one may be from before etcd was wiped.
        """
        return in_etcd or (self.facts.uid if self.facts.uid_is_current else in_etcd)


class Rosters:
    """Builds the `Roster` from etcd's member list and from what Kubernetes says about the nodes.

    `node` is the name of this node. `per_node` is true with `scope: node`, where each etcd node runs its own
    coordinator, which saves only the member on that node.
    """

    def __init__(self, etcd: Datastore, facts: ClusterFacts | None, node: str, *, per_node: bool) -> None:
        self.node = node
        self.per_node = per_node
        self._datastore = etcd
        self._traits = TRAITS[etcd.kind]
        self._facts = facts
        self._member_here: int | None = None
        self._error: CoordinatorError | None = None
        self._behind: tuple[int, int] | None = None

    async def current(self) -> Roster:
        """Ask for the roster. Never raises: a server that does not answer counts as it was last seen."""
        membership, facts, self._behind = await asyncio.gather(
            self._discover(), self._current_facts(), self._lag_behind_api()
        )
        roster = self._roster(membership, facts)
        if self.per_node and roster.own != self.node and not self._is_learner(membership, facts):
            # The node's name tells nothing, as when it is not the host's. A member on this host may.
            # It is remembered, or its death would pass for a node that has nothing to save.
            self._member_here = await self._datastore.member_on_this_host() or self._member_here
            return self._roster(membership, facts)
        return roster

    async def confirmed(self, cluster: Cluster) -> Cluster:
        """Return `cluster` updated with the etcd id, UID and revision that a member with quorum reports now.

        If no such member answers, `cluster` is returned unchanged.
        """
        try:
            etcd_id, revision, in_etcd = await self._datastore.position()
        except CoordinatorError:
            return cluster
        uid = self.last_seen().uid_given(in_etcd)
        return replace(cluster, etcd_id=etcd_id, uid=uid or "", uid_absent=uid == "", revision=revision)

    def last_seen(self) -> Roster:
        """Return the roster from the last answers, without asking any server."""
        membership = self._datastore.last_known or UnavailableError(self._traits.silent)
        return self._roster(membership, self._facts.known if self._facts else Facts())

    def _roster(self, membership: Membership | CoordinatorError, facts: Facts) -> Roster:
        roster = partial(Roster, facts, membership, error=self._error, behind=self._behind)
        known = membership if isinstance(membership, Membership) else Membership("", ())
        members = members_by_node(known, facts.node_by_member)
        if not self.per_node:
            return roster(members)
        if self.node in members:
            return roster(members, self.node)
        if self._is_learner(membership, facts):
            return roster(members, learning=True)
        own = next((node for node, member in members.items() if member.id == self._member_here), None)
        return roster(members, own, isinstance(membership, LearnerError))

    def _is_learner(self, membership: Membership | CoordinatorError, facts: Facts) -> bool:
        members = membership.members if isinstance(membership, Membership) else ()
        return any(m.is_learner and _node_of(m, facts.node_by_member) == self.node for m in members)

    async def _discover(self) -> Membership | CoordinatorError:
        try:
            membership = await self._datastore.discover()
        except CoordinatorError as error:
            self._error = error
            # With the members last seen, each gets its own try and its own failure.
            return self._datastore.last_known or error
        self._error = None
        return membership

    async def _lag_behind_api(self) -> tuple[int, int] | None:
        """Return both revisions if a file lacks what the API server has served, as an old copy of it does."""
        if self._facts and not self._traits.has_members and (served := await self._facts.revision()):
            with contextlib.suppress(CoordinatorError):
                _, stored, _ = await self._datastore.position()  # Second, so the live file is never behind.
                return (stored, served) if stored < served else None
        return None

    async def _current_facts(self) -> Facts:
        return await self._facts.current() if self._facts else Facts()


def members_by_node(membership: Membership, node_by_member: Mapping[str, str]) -> dict[str, Member]:
    """Return the voting members by the name of their node.

    Members that would share a name, as when one replaces another, get their ids appended.
    """
    voters = membership.voters
    nodes = [_node_of(member, node_by_member) for member in voters]
    shared = {node for node, count in Counter(nodes).items() if count > 1}
    return {
        f"{node}-{member.id:x}" if node in shared and member.name not in node_by_member else node: member
        for node, member in zip(nodes, voters, strict=True)
    }


def _node_of(member: Member, node_by_member: Mapping[str, str]) -> str:
    return node_by_member.get(member.name) or names.node_of_member(member.name)
