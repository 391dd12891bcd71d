"""Lets a hold win over a removal, although processes on different machines share no lock.

A remover announces the names in a note, then reads the holds, then deletes, and then ends the announcement.
A holder writes its hold, then waits until no announcement names its copy, and then looks at the copy. Each
writes before it reads, so either the remover sees the hold, or the holder sees what the remover did.
"""

import asyncio
import contextlib
import fcntl
import os
import secrets
import time
from collections.abc import AsyncIterator, Collection, Iterable, Iterator
from datetime import datetime, timedelta
from pathlib import Path

import structlog

from coordinator.core.disks import disk_at
from coordinator.core.errors import CoordinatorError, PermanentError, TransientError
from coordinator.core.names import snapshot_of
from coordinator.core.times import format_time
from coordinator.repository.local_store import LocalStore
from coordinator.repository.note_types import Removal
from coordinator.repository.repository import Repository
from coordinator.retention import removal_announcements

log = structlog.get_logger()

WAIT_SECONDS = 20.0
_START_SECONDS = 60.0  # No delete starts later than this after its announcement.
# A delete's three attempts take under four minutes, and S3 accepts a signed request for 15 more.
_LIFETIME = {"s3": timedelta(minutes=20), "local": timedelta(minutes=3)}
_CLEANUP_SECONDS = 5.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0


class Announcement:
    def __init__(self) -> None:
        self._in_doubt: set[str] = set()
        self._began = time.time(), time.monotonic()

    @property
    def allows_more(self) -> bool:
        """Whether there is time to check and delete another copy."""
        return self._age < _START_SECONDS / 2

    @property
    def _age(self) -> float:
        """In seconds. Only the wall clock counts the time in which a machine sleeps."""
        wall, steady = self._began
        return max(time.time() - wall, time.monotonic() - steady)

    async def delete(self, store: Repository, name: str) -> None:
        """Delete a copy. Without a definite answer it stays announced, as the request may still arrive."""
        if self._age >= _START_SECONDS:
            raise TransientError(
                f"cannot delete {store.location(name)}: the checks before it took too long", "try again"
            )
        self._in_doubt.add(snapshot_of(name))
        try:
            await store.delete(name)
        except PermanentError:
            self._in_doubt.discard(snapshot_of(name))
            raise
        self._in_doubt.discard(snapshot_of(name))


class Announcer:
    def __init__(self) -> None:
        # Notes that this key may not delete. They are used again, or each prune would leave one more.
        self._spare_labels: dict[str, list[str]] = {"local": [], "s3": []}

    @contextlib.asynccontextmanager
    async def announce(self, store: Repository, names: Iterable[str]) -> AsyncIterator[Announcement]:
        """Announce a removal for the length of the block. Raises `TransientError` if the store is down."""
        spare, announcement = self._spare_labels[store.name], Announcement()
        label = spare.pop() if spare else secrets.token_hex(8)
        note = Removal(names=sorted(set(map(snapshot_of, names))), until=store.now() + _LIFETIME[store.name])
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._end, store, label, note, announcement)
            try:
                await store.notes.put(label, note)
            except PermanentError as error:  # A full store must not stop the removal that would free it.
                stack.pop_all()
                if isinstance(store, LocalStore):
                    await stack.enter_async_context(removal_announcements.shared(store.directory))
                else:
                    log.warning(
                        "a removal cannot be announced, so a hold that is set during it may come too late",
                        error=str(error),
                    )
            yield announcement

    async def _end(self, store: Repository, label: str, note: Removal, announcement: Announcement) -> None:
        rest = note.model_copy(update={"names": tuple(sorted(announcement._in_doubt))})
        try:
            async with asyncio.timeout(_CLEANUP_SECONDS):
                if not rest.names:
                    with contextlib.suppress(PermanentError):
                        return await store.notes.delete(Removal, label)
                await store.notes.put(label, rest)
                if not rest.names:
                    self._spare_labels[store.name].append(label)
        except (CoordinatorError, TimeoutError):
            log.info("the announcement of a removal stays until it expires", store=store.name)


async def wait_for_removals(store: Repository, names: Collection[str]) -> None:
    """Wait until no removal that began before this call can still take one of these copies.

    Call it after writing the holds. Raises `TransientError` if such a removal does not end.
    """
    wanted, deadline = set(map(snapshot_of, names)), time.monotonic() + WAIT_SECONDS
    pause = _FIRST_PAUSE
    running: set[tuple[str, datetime | None]] | None = None
    while True:
        announced = {
            (label, note.until)
            for label, note in (await store.notes.all(Removal)).items()
            if note.applies(store.now()) and not wanted.isdisjoint(note.names)
        }
        # A removal that was announced after the first look has seen the holds.
        running = announced if running is None else running & announced
        locked = isinstance(store, LocalStore) and await removal_announcements.is_taken(store.directory)
        if not (running or locked):
            return
        if time.monotonic() >= deadline:
            ends = [until for _, until in running if until]
            latest = f", at the latest after {format_time(max(ends))}" if ends else ""
            raise TransientError(
                "a prune or delete has begun to remove it and has not finished, so the copy may still go",
                f"try again{latest}",
            )
        await asyncio.sleep(pause)
        pause = min(_LONGEST_PAUSE, pause * 2)


async def sweep_announcements(store: Repository) -> None:
    """Remove the announcements that have expired, or that a wrong clock dated far ahead."""
    for label, note in (await store.notes.all(Removal)).items():
        now = store.now()
        if note.until is None or not now < note.until < now + timedelta(days=1):
            await store.notes.delete(Removal, label)


@contextlib.asynccontextmanager
async def shared(directory: Path) -> AsyncIterator[None]:
    """Hold the lock together with other removers. A directory that cannot be locked stops no removal."""

    @contextlib.contextmanager
    def locked() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                fcntl.flock(stack.enter_context(_opened(directory)), fcntl.LOCK_SH)
            yield

    async with disk_at(directory).open(locked):
        yield


async def is_taken(directory: Path) -> bool:
    def probe() -> bool:
        try:
            with _opened(directory) as descriptor:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    return await disk_at(directory).run(probe)


@contextlib.contextmanager
def _opened(directory: Path) -> Iterator[int]:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
