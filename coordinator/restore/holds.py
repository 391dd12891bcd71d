"""Keeps retention from removing the snapshots that a restore needs.

Those are the snapshot that it reads, and the newest rounds, which a second attempt would need if the first
choice proves wrong.
"""

import asyncio
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Self

import structlog

from coordinator.config.repositories import StoreName
from coordinator.core.errors import CoordinatorError, describe
from coordinator.core.times import CLOCK_TOLERANCE
from coordinator.repository.asking import NoAnswerError, unless_hung
from coordinator.repository.copies import Copy, same_snapshot
from coordinator.repository.notes import list_with_notes
from coordinator.repository.past import time_of_view
from coordinator.restore.sources import RestoreSource, Stores
from coordinator.retention.holds import HoldWriter
from coordinator.retention.policy import FOREIGN_ROUND_SPAN

log = structlog.get_logger()

HOLD_TIME = timedelta(days=7)
_READING_TIME = timedelta(hours=12)  # Longer than a download. A restore that is killed leaves only this.
_TIMEOUT_SECONDS = 60


class RestoreHolds:
    """The holds of one restore, as a context manager. If its block ends with an error, they are taken back.

    A store that refuses a hold gets a warning, and stops no restore. One that is shown at an earlier
    time gets no hold.
    """

    def __init__(self, stores: Stores) -> None:
        self._writers = [HoldWriter(store) for store in stores.values() if not time_of_view(store)]
        self._errors: dict[StoreName, Exception] = {}
        self._kept: dict[StoreName, dict[str, Copy]] = {}  # By name. These holds stay after a success.
        # A restore may try hundreds of damaged copies. It lists a store, and sets each short hold, only once.
        self._listings: dict[StoreName, list[Copy]] = {}
        self._confirmed: set[tuple[StoreName, str, timedelta]] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: object, *_: object) -> None:
        async def undo(writer: HoldWriter) -> None:
            name = writer.store.name
            if problem := await writer.undo(but=[] if error_type else self._kept.get(name, [])):
                log.warning("a hold of this restore stays until it expires", store=name, error=problem)

        await asyncio.gather(*map(undo, self._writers))

    @property
    def refused(self) -> list[StoreName]:
        """The stores in which a hold could not be set."""
        return list(self._errors)

    def keep_none(self) -> None:
        """Take all holds back when the block ends, as after an error."""
        self._kept.clear()

    async def before_reading(self, source: RestoreSource) -> None:
        """Set short holds before `source` is read, so that retention cannot remove it during the restore.

        They cover all copies of its snapshot and the newest rounds, as `_worth_holding` chooses them. They
        last `_READING_TIME`, so they expire if the restore is killed.
        """
        usable = [writer for writer in self._writers if writer.store.name not in self._errors]
        await asyncio.gather(*(self._hold(writer, source, _READING_TIME) for writer in usable))

    async def extend(self, source: RestoreSource) -> list[str]:
        """Hold the snapshot that was restored and the newest rounds for a week. Return the held locations.

        Call it once `source` has loaded. The week leaves time to restore again if the choice proves wrong.
        """
        silent = {
            name for name, error in self._errors.items() if isinstance(error, TimeoutError | NoAnswerError)
        }
        usable = [writer for writer in self._writers if writer.store.name not in silent]
        self._listings.clear()
        held = await asyncio.gather(*(self._hold(writer, source, HOLD_TIME) for writer in usable))
        return sorted(copy.location for copies in held for copy in copies)

    async def _hold(self, writer: HoldWriter, source: RestoreSource, duration: timedelta) -> list[Copy]:
        """Write the holds in one store, and return the copies that are newly confirmed as held."""
        store = writer.store

        async def write() -> list[Copy]:
            # The source comes first, since a listing can take long.
            held: dict[str, Copy] = {}
            self._kept[store.name] = held
            written: list[Copy] = []

            async def add(copy: Copy) -> None:
                if copy.name not in held and (store.name, copy.name, duration) not in self._confirmed:
                    await writer.write(copy.name, duration, keep_longer=True)
                    written.append(copy)
                held.setdefault(copy.name, copy)

            if source.copy and source.store is store:
                await add(source.copy)
            if store.name not in self._listings:
                self._listings[store.name] = await list_with_notes(store)
            for copy in _worth_holding(self._listings[store.name], source.copy, store.now()):
                await add(copy)
            confirmed = await writer.confirm(written)
            self._confirmed |= {(store.name, copy.name, duration) for copy in confirmed}
            return confirmed

        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                return await unless_hung(store, write())
        except (CoordinatorError, TimeoutError) as error:
            if store.name not in self._errors:
                log.warning(
                    "a hold could not be set, so retention may remove these snapshots",
                    store=store.name,
                    error=describe(error),
                )
            self._errors[store.name] = error
            return []


async def hold_after_restore(source: RestoreSource, stores: Stores) -> list[str]:
    """Hold the copy that a restore used and the newest rounds for a week. Return their locations."""
    async with RestoreHolds(stores) as holds:
        return await holds.extend(source)


def _worth_holding(copies: Sequence[Copy], used: Copy | None, now: datetime) -> list[Copy]:
    """Choose which of a store's `copies` to hold for a restore from the copy `used`.

    They are the copies of the same snapshot, and the newest rounds, which a second attempt may need. Rounds
    that state another cluster UID than `used` are ignored. Of the rest, the newest round is chosen, and the
    newest good one. Those may be of another history, so the newest good round that states the same UID, and
    the newest that also has the same etcd cluster id, are chosen too.
    """
    usable = [copy for copy in copies if copy.created <= now + CLOCK_TOLERANCE and not copy.damaged]
    uid, etcd_id = (used.stated_uid, _etcd_id(used)) if used else ("", "")
    related = [copy for copy in usable if not (uid and copy.stated_uid) or copy.stated_uid == uid]
    same_uid = [copy for copy in related if copy.stated_uid == uid]
    same_etcd = [copy for copy in same_uid if _etcd_id(copy) == etcd_id]
    chosen = [copy for copy in copies if used and same_snapshot(copy, used)]
    chosen += _newest_round(related)
    for group in (related, same_uid, same_etcd):
        # A journal base is one member's copy, not a whole round.
        good = [c for c in group if c.trusted and not (c.origin and c.origin.trigger == "journal")]
        chosen += _newest_round(good)
    return list({copy.name: copy for copy in chosen}.values())


def _newest_round(copies: Sequence[Copy]) -> list[Copy]:
    newest = max(copies, key=lambda copy: copy.created, default=None)
    if newest is None:
        return []
    if origin := newest.origin:
        # Clusters with one schedule have the same round ids.
        same_round = (copy for copy in copies if copy.origin and copy.origin.round == origin.round)
        return [copy for copy in same_round if _etcd_id(copy) == origin.etcd_cluster_id]
    return [copy for copy in copies if newest.created - copy.created <= FOREIGN_ROUND_SPAN]


def _etcd_id(copy: Copy) -> str:
    return copy.origin.etcd_cluster_id if copy.origin else ""
