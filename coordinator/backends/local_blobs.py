"""The larger objects among the local directory's sidecars."""

import contextlib
import errno
import os
from pathlib import Path

from coordinator.core.disks import Disk, disk_at, explain_disk_errors
from coordinator.core.errors import NotFoundError
from coordinator.core.files import make_private_directory, spare_bytes, write_file
from coordinator.core.threads import checkpoint


class LocalBlobs:
    def __init__(self, directory: Path, disk: Disk | None = None, disk_reserve: int | None = None) -> None:
        self._disk_reserve = disk_reserve
        self._disk = disk or disk_at(directory)
        self._directory = directory

    async def sizes(self, prefix: str) -> dict[str, int]:
        def scan() -> dict[str, int]:
            sizes = {}
            with contextlib.suppress(FileNotFoundError), os.scandir(self._directory) as entries:
                for entry in entries:
                    checkpoint()
                    with contextlib.suppress(FileNotFoundError):
                        if entry.name.startswith(prefix):
                            sizes[entry.name.removeprefix(prefix)] = entry.stat().st_size
            return sizes

        with explain_disk_errors("list", self._directory):
            return await self._disk.run(scan)

    async def read(self, name: str) -> bytes:
        with explain_disk_errors("read", path := self._directory / name):
            try:
                return await self._disk.run(path.read_bytes)
            except FileNotFoundError:
                raise NotFoundError(f"{path} does not exist") from None

    async def write(self, name: str, content: bytes) -> None:
        with explain_disk_errors("write", path := self._directory / name):
            await self._disk.run(make_private_directory, self._directory)
            if await self._disk.run(spare_bytes, self._directory, self._disk_reserve) < len(content):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            await self._disk.change(write_file, path, content)

    async def delete(self, name: str) -> None:
        with explain_disk_errors("delete", path := self._directory / name):
            await self._disk.change(path.unlink, missing_ok=True)
