"""Each test forces one order on concurrent steps. No later reconcile gets to hide what came of it."""

import asyncio
from dataclasses import replace

import pytest

from coordinator.core.errors import TransientError
from coordinator.core.times import now
from coordinator.repository.copies import Failure
from coordinator.retention.models import PruneRequest
from tests.support.catalog import assert_agreement, entries, failure_records, recorded_rounds, stored
from tests.support.interleaving import Gate, RecordWatch, settle
from tests.support.k3s_double import record_for
from tests.support.services import is_put, save
from tests.support.waiting import async_wait_until

NAME = "on-demand-n1-1700000000"
EXTRA = {"spec": "x"}
NODES = ("n1", "n2", "n3")


def in_s3(record):
    return record.store == "s3"


def s3_location(rig, name):
    return f"s3://{rig.bucket}/{rig.folder}/{name}"


def just_ready(rig):
    """The histories if every stored copy got one ready record, and nothing else happened."""
    return {location: ["ready"] for location in stored(rig)}


async def test_a_listing_held_back_while_peers_save_deletes_no_record(rig, start):
    """As in k3s, the slow instance compares its peers' new records with a listing from before them."""
    port = rig.subnet.port()
    slow, *peers = [
        await start(node, scope="node", api_token="t" * 20, api_listen=f"{rig.etcd[node].host}:{port}")
        for node in NODES
    ]
    with RecordWatch(rig) as watch:
        listings = [Gate(store, "list", after=True) for store in slow.storage.stores.values()]
        early = [asyncio.create_task(store.list()) for store in slow.storage.stores.values()]
        for gate in listings:
            await gate.reached()
        await asyncio.gather(*(save(each, fan_out=False) for each in (slow, *peers)))
        for store, listing in zip(slow.storage.stores.values(), early, strict=True):
            store.list = lambda listing=listing: listing
        reconciling = asyncio.create_task(slow.reconciler.reconcile())
        for gate in listings:
            gate.open()
        assert await reconciling == 4  # It did doubt its own local record and all three in S3.
        await settle(slow, *peers)
    assert watch.histories() == just_ready(rig)
    assert_agreement(rig, 6)


@pytest.mark.parametrize("recheck_fails", [False, True])
async def test_a_copy_pruned_before_its_record_lands_leaves_no_record(rig, start, recheck_fails):
    saver, pruner = await start("n1"), await start("n2", etcd_snapshot_retention=1)
    with RecordWatch(rig) as watch:
        gate = Gate(saver.catalog.api, "create_record", when=in_s3)
        saving = asyncio.create_task(save(saver, nodes=["n1"]))
        await gate.reached()
        await save(saver, nodes=["n1"])
        report = await pruner.retention.prune(PruneRequest())
        (pruned,) = (verdict.location for verdict in report.copies if verdict.action == "removed")

        async def fail_once(name):
            del saver.storage.s3.stat
            raise TransientError("S3 is busy")

        if recheck_fails:
            saver.storage.s3.stat = fail_once
        gate.open()
        await saving
        await settle(saver, pruner)
    assert watch.histories() == just_ready(rig) | {pruned: ["ready", "deleted"]}
    assert_agreement(rig, 3)


async def test_an_entry_that_lands_after_its_copy_was_deleted_is_taken_out_again(rig, k3s, start):
    k3s.upload("n1", NAME, EXTRA)
    k3s.full_pass()
    writer, deleter = await start("n1"), await start("n2")
    with RecordWatch(rig) as watch:
        gate = Gate(writer.catalog.api, "patch_configmap")
        await writer.reconciler.reconcile()
        settling = asyncio.create_task(settle(writer))
        await gate.reached()
        await deleter.retention.delete(NAME)
        gate.open()
        await settling
        await settle(writer)
    assert watch.histories() == {s3_location(rig, NAME): ["ready", "deleted"]}
    assert_agreement(rig, 0)


@pytest.mark.parametrize("history", [["failed", "ready"], ["ready"]], ids=["failure first", "upload first"])
async def test_a_late_upload_wins_over_its_failure_record(rig, start, history, proxy):
    with RecordWatch(rig) as watch:
        coordinator = await start(etcd_s3_endpoint=proxy.endpoint)
        proxy.answer(403, "AccessDenied", is_put)
        gate = Gate(coordinator.catalog.api, "create_record", after="failed" in history, when=in_s3)
        saving = asyncio.create_task(save(coordinator, nodes=["n1"]))
        await gate.reached()
        proxy.clear()

        async def uploaded():
            await coordinator.replicator.catch_up()
            return any("s3" in r["spec"] and r["status"]["readyToUse"] for r in rig.kube.records())

        await async_wait_until(uploaded, "the late upload's record")
        gate.open()
        name = (await saving).snapshots[0].name
        await settle(coordinator)
    assert watch.histories()[s3_location(rig, name)] == history
    assert_agreement(rig, 2)
    assert not failure_records(rig)


async def test_a_failure_that_became_a_success_is_not_removed(rig, k3s, start):
    k3s.upload("n1", NAME, EXTRA)
    forgetter, uploader = await start("n1"), await start("n2")
    copy = await uploader.storage.s3.stat(NAME)
    with RecordWatch(rig) as watch:
        await uploader.catalog.failed(Failure(replace(copy, size=0), "timed out", now()))
        gate = Gate(forgetter.catalog.api, "delete_record")
        await forgetter.catalog.forget(NAME, ["s3"], [])
        await gate.reached()
        await uploader.catalog.stored(copy)
        gate.open()
        await settle(forgetter, uploader)
    assert watch.histories() == {copy.location: ["failed", "ready"]}
    assert_agreement(rig, 1)


async def test_a_peers_failure_record_does_not_displace_the_entry_of_a_good_copy(rig, start):
    """A peer that saved but could not answer has both a copy and a failure, under one key."""
    saver, asker = await start("n2", s3=False), await start("n1", s3=False)
    await save(saver, nodes=["n2"])
    (copy,) = await saver.storage.local.list()
    await asker.catalog.failed(Failure(replace(copy, size=0, location=""), "no answer", now()))
    await settle(asker)
    assert_agreement(rig, 1)
    await asker.catalog.forget(copy.name, ["local"], [])
    await settle(asker)
    assert_agreement(rig, 1)
    assert not failure_records(rig)


async def test_a_stale_listing_brings_no_deleted_copy_back(rig, k3s, start):
    k3s.upload("n1", NAME, EXTRA)
    slow, deleter = await start("n1"), await start("n2")
    with RecordWatch(rig) as watch:
        gate = Gate(slow.storage.s3, "list", after=True)
        reconciling = asyncio.create_task(slow.reconciler.reconcile())
        await gate.reached()
        await deleter.retention.delete(NAME)
        gate.open()
        assert await reconciling == 1
        await settle(slow, deleter)
    assert watch.events == []
    assert_agreement(rig, 0)


async def test_a_record_removed_just_as_its_copy_returns_comes_back(rig, k3s, start):
    k3s.create(record_for(NAME, "n1", s3_location(rig, NAME), 2048, EXTRA, k3s.s3_spec()))
    remover, uploader = await start("n1"), await start("n2")
    with RecordWatch(rig) as watch:
        gate = Gate(remover.catalog.api, "delete_record")
        reconciling = asyncio.create_task(remover.reconciler.reconcile())
        await gate.reached()
        k3s.upload("n1", NAME, EXTRA)
        assert await uploader.catalog.stored(await uploader.storage.s3.stat(NAME))
        gate.open()
        await reconciling
        await settle(remover, uploader)
    assert watch.histories() == {s3_location(rig, NAME): ["deleted", "ready"]}
    assert_agreement(rig, 1)


async def test_two_writers_on_one_name_keep_both_snapshots(rig, start):
    first, second = await start("n1"), await start("n2")
    with RecordWatch(rig) as watch:
        gate = Gate(first.storage.s3, "put")
        saving = asyncio.create_task(save(first, nodes=["n3"]))
        await gate.reached()
        (path,) = await async_wait_until(lambda: list(rig.snapshot_dir("n1").iterdir()))
        claims = second.replicator.uploader.claims
        claims.claim = lambda *_: int(path.name.rpartition("-")[2])
        rig.etcdctl("put", "/so-that-the-bytes-differ", path.name)
        winner = await save(second, nodes=["n3"])
        gate.open()
        loser = await saving
        await settle(first, second)

    assert (winner.status, loser.status) == ("ok", "ok")
    assert winner.snapshots[1].name == path.name != loser.snapshots[1].name
    assert watch.histories() == just_ready(rig)
    rounds = {copy.location: round_.id for round_ in (winner, loser) for copy in round_.snapshots}
    assert recorded_rounds(rig) == rounds
    # The two local files have one name, and so one key.
    assert entries(rig).keys() == {f"local-{path.name}", f"s3-{path.name}", f"s3-{loser.snapshots[1].name}"}
