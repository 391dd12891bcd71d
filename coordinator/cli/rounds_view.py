"""The table of `ls -o rounds`: one row for each round, for people rather than scripts."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import datetime

from coordinator.catalog.snapshot_file import (
    DRILL_DEPTH,
    DRILL_RESULT,
    HELD_UNTIL,
    PROVEN_DEPTH,
    SUSPECT,
    WRONG_SIZE,
    Record,
)
from coordinator.cli.output import print_table
from coordinator.core.names import snapshot_of
from coordinator.core.readable import readable_age, readable_size, readable_span
from coordinator.core.times import parse_time
from coordinator.repository.note_types import DEPTHS
from coordinator.repository.sidecars import Origin

_COLUMNS = ("Snapshot", "Age", "Nodes", "Size", "Stores", "Drill", "Hold", "Warning")


def print_rounds(records: Sequence[Record], now: datetime) -> None:
    """Print the rounds of these copies, which are oldest first. Warning is a column only if needed."""
    rounds: dict[tuple[str, ...], list[Record]] = defaultdict(list)
    for record in records:
        origin = Origin.from_metadata(record.metadata)
        # Clusters that share a folder and a schedule have the same round ids. k3s's copies have none.
        key = (origin.etcd_cluster_id, origin.round) if origin else (snapshot_of(record.snapshot_name),)
        rounds[key].append(record)
    rows = [_row(copies, now) for copies in rounds.values()]
    width = len(_COLUMNS) - all(row[-1] == "-" for row in rows)
    print_table(_COLUMNS[:width], (row[:width] for row in rows))


def _row(copies: list[Record], now: datetime) -> tuple[object, ...]:
    """Describe a round. Its name is that of one snapshot, a flawless and drilled one if there is any."""
    shown = min(copies, key=lambda copy: (bool(_flaw(copy)), PROVEN_DEPTH not in copy.annotations))
    nodes = len({_node(copy) for copy in copies})
    stores = Counter(map(_store, copies))
    flaws = Counter(filter(None, map(_flaw, copies)))
    return (
        shown.snapshot_name,
        readable_age(shown.time, now) if shown.time else "-",
        nodes,
        readable_size(shown.size),
        ", ".join(name if count >= nodes else f"{name} {count}/{nodes}" for name, count in stores.items()),
        _drill(copies),
        _hold(copies, now),
        ", ".join(f"{count} {flaw}" for flaw, count in flaws.items()) or "-",
    )


def _node(copy: Record) -> str:
    origin = Origin.from_metadata(copy.metadata)
    return origin.node if origin else ""


def _store(copy: Record) -> str:
    """Return the store's name. A listing has it in the storage label, where a local copy has its node."""
    labels = copy.meta.get("labels", {})
    label = next((value for key, value in labels.items() if key.endswith("/snapshot-storage-node")), "")
    is_local = label == copy.node and copy.location.startswith("file://")
    return copy.store if is_local or not label else str(label)


def _flaw(copy: Record) -> str:
    notes, origin = copy.annotations, Origin.from_metadata(copy.metadata)
    if WRONG_SIZE in notes or notes.get(DRILL_RESULT) == "damaged":
        return "damaged"
    if SUSPECT in notes:
        return "suspect"
    return "without quorum" if origin and not origin.quorum else ""


def _drill(copies: list[Record]) -> str:
    """Return the worst result of the copies' last drills, and for a pass the greatest depth."""
    notes = [copy.annotations for copy in copies if DRILL_RESULT in copy.annotations]
    for result in ("damaged", "inconclusive"):
        if any(one[DRILL_RESULT] == result for one in notes):
            return result
    passed = {one.get(PROVEN_DEPTH) or one[DRILL_DEPTH] for one in notes}
    return next((f"good ({depth})" for depth in reversed(DEPTHS) if depth in passed), "-")


def _hold(copies: list[Record], now: datetime) -> str:
    """Say how long the first hold to end lasts, and how many copies are held if not all are."""
    holds = [copy.annotations[HELD_UNTIL] for copy in copies if HELD_UNTIL in copy.annotations]
    if not holds:
        return "-"
    ends = list(filter(None, map(parse_time, holds)))
    if ends and min(ends) <= now:  # As in a listing of an earlier time.
        return "ended"
    text = f"{readable_span(min(ends) - now)} left" if ends else "until released"
    return text if len(holds) == len(copies) else f"{text} ({len(holds)}/{len(copies)})"
