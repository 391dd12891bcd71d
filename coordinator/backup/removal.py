"""Removing copies: never a held one, the copy before its record, and no failure unseen."""

import asyncio
import contextlib
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence

import structlog

from coordinator.backup.intents import Intents, Task
from coordinator.catalog.queue import Receipt
from coordinator.catalog.writer import Catalog
from coordinator.model import names
from coordinator.model.copies import Copy
from coordinator.model.drills import Drill
from coordinator.model.errors import CoordinatorError, TransientError
from coordinator.model.names import StoreKind
from coordinator.model.notes import Deletion, label_of
from coordinator.model.reports import Verdict, verdict_on
from coordinator.stores.base import Store
from coordinator.stores.noted import hold_on

log = structlog.get_logger()

_IN_FLIGHT = 4
_NAMES_PER_MARKER = 2000  # Keeps a marker well under the size that is read back.


class Remover:
    def __init__(
        self,
        stores: Mapping[StoreKind, Store],
        intents: Intents,
        catalog: Catalog | None,
        observe: Callable[[Verdict], None],
    ) -> None:
        self.stores = stores
        self._intents = intents
        self._catalog = catalog
        self._observe = observe

    async def mark_deleted(self, store: Store, snapshots: Iterable[str]) -> None:
        """Before the removal, so that a late upload on any node sees it."""
        listed = sorted({names.snapshot_of(name) for name in snapshots})
        for start in range(0, len(listed), _NAMES_PER_MARKER):
            marker = Deletion(names=listed[start : start + _NAMES_PER_MARKER], time=store.now())
            await store.notes.put(secrets.token_hex(8), marker)

    async def remove(
        self, store: Store, doomed: Sequence[tuple[Copy, str]], receipts: list[Receipt]
    ) -> list[Verdict]:
        """`doomed` pairs each copy with the reason why it goes."""
        verdicts: list[Verdict] = []
        failures: list[tuple[Copy, CoordinatorError]] = []
        waiting = list(reversed(doomed))

        async def remove_one(copy: Copy, reason: str) -> Verdict:
            if outage := next((error for _, error in failures if isinstance(error, TransientError)), None):
                return verdict_on(copy, "failed", f"not tried, after: {outage}")
            try:
                if hold := await hold_on(copy.name, store, self.stores):  # It may be newer than the plan.
                    return verdict_on(copy, "kept", hold.reason)
                await store.delete(copy.name)
            except CoordinatorError as error:
                failures.append((copy, error))
                if self._catalog:
                    self._catalog.changed(copy)
                return verdict_on(copy, "failed", str(error))
            with contextlib.suppress(CoordinatorError):  # The sweep finds it.
                if copy.drill or await store.notes.get(Drill, label_of(copy.name)):
                    await store.notes.delete(Drill, label_of(copy.name))
            log.info("snapshot removed", name=copy.name, store=copy.store, reason=reason)
            if self._catalog:
                receipts.append(self._catalog.removed(copy))
            return verdict_on(copy, "removed", reason)

        async def work() -> None:
            while waiting:
                verdicts.append(verdict := await remove_one(*waiting.pop()))
                self._observe(verdict)

        if not doomed:
            return []
        async with self._intents.begin(Task(names={store.kind: [copy.name for copy, _ in doomed]})) as intent:
            async with asyncio.TaskGroup() as group:
                for _ in range(_IN_FLIGHT):
                    group.create_task(work())
            intent.done = not any(isinstance(error, TransientError) for _, error in failures)
        if failures:
            # One line and one Event, where a key without the right could fail on thousands.
            copy, error = failures[0]
            count = sum(verdict.action == "failed" for verdict in verdicts)
            log.error("snapshots could not be removed", count=count, store=store.kind, error=str(error))
            if self._catalog:
                message = f"Failed to delete snapshot {copy.name}: {error}"
                receipts.append(self._catalog.warn(copy, "ETCDSnapshotDeleteFailed", message))
        return verdicts
