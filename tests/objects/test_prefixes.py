"""Every command finds the API server's --etcd-prefix, and takes no other program's keys for objects."""

import asyncio
import base64
import json
import os

import pytest

from coordinator.datastores.protobuf import Message
from coordinator.objects.selection import OTHER
from coordinator.rig.cluster import Rig
from coordinator.rig.instance import Instance
from tests.journal.helpers import Site
from tests.objects.scene import DATA, Scene, actions
from tests.recover.test_plan_live import discarded, plan
from tests.support import snapshots
from tests.support.hosts import write
from tests.support.machines import QUICK
from tests.support.restores import invoke


def stored(kind):
    meta = Message().set(1, Message().set(1, "name"))
    return b"k8s\0" + bytes(Message().set(1, Message().set(1, "v1").set(2, kind)).set(2, meta))


FOREIGN = {
    b"/bootstrap/0123456789ab": b"sealed",
    b"/calico/resources/v3/projectcalico.org/ippools/default": b'{"kind":"IPPool","apiVersion":"x/v3"}',
    b"/coreos.com/network/config": b"{}",
    b"/filler/pods/shop/web": b'{"kind":"pods","metadata":{}}',
    b"/other/app/namespaces/kube-system": b"text",
    b"cilium/state/nodes/v1/default/n1": b"{}",
}


def cluster(prefix, kube_system=None):
    keys = {
        "widgets.example/secrets/shop/w": b"k8s:enc:aescbc:v1:k1:sealed",
        "services/specs/shop/web": stored("Service"),
        "namespaces/kube-system": kube_system or stored("Namespace"),
    }
    return {(prefix + key).encode(): value for key, value in keys.items()}


@pytest.fixture
def run(tmp_path):
    """Run a command whose first arguments are snapshots of these keys."""

    def run(command, *sides, args=(), code=0):
        for number, keys in enumerate(sides):
            (tmp_path / f"{number}.db").write_bytes(snapshots.good(keys))
        files = (tmp_path / f"{number}.db" for number in range(len(sides)))
        return invoke(command, *files, *args, "--data-dir", tmp_path / "home", "-o", "json", code=code)

    return run


def names(rows):
    return {(row["kind"], row["namespace"], row["name"]) for row in rows}


@pytest.mark.parametrize("prefix", ["/registry/", "/kubernetes.io/", "/a/b/", "/registry/tenant/", "/"])
def test_objects_are_found_below_any_prefix_and_other_programs_keys_are_not(run, prefix):
    keys = FOREIGN | cluster(prefix)
    assert names(json.loads(run("objects", keys).stdout)["objects"]) == {
        ("secrets.widgets.example", "shop", "w"),
        ("services", "shop", "web"),
        ("namespaces", "", "kube-system"),
        *((OTHER, "", key.decode()) for key in FOREIGN),
    }
    fewer = {key: value for key, value in keys.items() if not key.endswith(b"/web")}
    changes = json.loads(run("diff", keys, fewer, args=("-n", "shop")).stdout)["changes"]
    assert names(changes) == {("services", "shop", "web")}


@pytest.mark.parametrize("value", [b"k8s:enc:kms:v2:vault:x", b'{"kind":"Namespace","apiVersion":"v1"}'])
def test_the_prefix_is_found_if_all_is_encrypted_or_stored_as_json(run, value):
    found = json.loads(run("objects", cluster("/a/", value), args=("--kind", "svc")).stdout)
    assert names(found["objects"]) == {("services", "shop", "web")}


def test_objects_whose_prefix_nothing_shows_are_an_error_and_not_no_change(run):
    refused = run("diff", {b"/a/services/specs/shop/web": stored("Service")}, {}, args=("-n", "shop"), code=1)
    assert "--etcd-prefix" in refused.stderr


def test_a_second_cluster_in_the_same_etcd_is_named(run):
    done = run("objects", cluster("/a/") | cluster("/registry/"))
    assert "several clusters" in done.stderr and "/a/" in done.stderr
    assert (OTHER, "", "/a/services/specs/shop/web") in names(json.loads(done.stdout)["objects"])


@pytest.mark.endurance
async def test_a_journal_of_only_a_deletion_takes_the_prefix_from_its_base(make_etcd, minio, root):
    site = Site(make_etcd(tls=False, size=1, extra_args=QUICK), minio, root)
    meta = {"name": "kube-system", "uid": "0123abcd"}
    keys = cluster("/a/b/", json.dumps({"apiVersion": "v1", "kind": "Namespace", "metadata": meta}).encode())
    with site.live.channel:
        for key, value in (keys | {b"/a/b/configmaps/kube-system/kubeadm-config": b"{}"}).items():
            site.live.put(key, value)
        async with site.journaling() as coordinator:
            before = await site.write(coordinator, b"/filler/pods/shop/web", b"{}")
            site.live.delete(b"/a/b/services/specs/shop/web")
            await site.write(coordinator, b"compact_rev_key", b"1")
            spare = Instance(root / "spare", site.settings("spare"))
            done = await asyncio.to_thread(spare.run, "history", "-n", "shop", "-o", "json")
            assert names(json.loads(done.stdout)["changes"]) == {("services", "shop", "web")}
            assert discarded(await plan(site, before)) == {"deleted": ["shop/web"]}


@pytest.mark.endurance
def test_every_command_works_with_a_prefix_of_its_own_and_a_key_that_k3s_rotated(tmp_path):
    key = {"name": "aescbckey-2026-03-01T10:20:30Z", "secret": base64.b64encode(os.urandom(32)).decode()}
    resources = [{"resources": ["secrets"], "providers": [{"aescbc": {"keys": [key]}}]}]
    document = {"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration"}
    config = write(tmp_path / "encryption.json", json.dumps(document | {"resources": resources}))
    rig = Rig(tmp_path / "rig", size=1, tls=False)
    rig.kube.encryption_config, rig.kube.extra_args = config, ["--etcd-prefix=clusters/one/"]
    with rig:
        scene = Scene(rig, encryption_config=str(config))
        space = scene.space()
        here = ("-n", space.name)
        space.add("secrets/db", data=DATA)
        space.add("configmaps/settings", data={"a": "good"})
        (value,) = rig.etcd.keys(f"/clusters/one/secrets/{space.name}/").values()
        assert value.startswith(f"k8s:enc:aescbc:v1:{key['name']}:".encode())
        snapshot = scene.save()
        space.remove("secrets/db")
        space.patch("configmaps/settings", data={"a": "bad"})
        revision = scene.settle()

        both = {("secrets", space.name, "db"), ("configmaps", space.name, "settings")}
        assert both < names(scene.result("objects", snapshot, *here)["objects"])
        for later in ("live", f"rev:{revision}", scene.save()):
            assert names(scene.result("diff", snapshot, later, *here)["changes"]) == both
        assert scene.result("get", "secret/db", *here, "--from", snapshot)["data"].keys() == DATA.keys()
        changes = scene.result("history", "secret/db", *here)["changes"]
        assert [row["change"] for row in changes] == ["created", "deleted"]
        assert actions(scene.undelete(space, "secret/db"))["secrets/db"] == "created"
        assert space.get("secrets/db")["data"] == DATA
        scene.run("revert", "cm/settings", *here, "--yes")
        assert space.get("configmaps/settings")["data"] == {"a": "good"}
