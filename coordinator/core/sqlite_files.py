"""Recognises a SQLite database and the files beside it, without SQLite. What takes a path may block."""

import contextlib
import os
import struct
from pathlib import Path

MAGIC = b"SQLite format 3\0"
SIDE_SUFFIXES = ("-wal", "-shm", "-journal")

# The page size, the change counter, the page count, and the change counter for which that count is valid.
_HEADER = struct.Struct(">16xH6xII60xI")


def had_write_ahead_log(head: bytes) -> bool:
    """Whether these bytes begin a database in WAL mode, as k3s's own file is and our copies are not."""
    return head.startswith(MAGIC) and head[18:19] == b"\x02"


def stated_size(head: bytes) -> int | None:
    """Return the size in bytes that a database's header gives for its file, or None if it gives none."""
    if len(head) < _HEADER.size:
        return None
    page_size, changes, pages, valid_for = _HEADER.unpack_from(head)
    return pages * (65536 if page_size == 1 else page_size) if changes == valid_for else None


def side_paths(database: Path) -> list[Path]:
    """Return where SQLite keeps files beside a database. It applies them to whatever file has that name."""
    return [Path(f"{database}{suffix}") for suffix in SIDE_SUFFIXES]


def side_files(database: Path) -> list[Path]:
    """Return those of the `side_paths` that exist."""
    return list(filter(os.path.lexists, side_paths(database)))


def write_ahead_log_size(database: Path) -> int:
    with contextlib.suppress(OSError):  # The log is beside the file to which a link leads.
        return os.path.getsize(f"{os.path.realpath(database)}-wal")
    return 0
