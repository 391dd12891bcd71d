"""Keeping the S3 store's settings current: key files, the cluster's files and the S3 config Secret."""

import asyncio
import contextlib
from dataclasses import replace

import structlog

from coordinator.app.cluster_settings import (
    ask_for_node_args,
    ask_for_secret,
    remember_node_args,
    remember_secret,
)
from coordinator.app.supervisor import Supervisor
from coordinator.config.settings import Settings
from coordinator.core.disks import DiskHungError, disk_at
from coordinator.core.errors import CoordinatorError, UsageError
from coordinator.repository.storage import Storage
from coordinator.status.metrics import Metrics

log = structlog.get_logger()

INTERVAL_SECONDS = 30.0


class SettingsReloader:
    def __init__(self, settings: Settings, storage: Storage, jobs: Supervisor | None = None) -> None:
        self._jobs = jobs or Supervisor(Metrics())
        self._settings = settings
        self._storage = storage
        self._problem = ""
        self._flags = self._remembered_flags = settings.sources.node_args
        self._running: asyncio.Event | None = None

    async def run(self) -> None:
        while True:
            await asyncio.sleep(INTERVAL_SECONDS)
            await self.refresh()

    async def refresh(self) -> None:
        """Never raises: the last good settings stay. Callers that come together share one reading."""
        if self._running:
            await self._running.wait()
        elif self._storage.s3:
            self._running = done = asyncio.Event()
            try:
                await self._read()
                self._problem = ""
                self._jobs.succeeded("rotation")
            except CoordinatorError as error:
                if str(error) != self._problem:
                    log.warning("going on with the S3 settings as last seen", error=str(error))
                self._problem = str(error)
                self._jobs.failed("rotation", str(error))
            except Exception as error:  # Each round waits for this, and must go on.
                self._jobs.crashed("rotation", error)
            finally:
                self._running = None
                done.set()

    async def _read(self) -> None:
        started = self._settings
        secret = await ask_for_secret(started) if started.uses_s3_secret else None
        if self._flags:  # They repeat its files, so old ones would hide a changed bucket.
            with contextlib.suppress(CoordinatorError):
                self._flags = await ask_for_node_args(started) or self._flags
        sources = replace(started.sources, s3_secret=secret, node_args=self._flags)
        current = (await asyncio.to_thread(sources.resolve)).settings
        if not current.uses_s3 or current.etcd_s3_config_secret != started.etcd_s3_config_secret:
            raise UsageError(
                "the cluster has turned S3 off or changed its Secret's name", "restart to follow"
            )
        await self._storage.configure(current)
        state = disk_at(started.state_directory)
        try:
            if self._flags and self._flags != self._remembered_flags:
                await state.run_briefly(remember_node_args, started, self._flags)
                self._remembered_flags = self._flags
            if secret:
                await state.run_briefly(remember_secret, started, secret)
        except DiskHungError as error:
            log.warning("cannot keep the cluster's settings for an outage", error=str(error))
