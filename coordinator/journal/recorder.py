"""Following etcd's changes into the outbox, and noticing when they no longer continue the journal."""

import asyncio
import contextlib
import secrets
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import structlog

from coordinator.core.errors import CoordinatorError, DamagedError, NotFoundError, TransientError
from coordinator.core.tasks import background
from coordinator.core.threads import in_thread
from coordinator.core.timeouts import TIMEOUTS, Timeouts
from coordinator.datastores.etcd.cluster import EtcdCluster
from coordinator.datastores.etcd.watch import CompactedError, MemberConnection, connect_to_member
from coordinator.datastores.revisions import Revision
from coordinator.journal.frames import UNKNOWN, Frame, digest_of, make_frame
from coordinator.journal.segment_store import SegmentStore
from coordinator.journal.segments import MAX_MERGED_BYTES, Segment, Timeline, short_uid

log = structlog.get_logger()

STALL_SECONDS = 30.0
_RECONNECT_SECONDS = 0.25
_SLOWEST_RECONNECT = 5.0
_STORE_PATIENCE = 5.0
_CLOCK_SLACK = 60_000
_REMEMBERED_LEASES = 20_000


class _BrokenError(Exception):
    """The cluster's history does not provably continue the stretch."""


class Recorder:
    def __init__(
        self,
        etcd: EtcdCluster,
        shelf: SegmentStore,
        outbox: WriteBuffer,
        interval: float,
        uid: Callable[[], str],
        on_stretch: Callable[[], object],
    ) -> None:
        self.tip: Position | None = None
        self.joined = False  # Whether the watch has shown that it continues the tip.
        self.error = ""
        self._etcd = etcd
        self._shelf = shelf
        self._outbox = outbox
        self._interval = min(interval, STALL_SECONDS / 3)
        self._uid = uid
        self._on_stretch = on_stretch
        self._ended: Timeline | None = None
        self._granted: dict[int, int] = {}
        self._probes: deque[tuple[int, int]] = deque(maxlen=1000)  # When the cluster was at which revision.
        self._safe_until = 0

    @property
    def safe_until(self) -> int:
        """The last time at which all that etcd had acknowledged is now in the store. 0 if not known yet."""
        stored = self._outbox.stored
        if stored and self.tip and stored.stretch == self.tip.stretch:
            covered = (
                min(time, stored.until) for time, revision in list(self._probes) if revision <= stored.last
            )
            self._safe_until = max(covered, default=self._safe_until)
        return self._safe_until

    async def run(self) -> None:
        pause = _RECONNECT_SECONDS
        while True:
            try:
                async with connect_to_member(self._etcd) as line:
                    await self._follow(line)
            except (_BrokenError, CompactedError) as reason:
                log.warning("the journal cannot continue, so it starts a new stretch", reason=str(reason))
                self._ended, self.tip = self.tip.stretch if self.tip else self._ended, None
                self._probes.clear()
            except CoordinatorError as error:
                if not self.error:
                    log.warning("the journal is interrupted, and will resume", error=str(error))
                self.error = str(error)
            pause = (
                _RECONNECT_SECONDS if self.joined or not self.error else min(_SLOWEST_RECONNECT, pause * 2)
            )
            self.joined = False
            await asyncio.sleep(pause)

    async def _follow(self, line: MemberConnection) -> None:
        etcd_id, _ = await line.position()
        tip = await self._best_tip(etcd_id)
        now = _now()
        etcd_id, current = await line.position()  # After the tip, which another may have moved.
        self._outbox.cut()
        if tip is None:
            tip = Position(
                Timeline(now, etcd_id, short_uid(self._uid()), secrets.token_hex(2)), current, UNKNOWN, now
            )
            log.info("the journal starts a stretch", revision=current)
            self._granted.clear()
            self._on_stretch()
        self.tip = tip
        if tip.stretch.etcd_id != etcd_id or current < tip.revision:
            raise _BrokenError(
                f"the cluster was restored or wiped: it is at revision {current}, and was at {tip.revision}"
            )
        if tip.digest == UNKNOWN and current != tip.revision:
            raise _BrokenError(f"there is nothing by which to recognise revision {tip.revision}")
        self.joined = tip.digest == UNKNOWN
        # From the tip itself: only the same events there show that this is the same history.
        async with background(self._probe(line)), contextlib.aclosing(line.watch(tip.revision)) as batches:
            async for revisions, leases in batches:
                granted = await self._granted_seconds(line, leases)
                self._accept(revisions, granted)
                await self._outbox.room()

    def _accept(self, revisions: list[Revision], leases: dict[int, int]) -> None:
        assert self.tip
        tip = self.tip
        if revisions and revisions[0].number == tip.revision:
            digest = digest_of(revisions.pop(0).events)
            if tip.digest not in (UNKNOWN, digest):
                raise _BrokenError(f"revision {tip.revision} is not what it was, so the cluster was restored")
            if tip.digest == UNKNOWN:
                self._outbox.cut()  # So that the next frame names the digest, for a base to be compared with.
            self.tip = tip = replace(tip, digest=digest)
            self.joined = True
        if not self.joined or any(r.number != number for number, r in enumerate(revisions, tip.revision + 1)):
            raise _BrokenError(f"the changes right after revision {tip.revision} are missing")
        now = _now()
        if now < tip.time - _CLOCK_SLACK:
            raise _BrokenError("the clock has gone back")
        if revisions and revisions[0].seen < tip.time:  # Times never go back.
            revisions = [revision._replace(seen=tip.time) for revision in revisions]
        until = revisions[-1].seen if revisions else max(now, tip.time)
        if revisions or (self._probes and tip.revision >= self._probes[-1][1]):
            self._outbox.add(tip, revisions, leases, until)
            digest = digest_of(revisions[-1].events) if revisions else tip.digest
            self.tip = Position(tip.stretch, tip.revision + len(revisions), digest, until)
        self.error = ""

    async def _probe(self, line: MemberConnection) -> None:
        """A watch is silent when all is idle, and also when the member is frozen or cut off."""
        progress = time.monotonic()
        while True:
            assert self.tip
            before, asked = self.tip, _now()
            etcd_id, revision = await line.position()
            if etcd_id != before.stretch.etcd_id or revision < before.revision:
                raise _BrokenError(
                    f"the cluster was restored or wiped: it is at revision {revision}, "
                    f"and was at {before.revision}"
                )
            if self.joined:
                self._probes.append((asked, revision))
                self._accept([], {})  # Marks the time, if nothing is outstanding.
            await asyncio.sleep(self._interval / 2)
            caught_up = self.joined and self.tip.revision >= revision
            if caught_up or self.tip.revision > before.revision or self._outbox.full:
                progress = time.monotonic()
            elif time.monotonic() - progress > STALL_SECONDS:
                if not self.joined:
                    raise _BrokenError(f"etcd no longer has the events of revision {before.revision}")
                raise TransientError("the watch has stalled")

    async def _granted_seconds(self, line: MemberConnection, leases: set[int]) -> dict[int, int]:
        if len(self._granted) > _REMEMBERED_LEASES:
            self._granted.clear()
        if new := leases - self._granted.keys():
            self._granted |= dict.fromkeys(new, 0) | await line.granted_seconds(new)
        return {lease: seconds for lease in leases if (seconds := self._granted[lease])}

    async def _best_tip(self, etcd_id: str) -> Position | None:
        """Ours or the store's, whichever is further on: another instance may have written meanwhile."""
        try:
            async with asyncio.timeout(_STORE_PATIENCE if self.tip or self._ended else None):
                stored = await self._stored_tip(etcd_id)
        except (CoordinatorError, TimeoutError):
            if not (self.tip or self._ended):
                raise
            stored = None
        tips = filter(None, (self.tip, stored))
        return max(tips, key=lambda tip: (tip.stretch, tip.revision, tip.time), default=None)

    async def _stored_tip(self, etcd_id: str) -> Position | None:
        horizon = _now() + _CLOCK_SLACK
        ours = [
            s
            for s in await self._shelf.segments()
            if s.stretch.etcd_id == etcd_id and s.stretch.started <= horizon
        ]
        last = max(ours, key=lambda segment: (segment.stretch, segment.last, segment.until), default=None)
        if last is None or (self._ended and last.stretch <= self._ended):
            return None
        try:
            frames = await self._shelf.read(last)
        except NotFoundError as error:
            raise TransientError(f"the journal is being merged: {error}") from None
        except DamagedError as error:
            log.error("the journal's last segment is damaged", error=str(error))
            return None
        frame = max(frames, key=lambda frame: (frame.span.last, frame.span.until))
        return Position(last.stretch, last.last, frame.digest_last, last.until)


def _now() -> int:
    return time.time_ns() // 10**6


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
