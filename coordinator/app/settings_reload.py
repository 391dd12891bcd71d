"""Reads the remote stores' settings again while the service runs, so that rotated keys need no restart.

They can come from key files, from the k3s or RKE2 server's files and flags, and from S3 config Secrets. Each
store is read by itself, so one whose settings are broken holds back no other.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from pathlib import Path

import structlog

from coordinator.app import cluster_settings
from coordinator.app.supervisor import Supervisor
from coordinator.config.destinations import Destination
from coordinator.config.settings import Settings
from coordinator.core.disks import DiskHungError, disk_at
from coordinator.core.errors import CoordinatorError, UsageError, fields_of
from coordinator.core.models import Reason
from coordinator.repository.storage import Storage

log = structlog.get_logger()

INTERVAL_SECONDS = 30.0
RELOAD_JOB = "rotation"  # The name in the metrics and the status.


class SettingsReloader:
    """Keeps the remote stores' settings current, and reports the cluster's settings that cannot be used."""

    def __init__(self, settings: Settings, storage: Storage, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._settings = settings
        self._current = settings  # With the `s3` store's settings as last read.
        self._secrets = dict(settings.sources.destination_secrets)  # As last seen.
        self._storage = storage
        self._last_errors: set[str] = set()
        self._flags = self._remembered_flags = settings.sources.node_args
        self._running: asyncio.Event | None = None

    async def run(self, also: Callable[[], Awaitable[object]] | None = None) -> None:
        """Refresh the settings at intervals, until cancelled. `also` shares those wake-ups."""
        while True:
            await asyncio.sleep(INTERVAL_SECONDS)
            if also:
                await also()
            await self.refresh()

    async def refresh(self) -> None:
        """Read the settings again and apply them. Calls that overlap share one reading.

        It never raises: after an error, the last good settings stay.
        """
        if self._running:
            await self._running.wait()
        elif self._settings.uses_s3 or self._settings.destinations:
            self._running = done = asyncio.Event()
            try:
                await self._read_all()
            except Exception as error:  # Each round waits for this, and must go on.
                self._supervisor.crashed(RELOAD_JOB, error)
            finally:
                self._running = None
                done.set()

    async def reasons(self) -> list[Reason]:
        """Return a status reason for each of the k3s or RKE2 server's settings that cannot be used.

        The S3 settings are judged as last reloaded, and all others as they were when the service started.
        """
        at_start = [p for p in self._settings.problems if not p.setting.startswith("etcd-s3")]
        return [
            Reason(
                level="problem" if problem.stops else "note",
                text=f"The setting {problem.text}.",
                remedy=f"{problem.remedy[0].upper()}{problem.remedy[1:]}. Then restart the coordinator.",
            )
            for problem in dict.fromkeys((*at_start, *self._storage.setting_problems))
        ]

    async def _read_all(self) -> None:
        errors: set[str] = set()

        async def each_by_itself(readings: Iterable[Awaitable[None]]) -> None:
            for outcome in await asyncio.gather(*readings, return_exceptions=True):
                if isinstance(outcome, CoordinatorError):
                    errors.add(str(outcome))
                elif outcome is not None:
                    raise outcome

        s3 = [self._read_s3()] if self._settings.uses_s3 else []
        await each_by_itself([*s3, *map(self._read_secret, self._settings.destination_secrets)])
        if self._current.destinations:
            settings = self._current.with_destination_secrets(dict(self._secrets))
            await each_by_itself(self._read_destination(settings, one) for one in settings.destinations)
        for error in sorted(errors - self._last_errors):
            log.warning("going on with a store's settings as last seen", error=error)
        self._last_errors = errors
        self._supervisor.report(RELOAD_JOB, "; ".join(sorted(errors)))

    async def _read_secret(self, name: str) -> None:
        """Read a destination's config Secret, and keep it for an outage."""
        settings = self._settings
        try:
            self._secrets[name] = values = await cluster_settings.ask_for_destination_secret(settings, name)
            state = disk_at(settings.state_directory)
            await state.run_briefly(cluster_settings.remember_secret, settings, values, name)
        except CoordinatorError as error:
            raise UsageError(f"config-secret {name}: {error.cause}", error.remedy) from error

    async def _read_destination(self, settings: Settings, destination: Destination) -> None:
        """Give a destination's store its keys as they are now, unless they cannot be used."""
        name = destination.name
        # A key file may be on a mount that hangs, and each round waits for this.
        disk = disk_at(next(iter(destination.key_files), Path("/")).parent)
        try:
            options = await disk.run_briefly(settings.destination_options, destination)
            if unusable := getattr(options, "unusable", ""):
                raise UsageError(*fields_of(unusable))
            await self._storage.configure_destination(name, options, settings.retention(name))
        except CoordinatorError as error:
            raise UsageError(f"destination {name}: {error.cause}", error.remedy) from error

    async def _read_s3(self) -> None:
        started = self._settings
        secret = await cluster_settings.ask_for_secret(started) if started.uses_s3_secret else None
        if self._flags:  # The server's flags repeat its files, so stale flags would hide a changed bucket.
            with contextlib.suppress(CoordinatorError):
                self._flags = await cluster_settings.ask_for_node_args(started) or self._flags
        sources = replace(started.sources, s3_secret=secret, node_args=self._flags)
        current = (await asyncio.to_thread(sources.resolve)).settings
        secret_changed = current.etcd_s3_config_secret != started.etcd_s3_config_secret
        if secret_changed or not current.uses_s3:
            raise UsageError(
                "the cluster has turned S3 off or changed its Secret's name", "restart to follow"
            )
        await self._storage.configure(current)
        self._current = current
        state = disk_at(started.state_directory)
        try:
            if self._flags and self._flags != self._remembered_flags:
                await state.run_briefly(cluster_settings.remember_node_args, started, self._flags)
                self._remembered_flags = self._flags
            if secret:
                await state.run_briefly(cluster_settings.remember_secret, started, secret)
        except DiskHungError as error:
            log.warning("cannot keep the cluster's settings for an outage", error=str(error))
