"""Remembers, in the state directory, the uploads that will not be tried again.

`given-up.json` lists those that were given up, so that the status shows them after a restart too.
`no-backfill.json` has the same format, and lists the other uploads that the backfill must not make.
"""

import asyncio
import contextlib
from pathlib import Path

import structlog
from pydantic import AwareDatetime, BaseModel

from coordinator.core.disks import disk_at
from coordinator.core.errors import describe
from coordinator.core.files import write_file
from coordinator.core.times import now
from coordinator.repository.note_types import MARKER_LIFETIME

log = structlog.get_logger()

_KEPT_FOR = MARKER_LIFETIME  # The backfill uploads no copy that is older than this.
_MAX_ENTRIES = 1000


class UploadEntry(BaseModel):
    """One upload that will not be tried again, with the reason and the time of that decision."""

    name: str
    why: str
    time: AwareDatetime


class _Document(BaseModel):
    version: int = 1
    uploads: list[UploadEntry] = []


class UploadList:
    """A file that lists the uploads of the last seven days by name."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._disk = disk_at(path.parent)
        self._lock = asyncio.Lock()
        self._unwritten: list[UploadEntry] = []

    async def recent(self) -> list[UploadEntry]:
        """Return the entries, oldest first. A file that cannot be read counts as empty."""
        stored = []
        with contextlib.suppress(OSError, ValueError):
            stored = _Document.model_validate_json(
                await self._disk.run_briefly(self._path.read_bytes)
            ).uploads
        by_name = {entry.name: entry for entry in stored + self._unwritten}
        return [entry for entry in by_name.values() if now() - entry.time < _KEPT_FOR][-_MAX_ENTRIES:]

    async def add(self, name: str, why: str) -> None:
        """Add an entry. If the file cannot be written, this process still remembers it."""
        entry = UploadEntry(name=name, why=why, time=now().replace(microsecond=0))
        async with self._lock:
            self._unwritten = [*self._unwritten, entry][-_MAX_ENTRIES:]
            content = _Document(uploads=await self.recent()).model_dump_json().encode()
            try:
                await self._disk.run(write_file, self._path, content)
                self._unwritten = []
            except OSError as error:
                log.warning("cannot use the state directory", path=str(self._path), error=describe(error))
