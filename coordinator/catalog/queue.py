"""The queue through which every catalog write of this process passes, and the items that it holds.

An item names what to bring up to date, and the writer reads its present state. So items with one key can be
merged, and a late or repeated one does no harm. A failed item is retried with backoff.
"""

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
from coordinator.core.backoff import Backoff
from coordinator.core.errors import CoordinatorError, TransientError, describe
from coordinator.kube.errors import InvalidError
from coordinator.repository.copies import Copy, Failure

log = structlog.get_logger()

CAPACITY = 4096
PARALLEL_PER_GROUP = 8
FIRST_BACKOFF = 0.5
MAX_BACKOFF = 15.0
_BACKOFF = Backoff(FIRST_BACKOFF, MAX_BACKOFF)

# What `put` returns: True once the item is done, or False at its first failure, though it is retried.
Receipt = asyncio.Future[bool]


@dataclass(frozen=True)
class Sync:
    """A queue item: make the records of the snapshot `name` match its copy in `store`, or its absence."""

    store: StoreName
    name: str
    records: frozenset[str] = frozenset()  # The names to check, which a gone copy cannot tell.
    just_stored: Copy | None = None  # Trusted only if the store refuses to be read.
    removed: bool = False  # The copy was removed, which overrules an earlier `just_stored`.


@dataclass(frozen=True)
class Fail:
    """Create the record of a failed save."""

    failure: Failure


@dataclass(frozen=True)
class Project:
    """A queue item: update ConfigMap entries to match their records.

    `keys` maps each ConfigMap key to update to the names of the records that have that key. With
    `everything`, all records are listed and all entries are updated.
    """

    keys: Mapping[str, frozenset[str]] = field(default_factory=dict)
    everything: bool = False

    @classmethod
    def of(cls, record: Record) -> "Project":
        """Build the item that updates the ConfigMap entry of `record`.

        For a failure record it updates all entries. A successful copy's record may have the same ConfigMap
        key under another name, and only a listing of all records would find it.
        """
        return cls({record.key: frozenset({record.name})}, everything=record.failed)


@dataclass(frozen=True)
class Announce:
    """Create a Kubernetes Event."""

    event: Event


@dataclass(frozen=True)
class Drop:
    """A queue item: remove a failure record, unless it has changed since it was read."""

    record: Record


@dataclass(frozen=True)
class Expire:
    """Look for failure records that are too old or too many."""


Work = Sync | Fail | Drop | Expire | Project | Announce


def key_of(work: Work) -> Hashable:
    """Return an item's key. Items with one key are merged, and never run at the same time."""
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
            return group_of(work)


def group_of(work: Work) -> str:
    """Return an item's group: its store, or else its type.

    Each group has its own limit on parallel writes, so that a slow store delays only its own records.
    """
    return work.store if isinstance(work, Sync) else type(work).__name__.lower()


def merged(old: Work, new: Work) -> Work:
    """Combine two items with one key into one that does the work of both."""
    if isinstance(old, Sync) and isinstance(new, Sync):
        deciding = new if new.just_stored or new.removed else old
        return replace(deciding, records=old.records | new.records)
    if isinstance(old, Project) and isinstance(new, Project):
        both = {key: names | old.keys.get(key, frozenset()) for key, names in new.keys.items()}
        return Project({**old.keys, **both}, old.everything or new.everything)
    return new


class NotYetError(TransientError):
    """A write must wait for something normal, such as a finalizer. It is retried, but not reported."""


@dataclass
class _Job:
    """An item in the queue, with when it is due and who waits for it."""

    work: Work
    due: float
    receipts: list[Receipt] = field(default_factory=list)
    failed_attempts: int = 0

    def resolve(self, done: bool) -> None:
        for receipt in self.receipts:
            if not receipt.done():
                receipt.set_result(done)
        self.receipts = []


class WorkQueue:
    """Holds catalog writes, and passes each to `perform` until it succeeds or the API server rejects it.

    `on_overflow` is called when an item does not fit, and `on_error` for each failed attempt.
    """

    def __init__(
        self,
        perform: Callable[[Work], Awaitable[None]],
        on_overflow: Callable[[], None],
        on_error: Callable[[], object] = lambda: None,
        backoff: Backoff = _BACKOFF,
    ) -> None:
        self.on_error = on_error
        self._backoff = backoff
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
        """The number of items that wait or run."""
        return self._queue.qsize() + len(self._waiting) + len(self._running)

    def put(self, work: Work, delay: float = 0) -> Receipt:
        """Add an item, to start after `delay` seconds. Never blocks: one that does not fit is dropped."""
        loop = asyncio.get_running_loop()
        receipt: Receipt = loop.create_future()
        job = _Job(work, loop.time() + delay, [receipt])
        try:
            self._queue.put_nowait(job)
        except asyncio.QueueFull:
            self._overflow(job)
        return receipt

    def pause(self, lane: str, seconds: float) -> None:
        """Start no item of one group for a while. `lane` is the group's name, as `group_of` returns it."""
        self._paused_until[lane] = asyncio.get_running_loop().time() + seconds

    async def flush(self) -> None:
        """Try all waiting items now, and wait until each is done or has failed again."""
        for job in self._waiting.values():
            job.failed_attempts = 0
        self._flushing = True
        self._settled.clear()
        self._wake()
        try:
            await self._settled.wait()
        finally:
            self._flushing = False

    async def run(self) -> None:
        """Consume the queue until cancelled. After a crash it can run again, and loses no work."""
        while self._running:
            self._accept(self._running.popitem()[1], is_retry=True)
        async with asyncio.TaskGroup() as tasks:
            while True:
                while not self._queue.empty():
                    self._accept(self._queue.get_nowait())
                next_due = self._start_due(tasks)
                if not self._running and all(job.failed_attempts for job in self._waiting.values()):
                    self._settled.set()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout_at(None if next_due == math.inf else next_due):
                        self._accept(await self._queue.get())

    def _accept(self, job: _Job | None, *, is_retry: bool = False) -> None:
        """Add a job to the waiting ones, or merge it into the one that has its key."""
        if job is None:
            return
        key = key_of(job.work)
        if (other := self._waiting.get(key)) is not None:
            other.work = merged(job.work, other.work) if is_retry else merged(other.work, job.work)
            other.receipts += job.receipts
            if not is_retry:
                other.due, other.failed_attempts = min(other.due, job.due), 0
        elif len(self._waiting) >= CAPACITY:
            self._overflow(job)
        else:
            self._waiting[key] = job

    def _start_due(self, tasks: asyncio.TaskGroup) -> float:
        """Start the jobs that are due, and return when the next is. One that ends wakes the consumer."""
        now, next_due = asyncio.get_running_loop().time(), math.inf
        busy = Counter(group_of(job.work) for job in self._running.values())
        for key, job in list(self._waiting.items()):
            group = group_of(job.work)
            if key in self._running or busy[group] >= PARALLEL_PER_GROUP:
                continue
            hurried = self._flushing and not job.failed_attempts
            due = max(now if hurried else job.due, self._paused_until.get(group, now))
            if due > now:
                next_due = min(next_due, due)
                continue
            busy[group] += 1
            self._running[key] = self._waiting.pop(key)
            tasks.create_task(self._attempt(key, job))
        return next_due

    async def _attempt(self, key: Hashable, job: _Job) -> None:
        group = group_of(job.work)
        try:
            await self._perform(job.work)
        except asyncio.CancelledError:
            self._accept(job, is_retry=True)
            raise
        except InvalidError as error:
            self.on_error()
            log.error("the API server refuses a catalog write", error=str(error))
            job.resolve(False)
        except Exception as error:
            self._report(group, error)
            job.resolve(False)
            job.due = asyncio.get_running_loop().time() + self._backoff.pause(job.failed_attempts)
            job.failed_attempts += 1
            self._accept(job, is_retry=True)
        else:
            self._failing.discard(group)
            job.resolve(True)
        finally:
            del self._running[key]
            self._wake()

    def _report(self, group: str, error: Exception) -> None:
        if isinstance(error, NotYetError):
            log.debug("a catalog write must wait", reason=str(error))
            return
        self.on_error()
        if group not in self._failing:  # Once per outage, not once per record and try.
            self._failing.add(group)
            unexpected = not isinstance(error, CoordinatorError)
            log.warning(
                "a catalog write failed and will be retried", error=describe(error), exc_info=unexpected
            )

    def _overflow(self, job: _Job) -> None:
        job.resolve(False)
        self._on_overflow()

    def _wake(self) -> None:
        if self._queue.empty():
            self._queue.put_nowait(None)
