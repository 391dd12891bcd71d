"""The recovery kits in a store. Each is an encrypted archive, and a note that describes it in the clear."""

import hashlib
from dataclasses import dataclass
from datetime import UTC, datetime

from pydantic import AwareDatetime, Field

from coordinator.core.names import NOTE_PREFIX, ClusterKind
from coordinator.repository.note_types import Note
from coordinator.repository.repository import Repository

_ARCHIVE_PREFIX, _ARCHIVE_SUFFIX = f"{NOTE_PREFIX}kit-archive.", ".tar.age"


class KitNote(Note):
    """What can be known of a kit without its key. It holds no secret. Empty values were not known."""

    kind = "kit"
    node: str = ""
    time: AwareDatetime = datetime.fromtimestamp(0, UTC)
    cluster_kind: ClusterKind | None = None
    cluster_uid: str = ""
    kubernetes_version: str = ""
    distribution_version: str = ""
    etcd_version: str = ""
    token_hash: str = ""
    members: list[str] = Field(default_factory=list, description="The nodes of all voting members.")
    recipients: list[str] = Field(default_factory=list)
    missing: list[str] = Field(default_factory=list)
    content_digest: str = Field("", description="Changes when the kit's content does.")
    sha256: str = Field("", description="Of the stored, encrypted archive.")
    size: int = 0

    @property
    def label(self) -> str:
        """The kit's name, which is the same in every store."""
        return f"{self.node[:63]}-{int(self.time.timestamp())}-{self.sha256[:8]}"


@dataclass(frozen=True)
class StoredKit:
    """One kit as one store holds it."""

    store: Repository
    label: str
    note: KitNote

    @property
    def location(self) -> str:
        return self.store.blobs.location(archive_name(self.label))

    async def read(self) -> bytes:
        """Return the encrypted archive."""
        return await self.store.blobs.read(archive_name(self.label))


def archive_name(label: str) -> str:
    """Return the name of a kit's archive in the metadata area."""
    return f"{_ARCHIVE_PREFIX}{label}{_ARCHIVE_SUFFIX}"


async def list_kits(store: Repository) -> list[StoredKit]:
    """List the kits whose archive the store holds, oldest first."""
    notes, archives = await store.notes.all(KitNote), await store.blobs.sizes(_ARCHIVE_PREFIX)
    kits = [
        StoredKit(store, label, note) for label, note in notes.items() if label + _ARCHIVE_SUFFIX in archives
    ]
    return sorted(kits, key=lambda kit: (kit.note.time, kit.label))


async def put_kit(store: Repository, note: KitNote, encrypted: bytes) -> StoredKit:
    """Store an encrypted archive, and then its note, which gets the archive's hash and size."""
    note = note.model_copy(update={"sha256": hashlib.sha256(encrypted).hexdigest(), "size": len(encrypted)})
    await store.blobs.write(archive_name(note.label), encrypted)
    await store.notes.put(note.label, note)
    return StoredKit(store, note.label, note)
