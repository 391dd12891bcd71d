"""Tells damage in stored bytes from a fault on the way to them, by reading them a second time.

Each function returns if the second read agrees with the first, and raises `UnreliableReadError` if not.
"""

import contextlib
import os
from collections.abc import AsyncGenerator
from pathlib import Path

from coordinator.backends.backend import METADATA_DIRECTORY
from coordinator.config.s3 import S3Options
from coordinator.core.disks import disk_at
from coordinator.core.errors import PermanentError
from coordinator.core.threads import in_thread
from coordinator.repository.local_store import LocalStore
from coordinator.repository.repository import Repository
from coordinator.repository.sidecars import MAX_SIDECAR_BYTES, decode_sidecar
from coordinator.restore.sources import ReadChecksum, ReadComparison, RestoreSource

_DIFFERENT = "two reads of it gave different bytes"
_NOT_THE_ETAG = "the bytes that arrive do not match the MD5 in the store's ETag"


class UnreliableReadError(PermanentError):
    """What was read is not what is stored, so it says nothing about the stored bytes."""

    def __init__(self, location: str, evidence: str) -> None:
        super().__init__(
            f"{location} seemed damaged, but {evidence}, so the fault is on the way from the store and "
            "nothing is marked; check this machine's network, proxy, disk and memory, or verify from another"
        )


async def confirm_source(source: RestoreSource, first: ReadChecksum, s3: S3Options | None) -> None:
    """Read a copy and its sidecar again. `s3` allows a new connection, if the copy is in S3."""
    store, copy, second = source.store, source.copy, ReadComparison(first)
    if store and copy and store.name == "s3" and s3:
        from coordinator.backends.s3.second_read import read_again  # Slow to import, and not always needed.

        if not await read_again(s3, copy.name, second.add, sidecar=False):
            raise UnreliableReadError(source.location, _NOT_THE_ETAG if second.same else _DIFFERENT)
        if copy.metadata:
            await _confirm_sidecar(source, s3)
    else:
        if source.location.startswith("file://"):
            await _drop_page_cache(Path(source.location.removeprefix("file://")))
        await _drain(source.read(), second)
    if not second.same:
        raise UnreliableReadError(source.location, _DIFFERENT)
    if store and copy:
        current = await store.stat(copy.name)
        if current is None or (current.version, current.metadata) != (copy.version, copy.metadata):
            raise PermanentError(f"{source.location} changed while it was checked", "check it again")


async def confirm_blob(store: Repository, name: str, first: ReadChecksum, s3: S3Options | None) -> None:
    """Read an object among the sidecars again, such as a segment of the journal."""
    location, second = store.location(f"{METADATA_DIRECTORY}/{name}"), ReadComparison(first)
    if store.name == "s3" and s3:
        from coordinator.backends.s3.second_read import read_again

        if not await read_again(s3, name, second.add, sidecar=True):
            raise UnreliableReadError(location, _NOT_THE_ETAG if second.same else _DIFFERENT)
    else:
        if isinstance(store, LocalStore):
            path = store.directory.parent / METADATA_DIRECTORY / name
            location = f"file://{path}"
            await _drop_page_cache(path)
        await in_thread(second.add, await store.blobs.read(name))
    if not second.same:
        raise UnreliableReadError(location, _DIFFERENT)


async def _confirm_sidecar(source: RestoreSource, s3: S3Options) -> None:
    """A misread sidecar makes a sound copy fail its checksum just as well."""
    from coordinator.backends.s3.second_read import read_again

    assert source.copy
    content = bytearray()

    def keep(data: bytes) -> None:
        content.extend(data[: MAX_SIDECAR_BYTES - len(content)])

    matches = await read_again(s3, source.copy.name, keep, sidecar=True)
    if not matches or decode_sidecar(bytes(content)) != source.copy.metadata:
        raise UnreliableReadError(source.location, "its sidecar does not arrive as it is stored")


async def _drain(chunks: AsyncGenerator[bytes, None], second: ReadComparison) -> None:
    async with contextlib.aclosing(chunks):
        async for chunk in chunks:
            second.add(chunk)


async def _drop_page_cache(path: Path) -> None:
    """Make the next read come from the disk. If the file cannot be opened, that read says why."""

    def drop() -> None:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    with contextlib.suppress(OSError):
        await disk_at(path.parent).run(drop)
