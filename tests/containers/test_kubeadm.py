"""The chart on a real kubeadm cluster, installed with the commands in docs/deploy.md.

No kube-proxy runs there, so the API server's Service address leads nowhere.
"""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from coordinator.catalog.snapshot_file import DRILL_DEPTH, DRILL_RESULT
from tests.containers.kubeadm import BUCKET, NODES, REGISTRY, KubeadmCluster
from tests.containers.manual import block
from tests.released.versions import PRESENT, released
from tests.support import wait_until

pytestmark = [pytest.mark.containers, pytest.mark.timeout(1800)]

IMAGE = f"{REGISTRY}/etcd-snapshot-coordinator"
SNAPSHOTS = "/var/lib/etcd-snapshot-coordinator/snapshots"
FOLDER = "prod"


@pytest.fixture(scope="module")
def cluster(images):
    pod_images = {f"{IMAGE}:0.1.0": images.coordinator, f"{IMAGE}:released": images.hosts["released"]}
    with KubeadmCluster(images, pod_images) as cluster:
        cluster.nodes[0].write("access-key", cluster.access_key + "\n")
        cluster.nodes[0].write("secret-key", cluster.secret_key + "\n")
        yield cluster


class Release:
    """The chart's release, as an operator on the first node sees it."""

    def __init__(self, cluster):
        self.cluster, self.desk = cluster, cluster.nodes[0]

    def prepare(self, version, tag="", **settings):
        """Lay out a clone's chart, and the documented values."""
        values = yaml.safe_load(block("deploy.md", "preset: k3s").replace("REGISTRY", REGISTRY))
        values["preset"], values["image"]["tag"] = "kubeadm", tag
        values["settings"] |= {"etcd-s3-endpoint": "http://s3:9000"}
        values["settings"] |= {"etcd-snapshot-schedule-cron": "off", "drill-schedule-cron": "off"}
        if version is PRESENT:
            values["settings"]["disk-reserve"] = 0  # The disk is that of the machine, however full.
        values["settings"] |= {name.replace("_", "-"): value for name, value in settings.items()}
        self.desk.write("values.yaml", yaml.safe_dump(values))
        self.desk.sh("rm -rf deploy")
        self.desk.copy_in(version.root / "deploy", "/root/deploy")

    def documented(self, *words):
        """Run the lines of the install commands that hold any of these words."""
        lines = block("deploy.md", "helm upgrade --install").splitlines()
        return self.desk.sh("\n".join(line for line in lines if any(word in line for word in words)))

    def pods(self):
        found = self.cluster.get("pods --selector=app.kubernetes.io/instance=coordinator")["items"]
        return {pod["spec"]["nodeName"]: pod for pod in found}

    def command(self, node, line):
        pod = self.pods()[node]["metadata"]["name"]
        return self.desk.run(f"kubectl -n kube-system exec {pod} -- coordinator {line}")

    def json(self, node, line):
        done = self.command(node, f"{line} --output json")
        assert done.stdout.startswith("{"), done.stderr
        return json.loads(done.stdout)

    def save(self, node):
        """The round, and where each of its good copies should be recorded."""
        reply = self.json(node, "save")
        saved = [entry for entry in reply["snapshots"] if entry.get("location") and not entry.get("error")]
        return reply, {(entry["node"], entry["store"]): entry for entry in saved}

    def records(self):
        done = self.desk.run("kubectl get etcdsnapshotfiles --output=json")
        if "doesn't have a resource type" in done.stderr:
            return []
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)["items"]

    def wait_for_records(self, copies):
        def recorded():
            ready = [record["spec"] for record in self.records() if record["status"]["readyToUse"]]
            places = {(spec["location"], "s3" if "s3" in spec else spec["nodeName"]) for spec in ready}
            done = self.desk.run("kubectl -n kube-system get configmap k3s-etcd-snapshots --output=yaml")
            return all(
                (entry["location"], "s3" if store == "s3" else node) in places
                and f"{store}-{entry['name']}:" in done.stdout
                for (node, store), entry in copies.items()
            )

        wait_until(recorded, "a record and a ConfigMap entry for each copy", timeout=180, interval=1)

    def assert_stored(self, copies, nodes):
        assert set(copies) == {(node, store) for node in nodes for store in ("local", "s3")}
        for host in self.cluster.nodes:
            if host.name in nodes:
                assert copies[host.name, "local"]["name"] in host.sh(f"ls {SNAPSHOTS}").split()
                assert copies[host.name, "s3"]["name"] in self.cluster.keys(FOLDER)

    def logs(self):
        line = (
            "kubectl -n kube-system logs --selector=app.kubernetes.io/instance=coordinator --prefix --tail=60"
        )
        return self.desk.run(f"kubectl -n kube-system get pods -o wide; {line} --ignore-errors").stdout


@pytest.fixture
def release(cluster):
    release = Release(cluster)
    yield release
    print(release.logs())  # pytest shows this only for a failed test.
    for node in cluster.nodes:
        node.start()
    release.desk.sh(
        "helm uninstall coordinator -n kube-system --ignore-not-found --cascade=foreground --wait\n"
        "kubectl -n kube-system delete --ignore-not-found secret/s3-keys configmap/k3s-etcd-snapshots "
        "crd/etcdsnapshotfiles.k3s.cattle.io"
    )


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
export PATH=/opt/venv/bin:/opt/etcd/3.6:$PATH COORDINATOR_CONFIG=/root/coordinator.yaml
crictl() { grep -lsxE 'etcd|kube-apiserver' /proc/[0-9]*/comm || true; }
curl() { python -c 'import sys, urllib.request; urllib.request.urlopen(sys.argv[-1], timeout=5)' "$@"; }
"""


def test_the_printed_steps_restore_the_cluster_from_the_bucket(cluster):
    pki, first = "/etc/kubernetes/pki/etcd", cluster.nodes[0]
    settings = {"etcd-s3-endpoint": "http://s3:9000", "etcd-s3-bucket": BUCKET, "etcd-s3-folder": "by-hand"}
    settings |= {"etcd-s3-access-key": cluster.access_key, "etcd-s3-secret-key": cluster.secret_key}
    settings |= {"etcd-snapshot-dir": "/var/lib/by-hand/snapshots", "disk-reserve": 0, "catalog": "off"}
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

    with ThreadPoolExecutor() as pool:
        for step in zip(*pool.map(printed_steps, cluster.nodes), strict=True):
            list(pool.map(lambda node, text: node.sh(ON_A_NODE + text, timeout=300), cluster.nodes, step))
    cluster.wait_for_api()
    found = {item["metadata"]["name"] for item in cluster.get("configmaps")["items"]}
    assert found & {"saved", "later"} == {"saved"}

    # The controllers run on the restored data: one of them gives each new namespace its account.
    cluster.kubectl("create namespace afterwards")
    cluster.kubectl("wait --namespace=afterwards --for=create serviceaccount/default --timeout=180s")
