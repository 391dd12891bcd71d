"""The status, the metrics, `check` and `ls` of a k3s server on SQLite."""

import errno
import os
import re
import tempfile

import pytest

from coordinator.api import page
from coordinator.backup.members.roster import Rosters
from coordinator.backup.members.server_datastore import missing_datastore
from coordinator.core.errors import UsageError
from coordinator.datastores.etcd.cluster import EtcdCluster
from coordinator.status.check import disk
from coordinator.status.check.members import check_members
from tests.support.checks import checked, having
from tests.support.hosts import write
from tests.support.metrics import only_value, samples
from tests.support.services import NODE, ask, coordinator_with, hyphenated, loaded, problems, run, save
from tests.support.sqlite import UID, KineTable, SqliteHost, query
from tests.support.waiting import async_wait_until

MIB = 1 << 20
AHEAD = "UPDATE kine SET id = id + 1000000000"  # Of the API server, which runs on the rig's etcd.
FAULTS = {
    "there is no SQLite database": lambda path: path.unlink(),
    "file is not a database": lambda path: path.write_bytes(b"x" * 4096),
    "malformed": lambda path: path.write_bytes(path.read_bytes()[:4096] + b"\xff" * 20480),
    "is not a regular file": lambda path: (path.unlink(), path.mkdir()),
}


@pytest.fixture
def host(tmp_path):
    host = SqliteHost(tmp_path)
    KineTable(host.database).close()
    return host


def of_etcd(texts):
    """Return the texts that speak of etcd or what only it has. The names of settings do not count."""
    return [text for text in texts if re.search(r"\betcd\b(?![-_])|quorum|quota|alarm|\bmembers?\b", text)]


@pytest.mark.parametrize("scope", [{}, NODE], ids=["cluster", "node"])
def test_a_service_on_sqlite_tells_nothing_of_etcd(host, minio, scope):
    with host.coordinator(minio.settings(minio.create_bucket()), **scope) as service:
        name = service.post().json()["snapshots"][0]["name"]
        status = service.get("/v1/status").json()
        assert (status["verdict"], status["datastore"], status["nodes"]) == ("protected", "sqlite", ["n1"])
        assert status["stores"][0]["location"] == f"file://{host.snapshots}-sqlite/"
        shown = service.get("/").text.partition("<script>")[0]
        assert "SQLite snapshots" in shown and not of_etcd(shown.splitlines())
        assert only_value(service, "datastore_info", datastore="sqlite") == 1
        assert only_value(service, "sqlite_up", node="n1") == 1
        assert only_value(service, "sqlite_database_bytes") == host.database.stat().st_size
        assert not re.search("^coordinator_(etcd|member)_", service.get("/metrics").text, re.MULTILINE)

        if not scope:
            [*_, row] = run(service, "ls", "-o", "wide", "--api-url", service.url).stdout.splitlines()
            assert row.split()[0] == name and row.split()[4:] == ["n1", ">=2", "-", "-", "-"]
            [item] = ask(service, "ls", "--store", "s3")["items"]
            assert item["spec"]["location"].endswith(f"/coordinator-sqlite/.metadata/{name}")
            assert "Datastore:        SQLite\n" in run(service, "status").stdout


@pytest.mark.parametrize("cause", FAULTS)
async def test_a_fault_of_the_database_is_named(host, cause):
    settings = host.settings(sqlite_file=host.database)
    async with coordinator_with(settings) as running:
        await save(running)
        FAULTS[cause](host.database)
        at_risk = await running.status.current()
    async with coordinator_with(settings) as fresh:
        unknown = await fresh.status.current()
        fresh.rounds.members.refresh_metrics()
        await async_wait_until(lambda: samples(fresh, "sqlite_up"))
        assert only_value(fresh, "sqlite_up") == 0 and not samples(fresh, "sqlite_database_bytes")
    assert (at_risk.verdict, unknown.verdict) == ("at-risk", "unknown")
    for reasons in (at_risk.reasons, unknown.reasons):
        assert any(cause.lower() in r.text.lower() for r in reasons if r.level == "problem")
        assert not of_etcd(reason.text for reason in reasons)
    assert cause in having(await checked(settings), "failed")["sqlite: database"].detail


async def test_a_host_whose_database_was_gone_before_the_settings_were_read_is_told_so(host):
    host.database.unlink()
    missing = f"there is no SQLite database {host.database}, nor "
    async with coordinator_with(host.settings(), serving=True) as coordinator:  # It has no certificates.
        assert missing in problems((await coordinator.status.current()).model_dump())
    failed = having(await checked(host.settings()), "failed")
    assert failed.keys() == {"k3s: datastore"} and missing in failed["k3s: datastore"].detail


async def test_a_server_that_joins_others_needs_no_datastore(host):
    host.database.unlink()
    assert await missing_datastore(loaded(host.settings()))
    host.drop_in("join.yaml", {"server": "https://first.invalid:6443", "disable-etcd": True})
    assert await missing_datastore(loaded(host.settings())) is None


async def test_a_user_who_may_not_see_the_datastore_is_not_told_that_it_is_gone(host, monkeypatch):
    def stat(path, *, real=os.stat, **options):  # No mode keeps root out.
        if str(path).startswith((f"{host.server}/db/state.db", f"{host.server}/db/etcd")):
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path, **options)

    monkeypatch.setattr(os, "stat", stat)
    assert await missing_datastore(loaded(host.settings())) is None
    with pytest.raises(UsageError, match="etcd-cacert"):
        async with coordinator_with(host.settings(), serving=True):
            pass


async def test_a_plain_etcd_client_is_still_taken_under_its_name(host):
    etcd = EtcdCluster(())
    roster = Rosters(etcd=etcd, facts=None, node="n1", per_node=False).last_seen()
    [finding], _ = await check_members(loaded(host.settings()), etcd=etcd, roster=roster)
    assert finding.detail == "etcd does not answer"


async def test_check_finds_nothing_of_etcd_and_asks_for_no_right_to_the_records(host, rig):
    uid = rig.kube.call("GET", "/api/v1/namespaces/kube-system")["metadata"]["uid"]
    host.database.unlink()
    KineTable(host.database, uid).close()
    query(host.database, AHEAD)
    settings = host.settings(hyphenated(NODE), kubeconfig=rig.kube.kubeconfig, etcd_snapshot_compress=True)
    findings = await checked(settings)
    assert {"sqlite: database", "disk: sqlite copies", "disk: space"} <= having(findings, "ok").keys()
    assert {f.subject for f in findings}.isdisjoint({"etcd", "peers", "tools", "k3s"})
    assert not having(findings, "failed") and not of_etcd(f.detail + f.remedy for f in findings)
    assert {f.check for f in findings if f.subject == "kubernetes"} == {
        "connection",
        "create events in default",
        "get configmaps/k3s-etcd-snapshot-extra-metadata in kube-system",
        "get namespaces/kube-system",
        "list nodes",
    }


@pytest.mark.parametrize("uid", [UID, "", None], ids=["another", "none", "an old copy"])
async def test_a_database_that_is_not_the_api_servers_protects_nothing(host, rig, uid):
    host.database.unlink()
    ours = rig.kube.call("GET", "/api/v1/namespaces/kube-system")["metadata"]["uid"]
    KineTable(host.database, ours if uid is None else uid).close()
    said = "is not the one that k3s uses" if uid is None else "is not this cluster"
    if uid is not None:
        query(host.database, AHEAD)
    settings = host.settings(kubeconfig=rig.kube.kubeconfig)
    async with coordinator_with(settings) as coordinator:
        await save(coordinator)
        status = await coordinator.status.current()
        assert only_value(coordinator, "sqlite_up") == 0
    assert status.verdict == "unprotected" and said.encode() in page.render(status)
    assert said in having(await checked(settings), "failed")["sqlite: database"].detail


@pytest.mark.parametrize(("spare", "status"), [(12 * MIB, "failed"), (13 * MIB, "ok")])
def test_the_space_for_a_zipped_copy_includes_the_whole_temporary_file(host, monkeypatch, spare, status):
    monkeypatch.setattr(disk, "spare_bytes", lambda *_: spare)
    settings = loaded(host.settings(etcd_snapshot_compress=True))
    assert disk.check_space(settings, [10 * MIB], 0, scratch=True).status == status


async def test_check_measures_the_space_where_the_copies_lie(host, monkeypatch):
    (beside := host.snapshots.with_name("snapshots-sqlite")).mkdir()
    room = host.database.stat().st_size * 3 // 2
    monkeypatch.setattr(disk, "spare_bytes", lambda path, _: room if path == beside else 1 << 40)
    assert "for a temporary file" in having(await checked(host.settings()), "failed")["disk: space"].detail


def test_the_directory_beside_the_snapshots_must_be_writable_and_on_their_disk(host):
    settings = loaded(host.settings())
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other_disk:
        host.snapshots.symlink_to(other_disk)
        assert having(disk.check_directories(settings), "warning").keys() == {"disk: sqlite copies"}
        write(host.snapshots.with_name("snapshots-sqlite"), "a file")
        assert having(disk.check_directories(settings), "failed").keys() == {"disk: sqlite copies"}
