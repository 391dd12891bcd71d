"""A third, shared store has its own retention, obeys holds and deletes, and stays out of the catalog."""

import pytest

from coordinator.backends.memory import MemoryBackend
from coordinator.config.repositories import Policy, RepositoryConfig
from coordinator.core.errors import PermanentError
from coordinator.repository.repository import Repository
from coordinator.retention.models import HoldRequest, PruneRequest
from tests.support.catalog import assert_agreement, failure_records
from tests.support.inprocess import coordinator_with, save
from tests.support.interleaving import reconcile


@pytest.fixture
def offsite():
    return Repository(MemoryBackend(), RepositoryConfig("offsite", Policy(1)))


async def save_one(coordinator):
    return (await save(coordinator, nodes=["n1"])).snapshots[0].name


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
