"""Tells damage in stored bytes from a fault on the way to them, by reading them a second time.

Each function returns if the second read agrees with the first, and raises `UnreliableReadError` if not.
"""

import contextlib
from pathlib import Path

from coordinator.backends.directory import drop_page_cache
from coordinator.core.errors import PermanentError
from coordinator.repository.copies import Copy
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


async def confirm_source(source: RestoreSource, first: ReadChecksum) -> None:
    """Read a copy again, and its sidecar too if that has crossed a network."""
    store, copy, second = source.store, source.copy, ReadComparison(first)
    if store and copy:
        if not await store.read_again(copy.name, second.add):
            raise UnreliableReadError(source.location, _NOT_THE_ETAG if second.same else _DIFFERENT)
        if copy.metadata and store.backend.remote:
            await _confirm_sidecar(store, copy)
    else:
        await drop_page_cache(Path(source.location.removeprefix("file://")))
        async with contextlib.aclosing(source.read()) as chunks:
            async for chunk in chunks:
                second.add(chunk)
    if not second.same:
        raise UnreliableReadError(source.location, _DIFFERENT)
    if store and copy:
        current = await store.stat(copy.name)
        if current is None or (current.version, current.metadata) != (copy.version, copy.metadata):
            raise PermanentError(f"{source.location} changed while it was checked", "check it again")


async def confirm_blob(store: Repository, name: str, first: ReadChecksum) -> None:
    """Read an object among the sidecars again, such as a segment of the journal."""
    second = ReadComparison(first)
    if not (await store.blobs.read_again(name, second.add) and second.same):
        raise UnreliableReadError(store.blobs.location(name), _NOT_THE_ETAG if second.same else _DIFFERENT)


async def _confirm_sidecar(store: Repository, copy: Copy) -> None:
    """Read a copy's sidecar again, since a misread sidecar also makes a good copy fail its checksum."""
    content = bytearray()

    def keep(data: bytes) -> None:
        content.extend(data[: MAX_SIDECAR_BYTES - len(content)])

    if not await store.blobs.read_again(copy.name, keep) or decode_sidecar(bytes(content)) != copy.metadata:
        raise UnreliableReadError(copy.location, "its sidecar does not arrive as it is stored")
