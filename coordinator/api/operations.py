"""What commands and routes can ask for, whether of this process or of a running service."""

from typing import Protocol

from coordinator.backup.models import Round, SaveRequest
from coordinator.config.repositories import StoreName
from coordinator.retention.models import HoldRequest, PruneRequest, Report
from coordinator.status.listing import Listing


class RetentionOperations(Protocol):
    async def prune(self, request: PruneRequest) -> Report: ...

    async def delete(self, name: str, store: StoreName | None = None, fan_out: bool = True) -> Report: ...

    async def hold(self, name: str, request: HoldRequest) -> Report: ...

    async def release(self, name: str, fan_out: bool = True) -> Report: ...


class Operations(Protocol):
    @property
    def keeper(self) -> RetentionOperations: ...

    async def start_round(self, request: SaveRequest, key: str = "") -> Round: ...

    async def get_round(self, round_id: str, wait: float) -> Round: ...

    async def listing(self) -> Listing: ...
