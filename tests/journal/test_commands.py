"""The journal as an operator sees it: `restore`, `ls`, its drill, `history` and `undelete`."""

import asyncio
import json
import os
import re
from datetime import timedelta, timezone
from pathlib import Path

import pytest

from coordinator.core.errors import DamagedError
from coordinator.core.timeouts import Timeouts
from coordinator.core.times import now
from coordinator.journal.frames import make_frame
from coordinator.journal.models import JOURNAL_DRILL_LABEL, JournalDrill
from coordinator.journal.segment_store import SegmentStore
from coordinator.objects.inspector import Inspector
from coordinator.objects.selection import Selection
from coordinator.restore.config import RestoreConfig
from tests.journal.helpers import state_of
from tests.support.drills import drills_in_this_process, save_one
from tests.support.metrics import metric
from tests.support.services import coordinator_with
from tests.support.waiting import async_wait_until


@pytest.mark.endurance
def test_the_moment_before_a_mistake_comes_back_as_an_ordinary_snapshot(site):
    async def story():
        async with site.journaling() as coordinator:
            good = await site.write(coordinator, b"/precious", b"1")

            async def open_window():
                window = await site.caught_up(coordinator)
                return window.start < window.end and window

            before = (await async_wait_until(open_window)).end
            site.live.delete(b"/", b"0")
            return good, before, await site.caught_up(coordinator)

    def revision_at(*point):
        done = site.run("restore", *point, "--to", site.new_file(), "-o", "json")
        return json.loads(done.stdout)["snapshot"]["revision"]

    good, before, window = asyncio.run(story())
    elsewhere = before.astimezone(timezone(timedelta(hours=-7))).isoformat()
    site.run("restore", "--at-time", elsewhere, "--to", file := site.new_file())
    assert state_of(file) == site.live.state(good) != site.live.state()
    assert revision_at("--at-time", "now") == good + 1
    one_of_two = ("--to-data-dir", site.new_file(), "--name=a", "--initial-cluster=a=http://a:1,b=http://b:1")
    assert f"--at-revision {good}" in site.run("restore", "--at-time", elsewhere, *one_of_two, code=2).stderr

    for point in (
        ("--at-time", "10 minutes ago"),
        ("--at-time", "2999-01-01T00:00:00Z"),
        ("--at-revision", 99),
    ):
        refusal = site.run("restore", *point, "--to", file := site.new_file(), code=2).stderr
        assert not file.exists()
        [nearest] = re.findall(r"(--at-\w+)\s+(\S+)", refusal)
        assert revision_at(*nearest) in ({good - 1, good} if "ago" in str(point) else {good + 1})

    listing = site.run("ls", "-o", "wide").stdout
    assert re.search(rf"{good - 1}-{good + 1}\s+{window.bases[0].name}", listing)
    assert re.search(r"Journal: lag \d+\.\d s", listing)


@pytest.mark.etcd_versions
@pytest.mark.endurance
async def test_heavy_churn_gives_a_file_of_the_size_of_what_is_live(site):
    async with site.journaling() as coordinator:
        site.live.put(b"/leased", b"1", site.live.grant(700))
        for _ in range(40):
            site.live.put(b"/churn", os.urandom(200_000))
        site.live.delete(b"/first")
        await site.caught_up(coordinator)
    file = Path((await site.restore(bump=True)).path)
    assert file.stat().st_size < 1_000_000  # Of 8 MB.
    assert state_of(file) == site.live.state()


@pytest.mark.etcd_versions
async def test_the_drill_compares_hashes_and_fails_on_a_wrong_journal(site):
    async with site.journaling() as coordinator:
        site.live.compact(await site.write(coordinator, b"/a"))
        last = await site.write(coordinator, b"/b", b"right")

    async with coordinator_with(site.settings()) as coordinator:
        store = SegmentStore(coordinator.storage.journal_store)

        async def drill():
            await drills_in_this_process(coordinator, []).drill_journal()
            found = await store.repository.notes.get(JournalDrill, JOURNAL_DRILL_LABEL)
            return f"{found.result} at {found.depth}: {found.detail}"

        assert await drill() == f"good at boot: HashKV at revision {last} equals the live member's"
        [segment] = [s for s in await store.segments() if s.after < last <= s.last]
        [frame] = [frame for frame in await store.read(segment) if frame.span.after < frame.span.last]
        [revision], _ = frame.open([])
        forged = revision._replace(events=[(False, revision.events[0][1].replace(b"right", b"wrong"))])
        digests = frame.digest_before, frame.digest_last
        site.overwrite(site.key_holding(last), make_frame(segment, digests, [forged], {}, []).raw)
        assert re.match("damaged at boot: .* the restored HashKV is", await drill())
        site.overwrite(site.key_holding(last), b"rot")
        assert (await drill()).startswith("damaged at checksum")
        assert metric(coordinator, "journal_drills_total", result="damaged") == 2


KEY = b"/registry/secrets/shop/x"
SECRET = Selection.of("shop", ["secret/x"], need_names=True)


def inspector(coordinator):
    settings = coordinator.settings
    return Inspector(settings, coordinator.storage.stores, RestoreConfig.of(settings), coordinator.timeouts)


async def undeleted(coordinator):
    asked = inspector(coordinator)
    [version] = (await asked.to_undelete(SECRET, None, await asked.at_rest())).values()
    return version.value


async def test_a_journal_that_stopped_before_the_latest_snapshot_is_not_trusted(site):
    async with site.journaling() as coordinator:
        site.live.put(KEY, b"old")
        site.live.delete(KEY)
        await site.caught_up(coordinator)
    stopped = now()
    await async_wait_until(lambda: now() - stopped > timedelta(seconds=1.2), "a later second")
    async with coordinator_with(
        site.settings(journal=False), timeouts=Timeouts(journal_stopped=0)
    ) as coordinator:
        site.live.put(KEY, b"rotated")
        await save_one(coordinator)
        site.live.delete(KEY)
        assert await undeleted(coordinator) == b"rotated"


async def test_a_damaged_segment_hides_nothing_beyond_the_next_snapshot(site):
    async with site.journaling() as coordinator:
        hit = await site.write(coordinator, b"/hit")
        await site.write(coordinator, KEY, b"first")
        site.overwrite(site.key_holding(hit), b"rot")
        with pytest.raises(DamagedError):
            await inspector(coordinator).history(SECRET, None)

        await save_one(coordinator)
        site.live.put(KEY, b"second")
        site.live.delete(KEY)
        await site.caught_up(coordinator)
        assert (await inspector(coordinator).history(SECRET, None))[-1].change == "deleted"
        assert await undeleted(coordinator) == b"second"
