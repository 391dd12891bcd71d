"""Turns stored bytes into a plain, checked snapshot in one streaming pass.

The bytes pass through the SHA-256 that the sidecar states, then age, then up to two layers of zip or gzip,
and last the SHA-256 trailer that etcd appends to a snapshot. A SQLite database has no trailer, so its size is
checked instead. Each format is recognised by its first bytes, never by the file's name.
"""

import contextlib
import hashlib
from collections.abc import Callable

import structlog

from coordinator.core import sqlite_files
from coordinator.core.age import AGE_HEAD_BYTES, AGE_MAGICS, AgeKeys, decrypt, recipients_that_open
from coordinator.core.errors import DamagedError, UnsupportedFormatError
from coordinator.core.threads import BackgroundWriter, ChunkReader
from coordinator.datastores.bbolt.pages import META_BYTES, starts_like_a_database
from coordinator.repository.note_types import public_key
from coordinator.restore.decompression import GZIP_MAGIC, ZIP_MAGIC, Gunzipper, Unzipper, gunzip_head
from coordinator.restore.decryption import NoKeyError
from coordinator.restore.sources import RestoreSource

log = structlog.get_logger()

MAX_SNAPSHOT_BYTES = 128 << 30
_TRAILER_BYTES = 32
_MAX_LAYERS = 2  # Enough for a gzip file in a zip, and for a zip that was gzipped.
_FORMAT_BYTES = 262  # Up to the end of tar's signature, which comes latest.
_OTHER_FORMATS: dict[str, tuple[int, bytes | tuple[bytes, ...]]] = {
    "a tar archive": (257, b"ustar"),
    "xz data": (0, b"\xfd7zXZ\0"),
    "zstd data": (0, b"\x28\xb5\x2f\xfd"),
    "bzip2 data": (0, b"BZh"),
    "a 7z archive": (0, b"7z\xbc\xaf\x27\x1c"),
    "an age file that was compressed afterwards": (0, AGE_MAGICS),
    "more than two layers of zip or gzip": (0, (ZIP_MAGIC, GZIP_MAGIC)),
}
_NO_TRAILER_REMEDY = (
    "if it is a copy of etcd's member/snap/db, give its path to 'coordinator restore' or 'fetch' with "
    "--skip-hash-check, or use 'coordinator rescue' if the member's wal directory is left too"
)

Write = Callable[[bytes], None]


async def unpack(
    source: RestoreSource,
    keys: AgeKeys,
    write: Write | None,
    on_progress: Callable[[int], None] | None = None,
    on_opened: Callable[[list[str]], None] | None = None,
) -> bool:
    """Decrypt, decompress and check a source, and pass the plain snapshot to `write`, which runs in a thread.

    Raises DamagedError, or NoKeyError if none of `keys` decrypts it. With `write` None, the source is only
    checked. An encrypted copy then needs no key if its sidecar has a SHA-256, but only that hash is checked,
    and the result is False. In every other case it is True.

    `on_progress` gets the number of stored bytes read so far. `on_opened` gets the public keys of those
    `keys` that decrypted the source.
    """
    expected = source.copy.sha256 if source.copy else ""

    def work(reader: ChunkReader) -> bool:
        snapshot = _TrailerCheck(write, add_trailer=source.skip_hash_check)
        encrypted = reader.peek(64).startswith(AGE_MAGICS)
        with contextlib.closing(_Decompressor(snapshot)) as content:
            opened = check(reader, content, encrypted)
        if snapshot.trailer_added:
            log.warning(
                "this file has no checksum, so only its pages are checked; damage inside a value would go "
                "unnoticed, and writes that etcd had only in its write-ahead log are missing",
                location=source.location,
            )
        if snapshot.is_sqlite and content.is_plain and not expected and not encrypted:
            log.warning(
                "this SQLite database has no sidecar with a checksum, so damage inside a value would go "
                "unnoticed",
                location=source.location,
            )
        if snapshot.had_write_ahead_log:
            log.warning(
                "if this SQLite database was copied as a file while k3s ran, it lacks the latest writes, "
                "which were in state.db-wal; a copy by sqlite3's .backup has them",
                location=source.location,
            )
        return opened

    def check(reader: ChunkReader, content: _Decompressor, encrypted: bool) -> bool:
        stored = _HashingReader(reader)
        if encrypted and not keys and (write or not expected):
            raise NoKeyError(f"{source.location} is encrypted", "give its age key with --identity-file")
        head = reader.peek(AGE_HEAD_BYTES) if encrypted and keys and on_opened else b""
        try:
            problem = decrypt(stored.read, content.write, keys) if encrypted and keys else None
            while not encrypted and (chunk := stored.read()):
                content.write(chunk)
        except UnsupportedFormatError:
            if expected:  # A copy that was replaced is damaged, whatever has taken its place.
                stored.finish(expected)
            raise
        stored.finish(expected)
        # If the sidecar's hash matched, the bytes are intact, so only the key can be wrong.
        if problem and (expected or "matching key" in problem.lower()):
            raise NoKeyError(
                f"identity-file does not open {source.location}: {problem}", "give the key it was made for"
            )
        if problem:
            raise DamagedError(f"it cannot be decrypted: {problem}")
        if opened := bool(keys) or not encrypted:
            content.finish()
        if head and on_opened:
            on_opened([public_key(recipient) for recipient in recipients_that_open(head, keys)])
        return opened

    try:
        async with contextlib.aclosing(source.read()) as chunks:
            return await ChunkReader.run(chunks, work, on_progress)
    except DamagedError as error:
        raise DamagedError(f"{source.location} is damaged: {error.cause}", error.remedy) from error


class _HashingReader:
    """Reads the stored bytes, and computes their SHA-256 on the way."""

    def __init__(self, reader: ChunkReader) -> None:
        self._digest = hashlib.sha256()
        self._reader = reader

    def read(self, size: int = -1) -> bytes:
        data = self._reader.read(size)
        self._digest.update(data)
        return data

    def finish(self, expected: str) -> None:
        """Read the rest, and compare all of it with the sidecar's SHA-256, if there is one."""
        while self.read():
            pass
        if expected and self._digest.hexdigest() != expected:
            raise DamagedError("its bytes do not match the SHA-256 in its sidecar")


class _Decompressor:
    """Takes the bytes of a plain, zipped or gzipped snapshot, and passes the plain snapshot on.

    One instance removes one layer of compression, and feeds an inner instance that handles the next.
    """

    def __init__(self, snapshot: "_TrailerCheck", layers: int = 0) -> None:
        self._snapshot = snapshot
        self._layers = layers  # How many zip or gzip layers lie around this content.
        self._head = b""
        self._write: Write | None = None
        self._background = BackgroundWriter(snapshot.write)  # Hashing and writing take as long as inflating.
        self._decoder: Unzipper | Gunzipper | None = None
        self._inner: _Decompressor | None = None

    @property
    def is_plain(self) -> bool:
        """Whether it has found no zip or gzip, which have a checksum of their own."""
        return self._decoder is None

    def write(self, data: bytes) -> None:
        if self._write:
            self._write(data)
            return
        self._head += data
        if len(self._head) >= _FORMAT_BYTES:
            self._begin()

    def close(self) -> None:
        if self._inner:
            self._inner.close()
        self._background.close()

    def finish(self) -> None:
        if not self._write:
            self._begin()
        if self._decoder and self._inner:
            self._decoder.finish()
            self._inner.finish()
        else:
            self._background.drain()
            self._snapshot.finish()

    def _begin(self) -> None:
        """Choose the decoder by the bytes collected so far, and pass those to it."""
        head, self._head = self._head, b""
        if head.startswith((ZIP_MAGIC, GZIP_MAGIC)) and self._layers < _MAX_LAYERS:
            self._inner = _Decompressor(self._snapshot, self._layers + 1)
            if head.startswith(ZIP_MAGIC):
                self._decoder = Unzipper(self._inner.write, _is_snapshot, MAX_SNAPSHOT_BYTES)
            else:
                self._decoder = Gunzipper(self._inner.write)
            self._write = self._decoder.write
        else:
            _refuse_other_formats(head)
            self._write = self._background.write if self._layers else self._snapshot.write
        self._write(head)


def _is_snapshot(head: bytes) -> bool:
    """Whether a file in a zip begins like a snapshot, plain or gzipped."""
    return _is_database(head) or _is_database(gunzip_head(head, META_BYTES))


def _is_database(head: bytes) -> bool:
    return starts_like_a_database(head) or head.startswith(sqlite_files.MAGIC)


def _refuse_other_formats(head: bytes) -> None:
    """Raise UnsupportedFormatError for a known other format, since the snapshot inside may be intact."""
    for name, (offset, magic) in _OTHER_FORMATS.items():
        if head.startswith(magic, offset) and not _is_database(head):
            raise UnsupportedFormatError(
                f"the file is or holds {name}, which is not unpacked here",
                "unpack it, and name the snapshot inside",
            )


class _TrailerCheck:
    """Passes a plain snapshot on, and checks its trailer.

    With `add_trailer`, a database of etcd without one gets one. One of SQLite has none, and gets none.
    """

    def __init__(self, write: Write | None, *, add_trailer: bool) -> None:
        self.trailer_added = False
        self._write = write
        self._add_trailer = add_trailer
        self._digest = hashlib.sha256()
        self._head = self._last = b""
        self._size = 0

    @property
    def is_sqlite(self) -> bool:
        return self._head.startswith(sqlite_files.MAGIC)

    @property
    def had_write_ahead_log(self) -> bool:
        return sqlite_files.had_write_ahead_log(self._head)

    def write(self, data: bytes) -> None:
        if len(self._head) < _FORMAT_BYTES:
            self._head += data[:_FORMAT_BYTES]
            if len(self._head) >= META_BYTES and not _is_database(self._head):
                raise DamagedError("it does not begin like an etcd snapshot or a SQLite database")
        self._size += len(data)
        if self._size > MAX_SNAPSHOT_BYTES:
            limit = MAX_SNAPSHOT_BYTES >> 30
            raise UnsupportedFormatError(f"the snapshot is larger than the limit of {limit} GiB")
        if self._write:
            self._write(data)
        # The last bytes seen are held back, since they may be the trailer.
        if len(data) < _TRAILER_BYTES:
            data, self._last = self._last + data, b""
        self._digest.update(self._last)
        self._digest.update(memoryview(data)[:-_TRAILER_BYTES])
        self._last = data[-_TRAILER_BYTES:]

    def finish(self) -> None:
        # A database is a whole number of pages, so its size tells whether a trailer follows.
        no_trailer = self._size > 0 and self._size % 512 == 0
        if self.is_sqlite:
            if not no_trailer or self._size < (sqlite_files.stated_size(self._head) or 0):
                raise DamagedError(f"its SQLite database ends too early, after {self._size} bytes")
        elif no_trailer and self._add_trailer:
            self._digest.update(self._last)
            self.trailer_added = True
            if self._write:
                self._write(self._digest.digest())
        elif self._size < 512 or self._size % 512 != _TRAILER_BYTES:
            remedy = _NO_TRAILER_REMEDY if no_trailer else ""
            raise DamagedError(f"it ends after {self._size} bytes without a SHA-256 trailer", remedy)
        elif self._digest.digest() != self._last:
            note = " (--skip-hash-check is only for a file that has none)" if self._add_trailer else ""
            raise DamagedError(f"it does not match its SHA-256 trailer{note}")
