"""What commands and routes can ask for, whether of this process or of a running service."""

from typing import Protocol

from coordinator.backup.models import Round, SaveRequest
from coordinator.retention.models import RetentionOperations
from coordinator.status.listing import Listing


class Operations(Protocol):
    @property
    def keeper(self) -> RetentionOperations: ...

    async def start_round(self, request: SaveRequest, key: str = "") -> Round: ...

    async def get_round(self, round_id: str, wait: float) -> Round: ...

    async def listing(self) -> Listing: ...
