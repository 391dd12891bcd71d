"""Fingerprints of what a read delivered, by which two reads of the same bytes are compared."""

import contextlib
from collections.abc import AsyncGenerator

from isal import isal_zlib


class Reading:
    """The size and CRC of the bytes that one read delivered. A read may stop early, at the first damage."""

    def __init__(self) -> None:
        self.size = 0
        self.crc = 0
        self.complete = False

    @classmethod
    def of(cls, content: bytes) -> "Reading":
        reading = cls()
        reading.add(content)
        reading.complete = True
        return reading

    def add(self, data: bytes) -> None:
        self.size, self.crc = self.size + len(data), isal_zlib.crc32(data, self.crc)

    async def follow(self, chunks: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
        """Pass a read's chunks on, and record them in place of any earlier read."""
        self.size, self.crc, self.complete = 0, 0, False
        async with contextlib.aclosing(chunks):
            async for chunk in chunks:
                self.add(chunk)
                yield chunk
        self.complete = True


class ReadComparison:
    """Takes the bytes of a second read, and tells whether the first delivered the same."""

    def __init__(self, first: Reading) -> None:
        self._first = first
        self._overlap = Reading()
        self._size = 0

    def add(self, data: bytes) -> None:
        self._overlap.add(data[: self._first.size - self._overlap.size])
        self._size += len(data)

    @property
    def same(self) -> bool:
        first = self._first
        cut_short = first.complete and first.size != self._size
        return not cut_short and (first.size, first.crc) == (self._overlap.size, self._overlap.crc)
