"""Writing the ledger: several writers, outages, damage, and its bounds."""

import asyncio
import gzip
import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from coordinator.backends.backend import SmallObject
from coordinator.backends.errors import DeniedError
from coordinator.core.errors import TransientError
from coordinator.core.scheduler import Clock
from coordinator.core.tasks import background
from coordinator.core.times import now
from coordinator.repository import ledger as ledger_module
from coordinator.repository import ledger_objects
from coordinator.repository.ledger_entries import KEPT_MONTHS, Entry
from coordinator.repository.ledger_objects import list_objects
from coordinator.repository.storage import LocalStore, open_storage
from coordinator.retention.sweep import sweep
from tests.support.checks import APPEND_ONLY_POLICY, keys_under_policy
from tests.support.cloud_sites import cloud_store
from tests.support.ledger import PATIENT, in_memory, report_on, writer, written
from tests.support.other_sites import directory_store
from tests.support.services import loaded
from tests.support.waiting import async_wait_until

TIME = datetime(2026, 3, 15, tzinfo=UTC)


async def add(ledger, detail, time=TIME):
    ledger.add(Entry(kind="defrag", detail=detail, time=time))
    await ledger.flush()


async def details(store):
    return sorted(entry["detail"] for entry in await written(store))


async def down(*_):
    raise TransientError("down")


@pytest.mark.parametrize("append_only", [False, True], ids=["plain", "append-only"])
async def test_concurrent_writers_lose_nothing_in_a_real_bucket(minio, s3_proxy, tmp_path, append_only):
    bucket = minio.create_bucket(locked=append_only)
    settings = minio.settings(bucket, "f") | {"etcd-s3-endpoint": s3_proxy.url, "data-dir": tmp_path}
    if append_only:
        settings |= keys_under_policy(minio, bucket, "f", file=APPEND_ONLY_POLICY)
        settings |= {"etcd-s3-append-only": True, "etcd-s3-lock-for": "1d"}
    async with open_storage(loaded(settings)) as storage:

        async def process(node, number):
            ledger = writer(tmp_path / node, storage.s3, node=node)
            for count in range(3):
                await add(ledger, f"{node}-{number}-{count}")

        processes = [(node, number) for node in ("n1", "n2") for number in range(3)]
        await asyncio.gather(*(process(*one) for one in processes))
        assert await details(storage.s3) == [f"{n}-{p}-{count}" for n, p in processes for count in range(3)]
        await sweep(storage.s3)
        await storage.s3.sweep(now() + timedelta(days=1))
        assert await storage.s3.list() == []
    assert len(minio.keys(bucket, "f/.metadata/coordinator.ledger.")) == 2 and not minio.keys(bucket)
    assert {request.method for request in s3_proxy.ledger_requests} == {"GET", "PUT"}


async def test_a_slow_write_that_overwrites_a_later_one_puts_that_back(tmp_path):
    far, reached, go = in_memory(), asyncio.Event(), asyncio.Event()

    async def hold_first_write(operation, _):
        if operation == "put" and not reached.is_set():
            reached.set()
            await go.wait()

    far.backend.intercept = hold_first_write
    slow = writer(tmp_path, far)
    slow.add(Entry(kind="defrag", detail="slow", time=TIME))
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(slow.flush(upkeep=False))
        await reached.wait()
        await add(writer(tmp_path, far), "quick")
        go.set()
    assert await details(far) == ["quick", "slow"]


async def test_a_directory_destination_gets_the_entries(tmp_path):
    (share := tmp_path / "share").mkdir()
    store = directory_store(share)
    await add(writer(tmp_path, store), "one")
    await add(writer(tmp_path, store), "two")
    assert await details(store) == ["one", "two"]


async def test_a_restarted_service_sends_what_a_store_missed_in_an_earlier_month(tmp_path):
    far = in_memory()
    far.backend.intercept = down
    await add(writer(tmp_path, far), "during the outage")
    far.backend.intercept = None
    assert not far.backend.objects
    async with background(writer(tmp_path, far).run("far", serving=True)):
        await async_wait_until(lambda: far.backend.objects)
    assert await details(far) == ["during the outage"]


async def test_a_broken_or_lost_disk_costs_a_remote_nothing(tmp_path):
    far = in_memory()
    await add(writer(tmp_path, far), "before")
    (tmp_path / ".metadata").rename(tmp_path / "lost")
    (tmp_path / ".metadata").write_text("no directory")
    await add(writer(tmp_path, far), "broken")
    (tmp_path / ".metadata").unlink()
    await add(writer(tmp_path, far), "new disk")
    assert await details(far) == ["before", "broken", "new disk"] and len(far.backend.objects) == 1


async def test_a_hanging_store_is_given_up_and_holds_up_no_other(tmp_path):
    hung, far = in_memory("hung"), in_memory()
    hung.backend.intercept = lambda *_: asyncio.Event().wait()
    async with background(add(writer(tmp_path, hung, far), "one")):
        await async_wait_until(lambda: far.backend.objects)
    await add(writer(tmp_path, hung, timeouts=replace(PATIENT, ledger_flush=0.1)), "two")
    assert not hung.backend.objects


async def test_a_later_versions_lines_stay_and_a_damaged_object_is_rebuilt_from_the_disk(tmp_path):
    far = in_memory()
    await add(writer(tmp_path, far), "one")
    [(key, stored)] = far.backend.objects.items()
    later = gzip.decompress(stored.content) + b'{"version":2,"detail":"later"}\n'
    far.backend.objects[key] = replace(stored, content=gzip.compress(later))
    await add(writer(tmp_path, far), "two")
    assert await details(far) == ["later", "one", "two"]
    far.backend.objects[key] = replace(stored, content=stored.content[:-3])
    await add(writer(tmp_path, far), "three")
    loss, *kept = await details(far)
    assert "a damaged object was replaced" in loss and kept == ["one", "three", "two"]


async def test_a_full_object_says_so_once_and_stops_growing(tmp_path, monkeypatch):
    monkeypatch.setattr(ledger_objects, "MAX_BYTES", 500)
    ledger = writer(tmp_path)
    for number in range(12):
        await add(ledger, str(number))
    *kept, last = await written(LocalStore(tmp_path / "snapshots", "n1"))
    assert "is full" in last["detail"] and 2 < len(kept) < 8 and {one["kind"] for one in kept} == {"defrag"}


@pytest.mark.parametrize("append_only", [False, True])
async def test_old_months_are_renewed_and_only_the_oldest_are_let_go(tmp_path, append_only):
    time = TIME
    clock = Clock(lambda: time, asyncio.sleep)
    far = in_memory(clock=clock, append_only=append_only)
    gone_node = writer(tmp_path / "gone", far, node="gone", clock=clock)
    for month in range(KEPT_MONTHS):
        await add(gone_node, "old", TIME - timedelta(days=30.5 * (month + 1)))
    time += timedelta(days=8)
    await add(writer(tmp_path, far, clock=clock), "new", time)
    assert len(await list_objects(far)) == KEPT_MONTHS + append_only
    assert sum(one.modified == time for one in far.backend.objects.values()) == KEPT_MONTHS


def test_an_entry_keeps_no_password_or_signature_of_a_url():
    entry = Entry(kind="restore", detail="from https://me:hunter2@host/a.db?X-Amz-Signature=abc to /x\udcff")
    assert entry.detail == "from https://host/a.db to /x?"


async def test_an_archived_object_is_not_overwritten_and_holds_up_no_other_month(tmp_path, monkeypatch):
    far = in_memory()
    await add(writer(tmp_path, far), "before")
    (tmp_path / ".metadata").rename(tmp_path / "lost")
    [archived], get = far.backend.objects, far.backend.get

    async def get_unless_archived(key, max_size):
        return SmallObject("", b"") if key == archived else await get(key, max_size)

    monkeypatch.setattr(far.backend, "get", get_unless_archived)
    ledger = writer(tmp_path, far)
    await add(ledger, "same month")
    await add(ledger, "next month", TIME + timedelta(days=31))
    assert await details(far) == ["before", "next month"]
    monkeypatch.undo()
    await ledger.flush()
    assert await details(far) == ["before", "next month", "same month"]


@pytest.mark.parametrize("refused", ["get", "put"])
async def test_a_store_that_refuses_keeps_its_entries_is_reported_and_is_asked_seldom(
    tmp_path, monkeypatch, refused
):
    far, reports, pauses, sleep = in_memory(), [], [], asyncio.sleep
    await add(writer(tmp_path, far), "before")
    (tmp_path / ".metadata").rename(tmp_path / "lost")

    async def refuse(operation, _):
        if operation == refused and len(reports) < 10:
            raise DeniedError("refused")

    async def skip_long_pause(seconds):
        if seconds >= 1:
            assert await details_now() == ["before"]
            pauses.append(seconds)
        await sleep(0)

    async def details_now():
        [stored] = far.backend.objects.values()
        return [json.loads(line)["detail"] for line in ledger_objects.lines_of(stored.content)]

    far.backend.intercept = refuse
    monkeypatch.setattr(
        ledger_module, "asyncio", SimpleNamespace(**vars(asyncio) | {"sleep": skip_long_pause})
    )
    ledger = writer(tmp_path, far)
    ledger.add(Entry(kind="defrag", detail="new disk", time=TIME))
    async with background(ledger.run("far", serving=True, report=reports.append)):
        await async_wait_until(lambda: len(reports) > 10)
    assert reports[:11] == ["refused"] * 10 + [""] and sum(pauses) > 4 * 3600
    assert await details(far) == ["before", "new disk"]


async def test_a_machine_without_the_data_directory_gets_none(tmp_path):
    far = in_memory()
    ledger = writer(tmp_path / "unmounted", far)
    (tmp_path / "unmounted").rmdir()
    await add(ledger, "one")
    assert await details(far) == ["one"] and not (tmp_path / "unmounted").exists()


@pytest.mark.providers
async def test_azure_and_gcs_take_the_entries_also_after_the_disk_was_lost(emulator, tmp_path):
    store = cloud_store(emulator.destination(emulator.create_bucket()))
    try:
        await add(writer(tmp_path, store), "one")
        (tmp_path / ".metadata").rename(tmp_path / "lost")
        await add(writer(tmp_path, store), "two")
        report = await report_on(store, until=TIME)
    finally:
        await store.backend.close()
    assert sorted(event.detail for event in report.other) == ["one", "two"] and not report.problems
