"""The entry point of the `verify` command, which always works in this process and never in a service."""

from datetime import datetime

import structlog

from coordinator.config.repositories import StoreName
from coordinator.config.settings import Settings
from coordinator.core.errors import CoordinatorError
from coordinator.drills.on_demand import verify_copies
from coordinator.drills.verify import VerifyResult
from coordinator.repository.note_types import Depth
from coordinator.restore.loading import OnProgress

log = structlog.get_logger()


async def verify_snapshot(
    settings: Settings,
    snapshot: str,
    depth: Depth | None,
    only: StoreName | None,
    on_progress: OnProgress | None,
    as_of: datetime | None = None,
    command: str = "",
) -> list[VerifyResult]:
    """Check a snapshot's copies as `verify_copies` does, and show the results in the catalog too."""
    results, recorded = await verify_copies(settings, snapshot, depth, only, on_progress, as_of, command)
    if recorded and settings.has_catalog:
        from coordinator.api.in_process import open_coordinator  # Slow to import, and not always needed.
        from coordinator.catalog.writer import catalog_state

        try:
            async with open_coordinator(settings) as coordinator:
                catalog = coordinator.catalog
                receipts = list(map(catalog.changed, recorded)) if catalog else []
                if await catalog_state(catalog, receipts) == "pending":
                    log.warning(
                        "Kubernetes does not show the result yet; 'serve' adds it at its next reconcile"
                    )
        except CoordinatorError as error:
            log.warning("the result is in the store, but not yet in Kubernetes", error=str(error))
    return results
