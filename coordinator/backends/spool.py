"""A file that one thread writes at full speed while stores follow it at their own.

It is what keeps a slow S3 from holding etcd's snapshot stream open.
"""

import asyncio
import os
from dataclasses import dataclass
from pathlib import Path

from coordinator.core.disks import OpenFile, disk_at
from coordinator.core.errors import CoordinatorError


@dataclass(frozen=True)
class Seal:
    size: int
    sha256: str


class Spool:
    """Make it on the event loop. `write` and `read` block; all else belongs to the loop."""

    def __init__(
        self,
        descriptor: int,
        path: Path | None = None,
        size: int = 0,
        file: OpenFile | None = None,
        *,
        disk_reserve: int | None = None,
    ) -> None:
        # Every blocking use of the descriptor goes through this, which gives it a deadline.
        self.file = file or OpenFile(disk_at(path.parent if path else Path("/")))
        self.descriptor = descriptor
        self.path = path  # The temporary name, where the file system has no unnamed files.
        self.size = size
        self.disk_reserve = disk_reserve  # The percentage of its disk that writing it must leave free.
        self._outcome: Seal | CoordinatorError | None = None
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()

    @property
    def ended(self) -> bool:
        return self._outcome is not None

    def write(self, data: bytes) -> None:
        view = memoryview(data)
        while view:
            view = view[os.write(self.descriptor, view) :]
        # Starts writeback now: one large flush at the end would be slow, and stall etcd's own fsyncs.
        os.posix_fadvise(self.descriptor, self.size, len(data), os.POSIX_FADV_DONTNEED)
        self.size += len(data)
        self._loop.call_soon_threadsafe(self._wake)

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self.descriptor, size, offset)

    def seal(self, sha256: str) -> None:
        """Declare the content whole and checked."""
        self._outcome = Seal(self.size, sha256)
        self._wake()

    def fail(self, error: CoordinatorError) -> None:
        self._outcome = error
        self._wake()

    async def grown_to(self, size: int) -> int:
        """Wait for `size` bytes or the seal, and give the size so far. Raises the writer's failure."""
        while self._outcome is None and self.size < size:
            await self._changed.wait()
        if isinstance(self._outcome, CoordinatorError):
            raise self._outcome
        return self.size

    async def sealed(self) -> Seal:
        while self._outcome is None:
            await self._changed.wait()
        if isinstance(self._outcome, CoordinatorError):
            raise self._outcome
        return self._outcome

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
