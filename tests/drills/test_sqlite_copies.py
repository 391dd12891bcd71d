"""`verify` and drills on copies of SQLite, whose full check is `pages`."""

import contextlib
import shutil
from pathlib import Path

import pytest

from coordinator.core.errors import UsageError
from tests.support.drills import drill, verify
from tests.support.metrics import metric, samples
from tests.support.services import YEARLY, coordinator_with, run, save
from tests.support.sqlite import KineTable, SqliteHost, query


@pytest.fixture
def host(tmp_path):
    host = SqliteHost(tmp_path)
    with contextlib.closing(KineTable(host.database)):
        yield host


async def saved(settings):
    async with coordinator_with(settings) as coordinator:
        return Path((await save(coordinator)).snapshots[0].location.removeprefix("file://"))


async def test_verify_is_complete_at_pages_and_names_the_datastore(host):
    await saved(host.settings())
    done = run(host.coordinator(etcd_binary="/no/etcd"), "verify", "latest")
    facts = {name: value.strip() for name, _, value in (x.partition(":") for x in done.stdout.splitlines())}
    assert (facts["Result"], facts["Depth"], facts["Datastore"]) == ("good", "pages", "SQLite")
    assert "etcd version" not in facts and "Members" not in facts and not done.stderr


async def test_a_boot_that_is_asked_for_is_refused_whatever_the_file_is_named(host, tmp_path):
    path = await saved(host.settings())
    for snapshot in ("latest", shutil.copy(path, tmp_path / "restored.db")):
        with pytest.raises(UsageError, match="copy of SQLite, which cannot be booted; use --depth pages"):
            await verify(host.settings(), snapshot, "boot")


async def test_a_plain_file_without_a_sidecar_is_not_called_checksummed(host, tmp_path):
    bare = shutil.copy(await saved(host.settings()), tmp_path / "restored.db")
    [shallow], [full] = await verify(host.settings(), bare, "checksum"), await verify(host.settings(), bare)
    assert shallow.result == "inconclusive" and "no checksum" in shallow.detail
    assert (full.result, full.depth) == ("good", "pages") and "no checksum" in full.detail

    (cut := tmp_path / "cut.db").write_bytes(Path(bare).read_bytes()[:10000])
    [short] = await verify(host.settings(), cut, "pages")
    assert short.result == "damaged", short.detail

    query(bare, "DROP TABLE kine")
    [broken] = await verify(host.settings(), bare)
    assert broken.result == "damaged" and "matches its checksum" not in broken.detail


@pytest.mark.parametrize("depth", ["boot", "pages"])
async def test_a_drill_counts_as_complete_without_etcds_programs(host, depth):
    settings = host.settings(drill_schedule_cron=YEARLY, drill_depth=depth, etcd_binary="/no/etcd")
    async with coordinator_with(settings) as coordinator:
        await save(coordinator)
        before = await coordinator.status.current()
        coordinator.metrics.expect_boot_drills()
        # Room for the pages, and not for a temporary etcd.
        await drill(coordinator, free_resources=lambda *_: (150 << 20, 150 << 20))
        status = await coordinator.status.current()
        assert metric(coordinator, "drill_not_booted") == 0
        assert [s.labels["depth"] for s in samples(coordinator, "last_good_drill_timestamp_seconds")] == [
            "pages"
        ]
    assert [r.remedy for r in before.reasons if "drill" in r.text] == [
        "Run 'coordinator verify latest --depth pages'."
    ]
    assert status.last_good_drill and not status.not_booted and not status.stores[0].last_drill.detail
    assert not [reason for reason in status.reasons if "drill" in reason.text.lower()]


async def test_after_a_move_to_etcd_an_old_copy_is_still_complete_at_pages(host, lone_etcd):
    path = await saved(host.settings())
    moved = host.settings(lone_etcd.settings(), etcd_binary="/no/etcd")
    async with coordinator_with(moved) as coordinator:
        assert await drill(coordinator) == [("local", path.name, "pages")]
    [result] = await verify(moved, path.name)
    assert (result.result, result.depth, result.detail, result.stopped_by) == ("good", "pages", "", None)


async def test_the_status_counts_no_drill_of_sqlite_for_etcd(host, lone_etcd):
    await saved(host.settings())
    await verify(host.settings(), "latest")
    async with coordinator_with(host.settings(lone_etcd.settings())) as coordinator:
        await save(coordinator)
        [note] = (r.text for r in (await coordinator.status.current()).reasons if "in a drill" in r.text)
    assert note.endswith("do not count.")
    for copy in host.snapshots.iterdir():
        copy.unlink()

    lone_etcd.stop()  # A machine without state.db is taken for one whose etcd is down.
    async with coordinator_with(host.settings(lone_etcd.settings())) as coordinator:
        status = await coordinator.status.current()
    assert (status.verdict, status.last_good_drill) == ("unknown", None)
    notes = " ".join(reason.text for reason in status.reasons)
    assert "newest copy is of SQLite" in notes and "in a drill" not in notes


async def test_an_older_copy_that_has_lost_its_sidecar_is_read_to_its_pages(host):
    older, newer = await saved(host.settings()), await saved(host.settings())
    (host.snapshots.parent / ".metadata" / older.name).unlink()
    async with coordinator_with(host.settings()) as coordinator:
        assert await drill(coordinator) == [("local", newer.name, "pages"), ("local", older.name, "pages")]
