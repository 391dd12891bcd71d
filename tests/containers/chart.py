"""The chart on the kubeadm cluster, installed with the commands in docs/deploy.md."""

import json

import yaml

from coordinator.rig import binaries
from tests.containers.kubeadm import REGISTRY
from tests.containers.manual import block
from tests.released.versions import PRESENT
from tests.support import wait_until

IMAGE = f"{REGISTRY}/etcd-snapshot-coordinator"
STATE = "/var/lib/etcd-snapshot-coordinator"
SNAPSHOTS = f"{STATE}/snapshots"


class Release:
    """The chart's release, as an operator on the first node sees it."""

    def __init__(self, cluster, folder="prod"):
        self.cluster, self.folder = cluster, folder

    @property
    def desk(self):
        return self.cluster.nodes[0]

    def prepare(self, version, tag="", **settings):
        """Lay out a clone's chart, the documented values, the bucket's keys and helm."""
        values = yaml.safe_load(block("deploy.md", "preset: k3s").replace("REGISTRY", REGISTRY))
        values["preset"], values["image"]["tag"] = "kubeadm", tag
        values["settings"] |= {"etcd-s3-endpoint": "http://s3:9000", "etcd-s3-folder": self.folder}
        values["settings"] |= {"etcd-snapshot-schedule-cron": "off", "drill-schedule-cron": "off"}
        if version is PRESENT:
            values["settings"]["disk-reserve"] = 0  # The disk is that of the machine, however full.
        values["settings"] |= {name.replace("_", "-"): value for name, value in settings.items()}
        self.desk.write("values.yaml", yaml.safe_dump(values))
        self.desk.write("access-key", self.cluster.access_key + "\n")
        self.desk.write("secret-key", self.cluster.secret_key + "\n")
        self.desk.copy_in(binaries.find("helm").resolve(), "/usr/local/bin/helm")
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
                assert copies[host.name, "s3"]["name"] in self.cluster.keys(self.folder)

    def logs(self):
        line = (
            "kubectl -n kube-system logs --selector=app.kubernetes.io/instance=coordinator --prefix --tail=60"
        )
        return self.desk.run(f"kubectl -n kube-system get pods -o wide; {line} --ignore-errors").stdout

    def uninstall(self):
        self.desk.sh(
            "helm uninstall coordinator -n kube-system --ignore-not-found --cascade=foreground --wait\n"
            "kubectl -n kube-system delete --ignore-not-found secret/s3-keys configmap/k3s-etcd-snapshots "
            "crd/etcdsnapshotfiles.k3s.cattle.io"
        )
