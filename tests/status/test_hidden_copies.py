"""What is reported when somebody else overwrites or deletes copies in a versioned bucket."""

import re
from dataclasses import replace
from datetime import timedelta

import pytest
from structlog.testing import capture_logs

from coordinator.backends.errors import DeniedError
from coordinator.backends.protection import Lifecycle, Protection
from coordinator.core.timeouts import Timeouts
from coordinator.core.times import now, parse_time
from coordinator.repository.storage import open_storage
from coordinator.retention.models import PruneRequest
from coordinator.status.check.destinations import check_remote
from coordinator.status.hidden_copies import HiddenCopyWatch
from tests.support.machines import age_key
from tests.support.metrics import metric, only_value, samples
from tests.support.services import coordinator_with, loaded, save, serving, unscheduled
from tests.support.versions import mark
from tests.support.waiting import async_wait_until

PATIENT = Timeouts(status=60)
NO_RULES = Protection(versioned=True, lifecycle=Lifecycle())


async def save_rounds(coordinator, count):
    """Save scheduled rounds of one node, and return the names of all copies in S3."""
    for _ in range(count):
        await save(
            coordinator, tick=now() + timedelta(seconds=len(coordinator.rounds.history.entries)), nodes=["n1"]
        )
    mark()
    return [copy.name for copy in await coordinator.storage.s3.list()]


def delete(minio, bucket, *names):
    for name in names:
        for key in (name, f".metadata/{name}"):
            minio.client.delete_object(Bucket=bucket, Key=key)


@pytest.fixture
def bucket(minio):
    return minio.create_bucket(versioned=True)


@pytest.fixture
def settings(etcd, minio, bucket, tmp_path):
    return unscheduled(etcd, tmp_path) | minio.settings(bucket)


async def search(store, protection=NO_RULES):
    """Return how many copies a new search finds, and whether it is sure."""
    watch = HiddenCopyWatch(store)
    await watch.update(await store.list(), protection)
    assert watch.searched
    return watch.found and (watch.found.count, watch.found.sure)


@pytest.mark.endurance
async def test_a_wiped_bucket_is_not_protected_by_new_rounds(settings, minio, bucket):
    settings |= {"etcd-s3-append-only": True}
    async with serving(settings, timeouts=PATIENT) as coordinator:
        await save(coordinator)
        assert (await coordinator.status.current()).verdict == "protected"
        good, keys = [copy.name for copy in await coordinator.storage.s3.list()], minio.keys(bucket)
        mark()
        with capture_logs() as logs:
            for key in keys:
                minio.client.put_object(Bucket=bucket, Key=key, Body=b"ruined")
            for key in keys:
                minio.client.delete_object(Bucket=bucket, Key=key)
            await save(coordinator)
            assert (await coordinator.status.current()).verdict == "at-risk"
            await async_wait_until(lambda: metric(coordinator, "store_hidden_copies", store="s3") == 3)
        assert ["--as-of" in line.get("remedy", "") for line in logs].count(True) == 1

    async with coordinator_with(settings, timeouts=PATIENT) as restarted:
        status, store = await restarted.status.current(), restarted.storage.s3
        assert (status.verdict, status.stores[1].state) == ("at-risk", "hiding")
        [problem] = (reason for reason in status.reasons if reason.level == "problem")
        [row] = (one for one in await check_remote(restarted.settings, store) if one.status == "failed")
        assert row.remedy in problem.remedy and problem.text.endswith(": 3.")
        time = parse_time(re.search(r"--as-of ([^']+)", problem.remedy)[1])
        async with open_storage(loaded(settings), as_of=time) as past:
            assert [copy.name for copy in await past.s3.list() if copy.origin and not copy.damaged] == good

        for key in keys:
            first = min(
                (v for v in minio.versions(bucket, key) if v.get("Size")), key=lambda v: v["LastModified"]
            )
            source = {"Bucket": bucket, "Key": key, "VersionId": first["VersionId"]}
            minio.client.copy_object(Bucket=bucket, Key=key, CopySource=source)
        assert (await restarted.status.current()).verdict == "protected"


@pytest.mark.endurance
async def test_ordinary_removals_are_no_alarm_and_a_finding_ends(
    settings, minio, bucket, monkeypatch, tmp_path
):
    settings |= {"encrypt-to": age_key(tmp_path / "age.key")[1]}
    async with coordinator_with(settings | {"etcd-snapshot-retention": 4}, timeouts=PATIENT) as coordinator:
        store = coordinator.storage.s3
        await save_rounds(coordinator, 5)
        await coordinator.retention.prune(PruneRequest(scheduled=True))
        *_, newest = await save_rounds(coordinator, 0)
        await coordinator.retention.delete(newest)
        minio.client.put_object(Bucket=bucket, Key=(theirs := "k3s-n1-4000000000"), Body=b"k3s's")
        minio.client.put_object(Bucket=bucket, Key=f".metadata/{theirs}", Body=b"{}")
        delete(minio, bucket, theirs)
        oldest, *others = await save_rounds(coordinator, 0)
        assert (len(others), await search(store)) == (2, None)

        delete(minio, bucket, oldest)  # As k3s does with a lower retention.
        assert await search(store) == (1, False)
        [note] = (one for one in (await coordinator.status.current()).reasons if "--as-of" in one.remedy)
        assert note.level == "note"
        await coordinator.store_gauges.measure()
        assert only_value(coordinator, "store_hidden_copies") == 0

        delete(minio, bucket, *others)
        assert await search(store) == (3, True)
        assert await search(store, replace(NO_RULES, lifecycle=Lifecycle(copies=timedelta(0)))) is None
        with monkeypatch.context() as patch:
            patch.setattr("coordinator.status.hidden_copies._SHORTEST_EXPIRY", timedelta(0))
            assert await search(store, Protection(versioned=True)) == (3, False)
        await save_rounds(coordinator, 4)
        assert await search(store) is None


async def test_an_overwrite_is_reported_for_a_week_and_versions_are_listed_seldom(settings, minio, bucket):
    async with coordinator_with(settings | {"etcd-snapshot-retention": 1}) as coordinator:
        store, listings = coordinator.storage.s3, []
        watch, versions = HiddenCopyWatch(store), store.backend.versions
        store.backend.versions = lambda *args: listings.append(args) or versions(*args)
        for _ in range(2):
            oldest, *_ = await save_rounds(coordinator, 1)
            await watch.update(await store.list(), NO_RULES)
        assert (len(listings), watch.found) == (4, None)
        minio.client.put_object(Bucket=bucket, Key=oldest, Body=b"x" * len(minio.read(bucket, oldest)))
        await watch.update(await store.list(), NO_RULES)
        assert watch.found.sure
        store.now = lambda: now() + timedelta(days=8)
        assert await search(store) is None


async def test_a_key_without_version_rights_gets_no_error(settings, monkeypatch):
    def deny(*_):  # MinIO lets any key that may list objects list their versions too.
        raise DeniedError("access denied")

    monkeypatch.setattr("coordinator.backends.s3.backend.list_versions", deny)
    async with coordinator_with(settings, timeouts=PATIENT) as coordinator:
        await save(coordinator)
        status = await coordinator.status.current()
        await coordinator.store_gauges.measure()
        findings = await check_remote(coordinator.settings, coordinator.storage.s3)
        assert status.verdict == "protected" and not any("search" in one.text for one in status.reasons)
        assert [one.status for one in findings if one.check == "versions"] == ["skipped"]
        assert not samples(coordinator, "store_hidden_copies")
