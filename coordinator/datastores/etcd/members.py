"""etcd's members, and what they report about themselves. Peers exchange those reports as JSON. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field

THIS_HOST = ("127.0.0.1", "localhost", "::1")


# Up to this size a hash takes milliseconds, so a reply or the status can wait for it.
SMALL_DATABASE = 32 << 20


@dataclass(frozen=True)
class Member:
    """One entry of etcd's member list."""

    id: int
    name: str
    client_urls: tuple[str, ...]
    is_learner: bool = False
    peer_urls: tuple[str, ...] = ()

    @property
    def hosts(self) -> tuple[str, ...]:
        """The hosts at which other nodes reach this member, with loopback addresses last."""
        hosts = filter(None, (urlsplit(url).hostname for url in self.peer_urls + self.client_urls))
        return tuple(sorted(hosts, key=lambda host: host in THIS_HOST))


@dataclass(frozen=True)
class Membership:
    """etcd's member list, with the ids of the cluster that it came from."""

    cluster_id: str
    members: tuple[Member, ...]
    uid: str | None = None  # Of kube-system. Empty if etcd holds none, and None if that is not known.

    @property
    def voters(self) -> list[Member]:
        """The voting members that have started. Until it first starts, a member has no name or data."""
        return [member for member in self.members if member.name and not member.is_learner]


@dataclass(frozen=True)
class MemberProbe:
    """What the member that answered at `url` said about itself and its cluster."""

    url: str
    cluster_id: str
    member_id: int
    version: str
    revision: int
    quorum: bool
    uid: str | None  # As in `Membership`.
    members: tuple[Member, ...]  # Empty if it does not list them.


class Alarm(BaseModel):
    """An alarm that etcd has raised."""

    model_config = ConfigDict(frozen=True)

    kind: str = Field(description="NOSPACE or CORRUPT.")
    member: str = Field(description="The id of the member that it names, in hex. etcd 3.4 may give 0.")


class MemberState(BaseModel):
    """What one etcd member reports about itself."""

    id: str = Field(description="The member's id, in hex. Empty if it has never answered this instance.")
    error: str | None = Field(None, description="Why it does not answer. The other fields are then empty.")
    paused: bool = Field(False, description="It is silent or behind since its coordinator defragments it.")
    url: str = ""
    version: str = ""
    quorum: bool = False
    revision: int = 0
    size: int = Field(0, description="Its database file's size in bytes, which the quota limits.")
    quota: int = Field(0, description="Its quota in bytes; 0 if there is none.")
    quota_assumed: bool = Field(False, description="etcd did not report it; it is etcd-arg's or the default.")
    alarms: list[Alarm] = Field(default_factory=list, description="All alarms of the cluster.")


class MemberSpace(MemberState):
    """A member's state, with what `defrag` must know of it."""

    in_use: int = Field(0, description="The bytes of its database that hold keys or their history.")
    leader: bool = False
    streams: int | None = Field(None, description="Snapshots that are being read. Null if that is not known.")
    defragmenting: bool = Field(False, description="Whether etcd's metrics show a defragmentation.")
    claimed: bool = Field(False, description="Whether its coordinator is about to defragment it, or at it.")


class HashQuery(BaseModel):
    """A request for the hash of a member's keys."""

    model_config = ConfigDict(extra="forbid")

    revision: int = Field(0, ge=0, lt=1 << 63, description="The revision to hash at. Default: the newest.")


class MemberHash(BaseModel):
    """The hash of a member's keys at one revision, by which members are compared."""

    id: str = Field(description="The member's id, in hex.")
    result: Literal["hashed", "compacted", "behind"] = Field(
        "hashed",
        description="compacted: the revision is gone. behind: the member has applied every committed write, "
        "and still has not reached the revision.",
    )
    revision: int = 0
    compact_revision: int = 0
    hash: int = Field(0, description="etcd's HashKV.")


@dataclass(frozen=True)
class Survey:
    """The state of every voting member at one time. All keys are node names."""

    ids: Mapping[str, str] = field(default_factory=dict)
    states: Mapping[str, MemberState] = field(default_factory=dict)
    unasked: Mapping[str, str] = field(default_factory=dict)  # With scope node: why a peer gave no state.
    learner_ids: frozenset[str] = frozenset()
    unreachable: frozenset[str] = frozenset()  # Those of `unasked` whose peer is down or refuses us.

    @property
    def answering(self) -> dict[str, MemberState]:
        return {node: state for node, state in self.states.items() if state.error is None}

    @property
    def with_quorum(self) -> dict[str, MemberState]:
        return {node: state for node, state in self.answering.items() if state.quorum}

    @property
    def largest_size(self) -> int:
        return max((state.size for state in self.states.values()), default=0)

    def alarmed(self, kind: str) -> set[str]:
        """Return the ids of the members that have an alarm of this kind.

        Members with quorum are preferred as the source, since one without may show alarms that were cleared.
        """
        states = (self.with_quorum or self.answering).values()
        return {alarm.member for state in states for alarm in state.alarms if alarm.kind == kind}

    def nodes_of(self, ids: set[str]) -> list[str]:
        return [node for node, member_id in self.ids.items() if member_id in ids]
