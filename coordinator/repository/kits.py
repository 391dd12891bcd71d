"""The recovery kits in a store. Each is an encrypted archive, and a note that describes it in the clear."""

import hashlib
from dataclasses import dataclass

from coordinator.backends.backend import SmallObject
from coordinator.core.errors import DamagedError
from coordinator.core.names import NOTE_PREFIX
from coordinator.host.kit import MAX_ARCHIVE_BYTES
from coordinator.repository.kit_notes import KitDamage, KitNote
from coordinator.repository.repository import Repository

__all__ = [
    "KitDamage",
    "KitNote",
    "StoredKit",
    "archive_name",
    "delete_kit",
    "list_kits",
    "put_kit",
    "sealed_note",
    "sweep_kit_notes",
]

_ARCHIVE_PREFIX, _ARCHIVE_SUFFIX = f"{NOTE_PREFIX}kit-archive.", ".tar.age"
_MAX_STORED_BYTES = MAX_ARCHIVE_BYTES + (1 << 20)  # With what age adds.


@dataclass(frozen=True)
class StoredKit:
    """One kit as one store holds it."""

    store: Repository
    label: str
    note: KitNote
    damage: str = ""  # Why its archive is known to be unusable.

    @property
    def has_note(self) -> bool:
        """Whether its note is intact. Otherwise `note` has only the node, the time and the size."""
        return bool(self.note.sha256)

    @property
    def location(self) -> str:
        return self.store.blobs.location(archive_name(self.label))

    def matches(self, encrypted: bytes) -> bool:
        """Whether these bytes have the hash in the kit's note or, without one, in its name."""
        expected = self.note.sha256 or self.label.rpartition("-")[2]
        return hashlib.sha256(encrypted).hexdigest().startswith(expected)

    async def read(self) -> bytes:
        """Return the encrypted archive, unchecked. Raises `NotFoundError` if it is gone."""
        return await self.store.blobs.read_at_most(archive_name(self.label), _MAX_STORED_BYTES)

    async def read_checked(self) -> bytes:
        """Return the encrypted archive, or raise `DamagedError` if it does not match its hash."""
        if not self.matches(encrypted := await self.read()):
            raise DamagedError(f"{self.location} does not match its checksum")
        return encrypted

    async def fetch(self) -> SmallObject | None:
        """Return the encrypted archive with the time when it was written, or None if it is gone."""
        return await self.store.blobs.get(archive_name(self.label), _MAX_STORED_BYTES)


def archive_name(label: str) -> str:
    """Return the name of a kit's archive in the metadata area."""
    return f"{_ARCHIVE_PREFIX}{label}{_ARCHIVE_SUFFIX}"


async def list_kits(store: Repository) -> list[StoredKit]:
    """List the kits whose archive the store holds, oldest first, also if their note is lost or damaged."""
    if not (archives := await store.blobs.sizes(_ARCHIVE_PREFIX)):
        return []
    notes, findings = await store.notes.all(KitNote), await store.notes.all(KitDamage)
    kits = []
    for name, size in archives.items():
        label = name.removesuffix(_ARCHIVE_SUFFIX)
        note = notes[label] if label in notes and notes[label].label == label else None
        if label != name and (note := note or KitNote.from_label(label, size)):
            damage = found.detail if (found := findings.get(label)) and not found.repaired else ""
            if size != note.size or not size:
                damage = f"it has {size} bytes, which is not the size that it was stored with"
            kits.append(StoredKit(store, label, note, damage))
    return sorted(kits, key=lambda kit: (kit.note.time, kit.label))


def sealed_note(note: KitNote, encrypted: bytes) -> KitNote:
    """Return the note with the archive's hash and size, which complete its label."""
    return note.model_copy(update={"sha256": hashlib.sha256(encrypted).hexdigest(), "size": len(encrypted)})


async def put_kit(store: Repository, note: KitNote, encrypted: bytes) -> StoredKit:
    """Store an encrypted archive and then its note, replacing both. With `lock_for`, both are locked."""
    note = sealed_note(note, encrypted)
    await store.blobs.write(archive_name(note.label), encrypted, lock=True)
    await store.notes.put(note.label, note, lock=True)
    return StoredKit(store, note.label, note)


async def delete_kit(kit: StoredKit) -> None:
    """Remove a kit's archive and then its notes. Raises `AppendOnlyError` in an append-only store."""
    await kit.store.blobs.delete(archive_name(kit.label))
    await kit.store.notes.delete(KitNote, kit.label)
    if kit.damage:
        await kit.store.notes.delete(KitDamage, kit.label)


async def sweep_kit_notes(store: Repository) -> None:
    """Remove the notes whose archive is gone, as after an interrupted `delete_kit`."""
    for kind in (KitNote, KitDamage):
        if labels := list(await store.notes.all(kind)):  # First, since a note is written after its archive.
            archives = await store.blobs.sizes(_ARCHIVE_PREFIX)
            for label in labels:
                listed = label + _ARCHIVE_SUFFIX in archives
                if not (listed or await store.blobs.get(archive_name(label), 0)):
                    await store.notes.delete(kind, label)
