"""A k3s host on SQLite, with the real kine under the real API server."""

import contextlib
import itertools
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from aetcd import rpc

from coordinator.datastores.sqlite import online_copy
from coordinator.datastores.sqlite.file import SqliteFile
from tests.support.hosts import TOKEN
from tests.support.machines import age_key
from tests.support.services import ask, coordinator_with, run, run_ticks, save
from tests.support.sqlite import KineCluster, SqliteHost, listed_by_k3s, live_keys
from tests.support.waiting import wait_until

pytestmark = pytest.mark.endurance

CONFIG_MAPS = "/api/v1/namespaces/default/configmaps"
VALUE_BYTES = 20_000


@pytest.fixture
def cluster(tmp_path):
    host = SqliteHost(tmp_path / "host")
    cluster = KineCluster(host, tmp_path / "servers")
    # Each compaction ends with the checkpoint that waits for readers while it keeps writers out.
    cluster.kine.extra_args = ["--compact-interval=1s", "--compact-min-retain=200"]
    with cluster:
        cluster.kube.create_node("n1", ["control-plane"], {})
        yield cluster


def create(kube, name, value="first"):
    kube.call("POST", CONFIG_MAPS, {"metadata": {"name": name}, "data": {"value": value}})


def values(kube):
    return {one["metadata"]["name"]: one["data"]["value"] for one in kube.call("GET", CONFIG_MAPS)["items"]}


class Writers:
    """Threads that create ConfigMaps and rewrite others. A failed write ends its thread, and the test."""

    def __init__(self, kube, log_file):
        self.acknowledged, self.log_sizes = [], []
        self._kube, self._log_file, self._stop = kube, log_file, threading.Event()

    @contextlib.contextmanager
    def running(self):
        with ThreadPoolExecutor(3) as pool:
            self._threads = [pool.submit(self._write, f"w{number}") for number in range(3)]
            try:
                yield self
            finally:
                self._stop.set()
                for thread in self._threads:
                    thread.result()

    def wait_for(self, count):
        goal = len(self.acknowledged) + count
        wait_until(lambda: len(self.acknowledged) >= goal or any(one.done() for one in self._threads))

    def _write(self, own):
        create(self._kube, own)
        for number in itertools.takewhile(lambda _: not self._stop.is_set(), itertools.count()):
            create(self._kube, f"{own}-{number}")
            self.acknowledged.append(f"/registry/configmaps/default/{own}-{number}".encode())
            self._kube.call("PATCH", f"{CONFIG_MAPS}/{own}", {"data": {"value": f"{number:{VALUE_BYTES}}"}})
            self.log_sizes.append(self._log_file.stat().st_size)


async def test_copies_under_steady_writes_lack_nothing_and_hold_up_nothing(cluster, monkeypatch):
    host, write_piece = cluster.host, online_copy.Draft.write
    writers = Writers(cluster.kube, Path(f"{host.database}-wal"))

    def compactions():
        return cluster.kine.log.count("COMPACT compacted from")

    async def save_and_check(coordinator):
        acknowledged = set(writers.acknowledged)
        [copy] = (await save(coordinator)).snapshots
        assert not copy.error
        path = Path(copy.location.removeprefix("file://"))
        SqliteFile(path).check()
        assert acknowledged <= live_keys(path).keys()

    with writers.running():
        async with coordinator_with(host.settings()) as coordinator:
            for _ in range(10):
                writers.wait_for(20)
                await save_and_check(coordinator)

            # As on a very slow disk: this one copy lasts through 600 rounds of writes, and compactions.
            first, before = len(writers.acknowledged), compactions()

            def write_slowly(draft, piece):
                if len(writers.acknowledged) < first + 600 or compactions() < before + 2:
                    writers.wait_for(30)
                return write_piece(draft, piece)

            monkeypatch.setattr(online_copy, "PIECE_BYTES", 100_000)
            monkeypatch.setattr(online_copy.Draft, "write", write_slowly)
            await save_and_check(coordinator)
            written = len(writers.acknowledged) - first

    assert written >= 600
    assert compactions() >= before + 2
    # A rewrite stores its value and the one before. Behind one long reader, the log would hold them all.
    assert max(writers.log_sizes) < written * 2 * VALUE_BYTES
    assert "locked" not in cluster.kine.log


def test_the_bucket_brings_the_objects_back_after_the_host_is_lost(cluster, folder, tmp_path):
    host, kube = cluster.host, cluster.kube
    key_file, recipient = age_key(tmp_path / "key")
    instance = host.coordinator(folder.settings, encrypt_to=recipient, etcd_snapshot_compress=True)
    for name in ("kept", "edited", "deleted"):
        create(kube, name)
    ask(instance, "save")

    kube.call("PATCH", f"{CONFIG_MAPS}/edited", {"data": {"value": "second"}})
    kube.call("DELETE", f"{CONFIG_MAPS}/deleted")
    changes = ask(instance, "diff", "latest", "-n", "default")["changes"]
    assert {one["name"]: one["change"] for one in changes} == {"edited": "changed", "deleted": "removed"}
    run(instance, "revert", "cm/edited", "-n", "default", "--yes")
    run(instance, "undelete", "cm/deleted", "-n", "default", "--yes")
    assert values(kube) == (saved := dict.fromkeys(("kept", "edited", "deleted"), "first"))
    assert "with --from" in run(instance, "revert", "cm/kept", "-n", "default", "--yes").stdout
    assert "--from NAME" in run(instance, "undelete", "cm/absent", "-n", "default", "--yes", code=1).stderr
    create(kube, "too-late")
    last_seen = kube.call("GET", CONFIG_MAPS)["metadata"]["resourceVersion"]

    # Only a stale write-ahead log and its index survive.
    cluster.kill()
    side_files = [Path(f"{host.database}{suffix}") for suffix in ("-wal", "-shm")]
    stale = {path: path.read_bytes() for path in side_files}
    shutil.rmtree(host.root)
    host.database.parent.mkdir(parents=True)
    for path, content in stale.items():
        assert content
        path.write_bytes(content)

    laptop = folder.laptop(identity_file=key_file, token=TOKEN)
    assert "would corrupt" in run(laptop, "restore", "--to", host.database, code=2).stderr
    for path in side_files:
        path.rename(tmp_path / path.name)
    ask(laptop, "restore", "--compact", "--to", host.database)
    cluster.start()

    assert values(kube) == saved
    create(kube, "afterwards")
    assert int(kube.call("GET", f"{CONFIG_MAPS}/afterwards")["metadata"]["resourceVersion"]) > int(last_seen)
    # A client that goes on from before the loss is told to list again, and so misses nothing.
    watch = kube.request("GET", f"{CONFIG_MAPS}?watch=1&timeoutSeconds=5&resourceVersion={last_seen}")
    assert json.loads(watch.text.splitlines()[0])["object"]["code"] == 410
    before = cluster.kine.log.count("COMPACT compacted from")  # kine must go on compacting, too.
    for number in range(220):
        kube.call("PATCH", f"{CONFIG_MAPS}/afterwards", {"data": {"value": str(number)}})
    wait_until(lambda: cluster.kine.log.count("COMPACT compacted from") > before)
    assert values(kube) == saved | {"afterwards": "219"}


def test_after_a_move_to_etcd_the_old_copies_are_a_former_history(cluster, folder, make_etcd, tmp_path):
    host, kube = cluster.host, cluster.kube
    instance = host.coordinator(folder.settings, etcd_snapshot_retention=2)
    create(kube, "settings", "on-sqlite")
    run_ticks(instance, 2)
    old = {item["spec"]["location"]: item["spec"]["snapshotName"] for item in ask(instance, "ls")["items"]}
    assert len(old) == 4

    # What k3s does at its first start with --cluster-init.
    cluster.kill()
    etcd = make_etcd(size=1)
    with etcd.channel() as channel:
        for key, value in live_keys(host.database).items():
            if key.startswith(b"/registry/"):
                rpc.KVStub(channel).Put(rpc.PutRequest(key=key, value=value), timeout=30)
    host.database.rename(f"{host.database}.migrated")
    kube.etcd_endpoints, kube.etcd_client = etcd.endpoints, etcd.client
    kube.start()
    kube.create_node("n1", ["control-plane", "etcd"], {})
    cluster.etcd = etcd
    host.join(cluster)
    kube.call("PATCH", f"{CONFIG_MAPS}/settings", {"data": {"value": "on-etcd"}})
    run_ticks(instance, 3)

    listed = {item["spec"]["location"]: item["spec"]["snapshotName"] for item in ask(instance, "ls")["items"]}
    new = {location: name for location, name in listed.items() if location not in old}
    assert old.keys() < listed.keys()
    assert len(new) == 4
    assert listed_by_k3s(host, folder) == sorted(new.values())
    assert {record["spec"]["location"] for record in kube.records()} == new.keys()
    assert not [key for key in kube.config_map() if "sqlite" in key]
    assert ask(instance, "status")["verdict"] == "protected"

    name, settings = max(old.values()), ["get", "cm/settings", "-n", "default"]
    assert [copy["result"] for copy in ask(instance, "verify", name)["copies"]] == ["good", "good"]
    assert ask(instance, *settings, "--from", name)["data"] == {"value": "on-sqlite"}
    assert ask(instance, *settings)["data"] == {"value": "on-etcd"}
    run(instance, "revert", "cm/settings", "-n", "default", "--from", name, "--yes")
    assert values(kube) == {"settings": "on-sqlite"}

    ask(instance, "prune", "--former")
    assert {item["spec"]["location"] for item in ask(instance, "ls")["items"]} == new.keys()
