"""Recovers a k3s server that keeps its data in SQLite. It has no peers, so no etcd is ever asked.

The restored file takes the place of the old one while the server is stopped. The server then writes its CAs
and encryption keys anew from that file, where they are encrypted with the token.
"""

import json
import os
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from coordinator.config.server.discovery import DataDirectory
from coordinator.config.server.sqlite import sqlite_file_in
from coordinator.core.errors import CoordinatorError, PermanentError, WarningText, describe
from coordinator.core.sqlite_files import side_paths
from coordinator.core.threads import in_thread
from coordinator.datastores.sqlite import table
from coordinator.recover.checks import REPLACE_FLAG
from coordinator.recover.host_data import HostData, read_host_data
from coordinator.recover.k3s import inspection
from coordinator.recover.k3s.procedure import ServerProcedure
from coordinator.recover.k3s.server import DATABASE, ETCD_FILES, Server
from coordinator.recover.k3s.setup import BY_HAND, ServerSetup, Values
from coordinator.recover.plan import Plan, PlannedHost
from coordinator.recover.procedure import HostState, Step


class SqliteServer(Server):
    """A server whose database is one file."""

    @property
    def database(self) -> Path:
        return Path(self.facts["sqlite-file"])

    @property
    def side_files(self) -> list[Path]:
        """Where SQLite keeps its log. It would apply an old one to the restored file, and so corrupt that."""
        return side_paths(self.database)

    @property
    def database_paths(self) -> list[Path]:
        # A file that is left at the usual place would be taken for the cluster's in a later move to etcd.
        others = ETCD_FILES if self.facts["is-usual-file"] else DATABASE
        return [*map(self.path, others), *self.side_files, self.database]

    def database_in(self, setup: ServerSetup) -> Path | None:
        """Return the file that the settings name, or None if their datastore-endpoint is not SQLite."""
        endpoint = setup.value("datastore-endpoint") or "sqlite://"
        if (named := sqlite_file_in(endpoint, DataDirectory(Path(setup.data_directory)))) is None:
            return None
        path = self.job.machine.path(named)
        # SQLite keeps its log beside the file to which a link leads.
        return Path(os.path.realpath(path) if path.is_symlink() else os.path.normpath(path))

    def lasting_settings(self, setup: ServerSetup, token: str) -> Values:
        """Also turn off what would have the server move the restored data to etcd, or join another's."""
        settings = super().lasting_settings(setup, token)
        setup = setup.with_settings(settings)
        if setup.is_on("cluster-init"):
            settings["cluster-init"] = ["false"]
        if setup.value("server"):
            settings["server"] = [""]
        return settings


class SqliteProcedure(ServerProcedure):
    """The recovery of a k3s server on SQLite."""

    _server_class = SqliteServer
    _server: SqliteServer

    @classmethod
    def replacing_steps(cls, plan: Plan, lost: Sequence[PlannedHost]) -> list[str]:
        return []  # No other server has the data.

    async def inspect(self) -> HostState:
        server, facts = self._server, self._server.facts
        setup = await inspection.find_server(server)
        installed = await in_thread(server.read_setup, unit=facts["old-unit"])
        if (database := await in_thread(server.database_in, setup)) is None:
            raise PermanentError(
                "the plan is for SQLite, and this k3s has a datastore-endpoint that names another database",
                "remove that setting, or restore that database from a backup of its own",
            )
        facts["sqlite-file"], facts["had-quorum"] = str(database), facts["had-api"]
        real = await in_thread(set, map(os.path.realpath, (database, server.path("db/state.db"))))
        facts["is-usual-file"] = "yes" * (len(real) == 1)
        facts["left-out"] = json.dumps(inspection.left_out(server, ()))
        data = await self._read_data(installed)
        state = await inspection.check_host(server, setup)
        problems = [*await in_thread(list, self._problems(installed, data)), *state.problems]
        warnings = [*state.warnings, *self._warnings(data)]
        return replace(state, data=data, disk=database.parent, problems=problems, warnings=warnings)

    def apply_steps(self) -> list[Step]:
        swap = partial(in_thread, self._swap_database)
        instead: dict[str, list[Step]] = {
            "write": [Step("write", "Write the restored database.", self._write)],
            "wait": [],
            # With neither a database nor keys, a server that is started by mistake would make new keys.
            "aside": [
                Step("database", "Move the old database aside, and the restored one into its place.", swap),
                Step("aside", "Move the old certificates and token aside.", self._move_aside),
            ],
            "reset": [],
        }
        return [own for step in super().apply_steps() for own in instead.get(step.name, [step])]

    def _undo_wait(self) -> None:
        return None

    async def _read_data(self, installed: ServerSetup) -> HostData | None:
        """Read the database that the server has used, or else the one that is in the restored one's place."""
        server = self._server
        etcd = self._old_directory.etcd / "member/snap/db"
        if await in_thread(etcd.exists):
            return await read_host_data(etcd)
        used = await in_thread(server.database_in, installed) or server.database
        return await in_thread(lambda: _read_sqlite_data(used) or _read_sqlite_data(server.database))

    def _problems(self, installed: ServerSetup, data: HostData | None) -> Iterator[CoordinatorError]:
        job, directory = self.job, self._old_directory
        joins = installed.value("server") and not installed.value("datastore-endpoint")
        has_joined = joins and directory.has_server_data
        if (directory.has_etcd or has_joined) and not job.replaces_cluster:
            remedy = f"to go back to SQLite, {BY_HAND}"
            if not self._is_own(data):
                remedy += f"; or if this is a new installation, add {REPLACE_FLAG}"
            # Other servers may have joined since, of which the plan knows nothing.
            yield PermanentError("the plan is for SQLite, and this k3s has moved to etcd", remedy)
        elif self._server.facts["had-api"] and self._has_all(data) and not job.plan.point.chosen:
            yield PermanentError(
                "no restore is needed: k3s is ready, and has all the data of the newest snapshot",
                "to roll it back all the same, make a plan that names a snapshot, such as 'latest'",
            )

    def _warnings(self, data: HostData | None) -> Iterator[str]:
        point = self.job.plan.point
        is_unexpected = self._server.is_empty or not point.chosen
        if data and self._is_own(data) and data.revision > point.revision and is_unexpected:
            yield WarningText(
                f"this host's database goes on to revision {data.revision}, and the plan's snapshot ends at "
                f"{point.revision}",
                "to keep those changes, run 'coordinator save', and make a new plan",
            )

    def _is_own(self, data: HostData | None) -> bool:
        return bool(data and data.uid and data.uid == self.job.plan.cluster_uid)

    def _has_all(self, data: HostData | None) -> bool:
        return bool(data and self._is_own(data) and data.revision >= self.job.plan.point.revision)

    @property
    def _old_directory(self) -> DataDirectory:
        return DataDirectory(self.job.machine.path(self._server.facts["old-data-dir"]))

    async def _write(self) -> None:
        await self.job.data.to_file(await in_thread(self.job.progress.staging, self._server.database))

    def _swap_database(self) -> None:
        server, progress = self._server, self.job.progress
        # All old files go first, so that `undo` takes away all new ones before it brings any of them back.
        for path in server.database_paths:
            progress.move_aside(path)
        if progress.beside(server.database, "recovery").exists():
            for path in server.side_files:  # After an interruption, someone may have started the server.
                progress.displace(path)
        progress.place(server.database)


def _read_sqlite_data(database: Path) -> HostData | None:
    """Read kine's database with its write-ahead log, or return None if there is none. Blocking.

    It changes no file. Only for a log that has lost its -shm, SQLite makes that index anew.
    """
    if not os.path.exists(database):
        return None
    options, found = "immutable=1", HostData()
    if os.path.exists(f"{database}-wal"):
        options = "mode=ro&readonly_shm=1" if os.path.exists(f"{database}-shm") else "mode=ro"
    try:
        with table.connect(database, options) as connection:
            found.uid = table.cluster_uid(connection) or ""
            found.revision = table.revision(connection)
    except (sqlite3.Error, ValueError, TypeError, AttributeError) as error:  # Damage can change a type too.
        found.damage = describe(error)
    return found
