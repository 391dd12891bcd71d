"""Several remote stores side by side, and the backfill of copies that no pending record covers."""

import asyncio
import itertools
import shutil
from datetime import timedelta

import pyrage
import pytest

from coordinator.config.repositories import Policy
from coordinator.core.errors import TransientError
from coordinator.core.names import is_snapshot_name
from coordinator.core.times import now
from coordinator.repository.notes import list_with_notes
from coordinator.retention.models import HoldRequest, PruneRequest
from tests.support.faults import files, healed
from tests.support.metrics import metric
from tests.support.services import coordinator_on, coordinator_with, is_put, save, serving
from tests.support.stores import offsite_store
from tests.support.waiting import async_wait_until

KEY = pyrage.x25519.Identity.generate()
OFTEN = {"etcd_snapshot_reconcile_interval": "1s"}
_TICKS = (now() + timedelta(seconds=number) for number in itertools.count())


@pytest.fixture
def offsite():
    return offsite_store(Policy(2), recipients=(str(KEY.to_public()),))


def held_by(store):
    """Return the names of the snapshots in a memory store, without `.age`, oldest first."""
    return sorted(key.removesuffix(".age") for key in store.backend.objects if is_snapshot_name(key))


async def down(*_):
    raise TransientError("offsite is down")


async def tick(coordinator):
    """Run a scheduled round of one member, and return the name of its local copy."""
    return (await save(coordinator, nodes=["n1"], tick=next(_TICKS))).snapshots[0].name


async def test_each_remote_gets_its_own_encryption_and_retention(rig, offsite):
    settings = rig.settings(etcd_snapshot_retention=3, etcd_s3_retention=1)
    async with coordinator_with(settings, extra=[offsite]) as coordinator:
        for _ in range(4):
            round_ = await save(coordinator, nodes=["n1"], tick=next(_TICKS))
            assert (round_.status, round_.catalog) == ("ok", "published")
            assert [copy.store for copy in round_.snapshots] == ["local", "offsite", "s3"]
            assert await coordinator.retention.apply_retention(round_) == []
        await healed(rig, 4)  # Only the disk and S3 get records.
        on_disk, [in_s3] = files(rig.snapshot_dir()), await coordinator.storage.s3.list()

    assert (len(on_disk), in_s3.name, held_by(offsite)) == (3, max(on_disk), sorted(on_disk)[1:])
    assert rig.minio.read(rig.bucket, f"{rig.folder}/{in_s3.name}") == on_disk[in_s3.name]
    for name in held_by(offsite):
        assert pyrage.decrypt(offsite.backend.objects[f"{name}.age"].content, [KEY]) == on_disk[name]


@pytest.mark.endurance
async def test_a_remote_that_hangs_holds_up_no_other_and_catches_up(make_etcd, minio, tmp_path, offsite):
    is_back, written = asyncio.Event(), []

    async def hang(operation, key):
        written.extend([key] if operation == "upload" else [])
        await is_back.wait()

    offsite.backend.intercept, bucket = hang, minio.create_bucket()
    s3 = minio.settings(bucket) | {"etcd-s3-retention": 1}
    options = {"etcd_snapshot_schedule_cron": "@every 1s", "etcd_snapshot_retention": 0}
    settings = coordinator_on(make_etcd(size=1), tmp_path, s3, **options).settings

    def in_s3():
        names = (key.rpartition("/")[2] for key in minio.keys(bucket) if "/." not in f"/{key}")
        return list(filter(is_snapshot_name, names))

    async with serving(settings, extra=[offsite]) as coordinator:
        # Three uploads hang. Those of later ticks are left to replication, and S3 is still pruned.
        await async_wait_until(lambda: metric(coordinator, "snapshot_failures_total") >= 2)
        missed = sorted(files(tmp_path / "snapshots"))
        await async_wait_until(lambda: min(in_s3(), default="") > missed[-1], "S3 to go on")
        assert not held_by(offsite)
        is_back.set()
        await async_wait_until(lambda: {f"{name}.age" for name in missed} <= set(written), "every upload")
        await async_wait_until(
            lambda: (
                min(held_by(offsite), default="") > missed[-1] and not coordinator.replicator.pending_uploads
            )
        )
        rounds = [entry.round for entry in coordinator.rounds.history.entries.values()]
    assert {copy.store for round_ in rounds for copy in round_.snapshots if copy.error} == {"offsite"}
    assert all(key.endswith(".age") for key in written)


@pytest.mark.endurance
async def test_each_remote_retries_and_calls_off_its_own_upload(rig, proxy, offsite):
    settings = rig.settings(etcd_s3_endpoint=proxy.endpoint)
    async with coordinator_with(settings, extra=[offsite]) as coordinator:
        offsite.backend.intercept = down
        proxy.answer(403, "AccessDenied", is_put)
        kept, deleted = await tick(coordinator), await tick(coordinator)
        proxy.clear()
        await coordinator.retention.delete(deleted, "s3")
        assert not await coordinator.replicator.catch_up()
        assert [copy.name for copy in await coordinator.storage.s3.list()] == [kept]
        assert metric(coordinator, "pending_uploads") == 2
        offsite.backend.intercept = None
        assert await coordinator.replicator.catch_up()
    assert held_by(offsite) == [kept, deleted]


@pytest.mark.endurance
async def test_uploads_survive_the_loss_of_the_state_directory(rig, proxy):
    settings = rig.settings(
        etcd_s3_endpoint=proxy.endpoint, encrypt_to=str(KEY.to_public()), etcd_s3_retention=2, **OFTEN
    )
    proxy.answer(403, "AccessDenied", is_put)
    async with coordinator_with(settings) as coordinator:
        _, older, held = [await tick(coordinator) for _ in range(3)]
        await save(coordinator, nodes=["n1"])
        await coordinator.retention.hold(held, HoldRequest())
    shutil.rmtree(rig.scratch / "n1" / "state")
    proxy.clear()

    async with serving(settings) as coordinator:
        key = f"{rig.folder}/{older}.age"
        await async_wait_until(lambda: {key, f"{rig.folder}/{held}.age"} <= set(rig.minio.keys(rig.bucket)))
        pruned = await coordinator.retention.prune(PruneRequest(scheduled=True))
        copies = await list_with_notes(coordinator.storage.s3)
    assert {copy.name: bool(copy.hold) for copy in copies} == {f"{older}.age": False, f"{held}.age": True}
    assert {verdict.action for verdict in pruned.copies} == {"kept"}
    assert pyrage.decrypt(rig.minio.read(rig.bucket, key), [KEY]) == (rig.snapshot_dir() / older).read_bytes()


@pytest.mark.parametrize(
    "case", ["called off during an outage", "backfilled and removed again", "retried", "no listing"]
)
async def test_the_backfill_leaves_a_copy_alone(etcd, tmp_path, offsite, case):
    async def refuse_listing(operation, key):
        if (operation, key) == ("list", ""):
            await down()

    async def backfill():
        """Make a pass once the copy is older than the reconcile interval, and a backfill is due."""
        await asyncio.sleep(2)
        assert await coordinator.replicator.catch_up()
        return held_by(offsite)

    settings = coordinator_on(etcd, tmp_path, **OFTEN).settings
    async with coordinator_with(settings, extra=[offsite]) as coordinator:
        offsite.backend.intercept = down if case == "called off during an outage" else None
        name = await tick(coordinator)
        if case == "called off during an outage":
            await coordinator.retention.delete(name, "offsite")
        offsite.backend.objects.clear()
        offsite.backend.intercept = refuse_listing if case == "no listing" else None
        if case == "retried":
            offsite.backend.intercept = lambda operation, _: (
                down() if operation == "upload" else asyncio.sleep(0)
            )
            await asyncio.sleep(2)
            assert not await coordinator.replicator.catch_up()
            offsite.backend.intercept = None
        if case in ("backfilled and removed again", "retried"):
            assert await backfill() == [name]
            offsite.backend.objects.clear()
        assert await backfill() == []


async def lose_copies(coordinator, offsite):
    """Save twice and empty the remote. Return the names, the uploads begun, and a gate for each upload."""
    names, begun, gate = [await tick(coordinator), await tick(coordinator)], [], asyncio.Semaphore(0)
    offsite.backend.objects.clear()
    await asyncio.sleep(3)

    async def wait_at_gate(operation, key):
        if operation == "upload":
            begun.append(key.removesuffix(".age"))
            await gate.acquire()

    offsite.backend.intercept = wait_at_gate
    return names, begun, gate


@pytest.mark.endurance
async def test_a_delete_calls_off_a_backfill_that_begins_during_it(etcd, tmp_path, offsite, monkeypatch):
    async def delete_once_the_upload_has_begun(name):
        gate.release()
        await async_wait_until(lambda: begun == [newer, older])
        await delete(name)

    settings = coordinator_on(etcd, tmp_path, scope="cluster", **OFTEN).settings
    async with coordinator_with(settings, extra=[offsite]) as coordinator, asyncio.TaskGroup() as tasks:
        (older, newer), begun, gate = await lose_copies(coordinator, offsite)
        tasks.create_task(coordinator.replicator.catch_up())
        await async_wait_until(lambda: begun == [newer])
        delete = coordinator.storage.local.delete
        monkeypatch.setattr(coordinator.storage.local, "delete", delete_once_the_upload_has_begun)
        await coordinator.retention.delete(older)
        gate.release()
    assert held_by(offsite) == [newer]


@pytest.mark.endurance
async def test_a_failed_upload_is_retried_before_the_rest_of_a_backfill(etcd, tmp_path, offsite):
    settings = coordinator_on(etcd, tmp_path, **OFTEN).settings
    async with coordinator_with(settings, extra=[offsite]) as coordinator:
        (older, newer), begun, gate = await lose_copies(coordinator, offsite)
        first_pass = asyncio.create_task(coordinator.replicator.catch_up())
        await async_wait_until(lambda: begun == [newer])
        wait_at_gate, offsite.backend.intercept = offsite.backend.intercept, down
        failed = (await save(coordinator, nodes=["n1"])).snapshots[0].name
        offsite.backend.intercept = wait_at_gate
        for _ in range(3):
            gate.release()
        await first_pass
        assert await coordinator.replicator.catch_up()
    assert begun == [newer, failed, older]
