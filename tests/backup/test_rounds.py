"""A round saves every member at once, and each member and store fails alone.

A round that is cut short, or read back after a restart, must not look better than it was.
"""

import asyncio
import hashlib
import json
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from aetcd import rpc

from coordinator.backends.spool import Spool
from coordinator.backup.members.roster import members_by_node
from coordinator.backup.models import CopyResult, Progress, Round, SaveRequest
from coordinator.backup.naming import NameClaims
from coordinator.backup.round_log import RoundLog, RoundLogEntry
from coordinator.backup.round_manager import RoundManager
from coordinator.config.repositories import LOCAL, S3
from coordinator.core.errors import UnavailableError
from coordinator.core.timeouts import Timeouts
from coordinator.core.times import now
from coordinator.datastores.etcd import cluster, stream
from coordinator.datastores.etcd.members import Member, Membership
from coordinator.rig.instance import Instance
from tests.support.catalog import assert_agreement, complaints, failure_records, stored
from tests.support.drills import events
from tests.support.metrics import metric
from tests.support.services import ask, coordinator_with, local_only, save
from tests.support.tcp_proxy import TcpProxy
from tests.support.waiting import async_wait_until


def errors(round_):
    return {(copy.node, copy.store): copy.error for copy in round_.snapshots if copy.error}


def content(copy):
    return Path(copy.location.removeprefix("file://")).read_bytes()


def follower(etcd):
    for member in etcd.members:
        with etcd.channel(member.node) as channel:
            status = rpc.MaintenanceStub(channel).Status(rpc.StatusRequest(), timeout=10)
        if status.leader != status.header.member_id:
            return member
    raise AssertionError("no follower")


def put(etcd, node, key, value):
    with etcd.channel(node) as channel:
        rpc.KVStub(channel).Put(rpc.PutRequest(key=key, value=value), timeout=30)


@pytest.mark.parametrize(
    "compress", [pytest.param(False, marks=pytest.mark.etcd_versions), True], ids=["plain", "zipped"]
)
def test_copies_from_both_stores_restore_with_etcds_own_tool(rig, tmp_path, compress):
    for number in range(5):
        rig.etcdctl("put", f"/restore-test/{number}", f"value {number} {compress}")
    saved = ask(rig.instance(etcd_snapshot_compress=compress), "save", "--node", "n2")
    (name,) = {copy["name"] for copy in saved["snapshots"]}
    (tmp_path / name).write_bytes(rig.minio.read(rig.bucket, f"{rig.folder}/{name}"))
    sidecar = json.loads((rig.snapshot_dir().parent / ".metadata" / name).read_text())

    for number, path in enumerate((rig.snapshot_dir() / name, tmp_path / name)):
        assert hashlib.sha256(path.read_bytes()).hexdigest() == sidecar["coordinator.sha256"]
        if compress:
            with zipfile.ZipFile(path) as archive:
                (entry,) = archive.infolist()
                assert entry.filename == name.removesuffix(".zip")
                assert entry.compress_type == zipfile.ZIP_DEFLATED
                assert entry.external_attr >> 16 & 0o777 == 0o600
                path = Path(archive.extract(entry, tmp_path / str(number)))
        keys = rig.etcd.restored_keys(path, "/restore-test/")
        assert len(keys) == 5
        assert keys == rig.etcd.keys("/restore-test/")


@pytest.mark.etcd_versions
async def test_one_endpoint_finds_every_member_and_is_then_not_needed(etcd, tmp_path):
    first = follower(etcd)
    settings = local_only(etcd, tmp_path) | {"etcd-endpoints": first.client_url}
    async with coordinator_with(settings, timeouts=Timeouts(quorum=4)) as coordinator:
        round_ = await save(coordinator)
        assert [copy.node for copy in round_.snapshots] == ["n1", "n2", "n3"]
        assert [copy.error for copy in round_.snapshots] == [None] * 3

        first.kill()
        round_ = await save(coordinator)

    assert (round_.status, round_.protects) == ("partial", True)
    assert list(errors(round_)) == [(first.node, "local")]
    assert "connection refused" in errors(round_)[first.node, "local"]


async def test_members_stream_at_the_same_time(etcd, tmp_path, monkeypatch):
    everyone, read = asyncio.Barrier(3), stream.read_snapshot

    async def read_together(*args):
        await asyncio.wait_for(everyone.wait(), 20)
        return await read(*args)

    monkeypatch.setattr(stream, "read_snapshot", read_together)
    async with coordinator_with(local_only(etcd, tmp_path)) as coordinator:
        assert (await save(coordinator)).status == "ok"


@pytest.mark.etcd_versions
async def test_a_member_is_reached_through_a_tunnel_and_never_mistaken_for_another(make_etcd, tmp_path):
    etcd = make_etcd(size=1, tls=False)
    with TcpProxy(etcd.members[0].client_url) as tunnel:
        reader = cluster.EtcdCluster([tunnel.url], timeouts=Timeouts(quorum=2))
        membership = await reader.discover()
        (member,) = membership.members
        assert (await reader.prepare(Member(member.id, member.name, ()), membership)).url == tunnel.url
        with pytest.raises(cluster.UnreachableError, match="another member answers there"):
            await reader.prepare(Member(member.id + 1, "other", member.client_urls), membership)


@pytest.mark.etcd_versions
def test_learners_are_skipped_without_a_word(make_etcd, tmp_path):
    etcd = make_etcd(size=1, tls=False)
    instance = Instance(tmp_path / "instance", local_only(etcd, tmp_path))
    learner = etcd.add_learner(start=False)
    for _ in ("before it starts", "while it runs"):
        saved = instance.run("save", "-o", "json", "--log-level=warning")
        assert (saved.returncode, saved.stderr) == (0, "")
        assert [copy["node"] for copy in json.loads(saved.stdout)["snapshots"]] == ["n1"]
        learner.start()


@pytest.mark.endurance
def test_a_frozen_member_fails_alone_and_in_every_channel(private_rig):
    rig = private_rig
    frozen = follower(rig.etcd)
    rig.kube.etcd_endpoints = [url for url in rig.etcd.endpoints if url != frozen.client_url]
    rig.kube.kill()
    rig.kube.start()
    instance = rig.serve()
    frozen.freeze()

    reply = instance.post(timeout=30)  # The promised bound.

    assert (reply.status, reply.json()["status"], reply.json()["catalog"]) == (201, "partial", "published")
    assert {copy["node"] for copy in reply.json()["snapshots"] if copy["error"]} == {frozen.node}
    assert_agreement(rig, 4)
    failures = failure_records(rig)
    assert {(r["spec"]["nodeName"], r["status"]["size"], r["status"]["readyToUse"]) for r in failures} == {
        (frozen.node, "0", False)
    }
    assert sorted(bool(record["spec"]["location"]) for record in failures) == [False, True]
    assert [event["type"] for event in events(rig, "ETCDSnapshotFailed")] == ["Warning", "Warning"]
    assert metric(instance, "snapshot_failures_total", node=frozen.node, store="s3") == 1
    assert all(frozen.name in line for line in complaints(instance))


async def test_a_member_that_freezes_in_mid_stream_fails_with_all_that_wait_for_it(
    make_etcd, tmp_path, monkeypatch
):
    etcd = make_etcd(size=1)
    for number in range(24):  # More than the stream's buffers hold.
        put(etcd, "n1", b"%d" % number, bytes(1 << 20))
    write, prepare, prepared = Spool.write, cluster.EtcdCluster.prepare, asyncio.Barrier(3)
    spools = set()

    async def prepare_together(*args):
        source = await prepare(*args)
        await prepared.wait()
        return source

    def freeze_and_write(spool, data):
        spools.add(spool)
        etcd.members[0].freeze()
        write(spool, data)

    monkeypatch.setattr(cluster.EtcdCluster, "prepare", prepare_together)
    monkeypatch.setattr(Spool, "write", freeze_and_write)
    async with coordinator_with(local_only(etcd, tmp_path), timeouts=Timeouts(stream_stall=2)) as coordinator:
        rounds = await asyncio.gather(*(save(coordinator) for _ in range(3)))

    assert all("no data for 2 s" in errors(round_)["n1", "local"] for round_ in rounds)
    assert len(spools) == 1
    assert list((tmp_path / "snapshots").iterdir()) == []


@pytest.mark.endurance
async def test_a_slow_stream_may_outlast_the_stall_limit(make_etcd, tmp_path, monkeypatch):
    etcd = make_etcd(size=1)
    for number in range(10):
        put(etcd, "n1", b"%d" % number, bytes(1 << 20))
    write = Spool.write
    monkeypatch.setattr(Spool, "write", lambda spool, data: (time.sleep(0.3), write(spool, data)))
    async with coordinator_with(local_only(etcd, tmp_path), timeouts=Timeouts(stream_stall=2)) as coordinator:
        (copy,) = (await save(coordinator)).snapshots
    assert copy.error is None
    assert copy.seconds > coordinator.timeouts.stream_stall


@pytest.mark.endurance
@pytest.mark.etcd_versions
async def test_a_lagging_member_catches_up_before_it_is_saved(make_etcd, tmp_path):
    etcd = make_etcd()
    lagging = follower(etcd)
    other = next(member for member in etcd.members if member is not lagging)
    async with coordinator_with(local_only(etcd, tmp_path), timeouts=Timeouts(quorum=60)) as coordinator:
        lagging.freeze()
        for number in range(40):
            put(etcd, other.node, b"backlog-%d" % number, bytes(1 << 20))
        put(etcd, other.node, b"the last acknowledged write", b"")
        lagging.thaw()
        (copy,) = (await save(coordinator, nodes=[lagging.node])).snapshots
    assert copy.quorum
    assert b"the last acknowledged write" in content(copy)


@pytest.mark.endurance
@pytest.mark.etcd_versions
async def test_without_quorum_the_copy_is_made_and_marked(etcd, tmp_path):
    etcd["n2"].kill()
    etcd["n3"].kill()
    async with coordinator_with(local_only(etcd, tmp_path), timeouts=Timeouts(quorum=1)) as coordinator:
        round_ = await save(coordinator, nodes=["n1"])
        (copy,) = await coordinator.storage.local.list()

    assert (round_.status, round_.protects, errors(round_)) == ("partial", False, {})
    assert copy.metadata["coordinator.quorum"] == "false"


async def test_a_damaged_stream_makes_no_copy_anywhere(rig, monkeypatch):
    check = stream.CheckedStream.__init__
    monkeypatch.setattr(
        stream.CheckedStream, "__init__", lambda self, messages: check(self, (m[::-1] for m in messages))
    )
    async with coordinator_with(rig.settings()) as coordinator:
        round_ = await save(coordinator, nodes=["n1"])

    assert round_.status == "failed"
    assert ["SHA-256 trailer" in error for error in errors(round_).values()] == [True, True]
    assert (stored(rig), rig.minio.keys(rig.bucket)) == ({}, [])
    assert len(failure_records(rig)) == 2


@pytest.mark.endurance
async def test_a_stalled_s3_holds_up_no_local_copy(rig, proxy):
    async with coordinator_with(rig.settings(etcd_s3_endpoint=proxy.endpoint)) as coordinator:
        stall = proxy.stall()
        rounds = asyncio.gather(save(coordinator, nodes=["n1"]), save(coordinator, nodes=["n1"]))
        await async_wait_until(lambda: len(rig.kube.config_map()) == 2, "both local copies and their entries")
        assert not rounds.done()
        stall.release()
        assert [round_.status for round_ in await rounds] == ["ok", "ok"]
    assert_agreement(rig, 4)


async def test_a_name_that_another_writer_holds_is_left_to_it(rig):
    now = int(time.time())
    theirs = [f"{rig.folder}/on-demand-n1-{second}" for second in range(now, now + 20)]
    for key in theirs:
        rig.minio.client.put_object(Bucket=rig.bucket, Key=key, Body=b"theirs")
    async with coordinator_with(rig.settings()) as coordinator:
        local, s3 = (await save(coordinator, nodes=["n1"])).snapshots

    assert (local.error, s3.error) == (None, None)
    assert rig.minio.read(rig.bucket, f"{rig.folder}/{s3.name}") == content(local)
    assert {rig.minio.read(rig.bucket, key) for key in theirs} == {b"theirs"}


async def test_no_etcd_at_all_is_a_recorded_failure(rig):
    with TcpProxy(rig.etcd.endpoints[0]) as gone:
        gone.cut()
        async with coordinator_with(rig.settings(etcd_endpoints=gone.url)) as coordinator:
            round_ = await save(coordinator)
    assert (round_.status, round_.catalog) == ("failed", "published")
    assert "check that etcd runs" in errors(round_)["n1", "s3"]
    assert len(failure_records(rig)) == 2


def test_nodes_come_from_annotations_and_never_collide():
    members = [Member(1, "a-00000001", ()), Member(2, "a-00000002", ()), Member(3, "renamed-00000003", ())]
    found = members_by_node(Membership("c", tuple(members)), {"a-00000002": "a", "renamed-00000003": "b"})
    assert {node: member.id for node, member in found.items()} == {"a-1": 1, "a": 2, "b": 3}


def test_processes_never_claim_the_same_second(tmp_path):
    one, other = NameClaims(tmp_path), NameClaims(tmp_path)
    assert [claims.claim("n1", 1000) for claims in (one, other, one)] == [1000, 1001, 1002]
    assert other.claim("n2", 1000) == 1000


def test_a_clock_that_was_ahead_leaves_no_mark_on_names(tmp_path):
    claims = NameClaims(tmp_path)
    claims.claim("n1", 10**8)
    assert claims.claim("n1", 1000) == 1000


def rounds_of(run):
    saver = SimpleNamespace(stores={config.name: SimpleNamespace(config=config) for config in (LOCAL, S3)})
    runner = AsyncMock(run=run, saver=saver, outcomes=SimpleNamespace(catalog=None))
    return RoundManager(runner, RoundLog(None), observe=lambda _: None, heartbeat=lambda *_: None)


@pytest.mark.parametrize("error", [asyncio.CancelledError, RuntimeError])
async def test_copies_without_an_outcome_count_as_failed(error):
    async def run(live, _):
        round_ = live.round
        live.admitted.set()
        round_.progress.append(Progress(node="n1", uploaded=0))
        round_.snapshots.append(
            CopyResult(name="a", node="n1", store="local", location="", size=1, created=round_.started)
        )
        raise error

    rounds = rounds_of(run)
    round_ = await rounds.get((await rounds.start(SaveRequest())).id, wait=None)
    assert (round_.status, round_.protects) == ("partial", False)
    assert [copy.store for copy in round_.snapshots if copy.error] == ["s3"]


async def test_a_request_that_is_not_yet_admitted_at_the_stop_is_told_so():
    entered = asyncio.Event()

    async def run(*_):
        entered.set()
        await asyncio.Future()

    rounds = rounds_of(run)
    request = asyncio.create_task(rounds.start(SaveRequest()))
    await entered.wait()
    await rounds.cancel()
    with pytest.raises(UnavailableError):
        await request


async def test_rounds_of_one_second_keep_their_order_over_restarts(tmp_path):
    """The status takes a failure as mended if a good round comes after it."""
    second, ids = now().replace(microsecond=0), [f"round-{number * 7 % 20}" for number in range(20)]
    for run in (ids[:10], ids[10:], []):
        history = RoundLog(tmp_path)
        await history.load()
        for round_id in run:
            await history.add(RoundLogEntry(round=Round(id=round_id, trigger="on-demand", started=second)))
    assert list(history.entries) == ids
