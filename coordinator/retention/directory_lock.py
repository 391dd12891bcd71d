"""A lock on the snapshot directory, which announces a removal when the disk has no room for a note.

It needs no space, and the kernel drops it when its process dies.
"""

import contextlib
import fcntl
import os
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from coordinator.core.disks import disk_at


@contextlib.asynccontextmanager
async def shared(directory: Path) -> AsyncIterator[None]:
    """Hold the lock together with other removers. A directory that cannot be locked stops no removal."""

    @contextlib.contextmanager
    def locked() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                fcntl.flock(stack.enter_context(_opened(directory)), fcntl.LOCK_SH)
            yield

    async with disk_at(directory).open(locked):
        yield


async def is_taken(directory: Path) -> bool:
    def probe() -> bool:
        try:
            with _opened(directory) as descriptor:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    return await disk_at(directory).run(probe)


@contextlib.contextmanager
def _opened(directory: Path) -> Iterator[int]:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
