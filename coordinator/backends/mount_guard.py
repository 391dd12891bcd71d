"""Tells a directory destination from the empty mount point that is left when its share is not mounted.

The directory must exist. The mount point that the settings or the host name for it must be mounted. And once
it has been used, it must hold its *marker*: an empty file with a random name, which the first write creates
and each node remembers in its state directory.

All of this is checked on an open descriptor of the directory, and the caller then works through that
descriptor. So an unmount after the check cannot lead a call to the disk beneath.
"""

import contextlib
import hashlib
import json
import os
import re
import secrets
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path

import structlog

from coordinator.backends.backend import T
from coordinator.config.directory import DirectoryOptions, unlisted_beside
from coordinator.core import files, mounts
from coordinator.core.disks import disk_at
from coordinator.core.errors import PermanentError, TransientError, describe
from coordinator.core.names import METADATA_DIRECTORY, is_snapshot_name

MARKER_PREFIX = ".coordinator-destination-v1-"
_MARKER = re.compile(r"\.coordinator-destination-[-0-9a-z]+")
_VERSION = 1

log = structlog.get_logger()


class NotMountedError(TransientError):
    """A destination's directory is missing, or is not on the file system that it should be on.

    It counts as an outage, since the mount may come back by itself.
    """


class MountGuard:
    """Opens a destination's directory only if it is the real one. Every method blocks."""

    def __init__(self, options: DirectoryOptions) -> None:
        self._options, self._directory = options, options.directory
        self.shares_local_disk = False  # Whether it was last found on the local snapshots' file system.
        self._checked: tuple[int, int] | None = None  # The device and inode that passed `_check_place`.
        self._marker = ""  # The name of the marker, once it is known.
        self._new_marker = MARKER_PREFIX + secrets.token_hex(6)
        self._may_remember = False  # Whether the state directory is known to have no record yet.
        self._has_warned = False

    @contextlib.contextmanager
    def opened(self) -> Iterator[str]:
        """Check the directory, and yield a path that leads to it even if it is unmounted meanwhile."""
        try:
            descriptor = os.open(self._directory, os.O_RDONLY | os.O_DIRECTORY)
        except FileNotFoundError:
            self._check_mounted(Path(os.path.realpath(self._directory)))
            remedy = "mount its file system; if that is mounted, create the directory"
            raise NotMountedError(f"{self._directory} does not exist", remedy) from None
        try:
            root = f"/proc/self/fd/{descriptor}"
            status = os.stat(root)
            if self._checked != (status.st_dev, status.st_ino):
                self._check_place(status)
            self._check_marker(root)
            yield root
        finally:
            os.close(descriptor)

    def mark(self, root: str) -> None:
        """Give the directory a marker if it has none. Call it before a write, with the path from `opened`."""
        if not self._marker:
            if not (marker := _find_marker(os.listdir(root))):
                marker = self._new_marker
                os.close(os.open(f"{root}/{marker}", os.O_WRONLY | os.O_CREAT, 0o600))
                files.sync_directory_if_supported(Path(root))
            self._marker = marker
        self._remember(create=True)

    def _check_place(self, status: os.stat_result) -> None:
        """Raise unless the directory with this `status` is mounted, and apart from the local snapshots."""
        real = Path(os.path.realpath(self._directory))
        self._check_mounted(real)
        if not os.path.samestat(status, os.stat(real)):
            raise TransientError(f"{self._directory} was mounted or unmounted just now", "try again")
        if local := self._options.local:
            try:
                resolved, exists, nearest = _briefly(local.directory, lambda: _locate(local.directory))
            except OSError:  # A failed local disk must not stop this store. The next call looks again.
                return
            is_same = os.path.samestat(status, nearest) and exists
            if is_same or _overlaps_snapshots(real, local.directory) or _overlaps_snapshots(real, resolved):
                cause = f"{self._directory} overlaps the local snapshots in {local.directory}"
                raise PermanentError(cause, "choose a directory of its own, on another disk")
            self.shares_local_disk = nearest.st_dev == status.st_dev
        self._checked = status.st_dev, status.st_ino

    def _check_mounted(self, real: Path) -> None:
        """Raise if the directory, whose resolved path is `real`, lies below a mount point that is empty."""
        given = self._options.mount
        expected = {given: None} if given else mounts.declared_mount_points()
        for point, table in expected.items():
            # Only these are resolved, since any other may be a mount that hangs.
            if not (self._directory.is_relative_to(point) or real.is_relative_to(point)):
                continue
            resolved = os.path.realpath(point)
            if real.is_relative_to(resolved) and not mounts.mount_of(real).point.is_relative_to(resolved):
                other = f"remove it from {table}" if table else "correct the destination's mount setting"
                raise NotMountedError(
                    f"{point} is not mounted, so {self._directory} is not used",
                    f"mount it, or {other} if it is no longer a mount point",
                )

    def _check_marker(self, root: str) -> None:
        """Raise if this node has seen a marker in the directory, and that is gone. Adopt one that is new."""
        if not self._marker:
            try:
                self._marker = self._recall() or self._marker
            except (OSError, ValueError) as error:
                if any(_MARKER.fullmatch(name) or is_snapshot_name(name) for name in os.listdir(root)):
                    return
                raise NotMountedError(
                    f"cannot tell whether {self._directory} is mounted: it is empty, and {self._record} "
                    f"cannot be read: {describe(error)}",
                    "check the mount, and then the state directory; a damaged file there can be removed",
                ) from error
        if not self._marker:
            self._marker = _find_marker(os.listdir(root)) or self._marker
        else:
            try:
                os.lstat(f"{root}/{self._marker}")
            except FileNotFoundError:
                raise NotMountedError(
                    f"{self._directory} is not mounted, or is not the directory that was used before",
                    "mount its file system; if you replaced or emptied it on purpose, run: "
                    f"touch {shlex.quote(str(self._directory / self._marker))}",
                ) from None
        self._remember(create=False)

    @property
    def _record(self) -> Path | None:
        """The file in the state directory that names the marker."""
        digest = hashlib.sha256(os.fsencode(self._directory)).hexdigest()[:16]
        return (state := self._options.state_directory) and state / "directories" / f"{digest}.json"

    def _recall(self) -> str:
        """Return the marker that the state directory names, or "". A damaged record raises `ValueError`."""
        if not (record := self._record):
            return ""
        try:
            content = json.loads(_briefly(record.parents[1], record.read_bytes))
        except (FileNotFoundError, NotADirectoryError):
            self._may_remember = True
            return ""
        if not (isinstance(content, dict) and _MARKER.fullmatch(marker := str(content.get("marker")))):
            raise ValueError("it names no marker")
        self._may_remember = False
        return marker

    def _remember(self, *, create: bool) -> None:
        """Record the marker if that is still to do. Only with `create` is a state directory made for it."""
        if not (self._may_remember and self._marker and (record := self._record)):
            return
        content = {"version": _VERSION, "directory": str(self._directory), "marker": self._marker}

        def write() -> None:
            if create or record.parents[1].is_dir():
                files.write_file(record, json.dumps(content).encode())
                self._may_remember = False

        try:
            _briefly(record.parents[1], write)
        except OSError as error:
            if create and not self._has_warned:
                self._has_warned = True
                log.warning(
                    "cannot record a marker, so after a restart a missing mount may go unnoticed",
                    path=str(record),
                    error=describe(error),
                )


def _find_marker(names: list[str]) -> str:
    """Return the first of the markers among `names`. Nodes that began at the same time have made one each."""
    return min(filter(_MARKER.fullmatch, names), default="")


def _overlaps_snapshots(directory: Path, snapshots: Path) -> bool:
    """Whether a destination in `directory` would share files with the snapshot directory `snapshots`.

    The directory above that one counts too, since its `.metadata` holds the sidecars of the local copies.
    """
    areas = (snapshots, unlisted_beside(snapshots), snapshots.parent / METADATA_DIRECTORY)
    return directory == snapshots.parent or any(map(directory.is_relative_to, areas))


def _locate(path: Path) -> tuple[Path, bool, os.stat_result]:
    """Return `path` resolved, whether it exists, and the status of it or of its nearest parent that does."""
    real = Path(os.path.realpath(path))
    nearest = next(one for one in (real, *real.parents) if one.exists())
    return real, nearest == real, nearest.stat()


def _briefly(directory: Path, work: Callable[[], T]) -> T:
    """Run `work` in the threads of another directory, so that a hang there does not hold up this one."""
    return disk_at(directory).run_briefly_blocking(work)
