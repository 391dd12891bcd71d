"""Writes a recovery kit's files below a directory, and nowhere else."""

import contextlib
import os
import posixpath
import shutil
from pathlib import Path, PurePosixPath

from coordinator.core.errors import PermanentError, UsageError, describe
from coordinator.host.kit import MANIFEST_NAME, Kit, KitEntry, link_destination, manifest_entry

_PRIVATE = 0o700


def require_empty_target(target: Path) -> None:
    """Raise `UsageError` unless `target` can be made, or is an empty directory of this user. Blocking."""
    remedy = "name a new directory"
    try:
        if not os.path.lexists(target):
            if not target.parent.is_dir():
                raise UsageError(f"{target.parent} is not a directory", "create it, or name another place")
        elif target.is_symlink() or not target.is_dir():
            raise UsageError(f"{target} exists, and is not a directory", remedy)
        elif any(target.iterdir()):
            raise UsageError(f"{target} is not empty, and a kit replaces no file", remedy)
        elif target.stat().st_uid != os.geteuid():
            raise UsageError(f"{target} belongs to another user, who could read the kit's keys", remedy)
    except OSError as error:
        raise UsageError(f"cannot use {target}: {describe(error)}", remedy) from None


def extract(kit: Kit, target: Path) -> bool:
    """Write the kit's manifest and files below `target`, which only this user can then enter. Blocking.

    Links become relative, and lead to places inside `target`. After a failure, nothing is left. Returns
    whether the files have their original owners, which takes root. `kit` must come from `unpack`.
    """
    require_empty_target(target)
    with contextlib.ExitStack() as stack:
        try:
            if is_new := not os.path.lexists(target):
                target.mkdir(_PRIVATE)
            top = os.open(target, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, top)
            os.fchmod(top, _PRIVATE)
            if os.fstat(top).st_mode & 0o077 or os.listdir(top):
                raise UsageError(f"{target} cannot be kept from other users", "use another file system")
            with contextlib.ExitStack() as on_failure:
                on_failure.callback(_remove, top, target if is_new else None)
                has_owners = _write(top, {**kit.entries, f"/{MANIFEST_NAME}": manifest_entry(kit)})
                on_failure.pop_all()
        except OSError as error:
            raise PermanentError(
                f"cannot write in {target}: {describe(error)}", "check its space and permissions"
            ) from None
    return has_owners


def _write(top: int, entries: dict[str, KitEntry]) -> bool:
    # Links come last, so that nothing is written through one.
    parents = {str(parent) for path in entries for parent in PurePosixPath(path).parents[:-1]}
    for path in sorted(parents | {path for path, entry in entries.items() if entry.type == "directory"}):
        os.mkdir(path[1:], _PRIVATE, dir_fd=top)
    for path, entry in entries.items():
        if entry.type == "file":
            descriptor = os.open(path[1:], os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=top)
            with open(descriptor, "wb") as file:
                file.write(entry.content)
    for path, entry in entries.items():
        if entry.type == "link":
            inside = posixpath.relpath(link_destination(path, entry.target), posixpath.dirname(path))
            os.symlink(inside, path[1:], dir_fd=top)
    has_owners = True
    for path, entry in sorted(entries.items(), reverse=True):  # A directory after what it holds.
        try:
            os.chown(path[1:], entry.uid, entry.gid, dir_fd=top, follow_symlinks=False)
        except OSError:
            has_owners = False
        if entry.type != "link":
            os.chmod(path[1:], entry.mode, dir_fd=top)
    return has_owners


def _remove(top: int, itself: Path | None) -> None:
    with contextlib.suppress(OSError):
        for entry in list(os.scandir(top)):
            if entry.is_dir(follow_symlinks=False):
                shutil.rmtree(entry.name, dir_fd=top)
            else:
                os.unlink(entry.name, dir_fd=top)
        if itself:
            itself.rmdir()
