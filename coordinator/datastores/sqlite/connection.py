"""A read-only connection to a running k3s server's SQLite database, and the remedies for its errors."""

import contextlib
import os
import sqlite3
import stat
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from coordinator.core.disks import Disk, DiskHungError, OpenFile
from coordinator.core.errors import PermanentError, TransientError
from coordinator.datastores.etcd.cluster import UnreachableError
from coordinator.datastores.sqlite import table
from coordinator.datastores.sqlite.online_copy import replaced

T = TypeVar("T")

DAMAGE_REMEDY = "stop k3s and restore a good snapshot; 'coordinator verify latest' checks the newest"
_PATH_REMEDY = "check that sqlite-file names the database itself, like db/state.db"
_KEYS_PER_PAGE = 64


@contextlib.asynccontextmanager
async def connect(path: Path, disk: Disk) -> AsyncIterator["LiveConnection"]:
    async with contextlib.AsyncExitStack() as stack:
        with _explained(path):
            if not stat.S_ISREG((await disk.run(os.stat, path)).st_mode):  # SQLite's errors are less clear.
                raise UnreachableError(f"{path} is not a regular file", _PATH_REMEDY)
            opening = disk.open(partial(table.connect, path, "mode=ro"))
            connection, file = await stack.enter_async_context(opening)
        yield LiveConnection(path, connection, file)


class LiveConnection:
    """A read-only connection to the server's database. No transaction stays open between two calls."""

    def __init__(self, path: Path, connection: sqlite3.Connection, file: OpenFile) -> None:
        self._path, self._connection, self._file = path, connection, file

    async def run(self, read: Callable[[sqlite3.Connection], T]) -> T:
        with _explained(self._path):
            return await self._file.run(read, self._connection)

    @contextlib.asynccontextmanager
    async def unless_overwritten(self) -> AsyncIterator[None]:
        """Fail the block if the file is overwritten meanwhile, as by cp. Read something before entering it.

        SQLite would go on with the pages of both files. What shows it is that the database is still the same
        file, and has lost its log: SQLite itself removes no log while this connection is open. A rename
        does no harm, since the connection stays with the old files.
        """

        def inodes(_: sqlite3.Connection) -> list[int | None]:
            database = os.path.realpath(self._path)
            return [
                os.stat(one).st_ino if os.path.exists(one) else None for one in (database, f"{database}-wal")
            ]

        async def check() -> None:
            database_now, log_now = await self.run(inodes)
            if log and database_now == database and log_now != log:
                raise replaced()

        database, log = await self.run(inodes)
        try:
            yield
        except (PermanentError, TransientError):
            await check()  # The mixture may look like damage.
            raise
        await check()

    async def has_key(self, key: bytes) -> bool:
        return await self.run(partial(table.value_of, key=key)) is not None

    async def entries(self, revision: int | None = None) -> AsyncIterator[Sequence[Any]]:
        """Yield every KeyValue at `revision`, or else at the current one, in pages."""
        revision, after = revision or await self.run(table.revision), b""
        newest = (
            "SELECT name, max(id) FROM kine WHERE name > CAST(? AS TEXT) AND +id <= ? "
            "GROUP BY name ORDER BY name LIMIT ?"
        )

        def read_page(connection: sqlite3.Connection) -> tuple[bytes, list[Any]]:
            with table.transaction(connection):
                if table.compacted_revision(connection) > revision:
                    raise TransientError(f"kine has compacted revision {revision} meanwhile", "try again")
                keys = connection.execute(newest, (after, revision, _KEYS_PER_PAGE)).fetchall()
                rows = (connection.execute(f"{table.ENTRIES} AND id = ?", (n,)).fetchall() for _, n in keys)
                entries = [table.entry_of(row) for found in rows for row in found]
            return keys[-1][0] if keys else b"", [entry for entry, deleted in entries if not deleted]

        while True:
            after, page = await self.run(read_page)
            if not after:
                return
            yield page


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    """Turn an error in reading the server's database into one with a remedy."""
    try:
        yield
    except FileNotFoundError as error:
        remedy = "check that k3s has started; if sqlite-file is set, correct it, or remove it for etcd"
        raise UnreachableError(f"there is no SQLite database {path}", remedy) from error
    except DiskHungError as error:
        raise UnreachableError(f"cannot read the SQLite database: {error.cause}", error.remedy) from error
    except (sqlite3.Error, OSError) as error:
        cause = f"cannot read the SQLite database {path}: {getattr(error, 'strerror', None) or error}"
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_CORRUPT:
            raise PermanentError(cause, DAMAGE_REMEDY) from error
        if code == sqlite3.SQLITE_NOTADB:
            raise PermanentError(cause, f"{_PATH_REMEDY}; only if it does, {DAMAGE_REMEDY}") from error
        if code == sqlite3.SQLITE_BUSY:
            raise UnreachableError(cause, "try again once k3s has started") from error
        remedy = "check that it is k3s's, and that this user may read it and write in its directory"
        raise UnreachableError(cause, remedy) from error
