"""Presents a running k3s server's SQLite database as a cluster of one member. It only reads."""

import contextlib
import errno
import hashlib
import os
import sqlite3
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TypeVar

from coordinator.core.disks import Disk, OpenFile, disk_at
from coordinator.core.errors import CoordinatorError, PermanentError, UnavailableError
from coordinator.core.files import spare_bytes
from coordinator.core.names import DatastoreKind
from coordinator.core.threads import consume_in_thread
from coordinator.core.times import now, to_milliseconds
from coordinator.datastores.etcd.channels import Credentials
from coordinator.datastores.etcd.cluster import SnapshotSource
from coordinator.datastores.etcd.members import Member, MemberHash, Membership, MemberState
from coordinator.datastores.sqlite import online_copy, table
from coordinator.datastores.sqlite.connection import DAMAGE_REMEDY, LiveConnection, connect

T = TypeVar("T")

_CHUNK = 1 << 20


class SqliteDatastore:
    """The database at `path`, of the server on `node`. It keeps no connection open.

    SQLite has no cluster id, so one is derived from the node's name. Like etcd's, it outlasts a wipe.
    `disk_reserve` is the percentage of a disk that a copy leaves free.
    """

    kind: DatastoreKind = "sqlite"
    needs_scratch = True

    def __init__(self, path: Path, node: str, disk_reserve: int | None = None) -> None:
        self.endpoints: tuple[str, ...] = (str(path),)
        self.last_known: Membership | None = None
        self._path, self._disk, self._disk_reserve = path, disk_at(path.parent), disk_reserve
        self._id = hashlib.sha256(f"sqlite/{node}".encode()).hexdigest()[:16]
        self._member = Member(int(self._id, 16), f"{node}-{self._id[:8]}", ())  # Named as k3s names one.

    async def check_settings(self) -> None:
        """Do nothing: a missing file fails each save, since the server may not have started yet."""

    async def discover(self) -> Membership:
        source = await self._look()
        self.last_known = Membership(self._id, (self._member,), source.uid)
        return self.last_known

    async def position(self) -> tuple[str, int, str | None]:
        source = await self._look()
        return self._id, source.revision, source.uid

    async def member_on_this_host(self) -> int | None:
        return self._member.id

    async def prepare(self, member: Member, membership: Membership) -> SnapshotSource:
        return await self._look()

    async def version(self, member: Member, membership: Membership, seconds: float) -> str:
        return ""

    async def state(self, member: Member, membership: Membership, seconds: float) -> MemberState:
        try:
            source = await self._look()
        except CoordinatorError as error:
            return MemberState(id=f"{member.id:x}", error=str(error))
        return MemberState(
            id=f"{member.id:x}", quorum=True, url=source.url, revision=source.revision, size=source.size
        )

    async def hash(self, state: MemberState, revision: int) -> MemberHash:
        raise UnavailableError("a SQLite database has no other member with which to compare it")

    async def read_snapshot(
        self,
        source: SnapshotSource,
        scratch: Disk,
        consume: Callable[["HashedStream"], T],
        on_progress: Callable[[int], None],
    ) -> T:
        """Build a copy on `scratch`, and then pass it to `consume`. A fault of that disk is an `OSError`."""
        async with contextlib.AsyncExitStack() as stack:
            async with self.connect() as live:
                make = partial(
                    online_copy.open_draft, scratch.directory, await live.run(online_copy.read_schema)
                )
                with _as_disk_errors():
                    draft, file = await stack.enter_async_context(scratch.open(make))
                async with live.unless_overwritten():
                    await self._copy_rows(live, source, draft, file, on_progress)

            async def chunks() -> AsyncIterator[bytes]:
                offset = 0
                while chunk := await file.run(os.pread, draft.descriptor, _CHUNK, offset):
                    offset += len(chunk)
                    yield chunk
                on_progress(offset)

            return await consume_in_thread(chunks(), lambda arriving: consume(HashedStream(arriving)))

    def connect(self) -> contextlib.AbstractAsyncContextManager[LiveConnection]:
        return connect(self._path, self._disk)

    async def _look(self) -> SnapshotSource:
        def read(connection: sqlite3.Connection) -> tuple[int, int, str | None]:
            with table.transaction(connection):
                return table.revision(connection), table.used_bytes(connection), table.cluster_uid(connection)

        began = to_milliseconds(now())
        async with self.connect() as live:
            revision, size, uid = await live.run(read)
        ended = to_milliseconds(now())
        return SnapshotSource(
            str(self._path), Credentials(), self._id, "", size, revision, True, uid, began, ended
        )

    async def _copy_rows(
        self,
        live: LiveConnection,
        source: SnapshotSource,
        draft: online_copy.Draft,
        file: OpenFile,
        on_progress: Callable[[int], None],
    ) -> None:
        """Read and write by turns. The pauses between reads let the server restart its write-ahead log."""

        def write(piece: online_copy.Piece) -> list[int]:
            if spare_bytes(draft.descriptor, self._disk_reserve) < piece.size:
                raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)}, apart from the reserve")
            with _as_disk_errors():
                return draft.write(piece)

        last, copied = None, 0
        while True:
            piece = await live.run(partial(online_copy.read_piece, last=last))
            if piece.ids is not None and not piece.continues(source.revision, source.uid):
                raise online_copy.replaced()  # The sidecar would describe another database.
            gone = await file.run(write, piece)
            if piece.ids is not None:
                break
            last, copied = piece.rows[-1], copied + piece.size
            on_progress(copied)
        if await live.run(partial(online_copy.any_exists, ids=gone)):
            raise PermanentError(
                f"{self._path} is damaged: an index lacks rows of kine's table", DAMAGE_REMEDY
            )


class HashedStream:
    """Passes chunks on, and computes their SHA-256."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks, self._hash = chunks, hashlib.sha256()

    @property
    def sha256(self) -> str:
        return self._hash.hexdigest()

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self._chunks:
            self._hash.update(chunk)
            yield chunk


@contextlib.contextmanager
def _as_disk_errors() -> Iterator[None]:
    """Turn an error in writing the copy into an `OSError`, which blames the copy's disk."""
    try:
        yield
    except sqlite3.Error as error:
        raise OSError(errno.EIO, str(error)) from error
