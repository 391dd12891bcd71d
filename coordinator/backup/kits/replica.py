"""The kits in one store: writes this host's, copies older ones from other stores, repairs and renews them."""

import asyncio
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import datetime, timedelta

import structlog

from coordinator.backends.errors import DeniedError
from coordinator.backup.kits.collector import SealedKit
from coordinator.core.errors import CoordinatorError, DamagedError, NotFoundError, TransientError
from coordinator.repository.asking import unless_hung
from coordinator.repository.kit_needs import is_sound
from coordinator.repository.kits import KitDamage, KitNote, StoredKit, list_kits, put_kit
from coordinator.repository.repository import Repository

log = structlog.get_logger()

# A needed kit is checked this often, and in a bucket written again with the same bytes. So neither a
# lifecycle rule nor the end of a lock reaches it long before the snapshots that need it.
RENEWAL = timedelta(hours=12)


class KitReplica:
    """Keeps one store's kits complete. No call here waits for another store, except to copy from it."""

    def __init__(self, store: Repository) -> None:
        self.store = store
        self.kits: list[StoredKit] | None = None  # As last listed, or None if that has not succeeded.
        self.wake = asyncio.Event()  # Asks for a pass soon.
        self.error = ""  # Why the present kit is not in the store.
        self.tried = False  # Whether an attempt to store the present kit has ended.
        self._place = store.location("")
        self._checked: dict[str, datetime] = {}  # By label: when it was last written or found intact.

    @property
    def has_moved(self) -> bool:
        """Whether changed settings have given the store another bucket or folder since it was listed."""
        return self._place != self.store.location("")

    async def read_listing(self) -> None:
        """List the store's kits into `kits`."""
        if self.has_moved:
            self._place, self._checked, self.kits = self.store.location(""), {}, None
        self.kits = await list_kits(self.store)
        self._checked = {
            kit.label: self._checked[kit.label] for kit in self.kits if kit.label in self._checked
        }

    async def store_present(self, present: SealedKit) -> None:
        """List the store, and write this host's kit unless it is there and intact."""
        label = present.note.label
        try:
            await self.read_listing()
        except DeniedError:  # Keys that may only write cannot look first.
            if self._is_due(label):
                await self._put(present.note, present.encrypted)
            return
        if not await self._is_intact(label):
            await self._put(present.note, present.encrypted)

    def holds(self, label: str) -> bool:
        """Whether the store had this kit, with no known damage, when it last answered."""
        return bool((kit := self._find(label)) and is_sound(kit))

    def lacking(self, sources: Sequence[StoredKit]) -> set[str]:
        """Return the labels of those `sources` that the store lacks, holds damaged, or has to check again."""
        good = {kit.label for kit in self.kits or () if is_sound(kit) and not self._is_due(kit.label)}
        return {kit.label for kit in sources} - good

    async def supply(self, labels: Collection[str], sources: Sequence[StoredKit]) -> list[CoordinatorError]:
        """See to it that the store has these kits intact, the newest first. Return the failures."""
        errors = []
        for label in dict.fromkeys(kit.label for kit in sorted(sources, key=_time_of, reverse=True)):
            try:
                if label in labels and not await self._is_intact(label):
                    await self._copy([kit for kit in sources if kit.label == label])
            except CoordinatorError as error:
                errors.append(error)
        return errors

    def _is_due(self, label: str) -> bool:
        return label not in self._checked or abs(self.store.now() - self._checked[label]) >= RENEWAL

    def _find(self, label: str) -> StoredKit | None:
        return next((kit for kit in self.kits or () if kit.label == label), None)

    def _record(self, kit: StoredKit) -> None:
        if self.kits is not None:
            self.kits = sorted([*(one for one in self.kits if one.label != kit.label), kit], key=_time_of)

    async def _is_intact(self, label: str) -> bool:
        """Whether the store has the kit. If it is due, check its bytes, and renew it."""
        if not ((kit := self._find(label)) and is_sound(kit)):
            return False
        if not self._is_due(label):
            return True
        if (found := await kit.fetch()) is None:
            self.kits = [one for one in self.kits or () if one is not kit]
            return False
        if not kit.matches(found.content):
            self._record(replace(kit, damage=KitDamage().detail))
            return False
        now = self.store.now()
        written = min(found.modified or now, now) if self.store.backend.remote else now
        if now - written >= RENEWAL:
            await put_kit(self.store, kit.note, found.content)
            written = now
        self._checked[label] = written
        return True

    async def _copy(self, sources: Sequence[StoredKit]) -> None:
        """Copy a kit from the first of its other stores that has it intact."""
        failure: CoordinatorError | None = None
        for source in sources:
            if source.store is self.store:
                continue
            try:
                encrypted = await unless_hung(source.store, source.read_checked())
            except NotFoundError:  # It was pruned since the listing.
                continue
            except CoordinatorError as error:
                failure = failure or error
                continue
            await self._put(source.note, encrypted)
            return
        if failure:
            kind = TransientError if isinstance(failure, TransientError) else CoordinatorError
            raise kind(f"cannot copy a recovery kit to {self.store.name}: {failure.cause}", failure.remedy)
        if (own := self._find(sources[0].label)) and own.damage:
            await self.store.notes.put(own.label, KitDamage(detail=own.damage, time=self.store.now()))
            raise DamagedError(f"the recovery kit {own.location} is damaged, and no other store has it")

    async def _put(self, note: KitNote, encrypted: bytes) -> None:
        store, before = self.store, self._find(note.label)
        kit = await put_kit(store, note, encrypted)
        if before and before.damage and await store.notes.get(KitDamage, kit.label):
            if store.config.append_only:
                await store.notes.put(kit.label, KitDamage(repaired=True, time=store.now()))
            else:
                await store.notes.delete(KitDamage, kit.label)
        self._checked[kit.label] = store.now()
        self._record(kit)
        if before:
            why = before.damage or "its note or archive was lost"
            log.warning("repaired a recovery kit", kit=kit.label, store=store.name, reason=why)
        else:
            log.info("stored a recovery kit", kit=kit.label, store=store.name)


def _time_of(kit: StoredKit) -> datetime:
    return kit.note.time
