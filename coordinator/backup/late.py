"""Finishing what a failure or a crash left open: late uploads, and the remains of saves and deletes."""

import contextlib
import time
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import structlog

from coordinator.backup.delivery import deliver
from coordinator.backup.encryption import Encryption
from coordinator.backup.intents import Intent, Intents
from coordinator.backup.naming import NameClaims
from coordinator.backup.outcomes import Outcomes
from coordinator.catalog.queue import Receipt
from coordinator.model import names
from coordinator.model.copies import Copy, Failure
from coordinator.model.errors import CoordinatorError, DamagedError, PermanentError
from coordinator.model.notes import Deletion, Hold, label_of
from coordinator.model.sidecars import Origin, Stamp
from coordinator.model.times import now
from coordinator.stores.base import Store
from coordinator.stores.local import LocalStore
from coordinator.stores.noted import hold_on

log = structlog.get_logger()

_CLEANUP_PATIENCE = timedelta(hours=24)  # After this the sweep finds the same remains by itself.


class LateWork:
    def __init__(
        self,
        intents: Intents,
        local: LocalStore,
        s3: Store | None,
        claims: NameClaims,
        outcomes: Outcomes,
        encryption: Encryption,
    ) -> None:
        self._intents = intents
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

    async def catch_up(self) -> bool:
        """One pass; whether nothing is left. S3 is left alone after its first error."""
        paths = await self._intents.paths()
        self._failed_at = {path: self._failed_at.get(path, 0) for path in paths}
        # Counted first: a pass can take long, and meanwhile the status must say what waits.
        self._owed = {path for path in paths if await self._owes_upload(path)}
        error, left = "", 0
        # The latest to fail goes last, so that one hopeless upload holds up no other.
        for path in sorted(paths, key=self._failed_at.__getitem__):
            async with self._intents.adopt(path) as intent:
                if intent is None:
                    self._owed.discard(path)
                    continue
                try:
                    if source := await self._finish_locally(intent):
                        self._owed.add(path)  # Its save may have been under way at the count.
                    if not (intent.done or error):
                        await self._finish_in_s3(intent, source)
                except CoordinatorError as problem:
                    error = error or str(problem)
                    self._failed_at[path] = time.monotonic()
                left += not intent.done
                if intent.done:
                    self._owed.discard(path)
        if error and not self._last_error:
            log.warning(
                "unfinished work waits for its store, and will be retried",
                uploads=self.pending_uploads,
                error=error,
            )
        self._last_error = error
        return not left

    async def _owes_upload(self, path: Path) -> bool:
        async with self._intents.adopt(path) as intent:
            if intent and self._s3 and "s3" in intent.task.names:
                with contextlib.suppress(CoordinatorError):  # The pass reports it.
                    return await self._source(intent) is not None
        return False

    async def _source(self, intent: Intent) -> Copy | None:
        """The local copy that S3 is owed, if there is one."""
        task = intent.task
        if not (task.round and task.names.get("local")) or await intent.withdrawn():
            return None
        copy = await self._local.stat(intent.name_in("local"))
        # A save that died early may have lost its name to another.
        return copy if copy and copy.origin and copy.origin.round == task.round else None

    async def _finish_locally(self, intent: Intent) -> Copy | None:
        task = intent.task
        for name in task.names.get("local", []):
            await self._local.clear_remains(name, task.round)
        source = await self._source(intent)
        given_up = source is None and now() - (await intent.withdrawn() or intent.began) > _CLEANUP_PATIENCE
        intent.done = self._s3 is None or "s3" not in task.names or given_up
        return None if intent.done else source

    async def _finish_in_s3(self, intent: Intent, source: Copy | None) -> None:
        assert self._s3
        s3, task, catalog = self._s3, intent.task, self._outcomes.catalog
        first_name = intent.name_in("s3")
        for name in task.names["s3"]:
            await s3.clear_remains(name, task.round)
        if task.round:
            if source and source.origin and not await self._is_deleted(s3, intent):
                await self._upload(s3, intent, source, source.origin)
            # Asked again afterwards: a delete that ran meanwhile found nothing to remove.
            if deleted := await self._is_deleted(s3, intent):
                await self._take_back(s3, intent)
            if catalog and (deleted or intent.name_in("s3") != first_name):
                with contextlib.suppress(CoordinatorError):  # The failure record would expire anyway.
                    await catalog.forget(first_name, ["s3"], [])
        intent.done = True

    async def _take_back(self, s3: Store, intent: Intent) -> None:
        copy = await s3.stat(intent.name_in("s3"))
        if not (copy and copy.origin and copy.origin.round == intent.task.round):
            return
        if await hold_on(copy.name, s3, {"local": self._local, "s3": s3}):
            return
        try:
            await s3.delete(copy.name)
        finally:  # A delete that fails may have taken the copy all the same.
            if catalog := self._outcomes.catalog:
                catalog.removed(copy)

    async def _upload(self, s3: Store, intent: Intent, source: Copy, origin: Origin) -> None:
        started, sent = now(), None
        # An earlier try may have got through, and encrypting again would not give the same bytes.
        with contextlib.suppress(PermanentError):
            sent = await s3.stat(intent.name_in("s3"))
        if sent and sent.origin == origin:
            await self._pass_hold_on(source, s3, sent.name)
            self._outcomes.report(sent, 0, [])
            return
        if (name := self._encryption.name_in_s3(intent.name_in("s3"))) != intent.name_in("s3"):
            await intent.rename("s3", name)  # encrypt-to has changed since.
        try:
            async with self._local.reopen(source) as plain, self._encryption.for_s3(plain) as spool:
                await self._pass_hold_on(source, s3, name)
                copy = await deliver(
                    s3,
                    spool,
                    Stamp(origin, source.metadata),
                    intent,
                    lambda name: self._claims.after(name, origin.node),
                )
        except DamagedError as error:
            name = intent.name_in("s3")
            if catalog := self._outcomes.catalog:  # Or the record would go on blaming S3.
                receipts: list[Receipt] = []
                with contextlib.suppress(CoordinatorError):
                    await catalog.forget(name, ["s3"], receipts)
                    await catalog.published(receipts)
            missing = replace(
                source,
                store="s3",
                name=name,
                location=s3.location(name),
                size=0,
                node=origin.node,
                place=s3.place,
            )
            failure = Failure(missing, f"the upload is given up: {error}", now())
            self._outcomes.report(failure, 0, [])
            return
        if copy.name != name:
            await self._pass_hold_on(source, s3, copy.name)
        self._outcomes.report(copy, (now() - started).total_seconds(), [])

    async def _pass_hold_on(self, source: Copy, s3: Store, name: str) -> None:
        """It never shortens one that another machine has set in S3 meanwhile."""
        if hold := await self._local.notes.get(Hold, label_of(source.name)):
            with contextlib.suppress(PermanentError):  # A key with put rights alone.
                if (theirs := await s3.notes.get(Hold, label_of(name))) and not hold.outlasts(theirs):
                    return
            await s3.notes.put(label_of(name), hold)

    async def _is_deleted(self, s3: Store, intent: Intent) -> bool:
        if await intent.withdrawn():
            return True
        try:
            markers = await s3.notes.all(Deletion)
        except PermanentError:  # A key with put rights alone cannot see them, and must still upload.
            return False
        ours = {names.snapshot_of(name) for group in intent.task.names.values() for name in group}
        return any(not ours.isdisjoint(marker.names) for marker in markers.values())
