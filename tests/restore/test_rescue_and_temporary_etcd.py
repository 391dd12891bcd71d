"""A snapshot out of a stopped member's data, and the temporary etcd that rescues and drills run.

The tests cover what that etcd is given, what it can reach, and that nothing of it stays.
"""

import contextlib
import hashlib
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import grpc
import pytest
from aetcd import rpc
from structlog.testing import capture_logs

from coordinator.core.errors import DamagedError, PermanentError, UsageError
from coordinator.restore.config import RestoreConfig
from coordinator.restore.rescue import rescue
from coordinator.restore.temporary_etcd import server
from coordinator.restore.temporary_etcd.arguments import QUOTA, translate
from coordinator.restore.temporary_etcd.programs import run_tool
from coordinator.restore.temporary_etcd.workspace import workspace
from coordinator.rig import binaries
from coordinator.rig.etcd import LoopbackEtcd
from coordinator.rig.instance import COORDINATOR
from coordinator.rig.process import run
from tests.support import snapshots
from tests.support.drills import verify
from tests.support.hosts import write_script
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


@contextlib.asynccontextmanager
async def running(parent, *arguments):
    async with workspace(parent) as space:
        server.data_directory(space).mkdir()
        async with server.temporary_etcd(space, binaries.find("etcd"), arguments, 0) as etcd:
            yield etcd


def processes_in(directory):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "cwd").readlink().is_relative_to(directory):
                found.append(process)
    return found


@pytest.mark.parametrize(
    ("item", "key", "value"),
    [
        ("quota-backend-bytes=7000000000", QUOTA, 7_000_000_000),
        ("-quota-backend-bytes=7000000000", QUOTA, 7_000_000_000),
        ("--quota-backend-bytes=7000000000", QUOTA, 7_000_000_000),
        (' --quota-backend-bytes="7000000000" ', QUOTA, 7_000_000_000),
        ("snapshot-count=5000", "snapshot-count", 5000),
        ("grpc-keepalive-timeout=1m30s", "grpc-keepalive-timeout", 90 * 10**9),
        ("backend-batch-interval=10ms", "backend-batch-interval", 10**7),
        ("auto-compaction-retention=1", "auto-compaction-retention", "1"),
        ("pre-vote=True", "pre-vote", True),
        ("pre-vote=false", "pre-vote", False),
        ("things=[a, 'b']", "things", ["a", "b"]),
        ("feature-gates=A=true,B=false", "feature-gates", "A=true,B=false"),
    ],
)
def test_each_spelling_of_an_argument_arrives_typed(item, key, value):
    given = translate([item], 0)
    assert (given.settings[key], type(given.settings[key]), given.withheld) == (value, type(value), [])


@pytest.mark.parametrize(
    ("items", "size", "quota"),
    [
        ([], 1, 2 << 30),
        ([], 5 << 30, 10 << 30),
        ([f"{QUOTA}=0"], 5 << 30, 10 << 30),
        ([f"{QUOTA}=1", f"{QUOTA}=2"], 9, 2),
    ],
)
def test_the_quota_is_the_last_one_given_or_one_that_fits(items, size, quota):
    assert translate(items, size).settings[QUOTA] == quota


def test_whatever_leads_to_live_data_ports_certificates_or_peers_is_withheld():
    names = """name data-dir wal-dir Wal-Dir config-file listen-client-urls listen-client-http-urls
        listen-peer-urls listen-metrics-urls advertise-client-urls initial-advertise-peer-urls
        initial-cluster initial-cluster-state discovery discovery-srv proxy cert-file key-file
        trusted-ca-file client-cert-auth peer-auto-tls auto-tls client-transport-security auth-token
        log-outputs force-new-cluster experimental-distributed-tracing-address""".split()  # noqa: SIM905
    given = translate([*(f"--{name}=x" for name in names), "no-value secret"], 0)
    assert (list(given.settings), given.withheld) == ([QUOTA], [*names, "no-value"])


@pytest.mark.etcd_versions
async def test_a_temporary_etcd_takes_the_users_quota_has_only_private_sockets_and_leaves_nothing(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("ETCD_WAL_DIR", str(tmp_path / "live"))
    arguments = [
        "--quota-backend-bytes=7000000000",
        f"data-dir={tmp_path}/live",
        f"--wal-dir={tmp_path}/live",
        "listen-metrics-urls=http://127.0.0.1:0",
        "auto-compaction-retention=1h",
        "auto-compaction-mode=periodic",
        "experimental-watch-progress-notify-interval=5s",
        "experimental-initial-corrupt-check=true",
        "of-a-later-version=1",
    ]
    with capture_logs() as logs:
        async with running(tmp_path, *arguments) as etcd:
            assert await etcd.quota() == 7_000_000_000
            (process,) = processes_in(tmp_path)
            directory = (process / "cwd").readlink()
            assert directory.name == "etcd-tmp"
            assert [path.stat().st_mode & 0o777 for path in (directory, directory.parent)] == [0o700, 0o700]
            assert b"ETCD_WAL_DIR" not in (process / "environ").read_bytes()
            links = [os.path.realpath(link) for link in (process / "fd").iterdir()]
            tables = {kind: process / "net" / kind for kind in ("tcp", "tcp6", "unix")}
            owned = {
                kind
                for kind, table in tables.items()
                for line in (table.read_text().splitlines()[1:] if table.exists() else [])
                if any(
                    link.endswith(f"socket:[{line.split()[6 if kind == 'unix' else 9]}]") for link in links
                )
            }
            assert owned == {"unix"}
    assert [line["names"] for line in logs if "names" in line] == ["data-dir,wal-dir,listen-metrics-urls"]
    assert not processes_in(tmp_path) and not os.listdir(tmp_path)


@pytest.mark.etcd_versions
async def test_a_quota_that_etcd_refuses_is_explained_and_leaves_nothing(tmp_path):
    with pytest.raises(
        PermanentError, match=r"exited: .*quota-backend-bytes.*check etcd-binary and etcd-arg"
    ):
        async with running(tmp_path, "quota-backend-bytes=8GB"):
            pass
    assert not processes_in(tmp_path) and not os.listdir(tmp_path)


@pytest.mark.etcd_versions
async def test_arguments_that_only_the_clusters_etcd_takes_are_dropped_but_the_quota_stays(tmp_path):
    foreign = ["logger=of-another-version", "feature-gates=OfAnotherVersion=true", "v2-deprecation=not-yet"]
    with capture_logs() as logs:
        async with running(tmp_path, *foreign, f"{QUOTA}=7000000000") as etcd:
            assert await etcd.quota() == 7_000_000_000
    [warning] = [line for line in logs if line["log_level"] == "warning"]
    assert warning["names"] == "feature-gates,logger,v2-deprecation"
    assert not processes_in(tmp_path) and not os.listdir(tmp_path)


async def test_an_error_in_the_caller_leaves_nothing(tmp_path):
    with pytest.raises(ZeroDivisionError):
        async with running(tmp_path):
            raise ZeroDivisionError
    assert not processes_in(tmp_path) and not os.listdir(tmp_path)


async def test_the_restore_tool_keeps_the_network_to_look_up_peers_names(tmp_path):
    async with workspace(tmp_path) as space:
        seen = await run_tool([shutil.which("readlink"), "/proc/self/ns/net"], space)
    assert seen.strip() == os.readlink("/proc/self/ns/net")


async def test_a_learners_data_is_explained(tmp_path):
    binary = write_script(tmp_path / "etcd", "echo 'panic: removed all voters'")  # As 3.4 and 3.5 do.
    async with workspace(tmp_path) as space:
        server.data_directory(space).mkdir()
        with pytest.raises(PermanentError, match="rescue a voting member"):
            async with server.temporary_etcd(space, binary, [], 0, force_new_cluster=True):
                pass


_HOLDER = """
import asyncio, pathlib, sys
from coordinator.cli.running import run_until_signal
from coordinator.restore.temporary_etcd import server, workspace

async def hold():
    async with workspace.workspace(pathlib.Path(sys.argv[1])) as space:
        server.data_directory(space).mkdir()
        async with server.temporary_etcd(space, sys.argv[2], [], 0):
            print("holding", flush=True)
            await asyncio.sleep(200)

run_until_signal(hold)
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_leaves_nothing(number, tmp_path):
    command = [sys.executable, "-c", _HOLDER, tmp_path, binaries.find("etcd")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as holder:
        try:
            assert "holding\n" in holder.stdout
            assert processes_in(tmp_path) and os.listdir(tmp_path)
        finally:
            holder.send_signal(number)
    wait_until(lambda: not processes_in(tmp_path) and not os.listdir(tmp_path), "etcd and its data to go")


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Holds a stopped member with one key in n1/data, and its snapshot in saved.db."""
    directory = tmp_path_factory.mktemp("member")
    with LoopbackEtcd(directory, size=1, tls=False) as cluster:
        cluster.etcdctl("put", "k", "v")
        cluster.etcdctl("snapshot", "save", directory / "saved.db")
        cluster["n1"].stop()
    return directory


@pytest.mark.parametrize(
    ("argument", "second_start"),
    [
        # k3s pairs it with an election timeout of 5000. etcd's own 1000 would be too short for it.
        ("heartbeat-interval=500", False),
        # The cluster's etcd may know a value that the one on this machine does not.
        ("logger=of-another-version", True),
    ],
)
@pytest.mark.etcd_versions
async def test_an_etcd_arg_stops_no_drill_and_no_rescue(directory, tmp_path, argument, second_start):
    etcd = str(binaries.find("etcd"))
    settings = {name: tmp_path / name for name in ("etcd-snapshot-dir", "state-dir", "drill-dir")}
    settings |= {"catalog": "off", "etcd-binary": etcd, "etcd-arg": argument}
    with capture_logs() as logs:
        [finding] = await verify(settings, directory / "saved.db", "boot")
        rescued = await rescue(
            directory / "n1/data", tmp_path / "out.db", RestoreConfig(tmp_path, etcd, (argument,))
        )
    assert (finding.result, finding.depth, finding.detail) == ("good", "boot", "")
    assert rescued.snapshot.keys == 1
    assert sum("is tried without" in line["event"] for line in logs) == 2 * second_start
