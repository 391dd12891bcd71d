"""Remembers the uploads that were given up, so that the status shows them after a restart too."""

import contextlib
from datetime import timedelta
from pathlib import Path

import structlog
from pydantic import AwareDatetime, BaseModel

from coordinator.core.disks import disk_at
from coordinator.core.errors import describe
from coordinator.core.files import write_file
from coordinator.core.times import now

log = structlog.get_logger()

SHOWN_FOR = timedelta(days=7)
_MAX_ENTRIES = 1000


class GivenUp(BaseModel):
    name: str
    why: str
    time: AwareDatetime


class _Document(BaseModel):
    version: int = 1
    uploads: list[GivenUp] = []


class GivenUpUploads:
    def __init__(self, state_directory: Path) -> None:
        self._path = state_directory / "given-up.json"
        self._disk = disk_at(state_directory)
        self._unwritten: list[GivenUp] = []

    async def recent(self) -> list[GivenUp]:
        """Oldest first."""
        stored = []
        with contextlib.suppress(OSError, ValueError):
            stored = _Document.model_validate_json(
                await self._disk.run_briefly(self._path.read_bytes)
            ).uploads
        by_name = {entry.name: entry for entry in stored + self._unwritten}
        return [entry for entry in by_name.values() if now() - entry.time < SHOWN_FOR][-_MAX_ENTRIES:]

    async def add(self, name: str, why: str) -> None:
        entry = GivenUp(name=name, why=why, time=now().replace(microsecond=0))
        self._unwritten = [*self._unwritten, entry][-_MAX_ENTRIES:]
        content = _Document(uploads=await self.recent()).model_dump_json().encode()
        try:
            await self._disk.run(write_file, self._path, content)
            self._unwritten = []
        except OSError as error:
            log.warning("cannot use the state directory", path=str(self._path), error=describe(error))
