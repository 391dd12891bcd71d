"""The repository in a node's own snapshot directory, with what only a directory can do."""

import contextlib
from pathlib import Path

from coordinator.backends.directory import DirectoryBackend
from coordinator.backends.spool import Spool, open_spool, reopen_as_spool
from coordinator.config.repositories import LOCAL
from coordinator.core.disks import explain_disk_errors
from coordinator.core.files import write_file
from coordinator.core.names import NOTE_PREFIX
from coordinator.repository.copies import Copy
from coordinator.repository.note_types import Note
from coordinator.repository.repository import Repository


class LocalStore(Repository):
    """The repository named "local". `disk_reserve` is the percentage of its disk to leave free."""

    backend: DirectoryBackend

    def __init__(self, directory: Path, node: str, *, disk_reserve: int | None = None) -> None:
        super().__init__(DirectoryBackend(directory, disk_reserve), LOCAL, node=node)
        self.directory, self.disk, self.disk_reserve = self.backend.directory, self.backend.disk, disk_reserve

    def open_spool(self) -> contextlib.AbstractAsyncContextManager[Spool]:
        """Open an empty spool on this disk, which `put` can turn into a copy without moving a byte."""
        return open_spool(self.directory, self.disk_reserve)

    def reopen(self, copy: Copy) -> contextlib.AbstractAsyncContextManager[Spool]:
        """Open a copy as a spool for a late upload. It is sealed once it has matched its sidecar's hash."""
        return reopen_as_spool(Path(self._key(copy.name)), copy.size, copy.sha256)

    async def volume_is_missing(self) -> bool:
        """Whether the directory used to be a file system of its own, and is not now.

        The metadata area lies beside the directory, so a note in it stays when the volume is not mounted.
        """
        marker = self.backend.metadata / f"{NOTE_PREFIX}volume.{self.directory.name[:50]}"

        def check() -> bool:
            with contextlib.suppress(FileNotFoundError):
                if self.directory.stat().st_dev != marker.parent.stat().st_dev:
                    if not marker.exists():
                        write_file(marker, Note().encode())
                    return False
            return marker.exists()

        with explain_disk_errors("look at", self.directory):
            return await self.disk.change(check)
