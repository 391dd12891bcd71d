"""Keeping a save from filling the disk, which etcd itself may live on."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

from coordinator.backends.spool import Spool
from coordinator.core.errors import PermanentError
from coordinator.core.files import spare_bytes
from coordinator.repository.sidecars import Origin

ZIP_SHARE = 0.25  # A guess. If the zip turns out larger, the check after each write still holds.


def append_if_room(spool: Spool, data: bytes) -> None:
    """Blocking."""
    if (spare := spare_bytes(spool.descriptor, spool.disk_reserve)) < len(data):
        raise _no_room("the directory of the spool file", len(data), spare)
    spool.write(data)


def _no_room(directory: Path | str, needed: int, spare: int) -> PermanentError:
    return PermanentError(
        f"not enough space in {directory}: {needed / 2**20:.0f} MiB more are needed, "
        f"and {max(spare, 0) / 2**20:.0f} MiB are free above the reserve",
        "free some, as with 'coordinator prune', 'prune --former' or 'delete', move etcd-snapshot-dir, "
        "or lower disk-reserve",
    )


# Gets the copy that does not fit, and a way to ask how many bytes are missing now.
MakeRoom = Callable[[Origin, Callable[[], Awaitable[int]]], Awaitable[None]]


class SpaceBudget:
    def __init__(self, directory: Path) -> None:
        self.make_room: MakeRoom | None = None
        self._directory = directory
        self._promised: dict[Spool, int] = {}

    @contextlib.asynccontextmanager
    async def reserve(
        self,
        spool: Spool,
        database_size: int,
        *,
        compressed: bool,
        encrypted: bool,
        origin: Origin | None = None,
    ) -> AsyncIterator[None]:
        """Refuse a save that will not fit beside those that are running, after trying to make room."""
        most = database_size * (2 if encrypted else 1)
        needed = int(most * ZIP_SHARE) if compressed else most

        async def shortage() -> int:
            return needed - await self._spare(spool)

        spare = await self._spare(spool)
        if most > spare and self.make_room and origin:  # A zip may turn out as large as the database.
            await self.make_room(origin, shortage)
            spare = await self._spare(spool)
        if needed > spare:
            raise _no_room(self._directory, needed, spare)
        self._promised[spool] = needed
        try:
            yield
        finally:
            del self._promised[spool]

    async def _spare(self, spool: Spool) -> int:
        spare = await spool.file.run(spare_bytes, spool.descriptor, spool.disk_reserve)
        return spare - sum(
            max(0, size - other.size) for other, size in self._promised.items() if not other.ended
        )
