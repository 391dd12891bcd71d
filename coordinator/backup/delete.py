"""Deleting a snapshot by name."""

import asyncio
import contextlib
from collections.abc import Collection

from coordinator.backup.intents import Intents
from coordinator.backup.outcomes import Outcomes
from coordinator.backup.removal import Remover
from coordinator.catalog.queue import Receipt
from coordinator.model import names
from coordinator.model.errors import CoordinatorError
from coordinator.model.names import StoreKind
from coordinator.model.reports import Action, Report, Verdict
from coordinator.stores.base import Store, copies_of
from coordinator.stores.noted import hold_on

_ASKED = "deleted on request"
_REMEDY = "'coordinator release' ends that"


class Deleter:
    def __init__(self, remover: Remover, intents: Intents, outcomes: Outcomes, node: str) -> None:
        self._remover = remover
        self._intents = intents
        self._outcomes = outcomes
        self._node = node

    async def refusal(self, name: str, kinds: Collection[StoreKind], *, for_peer: bool) -> Report | None:
        """Why nothing may be deleted, if a hold says so. A local hold covers the S3 copy too."""
        snapshot = names.snapshot_of(name)
        # The answer names a copy that was asked for, if one is held.
        for store in sorted(self._remover.stores.values(), key=lambda store: store.kind not in kinds):
            if store.kind == "local" or (store.kind in kinds and not for_peer):
                # A store that cannot tell fails later by itself, and must not stop the other.
                with contextlib.suppress(CoordinatorError):
                    if hold := await hold_on(snapshot, store, self._remover.stores):
                        reason = f"{hold.reason}; {_REMEDY}"
                        return Report(copies=[self._verdict(store, snapshot, "failed", reason)], refused=True)
        return None

    async def delete(
        self, name: str, kinds: Collection[StoreKind], *, for_peer: bool, has_peers: bool
    ) -> Report:
        """Copies, waiting uploads and failure records.

        What nodes share falls to the one that was asked first.
        """
        snapshot, report = names.snapshot_of(name), Report()
        receipts: list[Receipt] = []
        stores = [store for store in self._remover.stores.values() if store.kind in kinds]
        s3 = next((store for store in stores if store.kind == "s3"), None)
        if s3 and await self._intents.withdraw(snapshot):
            report.copies.append(self._verdict(s3, snapshot, "removed", "its upload is called off"))
        stores = [store for store in stores if store.kind == "local" or not for_peer]
        await self._forget(snapshot, [store.kind for store in stores], report, receipts)

        async def delete_in(store: Store) -> None:
            try:
                copies = await copies_of(store, snapshot)
                if store is s3 and (copies or report.copies or has_peers):
                    await self._mark(store, snapshot, report)
                    # An upload may have ended before the marker came.
                    copies = await copies_of(store, snapshot)
                verdicts = await self._remover.remove(store, [(copy, _ASKED) for copy in copies], receipts)
                for verdict in verdicts:
                    if verdict.action == "kept":  # By a hold that is new, or that `refusal` could not read.
                        verdict.action, verdict.reason = "failed", f"{verdict.reason}; {_REMEDY}"
                        report.refused = True
                report.copies += verdicts
            except CoordinatorError as error:
                report.errors.append(f"cannot delete {snapshot} from the {store.kind} store: {error}")

        await asyncio.gather(*map(delete_in, stores))
        state = await self._outcomes.catalog_state(receipts)
        report.catalog = "pending" if report.catalog == "pending" else state
        return report

    async def _mark(self, s3: Store, snapshot: str, report: Report) -> None:
        try:
            await self._remover.mark_deleted(s3, [snapshot])
        except CoordinatorError as error:
            report.warnings.append(f"a late upload could bring {snapshot} back: {error}")

    async def _forget(
        self, snapshot: str, kinds: Collection[StoreKind], report: Report, receipts: list[Receipt]
    ) -> None:
        if catalog := self._outcomes.catalog:
            try:
                failures = await catalog.forget(snapshot, kinds, receipts)
            except CoordinatorError:
                report.catalog = "pending"
                return
            report.copies += [
                Verdict(
                    name=record.snapshot_name,
                    store=record.store,
                    node=record.node,
                    location=record.location,
                    action="removed",
                    reason="the record of its failure",
                )
                for record in failures
            ]

    def _verdict(self, store: Store, name: str, action: Action, reason: str) -> Verdict:
        return Verdict(
            name=name,
            store=store.kind,
            node=self._node,
            location=store.location(name),
            action=action,
            reason=reason,
        )
