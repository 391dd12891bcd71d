"""Writes the ledger: a record of rounds, drills, restores and deletions that outlives the copies.

A writer is a node's name with its snapshot directory. It has one object for each month and cluster, so no two
writers change the same object. Its processes add entries to the object on the node's disk under a file lock,
and then merge that into each remote's. The disk so also holds what a remote missed during an outage.
"""

import asyncio
import contextlib
import secrets
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import structlog

from coordinator.config.repositories import StoreName
from coordinator.core.backoff import Backoff
from coordinator.core.errors import CoordinatorError, PermanentError, TransientError, describe
from coordinator.core.scheduler import SYSTEM_CLOCK, Clock
from coordinator.core.tasks import wait_for_event
from coordinator.core.threads import in_thread
from coordinator.core.timeouts import TIMEOUTS, Timeouts
from coordinator.repository.ledger_entries import Entry, ObjectName, month_of, still_kept, tag
from coordinator.repository.ledger_objects import MAX_STORED_BYTES, extend_file, list_objects, merge
from coordinator.repository.ownership import Cluster
from coordinator.repository.repository import Repository
from coordinator.repository.storage import LocalStore

if TYPE_CHECKING:
    from coordinator.config.settings import Settings

log = structlog.get_logger()

MAX_WAITING = 10_000  # Entries in memory for each store. Beyond this the oldest is dropped.

_RENEWAL = timedelta(days=7)  # An object of this age is written again, so that no lifecycle rule expires it.
_UPKEEP_INTERVAL = timedelta(hours=12)
_BACKOFF = Backoff(first=5.0, longest=300.0)
_BACKOFF_IF_REFUSED = Backoff(first=60.0, longest=3600.0)
_LOCK_RETRY_SECONDS = 0.05
# Each write sends a whole object, and a versioned bucket keeps each. So large objects are written less often.
_BYTES_PER_SECOND_OF_PAUSE = {False: 100_000, True: 1_000}  # By whether the store is shared.
_LONGEST_PAUSE = 3600.0


def writer_of(settings: "Settings") -> str:
    """Return the tag of the writer that has these settings. It does not depend on the state directory."""
    return tag(settings.node, settings.snapshot_directory)


class _Queue:
    """The entries that one store has not taken yet."""

    def __init__(self, store: Repository) -> None:
        self.store = store
        self.lines: deque[tuple[ObjectName, bytes]] = deque(maxlen=MAX_WAITING)
        self.wake = asyncio.Event()
        self.writing = asyncio.Lock()
        self.failures = 0
        self.size = 0  # Of the object that was written last.
        self.upkeep_done: datetime | None = None


class Ledger:
    """Takes entries at once, and writes them to every store later. `cluster` names the running cluster."""

    def __init__(
        self,
        settings: "Settings",
        stores: Iterable[Repository],
        cluster: Callable[[], Cluster] = Cluster,
        clock: Clock = SYSTEM_CLOCK,
        timeouts: Timeouts = TIMEOUTS,
    ) -> None:
        self._node, self._writer = settings.node, writer_of(settings)
        self._cluster, self._clock, self._timeouts = cluster, clock, timeouts
        self._queues = {store.name: _Queue(store) for store in stores}
        stores = (queue.store for queue in self._queues.values())
        self._local = next((store for store in stores if isinstance(store, LocalStore)), None)

    def add(self, entry: Entry) -> None:
        """Queue an entry for every store. It neither blocks nor raises."""
        time = entry.time or self._clock.now()
        filled = {"id": secrets.token_hex(6), "time": time, "node": entry.node or self._node}
        if not (entry.cluster_uid or entry.etcd_cluster_id):
            cluster = self._cluster()
            filled |= {"cluster_uid": cluster.uid, "etcd_cluster_id": cluster.etcd_id}
        entry = entry.model_copy(update=filled)
        name = ObjectName(month_of(time), self._writer, tag(entry.cluster_uid or entry.etcd_cluster_id))
        line = entry.encode()
        for queue in self._queues.values():
            queue.lines.append((name, line))
            queue.wake.set()

    async def run(
        self, store: StoreName, *, serving: bool, report: Callable[[str], None] = lambda _: None
    ) -> None:
        """Write one store's entries as they come, until cancelled. A failure is logged once, and retried.

        A service also begins with what the store has missed, and keeps its old objects from expiring.
        `report` gets each refusal, and "" after a success. It gets no outage, which the status shows anyway.
        """
        queue = self._queues[store]
        while True:
            if not (serving or queue.lines):
                await queue.wake.wait()
            if queue.store.shared or not serving:  # A round and its prune then make one write.
                await asyncio.sleep(self._timeouts.ledger_delay)
            queue.wake.clear()
            if error := await self._try(queue, upkeep=serving):
                if queue.failures == 1:
                    text = describe(error)
                    log.info("the ledger could not be written, and will be retried", store=store, error=text)
                if refused := isinstance(error, PermanentError | PermissionError):
                    report(describe(error))
                await asyncio.sleep((_BACKOFF_IF_REFUSED if refused else _BACKOFF).pause(queue.failures - 1))
                continue
            report("")
            pause = queue.size / _BYTES_PER_SECOND_OF_PAUSE[queue.store.shared]
            await asyncio.sleep(min(pause, _LONGEST_PAUSE))
            await wait_for_event(queue.wake, _UPKEEP_INTERVAL.total_seconds())

    async def flush(self, *, upkeep: bool = True) -> None:
        """Write all queued entries now, and give up on a store that takes long. It does not raise."""

        async def flush_one(queue: _Queue) -> None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._timeouts.ledger_flush):
                    if error := await self._try(queue, upkeep=upkeep):
                        text = describe(error)
                        log.debug("the ledger could not be written", store=queue.store.name, error=text)

        await asyncio.gather(*(flush_one(queue) for queue in self._queues.values() if queue.lines))

    async def _try(self, queue: _Queue, *, upkeep: bool) -> Exception | None:
        """Write a store's entries, and return what went wrong, if anything."""
        try:
            async with queue.writing:
                await self._write_queued(queue)
                done, now = queue.upkeep_done, self._clock.now()
                if upkeep and (queue.failures or not done or abs(now - done) >= _UPKEEP_INTERVAL):
                    await self._upkeep(queue.store)
                    queue.upkeep_done = now
        except (CoordinatorError, OSError) as error:
            queue.failures += 1
            return error
        queue.failures = 0
        return None

    async def _write_queued(self, queue: _Queue) -> None:
        by_name: dict[ObjectName, list[bytes]] = defaultdict(list)
        for name, line in queue.lines:
            by_name[name].append(line)

        async def write(name: ObjectName) -> None:
            lines = by_name[name]
            if queue.store is self._local:
                queue.size = await self._write_local(name, lines)
            else:
                queue.size = await self._write_remote(queue.store, name, lines)
            written = set(lines)
            queue.lines = deque((one for one in queue.lines if one[1] not in written), MAX_WAITING)

        await _for_each(by_name, write)

    async def _write_local(self, name: ObjectName, lines: list[bytes]) -> int:
        assert self._local
        path, disk = Path(self._local.backend.metadata_key(str(name))), self._local.disk
        while (size := await disk.run(extend_file, path, lines, partial(self._loss, name))) is None:
            await asyncio.sleep(_LOCK_RETRY_SECONDS)
        return size

    async def _write_remote(self, store: Repository, name: ObjectName, lines: list[bytes]) -> int:
        """Merge the lines and the disk's object into a remote's, until reading both again finds nothing new.

        So of several processes of this writer, the last to write also checks the result.
        """
        await self._settle_local()
        for _ in range(10):
            found = await store.blobs.get(str(name), MAX_STORED_BYTES)
            if found and not (found.content or found.etag):  # It is archived, and may hold anything.
                if not lines:
                    return 0
                raise PermanentError(
                    f"{store.blobs.location(str(name))} is archived, so nothing can be added to it",
                    "bring it back, and keep .metadata out of the rule that archives objects",
                )
            stored, on_disk = found.content if found else None, await self._on_disk(name)
            content = await in_thread(merge, stored, on_disk, lines, partial(self._loss, name))
            if content is None:
                return len(stored or b"")
            await store.blobs.write(str(name), content)
        raise TransientError(f"{store.blobs.location(str(name))} does not keep what is written to it")

    async def _settle_local(self) -> None:
        """Put the queued entries on the disk first, where the writer's other processes find them."""
        if self._local:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._timeouts.ledger_flush / 4):
                    queue = self._queues[self._local.name]
                    while queue.lines and queue.writing.locked():
                        await asyncio.sleep(_LOCK_RETRY_SECONDS / 5)

    async def _on_disk(self, name: ObjectName) -> bytes | None:
        """Read an object from the node's disk. A disk that fails or hangs holds up no remote."""
        with contextlib.suppress(CoordinatorError, OSError):  # A `TimeoutError` is an `OSError`.
            async with asyncio.timeout(self._timeouts.ledger_flush / 4):
                found = await self._local.blobs.get(str(name), MAX_STORED_BYTES) if self._local else None
                return found.content if found else None
        return None

    async def _upkeep(self, store: Repository) -> None:
        """Give a store what it has missed, renew its objects, and remove those of months long past."""
        there, here = await list_objects(store), {}
        if self._local and store is not self._local:
            with contextlib.suppress(CoordinatorError, OSError):
                here = await list_objects(self._local)
        kept = still_kept([*there, *here])

        async def keep_up(name: ObjectName) -> None:
            if name in kept:
                if name.writer == self._writer and name in here and here[name] != there.get(name):
                    await self._write_remote(store, name, [])
                if store.backend.remote and name in there:
                    await _renew(store, name)
            elif name in there and not store.config.append_only:
                await store.blobs.delete(str(name))

        await _for_each(sorted({*there, *here}, reverse=True), keep_up)

    def _loss(self, name: ObjectName, detail: str) -> bytes:
        detail = f"{name}: {detail}"
        entry = Entry(kind="loss", id=secrets.token_hex(6), time=self._clock.now(), detail=detail)
        return entry.encode()


async def _for_each(names: Iterable[ObjectName], work: Callable[[ObjectName], Awaitable[None]]) -> None:
    """Work on each object. A refusal may concern only one, so it is raised after the others are done."""
    refusal = None
    for name in names:
        try:
            await work(name)
        except PermanentError as error:
            refusal = refusal or error
    if refusal:
        raise refusal


async def _renew(store: Repository, name: ObjectName) -> None:
    found = await store.blobs.get(str(name), MAX_STORED_BYTES)
    if found and found.content and found.modified and store.now() - found.modified > _RENEWAL:
        await store.blobs.write(str(name), found.content)


async def record_entries(
    settings: "Settings", stores: Mapping[StoreName, Repository], entries: Sequence[Entry]
) -> None:
    """Write the entries of a command that needs only to read, such as `restore`. It is brief, and quiet.

    It creates no directory on a machine that has never saved a snapshot.
    """
    if not entries:
        return
    usable = [store for store in stores.values() if await _has_metadata(store)]
    ledger = Ledger(settings, usable)
    for entry in entries:
        ledger.add(entry)
    await ledger.flush(upkeep=False)


async def _has_metadata(store: Repository) -> bool:
    if not isinstance(store, LocalStore):
        return True
    with contextlib.suppress(OSError):
        return await store.disk.run_briefly(store.backend.metadata.is_dir)
    return False
