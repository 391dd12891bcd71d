"""Splits copies into histories: unbroken runs of one cluster's data, which a wipe or a restore ends.

Retention counts each history separately, so that copies of an emptied or rolled-back cluster never displace
the copies from before. Damaged and suspect copies count here like any others. Otherwise, marking a copy could
hide the boundary between two histories, and merge them.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from coordinator.core.names import DatastoreKind
from coordinator.core.times import CLOCK_TOLERANCE, from_milliseconds, to_milliseconds
from coordinator.repository.copies import Copy
from coordinator.repository.note_types import Note
from coordinator.repository.ownership import Cluster
from coordinator.repository.sidecars import Origin

# All times here are Unix milliseconds.
_CLOCK_SKEW = int(CLOCK_TOLERANCE.total_seconds() * 1000)
_NAME_LEAD = 80_000  # A save that waits its turn gets a name this much later than its revision was read.
_SAME_ROUND = 60_000
# A revision that rises faster than this, over a minute or more, was bumped by a restore.
_MOST_REVISIONS_PER_MILLISECOND = 20


class HistoryStart(Note):
    """A note that records where a history began.

    The start can be worked out from the copies on both sides of it, but retention removes those in time.
    """

    kind = "history"
    etcd_cluster_id: str = ""
    uid: str | None = None  # As in `History`.
    round: str = ""  # Its first round. Empty if it had none yet.
    began: int = 0
    revision: int = 0
    after: int = 0  # When the history before it ended, as far as the writer saw.
    accepted: bool = False  # 'prune --former' was run, so nobody means to go back to what came before.

    @property
    def label(self) -> str:
        digest = hashlib.sha256(ascii((self.etcd_cluster_id, self.round)).encode()).hexdigest()[:8]
        return f"{self.began}-{digest}"


@dataclass(eq=False)
class History:
    """An unbroken run of one cluster's data, and the copies that were taken during it."""

    start: HistoryStart
    uid: str | None = None  # Of kube-system. Empty if etcd held none, and None if that is not known.
    ended: int = 0  # When its newest round with quorum was taken. A member that is cut off may save later.
    nodes: set[str] = field(default_factory=set)
    copies: list[Copy] = field(default_factory=list)  # The oldest first.
    is_live: bool = False  # Whether the running cluster continues it.

    @property
    def began(self) -> datetime:
        return from_milliseconds(self.start.began)

    @property
    def datastore(self) -> DatastoreKind | None:
        """The kind of datastore that held it. None while it has no copy."""
        return self.copies[0].datastore if self.copies else None

    @property
    def was_saved_here(self) -> bool:
        """Whether any of its copies is on this node's own disk."""
        return any(not copy.shared for copy in self.copies)

    @property
    def last_copy(self) -> Copy:
        """The best copy from which to restore this history: the newest `trusted` one, or else the newest."""
        return max(self.copies, key=lambda copy: (copy.trusted, copy.created, copy.name))


@dataclass(frozen=True)
class Lineage:
    """A history, and those that came before it on the same cluster or hosts."""

    current: History
    earlier: Sequence[History]  # The oldest first.
    others: Sequence[History]  # Of other clusters, as far as anything shows.

    @property
    def start(self) -> HistoryStart:
        """The `HistoryStart` note to store for the current history, including when the previous one ended."""
        start = self.current.start
        return start.model_copy(
            update={"after": start.after or (self.earlier[-1].ended if self.earlier else 0)}
        )

    @property
    def lost(self) -> History | None:
        """The earlier history whose data the cluster seems to have lost in a wipe, or None.

        The loss no longer counts once a later history was restored from that one or an earlier one, or once
        `prune --former` has accepted it.
        """
        line, lost = [*self.earlier, self.current], None
        for index, history in enumerate(line[1:], 1):
            sources = line[: line.index(lost) + 1 if lost else index]
            if history.start.accepted or any(_was_restored_from(history, old) for old in sources):
                lost = None
            elif lost is None and (line[index - 1].uid != "" or not history.uid):
                lost = line[index - 1]  # Unless Kubernetes has only just been started on that etcd.
        return lost


def lineage(
    copies: Iterable[Copy], now: datetime, cluster: Cluster, starts: Iterable[HistoryStart] = ()
) -> Lineage | None:
    """Find the present history and those that led to it. Returns None if there is no history at all.

    The present one is the running cluster's or, if etcd has not said which that is, the newest round's.
    """
    found = split(copies, now, cluster, starts)
    if not found:
        return None
    current = max(found, key=lambda history: (history.is_live, _has_quorum(history), history.ended))
    earlier: list[History] = []
    for history in sorted(found, key=lambda history: history.ended, reverse=True):
        if history is not current and any(_leads_to(history, later) for later in (current, *earlier)):
            earlier.insert(0, history)
    return Lineage(current, earlier, [h for h in found if h is not current and h not in earlier])


def split(
    copies: Iterable[Copy], now: datetime, cluster: Cluster, starts: Iterable[HistoryStart] = ()
) -> list[History]:
    """Group copies into histories, oldest first. Copies from the future or with no etcd id are in none."""
    rounds = _rounds(copies, now, cluster)
    by_ids: dict[tuple[str, str | None], list[_Round]] = defaultdict(list)
    for round_ in rounds:
        by_ids[round_.etcd_id, round_.assumed_uid].append(round_)
    for run in by_ids.values():
        for round_ in run:
            round_.span = run[0].index, run[-1].index
    noted = sorted(starts, key=lambda start: start.began)
    found = [history for run in by_ids.values() for history in _split_run(run, rounds, noted)]
    return sorted(found, key=lambda history: history.start.began)


@dataclass(eq=False)
class _Round:
    """The copies of one round that have the same etcd cluster id and UID.

    The running cluster's present state is represented as one more round, which has no copies.
    """

    id: str
    etcd_id: str
    uid: str | None
    copies: list[Copy] = field(default_factory=list)
    reads: list["_Read"] = field(default_factory=list)  # Only those with quorum.
    nodes: set[str] = field(default_factory=set)
    time: int = 0
    assumed_uid: str | None = None
    index: int = 0  # Among all rounds, by time.
    span: tuple[int, int] = (0, 0)  # The first and last index of the rounds with its ids.

    @property
    def revision(self) -> int:
        return max((read.revision for read in self.reads), default=0)


@dataclass(frozen=True)
class _Read:
    """An observation that a node's member was at `revision`, at some instant from `began` to `ended`.

    The times are Unix milliseconds, by the clock of the node that made the observation.
    """

    node: str
    revision: int
    began: int
    ended: int

    @classmethod
    def of(cls, copy: Copy, origin: Origin) -> "_Read":
        if origin.read_began:
            return cls(origin.node, origin.revision_at_least, origin.read_began, origin.read_ended)
        named = to_milliseconds(copy.created)
        if origin.trigger == "scheduled" and not origin.is_journal_base:  # These never overlap one another.
            return cls(origin.node, origin.revision_at_least, named, named)
        return cls(origin.node, origin.revision_at_least, named - _NAME_LEAD, named + 1000)


def _rounds(copies: Iterable[Copy], now: datetime, cluster: Cluster) -> list[_Round]:
    """Group copies into rounds, oldest first. The running cluster is added as the last."""
    found: dict[tuple[str, str, str | None], _Round] = {}
    for copy in sorted(copies, key=lambda copy: (copy.created, copy.name, copy.store)):
        if (origin := copy.origin) and origin.etcd_cluster_id and copy.created <= now + CLOCK_TOLERANCE:
            key = origin.round, origin.etcd_cluster_id, copy.stated_uid or ("" if origin.uid_absent else None)
            round_ = found.setdefault(key, _Round(*key))
            round_.copies.append(copy)
            round_.nodes |= {origin.node, *origin.members}
            round_.time = max(round_.time, origin.read_began or to_milliseconds(copy.created))
            if origin.quorum and origin.revision_at_least:
                round_.reads.append(_Read.of(copy, origin))
    rounds = sorted(found.values(), key=lambda round_: round_.time)
    if cluster.etcd_id:
        time = max([to_milliseconds(now), *(round_.time + 1 for round_ in rounds[-1:])])
        live = _Round("", cluster.etcd_id, cluster.uid or ("" if cluster.uid_absent else None), time=time)
        live.nodes = set(cluster.nodes)
        if cluster.revision:  # It was read after every copy was made, whatever the clocks say.
            live.reads = [_Read(node, cluster.revision, 2**62, 2**62) for node in cluster.nodes]
        rounds.append(live)
    # A round that does not know its UID has that of the round before it, or else of the one after it.
    known = {round_.etcd_id: round_.uid for round_ in reversed(rounds) if round_.uid is not None}
    for index, round_ in enumerate(rounds):
        if round_.uid is not None:
            known[round_.etcd_id] = round_.uid
        round_.index, round_.assumed_uid = index, known.get(round_.etcd_id)
    return rounds


def _split_run(
    run: Sequence[_Round], rounds: Sequence[_Round], noted: Sequence[HistoryStart]
) -> list[History]:
    """Split `run`, the rounds that share an etcd cluster id and UID, into histories.

    A new history begins at a start in `noted`, at a jump in the revision, or after the cluster had other ids
    for a while. `rounds` holds the rounds of all clusters in time order, and is needed to detect the last
    case.
    """
    etcd_id, uid = run[0].etcd_id, run[0].assumed_uid
    noted = [s for s in noted if s.etcd_cluster_id == etcd_id and (s.uid == uid or None in (s.uid, uid))]
    ids = {round_.id for round_ in run if round_.copies}
    found: list[History] = []
    highest: dict[str, _Read] = {}
    previous: _Round | None = None
    for round_ in run:
        since = previous.time if previous else 0
        here = [
            s for s in noted if (s.round == round_.id if s.round in ids else since < s.began <= round_.time)
        ]
        if (
            previous is None
            or not all(_is_repeated_start(start, found[-1].start) for start in here)
            or any(
                _interrupts(other, previous, round_) for other in rounds[previous.index + 1 : round_.index]
            )
            or _revision_jumps(round_, highest)
        ):
            seen = HistoryStart(
                etcd_cluster_id=etcd_id, uid=uid, round=round_.id, began=round_.time, revision=round_.revision
            )
            start = max(here, key=lambda start: (start.accepted, start.began), default=seen)
            found.append(History(start))
            highest = {}
        history = found[-1]
        if any(start.accepted for start in here):
            history.start = history.start.model_copy(update={"accepted": True})
        history.uid = history.uid if round_.uid is None else round_.uid
        history.is_live = not round_.copies
        if history.is_live or not history.ended or any(copy.quorum for copy in round_.copies):
            history.ended = round_.time
        history.nodes |= round_.nodes
        history.copies += round_.copies
        for read in round_.reads:
            highest[read.node] = max(highest.get(read.node, read), read, key=lambda read: read.revision)
        previous = round_
    return found


def _is_repeated_start(noted: HistoryStart, known: HistoryStart) -> bool:
    """Whether the note `noted` describes the same start of a history as `known`, and not a new one.

    A node that missed the history's first rounds writes such a note, with a later round as the start.
    """
    return noted.after < known.began and known.revision <= noted.revision


def _interrupts(other: _Round, previous: _Round, round_: _Round) -> bool:
    """Whether the round `other` shows that the cluster was wiped or replaced between `previous` and `round_`.

    Those two have the same cluster ids, and `other` lies between them with different ones. It may just be
    from another cluster that shares the store. It counts if it shows the same etcd without a kube-system
    namespace, or if its ids occur only in this gap and it has a copy on this node's disk.
    """
    if not any(copy.quorum for copy in other.copies) or other.id == round_.id:
        return False
    emptied = other.etcd_id == round_.etcd_id and other.uid == ""
    only_then = previous.index < other.span[0] and other.span[1] < round_.index
    return emptied or (only_then and any(not copy.shared for copy in other.copies))


def _revision_jumps(round_: _Round, highest: dict[str, _Read]) -> bool:
    """Whether the revision in `round_` has fallen, or risen faster than etcd can, as after a wipe or restore.

    `highest` holds, for each node, the observation with the highest revision so far in this history.
    """
    for read in round_.reads:
        # A node is compared with itself where it can be: clocks differ, and a clone has other nodes.
        own = highest.get(read.node)
        for earlier in [own] if own else [highest[node] for node in round_.nodes & highest.keys()]:
            if read.began <= earlier.ended + (0 if own else _CLOCK_SKEW):
                continue
            possible = (max(0, round_.time - earlier.began) + _SAME_ROUND) * _MOST_REVISIONS_PER_MILLISECOND
            if not 0 <= read.revision - earlier.revision <= possible:
                return True
    return False


def _has_quorum(history: History) -> bool:
    return any(copy.quorum for copy in history.copies)


def _leads_to(old: History, new: History) -> bool:
    """Whether `old` came before `new` on the same cluster or the same hosts."""
    if not _has_quorum(old) or old.ended >= new.start.began:
        return False
    same_etcd = old.start.etcd_cluster_id == new.start.etcd_cluster_id
    same_uid = bool(old.uid) and old.uid == new.uid
    same_hosts = not old.nodes.isdisjoint(new.nodes) and old.ended + _SAME_ROUND < new.start.began
    same_disk = old.was_saved_here and (new.is_live or new.was_saved_here)
    return same_etcd or same_uid or same_hosts or same_disk


def _was_restored_from(new: History, old: History) -> bool:
    if new.uid is not None and old.uid is not None and (new.uid or old.uid):
        return new.uid == old.uid
    # With no UID to go by, a restore lands at or above some earlier copy, and a wipe below them all.
    revisions = [copy.origin.revision_at_least for copy in old.copies if copy.origin and copy.quorum]
    return new.start.revision >= max(2, min(revisions))
