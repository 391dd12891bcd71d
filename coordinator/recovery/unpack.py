"""From stored bytes to a checked snapshot, in one pass: decrypt, unzip, check both hashes."""

import contextlib
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import pyrage

from coordinator.model.errors import DamagedError, PermanentError, describe
from coordinator.recovery import identities as age
from coordinator.recovery import unzip
from coordinator.recovery.keyring import HEAD_BYTES, recipients_that_open
from coordinator.recovery.sources import Source
from coordinator.runtime.feed import Feed
from coordinator.runtime.threads import Relay
from coordinator.snapfile.pages import META_BYTES, starts_like_a_database

MAX_SNAPSHOT_BYTES = 128 << 30
_TRAILER_BYTES = 32

Write = Callable[[bytes], None]


async def unpack(
    source: Source,
    keys: Sequence[Any],
    write: Write | None,
    on_progress: Callable[[int], None] | None = None,
    on_opened: Callable[[list[str]], None] | None = None,
) -> bool:
    """Give the plain snapshot to `write`, in a thread.

    Without `write` it only checks, and then needs no key. False if, for want of one, only the stored
    bytes were checked. `on_opened` gets the public halves of the keys that opened it.
    """
    expected = source.copy.sha256 if source.copy else ""

    def work(feed: Feed) -> bool:
        with contextlib.closing(_Content(write)) as content:
            return check(feed, content)

    def check(feed: Feed, content: _Content) -> bool:
        stored = _Hashed(feed)
        encrypted = feed.peek(64).startswith(age.MAGICS)
        if encrypted and not keys and (write or not expected):
            raise age.NoKeyError(f"{source.location} is encrypted; give its age key with --identity-file")
        head = feed.peek(HEAD_BYTES) if encrypted and keys and on_opened else b""
        problem = _decrypt(stored, content, keys) if encrypted and keys else None
        while chunk := stored.read():
            if not encrypted:
                content.write(chunk)
        if expected and stored.digest.hexdigest() != expected:
            raise DamagedError("its bytes do not match the SHA-256 in its sidecar")
        if problem and (expected or "matching key" in problem.lower()):
            raise age.NoKeyError(
                f"identity-file does not open {source.location}: {problem}; give the key it was made for"
            )
        if problem:
            raise DamagedError(f"it cannot be decrypted: {problem}")
        if opened := bool(keys) or not encrypted:
            content.finish()
        if head and on_opened:
            on_opened(recipients_that_open(head, keys))
        return opened

    try:
        async with contextlib.aclosing(source.read()) as chunks:
            return await Feed.run(chunks, work, on_progress)
    except DamagedError as error:
        raise DamagedError(f"{source.location} is damaged: {error}") from None


class _Hashed:
    def __init__(self, feed: Feed) -> None:
        self.digest = hashlib.sha256()
        self.feed = feed

    def read(self, size: int = -1) -> bytes:
        data = self.feed.read(size)
        self.digest.update(data)
        return data


def _decrypt(stored: _Hashed, content: "_Content", keys: Sequence[Any]) -> str | None:
    """Gives age's complaint, if it has one. It turns our own errors into text, so those are kept aside."""

    ours: list[Exception | None] = []

    class Sink:
        def write(self, data: bytes) -> int:
            try:
                content.write(data)
            except Exception as error:
                ours.append(error)
                raise
            return len(data)

        def flush(self) -> None:
            pass

    try:
        pyrage.decrypt_io(stored, Sink(), list(keys))
    except Exception as error:
        for own in filter(None, [stored.feed.error, *ours]):
            raise own from None
        return describe(error)
    return None


class _Content:
    """Takes a snapshot or a zip of one. The first bytes tell which, whatever the name says."""

    def __init__(self, write: Write | None) -> None:
        self._snapshot = _Snapshot(write)
        self._relay = Relay(self._snapshot.write)  # Hashing and writing take as long as inflating.
        self._target: _Snapshot | unzip.Unzipper | None = None
        self._head = b""

    def write(self, data: bytes) -> None:
        if self._target is None:
            self._head += data
            if len(self._head) < len(unzip.MAGIC):
                return
            data, self._head = self._head, b""
            self._target = (
                unzip.Unzipper(self._relay.write) if data.startswith(unzip.MAGIC) else self._snapshot
            )
        self._target.write(data)

    def close(self) -> None:
        self._relay.close()

    def finish(self) -> None:
        self._relay.drain()
        if isinstance(self._target, unzip.Unzipper):
            self._target.finish()
        self._snapshot.finish()


class _Snapshot:
    def __init__(self, write: Write | None) -> None:
        self._write = write
        self._digest = hashlib.sha256()
        self._head = self._last = b""
        self._size = 0

    def write(self, data: bytes) -> None:
        if len(self._head) < META_BYTES:
            self._head += data[:META_BYTES]
            if len(self._head) >= META_BYTES and not starts_like_a_database(self._head):
                raise DamagedError("it does not begin like an etcd snapshot")
        self._size += len(data)
        if self._size > MAX_SNAPSHOT_BYTES:
            raise PermanentError(f"the snapshot is larger than the limit of {MAX_SNAPSHOT_BYTES >> 30} GiB")
        if self._write:
            self._write(data)
        # The last bytes seen are held back, since they may be the trailer.
        if len(data) < _TRAILER_BYTES:
            data, self._last = self._last + data, b""
        self._digest.update(self._last)
        self._digest.update(memoryview(data)[:-_TRAILER_BYTES])
        self._last = data[-_TRAILER_BYTES:]

    def finish(self) -> None:
        if self._size < 512 or self._size % 512 != _TRAILER_BYTES:
            hint = (
                "; for a member's own db file, use 'coordinator rescue'"
                if self._size and not self._size % 512
                else ""
            )
            raise DamagedError(f"it ends after {self._size} bytes without a SHA-256 trailer{hint}")
        if self._digest.digest() != self._last:
            raise DamagedError("it does not match its SHA-256 trailer")
