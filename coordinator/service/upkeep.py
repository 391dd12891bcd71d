"""The chores of `serve`: reconciling, late uploads and sweeping.

Each has its own loop, so none waits for another.
"""

import asyncio
import contextlib
import random
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

import structlog

from coordinator.backup.sweep import sweep
from coordinator.catalog.reconciler import Reconciler
from coordinator.model.errors import CoordinatorError, TransientError
from coordinator.runtime.files import sweep_temporary_files
from coordinator.service.core import Coordinator
from coordinator.service.own_copies import own_copies
from coordinator.stores.base import Store

log = structlog.get_logger()

_FIRST_RETRY = 1.0
_SLOWEST_RETRY = 30.0
_SWEEP_SECONDS = 3600.0
_JITTER = 0.05  # So that the nodes do not all list at once.


def chores(coordinator: Coordinator) -> list[Coroutine[Any, Any, None]]:
    interval = coordinator.settings.etcd_snapshot_reconcile_interval.total_seconds()
    work = [repeat(coordinator.late.catch_up, interval, coordinator.intents.left_open)]
    work += [
        repeat(partial(_sweep, coordinator, store), _SWEEP_SECONDS)
        for store in coordinator.storage.stores.values()
    ]
    work += [
        repeat(partial(_measure, coordinator, store), interval)
        for store in coordinator.storage.stores.values()
    ]
    if coordinator.catalog and coordinator.reconciler:
        work.append(
            repeat(
                _Reconciling(coordinator.reconciler, coordinator).once,
                interval,
                coordinator.catalog.overflowed,
            )
        )
    return work


async def repeat(
    chore: Callable[[], Awaitable[bool]], interval: float, wake: asyncio.Event | None = None
) -> None:
    """Now, then after each interval or when woken.

    A chore that gives False is retried sooner, with backoff.
    """
    wake, retry = wake or asyncio.Event(), _FIRST_RETRY
    while True:
        wake.clear()
        try:
            done = await chore()
        except Exception:  # The schedule must outlive a bug in a chore.
            log.exception("unexpected error in the upkeep")
            done = False
        pause = min(interval, _FIRST_RETRY if done else retry)
        retry = _FIRST_RETRY if done else min(_SLOWEST_RETRY, retry * 2)
        await asyncio.sleep(pause)
        if done:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(wake.wait(), interval * random.uniform(1, 1 + _JITTER) - pause)


class _Reconciling:
    def __init__(self, reconciler: Reconciler, coordinator: Coordinator) -> None:
        self._reconciler = reconciler
        self._metrics = coordinator.metrics
        self._failing = False

    async def once(self) -> bool:
        try:
            self._metrics.differences.inc(await self._reconciler.reconcile())
        except CoordinatorError as error:
            self._metrics.reconcile_errors.inc()
            passing = isinstance(error, TransientError)
            if not (passing and self._failing):
                log.warning("reconciling failed and will be retried", error=str(error))
            self._failing = True
            return not passing  # A refusal is not worth asking again before the next turn.
        self._failing = False
        self._metrics.last_reconcile.set_to_current_time()
        return True


async def _sweep(coordinator: Coordinator, store: Store) -> bool:
    if store.kind == "local":
        state = coordinator.settings.state_directory
        for directory in (state, state / "rounds", state / "cache"):
            await asyncio.to_thread(sweep_temporary_files, directory)
        await coordinator.intents.sweep()
    try:
        await sweep(store)
    except CoordinatorError as error:  # Saves and reconciles report a store's trouble; this can wait.
        log.debug("a store could not be swept", store=store.kind, error=str(error))
        return not isinstance(error, TransientError)
    return True


async def _measure(coordinator: Coordinator, store: Store) -> bool:
    """From the store itself, so that the metrics are right after a restart, a delete or a failed drill.

    It also keeps the members known, so that peers can be called even when this node's member is dead.
    """
    metrics, rosters = coordinator.metrics, coordinator.rosters
    roster, events = await rosters.current(), metrics.events
    nodes = list(filter(None, [roster.own]) if rosters.per_node else roster.members)
    try:
        copies = await own_copies(store, roster, rosters.node, per_node=rosters.per_node)
    except CoordinatorError as error:
        log.debug("a store could not be measured", store=store.kind, error=str(error))
        metrics.observe_unknown_store(store.kind, nodes if roster.members else [rosters.node])
        return not isinstance(error, TransientError)
    if metrics.events != events:
        return False
    # Without etcd there is no telling which nodes count, or which objects are ours.
    if roster.members:
        metrics.observe_store(store.kind, copies, nodes, store.now())
    elif store.kind == "local" and copies:
        metrics.observe_store("local", copies, {copy.taken_from for copy in copies}, store.now())
    else:
        metrics.observe_unknown_store(store.kind, [rosters.node])
    return True
