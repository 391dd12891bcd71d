"""Machines that share one S3 folder and run real commands, and ways to change what they stored."""

import json
import time

from coordinator.rig import binaries
from coordinator.rig.instance import Instance
from tests.support.services import coordinator_on

KUBE_SYSTEM = "/registry/namespaces/kube-system"


def give_uid(etcd, uid):
    """Write a kube-system namespace with this UID straight into etcd."""
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "kube-system", "uid": uid}}
    etcd.etcdctl("put", KUBE_SYSTEM, json.dumps(namespace))


def run(machine, *args, code=0):
    """Run a command on a machine, and assert its exit code."""
    done = machine.run(*args)
    assert done.returncode == code, done.stdout + done.stderr
    return done


def result(machine, *args, code=0):
    """Run a command on a machine, and return the JSON that it prints."""
    return json.loads(run(machine, *args, "-o", "json", code=code).stdout)


def save(machine):
    """Save on a machine, and return the snapshot's name without .age."""
    directory = machine.settings["etcd-snapshot-dir"]
    before = set(directory.glob("*"))
    run(machine, "save")
    [path] = set(directory.glob("*")) - before
    return path.name


class Folder:
    """One S3 folder, and the machines that use it."""

    def __init__(self, minio, directory):
        self.minio, self.bucket, self.directory = minio, minio.create_bucket(), directory
        self.settings = minio.settings(self.bucket, "f") | {"etcd-binary": binaries.find("etcd")}

    def node(self, etcd, name="node", **overrides):
        """Return a machine that has an etcd and the bucket."""
        return coordinator_on(etcd, self.directory / name, self.settings, **overrides)

    def laptop(self, name="laptop", **overrides):
        """Return a machine that has only the bucket."""
        more = {key.replace("_", "-"): value for key, value in overrides.items()}
        return Instance(self.directory / name, self.settings | {"data-dir": self.directory / name} | more)

    def url(self, name):
        return f"s3://{self.bucket}/f/{name}"

    def read(self, name):
        return self.minio.read(self.bucket, f"f/{name}")

    def write(self, name, content):
        self.minio.client.put_object(Bucket=self.bucket, Key=f"f/{name}", Body=content)

    def remove(self, name):
        for key in (f"f/{name}", f"f/.metadata/{name}"):
            self.minio.client.delete_object(Bucket=self.bucket, Key=key)

    def names(self):
        return {key[2:] for key in self.minio.keys(self.bucket, "f/") if ".metadata" not in key}

    def notes(self, kind):
        prefix = f"f/.metadata/coordinator.{kind}."
        keys = self.minio.keys(self.bucket, prefix)
        return {key.removeprefix(prefix): json.loads(self.read(key[2:])) for key in keys}

    def verdicts(self):
        """Return the result in each drill note, by the copy's name."""
        return {name: note["result"] for name, note in self.notes("drill").items()}

    def write_note(self, kind, name, **fields):
        self.write(f".metadata/coordinator.{kind}.{name}", json.dumps({"version": 1, **fields}))

    def duplicate(self, name, new_name, **changes):
        """Copy an object and its sidecar. `changes` are sidecar keys, with underscores for hyphens."""
        sidecar = json.loads(self.read(f".metadata/{name}"))
        sidecar |= {f"coordinator.{key.replace('_', '-')}": str(value) for key, value in changes.items()}
        content = self.read(name)
        self.write(f".metadata/{new_name}", json.dumps(sidecar))
        self.write(new_name, content)

    def as_scheduled(self, name, days_ago):
        """Add a copy that the schedule could have made that many days ago."""
        then = int(time.time() - days_ago * 86400)
        times = {"read_began": then * 1000, "read_ended": then * 1000 + 1, "round": f"scheduled-{then}"}
        self.duplicate(name, f"etcd-snapshot-n1-{then}", prefix="etcd-snapshot", trigger="scheduled", **times)
        return f"etcd-snapshot-n1-{then}"
