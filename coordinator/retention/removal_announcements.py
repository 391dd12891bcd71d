"""Lets a hold win a race with a removal, although processes on different machines share no lock.

An *announcement* is a `Removal` note in the store, which lists the snapshots that a prune or delete is about
to remove. The remover writes that note, then reads the holds, then deletes the copies, and then deletes the
note. Whoever sets a hold writes the hold, then waits until no announcement names the copy, and then checks
that the copy still exists. Each writes before it reads, so either the remover sees the hold, or the holder
sees what the remover did.

If the local disk has no room for the note, the remover locks the snapshot directory instead. A lock needs no
space, and the kernel drops it when its process dies.
"""

import asyncio
import contextlib
import fcntl
import itertools
import os
import secrets
import time
from collections.abc import AsyncIterator, Collection, Iterable, Iterator
from datetime import datetime, timedelta
from pathlib import Path

import structlog

from coordinator.core.backoff import Backoff
from coordinator.core.disks import disk_at
from coordinator.core.errors import CoordinatorError, PermanentError, TransientError
from coordinator.core.names import snapshot_of
from coordinator.core.times import format_time
from coordinator.repository.note_types import Removal
from coordinator.repository.repository import Repository

log = structlog.get_logger()

WAIT_SECONDS = 20.0  # How long a hold waits for a running removal.
_START_SECONDS = 60.0  # No delete starts later than this after its announcement.
# How long an announcement lasts if its remover dies. In a shared store, a delete's three attempts take under
# four minutes, and S3 accepts a signed request for 15 more.
_SHARED_LIFETIME, _LOCAL_LIFETIME = timedelta(minutes=20), timedelta(minutes=3)
_CLEANUP_SECONDS = 5.0
_POLLING = Backoff(0.05, 1.0)


class Announcement:
    """Deletes the copies that one `Removal` note lists, and tracks the deletes whose outcome is unknown.

    The note expires in case its writer dies. So a delete may only start within `_START_SECONDS` of writing
    it, or it could take effect after new holds have stopped waiting for it.
    """

    def __init__(self) -> None:
        self.in_doubt: set[str] = set()  # The snapshots whose delete was sent and not answered.
        self._began = time.time(), time.monotonic()

    @property
    def allows_more(self) -> bool:
        """Whether there is time to check and delete another copy."""
        return self._age < _START_SECONDS / 2

    @property
    def _age(self) -> float:
        """The seconds since the announcement began, by the wall or the monotonic clock, whichever says more.

        The monotonic clock stops while the machine is suspended, and the wall clock can be set back.
        """
        wall, steady = self._began
        return max(time.time() - wall, time.monotonic() - steady)

    async def delete(self, store: Repository, name: str) -> None:
        """Delete a copy from the store. Raises `TransientError` if the announcement is too old for that.

        After a timeout, a cancellation or any other error but a `PermanentError`, the store may still carry
        out the request. The name then stays in `in_doubt`, so that it remains listed in the `Removal` note.
        """
        if self._age >= _START_SECONDS:
            raise TransientError(
                f"cannot delete {store.location(name)}: the checks before it took too long", "try again"
            )
        self.in_doubt.add(snapshot_of(name))
        try:
            await store.delete(name)
        except PermanentError:
            self.in_doubt.discard(snapshot_of(name))
            raise
        self.in_doubt.discard(snapshot_of(name))


class Announcer:
    """Writes a `Removal` note before copies are deleted, and clears it afterwards.

    The note tells a process that is setting a hold on one of those copies to wait for the outcome.
    """

    def __init__(self) -> None:
        # By store, the notes that we may not delete. They are used again, or each prune would leave one more.
        self._spare_labels: dict[str, list[str]] = {}

    @contextlib.asynccontextmanager
    async def announce(self, store: Repository, names: Iterable[str]) -> AsyncIterator[Announcement]:
        """Keep a `Removal` note for `names` in the store while the block runs, and yield its `Announcement`.

        Raises `TransientError` if the store is down. If the store refuses the note, as when it is full, the
        block runs anyway: with a lock on the directory for a local store, and with only a warning for
        another.
        """
        spare, announcement = self._spare_labels.setdefault(store.name, []), Announcement()
        label = spare.pop() if spare else secrets.token_hex(8)
        until = store.now() + (_SHARED_LIFETIME if store.shared else _LOCAL_LIFETIME)
        note = Removal(names=sorted(set(map(snapshot_of, names))), until=until)
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._end, store, label, note, announcement)
            try:
                await store.notes.put(label, note)
            except PermanentError as error:  # A full store must not stop the removal that would free it.
                stack.pop_all()
                if directory := store.directory:
                    await stack.enter_async_context(disk_at(directory).open(lambda: _locked(directory)))
                else:
                    log.warning(
                        "a removal cannot be announced, so a hold that is set during it may come too late",
                        error=str(error),
                    )
            yield announcement

    async def _end(self, store: Repository, label: str, note: Removal, announcement: Announcement) -> None:
        """Delete the `Removal` note that announced a removal, or cut it down to the deletes still in doubt.

        A delete request that got no answer may still reach the store and remove the copy later. Those names
        stay in the note until it expires, so that no hold on them is confirmed meanwhile.

        If the credentials may not delete the note, it is emptied and its `label` is reused for the next
        removal. Any other failure is only logged, since the note expires anyway.
        """
        rest = note.model_copy(update={"names": tuple(sorted(announcement.in_doubt))})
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
    """Wait until no prune or delete that began before this call can still remove the named copies.

    Call it after writing the holds: a removal that begins later sees them, and need not be waited for. Raises
    `TransientError` if an earlier one has not ended within `WAIT_SECONDS`.
    """
    wanted, deadline = set(map(snapshot_of, names)), time.monotonic() + WAIT_SECONDS
    running: set[tuple[str, datetime | None]] | None = None
    for attempt in itertools.count():
        announced = {
            (label, note.until)
            for label, note in (await store.notes.all(Removal)).items()
            if note.applies(store.now()) and not wanted.isdisjoint(note.names)
        }
        # A removal that was announced after the first look has seen the holds.
        running = announced if running is None else running & announced
        locked = store.directory is not None and await _is_locked(store.directory)
        if not (running or locked):
            return
        if time.monotonic() >= deadline:
            ends = [until for _, until in running if until]
            latest = f", at the latest after {format_time(max(ends))}" if ends else ""
            raise TransientError(
                "a prune or delete has begun to remove it and has not finished, so the copy may still go",
                f"try again{latest}",
            )
        await asyncio.sleep(_POLLING.pause(attempt))


async def sweep_announcements(store: Repository) -> None:
    """Remove the announcements that have expired, or that a wrong clock dated far ahead."""
    for label, note in (await store.notes.all(Removal)).items():
        now = store.now()
        if note.until is None or not now < note.until < now + timedelta(days=1):
            await store.notes.delete(Removal, label)


@contextlib.contextmanager
def _locked(directory: Path) -> Iterator[None]:
    """Hold a shared `flock` on the directory, to signal a running removal when no note can be written.

    Several removers can hold it at once. If the lock cannot be taken, the block runs without it.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            fcntl.flock(stack.enter_context(_opened(directory)), fcntl.LOCK_SH)
        yield


async def _is_locked(directory: Path) -> bool:
    """Whether any remover has locked the directory."""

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
