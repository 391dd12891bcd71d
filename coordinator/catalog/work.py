"""What the queue holds. Items name things and the writer reads their state, so a late one does no harm."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace

from coordinator.catalog.kube_client import Event
from coordinator.catalog.snapshot_file import Record, name_of_record
from coordinator.config.repositories import StoreName
from coordinator.repository.copies import Copy, Failure


@dataclass(frozen=True)
class Sync:
    """Make the records of one name in one store agree with the copy, or with its absence."""

    store: StoreName
    name: str
    records: frozenset[str] = frozenset()  # Where to look: a gone copy cannot tell its record's name.
    just_stored: Copy | None = None  # Believed only if the store refuses to be read.
    removed: bool = False  # So an earlier `just_stored` no longer holds.


@dataclass(frozen=True)
class Fail:
    failure: Failure


@dataclass(frozen=True)
class Project:
    """Make ConfigMap keys agree with their records, whose names each key maps to."""

    keys: Mapping[str, frozenset[str]] = field(default_factory=dict)
    everything: bool = False

    @classmethod
    def of(cls, record: Record) -> "Project":
        """A failure can share its key with a success of another name, which only a listing finds."""
        return cls({record.key: frozenset({record.name})}, everything=record.failed)


@dataclass(frozen=True)
class Announce:
    event: Event


@dataclass(frozen=True)
class Drop:
    """Remove a failure record, unless it has changed."""

    record: Record


@dataclass(frozen=True)
class Expire:
    """Look for failure records that are too old or too many."""


Work = Sync | Fail | Drop | Expire | Project | Announce


def key_of(work: Work) -> Hashable:
    """Items with one key merge, and never run at the same time."""
    match work:
        case Sync():
            return work.store, work.name
        case Fail():
            return Fail, name_of_record(work.failure.copy)
        case Drop():
            return Drop, work.record.name
        case Announce():
            return work
        case _:
            return lane_of(work)


def lane_of(work: Work) -> str:
    """Lanes run side by side, so that a slow store delays only its own records."""
    return work.store if isinstance(work, Sync) else type(work).__name__.lower()


def merged(old: Work, new: Work) -> Work:
    if isinstance(old, Sync) and isinstance(new, Sync):
        last_word = new if new.just_stored or new.removed else old
        return replace(last_word, records=old.records | new.records)
    if isinstance(old, Project) and isinstance(new, Project):
        both = {key: names | old.keys.get(key, frozenset()) for key, names in new.keys.items()}
        return Project({**old.keys, **both}, old.everything or new.everything)
    return new
