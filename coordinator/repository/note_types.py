"""Notes: the small objects that we keep among the sidecars, where k3s ignores them."""

import hashlib
from datetime import datetime, timedelta
from typing import ClassVar, Self, TypeVar

from pydantic import AwareDatetime, BaseModel, ConfigDict

from coordinator.core.names import NOTE_PREFIX, snapshot_of
from coordinator.core.times import format_time
from coordinator.repository.sidecars import Origin

MARKER_LIFETIME = timedelta(days=7)


def label_of(name: str) -> str:
    """The part of a note's name that stands for a snapshot, short enough for any file system."""
    name = snapshot_of(name)
    encoded = name.encode(errors="surrogateescape")
    return name if len(encoded) <= 200 else hashlib.sha256(encoded).hexdigest()


class SnapshotId(BaseModel):
    """What tells a snapshot from others of the same name. An empty value is not known."""

    model_config = ConfigDict(frozen=True)

    etcd_cluster_id: str = ""
    cluster_uid: str = ""
    round: str = ""
    read_began: int = 0

    @classmethod
    def of(cls, origin: Origin) -> Self:
        return cls(
            etcd_cluster_id=origin.etcd_cluster_id,
            cluster_uid=origin.cluster_uid,
            round=origin.round,
            read_began=origin.read_began,
        )

    def agrees_with(self, other: "SnapshotId") -> bool:
        """Whether no value that both know differs."""
        return all(
            not (ours and theirs) or ours == theirs
            for (_, ours), (_, theirs) in zip(self, other, strict=True)
        )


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
    id: str = ""  # Random. A writer that takes its hold back knows by this that nobody has replaced it.

    def applies(self, now: datetime) -> bool:
        return self.until is None or now < self.until

    def outlasts(self, other: "Hold") -> bool:
        return other.until is not None and self.applies(other.until)

    @property
    def reason(self) -> str:
        return f"held until {format_time(self.until) if self.until else 'released'}"


class Suspicion(Note):
    """Marks a snapshot whose member disagreed with the others, or was under etcd's CORRUPT alarm."""

    kind = "suspect"
    reason: str = "its member may hold corrupt data"  # A clause that can follow "because".
    round: str = ""  # The note applies only to a copy of this round, if one is named.
    cleared: bool = False  # The opposite: the round's comparison has lifted the doubt in the copy's sidecar.


class Deletion(Note):
    """Snapshots that were deleted on purpose, so that no late upload brings them back."""

    kind = "deleted"
    names: tuple[str, ...] = ()
    time: AwareDatetime | None = None
    snapshots: dict[str, SnapshotId] = {}  # By name. A name without an entry stands for any snapshot.

    def covers(self, name: str, snapshot: SnapshotId) -> bool:
        name = snapshot_of(name)
        return name in self.names and self.snapshots.get(name, SnapshotId()).agrees_with(snapshot)


class Removal(Note):
    """Announces that these snapshots' copies are being removed from the store that holds the note."""

    kind = "removing"
    names: tuple[str, ...] = ()
    until: AwareDatetime | None = None  # After this, no request of the remover can still take effect.

    def applies(self, now: datetime) -> bool:
        return bool(self.names) and self.until is not None and now < self.until


class KeyProof(Note):
    """Its label is the recipient's fingerprint. It names no copy's label, so it stays when the copy goes."""

    kind = "key-proof"
    recipient: str = ""  # The public key. A damaged note has none, and proves nothing.
    opened: str = ""  # The copy's name.
    time: AwareDatetime | None = None


def public_key(recipient: str) -> str:
    """A recipient in one spelling: an SSH key without its comment, an age key in lower case."""
    return " ".join(recipient.split()[:2]) if recipient.startswith("ssh-") else recipient.strip().lower()


def fingerprint(recipient: str) -> str:
    return hashlib.sha256(public_key(recipient).encode()).hexdigest()[:32]
