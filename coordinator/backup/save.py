"""Saving one member to every store. Whatever goes wrong comes back as a value, one for each store."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path

import structlog

from coordinator.backends.spool import Spool
from coordinator.backup.capture import SpoolError, capture
from coordinator.backup.encryption import Encryption
from coordinator.backup.models import Progress
from coordinator.backup.naming import NameClaims, deliver
from coordinator.backup.space import NoSpareSpoolError, SpaceBudget, SpareDirectory, SpareSpools
from coordinator.config.repositories import StoreName
from coordinator.core import names
from coordinator.core.disks import DiskHungError
from coordinator.core.errors import CoordinatorError, TransientError, describe
from coordinator.core.tasks import AbandonedError, Interrupter, task_group
from coordinator.core.times import now
from coordinator.datastores.etcd.cluster import EtcdCluster, SnapshotSource, UnreachableError
from coordinator.datastores.etcd.members import Member, Membership
from coordinator.repository.copies import Copy, Failure
from coordinator.repository.pending import Intent, Intents, Task
from coordinator.repository.repository import Repository
from coordinator.repository.sidecars import Stamp
from coordinator.repository.storage import LocalStore

log = structlog.get_logger()

_RESCUE_HINT = "without quorum, 'coordinator rescue' makes a snapshot from a stopped member's data"
_ALARM_DOUBT = "etcd's CORRUPT alarm was raised, and no comparison has cleared its member"


MAX_WAITING = 64


class Lane:
    def __init__(self) -> None:
        self.saves = 0  # Waiting, streaming or still uploading.
        self._lock = asyncio.Lock()
        self._last_freeze: UnreachableError | None = None

    @property
    def full(self) -> bool:
        return self.saves > MAX_WAITING

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """If the member freezes, those in line fail with the one ahead, rather than each waiting it out."""
        freeze_before = self._last_freeze
        async with self._lock:
            if self._last_freeze is not freeze_before:
                raise UnreachableError(str(self._last_freeze))
            try:
                yield
            except UnreachableError as error:
                self._last_freeze = error
                raise


@dataclass
class Save:
    """One member's part in a round."""

    stamp: Stamp
    progress: Progress
    on_outcome: Callable[[Copy | Failure], None]
    name: str = ""
    settled: set[StoreName] = field(default_factory=set)
    streamed: bool = False  # Whether bytes may exist under its name.
    device: int | None = None  # Of the snapshot directory, once a spool was opened there.

    def settle(self, outcome: Copy | Failure) -> None:
        self.settled.add(outcome.store if isinstance(outcome, Copy) else outcome.copy.store)
        self.on_outcome(outcome)


class Saver:
    def __init__(
        self,
        etcd: EtcdCluster,
        local: LocalStore,
        s3: Repository | None,
        claims: NameClaims,
        intents: Intents,
        encryption: Encryption,
        *,
        compress: bool,
        spare_directories: Sequence[Path] = (),
    ) -> None:
        """`spare_directories` may hold the spool of an upload when the snapshot directory cannot."""
        self.stores: Mapping[StoreName, Repository] = {store.name: store for store in (local, s3) if store}
        self.interrupter = Interrupter()
        self._etcd = etcd
        self._local = local
        self._s3 = s3
        self._claims = claims
        self._intents = intents
        self._encryption = encryption
        self.space = SpaceBudget(local.directory)
        self._spares = SpareSpools(spare_directories, local.disk_reserve)
        self._compress = compress

    async def save(self, save: Save, member: Member, membership: Membership, lane: Lane) -> None:
        try:
            async with self.interrupter.scope():
                try:
                    source = await self._etcd.prepare(member, membership)
                except UnreachableError as error:
                    raise UnreachableError(f"{error}", f"{_RESCUE_HINT}") from None
                save.stamp = _stamped(save.stamp, source)
                save.progress.total = source.size
                try:
                    await self._stream_and_store(save, source, lane)
                except SpoolError as error:
                    await self._upload_from_elsewhere(save, source, lane, error)
        except Exception as error:
            await self.fail(save, error)

    async def fail(self, save: Save, error: Exception) -> None:
        """Report the error for every store that has no outcome yet."""
        save.name = save.name or await self._claim(save)
        for store in self.stores.values():
            if store.name not in save.settled:
                save.settle(_failure(save.stamp, self._name_in(store.name, save.name), store, error))

    async def _stream_and_store(self, save: Save, source: SnapshotSource, lane: Lane) -> None:
        """Raises `SpoolError` if the snapshot directory keeps the copy from every store."""
        async with contextlib.AsyncExitStack() as stack:
            async with lane.turn():
                save.name = await self._claim(save)
                spool = await self._reserve_spool(stack, save, source)
                intent = await stack.enter_async_context(self._begin(save, self.stores))
                # The upload outlives the turn, so that a slow S3 delays no further local copy.
                group = await stack.enter_async_context(task_group())
                upload = group.create_task(self._upload(save, spool, intent)) if self._s3 else None
                await self._capture(save, source, spool)
            stored = await self._deliver(save, self._local, spool, intent)
            save.settle(stored)
            outcomes = [stored, await upload] if upload else [stored]
            if isinstance(hang := outcomes[-1], DiskHungError):
                # With a local copy the upload is made late. Without one it needs another spool.
                raise hang if isinstance(stored, Copy) else SpoolError(str(hang), hung=True)
            intent.done = all(isinstance(o, Copy) for o in outcomes) and not await intent.withdrawn()

    async def _reserve_spool(
        self, stack: contextlib.AsyncExitStack, save: Save, source: SnapshotSource
    ) -> Spool:
        try:
            spool = await stack.enter_async_context(self._local.open_spool())
            save.device = (await spool.file.run(os.fstat, spool.descriptor)).st_dev
            await stack.enter_async_context(
                self.space.reserve(
                    spool,
                    source.size,
                    compressed=self._compress,
                    encrypted=self._encryption.on,
                    origin=save.stamp.origin,
                )
            )
        except (CoordinatorError, OSError) as error:
            raise SpoolError(describe(error), hung=isinstance(error, DiskHungError)) from None
        return spool

    async def _upload(self, save: Save, spool: Spool, intent: Intent) -> Copy | Failure | DiskHungError:
        """Report the upload's outcome, unless the spool's disk hung: that may yet be made good."""
        assert self._s3
        outcome: Copy | Failure
        try:
            outcome = await self._put(save, self._s3, spool, intent)
        except DiskHungError as error:
            return error
        except Exception as error:
            outcome = _failure(save.stamp, intent.name_in("s3"), self._s3, error)
        save.settle(outcome)
        return outcome

    async def _upload_from_elsewhere(
        self, save: Save, source: SnapshotSource, lane: Lane, cause: SpoolError
    ) -> None:
        """Report the local copy as failed, and read the member again for S3 alone."""
        if not self._s3 or "s3" in save.settled:
            raise cause
        if "local" not in save.settled:
            save.settle(_failure(save.stamp, save.name, self._local, cause))
        async with contextlib.AsyncExitStack() as stack:
            async with lane.turn():
                try:
                    spool, place = await stack.enter_async_context(
                        self._spares.reserve(
                            source.size,
                            compressed=self._compress,
                            encrypted=self._encryption.on,
                            not_on=None if cause.hung else save.device,
                        )
                    )
                except NoSpareSpoolError as error:
                    raise SpoolError(f"{cause}; {error}") from None
                if save.streamed:  # The first try may still appear locally, with other bytes.
                    save.name = await self._claim(save)
                intent = await stack.enter_async_context(self._begin(save, ["s3"]))
                group = await stack.enter_async_context(task_group())
                upload = group.create_task(self._deliver(save, self._s3, spool, intent, place))
                await self._capture(save, source, spool)
            save.settle(outcome := await upload)
            intent.done = isinstance(outcome, Copy) and not await intent.withdrawn()

    def _begin(self, save: Save, stores: Iterable[StoreName]) -> AbstractAsyncContextManager[Intent]:
        names_in = {kind: [self._name_in(kind, save.name)] for kind in stores}
        return self._intents.begin(Task(round=save.stamp.origin.round, names=names_in))

    async def _capture(self, save: Save, source: SnapshotSource, spool: Spool) -> None:
        save.streamed = True
        try:
            await capture(source, save.name, spool, save.progress)
        except TransientError as error:
            raise error if source.quorum else type(error)(f"{error}; {_RESCUE_HINT}") from None

    async def _deliver(
        self, save: Save, store: Repository, spool: Spool, intent: Intent, place: SpareDirectory | None = None
    ) -> Copy | Failure:
        try:
            return await self._put(save, store, spool, intent, place)
        except Exception as error:
            return _failure(save.stamp, intent.name_in(store.name), store, error)

    async def _put(
        self, save: Save, store: Repository, spool: Spool, intent: Intent, place: SpareDirectory | None = None
    ) -> Copy:
        def on_progress(size: int) -> None:
            if store.name == "s3":
                save.progress.uploaded = size

        async def next_name(_: str) -> str:
            return self._name_in(store.name, await self._claim(save))

        async with (
            self._encryption.for_s3(spool, place) if store.place else contextlib.nullcontext(spool) as content
        ):
            return await deliver(store, content, save.stamp, intent, next_name, on_progress)

    def _name_in(self, store: StoreName, name: str) -> str:
        return self._encryption.name_in_s3(name) if store == "s3" else name

    async def _claim(self, save: Save) -> str:
        origin = save.stamp.origin

        second = int(time.time())
        while True:
            second = await self._claims.next_free(origin.node, second)
            name = names.snapshot_name(origin.prefix, origin.node, second, compressed=self._compress)
            with contextlib.suppress(DiskHungError):  # The stores refuse a name that is taken.
                if await self._local.disk.run_briefly(os.path.lexists, self._local.directory / name):
                    continue
            return name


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


def _failure(stamp: Stamp, name: str, store: Repository, error: BaseException) -> Failure:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if not isinstance(error, CoordinatorError | AbandonedError):
        log.error("unexpected error in a save", exc_info=error)
    copy = Copy(
        store=store.name,
        name=name,
        # As in k3s: a failed upload has the name that its success would have, a failed local save no place.
        location=store.location(name) if store.place else "",
        size=0,
        created=names.time_in_name(name) or now(),
        node=stamp.origin.node,
        metadata=stamp.metadata(),
        place=store.place,
    )
    return Failure(copy, describe(error), now())
