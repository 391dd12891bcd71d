"""The repositories that the settings describe, and the set of all that a process has open.

Opening them needs neither etcd nor Kubernetes.
"""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import structlog

from coordinator.backends.directory import DirectoryBackend
from coordinator.backends.opening import open_backend
from coordinator.backends.spool import Spool, open_spool, reopen_as_spool
from coordinator.config.addresses import Address, RemoteOptions
from coordinator.config.problems import log_problems
from coordinator.config.repositories import LOCAL, S3, Policy, RepositoryConfig, StoreName
from coordinator.config.s3 import S3Options
from coordinator.config.settings import Settings
from coordinator.core.disks import DiskHungError, disk_at, explain_disk_errors
from coordinator.core.errors import CoordinatorError, UsageError
from coordinator.core.files import make_private_directory, write_file
from coordinator.core.names import NOTE_PREFIX, Distribution
from coordinator.repository.copies import Copy
from coordinator.repository.note_types import Note
from coordinator.repository.notes import list_with_notes
from coordinator.repository.past import at_time, versioned_stores
from coordinator.repository.repository import Repository

if TYPE_CHECKING:
    from coordinator.backends.s3.backend import S3Backend

log = structlog.get_logger()


class LocalStore(Repository):
    """The repository named "local". `disk_reserve` is the percentage of its disk to leave free."""

    backend: DirectoryBackend
    directory: Path

    def __init__(self, directory: Path, node: str, *, disk_reserve: int | None = None) -> None:
        super().__init__(DirectoryBackend(directory, disk_reserve), LOCAL, node=node)
        self.directory, self.disk, self.disk_reserve = self.backend.directory, self.backend.disk, disk_reserve

    @contextlib.asynccontextmanager
    async def open_spool(self, name: str = "") -> AsyncIterator[Spool]:
        """Open an empty spool on this disk, which `put` can make the copy `name` without moving a byte."""
        directory = Path(self._key(name)).parent if name else self.directory
        if directory != self.directory:  # Locks and pending records still go by the snapshot directory.
            with explain_disk_errors("create", self.directory):
                await self.disk.run(make_private_directory, self.directory)
        async with open_spool(directory, self.disk_reserve) as spool:
            yield spool

    def reopen(self, copy: Copy) -> contextlib.AbstractAsyncContextManager[Spool]:
        """Open a copy as a spool for a late upload. It is sealed once it has matched its sidecar's hash."""
        return reopen_as_spool(Path(self._key(copy.name)), copy.size, copy.sha256)

    async def volume_is_missing(self) -> bool:
        """Whether the snapshot directory used to be a mount point, and its volume is not mounted now.

        When it finds the volume mounted, this call writes a `volume` note. That goes in `.metadata`, which is
        outside the volume, so the note is still there when the volume is not.
        """
        marker = self.backend.metadata / f"{NOTE_PREFIX}volume.{self.directory.name[:50]}"

        def check() -> bool:
            with contextlib.suppress(FileNotFoundError):
                if self.directory.stat().st_dev != marker.parent.stat().st_dev:
                    if not marker.exists():
                        write_file(marker, Note().encode())
                    return False
            return marker.exists()

        with explain_disk_errors("look at", self.directory):
            return await self.disk.change(check)


class RemoteStore(Repository):
    """A repository on the backend that `options` describe. Any `tuning` is passed to that backend."""

    def __init__(
        self,
        options: RemoteOptions,
        config: RepositoryConfig,
        distribution: Distribution,
        cache_dir: Path | None = None,
        **tuning: Any,
    ) -> None:
        self._tuning = tuning
        super().__init__(open_backend(options, **tuning), config, distribution, cache_dir=cache_dir)

    async def configure(self, options: RemoteOptions) -> None:
        """Use these options for later calls. Calls in flight end in the place where they began."""
        backend = self.backend
        if options != backend.address and not await backend.renew(options):
            self._use(open_backend(options, **self._tuning))
            await backend.close()


class S3Store(RemoteStore):
    """The repository named "s3", in one folder of a bucket."""

    backend: "S3Backend"

    def __init__(
        self, options: S3Options, distribution: Distribution, cache_dir: Path | None = None, **tuning: Any
    ) -> None:
        super().__init__(options, S3, distribution, cache_dir, **tuning)


class Storage:
    """All the repositories of one process: the node's own directory, and any number of remote ones.

    `local` and `s3` get their retention and recipients from the settings. The `extra` ones bring their own,
    and each must have a name of its own.
    """

    def __init__(
        self, settings: Settings, local: LocalStore, s3: S3Store | None, extra: Sequence[Repository] = ()
    ) -> None:
        self.local, self.s3, self.distribution = local, s3, settings.distribution
        self.remotes = [s3, *extra] if s3 else list(extra)
        self.stores: Mapping[StoreName, Repository] = {store.name: store for store in (local, *self.remotes)}
        if len(self.stores) <= len(self.remotes):
            raise UsageError("two stores have the same name", "give each a name of its own")
        self.journal_stores = journal_stores(self.stores.values())
        self.journal_store = self.journal_stores[0]
        for store in filter(None, (local, s3)):
            store.config = settings.repository(store.config)
        self.setting_problems = settings.problems  # As of the last reading of the S3 settings.

    @property
    def s3_options(self) -> S3Options | None:
        """The `etcd-s3` settings in use, or None without S3. `check` tests the bucket with them."""
        return self.s3.backend.address if self.s3 else None

    async def configure_destination(self, name: StoreName, options: RemoteOptions, retention: Policy) -> None:
        """Follow changed settings of a destination, such as rotated keys."""
        store = self.stores[name]
        assert isinstance(store, RemoteStore)
        store.config = replace(store.config, retention=retention)
        if options != store.backend.address:
            await store.configure(options)
            log.info("a destination's settings have changed", store=name)

    def restrict(self, remotes: Sequence[Repository]) -> None:
        """Leave only these in `stores`, `remotes` and the journal's stores. They are for reading."""
        self.remotes, self.stores = list(remotes), {store.name: store for store in remotes}
        self.s3 = self.s3 if self.s3 in remotes else None
        self.journal_stores = journal_stores(remotes) or self.remotes
        self.journal_store = self.journal_stores[0]

    async def configure(self, settings: Settings) -> None:
        """Follow changed settings of the `s3` store, such as rotated keys."""
        options = await asyncio.to_thread(settings.s3_options)
        if self.s3:
            if options != self.s3_options:
                await self.s3.configure(options)
                log.info("the S3 settings have changed", location=self.s3.location(""))
            self.s3.config = settings.repository(self.s3.config)
        log_problems(problem for problem in settings.problems if problem not in self.setting_problems)
        self.setting_problems = settings.problems

    async def copies(self) -> tuple[list[Copy], list[str]]:
        """List every store, with notes. Returns the copies, and the errors of the stores that failed."""
        copies: list[Copy] = []
        errors: list[str] = []

        async def collect(store: Repository) -> None:
            try:
                copies.extend(await list_with_notes(store, self.stores.values()))
            except CoordinatorError as error:
                errors.append(str(error))

        await asyncio.gather(*map(collect, self.stores.values()))
        return copies, errors


@contextlib.asynccontextmanager
async def open_storage(
    settings: Settings,
    *,
    make_state: bool = True,
    extra: Sequence[Repository] = (),
    as_of: datetime | None = None,
) -> AsyncIterator[Storage]:
    """Open the repositories for the length of a block, and then close them all. No request is made yet.

    Without `make_state`, the state directory is used for a cache only if it exists.

    With `as_of`, the stores are only the versioned S3 buckets, read-only and as they stood at that time.
    Each is asked whether it is versioned, and `UsageError` is raised if none is.
    """
    s3, cache_dir, distribution = None, None, settings.distribution
    uses_cache = (settings.uses_s3 or settings.destinations) and not as_of  # The cache is of the present.
    if uses_cache and (make_state or await _exists(settings.state_directory)):
        cache_dir = settings.state_directory / "cache"
    if settings.uses_s3:
        s3 = S3Store(at_time(await asyncio.to_thread(settings.s3_options), as_of), distribution, cache_dir)
    destinations = [
        RemoteStore(
            at_time(await asyncio.to_thread(settings.destination_options, destination), as_of),
            config,
            distribution,
            cache_dir,
        )
        for config in settings.repositories
        if (destination := settings.destination(config.name))
    ]
    local = LocalStore(settings.snapshot_directory, settings.node, disk_reserve=settings.disk_reserve)
    storage = Storage(settings, local, s3, [*destinations, *extra])
    opened = list(storage.stores.values())
    try:
        if as_of:
            storage.restrict(await versioned_stores(opened))
        yield storage
    finally:
        for store in opened:
            await store.close()


def open_repository(address: Address, distribution: Distribution) -> Repository:
    """Open a repository for reading by its `Backend.address`, as a child process does. Close it after use."""
    if isinstance(address, Path):
        return LocalStore(address, "")
    config = RepositoryConfig(address.destination, journal=True) if address.destination else S3
    return RemoteStore(address, config, distribution)


def journal_stores(stores: Iterable[Repository]) -> list[Repository]:
    """Return the stores that get the journal: `s3` or else `local`, then each destination that asks."""
    allowed = [store for store in stores if store.config.journal]
    built_in = [store for store in allowed if store.config.record_kind]
    main = [max(built_in, key=lambda store: store.shared)] if built_in else []
    return [*main, *(store for store in allowed if store not in built_in)]


async def _exists(directory: Path) -> bool:
    try:
        return await disk_at(directory).run_briefly(os.path.isdir, directory)
    except DiskHungError:
        return False
