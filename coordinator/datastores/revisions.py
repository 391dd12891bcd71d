"""The changes that etcd made in one revision, as the journal records and replays them."""

from typing import NamedTuple

# One put or deletion: whether it is a deletion, and its mvccpb.KeyValue as a snapshot would hold it.
Event = tuple[bool, bytes]


class Revision(NamedTuple):
    """One etcd transaction: its revision number, when it was seen, and its puts and deletions."""

    number: int
    seen: int  # Unix milliseconds, by the journal's clock. etcd keeps no times.
    events: list[Event]
