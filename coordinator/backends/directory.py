"""The backend for a directory on a local or mounted file system, laid out as k3s does it.

A key is an absolute path. The methods marked `with_deadline` block, and run in the threads of the directory's
`Disk`: see `deadlines.py`.
"""
# ruff: noqa: ASYNC240

import contextlib
import errno
import hashlib
import itertools
import os
import stat
from collections.abc import AsyncGenerator, Callable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import BinaryIO

from coordinator.backends.backend import Children, FolderPage, ObjectInfo, Publish, PutOptions, SmallObject, T
from coordinator.backends.deadlines import BlockingBackend, run_blocking, with_deadline
from coordinator.backends.errors import ExistsError
from coordinator.backends.spool import CHUNK, Seal, Spool, sweep_spool_files
from coordinator.config.addresses import Address
from coordinator.config.directory import unlisted_beside
from coordinator.core import files
from coordinator.core.disks import disk_at, explain_disk_errors
from coordinator.core.errors import NotFoundError
from coordinator.core.names import METADATA_DIRECTORY, UNLISTED_DIRECTORY
from coordinator.core.threads import checkpoint

SLOWEST_FLUSH = 1 << 18  # Bytes a second. An fsync shows no progress, so its deadline grows with the file.
_PAGE = 1000
_LISTINGS = 5  # How often a listing reads the directory, if files keep vanishing from it.


class DirectoryBackend(BlockingBackend):
    """Keeps each object as a private file.

    By default the metadata area is the sibling directory `.metadata`, which directories that stand side by
    side share, and the unlisted area is the sibling `<directory>-sqlite`. With `metadata` inside the
    directory, the layout is that of a remote store. `disk_reserve` is the percentage of the disk to leave
    free.
    """

    keeps_labels = False

    def __init__(
        self, directory: Path, disk_reserve: int | None = None, metadata: Path | None = None
    ) -> None:
        # Lexical, as in k3s: behind a symbolic link, the sibling is the link's and not the target's.
        self.directory = Path(os.path.abspath(directory))
        self.metadata = metadata or self.directory.parent / METADATA_DIRECTORY
        self.disk, self.disk_reserve = disk_at(self.directory), disk_reserve
        self.prefix, self._metadata_prefix = os.path.join(self.directory, ""), os.path.join(self.metadata, "")
        is_inside = self.metadata.parent == self.directory
        self.unlisted = self.directory / UNLISTED_DIRECTORY if is_inside else unlisted_beside(self.directory)

    @property
    def address(self) -> Address:
        return self.directory

    def metadata_key(self, name: str) -> str:
        return self._metadata_prefix + name

    def unlisted_key(self, name: str) -> str:
        return os.path.join(self.unlisted, name)

    def location(self, key: str) -> str:
        return f"file://{key}"

    @with_deadline("list")
    async def list(self, prefix: str, accept: Callable[[str], bool] = bool) -> Children:
        directory, start = os.path.split(self._path(prefix))
        found: dict[str, tuple[str, int, float] | None] = {}
        for _ in range(_LISTINGS):
            try:
                rests = [name[len(start) :] for name in os.listdir(directory) if name.startswith(start)]
            except FileNotFoundError:
                return {}
            new = {rest: self._look(prefix + rest) for rest in rests if rest not in found and accept(rest)}
            found |= new
            # A file that has vanished meanwhile may have a successor, as when journal segments are merged.
            if all(new.values()):
                break
        return {rest: facts[:2] for rest, facts in found.items() if facts}

    @with_deadline("list")
    async def first_page(self, prefix: str) -> FolderPage:
        with os.scandir(self._path(prefix)) as entries:
            first = list(itertools.islice(entries, _PAGE + 1))
            folders = {entry.name for entry in first if entry.is_dir(follow_symlinks=False)}
        objects = [entry.name for entry in first if entry.name not in folders]
        return FolderPage(objects, sorted(folders), len(first) > _PAGE)

    @with_deadline("look at")
    async def stat(self, key: str) -> ObjectInfo | None:
        return ObjectInfo(facts[0], facts[1], {}) if (facts := self._look(key)) else None

    @with_deadline("read")
    async def get(self, key: str, max_size: int) -> SmallObject | None:
        if facts := self._look(key):
            etag, size, modified = facts
            with contextlib.suppress(NotFoundError):
                content = await self.read(key) if 0 < size <= max_size else b""
                return SmallObject(etag, content, datetime.fromtimestamp(modified, UTC))
        return None

    @with_deadline("read")
    async def read(self, key: str) -> bytes:
        with self._open(key) as file:
            return file.read()

    @with_deadline("read")
    async def sha256(self, key: str) -> str:
        digest = hashlib.sha256()
        with self._open(key) as file:
            while chunk := file.read(CHUNK):
                checkpoint()
                digest.update(chunk)
        return digest.hexdigest()

    async def download(self, key: str) -> AsyncGenerator[bytes, None]:
        def open_object() -> BinaryIO:
            with self._entered():
                facts = self._look(key)
                if facts and (facts[1] or self._is_metadata(key)):  # Opening a pipe would block.
                    with contextlib.suppress(FileNotFoundError):
                        return open(self._path(key), "rb")
            raise NotFoundError(f"{key} does not exist", "'coordinator ls' shows what does")

        with self._explained("read", key):
            async with self.disk.open(open_object) as (reader, file):
                while chunk := await file.run(reader.read, CHUNK):
                    yield chunk

    async def read_again(self, key: str, take: Callable[[bytes], None]) -> bool:
        with contextlib.suppress(OSError):  # If the file cannot be opened, the read says why.
            await self.disk.run(_drop_page_cache, Path(key))
        return await super().read_again(key, take)

    @with_deadline("write", changes=True)
    async def put(self, key: str, content: bytes, options: PutOptions) -> str:
        files.make_private_directory(self.metadata)
        if options.keep_reserve and files.spare_bytes(self.metadata, self.disk_reserve) < len(content):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        try:
            files.write_file(Path(key), content, exclusive=options.exclusive)
        except FileExistsError as error:
            raise ExistsError(f"{key} exists already", "save again") from error
        with contextlib.suppress(OSError):  # The write has succeeded, whatever happens to the file next.
            return self._etag(key, os.stat(key))
        return ""

    async def upload(self, key: str, spool: Spool, options: PutOptions, publish: Publish[T]) -> T:
        """Wait for the spool to be complete, fsync its file, and hard-link that file to `key`.

        No data is copied, so the spool must be on the same file system as this directory.
        """
        seal = await spool.sealed()
        with explain_disk_errors("write", Path(key)):
            # The slow step stands alone, so that a cancellation during it still leaves no object.
            flush = partial(os.fsync, spool.descriptor)
            await spool.file.start(flush, extra_seconds=seal.size / SLOWEST_FLUSH).result()
            link = partial(self.link, key, spool, seal, publish)
            return await spool.file.start(link, changes=True).result()

    def link(self, key: str, spool: Spool, seal: Seal, publish: Publish[T]) -> T:
        """Call `publish` with a commit that hard-links the spool's file to `key`, and fsync the directory.

        This is the last step of `upload`: the spool's file must have been fsynced already. Blocking.
        """

        async def commit() -> str:
            etag = self._etag(key, os.fstat(spool.descriptor))  # First, so that no failure follows the link.
            try:
                files.link_open_file(spool.descriptor, spool.path, Path(key))
            except FileExistsError as error:
                raise ExistsError(f"{key} exists already", "save again") from error
            return etag

        if not (directory := Path(key).parent).is_dir():
            files.make_private_directory(directory)
            files.sync_directory(directory.parent)
        result = run_blocking(partial(publish, seal, commit))
        files.sync_directory(directory)
        return result

    @with_deadline("delete", changes=True)
    async def delete(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path(key))
            if not self._is_metadata(key):
                files.sync_directory_if_supported(Path(self._path(key)).parent)

    @with_deadline("clean up", changes=True)
    async def clear_unfinished(self, prefix: str, is_abandoned: Callable[[str, datetime], bool]) -> None:
        """Remove the temporary files that dead processes left in this directory and its metadata directory.

        Their names do not tell which key they were for. So nothing is removed unless `prefix` is that of the
        whole directory, and `is_abandoned` is not used.
        """
        if prefix == self.prefix:
            sweep_spool_files(self.directory)
            files.sweep_temporary_files(self.metadata)

    @with_deadline("look for")
    async def neighbour_has(self, name: str) -> bool:
        others = (path for path in self.directory.parent.iterdir() if path != self.metadata)
        return any(os.path.lexists(other / name) for other in others)

    def _path(self, key: str) -> str:
        """Return the path through which this thread reaches the file with this key."""
        return key

    def _open(self, key: str) -> BinaryIO:
        try:
            return open(self._path(key), "rb", buffering=0)
        except FileNotFoundError as error:
            raise NotFoundError(f"{key} does not exist") from error

    def _is_metadata(self, key: str) -> bool:
        return key.startswith(self._metadata_prefix)

    def _look(self, key: str) -> tuple[str, int, float] | None:
        """Return a file's ETag, size and modification time. A link in the main area is not followed."""
        checkpoint()
        try:
            status = os.stat(self._path(key), follow_symlinks=self._is_metadata(key))
        except FileNotFoundError:
            return None
        return self._etag(key, status), status.st_size if stat.S_ISREG(status.st_mode) else 0, status.st_mtime

    def _etag(self, key: str, status: os.stat_result) -> str:
        # A file in the metadata area can be replaced within one tick of the clock. In the main area the ETag
        # is stored in notes, and must outlast a move to another disk, so it has no inode number.
        if self._is_metadata(key):
            return f"{status.st_ino}-{status.st_mtime_ns}-{status.st_size}"
        return str(status.st_mtime_ns)


async def drop_page_cache(path: Path) -> None:
    """Make the next read of a file come from the disk. If the file cannot be opened, that read says why."""
    with contextlib.suppress(OSError):
        await disk_at(path.parent).run(_drop_page_cache, path)


def _drop_page_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
