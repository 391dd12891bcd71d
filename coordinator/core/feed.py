"""Chunks that the event loop receives, as a file for blocking code in a thread."""

from collections.abc import AsyncIterator, Callable, Iterator
from typing import TypeVar

from coordinator.core.handover import consume_in_thread

T = TypeVar("T")


class Feed:
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.error: Exception | None = None  # What a read raised, for readers that swallow it.
        self._chunks = chunks
        self._chunk = b""
        self._offset = 0

    @classmethod
    async def run(
        cls,
        chunks: AsyncIterator[bytes],
        work: Callable[["Feed"], T],
        on_progress: Callable[[int], None] | None = None,
    ) -> T:
        async def counted() -> AsyncIterator[bytes]:
            received = 0
            async for chunk in chunks:
                received += len(chunk)
                if on_progress:
                    on_progress(received)
                if chunk:
                    yield chunk

        return await consume_in_thread(counted(), lambda arriving: work(cls(arriving)))

    def read(self, size: int = -1) -> bytes:
        """Up to `size` bytes, or what is at hand. Empty at the end."""
        if self._offset == len(self._chunk):
            self._chunk, self._offset = self._next(), 0
        data = self._chunk[self._offset : None if size < 0 else self._offset + size]
        self._offset += len(data)
        return data

    def peek(self, size: int) -> bytes:
        while len(self._chunk) - self._offset < size and (more := self._next()):
            self._chunk += more
        return self._chunk[self._offset : self._offset + size]

    def _next(self) -> bytes:
        if self.error:
            raise self.error
        try:
            return next(self._chunks, b"")
        except Exception as error:
            self.error = error
            raise
