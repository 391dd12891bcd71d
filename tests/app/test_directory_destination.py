"""A directory destination, with a real etcd and the real commands."""

import pytest

from coordinator.rig import binaries
from coordinator.rig.etcd import restored
from coordinator.rig.instance import Instance
from tests.support.machines import age_key
from tests.support.other_sites import files_in
from tests.support.services import ask, coordinator_on, problems, run
from tests.support.waiting import wait_until


@pytest.mark.endurance
def test_a_directory_alone_restores_the_cluster_after_its_mount_was_gone(lone_etcd, tmp_path):
    key_file, public = age_key(tmp_path / "key")
    share, away = tmp_path / "nfs share", tmp_path / "away"
    share.mkdir()
    nfs = {"name": "nfs", "url": f"{share.as_uri()}/", "retention": 1, "encrypt-to": [public]}
    tools = {"etcd-binary": binaries.find("etcd"), "identity-file": key_file, "destinations": [nfs]}
    node = coordinator_on(lone_etcd, tmp_path / "node", tools, catalog="off")

    def in_share(round_):
        return next(copy for copy in round_["snapshots"] if copy["store"] == "nfs")

    def stored():
        return {path.name for path in share.glob("on-demand-*")}

    # Its own retention and encryption apply, and a hold beats that retention.
    lone_etcd.etcdctl("put", "/secret", "in the clear")
    held, _, newest = (in_share(ask(node, "save"))["name"] for _ in range(3))
    run(node, "hold", held)
    run(node, "prune")
    assert stored() == {held, newest} and newest.endswith(".age")
    assert len(list(node.settings["etcd-snapshot-dir"].iterdir())) == 3
    assert not any(b"in the clear" in content for content in files_in(share).values())
    assert held in run(node, "ls").stdout
    assert [one["result"] for one in ask(node, "verify", newest, "--store", "nfs")["copies"]] == ["good"]

    # The service starts while the mount is missing, and catches up when it is back.
    share.rename(away)
    share.mkdir()
    assert "is not mounted" in run(node, "ls", code=3).stderr
    assert "is not mounted" in run(node, "check", code=1).stdout
    lone_etcd.etcdctl("put", "/secret", "the last value")
    with node:
        missed = in_share(node.post().json())
        assert "is not mounted" in missed["error"]
        assert "is not mounted" in problems(node.get("/v1/status").json())
        share.rmdir()  # It fails if anything was written beneath.
        away.rename(share)
        wait_until(lambda: missed["name"] in stored(), "the late upload", timeout=120)

    laptop = Instance(tmp_path / "laptop", tools | {"data-dir": tmp_path / "laptop"})
    result = ask(laptop, "restore", "--to", tmp_path / "restored.db")
    assert result["source"] == f"file://{share}/{missed['name']}"
    with restored(tmp_path / "restored.db") as etcd:
        assert "the last value" in etcd.etcdctl("get", "/secret")
