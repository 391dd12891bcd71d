"""Deleting a snapshot by name."""

import asyncio
import contextlib
import shlex
from collections.abc import Collection, Sequence

from coordinator.catalog.queue import Receipt
from coordinator.catalog.writer import Catalog, catalog_state
from coordinator.config.repositories import StoreName
from coordinator.core import names
from coordinator.core.errors import CoordinatorError
from coordinator.repository.copies import Copy
from coordinator.repository.notes import hold_on
from coordinator.repository.pending import Intents
from coordinator.repository.repository import Repository, copies_of
from coordinator.retention.models import Action, Report, Verdict, verdict_on
from coordinator.retention.name_lookup import FoundCopies, NamedSnapshot, NameLookup
from coordinator.retention.removal import Remover, id_of

_ASKED = "deleted on request"
_REMEDY = "'coordinator release' ends that"


class Deleter:
    def __init__(
        self,
        remover: Remover,
        intents: Intents,
        catalog: Catalog | None,
        node: str,
        counterparts: NameLookup | None = None,
    ) -> None:
        self._remover = remover
        self._intents = intents
        self._catalog = catalog
        self._node = node
        self._counterparts = counterparts or NameLookup(remover.stores["local"])

    async def refusal(self, name: str, kinds: Collection[StoreName], *, for_peer: bool) -> Report | None:
        """Why nothing may be deleted, if a hold says so. A local hold covers the S3 copy too."""
        snapshot = names.snapshot_of(name)
        # The answer names a copy that was asked for, if one is held.
        for store in sorted(self._remover.stores.values(), key=lambda store: store.name not in kinds):
            if store.name == "local" or (store.name in kinds and not for_peer):
                # A store that cannot tell fails later by itself, and must not stop the other.
                with contextlib.suppress(CoordinatorError):
                    for one in await self._names_in(store, snapshot, kinds):
                        if hold := await hold_on(one, store, self._remover.stores):
                            reason = f"{hold.reason}; {_REMEDY}"
                            return Report(copies=[self._verdict(store, one, "failed", reason)], refused=True)
        return None

    async def _names_in(self, store: Repository, snapshot: str, kinds: Collection[StoreName]) -> list[str]:
        if store.name == "local" or "local" not in kinds:
            return [snapshot]
        found = await (await self._counterparts.named(snapshot)).to_delete(store)
        return [names.snapshot_of(copy.name) for copy in found.own] + ([] if found.others else [snapshot])

    async def delete(
        self,
        name: str,
        kinds: Collection[StoreName],
        *,
        for_peer: bool,
        has_peers: bool,
        on_peers: Report | None = None,
    ) -> Report:
        """Delete a snapshot's copies and failure records, and call off its waiting upload.

        The instance that was asked first deletes the S3 copy; peers delete only their local copies.
        With S3 as the only store, the name stands for the object of that name, whoever made it.
        """
        snapshot, on_peers = names.snapshot_of(name), on_peers or Report()
        named = await self._counterparts.named(snapshot, on_peers.snapshot)
        report = Report(snapshot=named.id)
        receipts: list[Receipt] = []
        stores = [store for store in self._remover.stores.values() if store.name in kinds]
        s3 = next((store for store in stores if store.name == "s3"), None)
        by_name = "local" not in kinds
        # Deleting another cluster's object on purpose leaves this snapshot's upload as it is.
        is_foreign = bool(s3 and by_name and await _holds_another_snapshot(s3, named))
        if s3 and not is_foreign and await self._intents.withdraw(snapshot, named.id):
            report.copies.append(self._verdict(s3, snapshot, "removed", "its upload is called off"))
        stores = [store for store in stores if store.name == "local" or not for_peer]
        if not is_foreign:
            await self._forget(snapshot, [store.name for store in stores], report, receipts)
        left: list[Copy] = []

        async def find(store: Repository) -> FoundCopies:
            if store is s3 and not by_name:
                return await named.to_delete(store)
            return FoundCopies(await copies_of(store, snapshot))

        async def delete_in(store: Repository) -> None:
            try:
                found = await find(store)
                if store is s3 and (found.own or report.copies or has_peers):
                    # A marker for a copy without a sidecar would cover this snapshot's upload too.
                    if not is_foreign or all(copy.origin for copy in found.own):
                        await self._mark(store, named, found.own, report)
                    found = await find(store)  # An upload may have ended before the marker came.
                left.extend(found.others)
                doomed = [(copy, _ASKED) for copy in found.own]
                verdicts = await self._remover.remove(store, doomed, receipts, report.warnings)
                for verdict in verdicts:
                    if verdict.action == "kept":  # By a hold that is new, or that `refusal` could not read.
                        held = await hold_on(verdict.name, store, self._remover.stores)
                        remedy = _REMEDY if held else "'coordinator ls -o wide' shows what is there"
                        verdict.action, verdict.reason = "failed", f"{verdict.reason}; {remedy}"
                        report.refused = True
                report.copies += verdicts
            except CoordinatorError as error:
                report.errors.append(f"cannot delete {snapshot} from the {store.name} store: {error}")

        await asyncio.gather(*map(delete_in, stores))
        _report_left(left, report, is_all=not (report.copies or on_peers.copies))
        state = await catalog_state(self._catalog, receipts)
        report.catalog = "pending" if report.catalog == "pending" else state
        return report

    async def _mark(
        self, s3: Repository, named: NamedSnapshot, copies: Sequence[Copy], report: Report
    ) -> None:
        ids = {names.snapshot_of(copy.name): id_of(copy) for copy in copies}
        if named.name not in ids:
            ids[named.name] = named.id or next(iter(ids.values()), None) or await self._counterparts.cluster()
        try:
            await self._remover.mark_deleted(s3, ids, ids)
        except CoordinatorError as error:
            report.warnings.append(f"a late upload could bring {named.name} back: {error}")

    async def _forget(
        self, snapshot: str, kinds: Collection[StoreName], report: Report, receipts: list[Receipt]
    ) -> None:
        if catalog := self._catalog:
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

    def _verdict(self, store: Repository, name: str, action: Action, reason: str) -> Verdict:
        return Verdict(
            name=name,
            store=store.name,
            node=self._node,
            location=store.location(name),
            action=action,
            reason=reason,
        )


async def _holds_another_snapshot(s3: Repository, named: NamedSnapshot) -> bool:
    with contextlib.suppress(CoordinatorError):
        copies = await copies_of(s3, named.name) if named.id else []
        return bool(copies) and not any(map(named.matches, copies))
    return False


def _report_left(copies: Sequence[Copy], report: Report, *, is_all: bool) -> None:
    """Say which S3 copies of the name stay. If the name stood for nothing else, the delete has failed."""
    for copy in copies:
        reason = (
            "it has the same name, but its sidecar does not show it to be this cluster's snapshot; "
            f"to delete it all the same, run: coordinator delete {shlex.quote(copy.name)} --store s3"
        )
        report.copies.append(verdict_on(copy, "failed" if is_all else "kept", reason))
        report.refused |= is_all
        if not is_all:
            report.warnings.append(f"{copy.location} was left: {reason}")
