"""Destinations in Azure and GCS, with a real etcd and the real commands."""

import json
import re
import sys

import pytest

from coordinator.rig import binaries
from coordinator.rig.etcd import restored
from coordinator.rig.instance import Instance
from tests.support.cloud_sites import wrong_key
from tests.support.fault_proxy import FaultProxy
from tests.support.machines import age_key
from tests.support.services import ask, coordinator_on, local_copies, run
from tests.support.waiting import wait_until

pytestmark = pytest.mark.providers


def by_store(round_):
    return {copy["store"]: copy for copy in round_["snapshots"]}


def test_a_cloud_destination_alone_restores_the_cluster(emulator, lone_etcd, tmp_path):
    key_file, public = age_key(tmp_path / "key")
    bucket = emulator.create_bucket()
    cloud = emulator.destination(bucket) | {"retention": 1, "encrypt-to": [public], "journal": True}
    tools = {"etcd-binary": binaries.find("etcd"), "identity-file": key_file, "destinations": [cloud]}
    node = coordinator_on(lone_etcd, tmp_path / "node", tools, catalog="off", journal=True)

    def stored(prefix):
        return {
            key.removeprefix("prod/") for key in emulator.keys(bucket) if key.startswith(f"prod/{prefix}")
        }

    def write(value):
        return json.loads(lone_etcd.etcdctl("put", "/secret", value, "-w", "json"))["header"]["revision"]

    def value_restored_by(*arguments):
        laptop = Instance(tmp_path / "laptop", tools | {"data-dir": tmp_path / "laptop"})
        file = tmp_path / f"restored-{len(arguments)}.db"
        assert ask(laptop, "restore", *arguments, "--to", file)["source"].startswith(cloud["url"])
        with restored(file) as etcd:
            return etcd.etcdctl("get", "/secret", "--print-value-only").strip()

    # Its own retention and encryption apply, and a hold beats that retention.
    write("in the clear, first")
    held, _, newest = (by_store(ask(node, "save"))["cloud"]["name"] for _ in range(3))
    run(node, "hold", held)
    run(node, "prune")
    assert stored("on-demand") == {held, newest} and newest.endswith(".age")
    assert len(local_copies(node)) == 3
    assert f"{cloud['url']}/{held}" in json.dumps(ask(node, "ls"))

    [verified] = ask(node, "verify", newest, "--store", "cloud")["copies"]
    assert (verified["result"], verified["depth"]) == ("good", "boot")

    # The service records the journal there, and drills its base in a child process.
    write("so that no snapshot from above can serve as the base")
    node.settings |= {"journal-interval": "1s", "drill-schedule-cron": "@every 2s", "drill-depth": "pages"}
    with node:
        [note, *_] = wait_until(lambda: stored(".metadata/coordinator.drill.etcd-snapshot"), "a drill", 120)
        assert json.loads(emulator.read(bucket, f"prod/{note}"))["result"] == "good"
        revision = write("in the clear, second")
        last = re.compile(rf"-{write('in the clear, third')}\.\d+-\d+$")
        wait_until(lambda: any(map(last.search, stored(".metadata/coordinator.journal."))), "a segment", 90)
    assert not any(b"in the clear" in emulator.read(bucket, key) for key in emulator.keys(bucket))

    assert value_restored_by(held) == "in the clear, first"
    assert value_restored_by("--at-revision", revision) == "in the clear, second"


def test_each_broken_destination_fails_alone_and_says_why(emulator, lone_etcd, tmp_path):
    bucket = emulator.create_bucket()
    with FaultProxy(emulator.url) as down, FaultProxy(emulator.url) as hung:
        down.refuse()
        hung.stall()
        changes = {
            "good": {},
            "wrong-key": wrong_key(emulator, tmp_path),
            "missing": {"url": f"{emulator.scheme}://missing/prod"},
            "down": {"endpoint": down.url},
            "hung": {"endpoint": hung.url, "timeout": "300ms"},
        }
        entries = [emulator.destination(bucket, name, name) | keys for name, keys in changes.items()]
        node = coordinator_on(lone_etcd, tmp_path / "node", {"destinations": entries}, catalog="off")
        done = run(node, "save", "-o", "json", code=3)
    errors = {store: copy["error"] for store, copy in by_store(json.loads(done.stdout)).items()}
    assert not errors["local"] and not errors["good"]
    assert "HTTP 40" in errors["wrong-key"] and "destinations[wrong-key]." in errors["wrong-key"]
    assert errors["missing"].endswith("or correct destinations[missing].url")
    assert "Connection refused" in errors["down"] and "timed out" in errors["hung"]
    assert {key.partition("/")[0] for key in emulator.keys(bucket)} == {"good"}
    assert (
        "Traceback" not in done.stderr
        and getattr(emulator, "key", "PRIVATE") not in done.stdout + done.stderr
    )


def test_obstore_is_loaded_only_for_a_cloud_destination(gcs, lone_etcd, tmp_path):
    (tmp_path / "share").mkdir()
    nfs = {"name": "nfs", "url": (tmp_path / "share").as_uri()}
    for entry, loaded in [(nfs, False), (gcs.destination(gcs.create_bucket()), True)]:
        node = coordinator_on(lone_etcd, tmp_path / "node", {"destinations": [entry]}, catalog="off")
        node.program = (sys.executable, "-X", "importtime", "-m", "coordinator")
        assert ("obstore" in run(node, "save").stderr) == loaded


def test_an_append_only_container_needs_no_right_to_delete(azurite, lone_etcd, tmp_path):
    bucket = azurite.create_bucket()
    with FaultProxy(azurite.url) as proxy:
        keys = {"endpoint": proxy.url, "sas-token": azurite.sas_token(bucket, "rwl")}
        cloud = azurite.destination(bucket) | keys | {"append-only": True, "retention": 1}
        del cloud["account-key"]
        node = coordinator_on(lone_etcd, tmp_path / "node", {"destinations": [cloud]}, catalog="off")
        names = [by_store(ask(node, "save"))["cloud"]["name"] for _ in range(2)]
        for command in (["hold", names[0]], ["release", names[0]], ["prune"]):
            run(node, *command)
        report = run(node, "check", "--all").stdout
        assert {request.status for request in proxy.requests} <= {200, 201, 404}
    assert {f"prod/{name}" for name in names} <= set(azurite.keys(bucket))
    assert "versioning unknown" in " ".join(report.split())
