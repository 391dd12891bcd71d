"""Blocking work that is never left running behind a cancelled task."""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, TypeVar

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


class BackgroundWriter:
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


def checkpoint() -> None:
    """Report progress, and raise if the work was given up. It does nothing outside `checkpoints_to`.

    Put it in each loop, and right before each step that must not happen late.
    """
    if listener := getattr(_this_thread, "listener", None):
        listener()


@contextlib.contextmanager
def checkpoints_to(listener: Callable[[], None]) -> Iterator[None]:
    """Call `listener` at each checkpoint that this thread passes."""
    _this_thread.listener = listener
    try:
        yield
    finally:
        _this_thread.listener = None


Item = TypeVar("Item")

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


class ChunkReader:
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.error: Exception | None = None  # What a read raised, for readers that swallow it.
        self._chunks = chunks
        self._chunk = b""
        self._offset = 0

    @classmethod
    async def run(
        cls,
        chunks: AsyncIterator[bytes],
        work: Callable[["ChunkReader"], T],
        on_progress: Callable[[int], None] | None = None,
    ) -> T:
        async def counted() -> AsyncIterator[bytes]:
            received = 0
            async for chunk in chunks:
                received += len(chunk)
                if on_progress:
                    on_progress(received)
                if chunk:
                    yield chunk

        return await consume_in_thread(counted(), lambda arriving: work(cls(arriving)))

    def read(self, size: int = -1) -> bytes:
        """Up to `size` bytes, or what is at hand. Empty at the end."""
        if self._offset == len(self._chunk):
            self._chunk, self._offset = self._next(), 0
        data = self._chunk[self._offset : None if size < 0 else self._offset + size]
        self._offset += len(data)
        return data

    def peek(self, size: int) -> bytes:
        while len(self._chunk) - self._offset < size and (more := self._next()):
            self._chunk += more
        return self._chunk[self._offset : self._offset + size]

    def _next(self) -> bytes:
        if self.error:
            raise self.error
        try:
            return next(self._chunks, b"")
        except Exception as error:
            self.error = error
            raise
