"""What `serve` does by itself: scheduled rounds with their retention, drills, the journal and the upkeep."""

import contextlib
from collections.abc import AsyncIterator
from functools import partial

from coordinator.app.coordinator import Coordinator
from coordinator.app.maintenance import chores
from coordinator.app.service import exit_if_hung_after
from coordinator.app.snapshot_schedule import follow_schedule
from coordinator.core.tasks import background
from coordinator.drills.service import Drills
from coordinator.journal.service import JournalService

_STOP_SECONDS = 15.0  # What a stop may take beyond shutdown-grace.


@contextlib.asynccontextmanager
async def background_jobs(coordinator: Coordinator) -> AsyncIterator[None]:
    settings, supervised = coordinator.settings, coordinator.jobs.supervised
    work = chores(coordinator)
    if schedule := settings.schedule:
        work.append(supervised("schedule", partial(follow_schedule, coordinator, schedule)))
    if schedule := settings.drill_schedule:
        work.append(supervised("drills", Drills(coordinator, schedule).run))
    if settings.journal:
        work.append(supervised("journal", JournalService(coordinator).run))
    async with background(*work):
        yield
        exit_if_hung_after(settings.shutdown_grace.total_seconds() + _STOP_SECONDS)
