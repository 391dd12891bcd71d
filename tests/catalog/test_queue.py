"""The catalog's queue merges, retries and flushes its items, and never blocks."""

import asyncio

import pytest

from coordinator.catalog.queue import CAPACITY, Sync, WorkQueue, merged
from coordinator.core.backoff import Backoff
from coordinator.core.errors import TransientError
from coordinator.core.tasks import background
from tests.support.waiting import async_wait_until


def sync(name, *records, store="s3"):
    return Sync(store, name, frozenset(records))


def quick_queue(perform):
    return WorkQueue(perform, pytest.fail, backoff=Backoff(0.001, 1))


async def test_items_with_one_key_merge_and_never_overlap():
    done, go = [], asyncio.Event()

    async def perform(work):
        done.append(work)
        await go.wait()

    queue = quick_queue(perform)
    async with background(queue.run()):
        receipts = [queue.put(sync("a", "1"))]
        await async_wait_until(lambda: done)
        receipts += [queue.put(sync("a", "2")), queue.put(sync("a", "3")), queue.put(sync("b"))]
        await async_wait_until(lambda: sync("b") in done)
        assert len(done) == 2
        go.set()
        assert await asyncio.gather(*receipts) == [True] * 4
    assert done == [sync("a", "1"), sync("b"), sync("a", "2", "3")]


async def test_a_failed_item_says_so_at_once_and_is_retried_until_it_works():
    attempts = []

    async def perform(work):
        attempts.append(work)
        if len(attempts) < 4:
            raise TransientError("down")

    queue = quick_queue(perform)
    async with background(queue.run()):
        assert await queue.put(sync("a")) is False
        await async_wait_until(lambda: queue.depth == 0)
    assert attempts == [sync("a")] * 4


async def test_a_stuck_store_holds_up_no_other():
    async def perform(work):
        if work.store == "s3":
            await asyncio.Event().wait()

    queue = quick_queue(perform)
    async with background(queue.run()):
        for number in range(50):
            queue.put(sync(str(number)))
        assert await asyncio.wait_for(queue.put(sync("a", store="local")), 20)


async def test_overflow_never_blocks_and_asks_for_a_reconcile():
    overflowed = asyncio.Event()
    queue = WorkQueue(None, overflowed.set)
    receipts = [queue.put(sync(str(number))) for number in range(CAPACITY + 1)]
    assert overflowed.is_set()
    assert [receipt.result() for receipt in receipts if receipt.done()] == [False]


async def test_flush_hurries_what_is_delayed_and_ends_despite_failures():
    done = []

    async def perform(work):
        if work.name == "bad":
            raise TransientError("down")
        done.append(work.name)

    queue = quick_queue(perform)
    async with background(queue.run()):
        queue.put(sync("late"), delay=3600)
        queue.put(sync("bad"))
        await asyncio.wait_for(queue.flush(), 20)
    assert done == ["late"]


def test_only_a_removal_ends_the_belief_in_a_copy_that_was_just_stored():
    stored, removed = Sync("s3", "a", just_stored="the copy"), Sync("s3", "a", removed=True)
    assert merged(stored, sync("a")).just_stored == merged(removed, stored).just_stored == "the copy"
    assert merged(stored, removed).just_stored is None
    assert merged(stored, merged(removed, sync("a"))).just_stored is None
