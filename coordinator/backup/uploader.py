"""Uploads a stored local copy to a remote, or reports that this is given up. `replication` decides which."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import structlog
from pydantic import AwareDatetime, BaseModel

from coordinator.backup.encryption import Encryption
from coordinator.backup.naming import NameClaims, deliver
from coordinator.backup.outcomes import Outcomes, failed_copy
from coordinator.backup.replication_plan import Step
from coordinator.catalog.queue import Receipt
from coordinator.core.disks import disk_at
from coordinator.core.errors import CoordinatorError, DamagedError, PermanentError, describe
from coordinator.core.files import write_file
from coordinator.core.times import now
from coordinator.repository.copies import Copy, same_snapshot
from coordinator.repository.note_types import MARKER_LIFETIME, Hold, SnapshotId, Suspicion, label_of
from coordinator.repository.notes import with_known_suspicion, with_suspicion
from coordinator.repository.pending import Intent
from coordinator.repository.repository import Repository, copies_of
from coordinator.repository.sidecars import Origin, Stamp
from coordinator.repository.storage import LocalStore

log = structlog.get_logger()


_KEPT_FOR = MARKER_LIFETIME  # The backfill uploads no copy that is older than this.
_MAX_ENTRIES = 1000


class UploadEntry(BaseModel):
    """One upload that will not be tried again, with the reason and the time of that decision."""

    name: str
    why: str
    time: AwareDatetime


class _Document(BaseModel):
    version: int = 1
    uploads: list[UploadEntry] = []


class UploadList:
    """A file in the state directory that lists, for seven days, uploads that will not be tried again.

    `given-up.json` has those that were given up, so that the status shows them after a restart too.
    `no-backfill.json` has the others that the backfill must not make.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._disk = disk_at(path.parent)
        self._lock = asyncio.Lock()
        self._unwritten: list[UploadEntry] = []

    async def recent(self) -> list[UploadEntry]:
        """Return the entries, oldest first. A file that cannot be read counts as empty."""
        stored = []
        with contextlib.suppress(OSError, ValueError):
            content = await self._disk.run_briefly(self._path.read_bytes)
            stored = _Document.model_validate_json(content).uploads
        by_name = {entry.name: entry for entry in stored + self._unwritten}
        return [entry for entry in by_name.values() if now() - entry.time < _KEPT_FOR][-_MAX_ENTRIES:]

    async def add(self, name: str, why: str) -> None:
        """Add an entry. If the file cannot be written, this process still remembers it."""
        entry = UploadEntry(name=name, why=why, time=now().replace(microsecond=0))
        async with self._lock:
            self._unwritten = [*self._unwritten, entry][-_MAX_ENTRIES:]
            content = _Document(uploads=await self.recent()).model_dump_json().encode()
            try:
                await self._disk.run(write_file, self._path, content)
                self._unwritten = []
            except OSError as error:
                log.warning("cannot use the state directory", path=str(self._path), error=describe(error))


@dataclass(frozen=True)
class Uploader:
    """Makes late uploads, which read the local copy and not etcd's stream. Each has a pending record."""

    local: LocalStore
    claims: NameClaims
    encryption: Encryption
    outcomes: Outcomes
    given_up: UploadList
    count_given_up: Callable[[], object]

    async def upload(self, remote: Repository, intent: Intent, source: Copy, origin: Origin) -> None:
        """Upload the local copy `source` with its hold and suspect note, and report the new copy.

        `intent` is the upload's pending record, and `origin` the data for the sidecar. If an earlier try has
        already stored the copy, that one is reported instead. If another snapshot has the name, the next free
        second is used. If `source` proves damaged, the upload is given up.
        """

        async def is_free(name: str) -> bool:
            with contextlib.suppress(PermanentError):  # Write-only S3 credentials cannot check.
                return all(same_snapshot(copy, source) for copy in await copies_of(remote, name))
            return True

        async def next_name(name: str) -> str:
            """Find a later name that no other snapshot has, since notes go by name, and copy the notes."""
            while not await is_free(name := await self.claims.after(name, origin.node)):
                pass
            await self._copy_notes(source, remote, name)
            return name

        started, sent = now(), None
        # An earlier try may have got through, and encrypting again would not give the same bytes.
        with contextlib.suppress(PermanentError):
            sent = await remote.stat(intent.name_in(remote.name))
        if sent and same_snapshot(sent, source):
            await self._copy_notes(source, remote, sent.name)
            await self._report(sent, source, 0)
            return
        # The recipients may have changed since the save.
        name = self.encryption.name_in(remote, intent.name_in(remote.name))
        if await is_free(name):
            await self._copy_notes(source, remote, name)
        else:
            name = await next_name(name)
        if name != intent.name_in(remote.name):
            await intent.rename(remote.name, name)
        try:
            async with (
                self.local.reopen(source) as plain,
                self.encryption.spool_for(remote, plain, self.local) as spool,
            ):
                copy = await deliver(remote, spool, Stamp(origin, source.metadata), intent, next_name)
        except DamagedError as error:
            await self.give_up(remote, intent, Step("give-up", str(error), source, origin))
            return
        await self._report(copy, source, (now() - started).total_seconds())

    async def report_if_arrived(self, remote: Repository, intent: Intent, step: Step) -> bool:
        """Check whether the remote already has the snapshot, and if so report that copy and return True.

        An earlier try may have succeeded although its response was lost. False if the remote cannot be read.
        """
        with contextlib.suppress(CoordinatorError):
            ours = step.origin and SnapshotId.of(step.origin)
            sent = await remote.stat(intent.name_in(remote.name)) if ours else None
            if ours and sent and sent.origin and ours.agrees_with(SnapshotId.of(sent.origin)):
                self.outcomes.report(await with_known_suspicion(remote, sent), 0, [])
                return True
        return False

    async def give_up(self, remote: Repository | None, intent: Intent, step: Step) -> None:
        """Abandon an upload, and show that in the log, the status, the failure record and the metrics.

        The pending record is marked as given up only after the log, the status and the failure record are
        done. If the process dies before that, the next pass repeats them. `remote` is None if the store is no
        longer configured.
        """
        name = intent.name_in(intent.task.remote)
        log.error("an upload is given up", name=name, reason=step.reason)
        await self.given_up.add(intent.task.local_names[0], step.reason)
        if remote and step.origin:
            await self.forget_failure(remote, name, wait=True)  # Or it would go on blaming the remote.
            metadata = step.source.metadata if step.source else step.origin.to_metadata()
            message = f"the upload is given up: {step.reason}"
            self.outcomes.report(failed_copy(remote, name, step.origin.node, metadata, message), 0, [])
        intent.task.given_up = True
        await intent.write()
        self.count_given_up()

    async def forget_failure(self, remote: Repository, name: str, *, wait: bool = False) -> None:
        """Remove the catalog's failure record for the upload of `name`. With `wait`, wait until it is gone.

        Errors are ignored, since failure records expire anyway.
        """
        if catalog := self.outcomes.catalog:
            receipts: list[Receipt] = []
            with contextlib.suppress(CoordinatorError):
                await catalog.forget(name, [remote.name], receipts)
                if wait:
                    await catalog.published(receipts)

    async def _report(self, copy: Copy, source: Copy, seconds: float) -> None:
        """Report the uploaded `copy`. If the local `source` is suspect, so is the copy."""
        suspicion = (await with_suspicion(self.local, source)).suspicion
        self.outcomes.report(replace(copy, suspicion=suspicion), seconds, [])

    async def _copy_notes(self, source: Copy, remote: Repository, name: str) -> None:
        """Copy the suspect note and the hold of the local copy `source`, if any, to `name` in the remote.

        A hold that the remote already has is replaced only by one that lasts longer.
        """
        if suspicion := await self.local.notes.get(Suspicion, label_of(source.name)):
            await remote.notes.put(label_of(name), suspicion)
        if hold := await self.local.notes.get(Hold, label_of(source.name)):
            with contextlib.suppress(PermanentError):  # Write-only S3 credentials cannot read it.
                if (theirs := await remote.notes.get(Hold, label_of(name))) and not hold.outlasts(theirs):
                    return
            await remote.notes.put(label_of(name), hold)
