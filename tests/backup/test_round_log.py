"""A round that is cut short, or read back after a restart, must not look better than it was."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from coordinator.backup.models import CopyResult, Progress, Round, SaveRequest
from coordinator.backup.round_log import RoundLog, RoundLogEntry
from coordinator.backup.round_manager import RoundManager
from coordinator.core.errors import UnavailableError
from coordinator.core.times import now


def rounds_of(run):
    saver = SimpleNamespace(stores=["local", "s3"])
    runner = AsyncMock(run=run, saver=saver, outcomes=SimpleNamespace(catalog=None))
    return RoundManager(runner, RoundLog(None), observe=lambda _: None, heartbeat=lambda *_: None)


@pytest.mark.parametrize("error", [asyncio.CancelledError, RuntimeError])
async def test_copies_without_an_outcome_count_as_failed(error):
    async def run(live):
        round_ = live.round
        live.admitted.set()
        round_.progress.append(Progress(node="n1", uploaded=0))
        round_.snapshots.append(
            CopyResult(name="a", node="n1", store="local", location="", size=1, created=round_.started)
        )
        raise error

    rounds = rounds_of(run)
    round_ = await rounds.get((await rounds.start(SaveRequest())).id, wait=None)
    assert (round_.status, round_.protects) == ("partial", False)
    assert [copy.store for copy in round_.snapshots if copy.error] == ["s3"]


async def test_a_request_that_is_not_yet_admitted_at_the_stop_is_told_so():
    entered = asyncio.Event()

    async def run(*_):
        entered.set()
        await asyncio.Future()

    rounds = rounds_of(run)
    request = asyncio.create_task(rounds.start(SaveRequest()))
    await entered.wait()
    await rounds.cancel()
    with pytest.raises(UnavailableError):
        await request


async def test_rounds_of_one_second_keep_their_order_over_restarts(tmp_path):
    """The status takes a failure as mended if a good round comes after it."""
    second, ids = now().replace(microsecond=0), [f"round-{number * 7 % 20}" for number in range(20)]
    for run in (ids[:10], ids[10:], []):
        history = RoundLog(tmp_path)
        await history.load()
        for round_id in run:
            await history.add(RoundLogEntry(round=Round(id=round_id, trigger="on-demand", started=second)))
    assert list(history.entries) == ids
