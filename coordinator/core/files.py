"""Paths, and private files that appear whole or not at all. Blocking: call these in a thread."""

import contextlib
import fcntl
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from coordinator.core.threads import checkpoint

TEMPORARY_PREFIX = ".coordinator-tmp-"


def absolute(path: str | Path) -> Path:
    """Not resolved: a record must name the path that k3s sees, links and all."""
    return Path(os.path.abspath(os.path.expanduser(path)))


def make_private_directory(path: Path) -> None:
    path.mkdir(mode=0o700, parents=True, exist_ok=True)


def is_in_memory(device: int) -> bool:
    """Whether the file system with this device number keeps its files in memory."""
    number = f"{os.major(device)}:{os.minor(device)}"
    with contextlib.suppress(OSError):
        for mount in map(str.split, Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()):
            if mount[2] == number:
                return mount[mount.index("-") + 1] in ("tmpfs", "ramfs")
    return False


def sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_at(descriptor: int, data: bytes, offset: int) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(descriptor, data[done:], offset + done)


def link_open_file(descriptor: int, path: Path | None, target: Path) -> None:
    """`path` is None for an unnamed file. Raises FileExistsError rather than overwrite."""
    directory = os.open(target.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        checkpoint()
        # A directory descriptor makes Python call linkat, which follows the link in /proc.
        os.link(path or f"/proc/self/fd/{descriptor}", target.name, dst_dir_fd=directory)
    finally:
        os.close(directory)


def write_file(path: Path, content: bytes, *, exclusive: bool = False, durable: bool = True) -> None:
    """Put `content` at `path`, mode 0600. With `exclusive`, an existing file raises FileExistsError."""
    make_private_directory(path.parent)
    descriptor, temporary = tempfile.mkstemp(prefix=TEMPORARY_PREFIX, dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            fcntl.flock(descriptor, fcntl.LOCK_EX)  # Tells a sweep that its writer is alive.
            file.write(content)
            file.flush()
            if durable:
                os.fsync(descriptor)
            checkpoint()
            (os.link if exclusive else os.replace)(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
    if durable:
        sync_directory(path.parent)


def sweep_temporary_files(directory: Path) -> None:
    """Remove what `write_file` left when its process died."""
    for path in directory.glob(f"{TEMPORARY_PREFIX}*"):
        checkpoint()
        with contextlib.suppress(OSError), path.open("r+b") as file:
            status = os.fstat(file.fileno())
            if status.st_size or time.time() - status.st_mtime > 60:  # An empty one may not be locked yet.
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()


@contextlib.contextmanager
def locked(path: Path) -> Iterator[int]:
    """Hold an exclusive lock against other threads and processes; yields the open file."""
    make_private_directory(path.parent)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        os.close(descriptor)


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
