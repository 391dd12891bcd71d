"""Runs `defrag` on its schedule. The service itself is built in `defrag_parts.py`."""

from collections.abc import Coroutine
from typing import Any

import structlog

from coordinator.app.coordinator import Coordinator
from coordinator.core.scheduler import Scheduler
from coordinator.core.times import format_time

log = structlog.get_logger()


def defrag_jobs(coordinator: Coordinator) -> list[Coroutine[Any, Any, None]]:
    """Return the job that follows defrag-schedule-cron, if that is on.

    A tick that was missed is not made up for, since the schedule says when a pause is acceptable.
    """
    if not (schedule := coordinator.settings.defrag_schedule):
        return []

    async def run() -> None:
        scheduler = Scheduler(schedule, coordinator.defrag.tick, clock=coordinator.clock, name="defrag")
        log.info("defrag schedule set", cron=schedule.text, next=format_time(scheduler.next_run))
        await scheduler.run()

    return [coordinator.supervisor.supervised("defrag", run)]
