"""Notes: the small objects that we keep among the sidecars, where k3s ignores them."""

import hashlib
from datetime import datetime, timedelta
from typing import ClassVar, Self, TypeVar

from pydantic import AwareDatetime, BaseModel

from coordinator.model.names import NOTE_PREFIX, snapshot_of
from coordinator.model.times import format_time

MARKER_LIFETIME = timedelta(days=7)


def label_of(name: str) -> str:
    """The part of a note's name that stands for a snapshot, short enough for any file system."""
    name = snapshot_of(name)
    encoded = name.encode(errors="surrogateescape")
    return name if len(encoded) <= 200 else hashlib.sha256(encoded).hexdigest()


class Note(BaseModel):
    kind: ClassVar[str]
    version: int = 1

    def encode(self) -> bytes:
        return self.model_dump_json().encode()

    @classmethod
    def decode(cls, content: bytes) -> Self:
        """A damaged note reads as one with every default, and the defaults lose nothing."""
        try:
            return cls.model_validate_json(content)
        except ValueError:
            return cls()


N = TypeVar("N", bound=Note)


def note_name(kind: type[Note], label: str) -> str:
    return f"{NOTE_PREFIX}{kind.kind}.{label}"


class Hold(Note):
    """Protects one snapshot's copy in the store that holds the note."""

    kind = "hold"
    until: AwareDatetime | None = None

    def applies(self, now: datetime) -> bool:
        return self.until is None or now < self.until

    def outlasts(self, other: "Hold") -> bool:
        return other.until is not None and self.applies(other.until)

    @property
    def reason(self) -> str:
        return f"held until {format_time(self.until) if self.until else 'released'}"


class Deletion(Note):
    """Snapshots that were deleted on purpose, so that no late upload brings them back."""

    kind = "deleted"
    names: tuple[str, ...] = ()
    time: AwareDatetime | None = None
