"""The directories, and whether the local copies will fit.

No directory is made: it could get the wrong owner.
"""

import errno
import os
from collections.abc import Sequence
from pathlib import Path

from coordinator.backends.spool import spool_file
from coordinator.backup.space import ZIP_SHARE
from coordinator.config.settings import Settings
from coordinator.core.errors import CoordinatorError, describe
from coordinator.core.files import spare_bytes
from coordinator.core.names import is_snapshot_name
from coordinator.status.check.findings import Finding, Subject, size_text

DISK = Subject("disk")


def check_directories(settings: Settings) -> list[Finding]:
    """Blocking."""
    findings = []
    for setting, directory in (
        ("etcd-snapshot-dir", settings.snapshot_directory),
        ("state-dir", settings.state_directory),
        ("drill-dir", settings.drill_dir),
    ):
        if directory is None:
            continue
        existing = _nearest_existing(directory)
        try:
            _try_spooling(existing) if existing == settings.snapshot_directory else _try_writing(existing)
        except (OSError, CoordinatorError) as error:
            detail = f"user {os.geteuid()} cannot write in {existing}: {describe(error)}"
            findings.append(
                DISK.failed(setting, detail, f"make it a writable directory, or change {setting}")
            )
        else:
            findings.append(
                DISK.ok(setting, f"{directory} {'is writable' if existing == directory else 'can be made'}")
            )
    return findings


def check_space(settings: Settings, sizes: Sequence[int], rounds_kept: int | None) -> Finding:
    """Blocking. `sizes` are the databases that are saved here; `rounds_kept` is None if there is no limit."""
    if not sizes:
        return DISK.skipped("space", "no member told its database's size")
    directory = settings.snapshot_directory
    try:
        spare, used = (
            spare_bytes(_nearest_existing(directory), settings.disk_reserve),
            _scheduled_bytes(settings),
        )
    except OSError as error:
        return DISK.failed("space", f"cannot read {directory}: {describe(error)}", "check etcd-snapshot-dir")
    one = max(1, int(sum(sizes) * (ZIP_SHARE if settings.etcd_snapshot_compress else 1)))
    peak = one * (2 if settings.encrypt_to and settings.uses_s3 else 1)
    facts = f"{size_text(spare)} are free above the reserve, and a round takes about {size_text(one)}"
    if peak > spare:
        twice = ", twice that while it is encrypted" if peak > one else ""
        return DISK.failed(
            "space",
            facts + twice,
            f"free space in {directory}, move etcd-snapshot-dir, or lower disk-reserve",
        )
    if rounds_kept is None:
        detail = f"{facts}; retention is off, so the disk is full after {spare // one} more"
        return DISK.warning(
            "space", detail, "set etcd-snapshot-retention, or run 'coordinator delete' regularly"
        )
    # Pruning follows the save, so one round more than is kept must fit.
    more = rounds_kept * one + peak - used
    if more > spare:
        detail = f"{facts}; keeping {rounds_kept} rounds needs {size_text(more)} more"
        remedy = "free space, keep fewer rounds" + (
            "" if settings.etcd_snapshot_compress else ", set etcd-snapshot-compress"
        )
        return DISK.warning("space", detail, f"{remedy}, or move etcd-snapshot-dir")
    kept = f"{rounds_kept} rounds that are kept" + (", with the journal's bases," if settings.journal else "")
    return DISK.ok("space", facts + (f"; the {kept} fit" if rounds_kept else ""))


def _nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.parents) if os.path.lexists(place))


def _try_spooling(directory: Path) -> None:
    with spool_file(directory):
        pass


def _try_writing(directory: Path) -> None:
    try:
        os.close(os.open(directory, os.O_TMPFILE | os.O_RDWR, 0o600))
    except OSError as error:
        no_unnamed_files = error.errno in (errno.EOPNOTSUPP, errno.EISDIR, errno.EINVAL)
        if not (no_unnamed_files and os.access(directory, os.W_OK | os.X_OK)):
            raise


def _scheduled_bytes(settings: Settings) -> int:
    """What the copies that retention will replace take now."""
    total = 0
    for path in settings.snapshot_directory.glob("*"):
        if path.name.startswith(f"{settings.etcd_snapshot_name}-") and is_snapshot_name(path.name):
            try:
                total += path.stat().st_size
            except FileNotFoundError:  # Pruned just now.
                continue
    return total
