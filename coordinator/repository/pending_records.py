"""The format of the files in `pending/` in the state directory. `pending.py` reads and writes them."""

from pydantic import AwareDatetime, BaseModel

from coordinator.config.repositories import StoreName, is_shared
from coordinator.core.names import snapshot_of
from coordinator.repository.copies import Copy
from coordinator.repository.note_types import SnapshotId
from coordinator.repository.sidecars import NAMESPACE


class Task(BaseModel):
    """The content of a pending record: the names that a save writes, or a delete removes, in each store."""

    version: int = 1
    round: str = ""  # For a save, its round. A removal has none.
    names: dict[StoreName, list[str]] = {}
    directory_inode: int = 0  # Of the snapshot directory. Another volume at the same path has another.
    origin: dict[str, str] = {}  # Our keys of the local copy's sidecar, once that copy has been seen.
    missing_since: AwareDatetime | None = None  # When the local copy was first found missing.
    given_up: bool = False

    @property
    def local_names(self) -> list[str]:
        return [name for store, names in self.names.items() if not is_shared(store) for name in names]

    @property
    def remote(self) -> StoreName:
        """The remote store that the work concerns, or empty. A record names at most one."""
        return next(filter(is_shared, self.names), "")

    @property
    def is_upload(self) -> bool:
        """Whether this is a save to the disk and a remote, so that the upload can be retried."""
        return bool(self.round and self.local_names and self.names.get(self.remote))

    def mentions(self, snapshot: str) -> bool:
        """Whether the record names this snapshot in any store, encrypted or not."""
        return any(snapshot_of(name) == snapshot for names in self.names.values() for name in names)

    def remember(self, copy: Copy) -> None:
        """Store the local copy's origin, which is this program's part of its sidecar, in this task.

        That shows that the copy once existed, and lets a later upload go ahead if the sidecar is lost.
        """
        self.origin = {key: value for key, value in copy.metadata.items() if key.startswith(NAMESPACE)}
        self.missing_since = None

    def was_saved_as(self, copy: Copy) -> bool:
        """Whether the local `copy` was written by this task's save, judging by its name and its round.

        The name alone is no proof: if this save crashed early, another may have taken the name.
        """
        return copy.name in self.local_names and bool(copy.origin and copy.origin.round == self.round)


class Mark(BaseModel):
    """A file beside a record, which says that its upload was called off or its local copy removed."""

    version: int = 1
    snapshot: SnapshotId | None = None
    reason: str = ""
    origin: dict[str, str] = {}
