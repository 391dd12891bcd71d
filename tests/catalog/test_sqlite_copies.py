"""A copy of SQLite never gets a record, or k3s and Rancher would offer to restore etcd from it."""

import contextlib

import pytest

from coordinator.retention.models import HoldRequest
from tests.support.drills import drill, events
from tests.support.services import coordinator_with, save
from tests.support.sqlite import KineTable


@pytest.fixture
def on_sqlite(rig, tmp_path):
    """The rig's settings, with a SQLite database in the place of its etcd."""
    uid = rig.kube.call("GET", "/api/v1/namespaces/kube-system")["metadata"]["uid"]
    with contextlib.closing(KineTable(tmp_path / "state.db", uid)) as table:
        yield {k: v for k, v in rig.settings().items() if k not in rig.etcd.settings()} | {
            "sqlite-file": table.path
        }


async def test_on_sqlite_nothing_touches_the_records_and_a_failure_is_an_event(rig, on_sqlite, monkeypatch):
    async with coordinator_with(on_sqlite) as coordinator:
        api, paths = coordinator.catalog.api._api, []
        request = api.request
        monkeypatch.setattr(api, "request", lambda *a, **k: paths.append(a[1]) or request(*a, **k))
        round_ = await save(coordinator)
        name = round_.snapshots[0].name
        [copy] = await coordinator.storage.local.list()
        await drill(coordinator)
        deleted = await coordinator.retention.delete(name)
        on_sqlite["sqlite-file"].rename(on_sqlite["sqlite-file"].with_name("moved"))
        failed = await save(coordinator)
    assert (round_.status, failed.status) == ("ok", "failed")
    assert {round_.catalog, failed.catalog, deleted.catalog} == {"off"}
    assert copy.origin.kubernetes_version == rig.kube.call("GET", "/version")["gitVersion"]
    assert coordinator.reconciler is None
    assert any(path.endswith("/events") for path in paths)
    assert not [p for p in paths if "etcdsnapshotfiles" in p or "definitions" in p or "etcd-snapshots" in p]
    ours = [e for e in events(rig, "ETCDSnapshotFailed") if "there is no SQLite database" in e["message"]]
    assert [(e["involvedObject"]["kind"], e["involvedObject"]["name"]) for e in ours] == [("Node", "n1")] * 2


async def test_after_a_move_to_etcd_only_the_new_copies_get_records(rig, on_sqlite, start):
    async with coordinator_with(on_sqlite) as before:
        old = (await save(before)).snapshots[0].name
    coordinator = await start()
    new = (await save(coordinator, nodes=["n1"])).snapshots[0].name

    assert await coordinator.reconciler.reconcile() == 0
    await coordinator.retention.hold(old, HoldRequest())
    copies = [await store.stat(old) for store in coordinator.storage.stores.values()]
    assert await coordinator.catalog.published([*map(coordinator.catalog.changed, copies)])
    assert [record["spec"]["snapshotName"] for record in rig.kube.records()] == [new, new]
    assert rig.kube.config_map().keys() == {f"local-{new}", f"s3-{new}"}
    status = await coordinator.status.current()
    assert (status.datastore, status.emptied_after, status.stores[0].copies) == ("etcd", None, 1)
    listed = (await coordinator.listing()).items
    assert {i["spec"]["snapshotName"]: i["status"]["readyToUse"] for i in listed} == {old: False, new: True}


async def test_a_save_of_sqlite_needs_no_api_server(rig, on_sqlite, tmp_path):
    nowhere = f"https://{rig.kube.host}:{rig.subnet.port()}"
    kubeconfig = rig.kube.write_kubeconfig(tmp_path / "kubeconfig", url=nowhere)
    async with coordinator_with(on_sqlite | {"kubeconfig": kubeconfig}) as coordinator:
        round_ = await save(coordinator)
    assert (round_.status, round_.catalog) == ("ok", "off")
