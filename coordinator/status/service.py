"""Gathering the evidence for the status, in a few seconds whatever hangs."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from functools import partial

from coordinator.app.coordinator import Coordinator
from coordinator.backup.members.roster import Roster
from coordinator.config.repositories import StoreName
from coordinator.core.errors import CoordinatorError, describe
from coordinator.core.reasons import Reason
from coordinator.core.times import now
from coordinator.journal.models import JournalReport
from coordinator.journal.overview import report_on
from coordinator.repository.copies import Copy
from coordinator.repository.histories import HistoryStart, Lineage, lineage
from coordinator.repository.history_notes import history_starts, starts_in
from coordinator.repository.notes import list_with_notes
from coordinator.repository.repository import Repository
from coordinator.status.assessment import assess
from coordinator.status.evidence import Evidence
from coordinator.status.key_proof import key_reasons
from coordinator.status.models import Status

PATIENCE_SECONDS = 4.0
_CONFIRM_SECONDS = 1.0


async def current_status(coordinator: Coordinator, *, serving: bool = True) -> Status:
    settings, stores = coordinator.settings, coordinator.storage.stores
    # Before the listing, so that no round is known whose copies the listing came too early for.
    history = [entry.round for entry in coordinator.rounds.history.entries.values()]
    copies: list[Copy] = []
    starts: list[HistoryStart] = []
    unlisted: dict[StoreName, str] = {}

    journal: JournalReport | None = None

    async def collect(store: Repository) -> None:
        nonlocal journal
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                copies.extend(await list_with_notes(store, stores.values()))
                starts.extend(await starts_in(store))
                if store is coordinator.storage.journal_store:
                    journal = await report_on(store, copies) or (
                        JournalReport() if settings.journal else None
                    )
        except TimeoutError:
            unlisted[store.name] = f"no answer within {PATIENCE_SECONDS:g} s"
        except CoordinatorError as error:
            unlisted[store.name] = str(error)

    async with asyncio.TaskGroup() as group:
        sources: list[Callable[[], Awaitable[list[Reason]]]] = [
            partial(key_reasons, settings, stores),
            coordinator.late.reasons,
            *coordinator.status_sources,
        ]
        reports = [group.create_task(_ask(source)) for source in sources]
        for store in stores.values():
            group.create_task(collect(store))
        roster = await _roster(coordinator)
    cluster = roster.cluster
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_CONFIRM_SECONDS):
            cluster = await coordinator.rosters.confirmed(cluster)
    evidence = Evidence(
        now=now().replace(microsecond=0),
        node=settings.node,
        cluster=cluster,
        starts=starts,
        serving=serving,
        stores=list(stores),
        copies=copies,
        unlisted=unlisted,
        history=history,
        scope=settings.scope,
        own_member=roster.own,
        schedule=settings.schedule,
        drill_schedule=settings.drill_schedule,
        drills_boot=settings.drill_depth == "boot",
        pending_uploads=await _pending_uploads(coordinator, serving=serving),
        running_rounds=coordinator.rounds.running,
        journal=journal,
        journal_interval=settings.journal_interval if settings.journal else None,
        reported=[*(reason for report in reports for reason in report.result()), *coordinator.jobs.reasons()],
    )
    return await asyncio.to_thread(assess, evidence)


async def present_lineage(coordinator: Coordinator) -> Lineage | None:
    """The cluster's histories, as far as the stores that answer show them."""
    copies, _ = await coordinator.storage.copies()
    starts = await history_starts(coordinator.storage.stores.values())
    cluster = await coordinator.rosters.confirmed((await coordinator.rosters.current()).cluster)
    return await asyncio.to_thread(lineage, copies, now(), cluster, starts)


async def _pending_uploads(coordinator: Coordinator, *, serving: bool) -> int:
    if not serving:  # No pass has counted them.
        with contextlib.suppress(CoordinatorError, TimeoutError):  # The late work's own reasons report that.
            return await asyncio.wait_for(coordinator.late.count_pending_uploads(), PATIENCE_SECONDS)
    return coordinator.late.pending_uploads


async def _ask(source: Callable[[], Awaitable[list[Reason]]]) -> list[Reason]:
    """A source that cannot tell is a problem too."""
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            return await source()
    except (CoordinatorError, TimeoutError) as error:
        text = f"A part of the status could not be read: {describe(error)}."
        return [Reason(level="problem", text=text, remedy="Run 'coordinator check'.")]


async def _roster(coordinator: Coordinator) -> Roster:
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            return await coordinator.rosters.current()
    except TimeoutError:
        return coordinator.rosters.last_seen()
