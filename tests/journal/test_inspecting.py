"""What `history` and `undelete` make of a journal that has stopped, or has a damaged segment."""

from datetime import timedelta

import pytest

from coordinator.core.errors import DamagedError
from coordinator.core.timeouts import Timeouts
from coordinator.core.times import now
from coordinator.objects.inspector import Inspector
from coordinator.objects.selection import Selection
from coordinator.restore.config import RestoreConfig
from tests.support.drills import save_one
from tests.support.inprocess import coordinator_with
from tests.support.waiting import async_wait_until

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
