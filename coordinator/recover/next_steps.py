"""Looks at this host to choose which of the procedures in `steps.py` follows a restore."""

import os
from pathlib import Path

from coordinator.config.directory import unlisted_beside
from coordinator.config.settings import Settings
from coordinator.core.names import snapshot_name
from coordinator.core.times import now
from coordinator.host.installation import kubeadm_member, rancher_manages_host, server_config, server_service
from coordinator.recover import steps
from coordinator.restore.data_directory import DataDirectoryLayout
from coordinator.restore.restorer import RestoreResult


def add_next_steps(
    result: RestoreResult,
    settings: Settings,
    layout: DataDirectoryLayout | None,
    *,
    has_token: bool,
    without_rancher: bool,
) -> None:
    """Fill in `result.next_steps`, the shell lines that start a cluster from what was restored. Blocking.

    `layout` describes the restored data directories, and is None if the restore wrote a file. `has_token`
    says that the server token is known and was not ignored, so that the steps may name its file.
    `result.under_rancher` is set if Rancher manages the cluster, unless `without_rancher` asks for the steps
    of a restore by hand.
    """
    result.under_rancher = not without_rancher and (result.under_rancher or rancher_manages_host(settings))
    # The steps read the token's file again, which a pipe does not allow.
    reusable = has_token and settings.token_file and os.path.isfile(settings.token_file)
    server = (settings.distribution, settings.server_directory, settings.token_file if reusable else None)
    path, sqlite_file = Path(result.path), settings.sqlite_file
    if sqlite_file and sqlite_file.is_symlink():  # SQLite keeps its log beside the file to which that leads.
        sqlite_file = Path(os.path.realpath(sqlite_file))
    if layout:
        result.next_steps = steps.steps_for_directories(layout, kubeadm_member())
    elif result.snapshot and result.snapshot.datastore == "sqlite":
        result.under_rancher = False  # It restores only etcd.
        service = server_service(settings)
        result.next_steps = steps.steps_for_sqlite(path, *server, service=service, sqlite_file=sqlite_file)
    elif result.under_rancher:
        name = snapshot_name("restored", settings.node, int(now().timestamp()), compressed=False)
        result.next_steps = steps.steps_under_rancher(path, settings.server_directory, name)
    else:
        snapshots = settings.snapshot_directory
        result.next_steps = steps.steps_for_file(
            path,
            *server,
            config=server_config(settings),
            own_directories=(snapshots, unlisted_beside(snapshots), settings.state_directory),
            service=server_service(settings),
            sqlite_file=sqlite_file,
        )
