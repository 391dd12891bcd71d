"""Applies retention after scheduled rounds, to each store by itself, so that no tick waits for S3."""

import asyncio

import structlog

from coordinator.app.coordinator import Coordinator
from coordinator.backup.models import Round
from coordinator.config.repositories import StoreName
from coordinator.core.errors import CoordinatorError, describe

log = structlog.get_logger()


class TickRetention:
    def __init__(self, coordinator: Coordinator, tasks: asyncio.TaskGroup) -> None:
        self._coordinator = coordinator
        self._tasks = tasks
        self._ticks = 0
        self._newest_started = ""
        self._newest_uploaded: tuple[int, Round] | None = None
        self._s3_is_due = self._s3_is_pruning = False

    async def follow(self, round_: Round) -> None:
        """Prune the disk once the round's local copies are compared. S3 follows in the background."""
        self._ticks, self._newest_started = self._ticks + 1, round_.id
        await self._coordinator.rounds.local_part(round_.id)
        if self._coordinator.storage.s3:
            self._tasks.create_task(self._follow_upload(self._ticks, round_))
        await self._prune(round_, "local")

    async def _follow_upload(self, number: int, round_: Round) -> None:
        """Rounds that end while S3 is being pruned share one more pruning, for the newest of them."""
        if round_.status == "running":
            await self._coordinator.rounds.get(round_.id, wait=None)
        overtaken = self._newest_uploaded is not None and self._newest_uploaded[0] > number
        if overtaken or "s3" not in round_.protected_stores:
            return
        self._newest_uploaded, self._s3_is_due = (number, round_), True
        if self._s3_is_pruning:
            return
        self._s3_is_pruning = True
        while self._s3_is_due:
            # A later round's copies may be in S3 already, and must not count before they are compared.
            await self._coordinator.rounds.local_part(self._newest_started)
            self._s3_is_due = False
            await self._prune(self._newest_uploaded[1], "s3")
        self._s3_is_pruning = False

    async def _prune(self, round_: Round, store: StoreName) -> None:
        if store not in round_.protected_stores:
            return
        coordinator, job = self._coordinator, f"retention-{store}"
        try:
            errors = await coordinator.keeper.apply_retention(round_, only=store)
        except Exception as error:
            errors = [describe(error)]
            expected = isinstance(error, CoordinatorError)
            log.error("retention did not run", store=store, error=errors[0], exc_info=not expected)
        if errors:
            coordinator.jobs.failed(job, errors[0])
        else:
            coordinator.jobs.succeeded(job)
