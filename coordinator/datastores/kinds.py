"""What differs between the kinds of datastore, for code that has only a copy or the settings at hand. No I/O.

Code asks for a trait, and does not compare the kind's name.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from coordinator.core.names import DatastoreKind


@dataclass(frozen=True)
class Traits:
    """What one kind of datastore has, and how messages speak of it."""

    title: str
    noun: str  # The running datastore, as the subject of a clause.
    silent: str  # A clause that says that it gives no answer.
    has_members: bool  # With them come quorum, alarms, a quota, the journal and etcd's own programs.
    known_to_k3s: bool  # Whether k3s lists, prunes and restores such snapshots. Only those get records.
    has_trailer: bool  # Whether a plain snapshot carries its own checksum.
    full_depth: Literal["pages", "boot"]  # The deepest check of a copy. No host has a kine program to boot.


TRAITS: Mapping[DatastoreKind, Traits] = {
    "etcd": Traits(
        "etcd",
        "etcd",
        "etcd does not answer",
        has_members=True,
        known_to_k3s=True,
        has_trailer=True,
        full_depth="boot",
    ),
    "sqlite": Traits(
        "SQLite",
        "the SQLite database",
        "the SQLite database cannot be read",
        has_members=False,
        known_to_k3s=False,
        has_trailer=False,
        full_depth="pages",
    ),
}
