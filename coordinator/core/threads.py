"""Blocking work that is never left running behind a cancelled task."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_RELAY_DEPTH = 4
_this_thread = threading.local()


async def in_thread(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Like `asyncio.to_thread`, but a cancelled caller waits, so it may then close what the work used.

    It has no deadline. Work in the snapshot directory or the state directory belongs in `stores.disks`.
    """
    future = asyncio.get_running_loop().run_in_executor(None, lambda: work(*args, **kwargs))
    return await _outlast_cancellation(future, None)


@contextlib.asynccontextmanager
async def entered_in_thread(make: Callable[[], AbstractContextManager[T]]) -> AsyncIterator[T]:
    """`with make()`, where opening and closing block. A cancellation at any point leaks nothing."""
    stack = contextlib.ExitStack()
    try:
        yield await in_thread(lambda: stack.enter_context(make()))
    finally:
        await in_thread(stack.close)


async def in_own_thread(work: Callable[[], T], *, interrupt: Callable[[], object]) -> T:
    """Run long work outside the small shared pool. On cancellation, `interrupt` must make it end."""
    interrupted = threading.Event()
    pool = ThreadPoolExecutor(1, initializer=setattr, initargs=(_this_thread, "interrupted", interrupted))

    def stop() -> None:
        interrupted.set()
        interrupt()

    try:
        future = asyncio.get_running_loop().run_in_executor(pool, work)
        return await _outlast_cancellation(future, stop)
    finally:
        pool.shutdown(wait=False)


def is_interrupted() -> bool:
    """Whether this thread runs work for `in_own_thread` whose caller was cancelled."""
    return hasattr(_this_thread, "interrupted") and bool(_this_thread.interrupted.is_set())


async def _outlast_cancellation(future: asyncio.Future[T], interrupt: Callable[[], object] | None) -> T:
    try:
        await asyncio.wait([future])
    except asyncio.CancelledError:
        if interrupt:
            interrupt()
        while not future.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([future])
        future.exception()  # Retrieved, or asyncio would log it as forgotten.
        raise
    return future.result()


class Relay:
    """Blocking. Passes data on in a second thread, in order, so that two stages of a pipeline overlap."""

    def __init__(self, write: Callable[[bytes], None]) -> None:
        self._write = write
        self._pool = ThreadPoolExecutor(1)
        self._pending: deque[Future[None]] = deque()

    def write(self, data: bytes) -> None:
        self._pending.append(
            self._pool.submit(self._step, self._pending[-1] if self._pending else None, data)
        )
        if len(self._pending) > _RELAY_DEPTH:
            self._pending.popleft().result()

    def _step(self, previous: Future[None] | None, data: bytes) -> None:
        if previous:
            previous.result()  # Nothing is passed on after a failure.
        self._write(data)

    def drain(self) -> None:
        while self._pending:
            self._pending.popleft().result()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
