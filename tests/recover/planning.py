"""For tests of `recover plan`: snapshots of a cluster that never ran, its kits, and a bucket for both."""

import asyncio
import base64
import itertools
import json
import os
from datetime import UTC, datetime
from pathlib import Path

from Crypto.Cipher import AES
from Crypto.Util.Padding import pad

from coordinator.config.settings import load
from coordinator.datastores.bbolt.writer import BoltWriter
from coordinator.datastores.protobuf import Message
from coordinator.recover.plan_file import read_plan
from coordinator.recover.point_data import PointData
from coordinator.repository.storage import open_storage
from coordinator.restore.config import RestoreConfig
from tests.support import kits, snapshots
from tests.support.machines import KUBE_SYSTEM, age_key
from tests.support.restores import YESTERDAY, Site, invoke

ADDRESSES = {"cp1": "10.0.0.1", "cp2": "10.0.0.2", "cp3": "10.0.0.3"}


def namespace(uid=kits.CLUSTER_UID):
    document = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "kube-system", "uid": uid}}
    return {KUBE_SYSTEM.encode(): json.dumps(document).encode()}


def node(name, *roles, address="", version="v1.33.4", **annotations):
    """Return a Node's key and value, in Kubernetes' protobuf."""

    def pairs(items):
        return [Message().set(1, key).set(2, value) for key, value in items]

    labels = pairs((f"node-role.kubernetes.io/{role}", "true") for role in roles)
    meta = Message().set(1, name).set(11, *labels).set(12, *pairs(annotations.items()))
    status = Message().set(5, *pairs([("InternalIP", address)])).set(7, Message().set(7, version))
    envelope = (
        Message().set(1, Message().set(1, "v1").set(2, "Node")).set(2, Message().set(1, meta).set(3, status))
    )
    return {f"/registry/minions/{name}".encode(): b"k8s\0" + bytes(envelope)}


def secret(name, key_name="key1", key=kits.AT_REST_KEY):
    """Return a Secret's key and value, encrypted at rest with aescbc."""
    iv = os.urandom(16)
    sealed = AES.new(base64.b64decode(key), AES.MODE_CBC, iv=iv).encrypt(pad(b"k8s\0secret", 16))
    return {
        f"/registry/secrets/shop/{name}".encode(): f"k8s:enc:aescbc:v1:{key_name}:".encode() + iv + sealed
    }


def snapshot(keys, members=ADDRESSES, *, learners=(), **options):
    """Return a snapshot whose members have these addresses. It names no client URL, so none is contacted."""
    listed = {
        b"%x" % number: {
            "id": number,
            "name": name,
            "peerURLs": [f"https://{at}:2380"],
            "isLearner": name in learners,
        }
        for number, (name, at) in enumerate(members.items(), 1)
    }
    with snapshots.opened(snapshots.good(keys, **options)) as database:
        writer = BoltWriter(database)
        writer.replace(b"members", [(key, json.dumps(value).encode(), 0) for key, value in listed.items()])
        writer.commit()
        return snapshots.contents(database)


async def write_point(settings, plan_file, target, method="to_file", host=0):
    """Write a plan's point, as one host's `apply` does."""
    plan = read_plan(Path(plan_file))
    async with open_storage(settings, make_state=False, as_of=plan.point.as_of) as storage:
        data = PointData(plan, plan.hosts[host], storage.stores, RestoreConfig.of(settings))
        await getattr(data, method)(*filter(None, [target]))
    return target


class PlanSite(Site):
    """A bucket, and a machine that has its keys and the age key."""

    def __init__(self, minio, directory):
        super().__init__(minio, directory)
        identity, self.recipient = age_key(directory / "age.key")
        self.configure(identity_file=identity)
        self.pki, self._numbers = kits.Pki(), itertools.count()

    def loaded(self):
        return load({}, {}, str(self.config)).settings

    def put_kit(self, name, second=-10, *, kind="kubeadm", facts=(), change=None, **host):
        """Store a host's kit, dated as `plant` dates copies. `change` may alter the host first."""
        root = self.directory / "hosts" / str(next(self._numbers))
        host = {"node": name, "address": ADDRESSES.get(name, "10.0.0.9"), "pki": self.pki} | host
        kits.kubeadm_host(root, **host) if kind == "kubeadm" else kits.server_host(root, kind, **host)
        if change:
            change(root)
        kit = kits.collect(root, name, **dict(facts))

        async def store():
            async with open_storage(self.loaded(), make_state=False) as storage:
                time = datetime.fromtimestamp(YESTERDAY + second, UTC)
                return await kits.store_kit(storage.stores["s3"], kit, self.recipient, time=time)

        return asyncio.run(store()).label

    def plan(self, *args, code=0, boot=False):
        """Run `recover plan` to a new file, `self.file`."""
        self.file = self.out / f"plan-{next(self._numbers)}.json"
        args = ("--config", self.config, "--to", self.file, *args, *([] if boot else ["--no-boot"]))
        return invoke("recover", "plan", *args, code=code)

    def report(self, *args, **options):
        return json.loads(self.plan(*args, "-o", "json", **options).stdout)
