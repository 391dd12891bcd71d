"""A snapshot out of a stopped member's data."""

import hashlib
import json
import os
import select
import socket
from pathlib import Path

import grpc
import pytest
from aetcd import rpc

from coordinator.core.errors import DamagedError, PermanentError, UsageError
from coordinator.restore.config import RestoreConfig
from coordinator.restore.rescue import rescue
from coordinator.rig import binaries
from coordinator.rig.instance import COORDINATOR
from coordinator.rig.process import run
from tests.support import snapshots
from tests.support.waiting import wait_until


def restore_config(directory, *arguments):
    return RestoreConfig(directory, str(binaries.find("etcd")), arguments)


def fingerprint(directory):
    def digest(path):
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    return {path: (path.stat().st_mtime_ns, path.is_file() and digest(path)) for path in directory.rglob("*")}


@pytest.mark.etcd_versions
def test_one_member_of_a_cluster_without_quorum_gives_the_data_back_and_disturbs_nobody(make_etcd, tmp_path):
    etcd = make_etcd(tls=False)
    with etcd.channel("n1") as channel:
        for key, value in snapshots.KEYS.items():
            rpc.KVStub(channel).Put(rpc.PutRequest(key=key, value=value))
    etcd["n2"].kill()
    etcd["n3"].kill()
    etcd.etcdctl("snapshot", "save", tmp_path / "flush.db", node="n1")  # Makes n1 commit what it has applied.
    etcd["n1"].kill()
    source, target = etcd["n1"].data_dir, tmp_path / "out" / "rescued.db"
    target.parent.mkdir(mode=0o755)
    before = fingerprint(source)

    # In a surviving peer's place, to hear any call.
    with socket.create_server((etcd["n2"].host, etcd["n2"].peer_port)) as peer:
        flags = [f"--etcd-binary={binaries.find('etcd')}", "--etcd-arg=--quota-backend-bytes=7000000000"]
        flags += [f"--etcd-arg=data-dir={source}", "--etcd-arg", "experimental-initial-corrupt-check=true"]
        done = run([*COORDINATOR, "rescue", "--from-data-dir", source, "--to", target, "-o", "json", *flags])
        dialled = select.select([peer], [], [], 0)[0]
    assert not dialled or "may have dialled its old peers" in done.stderr

    result = json.loads(done.stdout)
    assert result["quota_backend_bytes"] == 7_000_000_000
    defragmented = Path(result["defragmented"])
    assert defragmented.is_relative_to(target.parent) and "etcd-tmp" in defragmented.parts
    assert "names=data-dir" in done.stderr
    assert fingerprint(source) == before
    assert os.listdir(target.parent) == ["rescued.db"]
    assert [path.stat().st_mode & 0o777 for path in (target.parent, target)] == [0o755, 0o600]
    assert etcd.restored_keys(target) == snapshots.KEYS


@pytest.mark.etcd_versions
async def test_a_full_member_is_refused_while_it_runs_then_defragmented_and_freed_of_its_alarm(
    make_etcd, tmp_path
):
    quota = "--quota-backend-bytes=2000000"
    etcd = make_etcd(size=1, tls=False, extra_args=[quota])
    source, target = etcd["n1"].data_dir, tmp_path / "rescued.db"
    with etcd.channel() as channel:
        kv = rpc.KVStub(channel)
        with pytest.raises(grpc.RpcError, match="space exceeded"):
            for _ in range(1000):
                revision = kv.Put(rpc.PutRequest(key=b"k", value=bytes(100_000))).header.revision
        kv.Compact(rpc.CompactionRequest(revision=revision, physical=True))
    wait_until(lambda: "NOSPACE" in etcd.etcdctl("alarm", "list"), "the alarm")

    with pytest.raises(UsageError, match="an etcd is running"):
        await rescue(source, target, restore_config(tmp_path))
    assert not os.listdir(tmp_path)

    etcd.stop()
    result = await rescue(source, target, restore_config(tmp_path, quota))
    assert (result.cleared_alarms, result.snapshot.keys) == (["NOSPACE"], 1)
    assert result.snapshot.size < (source / "member/snap/db").stat().st_size / 3
    assert snapshots.buckets(target.read_bytes())[b"alarm"] == {}


@pytest.mark.etcd_versions
async def test_data_that_needs_an_etcd_user_is_refused_with_another_way(make_etcd, tmp_path):
    etcd = make_etcd(size=1, tls=False, extra_args=["--bcrypt-cost=4"])
    etcd.etcdctl("user", "add", "root:password")
    etcd.etcdctl("auth", "enable")
    etcd["n1"].stop()
    with pytest.raises(PermanentError, match=r"user authentication.*--skip-hash-check"):
        await rescue(etcd["n1"].data_dir, tmp_path / "rescued.db", restore_config(tmp_path))
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("files", "to", "error", "words"),
    [
        ([], "out.db", UsageError, "cannot find member/snap/db"),
        (["snap/db"], "out.db", UsageError, "holds no log"),
        (["snap/db", "wal/0.wal"], "out.db", DamagedError, "no valid header; try another member"),
        (["snap/db", "wal/0.wal"], "data/member/out.db", UsageError, "nothing may be written inside"),
        (["snap/db", "wal/0.wal"], "data/member/snap/db", UsageError, "nothing is ever overwritten"),
    ],
)
async def test_unfit_input_is_explained_and_nothing_changes(files, to, error, words, tmp_path):
    (tmp_path / "data").mkdir()
    for path in (tmp_path / "data/member" / name for name in files):
        path.parent.mkdir(parents=True)
        path.write_bytes(b"rubbish")
    before = fingerprint(tmp_path)
    with pytest.raises(error, match=words):
        await rescue(tmp_path / "data", tmp_path / to, restore_config(tmp_path))
    assert fingerprint(tmp_path) == before
