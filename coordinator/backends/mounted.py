"""The backend for a destination that is a directory, usually on NFS or SMB.

Unlike the node's own snapshot directory, it holds its metadata area inside itself, other machines write to it
too, and its file system may be missing. `mount_guard.py` detects that, and `part_files.py` does the writing.
"""

import contextlib
import errno
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path

from coordinator.backends.backend import OnProgress, Publish, PutOptions, T
from coordinator.backends.deadlines import with_deadline
from coordinator.backends.directory import SLOWEST_FLUSH, DirectoryBackend
from coordinator.backends.errors import ExistsError, UploadGoneError
from coordinator.backends.mount_guard import MountGuard
from coordinator.backends.part_files import PartFile, publish_new, remove_abandoned
from coordinator.backends.protection import Protection
from coordinator.backends.spool import CHUNK, Spool
from coordinator.config.directory import DirectoryOptions
from coordinator.core import files, mounts
from coordinator.core.disks import DiskHungError, OpenFile, explain_disk_errors
from coordinator.core.errors import PermanentError, TransientError, describe
from coordinator.core.names import METADATA_DIRECTORY, UNLISTED_DIRECTORY
from coordinator.core.threads import checkpoint

_FLUSH_BYTES = 16 << 20  # Bounds the unwritten data that a slow or dead share keeps in memory.
_MAKE_ROOM = "make room there, or lower the destination's retention and run 'coordinator prune'"
_ALLOW = "let this user read and write the directory; NFS treats root as nobody unless it has no_root_squash"
# Any other error may pass by itself, as those of a network file system do.
_PERMANENT = {
    errno.ENOSPC: _MAKE_ROOM,
    errno.EDQUOT: _MAKE_ROOM,
    errno.EACCES: _ALLOW,
    errno.EPERM: _ALLOW,
    errno.EROFS: "mount it writable; under systemd, also add it to the unit's ReadWritePaths",
    errno.ENOTDIR: "name a directory in the destination's url",
    errno.EFBIG: "use a file system that allows larger files",
    errno.EINVAL: "use a file system that allows this name",
}


@dataclass(frozen=True)
class DirectoryFacts:
    """Where a directory destination lies, for `check`."""

    mount: mounts.Mount
    shares_local_disk: bool  # Whether it is on the file system of the local snapshots.
    spare_bytes: int  # The free space less the reserve. It may be negative.


class MountedBackend(DirectoryBackend):
    """Copies each object into a directory that must exist already, and never writes beneath its mount."""

    def __init__(self, options: DirectoryOptions) -> None:
        super().__init__(options.directory, metadata=options.directory / METADATA_DIRECTORY)
        self._options, self._guard = options, MountGuard(options)
        self._thread = threading.local()  # Its `root` is the path from the guard, within `_entered`.

    @property
    def address(self) -> DirectoryOptions:
        return self._options

    async def facts(self) -> DirectoryFacts:
        """Describe the directory's file system. Like any other call, it raises if that is not mounted."""

        async def look() -> DirectoryFacts:
            mount = mounts.mount_of(self.directory.resolve())
            return DirectoryFacts(mount, self._guard.shares_local_disk, self._spare_bytes(self._root))

        return await self.batch("look at", str(self.directory), look)

    @with_deadline("write", changes=True)
    async def put(self, key: str, content: bytes, options: PutOptions) -> str:
        if options.keep_reserve:
            self._require_room(self._root, len(content))
        with self._new_part(self._root, key) as part:
            for start in range(0, len(content), CHUNK):
                checkpoint()
                part.write(content[start : start + CHUNK])
            part.finish()
            etag = self._publish(part, key, exclusive=options.exclusive)
        files.sync_directory_if_supported(part.path.parent)
        return etag

    async def upload(self, key: str, spool: Spool, options: PutOptions, publish: Publish[T]) -> T:
        """Copy the spool into a part file while it grows, and then give that file its name."""

        @contextlib.contextmanager
        def new_part() -> Iterator[PartFile]:
            with self._guard.opened() as root, self._new_part(Path(root), key) as part:
                yield part

        async def commit() -> str:
            return self._publish(part, key, exclusive=True)

        async def publish_durably() -> T:
            result = await publish(seal, commit)
            files.sync_directory_if_supported(Path(self._path(key)).parent)
            return result

        async with contextlib.AsyncExitStack() as stack:
            with self._explained("write", key):
                part, file = await stack.enter_async_context(self.disk.open(new_part))
            await self._copy(key, spool, part, file, options.on_progress)
            seal = await spool.sealed()
            return await self.batch("write", key, publish_durably, changes=True)

    @with_deadline("clean up", changes=True)
    async def clear_unfinished(self, prefix: str, is_abandoned: Callable[[str, datetime], bool]) -> None:
        """Remove the part files of the key `prefix`, or for the whole directory, those that are old.

        Locks do not work on every share, so only its age shows that another machine has abandoned a file.
        """
        name = os.path.basename(prefix)
        if not name or is_abandoned(prefix, self.now()):
            with contextlib.suppress(PermissionError):
                targets = self._root, self._root / UNLISTED_DIRECTORY
                remove_abandoned(self._root / METADATA_DIRECTORY, targets, name)

    async def protection(self) -> Protection:
        return Protection(versioned=False, locked=False, configurable=False)

    async def neighbour_has(self, name: str) -> bool:
        return False

    async def _copy(self, key: str, spool: Spool, part: PartFile, file: OpenFile, report: OnProgress) -> None:
        """Copy the whole spool. Each side is touched only by the threads of its own disk."""

        def write(chunk: bytes) -> None:
            self._require_room(part.path, len(chunk))
            part.write(chunk)

        async def run(work: Callable[[], None]) -> None:
            with self._explained("write", key):
                await file.start(work, extra_seconds=_FLUSH_BYTES / SLOWEST_FLUSH).result()

        copied = flushed = 0
        while (size := await spool.grown_to(copied + CHUNK)) > copied:
            with explain_disk_errors("read the snapshot in", spool.file.disk.directory):
                chunk = await spool.file.run(spool.read, copied, min(CHUNK, size - copied))
            if not chunk:
                raise PermanentError(f"the local copy shrank while it was copied to {key}", "check its disk")
            await run(partial(write, chunk))
            copied += len(chunk)
            if copied - flushed >= _FLUSH_BYTES:
                await run(part.flush)
                flushed = copied
            if report:
                report(copied)
        await run(part.finish)

    def _new_part(self, root: Path, key: str) -> PartFile:
        self._guard.mark(str(root))
        metadata, unlisted = root / METADATA_DIRECTORY, root / UNLISTED_DIRECTORY
        is_unlisted = key.startswith(self.unlisted_key(""))
        for directory in (metadata, unlisted.parent, unlisted) if is_unlisted else (metadata,):
            with contextlib.suppress(FileExistsError):
                directory.mkdir(mode=0o700)
                files.sync_directory_if_supported(directory.parent)
        return PartFile(metadata, os.path.basename(key))

    def _publish(self, part: PartFile, key: str, *, exclusive: bool) -> str:
        """Give a finished part file the name `key`, and return its ETag."""
        source, target = self._root / METADATA_DIRECTORY / part.path.name, Path(self._path(key))
        try:
            etag = self._etag(key, source.stat())  # First, so that no failure follows the new name.
            checkpoint()
            (publish_new if exclusive else os.replace)(source, target)
        except FileExistsError as error:
            raise ExistsError(f"{key} exists already", "save again") from error
        except FileNotFoundError as error:
            raise UploadGoneError(f"the unfinished file for {key} was removed", "save again") from error
        return etag

    def _spare_bytes(self, path: Path) -> int:
        local = self._options.local if self._guard.shares_local_disk else None
        return files.spare_bytes(path, local.disk_reserve if local else None)

    def _require_room(self, path: Path, size: int) -> None:
        """Keep a reserve free, so that holds and the notes that pruning needs can still be written."""
        if self._spare_bytes(path) < size:
            raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)}, apart from the reserve")

    @property
    def _root(self) -> Path:
        return Path(self._thread.root)

    def _path(self, key: str) -> str:
        return f"{self._thread.root}/{key.removeprefix(self.prefix)}"

    @contextlib.contextmanager
    def _entered(self) -> Iterator[None]:
        with self._guard.opened() as self._thread.root:
            # Opening a directory makes NFS drop what it has cached of it, such as that a hold does not exist.
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                os.close(os.open(self._root / METADATA_DIRECTORY, os.O_RDONLY | os.O_DIRECTORY))
            try:
                yield
            finally:
                del self._thread.root

    @contextlib.contextmanager
    def _explained(self, action: str, key: str) -> Iterator[None]:
        try:
            yield
        except DiskHungError as error:
            # To callers, that class means that the node's own disk hangs.
            raise TransientError(f"cannot {action} {key}: {error.cause}", error.remedy) from error
        except OSError as error:
            cause = f"cannot {action} {key}: {describe(error)}"
            if remedy := _PERMANENT.get(error.errno or 0):
                raise PermanentError(cause, remedy) from error
            raise TransientError(cause, f"check the mount of {self.directory}, and its server") from error
