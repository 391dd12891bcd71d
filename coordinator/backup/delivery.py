"""Putting a spool into a store under its name or, if another writer holds that, the next free one."""

from collections.abc import Awaitable, Callable

import structlog

from coordinator.backends.spool import Spool
from coordinator.core.errors import NameTakenError
from coordinator.repository.copies import Copy
from coordinator.repository.pending import Intent
from coordinator.repository.repository import Repository
from coordinator.repository.sidecars import Stamp

log = structlog.get_logger()

_RENAMES = 70  # More seconds than another instance can have claimed ahead of the clock.


async def deliver(
    store: Repository,
    spool: Spool,
    stamp: Stamp,
    intent: Intent,
    next_name: Callable[[str], Awaitable[str]],
    on_progress: Callable[[int], None] | None = None,
) -> Copy:
    """The name is the intent's, which follows each change of it."""
    for _ in range(_RENAMES):
        name = intent.name_in(store.name)
        try:
            return await store.put(name, spool, stamp, on_progress)
        except NameTakenError:
            log.warning("another writer took the name; is a second instance saving this member?", name=name)
            await intent.rename(store.name, await next_name(name))
    return await store.put(intent.name_in(store.name), spool, stamp, on_progress)
