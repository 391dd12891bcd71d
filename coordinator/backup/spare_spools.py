"""Spools outside the snapshot directory, so that S3 gets its copy when that directory is hung or full."""

import contextlib
import os
import tempfile
from collections.abc import AsyncIterator, Iterator, Sequence
from functools import partial
from pathlib import Path

from coordinator.backends.spool import Spool
from coordinator.backup.space import SpaceBudget
from coordinator.core.disks import disk_at
from coordinator.core.errors import CoordinatorError, PermanentError, describe
from coordinator.core.files import is_in_memory
from coordinator.core.memory import spare_memory
from coordinator.core.threads import in_thread

_MEMORY_SHARE = 0.5


class SpareDirectory:
    def __init__(self, directory: Path, disk_reserve: int | None = None) -> None:
        self._disk_reserve = disk_reserve
        self.directory = directory
        self._disk = disk_at(directory)
        self._space = SpaceBudget(directory)
        self._in_memory = 0

    @contextlib.asynccontextmanager
    async def open_spool(self) -> AsyncIterator[Spool]:
        async with self._disk.open(partial(_unnamed_file, self.directory)) as (descriptor, file):
            yield Spool(descriptor, file=file, disk_reserve=self._disk_reserve)

    @contextlib.asynccontextmanager
    async def reserve(
        self, database_size: int, *, compressed: bool, encrypted: bool, not_on: int | None
    ) -> AsyncIterator[Spool]:
        """Open a spool if the snapshot fits above the reserve. `not_on` is a device that is known to fail."""
        async with self.open_spool() as spool:
            device = (await spool.file.run(os.fstat, spool.descriptor)).st_dev
            if device == not_on:
                raise PermanentError("it is on the same file system")
            # A file in a tmpfs counts toward the memory limit, and passing that would kill the process.
            memory = database_size * (2 if encrypted else 1) if await in_thread(is_in_memory, device) else 0
            if memory and await in_thread(spare_memory) * _MEMORY_SHARE < memory + self._in_memory:
                raise PermanentError("it is held in memory, and too little of that is free")
            self._in_memory += memory
            try:
                async with self._space.reserve(
                    spool, database_size, compressed=compressed, encrypted=encrypted
                ):
                    yield spool
            finally:
                self._in_memory -= memory


class SpareSpools:
    def __init__(self, directories: Sequence[Path], disk_reserve: int | None = None) -> None:
        """The first of the directories that works is used."""
        self._places = [SpareDirectory(directory, disk_reserve) for directory in dict.fromkeys(directories)]

    @contextlib.asynccontextmanager
    async def reserve(
        self, database_size: int, *, compressed: bool, encrypted: bool, not_on: int | None
    ) -> AsyncIterator[tuple[Spool, SpareDirectory]]:
        refusals = []
        async with contextlib.AsyncExitStack() as stack:
            for place in self._places:
                try:
                    spool = await stack.enter_async_context(
                        place.reserve(
                            database_size, compressed=compressed, encrypted=encrypted, not_on=not_on
                        )
                    )
                except (CoordinatorError, OSError) as error:
                    refusals.append(f"{place.directory} ({describe(error).partition(';')[0]})")
                else:
                    yield spool, place
                    return
        raise NoSpareSpoolError(
            f"the upload could not use {' or '.join(refusals) or 'another directory'} instead"
        )


class NoSpareSpoolError(PermanentError):
    """No other directory can hold the snapshot."""


@contextlib.contextmanager
def _unnamed_file(directory: Path) -> Iterator[int]:
    with tempfile.TemporaryFile(dir=directory, buffering=0) as file:
        yield file.fileno()
