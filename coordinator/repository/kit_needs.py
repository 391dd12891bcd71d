"""Decides which recovery kits a restore may need. Replication and retention both follow it. No I/O.

A kit is written some time after the change that it holds, so the token and keys of a snapshot are in the last
kit from before it or in the first one after it. Both count as needed.
"""

import bisect
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Protocol, Self

from coordinator.repository.copies import Copy
from coordinator.repository.kit_notes import KitNote
from coordinator.repository.ownership import Cluster

# A kit stays this long after its successor: a snapshot from its time may not be stored or recorded yet.
GRACE = timedelta(hours=1)
_NEVER = datetime.max.replace(tzinfo=UTC)


class ListedKit(Protocol):
    """What a listing says of a kit. A `StoredKit` is one."""

    @property
    def label(self) -> str: ...

    @property
    def note(self) -> KitNote: ...

    @property
    def damage(self) -> str: ...


@dataclass(frozen=True)
class Need:
    """A point or span of time that can be restored, and so needs kits. Empty values are not known."""

    reason: str  # Why a kit stays for it.
    since: datetime
    until: datetime
    cluster_uid: str = ""  # Or its first digits, which is all that the journal's names have.
    etcd_cluster_id: str = ""
    token_hash: str = ""
    members: frozenset[str] = frozenset()
    location: str = ""  # Of the copy, if it is one.

    @classmethod
    def of_copy(cls, copy: Copy) -> Self:
        """Return the need of a copy, whatever its state and whoever made it."""
        origin = copy.origin
        return cls(
            f"{copy.name} may need it",
            copy.created,
            copy.created,
            copy.stated_uid,
            origin.etcd_cluster_id if origin else "",
            copy.token_hash or (origin.token_hash if origin else ""),
            frozenset(origin.members if origin else ()),
            copy.location,
        )

    @classmethod
    def of_present(cls, cluster: Cluster, now: datetime) -> Self:
        """Return the need of the snapshots that are being saved, and of those to come."""
        reason = "it is the node's present kit, or was so within the last hour"
        return cls(reason, now - GRACE, _NEVER, cluster.uid, cluster.etcd_id, members=cluster.nodes)

    def may_be_of(self, cluster_uid: str) -> bool:
        """Whether it may be of the cluster with this UID."""
        return not cluster_uid or cluster_uid.startswith(self.cluster_uid)


def is_sound(kit: ListedKit) -> bool:
    """Whether the kit has its note, and is not known to be damaged."""
    return bool(kit.note.sha256) and not kit.damage


def needed_kits(kits: Iterable[ListedKit], needs: Sequence[Need], cluster_uid: str) -> dict[str, str]:
    """Return those kits of one cluster that any of `needs` may use, as reasons by label.

    The newest kit of a node is among them if any of its kits is. A node that has left the cluster is not
    needed for later times, provided that another node's kit covers them.
    """
    needs = [need for need in needs if need.may_be_of(cluster_uid)]
    by_node: dict[str, list[ListedKit]] = defaultdict(list)
    for kit in sorted(kits, key=lambda kit: (kit.note.time, kit.label)):
        if kit.note.cluster_uid in (cluster_uid, ""):
            by_node[kit.note.node].append(kit)
    left = _departures(by_node, needs)

    @functools.cache
    def series_of(node: str, etcd_id: str, token_hash: str) -> list[list[ListedKit]]:
        return _series(by_node[node], cluster_uid, etcd_id, token_hash)

    reasons: dict[str, str] = {}
    for need in needs:
        staying = [kit for node, own in by_node.items() if need.since < left[node] for kit in own]
        for node, own in by_node.items():
            if need.since < left[node] or not any(_stands_in(kit, own[-1], need) for kit in staying):
                for series in series_of(node, need.etcd_cluster_id, need.token_hash):
                    for kit in _around(series, need):
                        reasons.setdefault(kit.label, need.reason)
    for own in by_node.values():
        if any(kit.label in reasons for kit in own):
            reasons.setdefault(own[-1].label, "it is the node's newest kit")
    return reasons


def _series(own: list[ListedKit], uid: str, etcd_id: str, token_hash: str) -> list[list[ListedKit]]:
    """Return a node's kits, and each selection of them that a reader may be left with."""
    tests: list[Callable[[ListedKit], bool]] = [
        is_sound,
        lambda kit: kit.note.cluster_uid == uid,
        lambda kit: not etcd_id or kit.note.etcd_cluster_id == etcd_id,
        lambda kit: not token_hash or kit.note.token_hash in (token_hash, ""),
        lambda kit: not token_hash or kit.note.token_hash == token_hash,
    ]
    found = {tuple(range(len(own)))}
    for test in tests:
        found |= {tuple(index for index in series if test(own[index])) for series in found}
    return [[own[index] for index in series] for series in sorted(found) if series]


def _around(series: list[ListedKit], need: Need) -> Iterator[ListedKit]:
    """Yield the kits from the last one before a need to the first one after it.

    If those lack files, yield also the nearest kits on either side that have them.
    """

    def time_of(kit: ListedKit) -> datetime:
        return kit.note.time

    first = max(bisect.bisect_right(series, need.since, key=time_of) - 1, 0)
    first = bisect.bisect_left(series, time_of(series[first]), key=time_of)
    last = min(bisect.bisect_right(series, need.until, key=time_of), len(series) - 1)
    chosen = set(range(first, last + 1))
    for edge, beyond in ((first, range(first - 1, -1, -1)), (last, range(last + 1, len(series)))):
        lacking = set(series[edge].note.missing)
        for index in beyond if lacking else ():
            if not lacking.issubset(series[index].note.missing):
                lacking.intersection_update(series[index].note.missing)
                chosen.add(index)
    # A reader compares an incomplete kit with its successor, so that must stay the same one.
    chosen |= {
        index + 1 for index in chosen if last <= index < len(series) - 1 and series[index].note.missing
    }
    yield from (series[index] for index in sorted(chosen))


def _departures(by_node: dict[str, list[ListedKit]], needs: Sequence[Need]) -> dict[str, datetime]:
    """Return for each node the time from which it is known to be no member, which may be never.

    That is when a snapshot or kit first lacks it, after the last one that lists it. A host that never was a
    member, such as one without etcd that runs the coordinator, does not leave.
    """
    lists = {(need.until, need.members) for need in needs if need.members}
    notes = [kit.note for own in by_node.values() for kit in own]
    lists |= {(note.time, frozenset(note.members)) for note in notes if note.members}
    left = dict.fromkeys(by_node, _NEVER)
    for node, own in by_node.items():
        if node in own[-1].note.members:
            seen = max(time for time, members in lists if node in members)
            left[node] = min((time for time, _ in lists if time > seen), default=_NEVER)
    return left


def _stands_in(kit: ListedKit, departed: ListedKit, need: Need) -> bool:
    """Whether `kit` covers a need at least as well as the last kit of a node that has left."""
    note = kit.note
    return (
        is_sound(kit)
        and note.time <= need.since
        and note.cluster_uid == departed.note.cluster_uid
        and need.token_hash in (note.token_hash, "")
        and set(note.missing) <= set(departed.note.missing)
    )
