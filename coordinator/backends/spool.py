"""The spool: a file that one thread writes at full speed, while each backend reads it at its own pace.

It keeps a slow S3 from holding etcd's snapshot stream open. The file has no name in the snapshot directory,
because k3s takes every file there for a snapshot.
"""

import asyncio
import contextlib
import errno
import fcntl
import hashlib
import os
import tempfile
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path

from coordinator.core.disks import DiskHungError, OpenFile, disk_at, explain_disk_errors
from coordinator.core.errors import CoordinatorError, DamagedError, PermanentError, describe
from coordinator.core.files import make_private_directory
from coordinator.core.threads import checkpoint

CHUNK = 1 << 20  # The bytes in one read.
SPOOL_DIRECTORY = ".coordinator-spool"  # Beside the snapshot directory, for spools that need a name.
_NO_UNNAMED_FILES = (errno.EOPNOTSUPP, errno.EISDIR, errno.EINVAL)


@dataclass(frozen=True)
class Seal:
    """The final size and SHA-256 of a spool, which is "sealed" once it is complete and verified."""

    size: int
    sha256: str


class Spool:
    """An open file that grows until its writer seals it or fails it.

    Make it on the event loop. `write` and `read` block, and all other methods belong to the loop.
    """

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
        """Declare the content useless. Every reader that waits for it raises `error`."""
        self._outcome = error
        self._wake()

    async def grown_to(self, size: int) -> int:
        """Wait for `size` bytes or the seal, and return the size so far. Raises the writer's failure."""
        while self._outcome is None and self.size < size:
            await self._changed.wait()
        if isinstance(self._outcome, CoordinatorError):
            raise self._outcome
        return self.size

    async def sealed(self) -> Seal:
        """Wait for the seal. Raises the writer's failure."""
        while self._outcome is None:
            await self._changed.wait()
        if isinstance(self._outcome, CoordinatorError):
            raise self._outcome
        return self._outcome

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


@contextlib.asynccontextmanager
async def open_spool(directory: Path, disk_reserve: int | None = None) -> AsyncIterator[Spool]:
    """Open an empty spool on the file system of `directory`, so that its file can be hard-linked there.

    The file is deleted at the end of the block unless it was linked. `disk_reserve` is the percentage of the
    disk that writes must leave free.
    """
    async with disk_at(directory).open(lambda: explained_spool_file(directory)) as ((descriptor, path), file):
        yield Spool(descriptor, path, file=file, disk_reserve=disk_reserve)


@contextlib.asynccontextmanager
async def reopen_as_spool(path: Path, size: int, sha256: str) -> AsyncIterator[Spool]:
    """Open an existing file of `size` bytes as a spool, so that it can be uploaded.

    The file is hashed in the background while it is read. The spool is sealed if the hash equals `sha256`,
    and fails with `DamagedError` if not. So an upload that is refused at once costs no full read of the
    file.
    """
    digest = hashlib.sha256()

    def hash_some() -> bool:
        for _ in range(8):
            checkpoint()
            if not (chunk := reader.read(CHUNK)):
                return False
            digest.update(chunk)
        return True

    async def check() -> None:
        try:
            while await file.run(hash_some):
                pass
            if digest.hexdigest() != sha256:
                raise DamagedError(f"{path} has changed since it was saved", "check its disk, and save again")
            spool.seal(sha256)
        except (DiskHungError, DamagedError) as error:
            spool.fail(error)
        except OSError as error:
            spool.fail(PermanentError(f"cannot read {path}: {describe(error)}", "check its disk"))

    async with contextlib.AsyncExitStack() as stack:
        with explain_disk_errors("read", path):
            reader, file = await stack.enter_async_context(disk_at(path.parent).open(lambda: path.open("rb")))
        spool = Spool(reader.fileno(), size=size, file=file)
        checking = asyncio.create_task(check())
        try:
            yield spool
        finally:
            checking.cancel()
            await asyncio.wait([checking])


@contextlib.contextmanager
def explained_spool_file(directory: Path) -> Iterator[tuple[int, Path | None]]:
    """Like `spool_file`, but an `OSError` from creating or closing the file gets a cause and a remedy."""
    stack = contextlib.ExitStack()
    with explain_disk_errors("create a file in", directory):
        file = stack.enter_context(spool_file(directory))
    try:
        yield file
    finally:
        with explain_disk_errors("close a spool file of", directory):
            stack.close()


@contextlib.contextmanager
def spool_file(directory: Path) -> Iterator[tuple[int, Path | None]]:
    """Create a temporary file that can be hard-linked into `directory`, for the length of a block. Blocking.

    Yields its descriptor, and its temporary path or None if it has no name.
    """
    descriptor, path = _create_file(directory)
    try:
        yield descriptor, path
    finally:
        if path:
            path.unlink(missing_ok=True)
        os.close(descriptor)


def sweep_spool_files(directory: Path) -> None:
    """Remove the named spool files of dead processes. A live one holds its file's lock. Blocking."""
    with contextlib.suppress(OSError):
        for path in list((directory.parent / SPOOL_DIRECTORY).glob("spool-*")):
            with contextlib.suppress(OSError), path.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()


def _create_file(directory: Path) -> tuple[int, Path | None]:
    make_private_directory(directory)
    if os.path.isdir("/proc/self/fd"):  # The only way to link an unnamed file without privileges.
        try:
            return os.open(directory, os.O_TMPFILE | os.O_RDWR, 0o600), None
        except OSError as error:
            if error.errno not in _NO_UNNAMED_FILES:
                raise
    return _create_named_file(directory)


def _create_named_file(directory: Path) -> tuple[int, Path]:
    sibling = directory.parent / SPOOL_DIRECTORY
    make_private_directory(sibling)
    if sibling.stat().st_dev != directory.stat().st_dev:
        raise PermanentError(
            f"cannot spool a snapshot for {directory}: its file system has no unnamed files, and "
            f"{sibling} is on another one",
            "set etcd-snapshot-dir to a directory below the mount point",
        )
    sweep_spool_files(directory)
    while True:
        descriptor, name = tempfile.mkstemp(prefix="spool-", dir=sibling)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        except OSError:
            os.close(descriptor)
            os.unlink(name)
            raise
        if os.path.exists(name):  # Else another process swept it just before we held the lock.
            return descriptor, Path(name)
        os.close(descriptor)
