"""Decides which copies a drill reads, and how deep a check this machine has room for. No I/O."""

from collections.abc import Collection, Sequence
from datetime import datetime

from coordinator.core import names
from coordinator.core.times import CLOCK_TOLERANCE
from coordinator.datastores.kinds import TRAITS
from coordinator.repository.copies import Copy
from coordinator.repository.note_types import DEPTHS, Depth

_MIB = 1 << 20
_ZIP_RATIO = 10  # A cautious guess, for copies whose sidecar does not give the database's size.


def newest_first(copies: Sequence[Copy], now: datetime) -> list[Copy]:
    """Return the copies that a drill may restore, best first.

    Copies that are not suspect come first, then those taken with quorum, then the newest. Left out are copies
    dated in the future, and those that a drill has found damaged. A copy that only has the wrong size stays
    in, so that a drill records the damage.
    """
    unmarked = (c for c in copies if not (c.drill and c.drill.result == "damaged"))
    present = (c for c in unmarked if c.created <= now + CLOCK_TOLERANCE)
    return sorted(present, key=lambda c: (c.suspicion is None, c.quorum, c.created), reverse=True)


def next_in_rotation(copies: Sequence[Copy]) -> Copy | None:
    """Return the copy that has gone longest without a drill, or None if there are no copies.

    A copy that was never drilled counts from the time when it was taken.
    """
    return min(copies, key=lambda copy: copy.drill.time if copy.drill else copy.created, default=None)


def unconfirmed_damage(copies: Sequence[Copy]) -> list[Copy]:
    """Return the copies that an older release marked damaged after a single read, longest unread first."""
    marked = [(c.drill, c) for c in copies if c.drill and c.drill.result == "damaged"]
    return [copy for drill, copy in sorted(marked, key=lambda pair: pair[0].time) if not drill.copy_version]


def rereading_depth(copy: Copy) -> Depth:
    """Return the depth at which a drill checks an older copy again.

    That is "checksum", unless the last drill found the copy damaged. Then it is the depth of that drill,
    since a shallower check could not show that the damage is gone. A copy with no checksum gets "pages".
    """
    if not copy.has_checksum:
        return "pages"
    return copy.drill.depth if copy.drill and copy.drill.result == "damaged" else "checksum"


def possible_depth(copy: Copy, wanted: Depth) -> Depth:
    """Return `wanted`, or the full depth for the copy's datastore if that is less."""
    return min(wanted, TRAITS[copy.datastore].full_depth, key=DEPTHS.index)


def affordable_depth(copy: Copy, free_disk: int, free_memory: int) -> tuple[Depth, str]:
    """Return the deepest check that fits in these free bytes, and the reason if that is not boot."""
    guess = copy.size * (_ZIP_RATIO if names.is_compressed(copy.name) else 1)
    size = (copy.origin.database_size if copy.origin else 0) or guess
    needs: dict[Depth, tuple[int, int]] = {
        # The file and etcd's copy of it, and its log. etcd maps the whole database, and indexes it.
        "boot": (2 * size + 192 * _MIB, size + 256 * _MIB),
        "pages": (size, size // 8 + 128 * _MIB),
    }
    why = ""
    for depth, (disk, memory) in needs.items():
        if disk <= free_disk and memory <= free_memory:
            return depth, why and f"stepped down to {depth}: {why}"
        what, need, free = ("disk", disk, free_disk) if disk > free_disk else ("memory", memory, free_memory)
        why = f"{depth} needs {need // _MIB} MiB of {what}, and {max(free, 0) // _MIB} MiB are free"
    return "checksum", f"stepped down to checksum: {why}"


def kit_is_of_cluster(kit_uid: str, kit_token: str, uid: str, tokens: Collection[str]) -> bool:
    """Whether a recovery kit, by its cluster UID and token hash, is known to be of the cluster with `uid`.

    Clusters can share a folder and their node names. So if only one side knows its UID, the kit must have one
    of the cluster's `tokens`.
    """
    return kit_uid == uid or (not (kit_uid and uid) and bool(kit_token) and kit_token in tokens)
