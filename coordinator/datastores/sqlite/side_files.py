"""The files that SQLite keeps beside a database. It applies them to whatever file has that name. Blocking."""

import contextlib
import os
from pathlib import Path

SUFFIXES = ("-wal", "-shm", "-journal")


def side_files(database: Path) -> list[Path]:
    """Return those that exist."""
    return [path for suffix in SUFFIXES if os.path.lexists(path := Path(f"{database}{suffix}"))]


def write_ahead_log_size(database: Path) -> int:
    with contextlib.suppress(OSError):  # The log is beside the file to which a link leads.
        return os.path.getsize(f"{os.path.realpath(database)}-wal")
    return 0
