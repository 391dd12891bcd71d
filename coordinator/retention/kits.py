"""Removes the recovery kits that nothing needs any more, as `kit_policy` decides.

A kit stays while a copy anywhere may need it, so whatever cannot be listed keeps every kit.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

import structlog

from coordinator.catalog.snapshot_file import Record
from coordinator.catalog.writer import Catalog
from coordinator.core.errors import CoordinatorError, TransientError
from coordinator.repository.asking import ask_each, unless_hung
from coordinator.repository.copies import Copy
from coordinator.repository.kit_needs import Need
from coordinator.repository.kits import StoredKit, delete_kit, list_kits
from coordinator.repository.notes import hold_clock
from coordinator.repository.ownership import Cluster
from coordinator.repository.repository import Repository
from coordinator.repository.storage import Storage
from coordinator.retention.kit_policy import UNNEEDED, kits_to_keep
from coordinator.retention.models import Action, Report, Verdict

log = structlog.get_logger()


@dataclass
class KitPruner:
    """Prunes the kits in each store. Append-only stores are left to their lifecycle rules."""

    storage: Storage
    catalog: Catalog | None
    per_node: bool  # Whether the other nodes have coordinators, and so snapshots on their disks.
    confirmed_cluster: Callable[[], Awaitable[Cluster]]  # It has a revision if etcd answers with quorum.
    needs_in: Callable[[Repository], Awaitable[list[Need]]]  # Of a store's copies and its journal.
    due: asyncio.Event = field(default_factory=asyncio.Event)  # Set when a round has pruned copies.

    async def run(self) -> bool:
        """Prune every store, as a periodic job. Raises if a store fails."""
        if errors := (await self.prune(self.storage.stores.values())).errors:
            raise CoordinatorError("; ".join(errors))
        return True

    async def prune(
        self, stores: Iterable[Repository], *, dry_run: bool = False, going: Collection[str] = ()
    ) -> Report:
        """Prune the kits in `stores`, and report on each. A failure is in the report, and is not raised.

        `going` has the locations of the copies that a dry run would have removed.
        """
        answers = await ask_each([s for s in stores if not s.config.append_only], list_kits, lambda _: True)
        report = Report(
            errors=[f"cannot prune the kits in {name}: {e}" for name, e in answers.errors.items()]
        )
        listings = [kits for kits in answers.results.values() if kits]
        if not listings:
            return report
        cluster, now = await self.confirmed_cluster(), hold_clock(self.storage.stores.values())

        def decide(needs: Sequence[Need]) -> list[dict[str, str]]:
            return [kits_to_keep(kits, needs, cluster, now) for kits in listings]

        kept = await asyncio.to_thread(decide, [])
        if any(len(reasons) < len(kits) for reasons, kits in zip(kept, listings, strict=True)):
            try:
                needs = await self._all_needs(cluster, listings)
                kept = await asyncio.to_thread(decide, [n for n in needs if n.location not in going])
            except CoordinatorError as error:
                doubt = f"it is not known what needs it: {error.cause}"
                kept = [
                    {kit.label: reasons.get(kit.label, doubt) for kit in kits}
                    for reasons, kits in zip(kept, listings, strict=True)
                ]
        parts = (_carry_out(kits, reasons, dry_run) for reasons, kits in zip(kept, listings, strict=True))
        return Report.joined([report, *await asyncio.gather(*parts)])

    async def _all_needs(self, cluster: Cluster, listings: Sequence[Sequence[StoredKit]]) -> list[Need]:
        """Return the needs of all stores, and of the other nodes' disks. Raises if any is not known."""
        if not cluster.revision:
            raise TransientError("the datastore does not answer or lacks quorum")
        answers = await ask_each(self.storage.stores.values(), self.needs_in, lambda _: True)
        for error in answers.errors.values():
            raise error
        if await self.storage.local.volume_is_missing():
            raise TransientError("the snapshot directory's volume is not mounted")
        needs = [need for found in answers.results.values() for need in found]
        if self.catalog:
            # The record of a copy that was just removed may still be there. The listings know better.
            here = {store.location("") for store in self.storage.remotes}
            for record in await self.catalog.api.list_records():
                if not (record.failed or record.location.removesuffix(record.snapshot_name) in here):
                    needs.append(_need_of(record))
        elif len(cluster.nodes) > 1:
            saves_by_itself = any(kit.note.cluster_kind != "kubeadm" for kits in listings for kit in kits)
            if self.per_node or saves_by_itself:
                raise TransientError("without the catalog, the snapshots on other nodes cannot be seen")
        return needs


def _need_of(record: Record) -> Need:
    if record.time is None:
        raise TransientError(f"the ETCDSnapshotFile {record.name} states no time")
    copy = Copy(
        record.store, record.snapshot_name, record.location, 0, record.time, record.node, record.metadata
    )
    return Need.of_copy(copy)


async def _carry_out(kits: Sequence[StoredKit], kept: dict[str, str], dry_run: bool) -> Report:
    """Remove those of one store's kits that are not `kept`. After a failure the rest stay."""
    report = Report()
    for kit in kits:
        action: Action = "kept" if kit.label in kept else "would-remove" if dry_run else "removed"
        if action == "removed":
            try:
                await unless_hung(kit.store, delete_kit(kit))
            except CoordinatorError as error:
                report.errors.append(f"cannot remove the kit {kit.location}: {error}")
                break
            log.info("removed a recovery kit", kit=kit.label, store=kit.store.name)
        report.kits.append(
            Verdict(
                name=kit.label,
                store=kit.store.name,
                node=kit.note.node,
                location=kit.location,
                action=action,
                reason=kept.get(kit.label, UNNEEDED),
            )
        )
    return report
