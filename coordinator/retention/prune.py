"""Applies retention to the stores: reads each store, has a plan made, and removes what the plan lets go."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, replace

import structlog

from coordinator.catalog.queue import Receipt
from coordinator.catalog.writer import Catalog, catalog_state
from coordinator.config.repositories import Policy, StoreName
from coordinator.core.errors import CoordinatorError, PermanentError, TransientError
from coordinator.core.tasks import task_group
from coordinator.repository.copies import Copy
from coordinator.repository.histories import HistoryStart
from coordinator.repository.note_types import Hold
from coordinator.repository.notes import hold_clock, list_with_notes, starts_in
from coordinator.repository.ownership import Cluster
from coordinator.repository.repository import Repository
from coordinator.retention.former_histories import plan_former
from coordinator.retention.holds import held_through_local_copies, hold_reason, local_store
from coordinator.retention.models import PruneRequest, Report, verdict_on
from coordinator.retention.policy import Plan, Situation, plan
from coordinator.retention.removal import Remover, expected_verdict

log = structlog.get_logger()

# Returns the copies in a store that the journal starts from, as reasons by name.
JournalBases = Callable[[Repository, Sequence[Copy]], Awaitable[dict[str, str]]]
Planner = Callable[[Sequence[Copy], Policy, Situation], Plan]

# How long the disk waits for the shared stores: always, and if its plan depends on their going first.
_SHORT_WAIT_SECONDS, _LONG_WAIT_SECONDS = 2.0, 30.0


@dataclass(frozen=True)
class Pruner:
    """Prunes each store by its own policy. A store that cannot be read loses nothing, and stops no other."""

    remover: Remover
    catalog: Catalog | None
    journal_bases: JournalBases
    confirm_cluster: Callable[[Cluster], Awaitable[Cluster]]  # Asks a member with quorum for the ids.
    # Writes the notes that a store still lacks, or raises: an unmarked suspect copy would count as good.
    flush_suspect_notes: Callable[[StoreName], Awaitable[None]]

    async def prune(
        self,
        request: PruneRequest,
        cluster: Cluster,
        stores: Collection[StoreName],
        just_saved: str = "",
        decide: Planner = plan,
    ) -> Report:
        """Prune the named stores, each by the plan that `decide` makes, or `plan_former` for `--former`.

        `just_saved` is the id of the round that triggered this prune; its copies stay. If it is empty, a user
        asked for the prune, and shared stores get a deletion marker so that no later upload brings the pruned
        copies back. A store that cannot be read is an error in the report, and is not raised.
        """
        receipts: list[Receipt] = []

        async def prune_store(store: Repository) -> Report:
            try:
                copies, situation = await self._read(store, request, cluster, just_saved)
                if request.former:
                    planned = await asyncio.to_thread(plan_former, copies, situation)
                else:
                    planned = await asyncio.to_thread(decide, copies, store.config.retention, situation)
                note_failed = False
                try:
                    await self._note_start(store, planned, request)
                except PermanentError:  # A full disk must not stop the pruning that would free it.
                    planned, note_failed = _keeping_first_round(planned), True
                report = await self._carry_out(planned, store, request, receipts, asked=not just_saved)
                if note_failed:
                    try:
                        await self._note_start(store, planned, request)
                    except CoordinatorError as error:
                        report.errors.append(f"cannot note where the present history began: {error}")
                return report
            except CoordinatorError as error:
                log.warning(
                    "nothing is pruned from a store that cannot be read", store=store.name, error=str(error)
                )
                return Report(errors=[f"cannot prune the {store.name} store: {error}"])

        chosen = [store for store in self.remover.stores.values() if store.name in stores]
        async with task_group() as group:
            remotes = [group.create_task(prune_store(store)) for store in chosen if store.shared]
            reports = []
            if disk := next((store for store in chosen if not store.shared), None):
                if remotes:
                    await asyncio.wait(remotes, timeout=await _wait_before(disk, request))
                reports.append(await prune_store(disk))
        report = Report.joined([*reports, *(task.result() for task in remotes)])
        report.catalog = await catalog_state(self.catalog, receipts)
        return report

    async def _read(
        self, store: Repository, request: PruneRequest, cluster: Cluster, just_saved: str
    ) -> tuple[list[Copy], Situation]:
        """Read a store's copies, and all else that its plan depends on. Raises if any of it is unknown."""
        if store.shared and not cluster.etcd_id:
            raise TransientError(
                "the datastore does not answer, so this cluster's copies cannot be told from others'"
            )
        await self.flush_suspect_notes(store.name)
        stores = self.remover.stores
        copies = await list_with_notes(store, stores.values())
        starts = await starts_in(store)
        # `prune --former` discards old histories on purpose, so their journal's bases are not protected.
        # After a round, nobody reads why a copy in an append-only store stays, so its journal is not listed.
        needless = request.former or (just_saved and store.config.append_only)
        pinned = {} if needless else await self.journal_bases(store, copies)
        held = {copy.name: copy.hold.reason for copy in copies if copy.hold}
        elsewhere: list[Copy] = []
        if store.shared:
            local = local_store(stores)
            try:
                local_holds, time = await local.notes.all(Hold), hold_clock(stores.values())
            except CoordinatorError as error:
                raise TransientError(f"local holds cover its copies, and cannot be read: {error}") from error
            elsewhere, starts = await local.list(), starts + await starts_in(local)
            holds = {label: hold for label, hold in local_holds.items() if hold.applies(time)}
            held |= await asyncio.to_thread(held_through_local_copies, copies, elsewhere, holds)
        pinned |= {name: hold_reason(store, reason) for name, reason in held.items()}

        cluster = await self.confirm_cluster(cluster)
        if request.former and not cluster.revision:
            raise TransientError(
                "the datastore does not answer or lacks quorum, so the present history cannot be told from "
                "former ones",
                "repair it first, or name the copies to 'coordinator delete'",
            )
        situation = Situation(store.now(), cluster, request.prefix, just_saved, pinned, starts, elsewhere)
        return copies, situation

    async def _note_start(self, store: Repository, planned: Plan, request: PruneRequest) -> None:
        """Write the plan's `HistoryStart` note to the store, unless it is there already or this is a dry run.

        Call it before removing copies: without the note, only the first copies of the present history show
        where it began.
        """
        start = None if request.dry_run else planned.start
        if start and await store.notes.get(HistoryStart, start.label) != start:
            await store.notes.put(start.label, start)

    async def _carry_out(
        self, planned: Plan, store: Repository, request: PruneRequest, receipts: list[Receipt], *, asked: bool
    ) -> Report:
        """Remove what the plan does not keep, unless it is a dry run, and report on every copy.

        `asked` says that a user requested the prune. A shared store then gets a deletion marker first.
        """
        to_remove = [(decision.copy, decision.reason) for decision in planned.decisions if not decision.keep]
        report = Report(warnings=planned.warnings)
        if request.dry_run or store.config.append_only:
            report.copies = [expected_verdict(store, copy, reason) for copy, reason in to_remove]
        else:
            # A scheduled prune needs no deletion marker: if a copy came back, the next one would remove it.
            if asked and store.shared:
                try:
                    await self.remover.mark_deleted(store, (copy.name for copy, _ in to_remove))
                except CoordinatorError as error:
                    report.warnings.append(f"a late upload could bring a pruned copy back: {error}")
            report.copies = await self.remover.remove(store, to_remove, receipts, report.warnings)
        report.copies += [verdict_on(d.copy, "kept", d.reason) for d in planned.decisions if d.keep]
        order = {decision.copy.name: index for index, decision in enumerate(planned.decisions)}
        report.copies.sort(key=lambda verdict: order[verdict.name])
        return report


async def _wait_before(disk: Repository, request: PruneRequest) -> float:
    """Return for how many seconds at most the pruning of the disk waits for that of the shared stores.

    Their plans for `--former` need the local copies, which show the clusters that have run here. And their
    answers show whether our clock may be trusted to end a hold.
    """
    with contextlib.suppress(CoordinatorError):  # The pruning of the disk reports it.
        if request.former or any(
            not hold.applies(disk.now()) for hold in (await disk.notes.all(Hold)).values()
        ):
            return _LONG_WAIT_SECONDS
    return _SHORT_WAIT_SECONDS


def _keeping_first_round(planned: Plan) -> Plan:
    """Return the plan, changed to keep the first round of the present history.

    This is the fallback when the `HistoryStart` note cannot be written, since that round is then the only
    evidence of where the history began.
    """
    decisions = [
        replace(decision, keep=True, reason="it shows where the present history began")
        if not decision.keep
        and (origin := decision.copy.origin)
        and planned.start
        and origin.round == planned.start.round
        else decision
        for decision in planned.decisions
    ]
    return replace(planned, decisions=decisions)
