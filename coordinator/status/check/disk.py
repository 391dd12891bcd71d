"""Checks that the directories are writable, and that the local copies will fit.

No directory is made: it could get the wrong owner.
"""

import contextlib
import errno
import os
from collections.abc import Sequence
from pathlib import Path

from coordinator.backends.spool import spool_file
from coordinator.backup.space import ZIP_SHARE
from coordinator.config.directory import unlisted_beside
from coordinator.config.settings import Settings
from coordinator.core.errors import CoordinatorError, describe
from coordinator.core.files import spare_bytes
from coordinator.core.names import is_snapshot_name
from coordinator.core.readable import readable_size
from coordinator.datastores.kinds import TRAITS
from coordinator.repository.note_types import public_key
from coordinator.status.check.findings import Finding, Subject

DISK = Subject("disk")

_BESIDE = "sqlite copies"  # The check of the directory beside etcd-snapshot-dir.


def check_directories(settings: Settings) -> list[Finding]:
    """Check that each configured directory is writable or can be made. Blocking."""
    findings, copies = [], _copies_directory(settings)
    for setting, directory in (
        ("etcd-snapshot-dir", settings.snapshot_directory),
        (_BESIDE, None if copies == settings.snapshot_directory else copies),
        ("state-dir", settings.state_directory),
        ("drill-dir", settings.drill_dir),
    ):
        if directory is None:
            continue
        existing = _nearest_existing(directory)
        try:
            if existing == settings.snapshot_directory:
                with spool_file(existing):
                    pass
            else:
                _try_writing(existing)
        except (OSError, CoordinatorError) as error:
            detail = f"user {os.geteuid()} cannot write in {existing}: {describe(error)}"
            change = "etcd-snapshot-dir" if setting == _BESIDE else setting
            findings.append(DISK.failed(setting, detail, f"make it a writable directory, or change {change}"))
            continue
        if setting == _BESIDE and _is_left_off_disk(directory, settings.snapshot_directory):
            detail = f"the local copies go to {directory}, which is not on the disk of etcd-snapshot-dir"
            remedy = (
                f"set etcd-snapshot-dir to a directory on that disk, like {settings.snapshot_directory}/k3s"
            )
            findings.append(DISK.warning(setting, detail, remedy))
        else:
            state = "is writable" if existing == directory else "can be made"
            findings.append(DISK.ok(setting, f"{directory} {state}"))
    return findings


def check_space(
    settings: Settings, sizes: Sequence[int], rounds_kept: int | None, *, scratch: bool = False
) -> Finding:
    """Check the free space in the snapshot directory. Blocking.

    The check fails if one round does not fit, and warns if the rounds that retention keeps would not. `sizes`
    are the database sizes, in bytes, of the members that this instance saves. `rounds_kept` is the number of
    rounds that the local store keeps, or None if there is no limit. With `scratch`, a save also needs an
    uncompressed temporary file.
    """
    if not sizes:
        return DISK.skipped("space", "the database's size is not known")
    directory = _copies_directory(settings)
    try:
        spare = spare_bytes(_nearest_existing(directory), settings.disk_reserve)
        used = _scheduled_bytes(settings)
    except OSError as error:
        return DISK.failed("space", f"cannot read {directory}: {describe(error)}", "check etcd-snapshot-dir")
    one = max(1, int(sum(sizes) * (ZIP_SHARE if settings.etcd_snapshot_compress else 1)))
    # Each distinct set of recipients has a spool of its own.
    keys = {frozenset(map(public_key, store.recipients)) for store in settings.repositories}
    encrypted = len(keys - {frozenset()})
    temporary = sum(sizes) if scratch else 0
    peak = one * (1 + encrypted) + temporary
    free = readable_size(max(spare, 0))
    facts = f"{free} are free above the reserve, and a round takes about {readable_size(one)}"
    if peak > spare:
        times = "twice" if encrypted == 1 else f"{encrypted + 1} times"
        more_room = f", {times} that while it is encrypted" if encrypted else ""
        more_room += f", and {readable_size(temporary)} more for a temporary file" if temporary else ""
        remedy = f"free space in {directory}, move etcd-snapshot-dir, or lower disk-reserve"
        return DISK.failed("space", facts + more_room, remedy)
    if rounds_kept is None:
        detail = f"{facts}; retention is off, so the disk is full after {spare // one} more"
        remedy = "set etcd-snapshot-retention, or run 'coordinator delete' regularly"
        return DISK.warning("space", detail, remedy)
    # Pruning follows the save, so one round more than is kept must fit.
    more = rounds_kept * one + peak - used
    if more > spare:
        detail = f"{facts}; keeping {rounds_kept} rounds needs {readable_size(more)} more"
        compress = "" if settings.etcd_snapshot_compress else ", set etcd-snapshot-compress"
        remedy = f"free space, keep fewer rounds{compress}, or move etcd-snapshot-dir"
        return DISK.warning("space", detail, remedy)
    kept = f"{rounds_kept} rounds that are kept" + (", with the journal's bases," if settings.journal else "")
    return DISK.ok("space", facts + (f"; the {kept} fit" if rounds_kept else ""))


def _copies_directory(settings: Settings) -> Path:
    """Return the directory in which new local copies lie."""
    directory = settings.snapshot_directory
    return directory if TRAITS[settings.datastore].known_to_k3s else unlisted_beside(directory)


def _is_left_off_disk(beside: Path, chosen: Path) -> bool:
    """Whether `chosen` leads to a disk of its own, as a mount point or a link does, and `beside` does not."""

    def device(path: Path) -> int:
        return _nearest_existing(Path(os.path.realpath(path))).stat().st_dev

    return device(chosen) != device(beside) == device(beside.parent)


def _nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.parents) if os.path.lexists(place))


def _try_writing(directory: Path) -> None:
    """Raise `OSError` unless a file can be made in the directory. No file is left behind."""
    try:
        os.close(os.open(directory, os.O_TMPFILE | os.O_RDWR, 0o600))
    except OSError as error:
        no_unnamed_files = error.errno in (errno.EOPNOTSUPP, errno.EISDIR, errno.EINVAL)
        if not (no_unnamed_files and os.access(directory, os.W_OK | os.X_OK)):
            raise


def _scheduled_bytes(settings: Settings) -> int:
    """Return the total size of the scheduled copies, whose space retention will reuse."""
    total = 0
    for path in _copies_directory(settings).glob("*"):
        if path.name.startswith(f"{settings.etcd_snapshot_name}-") and is_snapshot_name(path.name):
            with contextlib.suppress(FileNotFoundError):  # Pruned just now.
                total += path.stat().st_size
    return total
