"""The chart on a real kubeadm cluster, installed with the commands in docs/deploy.md.

No kube-proxy runs there, so the API server's Service address leads nowhere.
"""

import json
import re

import pytest
import yaml

from coordinator.catalog.snapshot_file import DRILL_DEPTH, DRILL_RESULT
from tests.containers.chart import IMAGE, Release
from tests.containers.hosts import on_each
from tests.containers.kubeadm import BUCKET, NODES
from tests.containers.manual import block, install_bundle
from tests.released.versions import PRESENT, released
from tests.support import wait_until

pytestmark = [pytest.mark.containers, pytest.mark.timeout(1800)]


@pytest.fixture
def release(cluster):
    release = Release(cluster)
    yield release
    print(release.logs())  # pytest shows this only for a failed test.
    for node in cluster.nodes:
        node.start()
    release.uninstall()


def test_an_upgrade_from_the_release_keeps_copies_and_secrets_and_records_them(cluster, release):
    release.prepare(released(), tag="released")
    release.documented("create secret", "helm", "rollout")
    _, before = release.save("cp2")
    release.assert_stored(before, NODES)
    assert release.records() == []  # That release knows only the Service address.

    def secrets():
        return [item["data"] for item in cluster.get("secret coordinator-token coordinator-tls")["items"]]

    issued = secrets()
    release.prepare(PRESENT)
    release.documented("helm", "rollout")
    assert {pod["spec"]["containers"][0]["image"] for pod in release.pods().values()} == {f"{IMAGE}:0.1.0"}
    assert secrets() == issued
    reply, after = release.save("cp3")
    assert (reply["status"], reply["catalog"]) == ("ok", "published")
    release.assert_stored(before, NODES)
    release.assert_stored(after, NODES)
    release.wait_for_records(before)
    done = release.command("cp1", f"verify {before['cp2', 's3']['name']} --depth boot")
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_daemonset_saves_records_drills_and_survives_the_loss_of_a_node(cluster, release):
    release.prepare(PRESENT, drill_schedule_cron="@every 30s")
    release.documented("")
    assert set(release.pods()) == set(NODES)
    assert cluster.get("daemonsets --field-selector=metadata.name=kube-proxy")["items"] == []

    reply, copies = release.save("cp1")
    assert (reply["status"], reply["catalog"]) == ("ok", "published")
    release.assert_stored(copies, NODES)
    release.wait_for_records(copies)

    def drilled():
        wanted = {entry["location"] for entry in copies.values()}
        ours = [record for record in release.records() if record["spec"]["location"] in wanted]
        notes = [record["metadata"].get("annotations", {}) for record in ours]
        return ("good", "boot") in {(note.get(DRILL_RESULT), note.get(DRILL_DEPTH)) for note in notes}

    wait_until(drilled, "a drill that boots a copy", timeout=240, interval=2)
    status = release.json("cp1", "status")
    assert status["verdict"] == "protected", status["reasons"]

    lost = cluster.nodes[2]
    lost.power_off()
    cluster.wait_for_api()
    reply, copies = release.save("cp2")
    assert reply["status"] == "partial"
    release.assert_stored(copies, NODES[:2])
    release.wait_for_records(copies)
    status = release.json("cp1", "status")
    assert status["verdict"] == "at-risk"
    assert lost.name in json.dumps(status["reasons"])

    lost.start()
    wait_until(
        lambda: release.command(lost.name, "check").returncode == 0, "the pod's return", 300, interval=3
    )
    reply, copies = release.save(lost.name)
    assert reply["status"] == "ok"
    release.assert_stored(copies, NODES)
    release.wait_for_records(copies)
    statuses = [release.pods()[node]["status"]["containerStatuses"][0] for node in NODES[:2]]
    assert [status["restartCount"] for status in statuses] == [0, 0]
    log = cluster.kubectl("logs --selector=app.kubernetes.io/instance=coordinator --tail=-1")
    assert "snapshot saved" in log and cluster.secret_key not in log


# The nodes have neither crictl nor curl, which the steps use only to wait.
ON_A_NODE = """
export COORDINATOR_CONFIG=/root/coordinator.yaml
crictl() { grep -lsxE 'etcd|kube-apiserver' /proc/[0-9]*/comm || true; }
PYTHON=/opt/etcd-snapshot-coordinator/python/bin/python3
curl() { $PYTHON -c 'import sys, urllib.request; urllib.request.urlopen(sys.argv[-1], timeout=5)' "$@"; }
"""


def test_the_printed_steps_restore_the_cluster_from_the_bucket(cluster, bundle):
    pki, first = "/etc/kubernetes/pki/etcd", cluster.nodes[0]
    settings = {"etcd-s3-endpoint": "http://s3:9000", "etcd-s3-bucket": BUCKET, "etcd-s3-folder": "by-hand"}
    settings |= {"etcd-s3-access-key": cluster.access_key, "etcd-s3-secret-key": cluster.secret_key}
    settings |= {"etcd-snapshot-dir": "/var/lib/by-hand/snapshots", "disk-reserve": 0, "catalog": "off"}
    on_each(cluster.nodes, lambda node: install_bundle(node, bundle))
    for node in cluster.nodes:
        node.write("coordinator.yaml", yaml.safe_dump(settings))
    cluster.kubectl("create configmap saved")
    first.sh(
        f"{ON_A_NODE}coordinator save --etcd-endpoints https://127.0.0.1:2379 --etcd-cacert {pki}/ca.crt "
        f"--etcd-cert {pki}/healthcheck-client.crt --etcd-key {pki}/healthcheck-client.key\n"
        "rm -r /var/lib/by-hand"
    )
    cluster.kubectl("delete configmap saved")
    cluster.kubectl("create configmap later")

    variables = {
        "SNAPSHOT": min(cluster.keys("by-hand")),
        "REVISION": first.sh(block("restore-by-hand.md", "REVISION=$((") + "echo $REVISION"),
        "CLUSTER": ",".join(f"{name}=https://{address}:2380" for name, address in cluster.addresses.items()),
        "DATA_DIR": "/var/lib/etcd",
    }

    def printed_steps(node):
        assigned = "".join(f"{name}={value}\n" for name, value in (variables | {"NAME": node.name}).items())
        output = node.sh(ON_A_NODE + assigned + block("restore-by-hand.md", '--to-data-dir "$DATA_DIR.new"'))
        return re.split(r"^(?=# \d\. )", output, flags=re.MULTILINE)[1:]

    for step in zip(*on_each(cluster.nodes, printed_steps), strict=True):
        texts = dict(zip(cluster.nodes, step, strict=True))
        on_each(texts.items(), lambda pair: pair[0].sh(ON_A_NODE + pair[1], timeout=300))
    cluster.wait_for_api()
    found = {item["metadata"]["name"] for item in cluster.get("configmaps")["items"]}
    assert found & {"saved", "later"} == {"saved"}

    # The controllers run on the restored data: one of them gives each new namespace its account.
    cluster.kubectl("create namespace afterwards")
    cluster.kubectl("wait --namespace=afterwards --for=create serviceaccount/default --timeout=180s")
