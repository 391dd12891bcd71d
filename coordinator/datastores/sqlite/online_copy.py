"""Copies kine's database while the server writes to it, in many short read transactions. All of it blocks.

SQLite's backup API and VACUUM INTO hold one read transaction for the whole copy. Meanwhile the write-ahead
log only grows, and the checkpoint that kine runs after each compaction waits for that reader while it keeps
every writer out. On a slow disk the API server's writes would time out.

kine's table is a log, so it can be copied in pieces instead. The transaction that reaches its end also reads
which rows exist, and the few that kine changes. The copy is then made to match, so it holds exactly the rows
that this last transaction saw.
"""

import contextlib
import os
import sqlite3
import tempfile
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from coordinator.core.errors import TransientError
from coordinator.core.files import TEMPORARY_PREFIX
from coordinator.core.threads import checkpoint
from coordinator.datastores.sqlite import table

PIECE_BYTES = 2 << 20
_ROW_BYTES = 200  # Beside its values, so that a piece of empty rows is limited too.
_STEPS_PER_CHECKPOINT = 100_000

Row = tuple[Any, ...]


@dataclass
class Piece:
    """What one read transaction has seen."""

    rows: list[Row] = field(default_factory=list)  # The next rows of kine's table.
    size: int = 0
    # Only the last piece has these: the id of every row, and by table, the rows that may have changed.
    ids: Sequence[int] | None = None
    changing: dict[str, list[Row]] = field(default_factory=dict)
    revision: int = 0
    uid: str | None = None  # As `table.cluster_uid` gives it.

    def continues(self, revision: int, uid: str | None) -> bool:
        """Whether this last piece can be of the database that had this revision and UID earlier."""
        return self.revision >= revision and (not uid or self.uid == uid)


def replaced() -> TransientError:
    return TransientError("the SQLite database was replaced during the copy", "save again")


def read_schema(live: sqlite3.Connection) -> list[str]:
    """Return the statements that create the tables, and then those for their indexes."""
    query = (
        "SELECT sql FROM sqlite_master WHERE type IN ('table', 'index') AND name NOT GLOB 'sqlite_*' "
        "ORDER BY type = 'index', rowid"
    )
    return [statement.decode() for (statement,) in live.execute(query)]


def read_piece(live: sqlite3.Connection, last: Row | None) -> Piece:
    """Read about `PIECE_BYTES` of the rows that follow `last`, the last row of the piece before."""
    piece, after = Piece(), last[0] if last else 0
    with table.transaction(live):
        if last and not _still_has(live, last):
            raise replaced()
        with contextlib.closing(
            live.execute("SELECT * FROM kine WHERE id > ? ORDER BY id", (after,))
        ) as rows:
            for row in rows:
                piece.rows.append(row)
                piece.size += _ROW_BYTES + sum(len(value) for value in row if isinstance(value, bytes))
                if piece.size >= PIECE_BYTES:
                    return piece
        piece.ids = array("q", (number for (number,) in live.execute("SELECT id FROM kine")))
        piece.revision, piece.uid = table.revision(live), table.cluster_uid(live)
        compaction = live.execute("SELECT * FROM kine WHERE name = ?", (table.COMPACTION_ROW,))
        piece.changing["kine"] = compaction.fetchall()
        others = (
            "SELECT name FROM sqlite_master WHERE type = 'table' AND name != 'kine' "
            "AND (name NOT GLOB 'sqlite_*' OR name = 'sqlite_sequence')"
        )
        for name in [name.decode() for (name,) in live.execute(others)]:
            piece.changing[name] = live.execute(f"SELECT * FROM {_quoted(name)}").fetchall()
    return piece


def _still_has(live: sqlite3.Connection, row: Row) -> bool:
    """Whether the row is as it was, or may have been compacted. After sqlite3's .restore it is neither."""
    found = live.execute("SELECT * FROM kine WHERE id = ?", (row[0],)).fetchall()
    if not found:
        return table.revision(live) > int(row[0])
    return found == [row] or row[1] == found[0][1] == table.COMPACTION_ROW.encode()


def any_exists(live: sqlite3.Connection, ids: Sequence[int]) -> bool:
    """Whether the table itself has one of these rows. `Piece.ids` come from an index, which may lack it."""
    for number in ids:
        checkpoint()
        if live.execute("SELECT 1 FROM kine NOT INDEXED WHERE id = ?", (number,)).fetchall():
            return True
    return False


@dataclass
class Draft:
    """The copy while it is built, in a file without a name."""

    connection: sqlite3.Connection
    descriptor: int

    def write(self, piece: Piece) -> list[int]:
        """Add a piece. After the last one, remove the rows that kine has deleted, and return their ids."""
        with table.transaction(self.connection):
            self._insert("kine", piece.rows)
            if piece.ids is None:
                return []
            for name, rows in piece.changing.items():
                if name != "kine":
                    self.connection.execute(f"DELETE FROM {_quoted(name)}")
                self._insert(name, rows)
            return self._keep_only(piece.ids)

    def _insert(self, name: str, rows: Sequence[Row]) -> None:
        # Text was read as bytes. Older versions of kine declare the key's column as INTEGER.
        columns = self.connection.execute("SELECT name, type FROM pragma_table_info(?)", (name,))
        values = ("CAST(? AS TEXT)" if one == b"name" or kind == b"TEXT" else "?" for one, kind in columns)
        # A row that has been compacted since it was copied may be in the way of a unique index.
        statement = f"INSERT OR REPLACE INTO {_quoted(name)} VALUES ({', '.join(values)})"
        self.connection.executemany(statement, rows)

    def _keep_only(self, ids: Sequence[int]) -> list[int]:
        execute = self.connection.execute
        execute("CREATE TEMP TABLE present (id INTEGER PRIMARY KEY)")
        self.connection.executemany("INSERT OR IGNORE INTO present VALUES (?)", zip(ids))
        gone = [number for (number,) in execute("SELECT id FROM kine WHERE id NOT IN present")]
        self.connection.executemany("DELETE FROM kine WHERE id = ?", zip(gone))
        if execute("SELECT count(*) FROM kine").fetchone()[0] != len(ids):
            raise TransientError("rows appeared in the middle of kine's table during the copy", "save again")
        return gone


@contextlib.contextmanager
def open_draft(directory: Path, schema: Sequence[str]) -> Iterator[Draft]:
    """Create an empty copy in `directory`. SQLite needs a name to open it, which is removed at once."""
    with contextlib.ExitStack() as stack:
        descriptor, path = tempfile.mkstemp(prefix=TEMPORARY_PREFIX, dir=directory)
        stack.callback(os.close, descriptor)
        try:
            connection = stack.enter_context(table.connect_to_draft(Path(path)))
        finally:
            os.unlink(path)
        connection.execute("PRAGMA temp_store = MEMORY")
        connection.set_progress_handler(checkpoint, _STEPS_PER_CHECKPOINT)
        for statement in schema:
            connection.execute(statement)
        yield Draft(connection, descriptor)


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
