"""Reads all that the status says of one store, under a deadline, and remembers what is costly to ask."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import Generic, TypeVar

from coordinator.backends.protection import Protection, describe_protection, lock_period
from coordinator.config.repositories import StoreName
from coordinator.config.settings import Settings
from coordinator.core.errors import CoordinatorError, PermanentError
from coordinator.core.names import DatastoreKind, snapshot_name
from coordinator.core.scheduler import Clock
from coordinator.core.tasks import task_group
from coordinator.journal.models import JournalReport
from coordinator.journal.segment_store import report_on
from coordinator.repository.copies import Copy
from coordinator.repository.histories import HistoryStart
from coordinator.repository.notes import list_with_notes, starts_in
from coordinator.repository.ownership import Cluster
from coordinator.repository.repository import Repository
from coordinator.repository.storage import Storage
from coordinator.restore.older_versions import OlderVersions, older_versions
from coordinator.status.evidence import Evidence, OwnKit, StoreFacts
from coordinator.status.hidden_copies import HiddenCopyWatch, can_hide_copies
from coordinator.status.key_proof import key_state
from coordinator.status.kit_reader import read_kits
from coordinator.status.models import BucketProtection

T = TypeVar("T")

# Asking for a bucket's protection leaves a refused request in its audit log, so it is asked seldom.
PROTECTION_LIFETIME = timedelta(hours=1)
OLDER_VERSIONS_LIFETIME = timedelta(minutes=15)
FAILURE_LIFETIME = timedelta(minutes=1)


@dataclass
class Reading:
    """What one store told before its deadline."""

    facts: StoreFacts
    copies: list[Copy] = field(default_factory=list)
    starts: list[HistoryStart] = field(default_factory=list)
    error: str = ""  # Why the rest may be incomplete.
    told_protection: bool = False  # Whether `facts.protection` is the store's answer.
    searched: bool = False  # Whether `facts.hidden` is the result of a search.


def evidence_from(
    readings: Mapping[StoreName, Reading], now: datetime, settings: Settings, cluster: Cluster, kit: OwnKit
) -> Evidence:
    """Return the evidence that the stores gave. What only a service knows keeps its default."""
    return Evidence(
        now=now.replace(microsecond=0),
        node=settings.node,
        scope=settings.scope,
        cluster=cluster,
        stores=list(readings),
        copies=[copy for reading in readings.values() for copy in reading.copies],
        starts=[start for reading in readings.values() for start in reading.starts],
        unlisted={name: reading.error for name, reading in readings.items() if reading.error},
        facts={name: reading.facts for name, reading in readings.items()},
        kit=kit,
        datastore=settings.datastore,
    )


class _Remembered(Generic[T]):
    """A store's last answer to one kind of question. It is forgotten if the address or the keys change."""

    def __init__(self, store: Repository, clock: Clock, lifetime: timedelta) -> None:
        self._store, self._clock, self._lifetime = store, clock, lifetime
        self._lock = asyncio.Lock()
        self._answer: T | None = None
        self._about: object = None
        self._since = self._until = clock.now()

    async def get(self, ask: Callable[[], Awaitable[T | None]], subject: object = None) -> T | None:
        """Return the answer about `subject`, or None if `ask` failed.

        That nothing was found is remembered only of a named subject, since an empty store may be filled and
        emptied again between two questions.
        """
        async with self._lock:
            now, about = self._clock.now(), (self._store.backend.address, subject)
            if about != self._about or not self._since <= now < self._until:
                try:
                    self._answer = await ask()
                    lifetime = self._lifetime if self._answer or subject else timedelta(0)
                except CoordinatorError:
                    self._answer, lifetime = None, FAILURE_LIFETIME
                self._about, self._since, self._until = about, now, now + lifetime
            return self._answer


class StoreReader:
    """Reads the stores of one process for the status and the metrics."""

    def __init__(
        self, storage: Storage, clock: Clock, *, journal_is_on: bool, datastore: DatastoreKind = "etcd"
    ) -> None:
        self._storage, self._journal_is_on = storage, journal_is_on
        self._any_name = snapshot_name("a", "b", 10**9, compressed=False, datastore=datastore)
        self._protections = {
            store.name: _Remembered[Protection](store, clock, PROTECTION_LIFETIME)
            for store in storage.remotes
        }
        self._older = {
            store.name: _Remembered[OlderVersions](store, clock, OLDER_VERSIONS_LIFETIME)
            for store in storage.remotes
        }
        self._hidden = {store.name: HiddenCopyWatch(store, clock) for store in storage.remotes}

    async def read(self, store: Repository, seconds: float) -> Reading:
        """Read a store for at most `seconds`. A failure is not raised, but kept in `Reading.error`."""
        config = store.config
        name = "" if store.shared else self._any_name  # Local copies of SQLite have their own directory.
        facts = StoreFacts(
            required=config.required,
            location=store.location(name).removesuffix(name),
            append_only=config.append_only,
            encryption="unknown" if config.recipients else "off",
            protection=_summarize(store, Protection()) if store.shared else None,
        )
        reading, deadline = Reading(facts), asyncio.get_running_loop().time() + seconds
        try:
            async with asyncio.timeout_at(deadline):
                await self._read_contents(store, reading)
        except TimeoutError:
            reading.error = f"no answer within {seconds:g} s"
        except CoordinatorError as error:
            reading.error = str(error)
        if reading.error:
            store.on_listing(None)
        else:
            async with task_group() as group:
                kits = group.create_task(read_kits(store, deadline))
                with contextlib.suppress(TimeoutError):  # The copies count even if this stays unknown.
                    async with asyncio.timeout_at(deadline):
                        if store.shared:
                            await self._read_bucket(store, reading)
            reading.facts = replace(reading.facts, kits=kits.result())
        if watch := self._hidden.get(store.name):  # A finding stays while the store does not answer.
            reading.facts, reading.searched = replace(reading.facts, hidden=watch.found), watch.searched
        return reading

    async def _read_contents(self, store: Repository, reading: Reading) -> None:
        reading.copies = await list_with_notes(store, self._storage.stores.values())
        reading.starts = await starts_in(store)
        encryption, reasons = await key_state(store)
        reading.facts = replace(reading.facts, encryption=encryption, key_reasons=reasons)
        if store in self._storage.journal_stores:
            empty = JournalReport() if self._journal_is_on else None
            reading.facts = replace(reading.facts, journal=await report_on(store, reading.copies) or empty)

    async def _read_bucket(self, store: Repository, reading: Reading) -> None:
        if protection := await self._protections[store.name].get(store.backend.protection):
            reading.facts = replace(reading.facts, protection=_summarize(store, protection))
            reading.told_protection = True
        watch, protection = self._hidden[store.name], protection or Protection()
        if can_hide_copies(store, protection) or watch.found:
            # This stays set if the deadline cuts the search short.
            reading.facts = replace(reading.facts, unsearched=bool(protection.versioned))
            await watch.update(reading.copies, protection)
            if not watch.error or isinstance(watch.error, PermanentError):  # The key need not have the right.
                reading.facts = replace(reading.facts, unsearched=False)
        # An overwritten sidecar makes a copy look like a stranger's.
        ours = [copy for copy in reading.copies if copy.origin]
        damaged = next((copy.name for copy in reversed(ours) if copy.damaged), None)
        if damaged or not ours:
            found = await self._older[store.name].get(lambda: older_versions(store, damaged), damaged)
            if found:
                advice = f"{found.text}; {found.remedy('coordinator ls')}"
                reading.facts = replace(reading.facts, older_versions=advice)


def _summarize(store: Repository, protection: Protection) -> BucketProtection:
    # A bucket that has Object Lock enabled locks nothing by that alone.
    locks = protection.locked and bool(lock_period(protection, store.config) or protection.lock_period)
    summary = describe_protection(protection, store.config)
    return BucketProtection(versioned=protection.versioned, locked=locks, summary=summary)
