"""How much disk and memory can be taken without pressing others. Blocking."""

import contextlib
import os
from pathlib import Path

MAX_DISK_RESERVE = 512 << 20
_DISK_RESERVE_SHARE = 0.05
_PLENTY = 1 << 62


def spare_bytes(place: int | Path, percent: int | None = None) -> int:
    """Free space on the file system of an open file or a path, above a reserve.

    The reserve is `percent` of the disk. Without that it is a small one, since a restore must not be refused
    for the sake of the kubelet.
    """
    disk = os.statvfs(place)
    if not disk.f_blocks:  # Some network file systems tell nothing.
        return _PLENTY
    size = disk.f_blocks * disk.f_frsize
    reserve = (
        min(MAX_DISK_RESERVE, int(size * _DISK_RESERVE_SHARE)) if percent is None else size * percent // 100
    )
    return disk.f_bavail * disk.f_frsize - reserve


def spare_memory(root: Path = Path("/")) -> int:
    """What the machine has available, or less if a cgroup above this process allows less."""
    spare = _numbers(root / "proc/meminfo").get("MemAvailable:", _PLENTY >> 10) << 10
    groups = root / "sys/fs/cgroup"
    candidates = [(groups / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")]
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            if line.startswith("0::"):
                own = Path(line[3:].lstrip("/"))
                candidates += [
                    (groups / path, "memory.max", "memory.current", "") for path in (own, *own.parents)
                ]
    for group, limit, usage, prefix in candidates:
        with contextlib.suppress(OSError, ValueError):  # No such controller, or the limit is "max".
            stat = _numbers(group / "memory.stat")
            cache = stat.get(f"{prefix}inactive_file", 0) + stat.get(f"{prefix}active_file", 0)
            spare = min(spare, int((group / limit).read_text()) - int((group / usage).read_text()) + cache)
    return spare


def _numbers(path: Path) -> dict[str, int]:
    try:
        return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
    except (OSError, ValueError, IndexError):
        return {}
