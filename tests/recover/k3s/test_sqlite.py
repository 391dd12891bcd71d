"""Recoveries of a k3s server on SQLite through the real commands, on stand-in programs."""

import base64
import contextlib
import itertools
import json
import os

import pytest
import yaml

from coordinator.config.server import discovery
from coordinator.recover import live, progress, waits
from coordinator.recover.k3s import peers
from coordinator.rig.instance import write_config
from tests.recover import toy
from tests.recover.k3s.sites import KILLED, TOKEN, files_of, leftovers_of
from tests.support.k3s_cluster import NAMESPACE, Cluster
from tests.support.k3s_server_double import read, write
from tests.support.k3s_sqlite import KineServer, SqliteServer, files_of_database
from tests.support.kits import encryption_config
from tests.support.machines import age_key
from tests.support.restores import invoke
from tests.support.sqlite import query

SAVED, LATER = {"/data/saved": "1"}, {"/data/saved": "1", "/data/later": "2"}


class Site:
    """A remote store, the age key, and hosts on which commands run inside this process."""

    def __init__(self, cluster, directory, monkeypatch):
        self.cluster, self.directory, self._monkeypatch = cluster, directory, monkeypatch
        identity, self._recipient = age_key(directory / "age.key")
        (directory / "remote").mkdir()
        remote = {"name": "remote", "url": f"file://{directory}/remote"}
        self.settings = {"destinations": [remote], "identity-file": str(identity)}
        self.server_class, self._plans, self._path = SqliteServer, itertools.count(), os.environ["PATH"]

    def host(self, number=1):
        """Return a host on which k3s is installed, and has not been started."""
        server = self.server_class(self.cluster, self.cluster.subnet.host(number), "cp1", self.settings)
        server.host.settings["data-dir"] = server.data.parent  # The default lies outside the test's files.
        return server.install()

    def build(self, *flags, **config):
        """Return a running server with a stored snapshot of `SAVED`, which has gone on to `LATER`."""
        server = self.host()
        write(server.data / "token", TOKEN)
        server.install("--node-ip", server.address, *flags, config={"node-name": "cp1", **config}).boot()
        server.table.put("/data/saved", b"1")
        self.save(server)
        server.table.put("/data/later", b"2")
        return server

    def save(self, server):
        keys = ("--encrypt-to", self._recipient, "--recovery-kit-to", self._recipient)
        self.run(server, "save", "--etcd-snapshot-compress", *keys)

    def replace(self, server, number=1):
        server.destroy()
        return self.host(number)

    def run(self, server, *args, code=0):
        self._monkeypatch.setattr(discovery, "ROOT", server.root)
        self._monkeypatch.setenv("PATH", f"{server.host.bin}{os.pathsep}{self._path}")
        config = write_config(server.host.directory / "config.yaml", server.host.settings)
        self.said = invoke(*args, "--config", config, code=code).output
        assert TOKEN not in self.said
        return self.said

    def plan(self, server, *args, code=0):
        file = self.directory / f"plan-{next(self._plans)}.json"
        self.run(server, "recover", "plan", "--to", file, *args, code=code)
        return file

    def apply(self, server, plan, *args, code=0):
        return self.run(server, "recover", "apply", plan, "--yes", *args, code=code)

    def undo(self, server):
        self.run(server, "recover", "undo", "--yes")
        if server._starting:
            server.wait_for_start()

    def refusal(self, server, plan, *args):
        before = names_and_sizes(server)
        said = self.apply(server, plan, *args, code=1)
        assert "Nothing was stopped or changed" in said and names_and_sizes(server) == before
        return said


@pytest.fixture
def site(tmp_path, monkeypatch):
    def no_etcd(url, *_):
        pytest.fail(f"etcd was asked at {url}")

    for module in (live, peers):
        monkeypatch.setattr(module, "probe_member", no_etcd)
    monkeypatch.setattr(waits, "HOST_SECONDS", 30)
    monkeypatch.delenv("COORDINATOR_CLUSTER_CONFIG")
    with Cluster(tmp_path / "hosts", "k3s") as cluster:
        yield Site(cluster, tmp_path, monkeypatch)


def names_and_sizes(server):
    """Describe the host's files without opening them, which would drop the running stand-in's locks."""
    return {path: path.stat().st_size for path in server.root.rglob("*") if path.is_file()}


def database_of(server):
    return {path.name: path.read_bytes() for path in files_of_database(server.database) if path.exists()}


def lasting_settings(server):
    return yaml.safe_load(read(server.config.with_name("config.yaml.d") / "zzz-recovered.yaml")) or {}


def assert_recovered(server, plan):
    assert server.runs("service") and server.runs("enabled") and not (server.journal or leftovers_of(server))
    assert server.keys("/data/") == SAVED
    [(revision,)] = query(server.database, "SELECT max(id) FROM kine")
    assert revision >= json.loads(plan.read_text())["start_revision"]


def test_a_running_server_is_rolled_back_only_to_a_named_snapshot_and_undo_returns_its_last_write(site):
    server = site.build()
    server.table.put_object("ConfigMap", "configmaps/default/new")
    server.set("coordinator")
    said = site.refusal(server, site.plan(server))
    assert "no restore is needed" in said and "run 'coordinator save'" in said

    plan, files = site.plan(server, "latest"), files_of(server)
    assert "configmaps: 1 created (default/new)" in site.said and "on SQLite, kit cp1-" in site.said
    assert "etcd" not in site.said.replace(str(site.directory), "")
    said = site.apply(server, plan)
    assert_recovered(server, plan)
    assert "etcd" not in said.replace(str(site.directory), "") and "systemctl restart k3s-agent" in said
    assert server.runs("coordinator") and not lasting_settings(server)
    assert list((server.data / "db/snapshots-sqlite").iterdir())

    server.table.put("/data/after-the-recovery", b"3")
    site.undo(server)
    assert server.keys("/data/") == LATER and files_of(server) == files and not server.journal
    (kept,) = server.data.glob("db/.recovery-*/state.db")
    assert query(kept, "SELECT value FROM kine WHERE name = '/data/after-the-recovery'") == [(b"3",)]


@pytest.mark.parametrize("fault", ["overwritten", pytest.param("deleted", marks=pytest.mark.endurance)])
def test_a_damaged_database_and_its_stale_log_are_moved_aside_and_come_back_unchanged(site, fault):
    server = site.build()
    server.stop("service", "etcd")
    write(server.data / "cred/passwd", "newer than the snapshot's")
    server.database.unlink() if fault == "deleted" else server.database.write_bytes(b"x" * 8192)
    before = database_of(server)
    assert before["state.db-wal"]
    plan = site.plan(site.host(9))

    tree = server.host.tree()
    assert "dry run" in site.apply(server, plan, "--dry-run") and server.host.tree() == tree
    if fault == "deleted":  # This host's settings now name etcd's default address.
        plan = site.plan(server)
    site.apply(server, plan)
    assert_recovered(server, plan)
    site.undo(server)
    assert database_of(server) == before and not server.runs("service")


def test_an_empty_machine_at_a_new_address_comes_back_from_the_store_and_the_key(site):
    old = site.build()
    authority = read(old.data / "tls/server-ca.crt")
    server = site.replace(old, 2)
    empty = server.host.tree()
    site.plan(server, "--host", "cp1", "--host", "cp2", code=2)
    assert "exactly one server" in site.said
    site.plan(server, "--host", "other", code=2)
    assert "takes the name of the old one: cp1" in site.said

    plan = site.plan(server, "--host", f"cp1={server.address}")
    assert "Warning" not in site.said and "with the token that opens the snapshot" in site.said
    site.apply(server, plan)
    assert_recovered(server, plan)
    assert read(server.data / "tls/server-ca.crt") == authority
    assert set(lasting_settings(server)) == {"node-ip", "tls-san"}
    server.restart()
    site.undo(server)
    assert not server.database.exists() and files_of(server)["etc"] == {
        path.removeprefix("/etc"): entry for path, entry in empty.items() if path.startswith("/etc/")
    }


def test_a_new_cluster_gives_way_only_when_asked_and_the_database_returns_to_its_own_path(site):
    path = site.cluster.directory / site.cluster.subnet.host(1) / "root/srv/k3s data/kine"
    old = site.build(f"--datastore-endpoint=sqlite://{path}?_journal=WAL")
    server = site.replace(old).boot()
    server.stop("service", "etcd")  # Its kube-system, too, is read from the write-ahead log.
    plan = site.plan(server)
    assert "holds an empty or another cluster" in site.said
    mistake, usual = database_of(server), server.database
    assert "--replace-other-cluster" in site.refusal(server, plan)

    site.apply(server, plan, "--replace-other-cluster")
    assert_recovered(server, plan)
    assert server.database == path and not list(usual.parent.glob("state.db*"))
    site.undo(server)
    assert database_of(server) == mistake and not list(path.parent.glob("kine*"))


def test_a_server_that_has_moved_to_etcd_is_refused_unless_that_is_another_cluster(site):
    server = site.build()
    uid = json.loads(server.keys(NAMESPACE)[NAMESPACE])["metadata"]["uid"]
    server.stop("service", "etcd")
    server.database.rename(f"{server.database}.migrated")
    write(server.config, "node-name: cp1\ncluster-init: true")
    write(etcd := server.data / "db/etcd/member/snap/db", "")
    etcd.write_bytes(toy.database(uid))
    plan = site.plan(server)
    assert "'recover apply' refuses to take it back to SQLite" in site.said
    said = site.refusal(server, plan, "--replace-other-cluster")
    (line,) = (line for line in said.splitlines() if line.startswith("error"))
    assert "has moved to etcd" in line and "'coordinator restore --to FILE' prints the steps" in line

    etcd.write_bytes(toy.database("of-a-new-installation"))
    write(server.config.with_name("config.yaml.d") / "new.yaml", "cluster-init: true")
    site.apply(server, plan, "--replace-other-cluster")
    assert_recovered(server, plan)
    assert lasting_settings(server) == {"cluster-init": "false"} and not (server.data / "db/etcd").exists()


@pytest.mark.endurance
def test_a_server_that_is_started_in_the_middle_leaves_no_log_for_the_restored_database(site):
    server = site.build()
    plan = site.plan(server, "latest")
    server.host.patch += "\nimport os, coordinator.recover.progress as p; p.Progress.displace = lambda *a: "
    server.host.patch += "a[1].name == 'state.db-wal' and os.kill(os.getpid(), 9)"
    server.host.apply(plan, code=KILLED)
    server.start()  # It begins a new cluster.
    server.table.put("/data/of-another-cluster", b"0")
    said = site.apply(server, plan)
    assert "state.db-wal has appeared" in said
    assert_recovered(server, plan)


@pytest.mark.endurance
@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_apply_and_undo_go_on_after_an_interruption_at_any_change(site, monkeypatch, stride):
    class Killed(BaseException):
        pass

    def killed_at(number, command):
        changes = itertools.count(1)

        def counting(original):
            def wrapped(*args):
                original(*args)
                if next(changes) == number:
                    raise Killed

            return wrapped

        with monkeypatch.context() as patch, contextlib.suppress(Killed):
            patch.setattr(progress, "_rename", counting(progress._rename))
            patch.setattr(progress.Progress, "save", counting(progress.Progress.save))
            command()
            return False
        return True

    server = site.build()
    plan, files = site.plan(server, "latest"), files_of(server)
    for number in itertools.count(1, stride):
        in_apply = killed_at(number, lambda: site.apply(server, plan))
        site.apply(server, plan)
        assert_recovered(server, plan)
        killed_at(number, lambda: site.undo(server))
        if server.host.record().phase != "undone":
            site.undo(server)
        assert server.keys("/data/") == LATER and files_of(server) == files and not server.journal
        if not in_apply:
            break
    assert number > 40


@pytest.mark.endurance
def test_real_kine_serves_the_old_objects_on_an_empty_machine_and_beside_a_stale_log(site, minio):
    site.server_class = KineServer
    site.settings = minio.settings(minio.create_bucket(), "f") | {
        "identity-file": site.settings["identity-file"]
    }
    old, at_rest = site.host(), "/etc/rancher/k3s/encryption.yaml"
    write(old.host.path(at_rest), yaml.safe_dump(encryption_config()))
    config = {"node-name": "cp1", "kube-apiserver-arg": [f"encryption-provider-config={at_rest}"]}
    old.install("--node-ip", old.address, config=config, K3S_TOKEN=TOKEN).boot()
    old.kube.create_node("cp1", ["control-plane"], {})
    old.kube.kubectl("create", "secret", "generic", "saved", "--from-literal=password=hunter2")
    secrets = "/api/v1/namespaces/default/secrets"
    [saved] = old.kube.call("GET", secrets)["items"]
    assert base64.b64decode(saved["data"]["password"]) == b"hunter2"
    assert not query(old.database, "SELECT id FROM kine WHERE instr(value, 'hunter2')")
    site.save(old)

    plans = itertools.count()

    def recover(server):
        plan = site.directory / f"{next(plans)}.json"
        server.host.run("recover", "plan", "--to", plan)
        server.host.apply(plan)
        server.wait_for_start()
        assert not server.journal and server.kube.call("GET", secrets)["items"] == [saved]
        created = server.kube.call("POST", secrets, {"metadata": {"name": "later"}})
        assert int(created["metadata"]["resourceVersion"]) > json.loads(plan.read_text())["start_revision"]

    recover(server := site.replace(old))

    server.stop("service", "etcd")
    assert all(path.stat().st_size for path in files_of_database(server.database))
    server.database.write_bytes(b"")
    recover(server)
