"""The queue through which every catalog write of this process passes, and its one consumer."""

import asyncio
import contextlib
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace

import structlog

from coordinator.catalog.kube_client import Event
from coordinator.catalog.snapshot_file import Record, name_of_record
from coordinator.config.repositories import StoreName
from coordinator.core.errors import CoordinatorError, TransientError, describe
from coordinator.kube.errors import InvalidError
from coordinator.repository.copies import Copy, Failure

log = structlog.get_logger()

CAPACITY = 4096
LANE_WIDTH = 8
FIRST_BACKOFF = 0.5
MAX_BACKOFF = 15.0

# True once the work is done; False at its first setback, though it is retried.
Receipt = asyncio.Future[bool]


@dataclass(frozen=True)
class Sync:
    """Make the records of one name in one store agree with the copy, or with its absence."""

    store: StoreName
    name: str
    records: frozenset[str] = frozenset()  # Where to look: a gone copy cannot tell its record's name.
    just_stored: Copy | None = None  # Believed only if the store refuses to be read.
    removed: bool = False  # So an earlier `just_stored` no longer holds.


@dataclass(frozen=True)
class Fail:
    failure: Failure


@dataclass(frozen=True)
class Project:
    """Make ConfigMap keys agree with their records, whose names each key maps to."""

    keys: Mapping[str, frozenset[str]] = field(default_factory=dict)
    everything: bool = False

    @classmethod
    def of(cls, record: Record) -> "Project":
        """A failure can share its key with a success of another name, which only a listing finds."""
        return cls({record.key: frozenset({record.name})}, everything=record.failed)


@dataclass(frozen=True)
class Announce:
    event: Event


@dataclass(frozen=True)
class Drop:
    """Remove a failure record, unless it has changed."""

    record: Record


@dataclass(frozen=True)
class Expire:
    """Look for failure records that are too old or too many."""


Work = Sync | Fail | Drop | Expire | Project | Announce


def key_of(work: Work) -> Hashable:
    """Items with one key merge, and never run at the same time."""
    match work:
        case Sync():
            return work.store, work.name
        case Fail():
            return Fail, name_of_record(work.failure.copy)
        case Drop():
            return Drop, work.record.name
        case Announce():
            return work
        case _:
            return lane_of(work)


def lane_of(work: Work) -> str:
    """Lanes run side by side, so that a slow store delays only its own records."""
    return work.store if isinstance(work, Sync) else type(work).__name__.lower()


def merged(old: Work, new: Work) -> Work:
    if isinstance(old, Sync) and isinstance(new, Sync):
        last_word = new if new.just_stored or new.removed else old
        return replace(last_word, records=old.records | new.records)
    if isinstance(old, Project) and isinstance(new, Project):
        both = {key: names | old.keys.get(key, frozenset()) for key, names in new.keys.items()}
        return Project({**old.keys, **both}, old.everything or new.everything)
    return new


class NotYetError(TransientError):
    """Something normal is in the way. Retried like a failure, but not reported as one."""


@dataclass
class _Job:
    work: Work
    due: float
    receipts: list[Receipt] = field(default_factory=list)
    setbacks: int = 0

    def answer(self, done: bool) -> None:
        for receipt in self.receipts:
            if not receipt.done():
                receipt.set_result(done)
        self.receipts = []


class WorkQueue:
    def __init__(self, perform: Callable[[Work], Awaitable[None]], on_overflow: Callable[[], None]) -> None:
        self.on_error: Callable[[], object] = lambda: None
        self._perform = perform
        self._on_overflow = on_overflow
        self._queue: asyncio.Queue[_Job | None] = asyncio.Queue(CAPACITY)
        self._waiting: dict[Hashable, _Job] = {}
        self._running: dict[Hashable, _Job] = {}
        self._paused_until: dict[str, float] = {}
        self._failing: set[str] = set()
        self._flushing = False
        self._settled = asyncio.Event()

    @property
    def depth(self) -> int:
        return self._queue.qsize() + len(self._waiting) + len(self._running)

    def put(self, work: Work, delay: float = 0) -> Receipt:
        """Never blocks. What does not fit is left to a full reconcile."""
        loop = asyncio.get_running_loop()
        receipt: Receipt = loop.create_future()
        job = _Job(work, loop.time() + delay, [receipt])
        try:
            self._queue.put_nowait(job)
        except asyncio.QueueFull:
            self._overflow(job)
        return receipt

    def pause(self, lane: str, seconds: float) -> None:
        self._paused_until[lane] = asyncio.get_running_loop().time() + seconds

    async def flush(self) -> None:
        """Give all that is waiting a try now, and wait until each item is done or has failed again."""
        for job in self._waiting.values():
            job.setbacks = 0
        self._flushing = True
        self._settled.clear()
        self._wake()
        try:
            await self._settled.wait()
        finally:
            self._flushing = False

    async def run(self) -> None:
        """The consumer. Runs until it is cancelled. After a crash it can run again, and loses no work."""
        while self._running:
            self._accept(self._running.popitem()[1], is_retry=True)
        async with asyncio.TaskGroup() as group:
            while True:
                while not self._queue.empty():
                    self._accept(self._queue.get_nowait())
                next_due = self._start_due(group)
                if not self._running and all(job.setbacks for job in self._waiting.values()):
                    self._settled.set()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout_at(None if next_due == math.inf else next_due):
                        self._accept(await self._queue.get())

    def _accept(self, job: _Job | None, *, is_retry: bool = False) -> None:
        if job is None:
            return
        key = key_of(job.work)
        if (other := self._waiting.get(key)) is not None:
            other.work = merged(job.work, other.work) if is_retry else merged(other.work, job.work)
            other.receipts += job.receipts
            if not is_retry:
                other.due, other.setbacks = min(other.due, job.due), 0
        elif len(self._waiting) >= CAPACITY:
            self._overflow(job)
        else:
            self._waiting[key] = job

    def _start_due(self, group: asyncio.TaskGroup) -> float:
        """Start what may start, and say when to look again. A job that ends wakes the consumer by itself."""
        now, next_due = asyncio.get_running_loop().time(), math.inf
        busy = Counter(lane_of(job.work) for job in self._running.values())
        for key, job in list(self._waiting.items()):
            lane = lane_of(job.work)
            if key in self._running or busy[lane] >= LANE_WIDTH:
                continue
            hurried = self._flushing and not job.setbacks
            due = max(now if hurried else job.due, self._paused_until.get(lane, now))
            if due > now:
                next_due = min(next_due, due)
                continue
            busy[lane] += 1
            self._running[key] = self._waiting.pop(key)
            group.create_task(self._attempt(key, job))
        return next_due

    async def _attempt(self, key: Hashable, job: _Job) -> None:
        lane = lane_of(job.work)
        try:
            await self._perform(job.work)
        except asyncio.CancelledError:
            self._accept(job, is_retry=True)
            raise
        except InvalidError as error:
            self.on_error()
            log.error("the API server refuses a catalog write", error=str(error))
            job.answer(False)
        except Exception as error:
            self._report(lane, error)
            job.answer(False)
            job.due = asyncio.get_running_loop().time() + min(
                MAX_BACKOFF, FIRST_BACKOFF * 2 ** min(job.setbacks, 9)
            )
            job.setbacks += 1
            self._accept(job, is_retry=True)
        else:
            self._failing.discard(lane)
            job.answer(True)
        finally:
            del self._running[key]
            self._wake()

    def _report(self, lane: str, error: Exception) -> None:
        if isinstance(error, NotYetError):
            log.debug("a catalog write must wait", reason=str(error))
            return
        self.on_error()
        if lane not in self._failing:  # Once per outage, not once per record and try.
            self._failing.add(lane)
            unexpected = not isinstance(error, CoordinatorError)
            log.warning(
                "a catalog write failed and will be retried", error=describe(error), exc_info=unexpected
            )

    def _overflow(self, job: _Job) -> None:
        job.answer(False)
        self._on_overflow()

    def _wake(self) -> None:
        if self._queue.empty():
            self._queue.put_nowait(None)
