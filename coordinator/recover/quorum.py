"""Judges from the members' answers whether a cluster needs a restore at all. No I/O."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from coordinator.core.errors import UsageError
from coordinator.core.names import node_of_member
from coordinator.datastores.etcd.members import Member, MemberProbe
from coordinator.recover.plan import Plan, PlannedHost, address_in, is_name


@dataclass(frozen=True)
class LiveCluster:
    """A running etcd cluster, as the members that answered describe it."""

    answers: Sequence[MemberProbe]  # Never empty.

    @classmethod
    def among(cls, answers: Sequence[MemberProbe], cluster_uid: str) -> "LiveCluster | None":
        """Pick the cluster that is most likely the one with this UID. Returns None without answers."""
        sizes = Counter(answer.cluster_id for answer in answers)
        best = max(
            answers,
            key=lambda answer: (answer.uid == cluster_uid, answer.quorum, sizes[answer.cluster_id]),
            default=None,
        )
        return cls([one for one in answers if one.cluster_id == best.cluster_id]) if best else None

    @property
    def best(self) -> MemberProbe:
        """The answer that is most up to date."""
        return max(self.answers, key=lambda answer: (answer.quorum, bool(answer.members), answer.revision))

    @property
    def cluster_id(self) -> str:
        return self.best.cluster_id

    @property
    def uid(self) -> str | None:
        """The UID of kube-system, or None if no member told it, as when all were slow to answer."""
        return next((one.uid for one in (self.best, *self.answers) if one.uid is not None), None)

    @property
    def quorum(self) -> bool:
        return self.best.quorum

    @property
    def revision(self) -> int:
        return max(answer.revision for answer in self.answers)

    @property
    def members(self) -> list[Member]:
        """The voting members that have started."""
        return [member for member in self.best.members if member.name and not member.is_learner]

    @property
    def answering(self) -> set[int]:
        """The ids of the members that answered."""
        return {answer.member_id for answer in self.answers}

    def is_of(self, cluster_uid: str, etcd_cluster_id: str) -> bool:
        """Whether this is the cluster that a point with these ids was taken from.

        The UID decides if both are known: a restore changes etcd's id, and a wiped etcd can have its old one.
        """
        if cluster_uid and self.uid is not None:
            return self.uid == cluster_uid
        return self.cluster_id == etcd_cluster_id


def lost_members(plan: Plan, live: LiveCluster | None) -> list[PlannedHost]:
    """Return the hosts whose members are down, if the plan's cluster still has quorum and all its data.

    Those members can be replaced, and no restore is needed. Otherwise the list is empty.
    """
    point = plan.point
    if not (live and live.quorum and live.is_of(plan.cluster_uid, point.etcd_cluster_id)):
        return []
    if live.revision < point.revision:
        return []  # It has lost data that the backups have.
    if len(live.answering) * 2 <= len(live.members):
        return []  # Quorum takes members that did not answer us, so silence here does not mean lost.
    planned = {host.member: host for host in plan.hosts}
    silent = (member for member in live.members if member.id not in live.answering)
    return list(filter(None, (planned.get(member.name) or _host_of(member) for member in silent)))


def _host_of(member: Member) -> PlannedHost | None:
    try:
        url = member.peer_urls[0]
        address = address_in(url)
    except (UsageError, IndexError):
        return None
    node = node_of_member(member.name)
    name = member.name if is_name(member.name) else node
    return PlannedHost(node=node, address=address, old_address=address, member=name, peer_url=url)
