"""Work that was begun, written down so that it is finished or cleaned up after a failure or a crash.

Each intent is a file in the state directory. Whoever works on it holds its lock, and the kernel drops the
lock of a process that dies.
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
from pydantic import BaseModel

from coordinator.model.errors import PermanentError, describe
from coordinator.model.names import StoreKind, snapshot_of
from coordinator.runtime.files import make_private_directory, sync_directory
from coordinator.runtime.threads import in_thread

log = structlog.get_logger()

_BEING_WRITTEN_SECONDS = 60


class Task(BaseModel):
    version: int = 1
    round: str = ""  # For a save, its round. A removal has none.
    names: dict[StoreKind, list[str]] = {}


class Intent:
    def __init__(self, path: Path, task: Task) -> None:
        self.task = task
        self.done = False  # Set it, and the file goes when the intent is let go.
        self._path = path
        self._descriptor: int | None = None

    @property
    def began(self) -> datetime:
        nanoseconds = self._path.name.partition("-")[0]
        return datetime.fromtimestamp(int(nanoseconds[:10]) if nanoseconds.isdecimal() else 0, UTC)

    def name_in(self, store: StoreKind) -> str:
        return self.task.names[store][0]

    async def rename(self, store: StoreKind, name: str) -> None:
        self.task.names[store] = [name]
        with contextlib.suppress(OSError):
            await in_thread(self._append)

    async def withdrawn(self) -> datetime | None:
        """When the snapshot was deleted on purpose, if it was."""
        if self._descriptor is not None:
            with contextlib.suppress(FileNotFoundError):
                return datetime.fromtimestamp((await in_thread(_mark_of(self._path).stat)).st_mtime, UTC)
        return None

    def _create(self) -> None:
        make_private_directory(self._path.parent)
        self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)
        self._append()
        sync_directory(self._path.parent)

    def _adopt(self) -> bool:
        try:
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_APPEND)
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            status = os.fstat(self._descriptor)
        except OSError:
            return False
        if status.st_nlink and (task := _read(self._path)):
            self.task = task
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
                    self._path.unlink()
                    _mark_of(self._path).unlink()
            os.close(self._descriptor)


class Intents:
    def __init__(self, state_directory: Path) -> None:
        self.left_open = asyncio.Event()
        self._directory = state_directory / "pending"

    @contextlib.asynccontextmanager
    async def begin(self, task: Task) -> AsyncIterator[Intent]:
        intent = Intent(self._directory / f"{time.time_ns()}-{secrets.token_hex(4)}.json", task)
        try:
            try:
                await in_thread(intent._create)
            except OSError as error:  # A full disk must not stop the pruning that would free it.
                log.warning(
                    "cannot note down work in the state directory, so it would not be resumed",
                    error=describe(error),
                )
            yield intent
        finally:
            await in_thread(intent._let_go)
            if not intent.done:
                self.left_open.set()

    async def paths(self) -> list[Path]:
        """Newest first."""
        return await in_thread(lambda: sorted(self._directory.glob("*.json"), reverse=True))

    async def sweep(self) -> None:
        """Remove the marks of intents that are gone."""

        def remove() -> None:
            for mark in self._directory.glob("*.withdrawn"):
                with contextlib.suppress(OSError):
                    if not mark.with_suffix(".json").exists():
                        mark.unlink()

        await in_thread(remove)

    @contextlib.asynccontextmanager
    async def adopt(self, path: Path) -> AsyncIterator[Intent | None]:
        """None if somebody is at work on it, or has finished it."""
        intent = Intent(path, Task())
        try:
            yield intent if await in_thread(intent._adopt) else None
        finally:
            await in_thread(intent._let_go)

    async def withdraw(self, snapshot: str) -> bool:
        """Call off a snapshot's upload, running or waiting. False if it has none."""

        def mark(path: Path) -> bool:
            task = _read(path) or Task()
            concerned = (snapshot_of(name) == snapshot for group in task.names.values() for name in group)
            if not (task.round and "s3" in task.names and any(concerned)) or _mark_of(path).exists():
                return False
            _mark_of(path).touch(0o600)
            return True

        try:
            return any([await in_thread(mark, path) for path in await self.paths()])
        except OSError as error:
            raise PermanentError(
                f"cannot call off the upload of {snapshot} in {self._directory}: {describe(error)}; "
                "make it writable"
            ) from None


def _mark_of(path: Path) -> Path:
    return path.with_suffix(".withdrawn")


def _read(path: Path) -> Task | None:
    with contextlib.suppress(OSError):
        for line in reversed(path.read_bytes().splitlines()):
            with contextlib.suppress(ValueError):
                return Task.model_validate_json(line)
    return None
