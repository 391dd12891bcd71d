"""k3s hosts on SQLite with the rules of `k3s_server_double`, for the real `recover` commands."""

import json
import secrets
import shutil
from pathlib import Path
from types import SimpleNamespace

from tests.support.k3s_cluster import NODES, LiveServer, _Api, _object, _serve
from tests.support.k3s_server_double import RefusedError, Server, fingerprint, read, write
from tests.support.sqlite import KineCluster, KineTable, live_keys


def files_of_database(database):
    return [Path(f"{database}{suffix}") for suffix in ("", "-wal", "-shm")]


def end_abruptly(table):
    """Close a `KineTable` as a killed process does, which leaves its latest rows in the write-ahead log."""
    contents = {path: path.read_bytes() for path in files_of_database(table.path)}
    table.close()
    for path, content in contents.items():
        path.write_bytes(content)


class SqliteServer(LiveServer):
    """A host whose `table` stands for kine while it runs. Its coordinator's unit starts no process."""

    table = None

    @property
    def database(self):
        return self.sqlite_file(self.service_settings())

    def start(self):
        settings = self.service_settings()
        if not self.database.exists():
            self._begin_cluster(settings)
        super().start()

    def stop(self, *processes):
        super().stop(*processes)
        if "service" in processes and self.table:
            end_abruptly(self.table)
            self.table = None

    def keys(self, prefix):
        found = {key.decode(): value for key, value in live_keys(self.database).items()}
        return {key: value.decode() for key, value in found.items() if key.startswith(prefix)}

    def has_datastore(self):
        return self.runs("service")

    def _begin_cluster(self, settings):
        bootstrap = self._found(settings | {"cluster-init": True})
        files = bootstrap["files"]  # It keeps the keys that it finds.
        files |= {name: (self.data / name).read_text() for name in files if (self.data / name).exists()}
        shutil.rmtree(self.data / "db/etcd")
        table = KineTable(self.database, self._new_uid())
        table.put(f"/bootstrap/{bootstrap['token']}", json.dumps(bootstrap).encode())
        table.close()

    def _new_uid(self):
        return secrets.token_hex(16)

    def _run_on_sqlite(self, database, settings):
        if settings.get("node-ip", self.address) != self.address:
            raise RefusedError(f"{settings['node-ip']} is not an address of this host")
        self._issue_certificates()
        if not (file := self.root / "etc/rancher/node/password").exists():
            write(file, secrets.token_hex(16))
        node, self.table = self._node(settings), KineTable(database)
        self.table.connection.executescript("PRAGMA journal_mode = WAL; PRAGMA wal_autocheckpoint = 0")
        password = fingerprint(read(file))
        if self.keys(key := f"/node-password/{node}").get(key, password) != password:
            raise RefusedError("Node password rejected, duplicate hostname or contents may not match")
        self.table.put(key, password.encode())
        self._serve_api(database, settings)
        self.set("service")

    def _serve_api(self, database, settings):
        node, status = self._node(settings), {"addresses": [{"type": "InternalIP", "address": self.address}]}
        labels = {"node-role.kubernetes.io/control-plane": "true"}
        self.table.put(NODES + node, _object("Node", status, name=node, labels=labels).encode())
        self._api = _serve(_Api((self.address, self.owner.api_port), self, self), self)

    _restart_coordinator = Server._restart_coordinator


class KineServer(SqliteServer):
    """A host that runs the real kine under the real API server, whose client is `kube`."""

    _servers = None

    @property
    def kube(self):
        return self._servers.kube

    def stop(self, *processes):
        super().stop(*processes)
        if "service" in processes and self._servers:
            self._servers.close()
            self._servers = None

    def _new_uid(self):
        return None  # The API server creates kube-system.

    def _serve_api(self, database, settings):
        self.table.close()
        self.table, host = None, SimpleNamespace(database=database, server=self.data)
        self._servers = KineCluster(host, self.host.directory / f"servers-{secrets.token_hex(4)}")
        if argument := settings.get("kube-apiserver-arg"):
            self.kube.encryption_config = self.path(argument.removeprefix("encryption-provider-config="))
        self._servers.start()
