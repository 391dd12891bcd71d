"""What `serve` does by itself: scheduled rounds with their retention, drills, the journal and the upkeep."""

import contextlib
from collections.abc import AsyncIterator
from functools import partial

from coordinator.app.coordinator import Coordinator
from coordinator.app.maintenance import chores
from coordinator.app.snapshot_schedule import SnapshotSchedule
from coordinator.core.tasks import background
from coordinator.drills.service import Drills


@contextlib.asynccontextmanager
async def background_jobs(coordinator: Coordinator) -> AsyncIterator[None]:
    settings, supervised = coordinator.settings, coordinator.jobs.supervised
    work = chores(coordinator)
    if schedule := settings.schedule:
        snapshots = SnapshotSchedule(
            settings.etcd_snapshot_name,
            coordinator.storage,
            coordinator.rosters,
            coordinator.rounds,
            coordinator.keeper.apply_retention,
            coordinator.metrics,
            coordinator.jobs,
            coordinator.clock,
        )
        work.append(supervised("schedule", partial(snapshots.run, schedule)))
    if schedule := settings.drill_schedule:
        work.append(supervised("drills", partial(build_drills(coordinator).run, schedule)))
    if settings.journal:
        work.append(supervised("journal", coordinator.journal.run))
    async with background(*work):
        yield


def build_drills(coordinator: Coordinator) -> Drills:
    """Put the drills together from the coordinator's parts."""
    return Drills(
        settings=coordinator.settings,
        storage=coordinator.storage,
        etcd=coordinator.etcd,
        rosters=coordinator.rosters,
        metrics=coordinator.metrics,
        clock=coordinator.clock,
        known_suspects=coordinator.rounds.members.known_suspects,
        journal_state=coordinator.journal.state,
        count_journal_drill=lambda result: coordinator.metrics.journal_drills.labels(result).inc(),
        publish=coordinator.catalog.changed if coordinator.catalog else None,
        report_error=partial(coordinator.jobs.failed, "drills"),
        report_success=partial(coordinator.jobs.succeeded, "drills"),
    )
