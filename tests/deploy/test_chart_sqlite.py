"""The chart on a k3s that runs on SQLite, and after that has moved to etcd."""

import contextlib
import json
from types import SimpleNamespace

import pytest
import yaml

from coordinator.catalog import crd
from tests.deploy.chart import NAME, Pod, Release, mounts, render
from tests.support import wait_until
from tests.support.catalog import ready_records
from tests.support.checks import keys_under_policy
from tests.support.hosts import write
from tests.support.services import YEARLY
from tests.support.sqlite import KineTable, live_keys

SERVER = "/var/lib/rancher/k3s/server"
ROLE = "node-role.kubernetes.io/"


def roles(workload):
    """Return the roles, any of which gets a node a pod."""
    required = workload["spec"]["template"]["spec"]["affinity"]["nodeAffinity"]
    terms = required["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    return {one["key"].removeprefix(ROLE) for term in terms for one in term["matchExpressions"]}


@pytest.mark.parametrize("settings", [{}, {"recovery-kit-to": "age1recipient"}])
def test_on_sqlite_the_pod_may_write_beside_the_database_but_not_to_etcds_data(settings):
    values = {"settings": settings, "host": {"snapshotDir": "/backups/k3s"}}
    found = mounts(**values, datastore="sqlite")
    assert found == mounts(**values) | {
        f"{SERVER}/db": "Directory, writable",
        f"{SERVER}/db/etcd": "DirectoryOrCreate",
    }
    assert found["/backups/k3s-sqlite"] == "DirectoryOrCreate, writable"


@pytest.mark.parametrize(
    ("values", "file"),
    [
        ({"datastore": "sqlite", "host": {"clusterConfig": "off"}}, f"{SERVER}/db/state.db"),
        ({"settings": {"sqlite-file": "/data/k3s.db"}}, "/data/k3s.db"),
        ({"env": [{"name": "COORDINATOR_SQLITE_FILE", "value": "/data/k3s.db"}]}, None),
    ],
)
def test_a_file_that_is_not_detected_is_named_and_no_etcd(values, file):
    by_kind = {item["kind"]: item for item in render(**values)}
    settings = yaml.safe_load(by_kind["ConfigMap"]["data"]["config.yaml"])
    assert (settings.get("sqlite-file"), settings.get("etcd-endpoints")) == (file, None)
    assert roles(by_kind["DaemonSet"]) == {"etcd", "control-plane"}


@pytest.mark.endurance
@pytest.mark.timeout(600)
def test_the_same_values_serve_before_and_after_a_move_to_etcd(make_rig):
    rig = make_rig(size=1)
    kube, release, member, client = rig.kube, Release(rig), rig.etcd["n1"], rig.etcd.client
    keys = keys_under_policy(rig.minio, rig.bucket, rig.folder)
    release.create_secret("s3", keys)
    settings = {k: v for k, v in rig.minio.settings(rig.bucket, rig.folder).items() if k not in keys}
    values = {
        "api": {"address": "$(HOST_IP)", "port": rig.subnet.port()},
        "secretSettings": {name: {"name": "s3", "key": name} for name in keys},
        "settings": settings | {"etcd-snapshot-schedule-cron": YEARLY, "drill-schedule-cron": YEARLY},
    }

    def roles_after_upgrade():
        release.install(**values)
        return roles(release.get("daemonsets"))

    # No pod starts on a server without etcd, or on one whose datastore is unknown.
    plain, hidden = {"k3s.io/node-args": '["server"]'}, "********"
    kube.create_node("cp1", ["control-plane"], plain)
    assert roles_after_upgrade() == {"etcd"}
    kube.call("DELETE", "/api/v1/nodes/cp1")
    for notes in (
        {"k3s.io/node-args": json.dumps(["server", "--datastore-endpoint", hidden])},
        plain | {"k3s.io/node-env": json.dumps({"K3S_DATASTORE_ENDPOINT": hidden})},
    ):
        kube.create_node("n1", ["control-plane"], notes)
        assert roles_after_upgrade() == {"etcd"}
    kube.create_node("n1", ["control-plane"], plain)
    assert roles_after_upgrade() == {"etcd", "control-plane"}

    files = {
        f"{SERVER}/tls/etcd/server-ca.crt": client.ca.read_text(),
        f"{SERVER}/tls/etcd/client.crt": client.cert.read_text(),
        f"{SERVER}/tls/etcd/client.key": client.key.read_text(),
        f"{SERVER}/token": "the-server-token\n",
        f"{SERVER}/db/etcd/name": member.name,
    }
    pod = Pod(release, SimpleNamespace(node="n1", host=member.host), files)
    database = pod.inside(f"{SERVER}/db/state.db")
    token = release.secret(f"{NAME}-token")["save-token"]
    uid = kube.call("GET", "/api/v1/namespaces/kube-system")["metadata"]["uid"]

    def save():
        reply = pod.request("POST", "/v1/snapshots", token).json()
        return {copy["name"] for copy in reply["snapshots"]} if reply.get("status") == "ok" else None

    with contextlib.closing(KineTable(database, uid)) as kine:
        kine.connection.execute("UPDATE kine SET id = id + 1000000000")  # Or it is behind the API server.
        kine.put("/only-in-the-log", b"1")
        assert json.loads(pod.exec("config", "-o", "json").stdout)["sqlite-file"]["value"] == str(database)
        pod.start()
        (old,) = save()
        assert live_keys(pod.inside(f"{SERVER}/db/snapshots-sqlite/{old}"))[b"/only-in-the-log"] == b"1"
        assert (done := pod.exec("check")).returncode == 0, done.stdout + done.stderr
        assert (done := pod.exec("status")).returncode == 0, done.stdout + done.stderr
        pod.assert_wrote_only_to_writable_mounts()

    # What k3s does at its first start with cluster-init. The pod is not restarted.
    kube.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", crd.DEFINITION)
    write(database.parent / "etcd/config", {"listen-client-urls": member.client_url})
    database.rename(f"{database}.migrated")
    kube.create_node("n1", ["control-plane", "etcd"], plain | {"etcd.k3s.cattle.io/node-name": member.name})

    def saved_from_etcd():
        with contextlib.suppress(OSError):  # It stops listening for a moment.
            return save()

    (new,) = wait_until(saved_from_etcd, "a save from etcd", timeout=120, interval=1)

    def recorded():
        return {record["spec"]["snapshotName"] for record in ready_records(rig)}

    wait_until(lambda: new in recorded(), "its records")
    assert old not in recorded()
    assert pod.stop() == 0

    assert roles_after_upgrade() == {"etcd"}
    pod.schedule()
    assert not any(map(database.is_relative_to, pod.writable))
    assert pod.inside(f"{SERVER}/db/snapshots-sqlite") in pod.writable
    assert f"snapshots-sqlite/{old}" in pod.exec("ls", "--etcd-endpoints", member.client_url).stdout
