"""Keeps the members that disagreed in the state directory, so that a restart does not clear them."""

import asyncio
from pathlib import Path

import structlog
from pydantic import BaseModel

from coordinator.backup.members.comparison import Dissent
from coordinator.core.disks import DiskHungError, disk_at
from coordinator.core.errors import describe
from coordinator.core.files import write_file

log = structlog.get_logger()

_DISK_SECONDS = 2.0


class _Stored(BaseModel):
    version: int = 1
    members: dict[str, Dissent] = {}  # By member id, in hex.


class DissentRecord:
    def __init__(self, state_directory: Path) -> None:
        self.dissenting: dict[str, Dissent] = {}
        self._disk = disk_at(state_directory)
        self._path = state_directory / "members.json"
        self._on_disk: dict[str, Dissent] | None = None

    @property
    def members_changed(self) -> bool:
        """Whether the file names other members. Their reasons change with each revision."""
        return self.dissenting.keys() != (self._on_disk or {}).keys()

    async def load(self) -> None:
        """Read the file, unless that was done before. A missing or damaged one names nobody."""
        if self._on_disk is None:
            try:
                async with asyncio.timeout(_DISK_SECONDS):
                    stored = _Stored.model_validate_json(await self._disk.run(self._path.read_bytes))
            except (TimeoutError, DiskHungError):  # The next call tries again.
                return
            except (OSError, ValueError):
                stored = _Stored()
            if self._on_disk is None:
                self.dissenting, self._on_disk = stored.members | self.dissenting, stored.members

    async def save(self) -> None:
        if (members := self.dissenting) != (self._on_disk or {}):
            content = _Stored(members=members).model_dump_json().encode()
            try:
                async with asyncio.timeout(_DISK_SECONDS):
                    await self._disk.run(write_file, self._path, content)
                self._on_disk = members
            except OSError as error:
                log.warning(
                    "cannot keep the members' comparison in the state directory", error=describe(error)
                )
