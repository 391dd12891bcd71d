"""Temporary files on a share that several machines write to, and that may have no hard links or locks.

A *part file* holds an object until it is complete, and then gets the object's name. Everything here blocks.
"""

import contextlib
import errno
import hashlib
import os
import secrets
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from coordinator.core import files
from coordinator.core.threads import checkpoint

PREFIX = ".coordinator-part-"
ABANDONED_SECONDS = 3600  # Without a write. Far more than a live writer pauses, or than clocks differ.
_NO_HARD_LINKS = (errno.EPERM, errno.EACCES, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL, errno.EMLINK)


class PartFile:
    """A new private file in `directory`, for the object called `name`. Leaving its block removes it."""

    def __init__(self, directory: Path, name: str) -> None:
        self.path = directory / f"{_prefix_for(name)}{secrets.token_hex(8)}"
        self._file = open(self.path, "xb", buffering=0, opener=_open_private)  # noqa: SIM115
        self._size = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        with contextlib.suppress(OSError):
            self._file.close()
        with contextlib.suppress(OSError):  # `remove_abandoned` tries again.
            self.path.unlink()

    def write(self, data: bytes) -> None:
        files.write_at(self._file.fileno(), data, self._size)
        self._size += len(data)

    def flush(self) -> None:
        """Make what was written durable, and free the memory that it takes."""
        os.fsync(self._file.fileno())
        os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def finish(self) -> None:
        """Flush and close the file. NFS may report a failed write only now, and SMB renames no open file."""
        self.flush()
        self._file.close()


def publish_new(part: Path, target: Path) -> None:
    """Give a finished part file the name `target`. Raise `FileExistsError` rather than replace a file.

    Without hard links, the name is first reserved by an empty file, which does not count as a copy.
    """
    checkpoint()
    try:
        os.link(part, target)
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            # If NFS loses its answer, it reports a failure for a link that it has made.
            with contextlib.suppress(OSError):
                if os.path.samestat(part.lstat(), target.lstat()):
                    return
            raise
        os.close(_open_private(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL))
        try:
            os.replace(part, target)
        except OSError:
            _remove_if_empty(target)
            raise


def remove_abandoned(directory: Path, targets: Sequence[Path], name: str = "") -> None:
    """Remove the part files in `directory` that are for the object `name`, or without one, all old ones.

    The empty file by which one of them had reserved its name, here or in one of `targets`, is removed too.
    """
    for part in list(directory.glob(f"{_prefix_for(name) if name else PREFIX}*")):
        checkpoint()
        with contextlib.suppress(FileNotFoundError):
            if name or time.time() - part.lstat().st_mtime > ABANDONED_SECONDS:
                part.unlink()  # First, so that a writer that is alive after all can no longer publish it.
                for path in [path for place in (*targets, directory) for path in place.glob("*")]:
                    if part.name.startswith(_prefix_for(path.name)):
                        _remove_if_empty(path)


def _prefix_for(name: str) -> str:
    # A digest, since the name itself may be as long as a file's name can be.
    return f"{PREFIX}{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}-"


def _open_private(path: str | Path, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _remove_if_empty(path: Path) -> None:
    # Opened, since NFS may answer a plain stat from its cache.
    with contextlib.suppress(OSError):
        with path.open("rb") as file:
            is_empty = not file.read(1)
        if is_empty:
            path.unlink()
