"""The job that sets the metrics from the stores, when it runs during a round or as the service stops."""

import asyncio

import pytest

from coordinator.app.maintenance import StoreMeter
from coordinator.core.errors import TransientError
from coordinator.core.tasks import repeat
from coordinator.core.timeouts import Timeouts
from tests.support.corruption import raise_alarm
from tests.support.faults import metric
from tests.support.inprocess import coordinator_with, save
from tests.support.interleaving import Gate
from tests.support.services import coordinator_on


async def measured_success(coordinator):
    meter = StoreMeter(
        coordinator.rosters, coordinator.rounds.doubts, coordinator.metrics, coordinator.supervisor
    )
    assert await meter.measure(coordinator.storage.local)
    assert metric(coordinator, "copies") == 1
    return metric(coordinator, "last_success_timestamp_seconds")


@pytest.mark.parametrize("corrupt", [True, False], ids=["corrupt", "healthy"])
async def test_a_listed_copy_is_a_success_only_once_its_comparison_has_cleared_it(
    make_etcd, tmp_path, corrupt
):
    etcd = make_etcd(size=1)
    if corrupt:
        raise_alarm(etcd, "CORRUPT", "n1")
    async with coordinator_with(coordinator_on(etcd, tmp_path).settings) as coordinator:
        comparing = Gate(coordinator.rounds.members, "judge")
        marking = Gate(coordinator.rounds.notes, "flush")
        saving = asyncio.create_task(save(coordinator))
        await comparing.reached()
        seen = [await measured_success(coordinator)]
        comparing.open()
        await marking.reached()
        seen.append(await measured_success(coordinator))
        marking.open()
        [copy] = (await saving).snapshots
        seen.append(await measured_success(coordinator))
    cleared = 0 if corrupt else copy.created.timestamp()
    assert seen == [0, cleared, cleared]


async def test_a_suspect_copy_whose_note_is_refused_is_no_success(make_etcd, tmp_path, monkeypatch):
    async def refuse(*_):
        raise TransientError("refused")

    etcd = make_etcd(size=1)
    raise_alarm(etcd, "CORRUPT", "n1")
    async with coordinator_with(coordinator_on(etcd, tmp_path).settings) as coordinator:
        monkeypatch.setattr(coordinator.rounds.notes, "flush", refuse)
        await save(coordinator)
        assert await measured_success(coordinator) == 0


async def test_a_periodic_job_that_is_woken_as_it_is_cancelled_ends():
    class Wake(asyncio.Event):
        async def wait(self):
            waiting.set()
            return await super().wait()

    async def job():
        return True

    for turns in range(4):  # Of the event loop, between the two.
        wake, waiting = Wake(), asyncio.Event()
        repeating = asyncio.create_task(repeat(job, 3600, wake, Timeouts(first_retry=0)))
        await waiting.wait()
        wake.set()
        for _ in range(turns):
            await asyncio.sleep(0)
        repeating.cancel()
        await asyncio.wait([repeating], timeout=5)
        assert repeating.cancelled(), f"still running, after {turns} turns"
