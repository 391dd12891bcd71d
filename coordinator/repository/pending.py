"""Work that was begun, written down so that it is finished or cleaned up after a failure or a crash.

Each intent is a file in the state directory. Whoever works on it holds its lock, and the kernel drops the
lock of a process that dies. Others leave marks beside it. A full or hung state directory stops no work.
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
from pydantic import AwareDatetime, BaseModel

from coordinator.config.repositories import StoreName
from coordinator.core.disks import Disk, OpenFile, disk_at
from coordinator.core.errors import CoordinatorError, PermanentError, describe
from coordinator.core.files import make_private_directory, sync_directory
from coordinator.core.names import snapshot_of
from coordinator.core.threads import checkpoint
from coordinator.repository.copies import Copy
from coordinator.repository.note_types import SnapshotId
from coordinator.repository.sidecars import NAMESPACE
from coordinator.repository.storage import LocalStore

log = structlog.get_logger()

_BEING_WRITTEN_SECONDS = 60
_WITHDRAWN, _REMOVED = ".withdrawn", ".removed"
_LOCK_TRIES, _LOCK_PAUSE = 3, 0.01  # `Intents.uploads` takes each lock for an instant.


class Task(BaseModel):
    version: int = 1
    round: str = ""  # For a save, its round. A removal has none.
    names: dict[StoreName, list[str]] = {}
    directory_inode: int = 0  # Of the snapshot directory. Another volume at the same path has another.
    origin: dict[str, str] = {}  # Our keys of the local copy's sidecar, once that copy has been seen.
    missing_since: AwareDatetime | None = None
    given_up: bool = False

    @property
    def is_upload(self) -> bool:
        """Whether this is a save to both stores, whose local copy can be uploaded late."""
        return bool(self.round and self.names.get("local") and self.names.get("s3"))

    def remember(self, copy: Copy) -> None:
        """Record the local copy, so that its absence is noticed and its upload needs no sidecar."""
        self.origin = {key: value for key, value in copy.metadata.items() if key.startswith(NAMESPACE)}
        self.missing_since = None

    def was_saved_as(self, copy: Copy) -> bool:
        """Whether a local copy is this save's. One that died early may have lost its name to another."""
        return copy.name in self.names.get("local", ()) and bool(
            copy.origin and copy.origin.round == self.round
        )


class Mark(BaseModel):
    """Says that an upload was called off, or that its local copy was removed."""

    version: int = 1
    snapshot: SnapshotId | None = None
    reason: str = ""
    origin: dict[str, str] = {}


class Intent:
    def __init__(self, path: Path, task: Task, disk: Disk | None = None) -> None:
        self.task = task
        self.path = path
        self.done = False  # Set it, and the file goes when the intent is let go.
        self._disk = disk or disk_at(path.parent.parent)
        self._file = OpenFile(self._disk)
        self._descriptor: int | None = None
        self._on_disk = False

    @property
    def began(self) -> datetime:
        nanoseconds = self.path.name.partition("-")[0]
        return datetime.fromtimestamp(int(nanoseconds[:10]) if nanoseconds.isdecimal() else 0, UTC)

    def name_in(self, store: StoreName) -> str:
        return self.task.names[store][0]

    async def rename(self, store: StoreName, name: str) -> None:
        self.task.names[store] = [name]
        await self.write()

    async def write(self) -> None:
        """Write down the changed task, if the state directory allows it."""
        if self._on_disk:
            with contextlib.suppress(OSError):
                await self._file.run(self._append)

    async def withdrawn(self) -> datetime | None:
        """When the snapshot was deleted on purpose, if it was."""
        if self._on_disk:
            with contextlib.suppress(OSError):
                status = await self._disk.run_briefly(self.path.with_suffix(_WITHDRAWN).stat)
                return datetime.fromtimestamp(status.st_mtime, UTC)
        return None

    async def withdrawal(self) -> Mark | None:
        return await self._disk.run(_read_mark, self.path.with_suffix(_WITHDRAWN))

    async def removal(self) -> Mark | None:
        """Why the local copy was removed before its upload, if it was."""
        return await self._disk.run(_read_mark, self.path.with_suffix(_REMOVED))

    def _create(self) -> None:
        self._descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)
        self._append()
        sync_directory(self.path.parent)

    def _adopt(self) -> bool:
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
        """The last whole line counts, so a write that is cut short harms nothing."""
        if self._descriptor is not None:
            os.write(self._descriptor, b"\n" + self.task.model_dump_json().encode())
            os.fdatasync(self._descriptor)

    def _let_go(self) -> None:
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                if self.done:
                    for suffix in (".json", _WITHDRAWN, _REMOVED):
                        self.path.with_suffix(suffix).unlink(missing_ok=True)
            os.close(self._descriptor)


class Intents:
    def __init__(self, state_directory: Path) -> None:
        self.left_open = asyncio.Event()
        self.state_directory = state_directory
        self.local: LocalStore | None = None  # If set, intents record what they can of their local copies.
        self._directory = state_directory / "pending"
        self._disk = disk_at(state_directory)

    @contextlib.asynccontextmanager
    async def begin(self, task: Task) -> AsyncIterator[Intent]:
        intent = Intent(self._directory / f"{time.time_ns()}-{secrets.token_hex(4)}.json", task, self._disk)
        try:
            if self.local and "local" in task.names:
                task.directory_inode = await directory_inode(self.local)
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
                await intent._file.close(intent._let_go)
                if not intent.done:
                    self.left_open.set()

    async def _record_origin(self, intent: Intent) -> None:
        with contextlib.suppress(CoordinatorError):
            copy = await self.local.stat(intent.name_in("local")) if self.local else None
            if copy and intent.task.was_saved_as(copy):
                intent.task.remember(copy)
                await intent.write()

    async def paths(self) -> list[Path]:
        """Newest first."""
        return await self._disk.run(self._paths)

    def _paths(self) -> list[Path]:
        return sorted(self._directory.glob("*.json"), reverse=True)

    async def uploads(self) -> list[tuple[Intent, bool]]:
        """The unfinished saves to both stores, only to be read, each with whether its save still runs."""

        def read_all() -> list[tuple[Intent, bool]]:
            found = []
            for path in self._paths():
                checkpoint()
                if (task := _read(path)) and task.is_upload:
                    intent = Intent(path, task, self._disk)
                    intent._on_disk = True
                    found.append((intent, not (task.origin or task.missing_since) and _is_locked(path)))
            return found

        return await self._disk.run_briefly(read_all)

    async def sweep(self) -> None:
        """Remove the marks of intents that are gone."""

        def remove() -> None:
            for suffix in (_WITHDRAWN, _REMOVED):
                for mark in self._directory.glob(f"*{suffix}"):
                    with contextlib.suppress(OSError):
                        if not mark.with_suffix(".json").exists():
                            mark.unlink()

        await self._disk.run(remove)

    @contextlib.asynccontextmanager
    async def adopt(self, path: Path) -> AsyncIterator[Intent | None]:
        """None if somebody is at work on it, or has finished it."""
        intent = Intent(path, Task(), self._disk)
        try:
            yield intent if await intent._file.run(intent._adopt) else None
        finally:
            await intent._file.close(intent._let_go)

    async def withdraw(self, snapshot: str, known_as: SnapshotId | None = None) -> bool:
        """Call off a snapshot's upload, running or waiting. False if it has none."""

        def mark(path: Path) -> bool:
            task, target = _read(path) or Task(), path.with_suffix(_WITHDRAWN)
            concerned = (snapshot_of(name) == snapshot for group in task.names.values() for name in group)
            if not (task.round and "s3" in task.names and any(concerned)) or target.exists():
                return False
            if known_as and known_as.round not in ("", task.round):
                return False
            _write_mark(target, Mark(snapshot=known_as))
            return True

        try:
            return any([await self._disk.run(mark, path) for path in await self.paths()])
        except OSError as error:
            raise PermanentError(
                f"cannot call off the upload of {snapshot} in {self._directory}: {describe(error)}",
                "make it writable",
            ) from None

    async def mark_removed(self, intent: Intent, copy: Copy, reason: str) -> None:
        """Tell whoever takes the upload up that its local copy was removed, and why."""
        mark = Mark(reason=reason, origin=copy.origin.to_metadata() if copy.origin else {})
        with contextlib.suppress(OSError):  # They also notice that the copy is gone.
            await self._disk.run_briefly(_write_mark, intent.path.with_suffix(_REMOVED), mark)
        self.left_open.set()


async def directory_inode(local: LocalStore) -> int:
    """The inode of the snapshot directory, or 0 if it is absent or does not answer."""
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
    """An empty file counts too, and fits on a full disk."""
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
