"""The reconciler repairs this instance's records, and leaves those of k3s and of others alone."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from coordinator.catalog.config_map_entries import DROPPED_COUNT, SIZE_LIMIT
from coordinator.core.errors import CoordinatorError, PermanentError
from coordinator.kube.api import KubeApi
from coordinator.rig.kube import CONFIG_MAPS, RECORDS
from tests.support.catalog import assert_agreement, entries, failure_records, ready_records
from tests.support.interleaving import RecordWatch, reconcile, settle, versions
from tests.support.k3s_double import CONFIGMAP, FINALIZER, key_of, record_for, stamp
from tests.support.services import save
from tests.support.waiting import async_wait_until

T = 1700000000
EXTRA = {"provisioning-cluster-spec": "<a&b>"}
OURS = {"coordinator.format": "1", "coordinator.round": "r", "coordinator.node": "n1"}


def path_of(record):
    return f"{RECORDS}/{record['metadata']['name']}"


def essence(records):
    fields = ("snapshotName", "nodeName", "location", "metadata")
    return {
        record["metadata"]["name"]: (
            record["metadata"]["labels"],
            [record["spec"].get(field) for field in fields],
            record["status"] | {"size": record["status"]["size"].replace("k", "000")},
        )
        for record in records
    }


def failure(k3s, name, age, node="n1", bucket=None):
    place = k3s.s3_spec(bucket=bucket or k3s.rig.bucket)
    record = record_for(name, node, f"s3://{place['bucket']}/{place['prefix']}/{name}", 0, OURS, place)
    error = {"message": "S3 is down", "time": stamp(datetime.now(UTC) - age)}
    record["status"] |= {"readyToUse": False, "error": error}
    return k3s.create(record)


async def test_k3ss_copies_get_the_records_that_k3s_would_give_them(rig, k3s, start):
    wanted = [
        k3s.write_file("n1", f"etcd-snapshot-n1-{T}", EXTRA),
        k3s.write_file("n1", f"Before_Upgrade-n1-{T + 1}.zip"),
        k3s.upload("n2", f"etcd-snapshot-n2-{T}", EXTRA),
        k3s.upload("n2", f"bare-n2-{T}.zip"),
        k3s.upload("", f"nameless-n3-{T}", EXTRA),
        k3s.upload("", f"bare-nameless-n3-{T}"),
    ]
    (rig.snapshot_dir() / f"etcd-snapshot-n1-{T + 2}.part").write_bytes(b"unfinished")
    rig.minio.client.put_object(Bucket=rig.bucket, Key=f"{rig.folder}/README", Body=b"no snapshot")

    assert await reconcile(await start()) == 6
    assert essence(rig.kube.records()) == essence(wanted)
    assert entries(rig).keys() == {key_of(record) for record in wanted if "metadata" in record["spec"]}


async def test_stale_wrong_and_deleted_records_are_put_right(rig, k3s, start):
    def pair(prefix):
        return [write("n1", f"{prefix}-n1-{T}", EXTRA) for write in (k3s.write_file, k3s.upload)]

    wrong, deleted, misnamed, _ = map(pair, ("wrong", "deleted", "misnamed", "gone"))
    coordinator = await start()
    await reconcile(coordinator)
    (rig.snapshot_dir() / f"gone-n1-{T}").unlink()
    rig.minio.client.delete_object(Bucket=rig.bucket, Key=f"{rig.folder}/gone-n1-{T}")
    for record in wrong:
        lies = {
            "metadata": {"finalizers": [FINALIZER], "annotations": {"theirs": "kept"}, "labels": None},
            "spec": {"metadata": {"made": "up"}},
            "status": {"size": "1", "error": {"message": "old"}},
        }
        rig.kube.call("PATCH", path_of(record), lies)
    for record in deleted:
        rig.kube.call("DELETE", path_of(record))
    for record in misnamed:
        k3s.create(record | {"metadata": {"name": record["metadata"]["name"] + "0"}})
    rig.kube.call("PATCH", CONFIGMAP, {"data": {key_of(misnamed[0]): "{", key_of(misnamed[1]): None}})

    await reconcile(coordinator)
    assert essence(rig.kube.records()) == essence(wrong + deleted + misnamed)
    assert_agreement(rig, 6)
    for meta in (rig.kube.call("GET", path_of(record))["metadata"] for record in wrong):
        assert (meta["finalizers"], meta["annotations"]) == ([FINALIZER], {"theirs": "kept"})


@pytest.mark.endurance
async def test_records_that_the_finalizer_holds_are_waited_out(rig, k3s, start):
    kept, gone = (k3s.write_file("n1", f"{prefix}-n1-{T}", EXTRA) for prefix in ("kept", "gone"))
    coordinator, errors = await start(), []
    coordinator.catalog.queue.on_error = lambda: errors.append(1)
    await reconcile(coordinator)
    k3s.control()
    rig.kube.call("DELETE", path_of(kept))
    (rig.snapshot_dir() / gone["spec"]["snapshotName"]).unlink()

    await reconcile(coordinator)
    assert ["deletionTimestamp" in record["metadata"] for record in rig.kube.records()] == [True, True]
    before = versions(rig)
    await reconcile(coordinator)
    assert versions(rig) == before

    k3s.control()
    await async_wait_until(lambda: entries(rig), "the record to come back with no further pass")
    assert_agreement(rig, 1)
    assert not errors


@pytest.mark.parametrize("code", ["AccessDenied", "NoSuchBucket"])
async def test_a_failed_listing_removes_nothing_and_spares_the_other_store(rig, k3s, start, code, proxy):
    record = k3s.create(k3s.upload("n1", f"a-n1-{T}", EXTRA))
    k3s.write_file("n1", f"a-n1-{T}", EXTRA)
    rig.kube.call("PATCH", path_of(record), {"spec": {"s3": {"endpoint": proxy.endpoint}}})
    coordinator = await start(etcd_s3_endpoint=proxy.endpoint)
    proxy.answer(403 if code == "AccessDenied" else 404, code)
    with pytest.raises(CoordinatorError):
        await coordinator.reconciler.reconcile()
    await settle(coordinator)
    assert_agreement(rig, 2)


async def test_a_renamed_nodes_records_follow_the_disk(rig, k3s, start):
    name = f"etcd-snapshot-old-{T}"
    wanted = k3s.write_file("n1", name, EXTRA)
    k3s.create(record_for(name, "old", wanted["spec"]["location"], 2048, EXTRA))
    coordinator = await start()

    await reconcile(coordinator)
    assert essence(rig.kube.records()) == essence([wanted])
    assert entries(rig)[f"local-{name}"]["nodeName"] == "n1"
    await coordinator.retention.delete(name)
    assert_agreement(rig, 0)


async def test_records_of_other_places_are_left_alone(rig, k3s, start):
    """None of these records has a copy where this instance looks."""
    bucket, folder = rig.bucket, rig.folder
    places = [
        {"prefix": f"{folder}2"},
        {"prefix": f"{folder}/sub"},
        {"bucket": "other"},
        {"endpoint": "s3.test"},
    ]
    for number, place in enumerate(k3s.s3_spec(**change) for change in places):
        name = f"a-n1-{T + number}"
        k3s.create(record_for(name, "n1", f"s3://{place['bucket']}/{place['prefix']}/{name}", 1, OURS, place))
    k3s.create(record_for(f"a-n2-{T}", "n2", f"file://{rig.snapshot_dir()}/a-n2-{T}", 1, OURS))
    k3s.create(record_for(f"a-n1-{T}", "n1", f"file:///elsewhere/a-n1-{T}", 1, OURS))
    for key in (f"{folder}2/b-n1-{T}", f"{folder}/sub/b-n1-{T}"):
        rig.minio.client.put_object(Bucket=bucket, Key=key, Body=b"theirs")
    k3s.full_pass()
    before = versions(rig)

    assert await reconcile(await start()) == 0
    assert versions(rig) == before
    assert len(entries(rig)) == 6


async def test_a_pass_with_no_change_only_lists(rig, k3s, start, monkeypatch, proxy):
    for number in range(12):
        k3s.write_file("n1", f"a-n1-{T + number}", EXTRA if number % 2 else None)
        k3s.upload("n1", f"a-n1-{T + number}", EXTRA if number % 2 else None)
    k3s.create(k3s.write_file("n1", f"sized-2k-n1-{T}", size=2000))
    coordinator = await start(etcd_s3_endpoint=proxy.endpoint)
    assert await reconcile(coordinator) == 24
    request, sent = KubeApi.request, []
    monkeypatch.setattr(KubeApi, "request", lambda *a, **k: (sent.append(a[1:3]), request(*a, **k))[1])
    proxy.requests.clear()
    assert await reconcile(coordinator) == 0
    assert sorted(sent) == [("GET", CONFIGMAP), ("GET", "/api/v1/nodes"), ("GET", RECORDS)]
    # Copies of etcd and of SQLite, sidecars, drill results, holds and suspect notes.
    assert [request.query.get("list-type") for request in proxy.requests] == ["2"] * 6


async def test_failures_are_bounded_by_count_and_age_while_s3_is_down(rig, k3s, start, proxy):
    proxy.refuse()
    kept = [failure(k3s, f"a-n1-{T + number}", timedelta(minutes=number)) for number in range(13)][:10]
    kept.append(failure(k3s, f"young-n2-{T}", timedelta(hours=23), "n2"))
    failure(k3s, f"old-n2-{T}", timedelta(hours=25), "n2")
    failure(k3s, f"old-n3-{T}", timedelta(hours=25), "n3", bucket="mistyped")
    k3s.full_pass()
    coordinator = await start(etcd_s3_endpoint=proxy.endpoint, etcd_s3_timeout="1s")
    with pytest.raises(CoordinatorError):
        await coordinator.reconciler.reconcile()
    await settle(coordinator)
    assert essence(rig.kube.records()) == essence(kept)
    assert entries(rig).keys() == set(map(key_of, kept))


async def test_failed_saves_bound_their_own_records_and_deleted_ones_stay_away(rig, k3s, start):
    for number in range(10):
        failure(k3s, f"a-n1-{T + number}", timedelta(minutes=1 + number))
    coordinator = await start(etcd_s3_secret_key="wrong-secret")
    name = (await save(coordinator, nodes=["n1"])).snapshots[0].name
    await settle(coordinator)
    names = {record["spec"]["snapshotName"] for record in failure_records(rig)}
    assert names == {name, *(f"a-n1-{T + number}" for number in range(9))}

    await coordinator.retention.delete(name, "s3")
    rig.kube.call("DELETE", path_of(failure_records(rig)[0]))
    await reconcile(await start())
    assert len(failure_records(rig)) == 8
    assert f"s3-{name}" not in entries(rig)
    assert len(entries(rig)) == 8 + 1


@pytest.mark.endurance
async def test_a_full_configmap_loses_its_oldest_entries_for_good(rig, k3s, start):
    theirs = {"theirs": "x" * 100_000, "s3-notes": "no entry"}
    rig.kube.call("POST", CONFIG_MAPS, {"metadata": {"name": "k3s-etcd-snapshots"}, "data": theirs})
    big = {"spec": "x" * 75_000}  # An entry of just over 100 kB, so that nine fit.
    keys = [key_of(k3s.write_file("n1", f"a-n1-{T + number}", big)) for number in range(12)]

    def state():
        configmap = rig.kube.call("GET", CONFIGMAP)
        assert theirs.items() <= configmap["data"].items()
        assert sum(map(len, configmap["data"].values())) <= SIZE_LIMIT
        left_out = configmap["metadata"].get("annotations", {}).get(DROPPED_COUNT)
        return sorted(configmap["data"].keys() - theirs.keys()), left_out

    coordinator = await start(s3=False)
    await reconcile(coordinator)
    assert state() == (keys[3:], "3")
    assert len(ready_records(rig)) == 12
    before = versions(rig)
    assert await reconcile(coordinator) == 0
    assert versions(rig) == before

    keys.append(key_of(k3s.write_file("n1", f"a-n1-{T + 12}", big)))
    await reconcile(coordinator)
    assert state() == (keys[4:], "4")

    for number in (0, 11, 12):
        (rig.snapshot_dir() / f"a-n1-{T + number}").unlink()
    await reconcile(coordinator)
    await reconcile(coordinator)
    assert state() == (keys[4:11], "3")
    assert json.loads(rig.kube.config_map()[keys[4]])["size"] == 2048


async def test_refused_events_do_not_pile_up_in_the_queue(rig, k3s, start):
    async def refuse(event):
        raise PermanentError("events is forbidden")

    k3s.write_file("n1", f"a-n1-{T}", EXTRA)
    coordinator, errors = await start(s3=False), []
    coordinator.catalog.api.emit = refuse
    coordinator.catalog.queue.on_error = lambda: errors.append(1)
    await reconcile(coordinator)
    assert_agreement(rig, 1)
    assert (coordinator.catalog.queue.depth, errors) == (0, [1])


@pytest.mark.endurance
async def test_neither_k3s_nor_the_coordinator_undoes_the_others_writes(rig, k3s, start):
    k3s.s3_grace = timedelta(0)  # As if every record were old.
    n1, n2 = await start("n1", token="secret"), await start("n2", etcd_snapshot_compress=True)
    off_node, refused = await start("cp1"), await start("n3", etcd_s3_secret_key="wrong-secret")

    def k3s_turn():
        k3s.control()
        for node in ("n1", "n2", "n3"):
            k3s.reconcile(node)
        k3s.control()
        k3s.full_pass()

    async def assert_peace():
        before = versions(rig)
        assert [await reconcile(each) for each in (n1, n2, off_node)] == [0, 0, 0]
        k3s_turn()
        assert versions(rig) == before

    with RecordWatch(rig) as watch:
        ours = (await save(n1, nodes=["n1"], name="Pre_Upgrade")).snapshots[0].name
        await save(n2, nodes=["n2"])
        await save(off_node, nodes=["n3"], name="off-node")
        await save(refused, nodes=["n3"], name="refused")
        k3s_turn()
        assert [method for method, _ in k3s.writes] == ["PATCH"] * 7  # Finalizers, and nothing else.
        await assert_peace()

        k3s.write_file("n1", "etcd-snapshot-n1-1700000000", {"spec": "<a&b> é"})
        k3s.upload("n1", "etcd-snapshot-n1-1700000000", {"spec": "<a&b> é"})
        k3s.upload("", "etcd-snapshot-n2-1700000000.zip", {"spec": "x"})
        k3s_turn()
        await assert_peace()
    assert not [kind for kind, record in watch.events if "deletionTimestamp" in record["metadata"]]
    assert_agreement(rig, 9)
    assert len(failure_records(rig)) == 1

    await n1.retention.delete(ours)
    (rig.snapshot_dir() / "etcd-snapshot-n1-1700000000").unlink()  # k3s's retention.
    k3s_turn()
    await assert_peace()
    assert_agreement(rig, 6)
