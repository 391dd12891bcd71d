"""Encrypting a spool to age recipients while it grows. No private key is involved."""

import contextlib
import hashlib
from collections.abc import AsyncIterator, Sequence

import pyrage

from coordinator.backends.spool import Spool
from coordinator.backup.space import SpareDirectory, SpoolWriter
from coordinator.config.values import parse_recipient
from coordinator.core import names
from coordinator.core.errors import CoordinatorError, PermanentError, describe
from coordinator.core.tasks import background
from coordinator.core.threads import ChunkReader
from coordinator.repository.storage import LocalStore

_CHUNK = 1 << 20


class Encryption:
    def __init__(self, recipients: Sequence[str], local: LocalStore) -> None:
        """With no recipients, it changes nothing."""
        self.on = bool(recipients)
        self._recipients = [parse_recipient(text) for text in recipients]
        self._local = local

    def name_in_s3(self, name: str) -> str:
        return names.snapshot_of(name) + (names.AGE_SUFFIX if self.on else "")

    @contextlib.asynccontextmanager
    async def for_s3(self, plain: Spool, place: SpareDirectory | None = None) -> AsyncIterator[Spool]:
        """A spool that is sealed only after `plain` is, and fails if that does.

        It lies in the snapshot directory, unless another `place` is given.
        """
        if not self.on:
            yield plain
            return
        async with (
            (place or self._local).open_spool() as encrypted,
            background(self._encrypt(plain, encrypted)),
        ):
            yield encrypted

    async def _encrypt(self, plain: Spool, encrypted: Spool) -> None:
        def work(feed: ChunkReader) -> str:
            output = _Output(encrypted)
            try:
                pyrage.encrypt_io(feed, output, self._recipients)
                output.drain()
                output.writer.flush()
            except Exception as error:  # It turns our own errors into text, so those are kept aside.
                raise feed.error or output.writer.error or error from None
            return output.digest.hexdigest()

        try:
            encrypted.seal(await ChunkReader.run(_follow(plain), work))
        except CoordinatorError as error:
            encrypted.fail(error)
        except Exception as error:
            place = encrypted.file.disk.directory
            encrypted.fail(
                PermanentError(f"encrypt the snapshot: {describe(error)}", f"check the disk of {place}")
            )


class _Output:
    def __init__(self, spool: Spool) -> None:
        self.digest = hashlib.sha256()
        self.writer = SpoolWriter(spool)
        self._pending = bytearray()

    def write(self, data: bytes) -> int:
        self._pending += data
        if len(self._pending) >= _CHUNK:
            self.drain()
        return len(data)

    def flush(self) -> None:
        pass

    def drain(self) -> None:
        data, self._pending = bytes(self._pending), bytearray()
        self.digest.update(data)
        self.writer.write(data)


async def _follow(spool: Spool) -> AsyncIterator[bytes]:
    offset = 0
    while (size := await spool.grown_to(offset + _CHUNK)) > offset:
        chunk = await spool.file.run(spool.read, offset, min(_CHUNK, size - offset))
        if not chunk:
            raise PermanentError("the local copy shrank while it was encrypted", "check its disk")
        offset += len(chunk)
        yield chunk
