"""Chooses the second in a snapshot's name, so that no two saves of a node share one.

`NameClaims` keeps apart the processes that share a state directory. Other writers show only when a store
refuses a name, and `deliver` then tries the next free second.
"""

import contextlib
import json
import os
import threading
from collections.abc import Awaitable, Callable
from pathlib import Path

import structlog

from coordinator.backends.spool import Spool
from coordinator.core.disks import DiskHungError, disk_at
from coordinator.core.errors import NameTakenError, describe
from coordinator.core.files import locked
from coordinator.core.names import with_time
from coordinator.core.threads import checkpoint
from coordinator.repository.copies import Copy, checked_time
from coordinator.repository.pending import Intent
from coordinator.repository.repository import Repository
from coordinator.repository.sidecars import Stamp

log = structlog.get_logger()

FORMAT_VERSION = 1
_MEMORY_SECONDS = 600  # Covers a clock that steps back; beyond that, the stores refuse a taken name.
_RENAMES = 70  # More seconds than another instance can have claimed ahead of the clock.


class NameClaims:
    """Hands out the timestamps for snapshot names, so that no two saves of one node get the same second.

    Recent claims are kept in `names.json` in the state directory, under a file lock, so that all processes
    that share the directory see them.
    """

    def __init__(self, state_directory: Path) -> None:
        self._path = state_directory / "names.json"
        self._disk = disk_at(state_directory)
        self._lock = threading.Lock()
        self._claimed: set[tuple[str, int]] = set()

    async def after(self, name: str, node: str) -> str:
        """Claim the next free second after the one in `name`, and return the name with that second."""
        taken = int(checked_time(name).timestamp())
        return with_time(name, await self.next_free(node, taken + 1))

    async def next_free(self, node: str, now: int) -> int:
        """Claim and return the first Unix second from `now` on that no save of `node` has claimed.

        If the state directory hangs, only the claims that this process has in memory are considered.
        """
        try:
            return await self._disk.run_briefly(self.claim, node, now)
        except DiskHungError as error:
            log.warning("cannot use the state directory", path=str(self._path), error=str(error))
            return self._choose(node, now, set(), lambda _: False)[0]

    def claim(self, node: str, now: int, is_taken: Callable[[int], bool] = lambda _: False) -> int:
        """Claim and return the first free second from `now` on. Blocking."""
        with contextlib.ExitStack() as stack:
            descriptor, stored = None, set()
            try:
                descriptor = stack.enter_context(locked(self._path))
                stored = _decode(os.pread(descriptor, 1 << 20, 0))
            except OSError as error:  # No reason to go without a backup: the stores never overwrite.
                log.warning("cannot use the state directory", path=str(self._path), error=describe(error))
            checkpoint()
            second, claimed = self._choose(node, now, stored, is_taken)
            if descriptor is not None:
                content = json.dumps({"version": FORMAT_VERSION, "claimed": claimed}).encode()
                with contextlib.suppress(OSError):
                    os.ftruncate(descriptor, os.pwrite(descriptor, content, 0))
            return second

    def _choose(
        self, node: str, now: int, stored: set[tuple[str, int]], is_taken: Callable[[int], bool]
    ) -> tuple[int, list[tuple[str, int]]]:
        """Claim the first free second from `now` on in memory. Return it, and all claims to store.

        `stored` are the (node, second) claims that were read from the file. `is_taken` can rule out further
        seconds. Claims that are older than `_MEMORY_SECONDS` are dropped.
        """
        with self._lock:
            self._claimed = {claim for claim in self._claimed | stored if claim[1] >= now - _MEMORY_SECONDS}
            second = now
            while (node, second) in self._claimed or is_taken(second):
                second += 1
            self._claimed.add((node, second))
            return second, sorted(self._claimed)


def _decode(content: bytes) -> set[tuple[str, int]]:
    try:
        return {(str(node), int(second)) for node, second in json.loads(content)["claimed"]}
    except (ValueError, KeyError, TypeError):
        return set()


async def deliver(
    store: Repository,
    spool: Spool,
    stamp: Stamp,
    intent: Intent,
    next_name: Callable[[str], Awaitable[str]],
    on_progress: Callable[[int], None] | None = None,
) -> Copy:
    """Store a spool as a copy in `store`, under the name that the pending record `intent` has for that store.

    `stamp` is the data for the sidecar. If another writer has taken the name, `next_name` returns the next
    one to try, which is first written to the pending record. Raises `NameTakenError` after `_RENAMES`
    renames.
    """
    for _ in range(_RENAMES):
        name = intent.name_in(store.name)
        try:
            return await store.put(name, spool, stamp, on_progress)
        except NameTakenError:
            log.warning("another writer took the name; is a second instance saving this member?", name=name)
            await intent.rename(store.name, await next_name(name))
    return await store.put(intent.name_in(store.name), spool, stamp, on_progress)
