"""Saves one member to every store. `Saver.save` shows the steps in order.

etcd's stream is read once, into a spool file. The uploads follow that file at their own speed, so no remote
ever slows etcd. Whatever goes wrong comes back as a result, one for each store.
"""

import asyncio
import os
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace

import structlog

from coordinator.backends.spool import Spool
from coordinator.backup.capture import SpoolError, capture
from coordinator.backup.encryption import Encryption
from coordinator.backup.gate import HoldName
from coordinator.backup.models import CopyResult, Progress
from coordinator.backup.naming import NameClaims, deliver
from coordinator.backup.outcomes import failed_copy
from coordinator.backup.space import SpaceBudget, SpareDirectory
from coordinator.config.repositories import StoreName, title
from coordinator.core import names
from coordinator.core.disks import DiskHungError
from coordinator.core.errors import CoordinatorError, TransientError, describe
from coordinator.core.tasks import AbandonedError, Interrupter, task_group
from coordinator.datastores.etcd.cluster import SnapshotSource, UnreachableError
from coordinator.datastores.etcd.locks import MemberLocks
from coordinator.datastores.etcd.members import Member, Membership
from coordinator.datastores.kinds import TRAITS
from coordinator.datastores.live import Datastore
from coordinator.repository.copies import Copy, Failure
from coordinator.repository.objects import copy_key
from coordinator.repository.pending import Intent, Intents
from coordinator.repository.pending_records import Task
from coordinator.repository.repository import Repository
from coordinator.repository.sidecars import Stamp
from coordinator.repository.storage import Storage

log = structlog.get_logger()

_RESCUE_HINT = "without quorum, 'coordinator rescue' makes a snapshot from a stopped member's data"
_ALARM_DOUBT = "etcd's CORRUPT alarm was raised, and no comparison has cleared its member"
_LEFT_TO_SERVE = TransientError("the upload was still running when this process ended", "'serve' retries it")

MAX_WAITING = 64
MAX_SCHEDULED_UPLOADS = 3  # For each member and remote. Each holds memory, descriptors and a spool file.


@dataclass(eq=False)
class Save:
    """One member's save while it runs: what to write into its sidecars, and how far it has come."""

    stamp: Stamp
    progress: Progress
    # Publishes one store's outcome at once, so that the local copy is recorded while the uploads go on.
    on_outcome: Callable[[Copy | Failure], CopyResult]
    name: str = ""
    settled: set[StoreName] = field(default_factory=set)  # The stores that have an outcome.
    results: list[CopyResult] = field(default_factory=list)
    uploaded: dict[StoreName, int] = field(default_factory=dict)  # Bytes so far, by remote.
    intents: list[Intent] = field(default_factory=list)  # Its pending records.
    # Closes the pending record of the upload to each remote, which lets replication retry it.
    closers: dict[StoreName, AsyncExitStack] = field(default_factory=dict)
    # Set once the save has ended, or has a copy and only uploads to optional stores are left.
    required_ended: asyncio.Event = field(default_factory=asyncio.Event)
    spare: SpareDirectory | None = None  # Holds its spool, if the snapshot directory cannot.
    streamed: bool = False  # Whether bytes may exist under its name.
    device: int | None = None  # Of the snapshot directory, once a spool was opened there.
    # For a save with a hold: `Gatekeeper.holding_ahead`, with the duration filled in.
    holding: Callable[[StoreName], AbstractAsyncContextManager[HoldName]] | None = None

    def settle(self, outcome: Copy | Failure) -> None:
        """Record one store's outcome."""
        self.settled.add(outcome.store if isinstance(outcome, Copy) else outcome.copy.store)
        self.results.append(self.on_outcome(outcome))

    def succeeded_in(self, store: StoreName) -> bool:
        return any(result.store == store and not result.error for result in self.results)


class MemberQueue:
    """Lets one save at a time stream from a member, and counts the saves that are in line."""

    def __init__(self) -> None:
        self.saves = 0  # Waiting, streaming or still uploading.
        self._lock = asyncio.Lock()
        self._last_freeze: UnreachableError | None = None

    @property
    def full(self) -> bool:
        return self.saves > MAX_WAITING

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Wait until no other save streams from the member.

        If the member freezes, the waiting saves fail with the one ahead, rather than each waiting for a
        timeout.
        """
        freeze_before = self._last_freeze
        async with self._lock:
            if self._last_freeze and self._last_freeze is not freeze_before:
                raise UnreachableError(self._last_freeze.cause, self._last_freeze.remedy)
            try:
                yield
            except UnreachableError as error:
                self._last_freeze = error
                raise


# A save's upload tasks, by remote. One that ends with an error has no outcome yet: the spool's disk hung.
_Uploads = dict[StoreName, asyncio.Task[DiskHungError | None]]


@dataclass
class Saver:
    """Streams a member's snapshot from the datastore into the local store and every remote."""

    datastore: Datastore
    storage: Storage
    claims: NameClaims
    intents: Intents
    encryption: Encryption
    space: SpaceBudget  # Of the snapshot directory.
    spares: Sequence[SpareDirectory]  # The first that has room is used when the snapshot directory fails.
    compress: bool
    locks: MemberLocks | None = None  # Keep a member's streams apart from its defragmentation.

    def __post_init__(self) -> None:
        self.stores, self.local, self.remotes = self.storage.stores, self.storage.local, self.storage.remotes
        self.interrupter = Interrupter()
        self.queues: dict[int, MemberQueue] = defaultdict(MemberQueue)  # By member id.
        self._running: set[Save] = set()

    async def save(self, save: Save, member: Member, membership: Membership) -> list[CopyResult]:
        """Save one member, and return one result for each store. A failure is a result, and is not raised."""
        queue = self.queues[member.id]
        async with self._failures_as_results(save), AsyncExitStack() as reading:
            await self._hold_off_defrag(reading, member)
            source = await self._prepare(save, member, membership)
            try:
                async with AsyncExitStack() as stack:
                    async with queue.turn():
                        save.name = await self._claim_name(save)
                        spool = await self._open_spool(stack, save, source)
                        uploads = await self._start_uploads(stack, save, spool)
                        await self._stream(save, source, spool)
                    await reading.aclose()
                    # The uploads outlive the turn, so that a slow remote delays no further local copy.
                    await self._store(save, self.local, spool)
                    self._fail_excess_uploads(save)
                    await self._finish_uploads(save, uploads)
            except SpoolError as error:
                await reading.aclose()
                await self._upload_from_spare_directory(save, source, member, error)
        return save.results

    async def fail(self, save: Save, error: Exception) -> list[CopyResult]:
        """Report the error for every store that has no outcome yet, and return all results of the save."""
        save.name = save.name or await self._claim_name(save)
        for store in self.stores.values():
            if store.name not in save.settled:
                is_retried = not store.config.required and save.succeeded_in(self.local.name)
                cause = _LEFT_TO_SERVE if is_retried and isinstance(error, AbandonedError) else error
                save.settle(_failure(save, store, self.encryption.name_in(store, save.name), cause))
        return save.results

    def is_streaming(self) -> bool:
        """Whether any running save has yet to make its local copy."""
        return any(self.local.name not in save.settled for save in self._running)

    @asynccontextmanager
    async def _failures_as_results(self, save: Save) -> AsyncIterator[None]:
        """Run a save's steps in this block, and turn any exception into a failure for each unfinished store.

        Meanwhile the save is listed in `_running`, and `interrupter` can abort it, as at shutdown.
        """
        self._running.add(save)
        try:
            async with self.interrupter.scope():
                yield
        except Exception as error:
            await self.fail(save, error)
        finally:
            self._running.remove(save)

    async def _hold_off_defrag(self, reading: AsyncExitStack, member: Member) -> None:
        """Wait until the member is not being defragmented, and keep it so until `reading` is closed."""
        if self.locks:
            await reading.enter_async_context(self.locks.streaming(member.id))

    async def _prepare(self, save: Save, member: Member, membership: Membership) -> SnapshotSource:
        """Check the member, and add what it says about itself to the save's sidecar."""
        try:
            source = await self.datastore.prepare(member, membership)
        except UnreachableError as error:
            if not TRAITS[self.datastore.kind].has_members:
                raise
            raise _with_rescue_hint(error) from error
        save.stamp, save.progress.total = _stamped(save.stamp, source), source.size
        return source

    async def _claim_name(self, save: Save) -> str:
        """Return a name with the current second, or the next one that is free for this node."""
        origin, second = save.stamp.origin, int(self.local.now().timestamp())
        while True:
            second = await self.claims.next_free(origin.node, second)
            name = names.snapshot_name(
                origin.prefix, origin.node, second, compressed=self.compress, datastore=self.datastore.kind
            )
            with suppress(DiskHungError):  # The stores refuse a name that is taken.
                if await self.local.disk.run_briefly(os.path.lexists, copy_key(self.local.backend, name)):
                    continue
            return name

    async def _open_spool(self, stack: AsyncExitStack, save: Save, source: SnapshotSource) -> Spool:
        """Open a spool in the snapshot directory, and reserve space for it. Raises `SpoolError`."""
        encrypted, origin = self.encryption.count(self.remotes), save.stamp.origin
        try:
            spool = await stack.enter_async_context(self.local.open_spool(save.name))
            save.device = (await spool.file.run(os.fstat, spool.descriptor)).st_dev
            reservation = self.space.reserve(
                spool,
                source.size,
                compressed=self.compress,
                encrypted=encrypted,
                origin=origin,
                scratch=self.datastore.needs_scratch,
            )
            await stack.enter_async_context(reservation)
        except (CoordinatorError, OSError) as error:
            raise SpoolError.caused_by(error) from error
        return spool

    async def _start_uploads(self, stack: AsyncExitStack, save: Save, spool: Spool) -> _Uploads:
        """Write the pending records, and start an upload to each remote that has no outcome yet.

        Each remote gets a record of its own, so that its upload is retried by itself.
        """
        remotes = [remote for remote in self.remotes if remote.name not in save.settled]
        local: list[Repository] = [] if save.spare else [self.local]
        save.intents = []
        for stores in [[*local, remote] for remote in remotes] or [local]:
            names_in = {store.name: [self.encryption.name_in(store, save.name)] for store in stores}
            record = self.intents.begin(Task(round=save.stamp.origin.round, names=names_in))
            save.closers[stores[-1].name] = closer = await stack.enter_async_context(AsyncExitStack())
            save.intents.append(await closer.enter_async_context(record))
        group = await stack.enter_async_context(task_group())
        return {remote.name: group.create_task(self._store(save, remote, spool)) for remote in remotes}

    async def _stream(self, save: Save, source: SnapshotSource, spool: Spool) -> None:
        save.streamed = True
        try:
            await capture(source, save.name, spool, save.progress, self.datastore)
        except TransientError as error:
            if source.quorum:
                raise
            raise _with_rescue_hint(error) from error

    async def _store(self, save: Save, store: Repository, spool: Spool) -> DiskHungError | None:
        """Put the spool into one store, and report the copy or the failure through `save.settle`.

        If an upload fails because the snapshot directory, which holds the spool, hangs, nothing is reported
        and that error is returned. The caller can then try again with a spool in a spare directory.
        """
        intent, *others = [intent for intent in save.intents if store.name in intent.task.names]
        awaited = [remote for remote in self.remotes if remote.config.required] or self.remotes

        def on_progress(size: int) -> None:
            if store.shared:
                save.uploaded[store.name] = size
                save.progress.uploaded = min(save.uploaded.get(remote.name, 0) for remote in awaited)

        async def next_name(_: str) -> str:
            name = self.encryption.name_in(store, await self._claim_name(save))
            # The local copy is in every remote's pending record, and `deliver` updates only one.
            for other in others:
                await other.rename(store.name, name)
            if hold:
                await hold(name)
            return name

        outcome: Copy | Failure
        try:
            async with (
                save.holding(store.name) if save.holding else nullcontext() as hold,
                self.encryption.spool_for(store, spool, save.spare or self.local) as content,
            ):
                if hold:  # Before the copy exists, so that no prune ever sees it without its hold.
                    await hold(intent.name_in(store.name))
                outcome = await deliver(store, content, save.stamp, intent, next_name, on_progress)
        except Exception as error:
            if isinstance(error, DiskHungError) and store.shared and not save.spare:
                return error
            outcome = _failure(save, store, intent.name_in(store.name), error)
        save.settle(outcome)
        return None

    def _fail_excess_uploads(self, save: Save) -> None:
        """Fail a save's upload to each remote that already has too many from this node running.

        Only uploads that nobody waits for count: those of scheduled saves, and those to optional stores.
        The limit is `MAX_SCHEDULED_UPLOADS`, so that a slow remote cannot pile up memory and spool files. The
        pending record stays, so replication uploads the local copy later.
        """
        uploading = [
            other
            for other in self._running
            if other.progress.node == save.progress.node and self.local.name in other.settled
        ]
        for remote in self.remotes:
            unfinished = [
                other
                for other in uploading
                if remote.name not in other.settled
                and (other.stamp.origin.trigger == "scheduled" or not remote.config.required)
            ]
            if save in unfinished and len(unfinished) > MAX_SCHEDULED_UPLOADS:
                error = TransientError(
                    f"the uploads of {MAX_SCHEDULED_UPLOADS} earlier rounds are still running, "
                    "so the local copy is uploaded later",
                    f"check the connection to {title(remote.name)}",
                )
                save.settle(_failure(save, remote, self.encryption.name_in(remote, save.name), error))

    async def _finish_uploads(self, save: Save, uploads: _Uploads) -> None:
        """Wait for the uploads, and close each one's pending record as soon as it has ended.

        So a failed upload is retried while that to another remote still runs.
        """
        for remote in uploads.keys() & save.settled:  # It has ended, or was failed as one too many.
            uploads[remote].cancel()
        running, hang = dict(uploads), None
        while running:
            has_copy = any(not result.error for result in save.results)
            if has_copy and not hang and not any(self.stores[name].config.required for name in running):
                save.required_ended.set()
            await asyncio.wait(running.values(), return_when=asyncio.FIRST_COMPLETED)
            for remote, upload in list(running.items()):
                if upload.done():
                    hang = hang or (None if upload.cancelled() else upload.result())
                    del running[remote]
                    await self._close_record(save, remote)
        if not uploads:
            await self._close_record(save, self.local.name)
        if hang:
            # Replication can upload a local copy later. Without one, the upload needs another spool.
            raise hang if save.succeeded_in(self.local.name) else SpoolError.caused_by(hang)

    async def _close_record(self, save: Save, store: StoreName) -> None:
        """Release the pending record for `store`. It is removed if all of its copies were made."""
        intent = next(intent for intent in save.intents if store in intent.task.names)
        intent.done = all(map(save.succeeded_in, intent.task.names)) and not await intent.withdrawn()
        await save.closers[store].aclose()

    async def _upload_from_spare_directory(
        self, save: Save, source: SnapshotSource, member: Member, cause: SpoolError
    ) -> None:
        """Fail the local copy, and stream the member again for the remotes alone.

        The snapshot directory is full or hung, so this spool lies in a spare directory.
        """
        if self.local.name not in save.settled:
            save.settle(_failure(save, self.local, save.name, cause))
            self._fail_excess_uploads(save)
        if save.settled == self.stores.keys():
            return
        async with AsyncExitStack() as stack:
            async with AsyncExitStack() as reading:
                await self._hold_off_defrag(reading, member)
                await reading.enter_async_context(self.queues[member.id].turn())
                spool = await self._open_spare_spool(stack, save, source, cause)
                if save.streamed:  # The first try may still appear locally, with other bytes.
                    save.name = await self._claim_name(save)
                uploads = await self._start_uploads(stack, save, spool)
                await self._stream(save, source, spool)
            await self._finish_uploads(save, uploads)

    async def _open_spare_spool(
        self, stack: AsyncExitStack, save: Save, source: SnapshotSource, cause: SpoolError
    ) -> Spool:
        """Open a spool in the first spare directory that has room. Raises `SpoolError` if none has."""
        encrypted = self.encryption.count(self.remotes)
        failed_device, refusals = None if cause.hung else save.device, []
        for spare in self.spares:
            try:
                reservation = spare.reserve(
                    source.size,
                    self.compress,
                    encrypted,
                    not_on=failed_device,
                    scratch=self.datastore.needs_scratch,
                )
                save.spare = spare
                return await stack.enter_async_context(reservation)
            except (CoordinatorError, OSError) as error:
                refusals.append(f"{spare.directory} ({SpoolError.caused_by(error).cause})")
        tried = " or ".join(refusals) or "another directory"
        raise SpoolError(f"{cause}; the upload could not use {tried} instead") from cause


def _stamped(stamp: Stamp, source: SnapshotSource) -> Stamp:
    origin = replace(
        stamp.origin,
        cluster_uid=source.uid or stamp.origin.cluster_uid,
        uid_absent=source.uid == "" and not stamp.origin.cluster_uid,
        read_began=source.read_began,
        read_ended=source.read_ended,
        etcd_cluster_id=source.cluster_id,
        etcd_version=source.version,
        revision_at_least=source.revision,
        quorum=source.quorum,
        database_size=source.size,
        doubt=stamp.origin.doubt or (_ALARM_DOUBT if source.corrupt_alarm else ""),
    )
    return replace(stamp, origin=origin)


def _with_rescue_hint(error: TransientError) -> TransientError:
    return type(error)(error.cause, "; ".join(filter(None, [error.remedy, _RESCUE_HINT])))


def _failure(save: Save, store: Repository, name: str, error: BaseException) -> Failure:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if not isinstance(error, CoordinatorError | AbandonedError):
        log.error("unexpected error in a save", exc_info=error)
    return failed_copy(store, name, save.stamp.origin.node, save.stamp.metadata(), describe(error))
