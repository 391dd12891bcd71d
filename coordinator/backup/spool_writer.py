"""Appends to a spool from a thread that must not get stuck in the spool's disk."""

from functools import partial

from coordinator.backends.spool import Spool
from coordinator.backup.space import append_if_room
from coordinator.core.disks import DiskCall

_PIECE = 1 << 20  # Each piece costs a switch of threads, and a zip comes in small ones.


class SpoolWriter:
    """Blocking. The disk's own threads write each piece, while the caller prepares the next one."""

    def __init__(self, spool: Spool) -> None:
        self.error: Exception | None = None  # What a write raised, for callers that lose or wrap it.
        self._spool = spool
        self._writing: DiskCall[None] | None = None
        self._pending: list[bytes] = []
        self._pending_size = 0

    def write(self, data: bytes) -> None:
        self._pending.append(data)
        self._pending_size += len(data)
        if self._pending_size >= _PIECE:
            self._hand_over()

    def flush(self) -> None:
        """Wait until all is written."""
        while self._pending or self._writing:
            self._hand_over()

    def _hand_over(self) -> None:
        """Wait for the last piece, and start to write what has gathered since."""
        data, self._pending, self._pending_size = b"".join(self._pending), [], 0
        try:
            if self._writing:
                self._writing.wait()
            self._writing = (
                self._spool.file.start(partial(append_if_room, self._spool, data)) if data else None
            )
        except Exception as error:
            self.error = error
            raise
