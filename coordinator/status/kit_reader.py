"""Reads what `rebuild` needs to know of the recovery kits in one store."""

import asyncio

from coordinator.core.errors import CoordinatorError
from coordinator.repository.kits import StoredKit, list_kits
from coordinator.repository.repository import Repository
from coordinator.status.evidence import KitListing
from coordinator.status.key_proof import proven_keys
from coordinator.status.models import KitStatus


async def read_kits(store: Repository, deadline: float) -> KitListing:
    """List a store's kits before `deadline`, a time of the event loop. A failure is part of the result.

    No archive is read. A kit whose note is lost is left out, since nothing tells whose it is.
    """
    try:
        async with asyncio.timeout_at(deadline):
            kits = [_describe(kit) for kit in await list_kits(store) if kit.has_note]
            return KitListing(kits, await proven_keys(store)) if kits else KitListing()
    except TimeoutError:
        return KitListing(error="no answer in time")
    except CoordinatorError as error:
        return KitListing(error=str(error))


def _describe(kit: StoredKit) -> KitStatus:
    return KitStatus.model_validate(dict(kit.note) | {"name": kit.label, "damage": kit.damage})
