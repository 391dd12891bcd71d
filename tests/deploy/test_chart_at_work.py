"""The service's whole job, with what the installed chart gives it and the documented S3 policy."""

import pytest
import yaml

from coordinator.catalog import crd
from coordinator.catalog.snapshot_file import DRILL_DEPTH, DRILL_RESULT
from tests.deploy.chart import NAME, Pod, Release
from tests.support import wait_until
from tests.support.catalog import assert_agreement, complaints, ready_records, wait_for_agreement
from tests.support.checks import keys_under_policy
from tests.support.retention import left
from tests.support.schedules import YEARLY

pytestmark = [pytest.mark.endurance, pytest.mark.timeout(600)]


def k3s_host(rig, place):
    """The bucket is named only in a drop-in of k3s's."""
    rig.kube.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", crd.DEFINITION)
    client, server = rig.etcd.client, "/var/lib/rancher/k3s/server"
    files = {
        f"{server}/tls/etcd/server-ca.crt": client.ca.read_text(),
        f"{server}/tls/etcd/client.crt": client.cert.read_text(),
        f"{server}/tls/etcd/client.key": client.key.read_text(),
        f"{server}/token": "the-server-token\n",
        "/etc/rancher/k3s/config.yaml": "etcd-disable-snapshots: true\n",
        "/etc/rancher/k3s/config.yaml.d/s3.yaml": yaml.safe_dump(place),
    }
    return files, f"{server}/db/snapshots", {}


def kubeadm_host(rig, place):
    """No CRD, and no etcd role."""
    for member in rig.etcd.members:
        rig.kube.create_node(member.node, ["control-plane"], {})
    rig.kube.call("DELETE", "/api/v1/nodes/cp1")
    client = rig.etcd.client
    files = {
        "/etc/kubernetes/pki/etcd/ca.crt": client.ca.read_text(),
        "/etc/kubernetes/pki/etcd/healthcheck-client.crt": client.cert.read_text(),
        "/etc/kubernetes/pki/etcd/healthcheck-client.key": client.key.read_text(),
    }
    return files, "/var/lib/etcd-snapshot-coordinator/snapshots", place


@pytest.mark.parametrize(
    ("preset", "scope", "host"), [("k3s", "node", k3s_host), ("kubeadm", "cluster", kubeadm_host)]
)
def test_it_saves_prunes_deletes_reconciles_and_drills(private_rig, monkeypatch, preset, scope, host):
    rig, release = private_rig, Release(private_rig)
    keys = keys_under_policy(rig.minio, rig.bucket, rig.folder)
    release.create_secret("s3", keys)
    place = {k: v for k, v in rig.minio.settings(rig.bucket, rig.folder).items() if k not in keys}
    files, snapshots, settings = host(rig, place)
    monkeypatch.setattr(rig, "snapshot_dir", lambda node: rig.scratch / node / snapshots[1:])
    settings |= {"etcd-endpoints": list(rig.etcd.endpoints), "etcd-snapshot-retention": 1}
    settings |= {"etcd-snapshot-schedule-cron": YEARLY, "drill-schedule-cron": YEARLY}
    values = {
        "preset": preset,
        "scope": scope,
        "api": {"address": "$(HOST_IP)", "port": rig.subnet.port()},
        "secretSettings": {name: {"name": "s3", "key": name} for name in keys},
    }
    release.install(**values, settings=settings)
    members = rig.etcd.members if scope == "node" else rig.etcd.members[:1]
    pods = [Pod(release, member, files).start(wait=False) for member in members]
    for pod in pods:
        pod.wait_ready()
    first, last = pods[0], pods[-1]
    tokens = release.secret(f"{NAME}-token")

    reply = last.request("POST", "/v1/snapshots", tokens["save-token"])
    assert (reply.status, reply.json()["status"], reply.json()["catalog"]) == (201, "ok", "published"), (
        reply.text
    )
    assert_agreement(rig, 6)
    local = [record["spec"] for record in ready_records(rig) if "s3" not in record["spec"]]
    assert {spec["nodeName"] for spec in local} == {member.node for member in members}
    old = left(rig, "s3")
    assert (done := first.exec("save")).returncode == 0, done.stderr
    assert (done := first.exec("prune", "--api-url", f"https://{last.host}:{last.port}")).returncode == 0, (
        done.stderr
    )
    assert_agreement(rig, 6)
    assert old.isdisjoint(left(rig, "s3"))
    assert first.request("DELETE", f"/v1/snapshots/{max(left(rig, 's3'))}", tokens["token"]).status == 200
    assert_agreement(rig, 4)
    wait_until(rig.kube.events, "an Event")

    # One pod is upgraded. It rebuilds its records, drills, and still trusts its peers.
    assert first.stop() == 0
    for record in ready_records(rig):
        if "s3" in record["spec"] or record["spec"]["nodeName"] == first.member.node:
            rig.kubectl("delete", "etcdsnapshotfile", record["metadata"]["name"])
    release.install(**values, settings=settings | {"drill-schedule-cron": "@every 5s"})
    first.schedule()
    first.start()
    wait_for_agreement(rig, 4)

    def drills():
        notes = [record["metadata"].get("annotations", {}) for record in ready_records(rig)]
        return {(note.get(DRILL_RESULT), note.get(DRILL_DEPTH)) for note in notes}

    wait_until(lambda: ("good", "boot") in drills(), "a drill", timeout=90, interval=0.5)
    assert first.request("POST", "/v1/snapshots", tokens["token"]).json()["status"] == "ok"
    assert (done := last.exec("check")).returncode == 0, done.stdout + done.stderr
    for pod in pods:
        assert [line for line in complaints(pod) if "skipped a tick" not in line] == []  # Drills are slow.
        assert pod.stop() == 0
        pod.assert_wrote_only_to_writable_mounts()
        assert not [secret for secret in (*tokens.values(), *keys.values()) if secret in pod.log]
