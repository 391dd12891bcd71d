"""Finishing what a failure or a crash left open: late uploads, and the remains of saves and deletes."""

import contextlib
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import structlog

from coordinator.backup.encryption import Encryption
from coordinator.backup.given_up import GivenUpUploads
from coordinator.backup.naming import NameClaims, deliver
from coordinator.backup.outcomes import Outcomes
from coordinator.backup.replication_plan import MISSING_TIMEOUT, UploadState, is_same_volume, upload_state
from coordinator.catalog.queue import Receipt
from coordinator.core.disks import DiskHungError
from coordinator.core.errors import CoordinatorError, DamagedError, PermanentError
from coordinator.core.models import Reason
from coordinator.core.times import now
from coordinator.repository.copies import Copy, Failure, checked_time, same_snapshot
from coordinator.repository.note_types import Deletion, Hold, SnapshotId, Suspicion, label_of
from coordinator.repository.notes import with_known_suspicion, with_suspicion
from coordinator.repository.pending import Intent, Intents
from coordinator.repository.repository import Repository, copies_of
from coordinator.repository.sidecars import Origin, Stamp
from coordinator.repository.storage import LocalStore
from coordinator.retention.holds import hold_on_copy
from coordinator.retention.removal import id_of, remove_notes
from coordinator.retention.removal_announcements import Announcer

log = structlog.get_logger()

_CLEANUP_PATIENCE = timedelta(hours=24)  # After this the sweep finds the same remains by itself.


class Replicator:
    def __init__(
        self,
        intents: Intents,
        local: LocalStore,
        s3: Repository | None,
        claims: NameClaims,
        outcomes: Outcomes,
        encryption: Encryption,
    ) -> None:
        self.on_given_up: Callable[[], object] = lambda: None
        self._intents = intents
        intents.local = local
        self._given_up = GivenUpUploads(intents.state_directory)
        self._announcer = Announcer()
        self._local = local
        self._s3 = s3
        self._claims = claims
        self._outcomes = outcomes
        self._encryption = encryption
        self._failed_at: dict[Path, float] = {}
        self._owed: set[Path] = set()
        self._last_error = ""

    @property
    def pending_uploads(self) -> int:
        return len(self._owed)

    async def count_pending_uploads(self) -> int:
        """Count the waiting uploads from the state directory. It needs no pass, and changes nothing."""
        return sum(state.waits for _, state in await self._states())

    async def reasons(self) -> list[Reason]:
        """For the status: uploads that were given up, or that wait for something other than S3."""
        states = {intent.name_in("local"): state for intent, state in await self._states()}
        lost = {entry.name: entry.why for entry in await self._given_up.recent()}
        lost |= {name: state.why for name, state in states.items() if state.kind == "lost"}
        reasons = []
        if missing := [name for name, state in states.items() if state.kind == "missing"]:
            reasons.append(
                Reason(
                    level="note" if await self._local.list() else "problem",
                    text=f"The upload of {missing[0]}{_and_more(missing)} waits, "
                    f"because its local copy is missing from {self._local.directory}.",
                    remedy=f"Mount the snapshot volume within {MISSING_TIMEOUT.days} days. If the copy is "
                    f"gone for good, run 'coordinator delete {missing[0]}'.",
                )
            )
        if lost:
            name = list(lost)[-1]
            text = f"The upload of {name}{_and_more(lost)} was given up, because {lost[name]}."
            reasons.append(Reason(level="note", text=text, remedy="'coordinator save' takes a new snapshot."))
        return reasons

    async def _states(self) -> list[tuple[Intent, UploadState]]:
        return [
            (intent, await upload_state(intent, self._local, has_s3=self._s3 is not None))
            for intent, is_running in await self._intents.uploads()
            if not is_running
        ]

    async def catch_up(self) -> bool:
        """Make one pass, and say whether nothing is left. S3 is left alone after its first error."""
        try:
            left, error = await self._pass()
        except DiskHungError as hang:
            left, error = 1, str(hang)
        if error and not self._last_error:
            log.warning(
                "unfinished work waits for its store, and will be retried",
                uploads=self.pending_uploads,
                error=error,
            )
        self._last_error = error
        return not left

    async def _pass(self) -> tuple[int, str]:
        """Gives the number of intents that are left, and the first error."""
        paths = await self._intents.paths()
        self._failed_at = {path: self._failed_at.get(path, 0) for path in paths}
        # Counted first: a pass can take long, and meanwhile the status must say what waits.
        with contextlib.suppress(CoordinatorError):  # The pass reports it.
            self._owed = {intent.path for intent, state in await self._states() if state.waits}
        error, left = "", 0
        # The latest to fail goes last, so that one hopeless upload holds up no other.
        for path in sorted(paths, key=self._failed_at.__getitem__):
            async with self._intents.adopt(path) as intent:
                if intent is None:
                    self._owed.discard(path)
                    continue
                try:
                    state = await self._finish_locally(intent, ask_s3=not error)
                    if not (intent.done or error or state.kind == "missing"):
                        await self._finish_in_s3(intent, state)
                except CoordinatorError as problem:
                    error = error or str(problem)
                    self._failed_at[path] = time.monotonic()
                left += not intent.done
                if intent.done:
                    self._owed.discard(path)
        return left, error

    async def _finish_locally(self, intent: Intent, *, ask_s3: bool) -> UploadState:
        task = intent.task
        state = await upload_state(intent, self._local, has_s3=self._s3 is not None)
        # Its save may have been under way at the count.
        (self._owed.add if state.waits else self._owed.discard)(intent.path)
        await self._record(intent, state)
        if state.kind == "missing":
            return state
        if state.kind == "lost" and not (ask_s3 and await self._has_arrived(intent, state.origin)):
            await self._give_up(intent, state)
        # The sidecars may be on another volume than the copies, and then only seem to be left over.
        if "local" in task.names and await is_same_volume(intent, self._local):
            for name in task.names["local"]:
                await self._local.clear_remains(name, task.round)
        is_old = now() - (await intent.withdrawn() or intent.began) > _CLEANUP_PATIENCE
        intent.done = self._s3 is None or "s3" not in task.names or (is_old and not state.waits)
        return state

    async def _record(self, intent: Intent, state: UploadState) -> None:
        task, before = intent.task, intent.task.model_copy()
        if state.source:
            task.remember(state.source)
        elif state.kind == "missing" and not task.missing_since:
            task.missing_since = now()
            log.warning(
                "an upload waits for its local copy; is the snapshot volume mounted?",
                name=intent.name_in("local"),
                directory=str(self._local.directory),
            )
        if task != before:
            await intent.write()

    async def _has_arrived(self, intent: Intent, origin: Origin | None) -> bool:
        """Whether an earlier try got through although its answer did not."""
        if not ((s3 := self._s3) and origin):
            return False
        with contextlib.suppress(CoordinatorError):
            sent = await s3.stat(intent.name_in("s3"))
            if sent and sent.origin and SnapshotId.of(origin).agrees_with(id_of(sent)):
                self._outcomes.report(await with_known_suspicion(s3, sent), 0, [])
                return True
        return False

    async def _give_up(self, intent: Intent, state: UploadState) -> None:
        """Say so in the log, the status, the failure record and the metrics.

        The intent is marked only after the steps that can be repeated, so that a stop loses none of them.
        """
        log.error("an upload is given up", name=intent.name_in("s3"), reason=state.why)
        await self._given_up.add(intent.name_in("local"), state.why)
        await self._replace_failure(intent.name_in("s3"), state)
        intent.task.given_up = True
        await intent.write()
        self.on_given_up()

    async def _replace_failure(self, name: str, state: UploadState) -> None:
        if not (self._s3 and state.origin):
            return
        if catalog := self._outcomes.catalog:  # Or the record would go on blaming S3.
            receipts: list[Receipt] = []
            with contextlib.suppress(CoordinatorError):
                await catalog.forget(name, ["s3"], receipts)
                await catalog.published(receipts)
        missing = Copy(
            store="s3",
            name=name,
            location=self._s3.location(name),
            size=0,
            created=checked_time(name),
            node=state.origin.node,
            metadata=state.source.metadata if state.source else state.origin.to_metadata(),
            place=self._s3.place,
        )
        self._outcomes.report(Failure(missing, f"the upload is given up: {state.why}", now()), 0, [])

    async def _finish_in_s3(self, intent: Intent, state: UploadState) -> None:
        assert self._s3
        s3, task, catalog = self._s3, intent.task, self._outcomes.catalog
        first_name = intent.name_in("s3")
        for name in task.names["s3"]:
            await s3.clear_remains(name, task.round)
        if task.round:
            ours = await self._id_of(intent)
            if state.source and state.origin and not await self._is_deleted(s3, intent, ours):
                await self._upload(s3, intent, state.source, state.origin)
            # Asked again afterwards: a delete that ran meanwhile found nothing to remove.
            if deleted := await self._is_deleted(s3, intent, ours):
                log.info("an upload is called off, because its snapshot was deleted", name=first_name)
                await self._take_back(s3, intent, ours)
            if catalog and (deleted or (intent.name_in("s3") != first_name and not task.given_up)):
                with contextlib.suppress(CoordinatorError):  # The failure record would expire anyway.
                    await catalog.forget(first_name, ["s3"], [])
        intent.done = True

    async def _id_of(self, intent: Intent) -> SnapshotId:
        """Which snapshot a save made. If it left no trace, only its round is known."""
        if origin := Origin.from_metadata(intent.task.origin):
            return SnapshotId.of(origin)
        if (mark := await intent.withdrawal()) and mark.snapshot:
            return mark.snapshot
        return SnapshotId(round=intent.task.round)

    async def _take_back(self, s3: Repository, intent: Intent, ours: SnapshotId) -> None:
        """Remove the copy that an upload made of a deleted snapshot, unless it is held."""
        copy = await s3.stat(intent.name_in("s3"))
        if not (copy and copy.origin and ours.agrees_with(id_of(copy))):
            return
        # Clusters with one schedule have the same round ids, so a marker must name this very copy.
        in_doubt = copy.origin.trigger == "scheduled" and not ours.etcd_cluster_id
        if in_doubt and not await self._is_marked(s3, intent, id_of(copy)):
            return
        async with self._announcer.announce(s3, [copy.name]) as announcement:
            if await hold_on_copy(copy, s3, {"local": self._local, "s3": s3}):
                return
            try:
                await announcement.delete(s3, copy.name)
            finally:  # A delete that fails may have taken the copy all the same.
                if catalog := self._outcomes.catalog:
                    catalog.removed(copy)
        await remove_notes(s3, [copy])

    async def _upload(self, s3: Repository, intent: Intent, source: Copy, origin: Origin) -> None:
        async def is_free(name: str) -> bool:
            with contextlib.suppress(PermanentError):  # A key with put rights alone cannot tell.
                return all(same_snapshot(copy, source) for copy in await copies_of(s3, name))
            return True

        async def next_name(name: str) -> str:
            """Notes go by name, so they are kept off the names of other snapshots."""
            while not await is_free(name := await self._claims.after(name, origin.node)):
                pass
            await self._pass_notes_on(source, s3, name)
            return name

        started, sent = now(), None
        # An earlier try may have got through, and encrypting again would not give the same bytes.
        with contextlib.suppress(PermanentError):
            sent = await s3.stat(intent.name_in("s3"))
        if sent and same_snapshot(sent, source):
            await self._pass_notes_on(source, s3, sent.name)
            await self._report(sent, source, 0)
            return
        name = self._encryption.name_in_s3(intent.name_in("s3"))  # encrypt-to may have changed since.
        if await is_free(name):
            await self._pass_notes_on(source, s3, name)
        else:
            name = await next_name(name)
        if name != intent.name_in("s3"):
            await intent.rename("s3", name)
        try:
            async with self._local.reopen(source) as plain, self._encryption.for_s3(plain) as spool:
                copy = await deliver(s3, spool, Stamp(origin, source.metadata), intent, next_name)
        except DamagedError as error:
            await self._give_up(intent, UploadState("lost", source, origin, str(error)))
            return
        await self._report(copy, source, (now() - started).total_seconds())

    async def _report(self, copy: Copy, source: Copy, seconds: float) -> None:
        """The upload of a suspect copy must not count as a success."""
        suspicion = (await with_suspicion(self._local, source)).suspicion
        self._outcomes.report(replace(copy, suspicion=suspicion), seconds, [])

    async def _pass_notes_on(self, source: Copy, s3: Repository, name: str) -> None:
        """Copy the local suspicion and hold to S3. A longer hold that is already there stays."""
        if suspicion := await self._local.notes.get(Suspicion, label_of(source.name)):
            await s3.notes.put(label_of(name), suspicion)
        if hold := await self._local.notes.get(Hold, label_of(source.name)):
            with contextlib.suppress(PermanentError):  # A key with put rights alone.
                if (theirs := await s3.notes.get(Hold, label_of(name))) and not hold.outlasts(theirs):
                    return
            await s3.notes.put(label_of(name), hold)

    async def _is_deleted(self, s3: Repository, intent: Intent, ours: SnapshotId) -> bool:
        return bool(await intent.withdrawn()) or await self._is_marked(s3, intent, ours)

    async def _is_marked(self, s3: Repository, intent: Intent, snapshot: SnapshotId) -> bool:
        try:
            markers = await s3.notes.all(Deletion)
        except PermanentError:  # A key with put rights alone cannot see them, and must still upload.
            return False
        names = [name for group in intent.task.names.values() for name in group]
        return any(marker.covers(name, snapshot) for marker in markers.values() for name in names)


def _and_more(names: Collection[str]) -> str:
    return f" (and {len(names) - 1} more)" if len(names) > 1 else ""
