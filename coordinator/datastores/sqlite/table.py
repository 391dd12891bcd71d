"""kine's table, and how its rows map to etcd's keys and revisions. Everything here blocks.

The table is a log. A row's `id` is its revision, and a key's state is its row with the highest id, unless
that is marked as deleted. kine changes no row but `COMPACTION_ROW`, and deletes rows only when it compacts.
"""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from coordinator.datastores.bbolt import mvcc
from coordinator.datastores.stored_objects import KUBE_SYSTEM_KEYS, cluster_uid_in

COLUMNS = ("id", "name", "created", "deleted", "create_revision", "prev_revision", "lease", "value")
COMPACTION_ROW = "compact_rev_key"  # Its `prev_revision` is the revision up to which kine has compacted.
FILLER_PREFIX = "gap-"  # Such a row only takes up a revision.
# Selects what `entry_of` takes, without the rows that are kine's own.
ENTRIES = (
    "SELECT id, name, deleted, create_revision, lease, value FROM kine "
    f"WHERE name != '{COMPACTION_ROW}' AND name NOT GLOB '{FILLER_PREFIX}*'"
)

_BUSY_SECONDS = 10.0  # A reader waits only while the server opens or closes the database.


@contextlib.contextmanager
def connect(path: Path, options: str) -> Iterator[sqlite3.Connection]:
    """Open an existing database with these URI options. Text is read as bytes, as etcd's keys are.

    Each statement is a transaction of its own, unless one is begun. Any one thread at a time may use it.
    """
    uri = f"{path.absolute().as_uri()}?{options}"
    connection = sqlite3.connect(uri, _BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True)
    with contextlib.closing(connection):
        connection.text_factory = bytes
        connection.execute("PRAGMA trusted_schema = OFF")
        yield connection


@contextlib.contextmanager
def connect_to_draft(path: Path) -> Iterator[sqlite3.Connection]:
    """Open a private file for writing. It gets no journal and no flush, since a failure discards it."""
    with connect(path, "mode=rw") as connection:
        connection.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
        yield connection


@contextlib.contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[None]:
    """Run the block's statements on one state of the database."""
    with connection:
        connection.execute("BEGIN")
        yield


def revision(connection: sqlite3.Connection) -> int:
    return int(connection.execute("SELECT coalesce(max(id), 0) FROM kine").fetchone()[0])


def compacted_revision(connection: sqlite3.Connection) -> int:
    query = "SELECT coalesce(max(CAST(prev_revision AS INTEGER)), 0) FROM kine WHERE name = ?"
    return int(connection.execute(query, (COMPACTION_ROW,)).fetchone()[0])


def used_bytes(connection: sqlite3.Connection) -> int:
    """Return the database's size without its free pages."""
    query = (
        "SELECT (page_count - freelist_count) * page_size "
        "FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
    )
    return int(connection.execute(query).fetchone()[0])


def value_of(connection: sqlite3.Connection, key: bytes) -> bytes | None:
    """Return a key's present value, or None if there is no such key."""
    query = "SELECT deleted, value FROM kine WHERE name = CAST(? AS TEXT) ORDER BY id DESC LIMIT 1"
    row = connection.execute(query, (key,)).fetchone()
    return None if row is None or row[0] else row[1] or b""


def cluster_uid(connection: sqlite3.Connection) -> str | None:
    """Return kube-system's UID. It is empty if there is no such namespace, and None if it cannot be read."""
    values = (value_of(connection, key) for key in KUBE_SYSTEM_KEYS)
    namespace = next((value for value in values if value is not None), None)
    return "" if namespace is None else cluster_uid_in(namespace)


def entry_of(row: tuple[Any, ...]) -> tuple[Any, bool]:
    """Turn a row of `ENTRIES` into etcd's KeyValue, and tell whether it is a deletion."""
    number, name, deleted, created_at, lease, value = row
    if deleted:
        return mvcc.KeyValue(key=name), True
    fields = {"create_revision": created_at or number, "mod_revision": number, "lease": lease or 0}
    return mvcc.KeyValue(key=name, value=value or b"", **fields), False
