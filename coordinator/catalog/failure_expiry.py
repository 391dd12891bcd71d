"""When failure records expire. They have no copy to follow, so age and number bound them."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime, timedelta

from coordinator.catalog.snapshot_file import Record
from coordinator.core.times import parse_time

LIFETIME = timedelta(hours=24)  # As in k3s.
KEPT_PER_NODE_AND_STORE = 10


def expired(failures: Iterable[Record], now: datetime) -> list[Record]:
    def failed_at(record: Record) -> datetime:
        # The API server's own time too, or the records of a writer whose clock is ahead would not expire.
        times = (record.time, parse_time(record.meta.get("creationTimestamp")))
        return min(filter(None, times), default=now)

    groups: dict[tuple[str, str], list[Record]] = defaultdict(list)
    for record in sorted(failures, key=lambda record: (failed_at(record), record.name), reverse=True):
        groups[record.store, record.node].append(record)
    return [
        record
        for group in groups.values()
        for rank, record in enumerate(group)
        if rank >= KEPT_PER_NODE_AND_STORE or now - failed_at(record) >= LIFETIME
    ]
