"""The pending records: saves and deletes that were begun, so that a failure or a crash does not lose them.

Each record is a file in `pending/` in the state directory. `Task` is its content, `Intent` an open record,
and `Intents` the directory. A save writes one record for each remote store. `backup.replication` finishes the
records that are left open.

Whoever works on a record holds its file lock, which the kernel releases if the process dies. Other processes
do not change the file; they leave a `Mark` beside it. A full or hung state directory stops no work.
"""

import asyncio
import contextlib
import fcntl
import os
import secrets
import time
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from pathlib import Path

import structlog

from coordinator.config.repositories import StoreName
from coordinator.core.disks import Disk, OpenFile, disk_at
from coordinator.core.errors import CoordinatorError, PermanentError, describe
from coordinator.core.files import make_private_directory, sync_directory
from coordinator.core.threads import checkpoint
from coordinator.repository.copies import Copy
from coordinator.repository.note_types import SnapshotId
from coordinator.repository.pending_records import Mark, Task
from coordinator.repository.storage import LocalStore

log = structlog.get_logger()

_BEING_WRITTEN_SECONDS = 60
_WITHDRAWN, _REMOVED = ".withdrawn", ".removed"
_LOCK_TRIES, _LOCK_PAUSE = 3, 0.01  # `Intents.records` takes each lock for an instant.


class Intent:
    """An open pending record. Get one from `Intents.begin` or `Intents.adopt`, which hold its lock."""

    def __init__(self, path: Path, task: Task, disk: Disk | None = None) -> None:
        self.task = task
        self.path = path
        self.done = False  # If set, the file is removed when the record is closed.
        self._disk = disk or disk_at(path.parent.parent)
        self._file = OpenFile(self._disk)
        self._descriptor: int | None = None
        self._on_disk = False

    @property
    def began(self) -> datetime:
        """When the work began, from the file's name."""
        nanoseconds = self.path.name.partition("-")[0]
        return datetime.fromtimestamp(int(nanoseconds[:10]) if nanoseconds.isdecimal() else 0, UTC)

    def name_in(self, store: StoreName) -> str:
        return self.task.names[store][0]

    async def rename(self, store: StoreName, name: str) -> None:
        """Record that the copy in a store gets another name."""
        self.task.names[store] = [name]
        await self.write()

    async def write(self) -> None:
        """Save the changed `task` to this pending record's file. A disk error is ignored."""
        if self._on_disk:
            with contextlib.suppress(OSError):
                await self._file.run(self._append)

    async def withdrawn(self) -> datetime | None:
        """Return when the upload was called off by a delete, or None if it was not."""
        if self._on_disk:
            with contextlib.suppress(OSError):
                status = await self._disk.run_briefly(self.path.with_suffix(_WITHDRAWN).stat)
                return datetime.fromtimestamp(status.st_mtime, UTC)
        return None

    async def withdrawal(self) -> Mark | None:
        """Read the file that a `delete` leaves beside this record to cancel its upload, if there is one."""
        return await self._disk.run(_read_mark, self.path.with_suffix(_WITHDRAWN))

    async def removal(self) -> Mark | None:
        """Return the mark that says why the local copy was removed before its upload, if it was."""
        return await self._disk.run(_read_mark, self.path.with_suffix(_REMOVED))

    def _create(self) -> None:
        self._descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)
        self._append()
        sync_directory(self.path.parent)

    def _adopt(self) -> bool:
        """Lock and read this pending record's file, and return whether that worked.

        If the file is locked but cannot be parsed, `done` is set so that it is discarded, unless it is so new
        that its writer may not have finished.
        """
        try:
            self._descriptor = os.open(self.path, os.O_RDWR | os.O_APPEND)
            if not _lock(self._descriptor, fcntl.LOCK_EX, _LOCK_TRIES):
                return False
            status = os.fstat(self._descriptor)
        except OSError:
            return False
        if status.st_nlink and (task := _read(self.path)):
            self.task, self._on_disk = task, True
            return True
        self.done = abs(time.time() - status.st_mtime) > _BEING_WRITTEN_SECONDS
        return False

    def _append(self) -> None:
        """Append the task as a line. The last whole line counts, so a partial write harms nothing."""
        if self._descriptor is not None:
            os.write(self._descriptor, b"\n" + self.task.model_dump_json().encode())
            os.fdatasync(self._descriptor)

    def _close(self) -> None:
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                if self.done:
                    for suffix in (".json", _WITHDRAWN, _REMOVED):
                        self.path.with_suffix(suffix).unlink(missing_ok=True)
            os.close(self._descriptor)


class Intents:
    """The directory of pending records, which all processes with this state directory share."""

    def __init__(self, state_directory: Path, local: LocalStore | None = None) -> None:
        """Use the directory `pending/` in `state_directory`.

        If the `local` store is given, a save's pending record also stores the snapshot directory's inode and
        the local copy's origin. They let a later retry notice that the copy or its volume has gone.
        """
        self.state_directory = state_directory
        self._local = local
        self._watchers: list[asyncio.Event] = []
        self._directory = state_directory / "pending"
        self._disk = disk_at(state_directory)

    def watch(self) -> asyncio.Event:
        """Return a new event, which is set whenever this process releases an unfinished pending record."""
        self._watchers.append(asyncio.Event())
        return self._watchers[-1]

    def _notify_watchers(self) -> None:
        for event in self._watchers:
            event.set()

    @contextlib.asynccontextmanager
    async def begin(self, task: Task) -> AsyncIterator[Intent]:
        """Write a record, and hold its lock for the block. It stays afterwards unless `done` was set."""
        intent = Intent(self._directory / f"{time.time_ns()}-{secrets.token_hex(4)}.json", task, self._disk)
        try:
            if self._local and task.local_names:
                task.directory_inode = await directory_inode(self._local)
            try:
                await self._disk.run_briefly(make_private_directory, self._directory)
                await intent._file.run(intent._create)
                intent._on_disk = True
            except OSError as error:  # A full disk must not stop the pruning that would free it.
                log.warning(
                    "cannot note down work in the state directory, so it would not be resumed",
                    error=describe(error),
                )
            yield intent
        finally:
            try:
                if task.is_upload and not intent.done:
                    await self._record_origin(intent)
            finally:
                await intent._file.close(intent._close)
                if not intent.done:
                    self._notify_watchers()

    async def _record_origin(self, intent: Intent) -> None:
        with contextlib.suppress(CoordinatorError):
            copy = await self._local.stat(intent.task.local_names[0]) if self._local else None
            if copy and intent.task.was_saved_as(copy):
                intent.task.remember(copy)
                await intent.write()

    async def paths(self) -> list[Path]:
        """Return the files of all records, newest first."""
        return await self._disk.run(self._paths)

    def _paths(self) -> list[Path]:
        return sorted(self._directory.glob("*.json"), reverse=True)

    async def uploads(self) -> list[tuple[Intent, bool]]:
        """Like `records`, but return only the pending records for uploads of a local copy."""
        return [(intent, is_running) for intent, is_running in await self.records() if intent.task.is_upload]

    async def records(self) -> list[tuple[Intent, bool]]:
        """Return all pending records, newest first, each with whether its first upload is still running.

        The records are not locked, so the caller must not change them. An unreadable one has an empty
        task.
        """

        def read_all() -> list[tuple[Intent, bool]]:
            found = []
            for path in self._paths():
                checkpoint()
                intent = Intent(path, task := _read(path) or Task(), self._disk)
                intent._on_disk = True
                # A retry holds the lock too, but by then the record has one of these two fields.
                is_first_try = task.is_upload and not (task.origin or task.missing_since)
                found.append((intent, is_first_try and _is_locked(path)))
            return found

        return await self._disk.run_briefly(read_all)

    async def sweep(self) -> None:
        """Remove the `Mark` files whose pending record no longer exists."""

        def remove() -> None:
            for suffix in (_WITHDRAWN, _REMOVED):
                for mark in self._directory.glob(f"*{suffix}"):
                    with contextlib.suppress(OSError):
                        if not mark.with_suffix(".json").exists():
                            mark.unlink()

        await self._disk.run(remove)

    @contextlib.asynccontextmanager
    async def adopt(self, path: Path) -> AsyncIterator[Intent | None]:
        """Lock a record for the block, to finish it. Yields None if it is in use or already finished."""
        intent = Intent(path, Task(), self._disk)
        try:
            yield intent if await intent._file.run(intent._adopt) else None
        finally:
            await intent._file.close(intent._close)

    async def withdraw(
        self, snapshot: str, known_as: SnapshotId | None = None, only: StoreName | None = None
    ) -> bool:
        """Call off a snapshot's running or waiting uploads, and return whether it had any.

        `known_as` tells the snapshot from others of the same name. `only` limits this to one remote.
        """

        def mark(path: Path) -> bool:
            task, target = _read(path) or Task(), path.with_suffix(_WITHDRAWN)
            if not (task.round and task.remote and task.mentions(snapshot)) or target.exists():
                return False
            if (known_as and known_as.round not in ("", task.round)) or only not in (None, task.remote):
                return False
            _write_mark(target, Mark(snapshot=known_as))
            return True

        try:
            return any([await self._disk.run(mark, path) for path in await self.paths()])
        except OSError as error:
            raise PermanentError(
                f"cannot call off the upload of {snapshot} in {self._directory}: {describe(error)}",
                "make it writable",
            ) from error

    async def mark_removed(self, intent: Intent, copy: Copy, reason: str) -> None:
        """Leave a mark that the local copy of an upload was removed, and why."""
        mark = Mark(reason=reason, origin=copy.origin.to_metadata() if copy.origin else {})
        with contextlib.suppress(OSError):  # Replication notices the missing copy without the mark too.
            await self._disk.run_briefly(_write_mark, intent.path.with_suffix(_REMOVED), mark)
        self._notify_watchers()


async def directory_inode(local: LocalStore) -> int:
    """Return the inode of the snapshot directory, or 0 if it is absent or does not answer."""
    with contextlib.suppress(OSError):
        return (await local.disk.run_briefly(os.stat, local.directory)).st_ino
    return 0


def _lock(descriptor: int, kind: int, tries: int = 1) -> bool:
    for tried in range(tries):
        time.sleep(_LOCK_PAUSE if tried else 0)
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
            return True
    return False


def _is_locked(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return not _lock(file.fileno(), fcntl.LOCK_SH)
    return True


def _write_mark(path: Path, mark: Mark) -> None:
    """Write a `Mark` file, creating it empty first.

    On a full disk the content may not fit, but an empty file still counts as a mark.
    """
    path.touch(0o600)
    with contextlib.suppress(OSError):
        path.write_text(mark.model_dump_json())


def _read_mark(path: Path) -> Mark | None:
    try:
        return Mark.model_validate_json(path.read_bytes())
    except ValueError:
        return Mark()
    except OSError:
        return None


def _read(path: Path) -> Task | None:
    with contextlib.suppress(OSError):
        for line in reversed(path.read_bytes().splitlines()):
            with contextlib.suppress(ValueError):
                return Task.model_validate_json(line)
    return None
