"""What etcd did in one revision."""

from typing import NamedTuple

# Whether it is a deletion, and its mvccpb.KeyValue as a snapshot would hold it.
Event = tuple[bool, bytes]


class Revision(NamedTuple):
    number: int
    seen: int  # Unix milliseconds, by the journal's clock. etcd keeps no times.
    events: list[Event]
