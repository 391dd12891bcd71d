"""Two clusters share a folder and a node name, so their snapshots get the same names."""

import json
import shutil

import pytest

from tests.support import wait_until
from tests.support.machines import actions, save, save_without_upload, wait_for_pending
from tests.support.metrics import metric
from tests.support.services import NODE, ask

pytestmark = pytest.mark.endurance


@pytest.fixture
def a(bucket):
    return bucket.machine("a").start()


@pytest.fixture
def b(bucket, lone_etcd):
    return bucket.machine("b", lone_etcd)


@pytest.fixture
def name(bucket, a, b):
    """A's upload of this name waits, and B's copy has the name in S3. They share a round id."""
    name = save_without_upload(a)
    bucket.move(save(b, "b"), name)
    shutil.rmtree(b.snapshots)
    ours = json.loads((a.snapshots.with_name(".metadata") / name).read_text())
    theirs = json.loads(bucket.read(f".metadata/{name}"))
    shared = {f"coordinator.{key}": ours[f"coordinator.{key}"] for key in ("round", "prefix")}
    bucket.write(f".metadata/{name}", json.dumps(theirs | shared))
    return name


def finish_upload(a):
    a.s3.clear()
    wait_for_pending(a, timeout=60)


@pytest.mark.parametrize("local_copy", ["present", "gone"])
def test_delete_takes_its_own_copy_under_the_next_second_and_leaves_the_other_clusters(
    bucket, a, name, local_copy
):
    finish_upload(a)
    [renamed], theirs = bucket.names() - {name}, bucket.read(name)
    later = save(a)
    if local_copy == "gone":
        assert a.request("DELETE", f"/v1/snapshots/{name}?store=local").status == 200
    done = a.run("delete", name)
    assert done.returncode == 0 and f"coordinator delete {name} --store s3" in done.stderr
    assert renamed not in bucket.names() and len(bucket.names()) == 2
    assert [path.name for path in a.snapshots.iterdir()] == [later]

    again = a.request("DELETE", f"/v1/snapshots/{name}")
    assert (again.status, bucket.read(name)) == (409, theirs)
    assert a.request("DELETE", f"/v1/snapshots/{name}?store=s3").status == 200
    assert name not in bucket.names()


def test_calling_an_upload_off_does_not_take_back_the_other_clusters_copy(bucket, a, name):
    report = a.request("DELETE", f"/v1/snapshots/{name}").json()
    assert actions(report) == {("local", name): "removed", ("s3", name): "kept"}
    finish_upload(a)
    assert bucket.names() == {name}


@pytest.mark.parametrize("deleter", ["the other cluster", "this one, on purpose"])
def test_deleting_the_other_clusters_copy_does_not_stop_this_ones_upload(bucket, a, b, name, deleter):
    if deleter == "the other cluster":
        assert b.run("delete", name).returncode == 0
    else:
        assert a.request("DELETE", f"/v1/snapshots/{name}?store=s3").status == 200
    finish_upload(a)
    assert [bucket.read(copy) for copy in bucket.names()] == [(a.snapshots / name).read_bytes()]
    assert metric(a, "given_up_uploads_total") == 0


def test_hold_and_release_reach_the_snapshots_own_copy_and_not_the_other_clusters(bucket, a, b, name):
    finish_upload(a)
    [renamed], path = bucket.names() - {name}, f"/v1/snapshots/{name}"
    assert b.run("hold", name).returncode == 0
    held = a.request("PUT", f"{path}/hold", {}).json()
    assert actions(held) == {("local", name): "held", ("s3", renamed): "held"}
    assert bucket.noted("hold") == {name, renamed}

    # As if S3 had been down when the hold was set.
    bucket.minio.client.delete_object(Bucket=bucket.bucket, Key=f"f/.metadata/coordinator.hold.{renamed}")
    assert a.request("DELETE", f"/v1/snapshots/{renamed}").status == 409
    a.request("PUT", f"{path}/hold", {})

    assert a.request("DELETE", f"{path}/hold").status == 200
    assert bucket.noted("hold") == {name}
    assert a.request("DELETE", path).status == 200
    assert bucket.names() == {name}


def test_a_dry_run_keeps_the_renamed_s3_copy_of_a_snapshot_that_is_held_on_disk(bucket, a, name):
    finish_upload(a)
    [renamed] = bucket.names() - {name}
    wait_until(lambda: save(a) > renamed, "a later snapshot")
    a.stop()
    a.settings["etcd-snapshot-retention"] = 1

    def planned():
        return actions(ask(a, "prune", "--dry-run", code=None))["s3", renamed]

    assert planned() == "would-remove"
    assert a.run("hold", name).returncode == 0
    # As if S3 had been down when the hold was set.
    bucket.minio.client.delete_object(Bucket=bucket.bucket, Key=f"f/.metadata/coordinator.hold.{renamed}")
    assert planned() == "kept"


def test_a_peers_local_copy_decides_which_s3_copy_goes_with_it(bucket, make_etcd, b):
    etcd = make_etcd(size=2, tls=False)
    port = bucket.machine("unused").settings["api-listen"].rpartition(":")[2]
    n1, n2 = (
        bucket.machine(m.node, etcd, node_name=m.node, api_listen=f"{m.host}:{port}", **NODE).start()
        for m in etcd.members
    )
    name = n1.post(body={"nodes": ["n1"]}).json()["snapshots"][0]["name"]
    renamed = f"on-demand-n1-{int(name.rpartition('-')[2]) + 1}"
    bucket.move(name, renamed)
    bucket.move(save(b, "b"), name)
    report = n2.request("DELETE", f"/v1/snapshots/{name}").json()
    assert actions(report) == {("local", name): "removed", ("s3", renamed): "removed", ("s3", name): "kept"}
    assert bucket.names() == {name}
