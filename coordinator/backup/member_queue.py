"""One stream per member at a time, and a bound on the saves that wait for it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from coordinator.datastores.etcd.cluster import UnreachableError

MAX_WAITING = 64


class Lane:
    def __init__(self) -> None:
        self.saves = 0  # Waiting, streaming or still uploading.
        self._lock = asyncio.Lock()
        self._last_freeze: UnreachableError | None = None

    @property
    def full(self) -> bool:
        return self.saves > MAX_WAITING

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """If the member freezes, those in line fail with the one ahead, rather than each waiting it out."""
        freeze_before = self._last_freeze
        async with self._lock:
            if self._last_freeze is not freeze_before:
                raise UnreachableError(str(self._last_freeze))
            try:
                yield
            except UnreachableError as error:
                self._last_freeze = error
                raise
