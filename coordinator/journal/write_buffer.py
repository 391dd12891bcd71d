"""Revisions on their way to the store. It holds a bounded amount, and makes the watch wait beyond that."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import structlog

from coordinator.core.errors import CoordinatorError
from coordinator.core.threads import in_thread
from coordinator.core.timeouts import TIMEOUTS, Timeouts
from coordinator.datastores.revisions import Revision
from coordinator.journal.frames import Frame, digest_of, make_frame
from coordinator.journal.segment_store import SegmentStore
from coordinator.journal.segments import MAX_MERGED_BYTES, Segment, Timeline

log = structlog.get_logger()

MAX_WAITING_BYTES = 48 << 20
_FRAME_BYTES = 4 << 20
_OVERHEAD = 300  # What Python spends on each event and frame beyond its bytes.


@dataclass(frozen=True)
class Position:
    """Where a stretch has got to."""

    stretch: Timeline
    revision: int
    digest: bytes
    time: int


@dataclass
class _Batch:
    start: Position
    until: int
    revisions: list[Revision] = field(default_factory=list)
    leases: dict[int, int] = field(default_factory=dict)
    size: int = _OVERHEAD


class WriteBuffer:
    def __init__(
        self, shelf: SegmentStore, recipients: Sequence[Any], interval: float, timeouts: Timeouts = TIMEOUTS
    ) -> None:
        self.stored: Segment | None = None  # The last one written.
        self.error = ""
        self.waiting_bytes = 0
        self._shelf = shelf
        self._recipients = recipients
        self._interval = interval
        self._timeouts = timeouts
        self._batches: deque[_Batch] = deque()
        self._frames: deque[Frame] = deque()
        self._open = False  # Whether the last batch may grow.
        self._due = asyncio.Event()
        self._room = asyncio.Event()

    @property
    def full(self) -> bool:
        return self.waiting_bytes >= MAX_WAITING_BYTES

    async def room(self) -> None:
        while self.full:
            self._room.clear()
            await self._room.wait()

    def add(
        self, start: Position, revisions: Sequence[Revision], leases: Mapping[int, int], until: int
    ) -> None:
        """These follow `start`, and are all that there was by `until`. There may be none."""
        if not (self._open and self._batches):
            self._batches.append(_Batch(start, until))
            self.waiting_bytes += _OVERHEAD
        batch, size = self._batches[-1], sum(len(data) + _OVERHEAD for r in revisions for _, data in r.events)
        batch.revisions += revisions
        batch.leases |= leases
        batch.until, batch.size = max(batch.until, until), batch.size + size
        self.waiting_bytes += size
        self._open = batch.size < _FRAME_BYTES
        if not self._open:
            self._due.set()

    def cut(self) -> None:
        """What comes next does not continue what came last."""
        self._open = False

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            due = loop.time() + self._interval  # From the start, so that a write's own time adds no lag.
            self._due.clear()
            if not await self.flush():
                await asyncio.sleep(self._timeouts.journal_write_retry)
                continue
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(due):
                    await self._due.wait()

    async def flush(self) -> bool:
        try:
            await self._write()  # First what is left, so that an outage gathers large frames, not many.
            for _ in range(len(self._batches)):
                if len(self._batches) == 1:
                    self._open = False
                frame = await in_thread(self._frame_of, self._batches[0])
                self.waiting_bytes += len(frame.raw) - self._batches.popleft().size
                self._frames.append(frame)
            await self._write()
        except CoordinatorError as error:
            if not self.error:
                log.error("the journal cannot be written, and waits in memory", error=str(error))
            self.error = str(error)
            return False
        if self.error:
            log.info("the journal is being written again")
        self.error = ""
        return True

    def _frame_of(self, batch: _Batch) -> Frame:
        start, revisions = batch.start, batch.revisions
        span = Segment(
            start.stretch, start.revision, start.revision + len(revisions), start.time, batch.until
        )
        digests = start.digest, digest_of(revisions[-1].events) if revisions else start.digest
        return make_frame(span, digests, revisions, batch.leases, self._recipients)

    async def _write(self) -> None:
        while self._frames:
            frames, size = [self._frames[0]], len(self._frames[0].raw)
            for frame in list(self._frames)[1:]:
                before = frames[-1].span
                follows = (frame.span.stretch, frame.span.after) == (before.stretch, before.last)
                if not follows or size + len(frame.raw) > MAX_MERGED_BYTES:
                    break
                frames.append(frame)
                size += len(frame.raw)
            self.stored = await self._shelf.write(frames)
            for _ in frames:
                self._frames.popleft()
            self.waiting_bytes -= size
            self._room.set()
