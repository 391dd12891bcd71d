"""Saves get their records, ConfigMap entries and Events, also while parts of the cluster are down.

The catalog ends up equal to the stores after long concurrent work, and after a restore.
"""

import base64
import itertools
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from coordinator.catalog import crd
from coordinator.catalog import kube_client as kube_catalog
from coordinator.core import names
from coordinator.kube.api import KubeApi
from coordinator.rig.kube import CONFIG_MAPS
from coordinator.status.listing_watch import PROBE_SECONDS
from tests.support.catalog import (
    assert_agreement,
    complaints,
    entries,
    failure_records,
    recorded_rounds,
    stored,
    views,
    wait_for_agreement,
)
from tests.support.fault_proxy import FaultProxy
from tests.support.interleaving import RecordWatch
from tests.support.k3s_double import CONFIGMAP
from tests.support.machines import give_uid
from tests.support.metrics import only_value, samples
from tests.support.services import NODE, coordinator_with, save, start_together
from tests.support.tcp_proxy import TcpProxy
from tests.support.waiting import wait_until

CRD_FACTS = json.loads((Path(__file__).parents[1] / "data" / "crd-facts.json").read_text())
START_UP_JOBS = {
    "cache-s3",
    "catalog",
    "heartbeat",
    "late-work",
    "ledger-local",
    "ledger-s3",
    "measure-history",
    "measure-keys",
    "measure-local",
    "measure-s3",
    "measure-stores",
    "memory",
    "reconcile",
    "rotation",
    "sweep-local",
    "sweep-s3",
}


def test_twenty_simultaneous_saves_drop_nothing_while_another_client_edits(rig):
    instance = rig.serve()
    rig.kube.call("POST", CONFIG_MAPS, {"metadata": {"name": "k3s-etcd-snapshots"}})
    done, theirs = threading.Event(), {}

    def edit():
        for number in itertools.count():
            current = rig.kube.call("GET", CONFIGMAP)
            current.setdefault("data", {})[f"theirs-{number}"] = "kept"
            if rig.kube.request("PUT", CONFIGMAP, current).status == 200:
                theirs[f"theirs-{number}"] = "kept"
            if done.wait(0.05):
                return

    with ThreadPoolExecutor(21) as pool:
        editor = pool.submit(edit)
        try:
            replies = list(pool.map(lambda _: instance.post(), range(20)))
        finally:
            done.set()
        editor.result()

    assert [(reply.status, reply.json()["status"]) for reply in replies] == [(201, "ok")] * 20
    copies = [copy for reply in replies for copy in reply.json()["snapshots"]]
    assert len({copy["name"] for copy in copies}) == 60
    assert {copy["location"]: copy["size"] for copy in copies} == stored(rig)
    wait_for_agreement(rig, 120)
    rounds = {copy["location"]: reply.json()["id"] for reply in replies for copy in reply.json()["snapshots"]}
    assert recorded_rounds(rig) == rounds
    assert len(theirs) > 1
    assert theirs.items() <= rig.kube.config_map().items()


@pytest.mark.parametrize("distribution", ["k3s", "rke2"])
async def test_records_follow_k3ss_contract(rig, distribution):
    extra = f"{distribution}-etcd-snapshot-extra-metadata"
    rig.kube.call(
        "POST", CONFIG_MAPS, {"metadata": {"name": extra}, "data": {"provisioning-cluster-spec": "x"}}
    )
    try:
        async with coordinator_with(rig.settings(distribution=distribution, token="secret")) as coordinator:
            round_ = await save(coordinator, nodes=["n2"], name="Pre_Upgrade")
    finally:
        rig.kube.call("DELETE", f"{CONFIG_MAPS}/{extra}")

    assert round_.catalog == "published"
    name, prefix = round_.snapshots[0].name, f"etcd.{distribution}.cattle.io"
    uid = rig.kube.call("GET", "/api/v1/namespaces/kube-system")["metadata"]["uid"]
    local, s3 = rig.kube.records()
    for record, copy, node, label in zip(
        (local, s3), round_.snapshots, ("n1", "n2"), ("n1", "s3"), strict=True
    ):
        unix = int(copy.created.timestamp())
        assert record["metadata"]["name"] == names.record_name(copy.store, name, node, copy.location, unix)
        assert record["metadata"]["labels"] == {f"{prefix}/snapshot-storage-node": label}
        assert record["metadata"]["annotations"] == {f"{prefix}/snapshot-token-hash": "2bb80d537b1d"}
        assert "finalizers" not in record["metadata"]
        assert record["spec"]["nodeName"] == node
        assert record["spec"]["metadata"]["provisioning-cluster-spec"] == "x"
        assert record["spec"]["metadata"]["coordinator.cluster-uid"] == uid
        entry = json.loads(rig.kube.config_map(distribution)[f"{copy.store}-{name}"])
        assert json.loads(base64.b64decode(entry["metadata"])) == record["spec"]["metadata"]
        assert (entry["nodeName"], entry["size"]) == (label, copy.size)
    assert s3["spec"]["s3"] == {
        "endpoint": rig.minio.endpoint,
        "bucket": rig.bucket,
        "prefix": rig.folder,
        "region": "us-east-1",
        "insecure": True,
    }
    head = rig.minio.client.head_object(Bucket=rig.bucket, Key=f"{rig.folder}/{name}")
    assert head["Metadata"].items() >= {
        (f"{distribution}-cluster-id", uid),
        (f"{distribution}-node-name", "n2"),
        (f"{distribution}-token-hash", "2bb80d537b1d"),
    }
    events = {(e["involvedObject"]["uid"], e["reason"], e["message"]) for e in rig.kube.events()}
    for record in (local, s3):
        message = f"Snapshot {name} saved on {record['spec']['nodeName']}"
        assert (record["metadata"]["uid"], "ETCDSnapshotCreated", message) in events


async def test_off_the_etcd_nodes_only_s3_copies_have_records(rig):
    async with coordinator_with(rig.settings("cp1")) as coordinator:
        round_ = await save(coordinator)
        await coordinator.reconciler.reconcile()
    assert (round_.status, round_.catalog) == ("ok", "published")
    assert [record["spec"]["location"][:5] for record in rig.kube.records()] == ["s3://"] * 3


async def test_a_key_that_may_only_put_still_gets_its_records(rig, proxy):
    proxy.answer(403, "AccessDenied", when=lambda request: request.method in ("GET", "HEAD", "DELETE"))
    async with coordinator_with(rig.settings(etcd_s3_endpoint=proxy.endpoint)) as coordinator:
        assert (await save(coordinator)).catalog == "published"
    assert_agreement(rig, 6)


async def test_a_refused_upload_keeps_the_local_copy_and_leaves_a_failure_record(rig):
    async with coordinator_with(rig.settings(etcd_s3_secret_key="wrong-secret")) as coordinator:
        round_ = await save(coordinator, nodes=["n1"])

    assert (round_.status, round_.protects) == ("partial", False)
    assert_agreement(rig, 1)
    (failure,) = failure_records(rig)
    assert failure["spec"]["location"] == round_.snapshots[1].location
    assert failure["status"]["error"]["message"] == round_.snapshots[1].error
    assert entries(rig)[f"s3-{round_.snapshots[1].name}"]["status"] == "failed"
    assert "wrong-secret" not in json.dumps([failure, rig.kube.events()])


@pytest.fixture
def cut_api(rig, tmp_path):
    """A proxy to the API server, cut until `restore`, with a `kubeconfig` that leads through it."""
    with TcpProxy(rig.kube.url) as api:
        api.cut()
        api.kubeconfig = rig.kube.write_kubeconfig(tmp_path / "kubeconfig", url=api.url)
        yield api


def test_saves_go_on_without_the_api_server_and_records_follow(rig, cut_api):
    instance = rig.serve(kubeconfig=cut_api.kubeconfig)
    reply = instance.post()
    assert (reply.status, reply.json()["status"], reply.json()["catalog"]) == (201, "ok", "pending")
    assert rig.kube.records() == []
    cut_api.restore()
    wait_for_agreement(rig, 6)


@pytest.mark.endurance
def test_records_that_a_crash_left_unwritten_are_published_at_start(rig, cut_api):
    instance = rig.serve(kubeconfig=cut_api.kubeconfig)
    assert instance.post().status == 201
    instance.kill()
    cut_api.restore()
    assert rig.kube.records() == []
    instance.start()
    wait_for_agreement(rig, 6)


@pytest.mark.endurance
async def test_the_configmap_is_patched_at_most_once_a_second(rig, monkeypatch):
    patch, times = kube_catalog.CatalogApi.patch_configmap, []

    async def counted(*args):
        times.append(time.monotonic())
        await patch(*args)

    monkeypatch.setattr(kube_catalog.CatalogApi, "patch_configmap", counted)
    async with coordinator_with(rig.settings(s3=False)) as coordinator:
        for _ in range(3):
            assert (await save(coordinator, nodes=["n1"])).catalog == "published"
    assert len(times) == 3
    assert min(later - earlier for earlier, later in itertools.pairwise(times)) >= 1


def jobs_in(metrics):
    """A chore gets its series when its first run ends."""
    return {sample.labels["name"] for sample in samples(metrics, "background_job_failing")}


def has_settled(instance):
    """The first scrape itself starts a survey of the members, which lists the Nodes after the reply."""
    metrics = instance.get("/metrics").text
    return jobs_in(metrics) >= START_UP_JOBS and samples(metrics, "etcd_member_up")


@pytest.mark.endurance
def test_a_cluster_without_snapshots_is_quiet(private_rig):
    """The rig has an etcd-only node, a control-plane-only node and an agent."""
    rig = private_rig

    def requests():
        lines = rig.kube.request("GET", "/metrics").text.splitlines()
        ours = ('resource="etcdsnapshotfiles"', 'resource="nodes"', 'resource="events"')
        totals = (line for line in lines if line.startswith("apiserver_request_total"))
        counts = (line for line in totals if 'verb="WATCH"' not in line)
        return sum(float(line.split()[-1]) for line in counts if any(part in line for part in ours))

    began = time.monotonic()
    with FaultProxy(rig.minio.url) as s3:
        instances = [
            rig.serve(node, etcd_s3_endpoint=s3.endpoint, log_level="debug") for node in ("n3", "cp1", "w1")
        ]
        for instance in instances:
            wait_until(partial(has_settled, instance), "the end of the start-up work")
        before = requests(), len(s3.requests)
        time.sleep(6)  # Nothing is awaited: this is the span in which a retry loop would show.
        probes = len(instances) * (time.monotonic() - began > PROBE_SECONDS)  # Only on a slow machine.
        assert requests() == before[0] and len(s3.requests) - before[1] <= probes
        for instance in instances:  # A job that is missing from the set was not waited for.
            assert jobs_in(instance.get("/metrics").text) == START_UP_JOBS
    assert [instance.stop() for instance in instances] == [0, 0, 0]
    assert [complaints(instance) for instance in instances] == [[], [], []]
    assert rig.kube.call("GET", CONFIGMAP) is None

    installed = rig.kube.call("GET", f"{kube_catalog.DEFINITIONS}/{crd.NAME}")["spec"]
    (version,) = installed["versions"]
    assert (installed["scope"], "subresources" in version) == (CRD_FACTS["scope"], False)
    assert [(c["name"], c["jsonPath"]) for c in version["additionalPrinterColumns"]] == [
        (column["name"], column["json_path"]) for column in CRD_FACTS["printer_columns"]
    ]
    for path, facts in CRD_FACTS["fields"].items():
        parent = schema = version["schema"]["openAPIV3Schema"]
        for part in path.split("."):
            parent, schema = schema, schema["properties"][part]
        assert schema.get("type", "int-or-string") == facts["type"]
        assert (part in parent.get("required", [])) == facts["required"]


async def test_an_existing_definition_is_not_touched(rig, monkeypatch):
    async with coordinator_with(rig.settings(s3=False)) as coordinator:
        await coordinator.reconciler.reconcile()
        request, paths = KubeApi.request, []
        monkeypatch.setattr(KubeApi, "request", lambda *a, **k: (paths.append(a[2]), request(*a, **k))[1])
        await save(coordinator, nodes=["n1"])
        await coordinator.reconciler.reconcile()
    assert kube_catalog.RECORDS in paths
    assert not [path for path in paths if path.startswith(kube_catalog.DEFINITIONS)]


@pytest.mark.endurance
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("rounds", "last"), [(40, 15), pytest.param(100, 30, marks=pytest.mark.exhaustive)])
def test_many_rounds_of_saving_pruning_and_reconciling_end_in_agreement(rig, make_etcd, rounds, last):
    """The last rounds run with no reconcile, so that no pass can cover for a wrong writer."""
    # The records would grow the API server's etcd to 20 MB, and copying that would take most of the time.
    etcd = make_etcd(tls=False)
    give_uid(etcd, rig.kube.call("GET", "/api/v1/namespaces/kube-system")["metadata"]["uid"])
    small = dict.fromkeys(rig.etcd.settings()) | etcd.settings()
    port, saved = etcd.subnet.port(), set()
    with RecordWatch(rig) as watch, ThreadPoolExecutor(15) as pool:
        options = {"etcd_snapshot_retention": 4, "etcd_snapshot_reconcile_interval": "1s"}
        instances = [
            rig.instance(m.node, small, api_listen=f"{m.host}:{port}", **NODE, **options)
            for m in etcd.members
        ]
        start_together(instances)

        def round_(number):
            reply = instances[number % 3].post()
            assert (reply.status, reply.json()["status"]) == (201, "ok"), reply.text
            saved.update(copy["location"] for copy in reply.json()["snapshots"])
            if number % 5 == 4:
                reply = instances[(number + 1) % 3].post("/v1/prune", {})
                assert reply.status == 200, reply.text

        def last_passes():
            return [only_value(instance, "last_reconcile_timestamp_seconds") for instance in instances]

        list(pool.map(round_, range(rounds - last)))
        assert all(last_passes())
        for instance in instances:
            assert instance.stop() == 0
            instance.settings["etcd-snapshot-reconcile-interval"] = "1h"
            instance.start(wait=False)
        for instance in instances:
            instance.wait_ready()
        wait_until(lambda: all(last_passes()), "the reconciles at start")
        before = last_passes()
        list(pool.map(round_, range(rounds - last, rounds)))
        wait_until(
            lambda: not any(only_value(each, "catalog_queue_depth") for each in instances),
            "the writers to settle",
        )
        assert_agreement(rig)
        assert last_passes() == before
        assert not [line for instance in instances for line in complaints(instance) if "[error" in line]
        rig.kill_instances()

    kept, histories = stored(rig), watch.histories()
    assert len(saved) == 6 * rounds
    # A prune can take the first copies of a round that is still being saved, so S3's rounds may lack some.
    on_disk = sum(location.startswith("file:") for location in kept)
    assert on_disk >= 3 * 4 and len(kept) - on_disk >= 4 and len(kept) < 200
    assert not failure_records(rig)
    assert {location: histories[location] for location in kept} == {location: ["ready"] for location in kept}
    assert {histories[location][-1] for location in histories.keys() - kept.keys()} == {"deleted"}


@pytest.mark.endurance
def test_a_catalog_rolled_back_by_a_restore_is_reported_and_heals(make_rig):
    rig = make_rig(size=1)
    instance = rig.serve(etcd_snapshot_reconcile_interval="1s")
    first, second, _ = (instance.post().json()["snapshots"][0] for _ in range(3))
    assert instance.request("DELETE", f"/v1/snapshots/{first['name']}").status == 200
    wait_for_agreement(rig, 4)
    differences, logged = only_value(instance, "reconcile_differences_total"), len(instance.log)

    instance.freeze()  # Only so that the damage can be seen before it is mended.
    rig.kube.kill()
    rig.etcd.restore(Path(second["location"].removeprefix("file://")))
    rig.kube.start()
    _, in_records, in_configmap = views(rig)
    assert in_records == in_configmap
    assert [location.rpartition("/")[2] for location, _ in in_records] == [first["name"]] * 2
    instance.thaw()

    wait_for_agreement(rig, 4)
    assert only_value(instance, "reconcile_differences_total") >= differences + 6
    assert "differences=" in instance.log[logged:]
