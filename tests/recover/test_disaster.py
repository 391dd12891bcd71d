"""Everything but the bucket is lost, under an API server that keeps running."""

import contextlib
import http.client
import json
import shutil
import ssl

import pytest

from coordinator.rig import binaries
from coordinator.rig.instance import write_config
from coordinator.rig.member import initial_cluster
from tests.support.catalog import wait_for_agreement
from tests.support.restores import invoke
from tests.support.waiting import wait_until

MAPS = "/api/v1/namespaces/default/configmaps"


def create(kube, name):
    return kube.call("POST", MAPS, {"metadata": {"name": name}})["metadata"]["resourceVersion"]


def listed(kube, query=""):
    reply = kube.request("GET", MAPS + query)
    return reply.status == 200 and {item["metadata"]["name"] for item in reply.json()["items"]}


@contextlib.contextmanager
def watch(kube, version):
    """The events of an open watch. One that stays silent raises a timeout."""
    tls = ssl.create_default_context(cafile=kube.identity.ca)
    with contextlib.closing(
        http.client.HTTPSConnection(kube.host, kube.port, timeout=60, context=tls)
    ) as link:
        headers = {"Authorization": f"Bearer {kube.token}"}
        link.request("GET", f"{MAPS}?watch=1&resourceVersion={version}", headers=headers)
        response = link.getresponse()
        assert response.status == 200
        yield map(json.loads, response)


def lose_everything_and_restore(rig, snapshot, directory):
    rig.kill_instances()
    rig.etcd.stop()
    for lost in (rig.scratch, *(member.data_dir for member in rig.etcd.members)):
        shutil.rmtree(lost)
    directory.mkdir()
    bare = {"data-dir": directory / "absent", "etcd-binary": binaries.find("etcd")}
    config = write_config(directory / "bucket.yaml", rig.minio.settings(rig.bucket, rig.folder) | bare)
    members = initial_cluster(rig.etcd.members)
    cluster = ("--initial-cluster", members, "--initial-cluster-token", directory.name)
    invoke("restore", snapshot, "-c", config, "--to-data-dir", directory / "new", *cluster)
    assert not (directory / "absent").exists()
    rig.etcd.replace_data(lambda member: (directory / "new" / member.name).rename(member.data_dir))


@pytest.mark.etcd_versions
@pytest.mark.endurance
def test_a_cluster_comes_back_from_s3_twice_under_a_running_api_server(private_rig, tmp_path):
    rig, kube = private_rig, private_rig.kube
    instance = rig.serve(etcd_snapshot_compress=True)
    create(kube, "old")
    assert instance.post().status == 201
    wait_for_agreement(rig, 6)
    # This one holds the records of three local copies that will be lost, and none of its own round.
    snapshot = instance.post().json()["snapshots"][0]["name"]
    wait_for_agreement(rig, 12)

    for attempt in ("first", "second"):
        kube.call("DELETE", f"{MAPS}/old")
        seen = create(kube, "lost")
        with watch(kube, seen) as events:
            seen = create(kube, "also-lost")
            assert next(events)["object"]["metadata"]["name"] == "also-lost"
            lose_everything_and_restore(rig, snapshot, tmp_path / attempt)
            assert {event["type"] for event in events} <= {"ERROR"}  # It ends, and does not fall silent.

        wait_until(lambda: listed(kube) == listed(kube, "?resourceVersion=0") == {"old"}, "the old objects")
        with watch(kube, seen) as events:
            assert next(events)["object"]["code"] == 410
        with watch(kube, kube.call("GET", MAPS)["metadata"]["resourceVersion"]) as events:
            assert int(create(kube, "new")) > int(seen)
            assert next(events)["object"]["metadata"]["name"] == "new"
        last = create(kube, "last")
        for member in rig.etcd.members:  # After a linearizable read it has applied that revision.
            rig.etcdctl("get", "none", node=member.node)
        hashes = json.loads(rig.etcdctl("endpoint", "hashkv", f"--rev={last}", "-w", "json"))
        assert len(hashes) == 3 and len({member["HashKV"]["hash"] for member in hashes}) == 1

        rig.serve()
        wait_for_agreement(rig, 6)
    assert kube.running  # Nothing here would have started it again.
