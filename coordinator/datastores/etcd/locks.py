"""File locks that keep a member's snapshot streams and its defragmentation apart.

A defragmentation waits for every open stream, and the member answers nothing meanwhile. The locks cannot be
kept in etcd or Kubernetes, which refuse writes at NOSPACE. They hold among the processes that share a state
directory, and end with their process.
"""

import asyncio
import contextlib
import fcntl
import io
import os
import time
from collections.abc import AsyncIterator
from pathlib import Path

import structlog

from coordinator.core.disks import DiskCall, disk_at, explain_disk_errors
from coordinator.core.errors import BusyError, describe
from coordinator.core.files import make_private_directory

log = structlog.get_logger()

_POLL_SECONDS = 0.1
# A lock is also held for an instant by a save that tests it, and until a thread has released it.
_PASSING_SECONDS = 1.0


class MemberLocks:
    """The locks in one state directory.

    Each member has two. Saves share `<id>.streams`. A defragmentation first takes `<id>.defrag`, which turns
    new saves away, so that a busy schedule cannot starve it, and then `<id>.streams` for itself.
    """

    def __init__(self, state_directory: Path) -> None:
        self._directory = state_directory / "locks"
        self._disk = disk_at(state_directory)

    @contextlib.asynccontextmanager
    async def streaming(self, member_id: int) -> AsyncIterator[None]:
        """Wait until the member is not being defragmented, and keep it so during the block."""
        lock, has_waited = None, False
        try:
            while not (lock := await self._disk.run_briefly(self._share, member_id)):
                if not has_waited:
                    log.info("a save waits for its member's defragmentation", member=f"{member_id:x}")
                has_waited = True
                await asyncio.sleep(_POLL_SECONDS)
        except OSError as error:  # No reason to go without a backup. A defragmentation refuses to run then.
            log.debug("saving without the member's lock", error=describe(error))
        try:
            yield
        finally:
            self._release(lock)

    @contextlib.asynccontextmanager
    async def defragmenting(self, member_id: int, wait: float, seconds: float) -> AsyncIterator[None]:
        """Wait up to `wait` seconds for the member's saves, and hold new ones back during the block.

        They are held back for at most `seconds` more, so that a suspended process cannot stop the backups.
        """
        until = str(int(time.time() + wait + seconds) + 1).encode()
        taken = BusyError("another process is defragmenting it", "try again when that has ended")
        streaming = BusyError(f"a snapshot of it was still being read after {wait:g} s", "try again later")
        async with (
            self._exclusive(f"{member_id:x}.defrag", _PASSING_SECONDS, taken, until),
            self._exclusive(f"{member_id:x}.streams", wait, streaming),
        ):
            yield

    def one_run(self) -> contextlib.AbstractAsyncContextManager[None]:
        """Hold the lock that allows one run of `defrag` at a time, or raise `BusyError`."""
        taken = BusyError("another process is defragmenting etcd", "try again when that has ended")
        return self._exclusive("defrag", _PASSING_SECONDS, taken)

    @contextlib.asynccontextmanager
    async def _exclusive(
        self, name: str, wait: float, refusal: BusyError, content: bytes = b""
    ) -> AsyncIterator[None]:
        deadline = time.monotonic() + wait
        with explain_disk_errors("lock", self._directory / name):
            while not (lock := await self._disk.run(self._take, name, content)):
                if time.monotonic() >= deadline:
                    raise refusal
                await asyncio.sleep(_POLL_SECONDS)
        try:
            yield
        finally:
            self._release(lock)

    def _take(self, name: str, content: bytes) -> io.FileIO | None:
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(self._open(name))
            if not _try_lock(file, fcntl.LOCK_EX):
                return None
            if content:
                with contextlib.suppress(OSError):  # A full disk must not stand in the way.
                    file.truncate(0)
                    file.write(content)
            stack.pop_all()
            return file

    def _share(self, member_id: int) -> io.FileIO | None:
        """Return the open lock of the member's streams, or None while a defragmentation claims the member."""
        with contextlib.ExitStack() as stack, self._open(f"{member_id:x}.defrag") as claim:
            streams = stack.enter_context(self._open(f"{member_id:x}.streams"))
            is_free = _try_lock(claim, fcntl.LOCK_SH) and _try_lock(streams, fcntl.LOCK_SH)
            if not is_free and not _has_expired(claim):
                return None
            stack.pop_all()
            return streams

    def _open(self, name: str) -> io.FileIO:
        make_private_directory(self._directory.parent)
        make_private_directory(self._directory)
        return io.FileIO(os.open(self._directory / name, os.O_RDWR | os.O_CREAT, 0o600), "r+")

    def _release(self, lock: io.FileIO | None) -> None:
        if lock:  # Nobody waits for this, since the disk may hang.
            DiskCall(self._disk, lock.close, closes_after=set()).start()


def _try_lock(file: io.FileIO, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _has_expired(claim: io.FileIO) -> bool:
    """Whether the claim is held beyond the Unix time that its holder wrote into it."""
    if _try_lock(claim, fcntl.LOCK_SH):
        return False
    until = os.pread(claim.fileno(), 20, 0)
    if not (until.isdigit() and int(until) < time.time()):
        return False
    time.sleep(_POLL_SECONDS)  # A new holder may not have written its own time yet.
    return os.pread(claim.fileno(), 20, 0) == until
