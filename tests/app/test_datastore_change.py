"""`serve` follows k3s to another datastore, and commands refuse what a datastore cannot do."""

import asyncio
import json
import os
import shutil
import time

import pytest

from coordinator.api import routes
from coordinator.app import datastore_change, settings_reload
from coordinator.app.service_lock import StartingOverError
from coordinator.kube.server_settings import read_node_args
from tests.support.hosts import write
from tests.support.machines import QUICK
from tests.support.metrics import scheduled_rounds
from tests.support.services import YEARLY, ask, coordinator_with, problems, run, save
from tests.support.sqlite import UID, KineTable, SqliteHost
from tests.support.waiting import wait_until


@pytest.fixture
def host(tmp_path):
    host = SqliteHost(tmp_path)
    KineTable(host.database).close()
    return host


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(datastore_change, "_ANSWER_SECONDS", 60)


def start_etcd(host, etcd):
    """Write the files with which k3s begins its move to etcd."""
    write(host.server / "db/etcd/config", {"listen-client-urls": etcd["n1"].client_url})
    write_certificates(host, etcd)


def write_certificates(host, etcd):
    """Write etcd's certificates, which k3s has on SQLite too."""
    (tls := host.server / "tls/etcd").mkdir(parents=True)
    for file, name in (
        (etcd.client.ca, "server-ca.crt"),
        (etcd.client.cert, "client.crt"),
        (etcd.client.key, "client.key"),
    ):
        shutil.copy(file, tls / name)


def end_move(host):
    host.database.rename(host.database.with_name("state.db.migrated"))


async def problems_of(coordinator):
    return " ".join(reason.text for reason in await coordinator.watch.reasons() if reason.level == "problem")


def test_a_save_just_after_a_move_to_etcd_waits_for_the_service_and_saves_etcd(host, etcd):
    with host.coordinator() as service:
        old = service.post().json()["snapshots"][0]["name"]
        start_etcd(host, etcd)
        assert "k3s now keeps its data in etcd" in problems(service.get("/v1/status").json())
        end_move(host)  # The first event loop has used gRPC by now, and the second will.

        saved = ask(service, "save", "--node", "n1")
        assert service.get(f"/v1/rounds/{saved['id']}").json()["status"] == "ok"
        status = service.get("/v1/status").json()
        assert status["datastore"] == "etcd" and "now keeps" not in problems(status)
        names = [item["spec"]["snapshotName"] for item in service.get("/v1/snapshots").json()["items"]]
        assert names == [old, saved["snapshots"][0]["name"]] and not names[1].endswith(".sqlite")
        service.stop()
    assert service.log.count("stopping") == 2 and "Traceback" not in service.log


def test_a_service_that_starts_before_k3s_follows_it_and_saves_at_once(host):
    host.database.unlink()
    with host.coordinator(etcd_snapshot_schedule_cron=YEARLY) as service:
        KineTable(host.database).close()
        refusal = service.post()
        assert (refusal.status, refusal.json()["type"]) == (503, routes.STARTING_OVER)
        wait_until(lambda: service.log.count("listening") == 2, "the second start")
        wait_until(lambda: scheduled_rounds(service, "ok"), "a round")
        status = service.get("/v1/status").json()
        assert (status["datastore"], status["verdict"]) == ("sqlite", "protected")


async def test_a_move_is_noticed_without_a_round_but_not_while_etcd_is_being_filled(
    host, make_etcd, monkeypatch
):
    monkeypatch.setattr(settings_reload, "INTERVAL_SECONDS", 0.02)
    etcd = make_etcd(size=1, extra_args=QUICK)

    def put_kube_system(uid):
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"uid": uid}}
        etcd.etcdctl("put", "/registry/namespaces/kube-system", json.dumps(namespace))

    async with coordinator_with(host.settings(), serving=True) as coordinator:
        start_etcd(host, etcd)
        assert not await coordinator.watch.look()
        assert "cannot follow: etcd has no kube-system namespace yet" in await problems_of(coordinator)
        put_kube_system(UID)
        assert "k3s is still copying" in await problems_of(coordinator)
        assert not await coordinator.watch.look()
        end_move(host)
        await asyncio.wait_for(coordinator.watch.changed.wait(), 30)
        with pytest.raises(StartingOverError):
            await save(coordinator)

    # A file that stays is not waited for if etcd was restored from a snapshot, or is another cluster's.
    KineTable(host.database).close()
    os.utime(host.database, (1000, 1000))
    for uid, aside in ((UID, "etcd-old-2000"), ("another", "etcd-aside")):
        shutil.rmtree(host.server / "db/etcd")
        async with coordinator_with(host.settings(), serving=True) as coordinator:
            put_kube_system(uid)
            (restored := host.server / "db" / aside).mkdir()
            write(host.server / "db/etcd/config", {"listen-client-urls": etcd["n1"].client_url})
            assert await coordinator.watch.look()
        restored.rmdir()


async def test_a_left_over_file_is_not_taken_up_while_etcd_is_being_restored(host, etcd):
    os.utime(host.database, (1000, 1000))
    start_etcd(host, etcd)
    async with coordinator_with(host.settings(), serving=True) as coordinator:
        shutil.rmtree(host.server / "db/etcd")  # As Rancher does.
        assert not await coordinator.watch.look() and not await problems_of(coordinator)
        os.utime(host.database, (time.time() + 1,) * 2)  # k3s has started on it after all.
        assert await coordinator.watch.look()


async def test_the_service_does_not_stop_for_a_start_that_would_be_refused(host, tmp_path):
    KineTable(other := tmp_path / "other.db").close()
    async with coordinator_with(host.settings(), serving=True) as coordinator:
        host.drop_in("db.yaml", {"datastore-endpoint": f"sqlite://{other}", "etcd-snapshot-dir": "a\0"})
        assert not await coordinator.watch.look()
        assert "cannot follow: etcd-snapshot-dir" in await problems_of(coordinator)
        host.drop_in("db.yaml", {"datastore-endpoint": f"sqlite://{other}"})
        assert await coordinator.watch.look()


async def test_a_bug_in_the_watch_stops_no_save(host, monkeypatch):
    async with coordinator_with(host.settings(), serving=True) as coordinator:
        monkeypatch.setattr(datastore_change, "present_datastore", lambda _: 1 / 0)
        assert (await save(coordinator)).status == "ok"


async def test_during_a_restore_the_service_keeps_what_it_has(host, etcd):
    write_certificates(host, etcd)
    async with coordinator_with(host.settings(), serving=True) as coordinator:
        aside = host.database.rename(host.root / "aside")
        assert "there is no SQLite database" in (await save(coordinator)).snapshots[0].error
        aside.rename(host.database)
        assert (await save(coordinator)).status == "ok"


async def test_a_file_that_the_user_named_is_not_left(host, etcd):
    async with coordinator_with(host.settings(sqlite_file=host.database), serving=True) as coordinator:
        start_etcd(host, etcd)
        end_move(host)
        assert not await coordinator.watch.look()


async def test_a_change_to_what_cannot_be_served_is_a_problem_and_stops_no_save(host):
    async with coordinator_with(host.settings(), serving=True) as coordinator:
        host.drop_in("db.yaml", {"datastore-endpoint": "mysql://user:hunter2@tcp(db.invalid)/k3s"})
        assert (await save(coordinator)).status == "ok"
        found = await problems_of(coordinator)
    assert "cannot follow: this k3s keeps its data in MySQL" in found and "hunter2" not in found


def test_what_does_not_apply_is_refused_in_one_line_and_reading_goes_on(host, tmp_path):
    instance = host.coordinator(journal=True)
    run(instance, "save")
    rescue = ("rescue", "--from-data-dir", host.database.parent, "--to", tmp_path / "out")
    refused = [(["serve"], "the journal"), (["check"], "the journal"), (rescue, "rescue")]
    scheduled = ["serve", "--journal=false", "--defrag-schedule-cron=@daily"]
    for line, feature in (*refused, (["defrag", "--yes"], "defrag"), (scheduled, "defrag")):
        [error] = run(instance, *line, code=2).stderr.splitlines()
        assert f"{feature} works only on etcd, and this cluster keeps its data in SQLite; " in error

    host.drop_in("db.yaml", {"datastore-endpoint": "postgres://user:hunter2@db.invalid/k3s"})
    [error] = run(instance, "serve", code=2).stderr.splitlines()
    assert "keeps its data in PostgreSQL" in error and "hunter2" not in error
    run(instance, "verify", "latest")


async def test_the_variables_of_a_server_without_etcd_are_read_from_its_node():
    class Api:
        async def list(self, path, selector):
            notes = {"k3s.io/node-env": '{"K3S_URL": "https://first.invalid:6443"}'}
            return [{"metadata": {"name": "first" if "/etcd" in selector else "cp", "annotations": notes}}]

    assert (await read_node_args(Api(), "k3s", "cp", "")).flags == {"server": "https://first.invalid:6443"}
