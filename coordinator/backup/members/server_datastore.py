"""Tells which datastore the k3s or RKE2 server on this host has now, where the settings were detected."""

import contextlib
import os
from pathlib import Path

from coordinator.backup.members.problems import MemberProblem
from coordinator.config.server.discovery import DataDirectory
from coordinator.config.settings import Configuration, Settings
from coordinator.core.disks import disk_at
from coordinator.core.errors import CoordinatorError
from coordinator.core.names import DatastoreKind

Place = tuple[DatastoreKind, Path | None]  # The kind, and SQLite's file.


def is_named_by_user(settings: Settings) -> bool:
    """Whether the coordinator's own settings say which datastore to save."""
    return bool({"sqlite-file", "etcd-endpoints"} & settings.sources.own.keys())


def data_directory(settings: Settings) -> DataDirectory:
    return DataDirectory(settings.server_directory.parent)


def present_datastore(settings: Settings) -> tuple[Configuration, Place | None]:
    """Read the server's settings again, and say which datastore they name. None if it has none. Blocking."""
    now = settings.sources.resolve()
    cluster, settings = now.cluster, now.settings
    if settings.sqlite_file or (
        cluster and (cluster.external_datastore or data_directory(settings).has_etcd)
    ):
        return now, (settings.datastore, settings.sqlite_file)
    return now, None


def _lacks_own_datastore(settings: Settings) -> bool:
    """Whether a server is seen to have no datastore. One that joins others needs none. Blocking."""
    now, place = present_datastore(settings)
    if place or not now.cluster or "server" in now.cluster.values:
        return False
    data = data_directory(settings)
    return not (data.is_forbidden or os.path.exists(data.sqlite))


async def missing_datastore(settings: Settings) -> MemberProblem | None:
    """Report a k3s server that has no datastore at all. Without state.db, the settings take it for etcd's."""
    if settings.distribution == "k3s" and not is_named_by_user(settings):
        with contextlib.suppress(CoordinatorError, OSError):
            if await disk_at(settings.server_directory).run_briefly(_lacks_own_datastore, settings):
                data = data_directory(settings)
                return MemberProblem(
                    f"k3s has no datastore here: there is no SQLite database {data.sqlite}, nor {data.etcd}",
                    "start k3s if it is new, restore a snapshot if its data was lost, or correct data-dir",
                )
    return None
