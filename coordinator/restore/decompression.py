"""Streaming decoders for zip and gzip files, which work in pieces of bounded size. Blocking.

`zipfile` needs the end of a zip first, which would mean storing the whole download before unpacking it. So
the entries are read here in order, and `zipfile` checks the directory afterwards. Entry names are only shown
in messages, and never used as paths.
"""

import io
import struct
import sys
import zipfile
import zlib
from collections.abc import Callable, Generator
from dataclasses import dataclass

from coordinator.core import deflate
from coordinator.core.errors import DamagedError, UnsupportedFormatError

ZIP_MAGIC = b"PK\x03\x04"
GZIP_MAGIC = b"\x1f\x8b\x08"

_ENTRY_HEAD_BYTES = 4096  # How much of each entry is looked at to decide whether it is the wanted one.

_DIRECTORY_MAGIC, _DESCRIPTOR_MAGIC = b"PK\x01\x02", b"PK\x07\x08"
_AFTER_ENTRY = ZIP_MAGIC, _DIRECTORY_MAGIC  # An entry is followed by another, or by the directory.
_LOCAL_HEADER = struct.Struct("<4sHHHIIIIHH")
_PASSWORD, _SIZES_FOLLOW = 0x01, 0x08
_SEE_ZIP64 = 0xFFFFFFFF
_DESCRIPTOR_SIZES = (0, 12, 16, 20, 24)  # It is optional, as are its signature and its 64-bit sizes.
_GZIP_FORMAT = 16 + zlib.MAX_WBITS  # zlib then reads the header, and checks the CRC and the size.
_CHUNK = 1 << 20
_MAX_ENTRIES = 10_000
_MAX_DIRECTORY_BYTES = 4 << 20
_BAD_DIRECTORY = "the zip's directory is damaged or cut short"

_Parser = Generator[None, None, None]  # Yields whenever it needs more input.


@dataclass
class _ZipEntry:
    """One file in a zip: its local header, and the sizes and CRC of what has been read of it."""

    offset: int
    header: bytes
    name: str
    flags: int
    method: int
    stored_size: int = 0
    size: int = 0
    crc: int = 0
    head: bytes | None = b""  # Its first bytes, until it has been chosen or passed over.

    @property
    def readable(self) -> bool:
        return self.method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) and not self.flags & _PASSWORD


class Unzipper:
    """Takes a zip as it arrives, and passes the content of one entry to `write`.

    That is the only entry whose first bytes `wanted` accepts. `limit` bounds the unpacked size of all entries
    together.
    """

    def __init__(
        self,
        write: Callable[[bytes], None],
        wanted: Callable[[bytes], bool] = lambda _: True,
        limit: int = sys.maxsize,
    ) -> None:
        self._write, self._wanted, self._limit = write, wanted, limit
        self._buffer = b""
        self._received = self._unpacked = 0
        self._chosen: _ZipEntry | None = None
        self._unreadable: _ZipEntry | None = None
        self._at_directory = False
        self._parser = self._read_entries()

    def write(self, data: bytes) -> None:
        self._received += len(data)
        self._buffer += data
        next(self._parser, None)
        if self._at_directory and len(self._buffer) > _MAX_DIRECTORY_BYTES:
            raise DamagedError(_BAD_DIRECTORY)

    def finish(self) -> None:
        """Raise unless the zip is complete, and its central directory agrees with the unpacked entry.

        Streaming reads only the local headers, but unzip and k3s go by the central directory at the zip's
        end.
        """
        if not self._at_directory:
            raise DamagedError("the zip is cut short")
        if (entry := self._chosen or self._unreadable) is None:
            raise DamagedError("none of the files in the zip begins like an etcd snapshot")
        sparse = _SparseZip(self._received, (entry.offset, entry.header), (self._position, self._buffer))
        try:
            with zipfile.ZipFile(sparse) as archive:
                (listed,) = (info for info in archive.infolist() if info.header_offset == entry.offset)
                # Only the directory tells an unusual zip from one whose header is damaged.
                header_agrees = (listed.flag_bits, listed.compress_type) == (entry.flags, entry.method)
                if header_agrees and not entry.readable:
                    raise UnsupportedFormatError(
                        "the zip has a password or is not Deflate", "unzip it, and name the file inside"
                    )
                archive.open(listed).close()  # Compares it with the local header.
        except (zipfile.BadZipFile, ValueError, OSError, RuntimeError, OverflowError, struct.error) as error:
            raise DamagedError(_BAD_DIRECTORY) from error
        stated = listed.compress_type, listed.compress_size, listed.file_size, listed.CRC
        if not entry.readable or stated != (entry.method, entry.stored_size, entry.size, entry.crc):
            raise DamagedError("the zip's entry does not match its size or CRC")

    @property
    def _position(self) -> int:
        return self._received - len(self._buffer)

    def _wait_for(self, size: int) -> _Parser:
        while len(self._buffer) < size:
            yield

    def _take(self, size: int) -> bytes:
        data, self._buffer = self._buffer[:size], self._buffer[size:]
        return data

    def _read_entries(self) -> _Parser:
        for _ in range(_MAX_ENTRIES):
            yield from self._read_entry()
            yield from self._wait_for(max(_DESCRIPTOR_SIZES) + len(ZIP_MAGIC))
            starts = [at for at in _DESCRIPTOR_SIZES if self._buffer.startswith(_AFTER_ENTRY, at)]
            if not starts:
                raise DamagedError("the zip's data is damaged")
            self._take(starts[0])
            if self._buffer.startswith(_DIRECTORY_MAGIC):
                self._at_directory = True
                return
        raise UnsupportedFormatError(
            f"the zip has over {_MAX_ENTRIES} entries", "unzip it, and name the snapshot inside"
        )

    def _read_entry(self) -> _Parser:
        yield from self._wait_for(_LOCAL_HEADER.size)
        _, _, flags, method, _, _, stored, _, name_size, extra_size = _LOCAL_HEADER.unpack_from(self._buffer)
        name_end = _LOCAL_HEADER.size + name_size
        yield from self._wait_for(name_end + extra_size)
        offset, header = self._position, self._take(name_end + extra_size)
        name = header[_LOCAL_HEADER.size : name_end].decode(errors="replace")[:100]
        entry = _ZipEntry(offset, header, name, flags, method)
        if entry.readable and method == zipfile.ZIP_DEFLATED:
            yield from self._inflate(entry)
        elif flags & _SIZES_FOLLOW:
            yield from self._copy_until_descriptor(entry)
        else:
            yield from self._copy(entry, stored if stored != _SEE_ZIP64 else _zip64_size(header[name_end:]))
        entry.stored_size = self._position - offset - len(header)
        if entry.readable:
            self._choose(entry)
        else:
            self._unreadable = self._unreadable or entry

    def _inflate(self, entry: _ZipEntry) -> _Parser:
        """Inflate in bounded pieces, so that a small input cannot fill the memory."""
        inflater = deflate.raw_decompressor()
        while not inflater.eof:
            data = b""
            if inflater.needs_input:
                yield from self._wait_for(1)
                data = self._take(len(self._buffer))
            try:
                content = inflater.decompress(data, _CHUNK)
            except deflate.DeflateError as error:
                raise DamagedError("the zip's data is damaged") from error
            self._pass_on(entry, content)
        self._buffer = inflater.unused_data + self._buffer

    def _copy(self, entry: _ZipEntry, size: int) -> _Parser:
        while size:
            yield from self._wait_for(1)
            content = self._take(size)
            size -= len(content)
            self._pass_on(entry, content)

    def _copy_until_descriptor(self, entry: _ZipEntry) -> _Parser:
        """Copy an entry whose size comes after it. It ends at the first descriptor that states that size."""
        start, needed = self._position, 12  # The descriptor's signature, CRC and stored size.
        while True:
            yield from self._wait_for(needed)
            stated = int.from_bytes(self._buffer[8:needed], "little")
            if self._buffer.startswith(_DESCRIPTOR_MAGIC) and stated == (self._position - start) % 2**32:
                return
            candidate = self._buffer.find(_DESCRIPTOR_MAGIC, 1)
            self._pass_on(entry, self._take(candidate if candidate > 0 else len(self._buffer) - 3))

    def _pass_on(self, entry: _ZipEntry, content: bytes) -> None:
        self._unpacked += len(content)
        if self._unpacked > self._limit:
            raise UnsupportedFormatError(f"the zip unpacks to more than the limit of {self._limit >> 30} GiB")
        if not entry.readable:
            return
        entry.size += len(content)
        entry.crc = deflate.crc32(content, entry.crc)
        if entry.head is not None:
            entry.head += content
            if len(entry.head) >= _ENTRY_HEAD_BYTES:
                self._choose(entry)
        elif entry is self._chosen:
            self._write(content)

    def _choose(self, entry: _ZipEntry) -> None:
        head, entry.head = entry.head, None
        if head is None or not self._wanted(head):
            return
        if self._chosen:
            raise UnsupportedFormatError(
                f"the zip holds more than one snapshot, such as {self._chosen.name!r} and {entry.name!r}",
                "unzip it, and name the one that you want",
            )
        self._chosen = entry
        self._write(head)


def _zip64_size(extra: bytes) -> int:
    """Return the stored size in a local header's Zip64 field, which follows the unpacked size."""
    while len(extra) >= 4:
        kind, size = struct.unpack_from("<HH", extra)
        if kind == 1:
            return int.from_bytes(extra[12:20], "little")
        extra = extra[4 + size :]
    raise DamagedError("the zip's entry has no size")


class _SparseZip(io.RawIOBase):
    """A file-like view of a streamed zip, with zeros in place of the entry data that was not kept.

    It lets `zipfile` parse the headers and the central directory without the whole zip in memory.
    """

    def __init__(self, size: int, *parts: tuple[int, bytes]) -> None:
        self._parts = parts
        self._size = size
        self._position = 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("before the start")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        start = self._position
        end = min(self._size, start + (size if 0 <= size < _MAX_DIRECTORY_BYTES else _MAX_DIRECTORY_BYTES))
        data = bytearray(max(0, end - start))
        for offset, part in self._parts:
            low, high = max(start, offset), min(end, offset + len(part))
            if low < high:
                data[low - start : high - start] = part[low - offset : high - offset]
        self._position += len(data)
        return bytes(data)


class Gunzipper:
    """Takes a gzip file as it arrives, and passes its content to `write`.

    Like `gzip -d`, it reads several members in a row, and ignores zeros after one.
    """

    def __init__(self, write: Callable[[bytes], None]) -> None:
        self._write = write
        self._inflater = zlib.decompressobj(_GZIP_FORMAT)

    def write(self, data: bytes) -> None:
        while data:
            if self._inflater.eof:
                if not (data := data.lstrip(b"\0")):
                    return
                self._inflater = zlib.decompressobj(_GZIP_FORMAT)
            try:
                content = self._inflater.decompress(data, _CHUNK)
            except zlib.error as error:
                raise DamagedError("its gzip data is damaged") from error
            self._write(content)
            data = self._inflater.unused_data if self._inflater.eof else self._inflater.unconsumed_tail

    def finish(self) -> None:
        """Raise DamagedError if the file has ended in the middle of a member."""
        if not self._inflater.eof:
            raise DamagedError("its gzip data is cut short")


def gunzip_head(head: bytes, size: int) -> bytes:
    """Return up to `size` bytes of content from the start of a gzip file. Empty if `head` is not gzip."""
    try:
        return zlib.decompressobj(_GZIP_FORMAT).decompress(head, size)
    except zlib.error:
        return b""
