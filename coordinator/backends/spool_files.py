"""The file behind a spool. Blocking: call these in a thread.

It has no name in the snapshot directory, because k3s takes every file there for a snapshot.
"""

import contextlib
import errno
import fcntl
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from coordinator.core.errors import PermanentError
from coordinator.core.files import make_private_directory

SPOOL_DIRECTORY = ".coordinator-spool"
_NO_UNNAMED_FILES = (errno.EOPNOTSUPP, errno.EISDIR, errno.EINVAL)


@contextlib.contextmanager
def spool_file(directory: Path) -> Iterator[tuple[int, Path | None]]:
    """An open file that can be linked into `directory`, and its temporary name if it needs one."""
    descriptor, path = _create_file(directory)
    try:
        yield descriptor, path
    finally:
        if path:
            path.unlink(missing_ok=True)
        os.close(descriptor)


def sweep_spool_files(directory: Path) -> None:
    """Remove the named spool files of dead processes. A live one holds its file's lock."""
    with contextlib.suppress(OSError):
        for path in list((directory.parent / SPOOL_DIRECTORY).glob("spool-*")):
            with contextlib.suppress(OSError), path.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()


def _create_file(directory: Path) -> tuple[int, Path | None]:
    make_private_directory(directory)
    if os.path.isdir("/proc/self/fd"):  # The only way to link an unnamed file without privileges.
        try:
            return os.open(directory, os.O_TMPFILE | os.O_RDWR, 0o600), None
        except OSError as error:
            if error.errno not in _NO_UNNAMED_FILES:
                raise
    return _create_named_file(directory)


def _create_named_file(directory: Path) -> tuple[int, Path]:
    sibling = directory.parent / SPOOL_DIRECTORY
    make_private_directory(sibling)
    if sibling.stat().st_dev != directory.stat().st_dev:
        raise PermanentError(
            f"cannot spool a snapshot for {directory}: its file system has no unnamed files, and "
            f"{sibling} is on another one",
            "set etcd-snapshot-dir to a directory below the mount point",
        )
    sweep_spool_files(directory)
    while True:
        descriptor, name = tempfile.mkstemp(prefix="spool-", dir=sibling)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        except OSError:
            os.close(descriptor)
            os.unlink(name)
            raise
        if os.path.exists(name):  # Else another process swept it just before we held the lock.
            return descriptor, Path(name)
        os.close(descriptor)
