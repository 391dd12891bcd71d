"""The snapshot directory, laid out as k3s does it."""

import asyncio
import contextlib
import hashlib
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import BinaryIO

from coordinator.backends.directory import CopyFiles
from coordinator.backends.local_blobs import LocalBlobs
from coordinator.backends.local_notes import LocalNotes
from coordinator.backends.spool import Spool
from coordinator.config.repositories import LOCAL, StoreName
from coordinator.core.disks import DiskHungError, disk_at, explain_disk_errors
from coordinator.core.errors import DamagedError, NotFoundError, PermanentError, describe
from coordinator.core.threads import checkpoint
from coordinator.core.times import now
from coordinator.repository.copies import Copy
from coordinator.repository.layout import checked_time, oldest_first
from coordinator.repository.sidecars import Stamp

_CHUNK = 1 << 20
_SLOWEST_FLUSH = 1 << 18  # Bytes a second. An fsync shows no progress, so its deadline grows with the file.


class LocalStore:
    config = LOCAL
    place = None

    def __init__(self, directory: Path, node: str, *, disk_reserve: int | None = None) -> None:
        self.disk_reserve = disk_reserve
        self._files = CopyFiles(directory, node)
        self.directory = self._files.directory
        self.disk = disk_at(self.directory)
        self.blobs = LocalBlobs(self._files.sidecars.directory, self.disk, disk_reserve)
        self.notes = LocalNotes(self._files.sidecars.directory, self.disk)

    @property
    def name(self) -> StoreName:
        return self.config.name

    @property
    def shared(self) -> bool:
        return self.config.shared

    def now(self) -> datetime:
        return now()

    def location(self, name: str) -> str:
        return self._files.location(name)

    @contextlib.asynccontextmanager
    async def open_spool(self) -> AsyncIterator[Spool]:
        async with self.disk.open(self._files.open_spool_file) as ((descriptor, path), file):
            yield Spool(descriptor, path, file=file, disk_reserve=self.disk_reserve)

    @contextlib.asynccontextmanager
    async def reopen(self, copy: Copy) -> AsyncIterator[Spool]:
        """A copy as a spool, sealed once it has matched its sidecar's hash.

        The check runs beside the reader, so an upload that is refused at once costs no full read.
        """
        path = self._path(copy.name)

        async def check() -> None:
            digest = hashlib.sha256()
            try:
                while await file.run(_hash_some, reader, digest):
                    pass
            except DiskHungError as error:
                spool.fail(error)
                return
            except OSError as error:
                spool.fail(PermanentError(f"cannot read {path}: {describe(error)}", "check its disk"))
                return
            if digest.hexdigest() == copy.sha256:
                spool.seal(copy.sha256)
            else:
                spool.fail(
                    DamagedError(f"{path} has changed since it was saved", "check its disk, and save again")
                )

        async with contextlib.AsyncExitStack() as stack:
            with explain_disk_errors("read", path):
                reader, file = await stack.enter_async_context(self.disk.open(lambda: path.open("rb")))
            spool = Spool(reader.fileno(), size=copy.size, file=file)
            checking = asyncio.create_task(check())
            try:
                yield spool
            finally:
                checking.cancel()
                await asyncio.wait([checking])

    async def clear_remains(self, name: str, round_id: str = "") -> None:
        with explain_disk_errors("clean up after", self._path(name)):
            await self.disk.change(self._files.remove_lone_sidecar, name, round_id)

    async def volume_is_missing(self) -> bool:
        """Whether the directory used to be a file system of its own, and is not now."""
        with explain_disk_errors("look at", self.directory):
            return await self.disk.change(self._files.volume_is_missing)

    async def sweep(self, before: datetime) -> None:
        with explain_disk_errors("clean up", self._files.sidecars.directory):
            await self.disk.change(self._files.sweep, before)

    async def list(self) -> list[Copy]:
        with explain_disk_errors("list", self.directory):
            return oldest_first(await self.disk.run(self._files.list))

    async def stat(self, name: str) -> Copy | None:
        with explain_disk_errors("look at", self._path(name)):
            return await self.disk.run(self._files.stat, name)

    async def put(
        self, name: str, spool: Spool, stamp: Stamp, on_progress: Callable[[int], None] | None = None
    ) -> Copy:
        path = self._path(name)
        seal = await spool.sealed()
        with explain_disk_errors("write", path):
            # The slow step stands alone, so that a cancellation during it still leaves no copy.
            flush = partial(os.fsync, spool.descriptor)
            await spool.file.start(flush, extra_seconds=seal.size / _SLOWEST_FLUSH).result()
            publish = partial(self._files.publish, name, spool, seal, stamp)
            copy = await spool.file.start(publish, changes=True).result()
        if on_progress:
            on_progress(seal.size)
        return copy

    async def read(self, name: str) -> AsyncGenerator[bytes, None]:
        path = self._path(name)
        with explain_disk_errors("read", path):
            try:
                if not await self.disk.run(self._files.size, name):
                    raise FileNotFoundError
                async with self.disk.open(lambda: path.open("rb")) as (reader, file):
                    while chunk := await file.run(reader.read, _CHUNK):
                        yield chunk
            except FileNotFoundError:
                raise NotFoundError(f"{path} does not exist", "'coordinator ls' shows what does") from None

    async def delete(self, name: str) -> None:
        with explain_disk_errors("delete", self._path(name)):
            await self.disk.change(self._files.delete, name)

    async def close(self) -> None:
        """Nothing stays open between calls."""

    def _path(self, name: str) -> Path:
        checked_time(name)
        return self.directory / name


def _hash_some(file: BinaryIO, digest: "hashlib._Hash") -> bool:
    for _ in range(8):
        checkpoint()
        if not (chunk := file.read(_CHUNK)):
            return False
        digest.update(chunk)
    return True
