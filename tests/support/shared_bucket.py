"""Coordinators on several machines that share one S3 folder. Each reaches it through a proxy of its own."""

import contextlib
import json
import subprocess

import pytest

from coordinator.rig import binaries, process
from coordinator.rig.etcd import LoopbackEtcd
from coordinator.rig.instance import COORDINATOR
from tests.support.fault_proxy import FaultProxy
from tests.support.restores import QUICK
from tests.support.services import coordinator_on, is_put
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def member(tmp_path_factory):
    """A one-member etcd for the whole module."""
    with LoopbackEtcd(tmp_path_factory.mktemp("etcd"), size=1, tls=False, extra_args=QUICK) as etcd:
        yield etcd


@pytest.fixture
def bucket(minio, member, tmp_path):
    with contextlib.ExitStack() as stack:
        yield SharedBucket(minio, member, tmp_path, stack)


class SharedBucket:
    """One S3 folder, and the coordinators that share it."""

    def __init__(self, minio, etcd, directory, stack):
        self.minio, self.name = minio, minio.create_bucket()
        self._etcd, self._directory, self._stack = etcd, directory, stack

    def machine(self, name, etcd=None, **settings):
        """An instance that is not yet started, with `s3`, its proxy, and `snapshots`, its directory."""
        proxy = self._stack.enter_context(FaultProxy(self.minio.url))
        s3 = self.minio.settings(self.name, "f") | {"etcd-s3-endpoint": proxy.url}
        home = self._directory / name
        defaults = {"state_dir": home / "state", "catalog": "off", "etcd_binary": binaries.find("etcd")}
        instance = coordinator_on(etcd or self._etcd, home, s3, **defaults | settings)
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

    def copies(self):
        return {key[2:] for key in self.minio.keys(self.name, "f/") if "/" not in key[2:]}

    def notes(self, kind):
        prefix = f"f/.metadata/coordinator.{kind}."
        return {key.removeprefix(prefix) for key in self.minio.keys(self.name, prefix)}

    def read(self, key):
        return self.minio.read(self.name, f"f/{key}")

    def write(self, key, content):
        self.minio.client.put_object(Bucket=self.name, Key=f"f/{key}", Body=content)

    def move(self, name, new_name):
        """Give a copy and its sidecar another name."""
        for folder in ("f/.metadata/", "f/"):
            source = {"Bucket": self.name, "Key": folder + name}
            self.minio.client.copy_object(Bucket=self.name, Key=folder + new_name, CopySource=source)
            self.minio.client.delete_object(**source)


def save(instance, prefix="on-demand"):
    """Save through the service or the command, and give the name of the local copy."""
    if instance.running:
        round_ = instance.post(body={"name": prefix}).json()
    else:
        round_ = json.loads(instance.run("save", "--name", prefix, "-o", "json").stdout)
    [local] = [copy for copy in round_["snapshots"] if copy["store"] == "local"]
    assert not local["error"]
    return local["name"]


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
