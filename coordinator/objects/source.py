"""Reads stored objects from a snapshot, the journal or the live etcd, and finds the keys that open them."""

import asyncio
import contextlib
import os
import shlex
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import structlog

from coordinator.config.settings import Settings
from coordinator.core.durations import format_duration
from coordinator.core.errors import UsageError
from coordinator.core.names import DatastoreKind
from coordinator.core.threads import in_thread
from coordinator.core.timeouts import Timeouts
from coordinator.core.times import Moment, format_time, format_time_ms, now
from coordinator.core.typed_times import has_form_of_time
from coordinator.datastores.kinds import TRAITS
from coordinator.journal.windows import window_for
from coordinator.objects.contents import ObjectVersion, load_objects, scratch_file
from coordinator.objects.encryption_at_rest import AtRestDecryptor
from coordinator.objects.kit_keys import add_keys_from_kits
from coordinator.objects.scans import ObjectScan, Scan
from coordinator.objects.selection import Ref
from coordinator.restore.config import RestoreConfig
from coordinator.restore.find import LATEST
from coordinator.restore.journal_reader import is_of_sqlite
from coordinator.restore.older_versions import naming_older_versions
from coordinator.restore.output_files import DraftFile
from coordinator.restore.point_in_time import Journals
from coordinator.restore.sources import Stores

log = structlog.get_logger()
T = TypeVar("T")

LIVE = "live"


@dataclass(frozen=True)
class RecoveryPoint:
    """The state of the cluster from which objects are read.

    `snapshot` is a name, a path, a URL, `LATEST`, or `LIVE` for the running cluster. With a `moment`, the
    journal is replayed up to that time or revision.
    """

    snapshot: str = LATEST
    moment: Moment | None = None
    skip_hash_check: bool = False

    @classmethod
    def of(cls, snapshot: str | None, moment: Moment | None, skip_hash_check: bool) -> "RecoveryPoint | None":
        """Build the point that --from, --at-time and --at-revision name. Return None if they name none."""
        if snapshot == "":
            raise UsageError("--from is empty", "name a snapshot, or leave it out")
        if snapshot and has_form_of_time(snapshot) and not os.path.exists(snapshot):
            raise UsageError("--from takes a snapshot", f"for a time, use --at-time {shlex.quote(snapshot)}")
        return cls(snapshot or LATEST, moment, skip_hash_check) if snapshot or moment else None


@dataclass(frozen=True)
class OpenPoint:
    """A point that can be read several times, with any `Scan` or by calling it."""

    scan: Callable[[Scan], Awaitable[None]]

    async def __call__(self, wanted: Callable[[Ref], bool], take: Callable[[Any], T]) -> dict[Ref, T]:
        """Return the `wanted` objects, as `contents.read_objects` does."""
        await self.scan(scan := ObjectScan(wanted, take))
        return scan.found


@dataclass(frozen=True)
class ObjectSource:
    """The stores and the cluster from which a command reads objects. It changes nothing."""

    settings: Settings
    stores: Stores
    config: RestoreConfig
    timeouts: Timeouts
    command: str  # The user's, for the advice to run it again with --as-of.
    _datastores: set[DatastoreKind] = field(default_factory=set, init=False)  # Of the snapshots read so far.

    @property
    def advice_without_journal(self) -> str:
        """How to find an earlier point if the snapshot that was read can have no journal. Else empty."""
        if all(TRAITS[kind].has_members for kind in self._datastores):
            return ""
        return "--from NAME takes objects from an earlier snapshot, and 'coordinator ls' shows the names"

    async def objects_at(
        self, point: RecoveryPoint, wanted: Callable[[Ref], bool], take: Callable[[Any], T]
    ) -> dict[Ref, T]:
        """Return the `wanted` objects at `point`, each as `take` makes it from etcd's KeyValue."""
        async with self.opened(point) as read:
            return await read(wanted, take)

    @contextlib.asynccontextmanager
    async def opened(self, point: RecoveryPoint) -> AsyncIterator[OpenPoint]:
        """Open a point to read it several times. The first reading loads it. `LIVE` is always read anew."""
        if point.snapshot == LIVE:
            if point.moment:
                raise UsageError("'live' is now", "name a snapshot or a time instead")
            yield OpenPoint(self._read_live)
            return
        is_loaded = False

        async def read(scan: Scan) -> None:
            nonlocal is_loaded
            await (in_thread(scan.read_file, draft) if is_loaded else self._load(point, draft, scan))
            is_loaded = True

        async with self.scratch_file() as draft:
            yield OpenPoint(read)

    async def _read_live(self, scan: Scan) -> None:
        from coordinator.datastores.live import open_datastore  # Slow to import, and only needed here.

        async with open_datastore(self.settings).connect() as member:
            await scan.read_member(member)

    async def _load(self, point: RecoveryPoint, draft: DraftFile, scan: Scan) -> None:
        snapshot, moment = point.snapshot, point.moment
        async with naming_older_versions(snapshot, self.stores, self.command, moment) as newer:
            loaded = await load_objects(
                snapshot,
                moment,
                self.stores,
                self.config,
                draft,
                scan,
                skip_hash_check=point.skip_hash_check,
                before_older=newer.before_older,
            )
        if loaded.summary:
            self._datastores.add(loaded.summary.datastore)
        if not moment and (copy := loaded.source.copy) and loaded.summary:
            revision = loaded.summary.revision
            log.info("using a snapshot", name=copy.name, time=format_time(copy.created), revision=revision)

    def scratch_file(self) -> contextlib.AbstractAsyncContextManager[DraftFile]:
        """Give a private file into which snapshots can be loaded."""
        return scratch_file(self.config)

    async def current_journal(self) -> Journals | None:
        """Open the journal. Warn and return None if there is none, or if it is no longer being written.

        A journal that stopped long ago would miss recent deletions, and give outdated objects.
        """
        journal = await Journals.open(self.stores)
        if not journal.windows:
            if not is_of_sqlite(journal.copies):
                log.warning("there is no journal, so the objects come from the latest snapshot")
            return None
        end = window_for(Moment(), journal.windows, now()).end
        if journal.readers[0].taken_after(
            end + self.settings.journal_interval, self.timeouts.journal_stopped
        ):
            stopped = format_time_ms(end)
            log.warning("the journal has stopped, so the objects come from the latest snapshot", at=stopped)
            return None
        self.warn_if_old(journal)
        return journal

    def warn_if_old(self, journal: Journals) -> None:
        """Warn if the journal ends well before the present. A running one goes on while etcd is idle."""
        end = window_for(Moment(), journal.windows, now()).end
        age = now() - end
        if (age - self.settings.journal_interval).total_seconds() > self.timeouts.journal_stopped:
            log.warning(
                "the journal has no later writes than this; if the cluster is up, check that 'serve' runs",
                ends=format_time_ms(end),
                age=format_duration(timedelta(seconds=int(age.total_seconds()))),
            )

    async def at_rest(self) -> AtRestDecryptor:
        """Load the keys for encryption at rest, from encryption-config or else the server's own file."""
        path = self.settings.encryption_config
        found = self.settings.server_directory / "cred" / "encryption-config.json"
        return await asyncio.to_thread(
            lambda: AtRestDecryptor(path or (found if os.access(found, os.R_OK) else None))
        )

    async def at_rest_if_readable(self) -> AtRestDecryptor:
        """Load the keys as `at_rest` does, or warn and go on with none, since most objects need no key."""
        try:
            return await self.at_rest()
        except UsageError as error:
            log.warning("objects that are encrypted at rest may not open", error=str(error))
            return AtRestDecryptor(None)

    async def gains_keys(
        self, at_rest: AtRestDecryptor, versions: Iterable[ObjectVersion | None] = ()
    ) -> bool:
        """If `at_rest` lacks a key, for `versions` or an earlier value, give it those of the recovery kits.

        Returns whether any kit was read.
        """
        await in_thread(lambda: [at_rest.can_open(one.key, one.value) for one in versions if one])
        return at_rest.lacks_keys and await add_keys_from_kits(at_rest, self.stores, await self.config.keys())
