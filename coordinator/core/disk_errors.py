"""Turns an error of the disk into one that names the step, the cause and the remedy."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path

from coordinator.core.disks import DiskHungError
from coordinator.core.errors import PermanentError, describe

_REMEDIES = {
    errno.ENOSPC: "free some space, as with 'coordinator prune'",
    errno.EDQUOT: "raise the quota, or use 'coordinator prune'",
    errno.EACCES: "let this user read and write etcd-snapshot-dir and the directory above it",
    errno.EPERM: "use a file system with hard links for etcd-snapshot-dir, and a user who may write there",
    errno.EROFS: "mount etcd-snapshot-dir and the directory above it writable",
}


@contextlib.contextmanager
def explained(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except DiskHungError as error:
        raise DiskHungError(f"cannot {action} {path}: {error}") from None
    except OSError as error:
        culprit = error.filename2 or error.filename
        where = f" ({culprit})" if culprit and str(culprit) not in (str(path), path.name) else ""
        remedy = _REMEDIES.get(error.errno or 0, "check etcd-snapshot-dir and its disk")
        raise PermanentError(f"cannot {action} {path}: {describe(error)}{where}", f"{remedy}") from error
