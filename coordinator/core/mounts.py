"""Reads which file systems are mounted, and which the host's configuration says should be.

The functions block, but touch no mounted file system other than those on the path that they are given.
"""

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

MOUNTINFO = Path("/proc/self/mountinfo")
FSTAB = Path("/etc/fstab")
SYSTEMD_UNITS = Path("/etc/systemd/system")


@dataclass(frozen=True)
class Mount:
    """A mounted file system."""

    point: Path
    kind: str  # Such as "nfs4" or "ext4".


def mount_of(path: Path) -> Mount:
    """Return the file system that holds `path`, which must have no symbolic links, and need not exist.

    Two kinds of mount do not count, since they are there when the real file system is not: an automounter's
    trigger, and a directory that is bound onto itself, as systemd's `ReadWritePaths=` does.
    """
    rows = {row[0]: row for row in (line.split(" ") for line in _lines(MOUNTINFO))}

    def is_bound_onto_itself(row: list[str]) -> bool:
        parent = rows.get(row[1])
        if not parent or parent is row or parent[2] != row[2]:
            return False
        return _path(row[3]) == _path(parent[3]) / os.path.relpath(_path(row[4]), _path(parent[4]))

    found = Mount(Path("/"), "")
    for row in rows.values():
        point, kind = _path(row[4]), row[row.index("-") + 1]
        is_deeper = path.is_relative_to(point) and point.is_relative_to(found.point)
        if is_deeper and kind != "autofs" and not is_bound_onto_itself(row):
            found = Mount(point, kind)
    return found


def mount_points() -> set[Path]:
    """Return every directory and file on which something is mounted. Empty if that cannot be read."""
    with contextlib.suppress(OSError):
        return {_path(line.split(" ")[4]) for line in _lines(MOUNTINFO)}
    return set()


def declared_mount_points() -> dict[Path, Path]:
    """Return the mount points in /etc/fstab and in systemd mount units, each with the file that names it."""
    points: dict[Path, Path] = {}
    for unit in SYSTEMD_UNITS.glob("*.mount"):
        with contextlib.suppress(OSError):
            settings = (line.partition("=") for line in _lines(unit))
            points |= {Path(value.strip()): unit for key, _, value in settings if key.strip() == "Where"}
    with contextlib.suppress(OSError):
        rows = (line.split() for line in _lines(FSTAB))
        points |= {_path(row[1]): FSTAB for row in rows if len(row) > 1 and not row[0].startswith("#")}
    return points


def _lines(path: Path) -> list[str]:
    return [os.fsdecode(line) for line in path.read_bytes().splitlines()]


def _path(field: str) -> Path:
    """Parse a path in a mount table, where a space, for example, is written in octal as `\\040`."""
    return Path(re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), field))
