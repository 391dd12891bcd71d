"""Keeps the notifications' state in the state directory, so that a restart repeats and loses nothing."""

import asyncio
from pathlib import Path

import structlog

from coordinator.core.disks import disk_at
from coordinator.core.errors import CoordinatorError, describe
from coordinator.core.files import write_file
from coordinator.core.scheduler import Clock
from coordinator.status.notifications.models import State

log = structlog.get_logger()


class StateFile:
    """`notifications.json` and its content. A disk that fails is only logged: it is a reason to send."""

    def __init__(self, directory: Path, clock: Clock) -> None:
        self.state = State(new_since=clock.now())
        self._path, self._disk = directory / "notifications.json", disk_at(directory)
        self._written = b""
        self._lock = asyncio.Lock()
        self._failing = False

    async def load(self) -> None:
        try:
            content = await self._disk.run_briefly(self._path.read_bytes)
            self.state, self._written = State.model_validate_json(content), content
        except FileNotFoundError:
            pass
        except (OSError, ValueError, CoordinatorError) as error:
            cause = (
                "it is damaged, or of a later release" if isinstance(error, ValueError) else describe(error)
            )
            log.warning("earlier notifications are forgotten", file=str(self._path), error=cause)

    async def save(self) -> None:
        """Write the state, if it has changed."""
        async with self._lock:
            if (content := self.state.model_dump_json().encode()) == self._written:
                return
            try:
                await self._disk.run_briefly(write_file, self._path, content)
                self._written, self._failing = content, False
            except (OSError, CoordinatorError) as error:
                if not self._failing:
                    log.warning("notifications may repeat after a restart", error=describe(error))
                self._failing = True
