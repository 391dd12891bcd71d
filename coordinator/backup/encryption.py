"""Encrypts a spool to a store's age recipients while it grows. No private key is involved."""

import contextlib
import hashlib
from collections.abc import AsyncIterator, Iterable

from coordinator.backends.spool import Spool
from coordinator.backup.space import SpareDirectory, SpoolWriter
from coordinator.core import names
from coordinator.core.age import encrypt_file, parse_recipient
from coordinator.core.errors import CoordinatorError, PermanentError, describe
from coordinator.core.tasks import background
from coordinator.core.threads import ChunkReader
from coordinator.repository.repository import Repository
from coordinator.repository.storage import LocalStore

_CHUNK = 1 << 20


class Encryption:
    """Encrypts each store's copy to the age recipients (public keys) that are configured for that store.

    A store without recipients gets the snapshot unencrypted.
    """

    def __init__(self, stores: Iterable[Repository]) -> None:
        self._recipients = {
            store.name: list(map(parse_recipient, store.config.recipients)) for store in stores
        }

    def count(self, stores: Iterable[Repository]) -> int:
        """Return how many of these stores get an encrypted copy."""
        return sum(bool(self._recipients[store.name]) for store in stores)

    def name_in(self, store: Repository, name: str) -> str:
        """Return the name of a snapshot's copy in a store. It ends in `.age` if that copy is encrypted."""
        return names.snapshot_of(name) + (names.AGE_SUFFIX if self._recipients[store.name] else "")

    @contextlib.asynccontextmanager
    async def spool_for(
        self, store: Repository, plain: Spool, place: LocalStore | SpareDirectory
    ) -> AsyncIterator[Spool]:
        """Yield the spool to put into `store`: `plain` if the store has no recipients, else an encrypted one.

        The encrypted spool is a new file in `place`, which a background task fills as `plain` grows. It is
        sealed (marked complete) only after `plain` is, and it fails if `plain` fails.
        """
        if not self._recipients[store.name]:
            yield plain
            return
        async with place.open_spool() as encrypted, background(self._encrypt(store, plain, encrypted)):
            yield encrypted

    async def _encrypt(self, store: Repository, plain: Spool, encrypted: Spool) -> None:
        def work(feed: ChunkReader) -> str:
            output = _Output(encrypted)
            try:
                encrypt_file(feed, output, self._recipients[store.name])
                output.writer.flush()
            except Exception as error:  # pyrage turns our errors into text, so raise the original.
                raise feed.error or output.writer.error or error from None
            return output.digest.hexdigest()

        try:
            encrypted.seal(await ChunkReader.run(_follow(plain), work))
        except CoordinatorError as error:
            encrypted.fail(error)
        except Exception as error:
            remedy = f"check the disk of {encrypted.file.disk.directory}"
            encrypted.fail(PermanentError(f"encrypt the snapshot: {describe(error)}", remedy))


class _Output:
    """The file object that pyrage writes to. It hashes the bytes, and appends them to the spool."""

    def __init__(self, spool: Spool) -> None:
        self.digest = hashlib.sha256()
        self.writer = SpoolWriter(spool)

    def write(self, data: bytes) -> int:
        self.digest.update(data)
        self.writer.write(data)
        return len(data)

    def flush(self) -> None:
        pass


async def _follow(spool: Spool) -> AsyncIterator[bytes]:
    offset = 0
    while (size := await spool.grown_to(offset + _CHUNK)) > offset:
        chunk = await spool.file.run(spool.read, offset, min(_CHUNK, size - offset))
        if not chunk:
            raise PermanentError("the local copy shrank while it was encrypted", "check its disk")
        offset += len(chunk)
        yield chunk
