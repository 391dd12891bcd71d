"""The stores that the settings describe. Needs neither etcd nor Kubernetes."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path

import structlog

from coordinator.config.problems import log_problems
from coordinator.config.repositories import StoreName
from coordinator.config.s3 import S3Options
from coordinator.config.settings import Settings
from coordinator.core.disks import DiskHungError, disk_at
from coordinator.core.errors import CoordinatorError
from coordinator.repository.copies import Copy
from coordinator.repository.local_store import LocalStore
from coordinator.repository.notes import list_with_notes
from coordinator.repository.repository import Repository

log = structlog.get_logger()


class Storage:
    def __init__(
        self,
        settings: Settings,
        local: LocalStore,
        s3: Repository | None,
        s3_options: S3Options | None,
        extra: Sequence[Repository] = (),
    ) -> None:
        self.local = local
        self.s3 = s3
        self.s3_options = s3_options
        self.remotes = [*([s3] if s3 else []), *extra]
        self.stores: Mapping[StoreName, Repository] = {store.name: store for store in (local, *self.remotes)}
        for store in (local, s3):
            if store:
                store.config = settings.repository(store.config)
        self.setting_problems = settings.problems  # As of the last reading of the S3 settings.

    async def configure(self, settings: Settings) -> None:
        """Follow changed S3 settings."""
        from coordinator.repository.s3_store import S3Store

        options = await asyncio.to_thread(settings.s3_options)
        if isinstance(self.s3, S3Store) and options != self.s3_options:
            await self.s3.configure(options)
            self.s3_options = options
            log.info("the S3 settings have changed", location=self.s3.location(""))
        if self.s3:
            self.s3.config = settings.repository(self.s3.config)
        log_problems(problem for problem in settings.problems if problem not in self.setting_problems)
        self.setting_problems = settings.problems

    @property
    def cache_error(self) -> str:
        """Why the S3 store could not write its cache file the last time, or empty."""
        from coordinator.repository.s3_store import S3Store

        return self.s3.cache_error if isinstance(self.s3, S3Store) else ""

    @property
    def journal_store(self) -> Repository:
        return self.s3 or self.local

    async def copies(self) -> tuple[list[Copy], list[str]]:
        """The copies of the stores that answer, and the errors of those that do not."""
        copies: list[Copy] = []
        errors: list[str] = []

        async def collect(store: Repository) -> None:
            try:
                copies.extend(await list_with_notes(store, self.stores.values()))
            except CoordinatorError as error:
                errors.append(str(error))

        await asyncio.gather(*map(collect, self.stores.values()))
        return copies, errors


async def _exists(directory: Path) -> bool:
    try:
        return await disk_at(directory).run_briefly(os.path.isdir, directory)
    except DiskHungError:
        return False


@contextlib.asynccontextmanager
async def open_storage(
    settings: Settings, *, make_state: bool = True, extra: Sequence[Repository] = ()
) -> AsyncIterator[Storage]:
    """Without `make_state`, a state directory is used only if it exists."""
    s3 = options = None
    if settings.uses_s3:
        from coordinator.repository.s3_store import S3Store  # Slow to import, and not always needed.

        options = await asyncio.to_thread(settings.s3_options)
        cached = make_state or await _exists(settings.state_directory)
        s3 = S3Store(options, settings.distribution, settings.state_directory / "cache" if cached else None)
    storage = Storage(
        settings,
        LocalStore(settings.snapshot_directory, settings.node, disk_reserve=settings.disk_reserve),
        s3,
        options,
        extra,
    )
    try:
        yield storage
    finally:
        for store in storage.stores.values():
            await store.close()
