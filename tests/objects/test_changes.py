"""`diff --patch` and the fields and managers in `history`, against the real API server."""

import asyncio
import base64
import json
import os
import re

import pytest

from coordinator.core.times import format_time_ms, now
from coordinator.objects.masking import MASK
from coordinator.rig.cluster import Rig
from coordinator.rig.instance import Instance
from tests.journal.helpers import Site
from tests.objects.scene import DATA, PASSWORD, WORKLOAD, Scene, owned_by
from tests.support import snapshots
from tests.support.hosts import write
from tests.support.machines import QUICK
from tests.support.restores import invoke

IMAGE = "spec.template.spec.containers[name=c].image"


def story(scene, *args):
    rows = scene.result("history", *args)["changes"]
    return [(row["change"], row["manager"], row["fields"]) for row in rows]


def test_history_tells_each_write_apart_by_its_fields_and_manager(scene, space):
    web = ("deploy/web", "-n", space.name)
    document = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}, "spec": WORKLOAD}
    scene.kube.kubectl("apply", "-n", space.name, "-f", "-", input=json.dumps(document))
    scene.kube.kubectl("set", "image", *web, "c=c:2")
    scene.kube.kubectl("set", "image", *web, "c=c:3")
    time = scene.moment()
    status = ("--subresource=status", "--type=merge", "--field-manager=controller")
    scene.kube.kubectl("patch", *web, *status, "-p", '{"status":{"replicas":1}}')
    scene.kube.kubectl("scale", *web, "--replicas=4")
    space.remove("deployments/web")
    scene.settle()

    everything = [
        ("created", "kubectl-client-side-apply", []),
        ("changed", "kubectl-set", [IMAGE]),
        ("changed", "kubectl-set", [IMAGE]),
        ("changed", "controller", ["status.replicas"]),
        ("changed", "kubectl", ["spec.replicas"]),
        ("deleted", "", []),
    ]
    assert story(scene, *web) == everything
    assert story(scene, *web, "--edits") == everything[:3] + everything[4:]
    assert story(scene, *web, "--since", time) == everything[3:]
    assert scene.run("history", *web).stdout.splitlines()[2].split()[2:] == [
        *("changed", "deployments", space.name, "web", "kubectl-set", IMAGE)
    ]
    assert "after the end" in scene.run("history", *web, "--since", "2999-01-01T00:00Z", code=2).stderr


def test_a_patch_shows_what_changed_inside_each_object(scene, space):
    here = ("-n", space.name)
    space.add("deployments/web", spec=WORKLOAD)
    space.add("secrets/db", data=DATA | {"user": "YQ=="})
    space.add("configmaps/gone", data={"a": "b"})
    space.add("configmaps/back", data={"a": "b"})
    space.add("configmaps/same")
    snapshot = scene.save()
    scene.kube.kubectl("set", "image", "deploy/web", *here, "c=c:2")
    space.patch("secrets/db", data={"password": "Yg=="})
    scene.kube.kubectl("patch", "cm/back", *here, "-p", '{"data":{"a":"c"}}')
    scene.kube.kubectl("patch", "cm/back", *here, "-p", '{"data":{"a":"b"}}')
    space.remove("configmaps/gone")

    def fields(*sides):
        rows = scene.result("diff", *sides, "--patch", *here)["changes"]
        return {row["name"]: {one["path"]: (one["old"], one["new"]) for one in row["fields"]} for row in rows}

    found = fields(snapshot)
    assert found.pop("gone")["data.a"] == ("b", None)
    assert found == {"back": {}, "web": {IMAGE: ("c:1", "c:2")}, "db": {"data.password": (MASK, MASK)}}
    assert fields(snapshot, f"rev:{scene.settle()}") == fields(snapshot)
    backwards = fields("live", snapshot)
    assert (backwards["web"], backwards["gone"]["data.a"]) == ({IMAGE: ("c:2", "c:1")}, (None, "b"))
    assert "fields" not in scene.result("diff", snapshot, *here)["changes"][0]

    text = scene.run("diff", snapshot, "--patch", *here).stdout
    assert f"changed deployments/web in {space.name}\n  {IMAGE}\n    - c:1\n    + c:2\n" in text
    assert f"changed configmaps/back in {space.name}\n  only bookkeeping" in text
    asked = ("diff", snapshot, "--config", scene.instance.config_file, *here, "--show-secrets")
    assert f"- {DATA['password']}\n" in invoke(*asked, "--patch").stdout
    assert "only to --patch" in invoke(*asked, code=2).stderr


@pytest.mark.endurance
def test_edits_are_told_apart_from_what_programs_write_all_the_time(scene, space):
    here, status = (
        ("-n", space.name),
        ("--subresource=status", "--type=merge", "-p", '{"status":{"replicas":1}}'),
    )
    web = space.add("deployments/web", spec=WORKLOAD)
    space.add("deployments/idle", spec=WORKLOAD)
    snapshot = scene.save()
    scene.kube.kubectl("set", "image", "deploy/web", *here, "c=c:2")
    for name in ("web", "idle"):
        scene.kube.kubectl("patch", f"deploy/{name}", *here, *status)
    space.add("replicasets/web-1", owned_by(web), spec=WORKLOAD)
    space.add("events/scaled", involvedObject={"namespace": space.name}, message="Scaled up")
    scene.settle()

    def names(command, *args):
        return {row["name"] for row in scene.result(command, *args, *here)["changes"]}

    assert names("diff", snapshot) == {"web", "idle", "web-1", "scaled"}
    assert names("diff", snapshot, "--edits") == {"web", "web-1"}
    assert names("history") - names("history", "--edits") == {"scaled"}
    assert names("history", "ev", "--edits") == names("diff", snapshot, "--edits", "--kind=ev") == {"scaled"}
    assert scene.run("diff", snapshot, "--patch", "--edits", *here).stdout.splitlines() == [
        *(f"changed deployments/web in {space.name}", f"  {IMAGE}", "    - c:1", "    + c:2"),
        f"added replicasets/web-1 in {space.name}, which belongs to Deployment/web",
    ]
    assert f"added events/scaled in {space.name}\nadded" in scene.run("diff", snapshot, "-p", *here).stdout
    whole = scene.run("diff", snapshot, "--patch", "--kind=ev", "--kind=rs", *here).stdout
    assert "Scaled up" in whole and "c:1" in whole


def test_history_and_diff_cover_all_namespaces_and_help_with_their_sides(scene, space):
    other, since, first = scene.space(), scene.moment(), scene.settle()
    for one in (space, other):
        one.add("configmaps/a")
    scene.rig.etcdctl("put", "/no-object", "1")
    scene.rig.etcdctl("del", "/no-object")
    last = scene.settle()
    for words in (("history", "--since", since), ("diff", f"rev:{first}")):
        rows = scene.result(*words, "-A", "-n", "ignored", "--edits")["changes"]
        assert {(row["namespace"], row["name"]) for row in rows} >= {(space.name, "a"), (other.name, "a")}
        assert "/no-object" not in str(rows)
    assert "/no-object" in scene.run("history", "-A", "--since", since).stdout
    assert f"write rev:{first}" in scene.run("diff", first, last, code=2).stderr
    assert "A is later than B" in scene.run("diff", f"rev:{last}", f"rev:{first}").stderr
    assert "A is later than B" not in scene.run("diff", f"rev:{first}", f"rev:{last}").stderr


def test_a_mistyped_namespace_is_not_passed_off_as_one_without_changes(scene, space):
    snapshot = scene.save()
    assert "neither side has" in scene.run("diff", snapshot, "-n", "shpo").stderr
    assert "neither side has" not in scene.run("diff", snapshot, "-n", space.name).stderr
    assert "in the namespace shpo" in scene.run("get", "deploy/web", "-n", "shpo", code=1).stderr


def test_a_patch_that_lacks_an_objects_fields_is_a_partial_result(tmp_path):
    def run(key, code):
        for name in "ab":
            (tmp_path / name).write_bytes(snapshots.good({key: b"k8s:enc:kms:v2:vault:" + name.encode()}))
        return invoke("diff", tmp_path / "a", tmp_path / "b", "--patch", "--data-dir", tmp_path, code=code)

    assert "by kms" in run(b"/registry/secrets/shop/db", 3).stdout
    assert "no Kubernetes object" in run(b"/registry/compacted", 0).stdout


async def test_history_takes_the_short_name_of_a_crd_that_is_older_than_the_journal(make_etcd, minio, root):
    site = Site(make_etcd(tls=False, size=1, extra_args=QUICK), minio, root)
    names = {"plural": "shelves", "singular": "shelf", "kind": "Shelf", "shortNames": ["shf"]}
    definition = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
    definition |= {"metadata": {"name": "shelves.a.example"}, "spec": {"names": names}}
    with site.live.channel:
        key = b"/registry/apiextensions.k8s.io/customresourcedefinitions/shelves.a.example"
        site.live.put(key, json.dumps(definition).encode())
        async with site.journaling() as coordinator:
            await site.write(coordinator, b"/registry/a.example/shelves/top", b"{}")
    done = await asyncio.to_thread(Instance(root / "spare", site.settings("spare")).run, "history", "shf/top")
    assert "created shelves.a.example" in done.stdout


@pytest.mark.endurance
async def test_history_says_which_times_the_journal_does_not_cover(make_etcd, minio, root):
    site, key = Site(make_etcd(tls=False, size=1, extra_args=QUICK), minio, root), b"/registry/pods/shop/a"

    async def gaps(*args):
        done = await asyncio.to_thread(Instance(root / "spare", site.settings("spare")).run, "history", *args)
        return re.findall(r"the journal ([a-z ]+) \d.*may lack writes", done.stderr)

    with site.live.channel:
        site.live.put(key, b"0")
        async with site.journaling() as coordinator:
            await site.write(coordinator, key, b"1")
        assert await gaps("pods") == []
        assert await gaps("pods", "--since=1h") == ["begins only at"]
        assert await gaps("pods", "--since=now") == ["ends at"]
        site.live.compact(max(site.live.put(key, b"unseen") for _ in range(3)))
        async with site.journaling() as coordinator:
            since = format_time_ms(now())
            await site.write(coordinator, key, b"4")
        assert await gaps("pods") == ["has a gap from"]
        assert await gaps("pods", "--since", since) == []


@pytest.mark.endurance
def test_a_value_that_was_only_encrypted_anew_is_no_change_where_the_key_is_at_hand(tmp_path):
    old, new = ({"name": name, "secret": base64.b64encode(os.urandom(32)).decode()} for name in ("k1", "k2"))

    def configure(*keys):
        resources = [{"resources": ["secrets"], "providers": [{"aescbc": {"keys": keys}}]}]
        document = {"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration"}
        return write(tmp_path / "encryption.json", json.dumps(document | {"resources": resources}))

    rig = Rig(tmp_path / "rig", size=1, tls=False)
    rig.kube.encryption_config = config = configure(old)
    with rig:
        # These are older than the journal, so their first versions are only in its base snapshot.
        for name in ("same", "edited"):
            rig.kubectl("create", "secret", "generic", name, f"--from-literal=password={PASSWORD}")
        scene = Scene(rig)
        before = scene.save()
        configure(new, old)
        rig.kube.kill()
        rig.kube.start()
        rig.kubectl("replace", "-f", "-", input=rig.kubectl("get", "secrets", "-o", "json"))
        rig.kubectl("patch", "secret/edited", "-p", '{"stringData":{"password":"another"}}')
        scene.settle()

        key, secrets = ("--encryption-config", config), ("--kind", "secrets")
        for patch in ((), ("--patch",)):
            with_key = scene.result("diff", before, *secrets, *patch, *key)["changes"]
            assert [row["name"] for row in with_key] == ["edited"]
        without = scene.run("diff", before, *secrets)
        assert len(without.stdout.splitlines()) == 3
        assert "may only be encrypted anew" in without.stderr
        assert "aescbc key 'k1'" in scene.run("diff", before, *secrets, "--patch", code=3).stdout

        assert story(scene, "secret/same", *key) == [("changed", "", [])]
        assert story(scene, "secrets", "--edits", *key) == [("changed", "kubectl-patch", ["data.password"])]
        assert story(scene, "secrets", "--edits") == 3 * [("changed", "", None)]
