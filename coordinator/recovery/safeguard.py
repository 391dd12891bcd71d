"""Keeping a wrong restore reversible: retention must not take what a second try would need."""

import asyncio
from collections.abc import Mapping
from datetime import timedelta

import structlog

from coordinator.model import names
from coordinator.model.copies import Copy
from coordinator.model.errors import CoordinatorError, describe
from coordinator.model.names import StoreKind
from coordinator.model.notes import Hold, label_of
from coordinator.model.retention import CLOCK_TOLERANCE, FOREIGN_ROUND_SPAN
from coordinator.recovery.sources import Source
from coordinator.stores.base import Store
from coordinator.stores.noted import list_with_notes

log = structlog.get_logger()

HOLD_TIME = timedelta(days=7)
_PATIENCE_SECONDS = 60


async def hold_for_second_thoughts(source: Source, stores: Mapping[StoreKind, Store]) -> list[str]:
    """Hold the copy that was used and the newest round, where we may. Gives their locations."""
    held: list[str] = []

    async def hold_in(store: Store) -> None:
        hold = Hold(until=(store.now() + HOLD_TIME).replace(microsecond=0))
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                for copy in _worth_holding(await list_with_notes(store), source.copy, store):
                    if not copy.hold or hold.outlasts(copy.hold):
                        await store.notes.put(label_of(copy.name), hold)
                    held.append(copy.location)
        except (CoordinatorError, TimeoutError) as error:
            log.warning(
                "a hold could not be set, so retention may remove these snapshots",
                store=store.kind,
                error=describe(error),
            )

    await asyncio.gather(*map(hold_in, stores.values()))
    return sorted(held)


def _worth_holding(copies: list[Copy], used: Copy | None, store: Store) -> list[Copy]:
    def is_kin(copy: Copy) -> bool:
        return not (used and used.cluster_uid and copy.cluster_uid and copy.cluster_uid != used.cluster_uid)

    horizon = store.now() + CLOCK_TOLERANCE
    sound = [c for c in copies if is_kin(c) and c.created <= horizon and not c.damaged]
    newest = max(sound, key=lambda copy: copy.created, default=None)

    def is_of_newest_round(copy: Copy) -> bool:
        if newest and newest.origin:
            return copy.origin is not None and copy.origin.round == newest.origin.round
        return newest is not None and newest.created - copy.created <= FOREIGN_ROUND_SPAN

    same = [copy for copy in copies if used and names.snapshot_of(copy.name) == names.snapshot_of(used.name)]
    return same + [copy for copy in sound if is_of_newest_round(copy) and copy not in same]
