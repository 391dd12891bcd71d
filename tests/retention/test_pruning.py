"""Retention, holds and sweeps against real stores, with the coordinator inside the test.

A third, shared store has its own retention, obeys holds and deletes, and stays out of the catalog.
"""

import asyncio
import os
import time
from datetime import datetime, timedelta

import pytest
from structlog.testing import capture_logs

from coordinator.config.repositories import Policy
from coordinator.core.errors import NotFoundError, PermanentError
from coordinator.core.files import TEMPORARY_PREFIX, locked
from coordinator.core.times import now
from coordinator.repository.note_types import Deletion, Hold
from coordinator.repository.pending import Intents
from coordinator.repository.pending_records import Task
from coordinator.repository.storage import LocalStore
from coordinator.retention.models import HoldRequest, PruneRequest
from coordinator.retention.sweep import sweep
from tests.support.catalog import assert_agreement, failure_records, views
from tests.support.drills import save_one
from tests.support.interleaving import reconcile
from tests.support.metrics import metric
from tests.support.retention import left, plant
from tests.support.services import coordinator_with, is_put, save, serving
from tests.support.stores import offsite_store
from tests.support.waiting import async_wait_until

SCHEDULED = PruneRequest(scheduled=True)
YEAR = timedelta(days=365)


def ago(hours):
    return time.time() - hours * 3600


def keeping(rig, rounds, **options):
    return coordinator_with(rig.settings(etcd_snapshot_retention=rounds, **options))


async def tick(coordinator, shift=timedelta(0)):
    """What the schedule does, for n1 alone. Gives the names saved, and the warnings of retention."""
    round_ = await save(coordinator, tick=now() + shift, name="auto", nodes=["n1"])
    with capture_logs() as logs:
        await coordinator.retention.apply_retention(round_)
    warnings = " ".join(str(entry) for entry in logs if entry["log_level"] == "warning")
    return {copy.name for copy in round_.snapshots if not copy.error}, warnings


@pytest.fixture
def clock_a_year_ahead(monkeypatch):
    """Gives the switch. Requests are still signed with the true time, as for a store that checks none."""

    class Ahead(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) + YEAR

    def jump():
        monkeypatch.setattr("coordinator.core.times.datetime", Ahead)

    return jump


async def test_retention_removes_only_this_clusters_scheduled_copies_with_their_records(rig, ids):
    """Copies under a node's old name are pruned from its disk, and other clusters' copies are not touched."""
    older, newer = (plant(rig, "auto", "n1", ago(hours), ids) for hours in (3, 2))
    plant(rig, "auto", "old-name", ago(4), ids, stores=["local"])
    spared = {
        plant(rig, "auto", "n1", ago(5), ids | {"trigger": "on-demand"}),
        plant(rig, "auto", "n1", ago(6), uid=ids["cluster_uid"]),
    }
    foreign = {
        plant(rig, "auto", "n1", ago(7), ids | {"cluster_uid": "other"}, stores=["s3"]),
        plant(rig, "auto", "n1", ago(8), ids | {"etcd_cluster_id": "other"}, stores=["s3"]),
    }
    async with keeping(rig, 2, etcd_s3_retention=1) as coordinator:
        await coordinator.reconciler.reconcile()
        saved, warnings = await tick(coordinator)
    assert (left(rig, "local"), left(rig, "s3")) == (saved | spared | {newer}, saved | spared | foreign)
    assert not warnings
    assert not any(older in key for key in rig.minio.keys(rig.bucket))
    in_stores, in_records, _ = views(rig)  # The copy without a sidecar has no ConfigMap entry.
    assert in_records == in_stores


async def test_a_store_that_got_no_good_copy_is_not_pruned(rig, ids, proxy):
    old = {plant(rig, "auto", "n1", ago(hours), ids) for hours in (1, 2)}
    proxy.answer(403, "AccessDenied", is_put)
    async with keeping(rig, 1, etcd_s3_endpoint=proxy.endpoint, kube=False) as coordinator:
        stale = await save(coordinator, tick=now() - timedelta(hours=1), name="auto", nodes=["n1"])
        for copy in stale.snapshots:
            copy.quorum = False
        await coordinator.retention.apply_retention(stale)
        assert left(rig, "local") > old
        saved, _ = await tick(coordinator)
    assert (left(rig, "local"), left(rig, "s3")) == (saved, old)


async def test_without_the_right_to_list_uploads_go_on_and_pruning_warns(rig, ids, proxy):
    old = plant(rig, "auto", "n1", ago(1), ids)
    proxy.answer(403, "AccessDenied", when=lambda request: "list-type" in request.query)
    async with keeping(rig, 1, etcd_s3_endpoint=proxy.endpoint, kube=False) as coordinator:
        saved, warnings = await tick(coordinator)
        assert metric(coordinator, "prune_errors_total") == 1
    assert "nothing is pruned" in warnings
    assert "ListObjectsV2" in warnings
    assert (left(rig, "local"), left(rig, "s3")) == (saved, saved | {old})


async def test_a_peers_wrong_clock_and_a_clone_cost_no_good_copy_and_are_reported(rig, ids):
    there = {plant(rig, "auto", "n1", ago(9), ids, stores=["s3"])}
    for hours in (1, 2, 3):
        there.add(plant(rig, "auto", "n2", ago(-8760 - hours), ids, stores=["s3"]))
        there.add(plant(rig, "auto", "c1", ago(hours), ids | {"members": ("c1",)}, stores=["s3"]))
    async with keeping(rig, 2) as coordinator:
        saved, warnings = await tick(coordinator)
        assert metric(coordinator, "retention_warnings") == 2
    assert left(rig, "s3") == there | saved
    assert "3 snapshots dated in the future" in warnings
    assert "copies from c1" in warnings


async def test_our_own_wrong_clock_costs_no_copy_in_s3_and_ends_no_hold(rig, ids, clock_a_year_ahead):
    held, newer = (plant(rig, "auto", "n1", ago(hours), ids) for hours in (2, 1))
    async with keeping(rig, 1, kube=False) as coordinator:
        await coordinator.retention.hold(held, HoldRequest(duration="30d"))
        clock_a_year_ahead()
        saved, warnings = await tick(coordinator)
    assert "dated in the future" in warnings
    async with keeping(rig, 1, kube=False) as fresh:  # It has not heard S3's time yet.
        await fresh.retention.prune(SCHEDULED)
    assert (left(rig, "local"), left(rig, "s3")) == (saved | {held}, saved | {held, newer})


async def test_a_hold_stops_retention_prune_and_delete_until_it_is_released_or_ends(rig, ids):
    forever, brief = (plant(rig, "auto", "n1", ago(hours), ids) for hours in (2, 1))
    async with keeping(rig, 1, kube=False) as coordinator:
        retention = coordinator.retention
        await retention.hold(forever, HoldRequest())
        await retention.hold(brief, HoldRequest(duration="1h"))
        saved, _ = await tick(coordinator)
        for request in (SCHEDULED, PruneRequest(scheduled=True, dry_run=True)):
            assert {copy.action for copy in (await retention.prune(request)).copies} == {"kept"}
        for store in (None, "local", "s3"):
            assert (await retention.delete(forever, store)).refused
        assert left(rig, "local") == left(rig, "s3") == saved | {forever, brief}

        await retention.hold(brief, HoldRequest(duration="1ms"))
        await async_wait_until(lambda: _nothing_holds(retention, brief))
        assert left(rig, "local") == left(rig, "s3") == saved | {forever}
        await retention.release(forever)
        await retention.prune(SCHEDULED)
    assert left(rig, "local") == left(rig, "s3") == saved


async def _nothing_holds(retention, name):
    report = await retention.prune(SCHEDULED)
    return all(copy.action == "removed" for copy in report.copies if copy.name == name)


async def test_a_hold_that_comes_after_the_plan_still_counts(rig, ids, proxy):
    there = [plant(rig, "auto", "n1", ago(hours), ids, stores=["s3"]) for hours in (2, 1)]
    marker = proxy.hold(when=lambda request: "coordinator.deleted" in request.path)
    async with keeping(rig, 1, etcd_s3_endpoint=proxy.endpoint, kube=False) as coordinator:
        pruning = asyncio.create_task(coordinator.retention.prune(SCHEDULED))
        await async_wait_until(lambda: marker.hits)
        await coordinator.retention.hold(there[0], HoldRequest())
        marker.release()
        assert (await pruning).copies[0].reason == "held until released"
    assert left(rig, "s3") == set(there)


async def test_delete_takes_failure_records_along(rig, proxy):
    fault = proxy.answer(403, "AccessDenied", is_put)
    async with keeping(rig, 1, etcd_s3_endpoint=proxy.endpoint) as coordinator:
        name = (await save(coordinator, nodes=["n1"])).snapshots[0].name
        assert len(failure_records(rig)) == 1
        fault.release()
        assert (await coordinator.retention.delete(name)).status == "ok"
        await coordinator.replicator.catch_up()
        assert not rig.kube.records()
        assert_agreement(rig, 0)
        with pytest.raises(NotFoundError):
            await coordinator.retention.delete(name)


@pytest.fixture
def offsite():
    return offsite_store(Policy(1))


async def contents(coordinator):
    stores = coordinator.storage.stores.values()
    return {store.name: [copy.name for copy in await store.list()] for store in stores}


async def refuse(*_):
    raise PermanentError("access denied")


async def test_each_store_is_pruned_by_its_own_policy_and_a_local_hold_covers_them_all(rig, offsite):
    settings = rig.settings(kube=False, etcd_snapshot_retention=3, etcd_s3_retention=2)
    async with coordinator_with(settings, extra=[offsite]) as coordinator:
        held, old, recent, new = [await save_one(coordinator) for _ in range(4)]
        offsite.backend.intercept = refuse
        assert (await coordinator.retention.hold(held, HoldRequest())).status == "partial"
        offsite.backend.intercept = None
        assert (await coordinator.retention.prune(PruneRequest())).status == "ok"
        assert (await coordinator.retention.delete(held, "offsite")).refused
        kept = {"local": [held, old, recent, new], "s3": [held, recent, new], "offsite": [held, new]}
        assert await contents(coordinator) == kept


async def test_hold_release_and_delete_reach_every_store_or_only_the_named_one(rig, offsite):
    async with coordinator_with(rig.settings(kube=False), extra=[offsite]) as coordinator:
        retention, (first, second) = coordinator.retention, [await save_one(coordinator) for _ in range(2)]
        for report in (await retention.hold(first, HoldRequest()), await retention.release(first)):
            assert (report.status, [c.store for c in report.copies]) == ("ok", ["local", "s3", "offsite"])
        await retention.delete(first)
        await retention.delete(second, "s3")
        assert await contents(coordinator) == {"local": [second], "s3": [], "offsite": [second]}


async def test_a_store_without_a_record_kind_gets_no_record_entry_or_failure_record(rig, offsite):
    async with coordinator_with(rig.settings(), extra=[offsite]) as coordinator:
        stored = await save_one(coordinator)
        offsite.backend.intercept = refuse
        failed = await save(coordinator, nodes=["n1"])
        assert (failed.status, failed.catalog) == ("partial", "published")
        assert await reconcile(coordinator) == 0
        assert_agreement(rig, 4)
        assert not failure_records(rig)
        offsite.backend.intercept = None
        report = await coordinator.retention.delete(stored)
        assert (len(report.copies), report.catalog) == (3, "published")
    assert_agreement(rig, 2)


async def test_markers_go_after_seven_days_and_ended_holds_with_their_copy(tmp_path):
    store = LocalStore(tmp_path / "snapshots", "n1")
    for label, hours in {"young": 167, "old": 169}.items():
        await store.notes.put(label, Deletion(time=now() - timedelta(hours=hours)))
    holds = {"gone": now(), "present": now(), "running": now() + timedelta(hours=1), "endless": None}
    for prefix, until in holds.items():
        await store.notes.put(f"{prefix}-n1-1700000000", Hold(until=until))
    store.directory.mkdir()
    (store.directory / "present-n1-1700000000").write_bytes(b"a copy")
    await sweep(store)
    assert (await store.notes.all(Deletion)).keys() == {"young"}
    assert {label.partition("-")[0] for label in await store.notes.all(Hold)} == holds.keys() - {"gone"}


async def test_the_files_of_dead_processes_are_swept_at_start(tmp_path):
    state = tmp_path / "state"
    dead = [
        tmp_path / ".coordinator-spool" / "spool-dead",
        tmp_path / ".metadata" / f"{TEMPORARY_PREFIX}dead",
        state / "rounds" / f"{TEMPORARY_PREFIX}dead",
        state / "pending" / "1-dead.withdrawn",
        state / "pending" / "2-dead.json",
    ]
    foreign = [tmp_path / "snapshots" / "theirs.part", tmp_path / ".metadata" / "theirs-n1-1700000000"]
    for path in dead + foreign:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"{")
        os.utime(path, (0, 0))
    live = [path.with_name(path.name.replace("dead", "live")) for path in dead[:2]]
    intents, name = Intents(state), "on-demand-n1-1700000000"
    settings = {"etcd-snapshot-dir": tmp_path / "snapshots", "state-dir": state, "catalog": "off"}

    with locked(live[0]), locked(live[1]) as descriptor:
        os.write(descriptor, b"{")
        async with intents.begin(Task(round="r", names={"s3": [name]})) as intent:
            await intents.withdraw(name)
            async with serving({**settings, "etcd-snapshot-schedule-cron": "off"}):
                await async_wait_until(lambda: not any(path.exists() for path in dead), "the sweep")
            assert await intent.withdrawn()
    assert all(path.exists() for path in live + foreign)
