"""Opens the repositories that the settings describe. It needs neither etcd nor Kubernetes."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import structlog

from coordinator.config.problems import log_problems
from coordinator.config.repositories import StoreName
from coordinator.config.s3 import S3Options
from coordinator.config.settings import Settings
from coordinator.core.disks import DiskHungError, disk_at
from coordinator.core.errors import CoordinatorError
from coordinator.core.names import Distribution
from coordinator.repository.copies import Copy
from coordinator.repository.local_store import LocalStore
from coordinator.repository.notes import list_with_notes
from coordinator.repository.repository import Repository

if TYPE_CHECKING:
    from coordinator.repository.s3_store import S3Store

log = structlog.get_logger()


class Storage:
    """All the repositories of one process: the node's own directory, and any number of remote ones.

    `local` and `s3` get their retention and recipients from the settings. The `extra` ones bring their own,
    and each must have a name of its own.
    """

    def __init__(
        self, settings: Settings, local: LocalStore, s3: "S3Store | None", extra: Sequence[Repository] = ()
    ) -> None:
        self.local, self.s3 = local, s3
        self.remotes = [s3, *extra] if s3 else list(extra)
        self.stores: Mapping[StoreName, Repository] = {store.name: store for store in (local, *self.remotes)}
        self.journal_store: Repository = s3 or local
        for store in filter(None, (local, s3)):
            store.config = settings.repository(store.config)
        self.setting_problems = settings.problems  # As of the last reading of the S3 settings.

    @property
    def s3_options(self) -> S3Options | None:
        """The `etcd-s3` settings that are in use, for the checks of S3 itself."""
        return self.s3.backend.address if self.s3 else None

    @property
    def cache_error(self) -> str:
        """Why a repository could not write its cache file the last time, or empty."""
        return next((store.cache_error for store in self.remotes if store.cache_error), "")

    async def configure(self, settings: Settings) -> None:
        """Follow changed S3 settings, such as rotated keys."""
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
    settings: Settings, *, make_state: bool = True, extra: Sequence[Repository] = ()
) -> AsyncIterator[Storage]:
    """Open the repositories for the length of a block, and then close them all. No request is made yet.

    Without `make_state`, the state directory is used for a cache only if it exists.
    """
    s3 = None
    if settings.uses_s3:
        options = await asyncio.to_thread(settings.s3_options)
        cached = make_state or await _exists(settings.state_directory)
        s3 = _open_s3(options, settings.distribution, settings.state_directory / "cache" if cached else None)
    local = LocalStore(settings.snapshot_directory, settings.node, disk_reserve=settings.disk_reserve)
    storage = Storage(settings, local, s3, extra)
    try:
        yield storage
    finally:
        for store in storage.stores.values():
            await store.close()


def open_repository(address: S3Options | Path, distribution: Distribution) -> Repository:
    """Open a repository for reading by its `Backend.address`, as a child process does. Close it after use."""
    return LocalStore(address, "") if isinstance(address, Path) else _open_s3(address, distribution)


def _open_s3(options: S3Options, distribution: Distribution, cache_dir: Path | None = None) -> "S3Store":
    from coordinator.repository.s3_store import S3Store  # Slow to import, and not always needed.

    return S3Store(options, distribution, cache_dir)


async def _exists(directory: Path) -> bool:
    try:
        return await disk_at(directory).run_briefly(os.path.isdir, directory)
    except DiskHungError:
        return False
