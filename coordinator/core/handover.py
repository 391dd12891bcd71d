"""Lets blocking code in a thread iterate over what the event loop receives, while the loop fetches ahead."""

import asyncio
import concurrent.futures
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, TypeVar

from coordinator.core.threads import in_own_thread

Item = TypeVar("Item")
T = TypeVar("T")

_AHEAD = 8
_END = object()


async def consume_in_thread(items: AsyncIterator[Item], consume: Callable[[Iterator[Item]], T]) -> T:
    """An error of the source is raised in the thread, where it would have given the next item."""
    loop, queue = asyncio.get_running_loop(), asyncio.Queue[Any](_AHEAD)
    interrupted = False

    async def fill() -> None:
        try:
            async for item in items:
                await queue.put(item)
        except Exception as error:
            await queue.put(error)
        else:
            await queue.put(_END)

    def arriving() -> Iterator[Item]:
        while not interrupted:
            item = asyncio.run_coroutine_threadsafe(queue.get(), loop).result()
            if item is _END:
                return
            if isinstance(item, Exception):
                raise item
            yield item
        raise concurrent.futures.CancelledError

    def interrupt() -> None:
        nonlocal interrupted
        interrupted = True
        if queue.empty():
            queue.put_nowait(concurrent.futures.CancelledError())

    filler = asyncio.create_task(fill())
    try:
        return await in_own_thread(lambda: consume(arriving()), interrupt=interrupt)
    finally:
        filler.cancel()
        await asyncio.wait([filler])
