"""Decompressing a gzip file as it arrives, in pieces of bounded size. Blocking."""

import zlib
from collections.abc import Callable

from coordinator.core.errors import DamagedError

MAGIC = b"\x1f\x8b\x08"

_GZIP_FORMAT = 16 + zlib.MAX_WBITS  # zlib then reads the header, and checks the CRC and the size.
_CHUNK = 1 << 20


class Gunzipper:
    """Like `gzip -d`, it reads several members in a row, and ignores zeros after one."""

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
            except zlib.error:
                raise DamagedError("its gzip data is damaged") from None
            self._write(content)
            data = self._inflater.unused_data if self._inflater.eof else self._inflater.unconsumed_tail

    def finish(self) -> None:
        if not self._inflater.eof:
            raise DamagedError("its gzip data is cut short")


def first_bytes(head: bytes, size: int) -> bytes:
    """Up to `size` bytes of content from the start of a gzip file. Empty if it is none."""
    try:
        return zlib.decompressobj(_GZIP_FORMAT).decompress(head, size)
    except zlib.error:
        return b""
