"""The chores of `serve`: reconciling, late uploads and sweeping.

Each has its own loop, so none waits for another.
"""

from collections.abc import Coroutine
from functools import partial
from typing import Any

import structlog

from coordinator.app.coordinator import Coordinator
from coordinator.catalog.reconciler import Reconciler
from coordinator.core.disks import disk_at
from coordinator.core.errors import CoordinatorError, TransientError
from coordinator.core.files import sweep_temporary_files
from coordinator.core.tasks import repeat
from coordinator.drills.service import own_copies
from coordinator.repository.repository import Repository
from coordinator.retention.sweep import sweep
from coordinator.status.key_proof import KeyProofGauge

log = structlog.get_logger()

_SWEEP_SECONDS = 3600.0


def chores(coordinator: Coordinator) -> list[Coroutine[Any, Any, None]]:
    interval = coordinator.settings.etcd_snapshot_reconcile_interval.total_seconds()
    jobs = coordinator.jobs
    work = []
    for remote in coordinator.late.destinations:
        late = jobs.reported(
            remote.job, partial(coordinator.late.reconcile, remote), unfinished=remote.why_unfinished
        )
        work.append(repeat(late, interval, remote.wake))
    for kind, store in coordinator.storage.stores.items():
        work += [
            repeat(jobs.reported(f"sweep-{kind}", partial(_sweep, coordinator, store)), _SWEEP_SECONDS),
            repeat(jobs.reported(f"measure-{kind}", partial(_measure, coordinator, store)), interval),
        ]
    keys = KeyProofGauge(coordinator.storage.stores.values(), coordinator.metrics)
    work += [
        repeat(jobs.reported("measure-keys", keys.measure), interval),
        repeat(jobs.reported("measure-history", partial(_measure_history, coordinator)), interval),
    ]
    if coordinator.catalog and coordinator.reconciler:
        reconcile = jobs.reported("reconcile", _Reconciling(coordinator.reconciler, coordinator).once)
        work.append(repeat(reconcile, interval, coordinator.catalog.overflowed))
    return work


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
            raise
        self._failing = False
        self._metrics.last_reconcile.set_to_current_time()
        return True


async def _sweep(coordinator: Coordinator, store: Repository) -> bool:
    if store.name == "local":
        state = coordinator.settings.state_directory
        for directory in (state, state / "rounds", state / "cache"):
            await disk_at(state).run(sweep_temporary_files, directory)
        await coordinator.intents.sweep()
        if await coordinator.storage.local.volume_is_missing():
            log.warning("the snapshot directory's volume is not mounted, so its sidecars are not swept")
            return True
    await sweep(store)
    return True


async def _measure_history(coordinator: Coordinator) -> bool:
    line = await coordinator.status.present_lineage()
    coordinator.metrics.looks_emptied.set(bool(line and line.lost))
    return True


async def _measure(coordinator: Coordinator, store: Repository) -> bool:
    """From the store itself, so that the metrics are right after a restart, a delete or a failed drill.

    It also keeps the members known, so that peers can be called even when this node's member is dead.
    """
    metrics, rosters, doubts = coordinator.metrics, coordinator.rosters, coordinator.rounds.doubts
    roster, events = await rosters.current(), metrics.events
    nodes = list(filter(None, [roster.own]) if rosters.per_node else roster.members)
    try:
        copies = await own_copies(store, roster, rosters.node, per_node=rosters.per_node)
    except CoordinatorError:
        metrics.observe_unknown_store(store.name, nodes if roster.members else [rosters.node])
        raise
    if store.name == "s3":
        if error := coordinator.storage.cache_error:
            coordinator.jobs.failed("cache-s3", error)
        else:
            coordinator.jobs.succeeded("cache-s3")
    if metrics.events != events:
        return False
    # Without etcd there is no telling which nodes count, or which objects are ours.
    if roster.members:
        metrics.observe_store(store.name, copies, nodes, store.now(), doubts)
    elif store.name == "local" and copies:
        metrics.observe_store("local", copies, {copy.taken_from for copy in copies}, store.now(), doubts)
    else:
        metrics.observe_unknown_store(store.name, [rosters.node])
    return True
