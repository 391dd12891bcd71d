"""Removes copies from a store, for both prune and delete.

A held copy is never removed, a copy is deleted before its catalog record, and every failure is reported.
Nothing is removed from an append-only store.
"""

import contextlib
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import structlog

from coordinator.catalog.queue import Receipt
from coordinator.catalog.writer import Catalog
from coordinator.config.repositories import StoreName, title
from coordinator.core import names
from coordinator.core.errors import CoordinatorError, TransientError
from coordinator.core.tasks import task_group
from coordinator.repository.copies import Copy
from coordinator.repository.note_types import Deletion, Drill, SnapshotId, Suspicion, label_of
from coordinator.repository.pending import Intent, Intents
from coordinator.repository.pending_records import Task
from coordinator.repository.repository import Repository
from coordinator.retention.holds import hold_on_copy, is_same_copy
from coordinator.retention.models import Verdict, verdict_on
from coordinator.retention.removal_announcements import Announcement, Announcer

log = structlog.get_logger()

_PARALLEL_DELETES = 4
_NAMES_PER_ANNOUNCEMENT = 50  # Few enough that a hold which waits for them does not time out.
_NAMES_PER_MARKER = 2000  # Keeps a marker under the size that is read back.

STAYS = "the store is append-only, so it stays until a lifecycle rule or an administrator removes it"


@dataclass
class _Progress:
    """The results so far of one call of `Remover.remove`."""

    store: Repository
    receipts: list[Receipt]
    verdicts: list[Verdict] = field(default_factory=list)
    removed: list[tuple[Copy, Verdict]] = field(default_factory=list)
    failures: list[tuple[Copy, CoordinatorError]] = field(default_factory=list)

    @property
    def outage(self) -> CoordinatorError | None:
        """The error that shows the store to be down, after which no further copy is tried."""
        return next((error for _, error in self.failures if isinstance(error, TransientError)), None)


class Remover:
    """Removes copies, with their notes and records. `observe` gets each copy's outcome, for the metrics."""

    def __init__(
        self,
        stores: Mapping[StoreName, Repository],
        intents: Intents,
        catalog: Catalog | None,
        observe: Callable[[Verdict], None],
    ) -> None:
        self.stores = stores
        self._intents = intents
        self._catalog = catalog
        self._observe = observe
        self._announcer = Announcer()
        # Each is told of the copies that one call has removed. None may block or raise.
        self.after_removal: list[Callable[[Sequence[tuple[Copy, Verdict]]], None]] = []

    async def mark_deleted(
        self, store: Repository, snapshots: Iterable[str], ids: Mapping[str, SnapshotId] | None = None
    ) -> None:
        """Write a deletion marker (a `Deletion` note), so that no node uploads these snapshots again.

        Call it before removing the copies. `snapshots` are their names. `ids` gives the cluster and round for
        each name, so that the marker does not block another cluster's snapshot of the same name. By default
        the ids are read from the copies that the store holds.
        """
        listed = sorted({names.snapshot_of(name) for name in snapshots})
        if ids is None:
            copies = await store.list() if listed else []
            ids = {names.snapshot_of(c.name): id_of(c) for c in copies}
        for start in range(0, len(listed), _NAMES_PER_MARKER):
            part = listed[start : start + _NAMES_PER_MARKER]
            known = {name: ids[name] for name in part if name in ids}
            await store.notes.put(
                secrets.token_hex(8), Deletion(names=part, time=store.now(), snapshots=known)
            )

    async def remove(
        self,
        store: Repository,
        to_remove: Sequence[tuple[Copy, str]],
        receipts: list[Receipt],
        warnings: list[str],
    ) -> list[Verdict]:
        """Remove copies from a store, and return a verdict on each: "removed", "kept" or "failed".

        `to_remove` pairs each copy with the reason to report. A copy is kept if the store is append-only, if
        it is held, or if another copy has taken its name since it was listed. After a `TransientError`, the
        remaining copies fail without being tried.

        Two lists are appended to. `receipts` gets a handle for each catalog change, so that the caller can
        wait for it. `warnings` gets a line for each pending upload that is given up because its local copy
        was removed.
        """
        if store.config.append_only or not to_remove:
            return [expected_verdict(store, copy, reason) for copy, reason in to_remove]
        run, waiting = _Progress(store, receipts), deque(to_remove)
        uploads = [] if store.shared else await self._unfinished_uploads()
        async with self._intents.begin(
            Task(names={store.name: [copy.name for copy, _ in to_remove]})
        ) as intent:
            try:
                while waiting and not run.outage:
                    await self._remove_batch(run, waiting)
            finally:
                for observe in self.after_removal:
                    observe(run.removed)
            for copy, _ in waiting:
                self._record(run, verdict_on(copy, "failed", f"not tried, after: {run.outage}"))
            intent.done = not run.outage
        await remove_notes(store, [copy for copy, _ in run.removed])
        await self._report_lost_uploads(run, uploads, warnings)
        if run.failures:
            # One line and one Event, since credentials that may not delete fail on thousands.
            copy, error = run.failures[0]
            count = sum(verdict.action == "failed" for verdict in run.verdicts)
            log.error("snapshots could not be removed", count=count, store=store.name, error=str(error))
            if self._catalog:
                message = f"Failed to delete snapshot {copy.name}: {error}"
                receipts.append(self._catalog.warn(copy, "ETCDSnapshotDeleteFailed", message))
        return run.verdicts

    async def remove_unless_held(self, store: Repository, copy: Copy) -> None:
        """Remove the copy that an upload made of a snapshot which was deleted meanwhile."""
        if store.config.append_only:
            log.info("a deleted snapshot's copy stays in an append-only store", location=copy.location)
            return
        async with self._announcer.announce(store, [copy.name]) as announcement:
            if await hold_on_copy(copy, store, self.stores):
                return
            try:
                await announcement.delete(store, copy.name)
            finally:  # A delete that fails may have taken the copy all the same.
                if self._catalog:
                    self._catalog.removed(copy)
        for observe in self.after_removal:
            observe([(copy, verdict_on(copy, "removed", "its snapshot was deleted during the upload"))])
        await remove_notes(store, [copy])

    async def _remove_batch(self, run: _Progress, waiting: deque[tuple[Copy, str]]) -> None:
        """Take a batch of copies from the front of `waiting`, and remove them under one `Removal` note.

        The note allows deletes for a limited time; see `removal_announcements`. Copies that were not tried by
        then, or before the store went down, are put back into `waiting`.
        """
        batch = deque(waiting.popleft() for _ in range(min(len(waiting), _NAMES_PER_ANNOUNCEMENT)))

        async def work(announcement: Announcement) -> None:
            while batch and not run.outage:
                self._record(run, await self._remove_one(run, announcement, *batch.popleft()))
                if not announcement.allows_more:
                    return

        try:
            async with (
                self._announcer.announce(run.store, (copy.name for copy, _ in batch)) as announcement,
                task_group() as group,
            ):
                for _ in range(_PARALLEL_DELETES):
                    group.create_task(work(announcement))
        except TransientError as error:
            run.failures.append((batch[0][0], error))
        waiting.extendleft(reversed(batch))

    async def _remove_one(
        self, run: _Progress, announcement: Announcement, copy: Copy, reason: str
    ) -> Verdict:
        store = run.store
        try:
            found = await store.stat(copy.name)
            if found and not is_same_copy(copy, found):
                return verdict_on(copy, "kept", "another copy has taken this name since it was chosen")
            if found:
                if hold := await hold_on_copy(copy, store, self.stores):  # It may be newer than the plan.
                    return verdict_on(copy, "kept", hold.reason)
                await announcement.delete(store, copy.name)
        except CoordinatorError as error:
            run.failures.append((copy, error))
            if self._catalog:
                self._catalog.changed(copy)
            return verdict_on(copy, "failed", str(error))
        log.info("snapshot removed", name=copy.name, store=copy.store, reason=reason)
        if self._catalog:
            run.receipts.append(self._catalog.removed(copy))
        run.removed.append((copy, verdict := verdict_on(copy, "removed", _noting_lock(store, reason))))
        return verdict

    def _record(self, run: _Progress, verdict: Verdict) -> None:
        run.verdicts.append(verdict)
        self._observe(verdict)

    async def _report_lost_uploads(
        self, run: _Progress, uploads: Sequence[tuple[Intent, bool]], warnings: list[str]
    ) -> None:
        """Handle the unfinished `uploads` whose local copy this run has removed.

        Each one's pending record is marked, so that replication gives it up and does not wait for the copy.
        The copy's verdict says so too, and `warnings` gets a line unless the upload is still running.
        """
        removed = {copy.name: (copy, verdict, verdict.reason) for copy, verdict in run.removed}
        for intent, is_running in uploads:
            if (name := intent.name_in(run.store.name)) not in removed:
                continue
            copy, verdict, reason = removed[name]
            if not intent.task.was_saved_as(copy):
                continue
            await self._intents.mark_removed(intent, copy, reason)
            target = title(intent.task.remote)
            if is_running:
                verdict.reason += f"; its upload to {target} still runs, and cannot be retried if it fails"
                continue
            log.warning(f"a copy was removed before its upload to {target}", name=name, reason=reason)
            verdict.reason += f"; its upload to {target} was still waiting, and is given up"
            warnings.append(
                f"the upload of {name} to {target} is given up, because its local copy was removed first; "
                "'coordinator save' takes a new snapshot"
            )

    async def _unfinished_uploads(self) -> list[tuple[Intent, bool]]:
        """Return the uploads that are still wanted, each with whether it is running."""
        with contextlib.suppress(OSError):  # A hung state directory stops no removal.
            uploads = await self._intents.uploads()
            return [(one, runs) for one, runs in uploads if not (one.task.given_up or await one.withdrawn())]
        return []


def expected_verdict(store: Repository, copy: Copy, reason: str) -> Verdict:
    """Say, without asking the store, what becomes of a copy that is to be removed for `reason`."""
    if store.config.append_only:
        return verdict_on(copy, "kept", f"{reason}, but {STAYS}")
    return verdict_on(copy, "would-remove", _noting_lock(store, reason))


def _noting_lock(store: Repository, reason: str) -> str:
    if not store.config.lock_for:
        return reason
    return f"{reason}; its data stays as an old version, and is billed, until its lock ends and that expires"


async def remove_notes(store: Repository, copies: Sequence[Copy]) -> None:
    """Remove the drill results and suspicions of copies that are gone."""
    labels = {label_of(copy.name) for copy in copies}
    for kind in (Drill, Suspicion):
        with contextlib.suppress(CoordinatorError):  # The sweep finds them.
            if len(labels) > 1:
                noted = labels & (await store.notes.all(kind)).keys()
            else:
                noted = {label for label in labels if await store.notes.get(kind, label)}
            for label in noted:
                await store.notes.delete(kind, label)


def id_of(copy: Copy) -> SnapshotId:
    """Return what tells a copy's snapshot from others of the same name, as far as that is known."""
    return SnapshotId.of(copy.origin) if copy.origin else SnapshotId(cluster_uid=copy.stated_uid)
