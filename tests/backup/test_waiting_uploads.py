"""An upload that waits for S3 arrives in the end, or else it is said that it never will."""

# ruff: noqa: F811
import json
import os
import shutil
import tempfile

import pytest

from tests.support.machines import bucket, member, of_copy, save, save_without_upload, wait_for_pending  # noqa: F401
from tests.support.metrics import metric
from tests.support.restores import flipped
from tests.support.services import ask, coordinator_on
from tests.support.waiting import wait_until


@pytest.fixture
def node(bucket, tmp_path):
    return bucket.machine(
        "node", etcd_snapshot_dir=tmp_path / "volume" / "snapshots", etcd_snapshot_retention=1
    )


def reasons(status):
    return " ".join(reason["text"] for reason in status["reasons"])


def said(node):
    return reasons(node.get("/v1/status").json())


def rewrite_intent(node, change):
    [path] = (node.settings["state-dir"] / "pending").glob("*.json")
    path.write_text(json.dumps(change(json.loads(path.read_text().splitlines()[-1]))))


@pytest.mark.endurance
@pytest.mark.parametrize(
    "case", ["absent", "empty", "saved into", "sidecar lost", "left by the first release"]
)
def test_an_upload_arrives_when_the_snapshot_volume_is_back(bucket, node, tmp_path, case):
    name = save_without_upload(node)
    node.s3.clear()
    if case == "left by the first release":
        rewrite_intent(node, lambda task: {key: task[key] for key in ("version", "round", "names")})
    elif case == "sidecar lost":
        (node.snapshots.with_name(".metadata") / name).unlink()
    mount = node.snapshots.parent if case == "absent" else node.snapshots
    mount.rename(tmp_path / "unmounted")
    if case != "absent":
        mount.mkdir()

    node.start()
    wait_until(lambda: "is the snapshot volume mounted?" in node.log)
    if case == "saved into":
        save(node)
        node.restart()
    wait_until(lambda: metric(node, "pending_uploads") == 1)
    assert f"The upload of {name} waits" in said(node)

    if mount.exists():
        mount.rename(tmp_path / "mount-point")
    (tmp_path / "unmounted").rename(mount)
    wait_until(lambda: name in bucket.names() and not metric(node, "pending_uploads"), timeout=60)
    assert bucket.read(name) == (node.snapshots / name).read_bytes()
    assert name not in said(node) and metric(node, "given_up_uploads_total") == 0


@pytest.mark.endurance
def test_deleting_the_only_copy_says_that_its_upload_is_given_up(node):
    name = save_without_upload(node)
    deleted = node.run("delete", name, "--store", "local")
    assert deleted.returncode == 0 and f"the upload of {name} to S3 is given up" in deleted.stderr
    expected = f"The upload of {name} was given up, because its local copy was removed (deleted on request)"
    assert expected in reasons(ask(node, "status", code=None))

    node.start()
    wait_until(lambda: metric(node, "given_up_uploads_total") == 1)
    node.s3.clear()
    node.restart()
    wait_for_pending(node)
    assert expected in said(node) and metric(node, "given_up_uploads_total") == 0


def test_a_prune_says_which_upload_it_ends_and_a_whole_delete_gives_none_up(node):
    node.start()
    old, new = save_without_upload(node), save(node)
    [removed] = [c for c in node.post("/v1/prune", {}).json()["copies"] if c["action"] == "removed"]
    assert removed["name"] == old and "is given up" in removed["reason"]
    assert "given up" not in node.request("DELETE", f"/v1/snapshots/{new}").text
    node.s3.clear()
    wait_for_pending(node)
    assert (metric(node, "given_up_uploads_total"), metric(node, "pending_uploads")) == (1, 0)


@pytest.mark.endurance
@pytest.mark.parametrize("why", ["has changed since it was saved", "has been missing", "S3 was turned off"])
def test_an_upload_that_cannot_be_made_is_logged_counted_and_shown(bucket, node, why):
    name = save_without_upload(node)
    node.s3.clear()
    if why == "has been missing":
        shutil.rmtree(node.snapshots)
        rewrite_intent(node, lambda task: task | {"missing_since": "2020-01-01T00:00:00Z"})
    elif why == "S3 was turned off":
        node.settings = {key: value for key, value in node.settings.items() if not key.startswith("etcd-s3")}
    else:
        (node.snapshots / name).write_bytes(flipped((node.snapshots / name).read_bytes()))
    node.start()
    wait_for_pending(node)
    assert (metric(node, "given_up_uploads_total"), bucket.names()) == (1, set())
    assert why in said(node) and why in node.log


@pytest.mark.endurance
def test_a_suspicion_reaches_s3_before_its_copy_and_goes_with_it(bucket, node):
    name = save_without_upload(node.start())
    note = node.snapshots.with_name(".metadata") / f"coordinator.suspect.{name}"
    note.write_text('{"version": 1, "reason": "it was outvoted"}')
    node.stop()
    node.s3.clear()
    upload = node.s3.hold(of_copy("PUT", name))
    node.start()
    wait_until(lambda: upload.hits)
    assert bucket.noted("suspect") == {name}
    upload.release()
    wait_until(lambda: not metric(node, "pending_uploads"))
    assert node.request("DELETE", f"/v1/snapshots/{name}").status == 200
    assert (bucket.noted("suspect"), note.exists()) == (set(), False)


@pytest.mark.endurance
def test_the_sidecars_of_a_volume_that_is_not_mounted_are_not_swept(etcd, tmp_path):
    """The volume is a link to another file system, and the sidecars lie beside it."""
    instance = coordinator_on(etcd, tmp_path)
    directory, metadata = instance.settings["etcd-snapshot-dir"], tmp_path / ".metadata"
    with tempfile.TemporaryDirectory(dir="/dev/shm") as volume:
        directory.symlink_to(volume)
        assert instance.run("save", "--node", "n1").returncode == 0
        with instance:
            wait_until(lambda: list(metadata.glob("coordinator.volume.*")), "the first sweep")
        directory.unlink()
    old = metadata / "on-demand-n1-1700000000"
    next(metadata.glob("on-demand-*")).rename(old)
    os.utime(old, (1700000000, 1700000000))

    with instance:
        wait_until(lambda: "volume is not mounted" in instance.log or not old.exists(), "the sweep")
    assert old.exists()
