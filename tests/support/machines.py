"""Machines that share one S3 folder and run real commands, and ways to change what they stored."""

import contextlib
import json
import subprocess
import time

import pyrage
import pytest

from coordinator.rig import binaries, process
from coordinator.rig.etcd import LoopbackEtcd
from coordinator.rig.instance import COORDINATOR, Instance
from tests.support.fault_proxy import FaultProxy
from tests.support.services import ask, coordinator_on, hyphenated, is_put
from tests.support.waiting import wait_until

QUICK = ("--heartbeat-interval=10", "--election-timeout=100")
KUBE_SYSTEM = "/registry/namespaces/kube-system"


def give_uid(etcd, uid):
    """Write a kube-system namespace with this UID straight into etcd."""
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "kube-system", "uid": uid}}
    etcd.etcdctl("put", KUBE_SYSTEM, json.dumps(namespace))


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
        home = self.directory / name
        return Instance(home, self.settings | {"data-dir": home} | hyphenated(overrides))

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

    def noted(self, kind):
        """Return the names that have a note of this kind, without reading the notes."""
        prefix = f"f/.metadata/coordinator.{kind}."
        return {key.removeprefix(prefix) for key in self.minio.keys(self.bucket, prefix)}

    def notes(self, kind):
        prefix = f".metadata/coordinator.{kind}."
        return {name: json.loads(self.read(prefix + name)) for name in sorted(self.noted(kind))}

    def verdicts(self):
        """Return the result in each drill note, by the copy's name."""
        return {name: note["result"] for name, note in self.notes("drill").items()}

    def write_note(self, kind, name, **fields):
        self.write(f".metadata/coordinator.{kind}.{name}", json.dumps({"version": 1, **fields}))

    def duplicate(self, name, new_name, **changes):
        """Copy an object and its sidecar. `changes` are sidecar keys, with underscores for hyphens."""
        sidecar = json.loads(self.read(f".metadata/{name}"))
        sidecar |= {f"coordinator.{key}": str(value) for key, value in hyphenated(changes).items()}
        content = self.read(name)
        self.write(f".metadata/{new_name}", json.dumps(sidecar))
        self.write(new_name, content)

    def as_scheduled(self, name, days_ago):
        """Add a copy that the schedule could have made that many days ago."""
        then = int(time.time() - days_ago * 86400)
        times = {"read_began": then * 1000, "read_ended": then * 1000 + 1, "round": f"scheduled-{then}"}
        self.duplicate(name, f"etcd-snapshot-n1-{then}", prefix="etcd-snapshot", trigger="scheduled", **times)
        return f"etcd-snapshot-n1-{then}"


@pytest.fixture(scope="module")
def member(tmp_path_factory):
    """A one-member etcd for the whole module."""
    with LoopbackEtcd(tmp_path_factory.mktemp("etcd"), size=1, tls=False, extra_args=QUICK) as etcd:
        yield etcd


@pytest.fixture
def bucket(minio, member, tmp_path):
    with contextlib.ExitStack() as stack:
        yield SharedBucket(minio, member, tmp_path, stack)


class SharedBucket(Folder):
    """A folder whose machines each reach it through a fault proxy of their own."""

    def __init__(self, minio, etcd, directory, stack):
        super().__init__(minio, directory)
        self._etcd, self._stack = etcd, stack

    def machine(self, name, etcd=None, **settings):
        """An instance that is not yet started, with `s3`, its proxy, and `snapshots`, its directory."""
        proxy = self._stack.enter_context(FaultProxy(self.minio.url))
        state = self.directory / name / "state"
        defaults = {"state_dir": state, "catalog": "off", "etcd_s3_endpoint": proxy.url}
        instance = self.node(etcd or self._etcd, name, **defaults | settings)
        instance.s3, instance.snapshots = proxy, instance.settings["etcd-snapshot-dir"]
        self._stack.callback(instance.close)
        return instance

    def begin(self, instance, command, *args):
        """Start a command in the background. It is killed when the test ends."""
        line = process.tethered([*COORDINATOR, command, "--config", instance.config_file, *args])
        environment = process.child_environment(instance.env)
        child = subprocess.Popen(
            line, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )
        self._stack.enter_context(child)
        self._stack.callback(child.kill)
        return child

    def move(self, name, new_name):
        """Give a copy and its sidecar another name."""
        for folder in ("f/.metadata/", "f/"):
            source = {"Bucket": self.bucket, "Key": folder + name}
            self.minio.client.copy_object(Bucket=self.bucket, Key=folder + new_name, CopySource=source)
            self.minio.client.delete_object(**source)


def _local_name(round_):
    [local] = [copy for copy in round_["snapshots"] if copy["store"] == "local"]
    assert not local["error"]
    return local["name"]


def save(instance, prefix="on-demand"):
    """Save through the service or the command, and return the local copy's name. The upload may fail."""
    if instance.running:
        return _local_name(instance.post(body={"name": prefix}).json())
    return _local_name(ask(instance, "save", "--name", prefix, code=None))


def save_everywhere(instance):
    """Save with the command, assert that it succeeds in every store, and return the local copy's name."""
    return _local_name(ask(instance, "save"))


def save_without_upload(instance):
    """Save while S3 refuses all uploads. It goes on doing so until `instance.s3.clear()`."""
    instance.s3.answer(403, "AccessDenied", is_put)
    return save(instance)


def wait_for_pending(instance, **options):
    """Wait until the instance has finished or given up all its pending work."""
    wait_until(lambda: not any((instance.settings["state-dir"] / "pending").iterdir()), **options)


def of_copy(method, name):
    """Return a filter for `FaultProxy` that matches this method on this copy."""
    return lambda request: request.method == method and request.path.endswith(f"/f/{name}")


def actions(report):
    """Return what a report says was done to each copy, by store and name."""
    return {(copy["store"], copy["name"]): copy["action"] for copy in report["copies"]}


def age_key(path):
    """Write a new private age key, and return the path and the public key."""
    key = pyrage.x25519.Identity.generate()
    path.write_text(f"{key}\n")
    return path, str(key.to_public())
