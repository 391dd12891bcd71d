"""A k3s host on SQLite: with a stand-in for kine, which needs no Go, or with kine under an API server."""

import contextlib
import json
import sqlite3
from pathlib import PurePosixPath

from coordinator.rig.certificates import Authority
from coordinator.rig.instance import Instance
from coordinator.rig.kine import Kine
from coordinator.rig.kube import ApiServer
from coordinator.rig.network import Subnet
from coordinator.rig.process import Started
from tests.support.hosts import TOKEN, Host, write
from tests.support.services import hyphenated

UID = "11111111-2222-3333-4444-555555555555"
_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = OFF;
PRAGMA wal_autocheckpoint = 0;
CREATE TABLE kine (
    id INTEGER PRIMARY KEY AUTOINCREMENT, name {name_type}, created INTEGER, deleted INTEGER,
    create_revision INTEGER, prev_revision INTEGER, lease INTEGER, value BLOB, old_value BLOB
);
CREATE INDEX kine_name_id_index ON kine (name, id);
CREATE INDEX kine_id_deleted_index ON kine (id, deleted);
CREATE UNIQUE INDEX kine_name_prev_revision_uindex ON kine (name, prev_revision);
"""


class KineTable:
    """Writes kine's table as kine does. Its rows stay in the write-ahead log until it is closed.

    Keep no other handle on the files in this process: closing one would drop SQLite's locks.
    """

    def __init__(self, path, uid=UID, name_type="TEXT"):
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path = path
        self.connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        if not self.connection.execute("SELECT 1 FROM sqlite_master").fetchall():
            self.connection.executescript(_SCHEMA.format(name_type=name_type))
            self.put("compact_rev_key", b"")
            if uid:
                self.put_object("Namespace", "namespaces/kube-system", uid=uid)

    def put(self, key, value):
        """Write a key, or delete it if `value` is None. Return the revision."""
        key = key.encode() if isinstance(key, str) else key
        newest = (
            "SELECT id, deleted, create_revision, value FROM kine WHERE name = CAST(? AS TEXT) ORDER BY -id"
        )
        rows = self.connection.execute(newest, (key,)).fetchall()
        previous, absent, created_at, old = rows[0] if rows else (0, 1, 0, None)
        row = key, absent, value is None, 0 if absent else created_at or previous, previous, value, old
        insert = "INSERT INTO kine VALUES (NULL, CAST(? AS TEXT), ?, ?, ?, ?, 0, ?, ?)"
        return self.connection.execute(insert, row).lastrowid

    def put_object(self, kind, key, uid="uid", **fields):
        _, *namespace, name = key.split("/")
        metadata = {"name": name, "uid": uid} | ({"namespace": namespace[0]} if namespace else {})
        document = {"apiVersion": "v1", "kind": kind, "metadata": metadata} | fields
        return self.put(f"/registry/{key}", json.dumps(document).encode())

    def compact(self, revision):
        self.connection.executescript(f"""
            BEGIN;
            UPDATE kine SET prev_revision = {revision} WHERE name = 'compact_rev_key';
            DELETE FROM kine WHERE (deleted AND id <= {revision}) OR id IN (
                SELECT prev_revision FROM kine WHERE name != 'compact_rev_key' AND id <= {revision}
            );
            COMMIT;
        """)

    def close(self):
        self.connection.close()


def query(path, statement, *parameters):
    """Run a statement on a database as any other program would. Text comes as bytes."""
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.text_factory = bytes
        return connection.execute(statement, parameters).fetchall()


def live_keys(path):
    """Return the value of each key that a server would serve from the database."""
    newest = "SELECT name, value, deleted, max(id) FROM kine WHERE name != 'compact_rev_key' GROUP BY name"
    return {name: value for name, value, deleted, _ in query(path, newest) if not deleted}


class SqliteHost(Host):
    """The files of a k3s server named n1 that runs on SQLite. `database` is not created here."""

    def __init__(self, root, **config):
        super().__init__(root)
        self.root, self.database = root, self.server / "db/state.db"
        write(self.config, {"node-name": "n1"} | hyphenated(config))
        write(self.server / "token", TOKEN + "\n")
        self._instances = 0

    def settings(self, extra=None, **settings):
        """Return settings that say only where the host's files are, and turn the schedules off."""
        place = {"cluster-config": str(self.config), "data-dir": str(self.data)}
        schedules = {"etcd-snapshot-schedule-cron": "off", "drill-schedule-cron": "off"}
        return place | schedules | (extra or {}) | hyphenated(settings)

    def coordinator(self, extra=None, **settings):
        self._instances += 1
        return Instance(self.root / f"instance-{self._instances}", self.settings(extra, **settings))


class KineCluster(Started):
    """The real kine on a host's database, under the real API server. Their own files are in `directory`."""

    def __init__(self, host, directory):
        self.host, self.subnet = host, Subnet()
        self.kine = Kine(host.database, directory / "kine.log", self.subnet.host(1), self.subnet.port())
        authority, address = Authority(directory / "tls"), (self.subnet.host(100), self.subnet.port())
        self.kube = ApiServer(directory, authority.directory, *address, [self.kine.url], None)
        self.kube.issue_credentials(authority)

    def start(self):
        write(self.host.server / "cred/admin.kubeconfig", self.kube.kubeconfig.read_text())
        self.kine.start()
        self.kube.start()
        return self

    def kill(self):
        """End both as a power cut would, which leaves the write-ahead log behind."""
        self.kube.kill()
        self.kine.kill()

    def close(self):
        self.kill()
        self.subnet.close()


def listed_by_k3s(host, folder):
    """Return the names that k3s would take for etcd snapshots, on the host and in a `machines.Folder`."""
    files = [path.name for path in host.snapshots.rglob("*") if not path.is_dir()]
    keys = map(PurePosixPath, folder.minio.keys(folder.bucket, "f"))
    return sorted(files + [key.name for key in keys if key.parent.name != ".metadata"])
