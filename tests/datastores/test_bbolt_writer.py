"""A real etcd restores and serves the files that the bbolt writer makes."""

import random
import tempfile

import grpc
import pytest
from aetcd import rpc

from coordinator.datastores.bbolt import mvcc, pages
from coordinator.datastores.bbolt.edits import prepare_for_restore
from coordinator.datastores.bbolt.reader import BoltBucket
from coordinator.datastores.bbolt.writer import BoltWriter
from coordinator.rig.etcd import LoopbackEtcd, restored
from tests.support import snapshots

EVERYTHING = {"key": b"\0", "range_end": b"\0"}
LEASE = 7


def write_at_random(kv, rng, transactions):
    for _ in range(transactions):
        operations = []
        for number in rng.sample(range(400), rng.randint(1, 60)):
            key = b"/k/%d/" % number + b"x" * (number % 7 * 40)
            if rng.random() < 0.2:
                operations.append(rpc.RequestOp(request_delete_range=rpc.DeleteRangeRequest(key=key)))
            else:
                value = rng.randbytes(rng.choice([0, 10, 300, 900, 1500, 4096]))
                put = rpc.PutRequest(key=key, value=value, lease=rng.choice([0, 0, LEASE]))
                operations.append(rpc.RequestOp(request_put=put))
        kv.Txn(rpc.TxnRequest(success=operations))
    kv.Put(rpc.PutRequest(key=b"/large/%d" % rng.randrange(99), value=rng.randbytes(1_200_000)))


def save(channel):
    return b"".join(part.blob for part in rpc.MaintenanceStub(channel).Snapshot(rpc.SnapshotRequest()))


def state(channel):
    """The revision, the hash of all history, and every key."""
    found = rpc.KVStub(channel).Range(rpc.RangeRequest(**EVERYTHING))
    return (
        found.header.revision,
        rpc.MaintenanceStub(channel).HashKV(rpc.HashKVRequest()).hash,
        list(found.kvs),
    )


def keep_working(channel):
    """Deleting and compacting nearly everything makes bbolt rebalance every page that we wrote."""
    kv = rpc.KVStub(channel)
    write_at_random(kv, random.Random(0), 2)
    kv.DeleteRange(rpc.DeleteRangeRequest(**EVERYTHING))
    revision = kv.Put(rpc.PutRequest(key=b"last", value=b"word")).header.revision
    kv.Compact(rpc.CompactionRequest(revision=revision, physical=True))
    compacted = snapshots.summary(save(channel))
    rpc.MaintenanceStub(channel).Defragment(rpc.DefragmentRequest())
    data = save(channel)
    assert (compacted.revision, compacted.keys) == (revision, 1)
    assert [(found.key, found.value) for found in state(channel)[2]] == [(b"last", b"word")]
    assert len(data) < compacted.size
    return data


def depth(data):
    with snapshots.opened(data) as database:
        page, levels = database.page(database.bucket(b"key").root, set()), 1
        while pages.HEADER.unpack_from(page)[1] == pages.BRANCH:
            page, levels = database.page(pages.branch_children(page)[0][1], set()), levels + 1
        return levels


@pytest.fixture(scope="module", params=[1, 2])
def history(request, tmp_path_factory):
    """An early and a late snapshot of one member, and its state at the late one."""
    rng = random.Random(request.param)
    with LoopbackEtcd(tmp_path_factory.mktemp("etcd"), size=1, tls=False) as etcd, etcd.channel() as channel:
        kv = rpc.KVStub(channel)
        rpc.LeaseStub(channel).LeaseGrant(rpc.LeaseGrantRequest(ID=LEASE, TTL=3600))
        write_at_random(kv, rng, 2 if request.param == 1 else 30)
        early = save(channel)
        write_at_random(kv, rng, 30)
        return early, save(channel), state(channel)


def rewritten(early, late):
    with tempfile.TemporaryFile() as file:
        writer = BoltWriter.create(file.fileno())
        for name, values in snapshots.buckets(late).items():
            writer.update(name, values)
        writer.commit()
        return file.read()


def appended(early, late):
    known = snapshots.buckets(early)[b"key"]
    news = [(key, value, 0) for key, value in snapshots.buckets(late)[b"key"].items() if key not in known]
    for batch in (news[:1], [], news[1:200], news[200:]):
        with snapshots.opened(early) as database:
            writer = BoltWriter(database)
            writer.append(b"key", batch)
            writer.commit()
            early = snapshots.contents(database)
    return early


def prepared(data, revision):
    with snapshots.opened(data) as database:
        prepare_for_restore(database, revision)
        return snapshots.contents(database)


@pytest.mark.etcd_versions
@pytest.mark.parametrize("make", [rewritten, appended])
def test_etcd_restores_what_was_written_with_the_same_hash(history, make, tmp_path):
    early, late, expected = history
    (tmp_path / "s.db").write_bytes(data := make(early, late))
    summary = snapshots.summary(data)
    assert depth(data) >= 3
    assert (summary.revision, summary.keys, summary.leases) == (expected[0], len(expected[2]), 1)
    with restored(tmp_path / "s.db") as etcd, etcd.channel() as channel:
        assert state(channel) == expected
        lease = rpc.LeaseStub(channel).LeaseTimeToLive(rpc.LeaseTimeToLiveRequest(ID=LEASE, keys=True))
        assert sorted(lease.keys) == [found.key for found in expected[2] if found.lease]
        keep_working(channel)


@pytest.mark.etcd_versions
def test_a_bumped_file_serves_the_same_keys_with_history_compacted_and_only_new_members(history, tmp_path):
    _, late, (revision, _, keys) = history
    (tmp_path / "s.db").write_bytes(prepared(prepared(late, 10**14), 10**15))
    with restored(tmp_path / "s.db") as etcd, etcd.channel() as channel:
        assert state(channel)[::2] == (10**15, keys)
        with pytest.raises(grpc.RpcError, match="compacted"):
            rpc.KVStub(channel).Range(rpc.RangeRequest(key=b"k", revision=revision))
        summary = snapshots.summary(save(channel))
        assert (summary.revision, summary.keys) == (10**15, len(keys))
        members = snapshots.summary(keep_working(channel)).members
        assert [member.peer_urls for member in members] == [[etcd["n1"].peer_url]]


@pytest.mark.parametrize("revision", [None, 10**15])
def test_unknown_buckets_and_keys_survive_a_restore(revision):
    inline = (
        pages.BUCKET.pack(0, 5)
        + pages.HEADER.pack(0, pages.LEAF, 1, 0)
        + pages.encode_leaf([(b"a", b"b", 0)])
    )
    with snapshots.opened(snapshots.good()) as database:
        writer = BoltWriter(database)
        writer.replace(b"future", [(b"nested", inline, pages.IS_BUCKET), (b"plain", b"x" * 9000, 0)])
        writer.update(b"meta", {b"futureMark": b"1"})
        writer.update(b"alarm", {b"\x08\x01\x10\x01": b""})
        writer.update(b"members_removed", {b"9": b"removed"})
        writer.commit()
        before = snapshots.contents(database)
    expected = snapshots.buckets(before) | {b"members": {}, b"members_removed": {}, b"alarm": {}}
    if revision:
        expected[b"key"][mvcc.revision_key(revision)] = b""
        expected[b"meta"][b"scheduledCompactRev"] = mvcc.revision_key(revision)
    after = prepared(before, revision)
    assert snapshots.buckets(after) == expected
    assert expected[b"meta"][b"futureMark"] == b"1"
    assert after == snapshots.sealed(after[:-32])
    with snapshots.opened(after) as database:
        assert list(database.items(BoltBucket.decode(database.values(b"future")[b"nested"]))) == [
            (b"a", b"b", 0)
        ]


@pytest.mark.parametrize("seed", range(3))
def test_appending_in_any_batches_keeps_a_deep_tree_whole(seed):
    rng, data, expected = random.Random(seed), snapshots.good({}, page_size=1024), {}
    for count in rng.sample([0, 1, 1, 2, 3, 40, 61, 700, 1500], 9):
        items = [snapshots.entry(len(expected) + 2 + n, b"k", rng.randbytes(400)) for n in range(count)]
        expected |= {key: value for key, value, _ in items}
        with snapshots.opened(data) as database:
            writer = BoltWriter(database)
            writer.append(b"key", items)
            writer.commit()
            data = snapshots.contents(database)
        assert snapshots.buckets(data)[b"key"] == expected
    assert depth(data) >= 4
    assert snapshots.summary(data).revision == len(expected) + 1


def test_appending_out_of_order_is_refused():
    with snapshots.opened(snapshots.good()) as database, pytest.raises(ValueError, match="rising order"):
        BoltWriter(database).append(b"key", [snapshots.entry(5, b"k", b"v")])
