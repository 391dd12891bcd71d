"""Reads the first bytes of a SQLite database. It has a module of its own so that it imports quickly."""

import struct

MAGIC = b"SQLite format 3\0"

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
