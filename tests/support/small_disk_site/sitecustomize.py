"""Makes `statvfs` report a small disk that holds only the files in one directory. See `small_disk.py`."""

import contextlib
import os
from pathlib import Path
from types import SimpleNamespace


def _statvfs(_place):
    used = 0
    for path in Path(os.environ["SMALL_DISK_DIRECTORY"]).glob("*"):
        with contextlib.suppress(FileNotFoundError):
            used += path.stat().st_size
    size = int(Path(os.environ["SMALL_DISK_SIZE"]).read_text())
    return SimpleNamespace(f_frsize=1, f_blocks=size, f_bavail=max(0, size - used))


os.statvfs = _statvfs
