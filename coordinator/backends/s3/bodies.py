"""Request bodies: of known length, hashed off the event loop, and never whole in memory."""

import base64
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from coordinator.backends.spool import Spool
from coordinator.core.disks import OpenFile
from coordinator.core.errors import PermanentError, describe
from coordinator.core.threads import checkpoint, in_thread

T = TypeVar("T")

CHUNK = 1 << 20


@dataclass
class Body:
    source: Callable[[int, int], bytes]  # Takes an offset and a size. Blocking.
    start: int
    size: int
    sha256: str = ""  # Filled in before the first attempt, unless it is known.
    on_sent: Callable[[int], None] | None = None  # Gets the bytes sent in this attempt.
    file: OpenFile | None = None  # The one that `source` reads, if any.

    @classmethod
    def of_bytes(cls, content: bytes) -> "Body":
        return cls(lambda offset, size: content[offset : offset + size], 0, len(content))

    @classmethod
    def of_spool(cls, spool: Spool, start: int, size: int, on_sent: Callable[[int], None]) -> "Body":
        return cls(spool.read, start, size, on_sent=on_sent, file=spool.file)

    async def run(self, work: Callable[[], T]) -> T:
        """Run work that reads the body. A file is read by its disk's threads, and not by those of S3."""
        return await (self.file.run(work) if self.file else in_thread(work))

    def chunks(self) -> Iterator[bytes]:
        """Blocking."""
        for offset in range(0, self.size, CHUNK):
            checkpoint()
            wanted = min(CHUNK, self.size - offset)
            try:
                chunk = self.source(self.start + offset, wanted)
                if len(chunk) < wanted:
                    raise OSError("it ends early")
            except OSError as error:
                raise PermanentError(
                    f"cannot read the spool file: {describe(error)}", "check the disk of etcd-snapshot-dir"
                ) from None
            yield chunk

    def compute_sha256(self) -> str:
        return self._digest("sha256").hex()

    def compute_md5(self) -> str:
        return base64.b64encode(self._digest("md5")).decode()

    def _digest(self, algorithm: str) -> bytes:
        digest = hashlib.new(algorithm, usedforsecurity=False)
        for chunk in self.chunks():
            digest.update(chunk)
        return digest.digest()
