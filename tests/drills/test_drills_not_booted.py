"""A drill that was meant to boot a copy and could not shows in the status and in a metric."""

from datetime import UTC, datetime

import pytest

from coordinator.repository.note_types import Drill, NotBooted, last_not_booted
from coordinator.rig import binaries
from tests.support.drills import drill, verify
from tests.support.faults import metric, serving
from tests.support.inprocess import coordinator_with, save
from tests.support.services import coordinator_on
from tests.support.waiting import async_wait_until, wait_until

PROGRAM, RESOURCES = (f'drill_not_booted{{cause="{cause}"}}' for cause in ("program", "resources"))


@pytest.fixture
def settings(etcd, tmp_path):
    """For a host that has no etcd program."""
    places = {"etcd-snapshot-dir": tmp_path / "snapshots", "state-dir": tmp_path / "state"}
    return etcd.settings() | places | {"node-name": "n1", "etcd-binary": tmp_path / "absent"}


def said(status, level):
    return " ".join(f"{reason.text} {reason.remedy}" for reason in status.reasons if reason.level == level)


async def test_a_missing_etcd_is_reported_across_restarts_until_a_copy_has_booted(settings):
    async with coordinator_with(settings) as coordinator:
        await save(coordinator)
        assert (await coordinator.status.current()).verdict == "protected"
        await drill(coordinator)
    async with serving(settings) as coordinator:
        await async_wait_until(lambda: metric(coordinator, PROGRAM) == 1, "the metric")
        status = await coordinator.status.current()
        assert (status.verdict, [(one.node, one.cause) for one in status.not_booted]) == (
            "protected",
            [("n1", "program")],
        )
        assert "is not a program; install etcd 3." in said(status, "note")

        await verify(settings | {"etcd-binary": binaries.find("etcd")}, "latest")
        status = await coordinator.status.current()
        assert (status.verdict, status.not_booted) == ("protected", [])


async def test_too_little_memory_is_reported_until_a_drill_boots(settings):
    async with coordinator_with(settings | {"etcd-binary": binaries.find("etcd")}) as coordinator:
        coordinator.metrics.expect_boot_drills()
        await save(coordinator)
        await drill(coordinator, free_resources=lambda *_: (9999 << 20, 200 << 20))
        assert (metric(coordinator, RESOURCES), metric(coordinator, PROGRAM)) == (1, 0)
        assert "of memory, and 200 MiB are free" in said(await coordinator.status.current(), "note")
        await drill(coordinator)
        assert (metric(coordinator, RESOURCES), (await coordinator.status.current()).not_booted) == (0, [])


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
        assert (status.verdict, status.last_good_drill, metric(coordinator, PROGRAM)) == (
            "protected",
            None,
            0,
        )
        assert status.not_booted == []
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
        command = instance.run("status")
        assert command.returncode == 0, command.stdout
        for text in (command.stdout, instance.get("/").text):
            assert "could not boot a copy" in text and "install etcd 3." in text
