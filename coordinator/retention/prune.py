"""Applying retention to the stores."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import replace

import structlog

from coordinator.catalog.queue import Receipt
from coordinator.catalog.writer import Catalog, catalog_state
from coordinator.config.repositories import Policy, StoreName
from coordinator.core.errors import CoordinatorError, PermanentError, TransientError
from coordinator.repository.copies import Copy, same_snapshot
from coordinator.repository.histories import HistoryStart
from coordinator.repository.note_types import Hold, label_of
from coordinator.repository.notes import hold_clock, list_with_notes, starts_in
from coordinator.repository.ownership import Cluster
from coordinator.repository.repository import Repository
from coordinator.retention.former_histories import plan_former
from coordinator.retention.models import PruneRequest, Report, verdict_on
from coordinator.retention.policy import Plan, Situation, plan
from coordinator.retention.removal import Remover

log = structlog.get_logger()

Needed = Callable[
    [Repository, Sequence[Copy]], Awaitable[dict[str, str]]
]  # Why others need a copy, by its name.


Decide = Callable[[Sequence[Copy], Policy, Situation], Plan]


class Pruner:
    def __init__(
        self,
        remover: Remover,
        catalog: Catalog | None,
        needed: Needed,
        confirm: Callable[[Cluster], Awaitable[Cluster]],
        flush_notes: Callable[[StoreName], Awaitable[None]],
    ) -> None:
        """`confirm` asks a member with quorum who the cluster is now."""
        # Writes the notes that a store still lacks, or raises: an unmarked suspect copy would count as good.
        self._flush_notes = flush_notes
        self._remover = remover
        self._catalog = catalog
        self._needed = needed
        self._confirm = confirm

    async def prune(
        self,
        request: PruneRequest,
        cluster: Cluster,
        stores: Collection[StoreName],
        just_saved: str = "",
        decide: Decide = plan,
    ) -> Report:
        """`just_saved` is the scheduled round that this follows; without one, somebody asked for it."""
        receipts: list[Receipt] = []

        async def prune_store(store: Repository) -> Report:
            try:
                copies, situation = await self._look(store, request, cluster, just_saved)
                if request.former:
                    planned = await asyncio.to_thread(plan_former, copies, situation)
                else:
                    planned = await asyncio.to_thread(decide, copies, store.config.retention, situation)
                unnoted = False
                try:
                    await self._note_start(store, planned, request)
                except PermanentError:  # A full disk must not stop the pruning that would free it.
                    planned, unnoted = _sparing_start(planned), True
                report = await self._follow(planned, store, request, receipts, asked=not just_saved)
                if unnoted:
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

        chosen = [store for store in self._remover.stores.values() if store.name in stores]
        # S3 first: its answers show whether our clock can be trusted to end a hold.
        report = Report.joined(reversed([await prune_store(store) for store in reversed(chosen)]))
        report.catalog = await catalog_state(self._catalog, receipts)
        return report

    async def _look(
        self, store: Repository, request: PruneRequest, cluster: Cluster, just_saved: str
    ) -> tuple[list[Copy], Situation]:
        if store.name == "s3" and not cluster.etcd_id:
            raise TransientError("etcd does not answer, so this cluster's copies cannot be told from others'")
        await self._flush_notes(store.name)
        stores = self._remover.stores
        local = stores["local"]
        copies = await list_with_notes(store, stores.values())
        starts = await starts_in(store)
        # The journal of a history that is given up needs no base.
        pinned = {} if request.former else await self._needed(store, copies)
        pinned |= {copy.name: copy.hold.reason for copy in copies if copy.hold}
        elsewhere: list[Copy] = []
        if store is not local:
            try:
                local_holds, time = await local.notes.all(Hold), hold_clock(stores.values())
            except CoordinatorError as error:
                raise TransientError(f"local holds cover its copies, and cannot be read: {error}") from error
            elsewhere, starts = await local.list(), starts + await starts_in(local)
            holds = {label: hold for label, hold in local_holds.items() if hold.applies(time)}
            pinned |= await asyncio.to_thread(_held_locally, copies, elsewhere, holds)

        cluster = await self._confirm(cluster)
        if request.former and not cluster.revision:
            raise TransientError(
                "no etcd member answers with quorum, so the present history cannot be told from former ones",
                "repair etcd first, or name the copies to 'coordinator delete'",
            )
        situation = Situation(store.now(), cluster, request.prefix, just_saved, pinned, starts, elsewhere)
        return copies, situation

    async def _note_start(self, store: Repository, planned: Plan, request: PruneRequest) -> None:
        """Write down where the present history began, before the copies that show it are removed."""
        start = None if request.dry_run else planned.start
        if start and await store.notes.get(HistoryStart, start.label) != start:
            await store.notes.put(start.label, start)

    async def _follow(
        self, planned: Plan, store: Repository, request: PruneRequest, receipts: list[Receipt], *, asked: bool
    ) -> Report:
        doomed = [(decision.copy, decision.reason) for decision in planned.decisions if not decision.keep]
        report = Report(warnings=planned.warnings)
        if request.dry_run:
            report.copies = [verdict_on(copy, "would-remove", reason) for copy, reason in doomed]
        else:
            # What retention removes needs no marker: were it to come back, the next round would remove it.
            if asked and store.name == "s3":
                try:
                    await self._remover.mark_deleted(store, (copy.name for copy, _ in doomed))
                except CoordinatorError as error:
                    report.warnings.append(f"a late upload could bring a pruned copy back: {error}")
            report.copies = await self._remover.remove(store, doomed, receipts, report.warnings)
        report.copies += [verdict_on(d.copy, "kept", d.reason) for d in planned.decisions if d.keep]
        order = {decision.copy.name: index for index, decision in enumerate(planned.decisions)}
        report.copies.sort(key=lambda verdict: order[verdict.name])
        return report


def _held_locally(copies: Sequence[Copy], local: Sequence[Copy], holds: Mapping[str, Hold]) -> dict[str, str]:
    """Why a local hold keeps an S3 copy: it has the held name, or is the held snapshot under a later one."""
    held = [(mine, hold) for mine in local if (hold := holds.get(label_of(mine.name)))]
    renamed = {copy.name: hold.reason for mine, hold in held for copy in copies if same_snapshot(mine, copy)}
    return renamed | {copy.name: hold.reason for copy in copies if (hold := holds.get(label_of(copy.name)))}


def _sparing_start(planned: Plan) -> Plan:
    """Keep the round that shows where the present history began."""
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
