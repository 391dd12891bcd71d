"""Scheduled drills: which copies they pick, how deep they go, and what follows from their results.

A drill that was meant to boot a copy and could not shows in the status and in a metric.
"""

import asyncio
import os
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from coordinator.core.memory import spare_memory
from coordinator.core.scheduler import Clock
from coordinator.core.times import now
from coordinator.drills import choice
from coordinator.drills.child_process import verify_in_subprocess
from coordinator.drills.service import stagger
from coordinator.repository.note_types import Drill, NotBooted, last_not_booted
from coordinator.repository.notes import list_with_notes
from coordinator.retention.models import PruneRequest
from coordinator.rig import binaries
from tests.support.drills import (
    DAMAGE,
    damage,
    drill,
    drills_in_this_process,
    events,
    save_one,
    shown,
    verify,
)
from tests.support.hosts import write
from tests.support.metrics import metric
from tests.support.retention import left
from tests.support.services import coordinator_on, coordinator_with, local_only, run, save, serving
from tests.support.stores import offsite_store
from tests.support.waiting import async_wait_until, wait_until

MIB = 1 << 20


@pytest.fixture
def without_etcd(rig, tmp_path):
    return rig.settings(etcd_binary=tmp_path / "absent")


@pytest.mark.endurance
async def test_the_service_boots_the_newest_copy_on_schedule_in_a_low_priority_process(rig, monkeypatch):
    async with coordinator_with(rig.settings(etcd_snapshot_compress=True)) as coordinator:
        older, newest = await save_one(coordinator), await save_one(coordinator)
    children, start = [], asyncio.create_subprocess_exec

    async def watched(*command, **options):
        children.append(await start(*command, **options))
        return children[-1]

    monkeypatch.setattr(asyncio, "create_subprocess_exec", watched)
    monkeypatch.setattr(choice, "next_in_rotation", lambda _: None)
    monkeypatch.setenv("COORDINATOR_ETCD_S3_SECRET_KEY", rig.minio.secret_key)
    async with serving(rig.settings(drill_schedule_cron="@every 1s")) as coordinator:
        pid = (await async_wait_until(lambda: children, "a drill"))[0].pid
        process = Path(f"/proc/{pid}")
        await async_wait_until(lambda: (process / "oom_score_adj").read_text() == "1000\n", "it to yield")
        assert os.getpriority(os.PRIO_PROCESS, pid) == 19
        assert os.getsid(pid) == os.getsid(0)  # Or the kernel would not weigh its niceness against ours.
        for part in ("cmdline", "environ"):
            assert rig.minio.secret_key.encode() not in (process / part).read_bytes()
        await async_wait_until(lambda: metric(coordinator, "drills_total"), "its result", 200)
        [event, *_] = await async_wait_until(lambda: events(rig, "ETCDSnapshotVerified"), "its Event")
    assert f"{newest} was good at depth boot" in event["message"]
    assert shown(rig, "s3", newest)["proven-depth"] == "boot"
    assert "drill-result" not in shown(rig, "s3", older)
    assert all(child.returncode is not None for child in children)
    await async_wait_until(lambda: not list((rig.scratch / "n1/state/drills").glob("*")), "a clean directory")


async def test_a_drill_whose_process_is_killed_blames_no_copy(rig, monkeypatch):
    start = asyncio.create_subprocess_exec

    async def killed(*command, **options):
        (child := await start(*command, **options)).kill()
        return child

    async with coordinator_with(rig.settings(s3=False)) as coordinator:
        name = await save_one(coordinator)
        monkeypatch.setattr(asyncio, "create_subprocess_exec", killed)
        await drill(coordinator, verify=verify_in_subprocess)
    record = shown(rig, "local", name)
    assert (record["drill-result"], record["ready"]) == ("inconclusive", True)
    assert "code -9" in events(rig, "ETCDSnapshotVerifyFailed")[0]["message"]


@pytest.mark.endurance
async def test_nodes_take_turns_and_each_drills_its_own_copies(rig, without_etcd):
    async with coordinator_with(without_etcd) as coordinator:
        saved = {node: await save_one(coordinator, node) for node in ("n1", "n2", "n3")}
    waits = []
    clock = Clock(now, sleep=lambda seconds: asyncio.sleep(0, waits.append(seconds)))
    for instance in rig.node_instances(etcd_binary=without_etcd["etcd-binary"], drill_schedule_cron="@daily"):
        async with coordinator_with(instance.settings) as coordinator:
            drills = drills_in_this_process(coordinator, jobs := [], clock=clock)
            await drills.on_tick(coordinator.settings.drill_schedule, now())
        assert [name for store, name, _ in jobs if store == "s3"] == [saved[instance.settings["node-name"]]]
    assert waits[0] == 0 < waits[1] < waits[2] <= 2400
    assert [stagger(node, list(saved), 86400) for node in saved] == [0, 1200, 2400]
    assert [stagger(node, list(saved), 60) for node in saved] == [0, 20, 40]


@pytest.mark.endurance
async def test_older_copies_are_read_in_rotation_and_without_etcd_the_newest_stops_at_pages(
    rig, without_etcd
):
    jobs = []
    async with coordinator_with(without_etcd) as coordinator:
        *older, newest = [await save_one(coordinator) for _ in range(3)]
        for day in (1, 2, 3):
            clock = Clock(lambda day=day: now() + timedelta(days=day), asyncio.sleep)
            jobs += await drill(coordinator, clock=clock)
    read = {
        kind: [n for store, n, depth in jobs if (store, depth) == (kind, "checksum")]
        for kind in ("s3", "local")
    }
    assert read == {"s3": [*older, older[0]], "local": [*older, newest]}
    record = shown(rig, "s3", newest)
    assert (record["drill-result"], record["drill-depth"]) == ("good", "pages")
    assert "stopped at pages" in record["drill-detail"]
    assert "install etcd" in record["drill-detail"]


async def test_the_newest_copy_is_drilled_in_every_shared_store(without_etcd):
    offsite = offsite_store()
    async with coordinator_with(without_etcd, extra=[offsite]) as coordinator:
        await save_one(coordinator)
        await drill(coordinator)
        stores = coordinator.storage.stores.values()
        drills = {copy.store: copy.drill for store in stores for copy in await list_with_notes(store)}
    depths = {store: (found.result, found.depth) for store, found in drills.items()}
    assert depths == {"local": ("good", "checksum"), "s3": ("good", "pages"), "offsite": ("good", "pages")}


async def test_a_drill_steps_down_for_disk_or_memory_and_says_so(rig):
    async with coordinator_with(rig.settings(s3=False)) as coordinator:
        name = await save_one(coordinator)
        for disk, memory, depth, lacking in (
            (150, 9999, "pages", "of disk, and 150 MiB are free"),
            (9999, 200, "pages", "of memory, and 200 MiB are free"),
            (-5, 9999, "checksum", "of disk, and 0 MiB are free"),
            (9999, 50, "checksum", "of memory, and 50 MiB are free"),
        ):
            jobs = await drill(coordinator, free_resources=lambda *_, free=(disk * MIB, memory * MIB): free)
            record = shown(rig, "local", name)
            assert (record["drill-result"], record["drill-depth"], jobs.pop()[2]) == ("good", depth, depth)
            assert record["drill-detail"].startswith(f"stepped down to {depth}")
            assert lacking in record["drill-detail"]


def test_spare_memory_is_the_tightest_of_the_machine_and_its_cgroups(tmp_path):
    write(tmp_path / "proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 4000 kB\n")
    write(tmp_path / "proc/self/cgroup", "0::/pod/container\n")
    write(tmp_path / "sys/fs/cgroup/pod/container/memory.max", "max\n")
    assert spare_memory(tmp_path) == 4000 << 10
    for name, text in {"max": "1000", "current": "900", "stat": "anon 600\ninactive_file 300"}.items():
        write(tmp_path / f"sys/fs/cgroup/pod/memory.{name}", text)
    assert spare_memory(tmp_path) == 400


@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.endurance
async def test_a_damaged_copy_is_not_ready_and_displaces_no_good_one(rig, without_etcd, monkeypatch, how):
    # Or the good local copy could stay merely because it was drilled.
    monkeypatch.setattr(choice, "next_in_rotation", lambda _: None)
    async with coordinator_with(without_etcd | {"etcd-snapshot-retention": 1}) as coordinator:
        _, good, bad = [await save_one(coordinator) for _ in range(3)]
        damage(rig, bad, how)
        await drill(coordinator)
        await coordinator.retention.prune(PruneRequest())
        await coordinator.reconciler.reconcile()
        assert await coordinator.reconciler.reconcile() == 0
    for store in ("local", "s3"):
        assert left(rig, store) == {good, bad}
        assert (shown(rig, store, bad)["ready"], shown(rig, store, good)["ready"]) == (False, True)
    assert shown(rig, "s3", good)["proven-depth"] == "pages"
    assert len(events(rig, "ETCDSnapshotVerifyFailed")) == 2


@pytest.mark.endurance
async def test_the_newest_drilled_round_stays_until_a_newer_one_has_passed(rig, without_etcd):
    async with coordinator_with(without_etcd | {"etcd-snapshot-retention": 1}) as coordinator:
        drilled = await save_one(coordinator)
        await drill(coordinator)
        _, newest = await save_one(coordinator), await save_one(coordinator)
        await coordinator.retention.prune(PruneRequest())
        assert left(rig, "s3") == {drilled, newest}
        await drill(coordinator)
        await coordinator.retention.prune(PruneRequest())
    assert left(rig, "s3") == {newest}
    assert not [key for key in rig.minio.keys(rig.bucket) if drilled in key]


def not_booted(coordinator, cause):
    return metric(coordinator, "drill_not_booted", cause=cause)


@pytest.fixture
def settings(etcd, tmp_path):
    """For a host that has no etcd program."""
    return local_only(etcd, tmp_path) | {"state-dir": tmp_path / "state", "etcd-binary": tmp_path / "absent"}


def said(status, level):
    return " ".join(f"{reason.text} {reason.remedy}" for reason in status.reasons if reason.level == level)


async def test_a_missing_etcd_is_reported_across_restarts_until_a_copy_has_booted(settings):
    async with coordinator_with(settings) as coordinator:
        await save(coordinator)
        assert (await coordinator.status.current()).verdict == "protected"
        await drill(coordinator)
    async with serving(settings) as coordinator:
        await async_wait_until(lambda: not_booted(coordinator, "program") == 1, "the metric")
        status = await coordinator.status.current()
        assert status.verdict == "protected"
        assert [(one.node, one.cause) for one in status.not_booted] == [("n1", "program")]
        assert "is not a program; install etcd 3." in said(status, "note")

        await verify(settings | {"etcd-binary": binaries.find("etcd")}, "latest")
        status = await coordinator.status.current()
        assert (status.verdict, status.not_booted) == ("protected", [])


async def test_too_little_memory_is_reported_until_a_drill_boots(settings):
    async with coordinator_with(settings | {"etcd-binary": binaries.find("etcd")}) as coordinator:
        coordinator.metrics.expect_boot_drills()
        await save(coordinator)
        await drill(coordinator, free_resources=lambda *_: (9999 << 20, 200 << 20))
        assert (not_booted(coordinator, "resources"), not_booted(coordinator, "program")) == (1, 0)
        assert "of memory, and 200 MiB are free" in said(await coordinator.status.current(), "note")
        await drill(coordinator)
        assert not_booted(coordinator, "resources") == 0
        assert (await coordinator.status.current()).not_booted == []


async def test_verify_on_a_machine_without_etcd_reports_nothing(settings):
    async with coordinator_with(settings) as coordinator:
        await save(coordinator)
        assert [outcome.depth for outcome in await verify(settings, "latest")] == ["pages"]
        assert (await coordinator.status.current()).not_booted == []


async def test_drill_depth_pages_accepts_it_and_the_status_still_says_so(settings):
    async with coordinator_with(settings) as coordinator:
        await save(coordinator)
        await drill(coordinator)
    async with serving(
        settings | {"drill-depth": "pages", "etcd-binary": binaries.find("etcd")}
    ) as coordinator:
        await drill(coordinator)
        status = await coordinator.status.current()
        assert (status.verdict, status.last_good_drill, status.not_booted) == ("protected", None, [])
        assert not_booted(coordinator, "program") == 0
        assert "do not boot it, because drill-depth is pages" in said(status, "note")


def test_a_later_check_of_the_checksum_hides_nothing_and_an_earlier_boot_clears_nothing():
    def on(day, **facts):
        return Drill(result="good", time=datetime(2026, 1, day, tzinfo=UTC), **facts)

    stopped = NotBooted(time=on(2).time, node="n1", cause="program", detail="")
    note = on(3, depth="checksum").after(on(2, depth="pages", not_booted=stopped).after(on(1, depth="boot")))
    assert last_not_booted([note]) == stopped
    other = on(5, depth="checksum").after(on(4, depth="boot").after(None))
    assert last_not_booted([note, other]) is None


@pytest.mark.endurance
def test_the_page_the_command_and_the_api_of_a_host_without_etcd_give_the_remedy(etcd, tmp_path):
    instance = coordinator_on(
        etcd, tmp_path, etcd_binary=tmp_path / "absent", drill_schedule_cron="@every 1s"
    )
    with instance:
        assert instance.post().status == 201
        wait_until(lambda: instance.get("/v1/status").json()["not_booted"], "a drill", 200)
        command = run(instance, "status")
        for text in (command.stdout, instance.get("/").text):
            assert "could not boot a copy" in text and "install etcd 3." in text
