"""Decides whether etcd may be defragmented, and which members in which order. It does no I/O."""

from collections.abc import Mapping

from coordinator.core.errors import BusyError, PermanentError, TransientError
from coordinator.datastores.etcd.members import MemberSpace
from coordinator.defrag.models import DefragRequest, MemberStep

Spaces = Mapping[str, MemberSpace]  # Of every voting member, by node.

_LEAST_GAIN = 1 << 20  # A nearly empty database always has a large share of free pages.
_ROOM_SHARE, _AMPLE_ROOM = 0.05, 64 << 20


def require_healthy(spaces: Spaces, *, claimed: str = "") -> None:
    """Raise unless every member answers with quorum and is idle. `claimed` is the caller's own node."""
    for node, space in spaces.items():
        if space.error or not space.quorum:
            raise TransientError(
                f"the member on {node} is not healthy: {space.error or 'it has no quorum'}",
                "'coordinator check' has the remedy; every member must answer",
            )
    if has_alarm(spaces, "CORRUPT"):
        raise PermanentError("etcd's CORRUPT alarm is raised", "'coordinator check' has the remedy")
    for node, space in spaces.items():
        if space.defragmenting or (space.claimed and node != claimed):
            raise BusyError(f"the member on {node} is being defragmented already", "try again afterwards")


def has_alarm(spaces: Spaces, kind: str) -> bool:
    return any(alarm.kind == kind for space in spaces.values() for alarm in space.alarms)


def has_room(size: int, quota: int) -> bool:
    """Whether a database of this size is far enough below the quota to take writes for a while."""
    return not quota or quota - size >= min(_ROOM_SHARE * quota, _AMPLE_ROOM)


def steps(spaces: Spaces, request: DefragRequest, threshold: int) -> list[MemberStep]:
    """Return what to do with each member, the leader last. `threshold` is in percent."""
    nospace, planned = has_alarm(spaces, "NOSPACE"), []
    for node, space in sorted(spaces.items(), key=lambda item: (item[1].leader, item[0])):
        free = max(0, space.size - space.in_use)
        share = 100 * free // max(1, space.size)
        if request.compact:
            is_chosen, reason = True, f"{share}% is free, and compaction may free more"
        elif nospace and not has_room(space.size, space.quota):
            is_chosen, reason = True, f"it is at its quota, and {share}% is free"
        elif share < threshold:
            is_chosen, reason = False, f"{share}% is free, below the defrag-threshold of {threshold}%"
        elif threshold and free < _LEAST_GAIN:
            is_chosen, reason = False, "less than 1 MiB is free"
        else:
            is_chosen, reason = True, f"{share}% is free"
        if is_chosen and request.nodes is not None and node not in request.nodes:
            is_chosen, reason = False, "not in the confirmed plan"
        planned.append(
            MemberStep(
                node=node,
                leader=space.leader,
                size=space.size,
                in_use=space.in_use,
                quota=space.quota,
                action="defragment" if is_chosen else "skip",
                reason=reason,
            )
        )
    return planned


def require_gain(spaces: Spaces) -> None:
    """Raise if a member would still be at its quota after a defragmentation alone."""
    for node, space in spaces.items():
        if not has_room(space.in_use, space.quota):
            raise PermanentError(
                f"etcd is at NOSPACE, and defragmenting would free too little on {node}, where keys and "
                f"their history take {_fullness(space.in_use, space)}. The API server cannot compact that "
                "history, since it needs a write for it",
                "run 'coordinator defrag --compact', or raise quota-backend-bytes",
            )


def require_room(spaces: Spaces, *, compacted: bool, spared: bool) -> None:
    """Raise unless every member has room, so that the NOSPACE alarm may be cleared.

    `spared` says that a compaction leaves the last revision out, for the journal's sake.
    """
    remedy = "run 'coordinator defrag --compact', or raise quota-backend-bytes"
    if compacted:
        remedy = f"delete keys with etcdctl and {remedy}"
    if compacted and spared:
        remedy += ". If the last write was a large delete, add --allow-journal-gap to compact that too"
    for node, space in spaces.items():
        if not has_room(space.size, space.quota):
            raise PermanentError(
                f"the NOSPACE alarm stays, since the database on {node} takes {_fullness(space.size, space)}",
                remedy,
            )


def warnings(spaces: Spaces, request: DefragRequest, learners: int) -> list[str]:
    """Return what the user should know before any member is defragmented."""
    found = []
    if len(spaces) == 1:
        found.append(
            "etcd has a single member, which stops answering while it is defragmented, and so does the "
            "Kubernetes API"
        )
    elif len(spaces) == 2:
        found.append(
            "etcd has two members and needs both for quorum. Each stops answering while it is defragmented, "
            "so the whole cluster may stop answering meanwhile"
        )
    if request.compact:
        found.append("compaction discards etcd's history, so watches that are behind must list again")
    if request.allow_journal_gap:
        found.append("the journal loses what it has not stored by then, and may start a new window")
    if blind := [node for node, space in spaces.items() if space.streams is None]:
        found.append(
            f"etcd's metrics cannot be read on {', '.join(blind)}, so a snapshot that another program takes "
            "there, such as k3s, goes unnoticed; make sure that none is running"
        )
    if learners:
        found.append("learners are not defragmented")
    return found


def _fullness(size: int, space: MemberSpace) -> str:
    assumed = " (assumed, since etcd does not report it; set it in etcd-arg)" if space.quota_assumed else ""
    return f"{size / space.quota:.0%} of the quota of {space.quota} bytes{assumed}"
