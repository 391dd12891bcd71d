"""The settings of a destination that is a directory."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from coordinator.config.model import SettingsModel, setting
from coordinator.config.values import Text
from coordinator.core.errors import UsageError

KEYS: tuple[str, ...] = ("mount",)  # Those that apply to a directory, besides those of every destination.


@dataclass(frozen=True)
class LocalSnapshots:
    """The node's own snapshot directory, and the percentage of its disk that must stay free."""

    directory: Path
    disk_reserve: int | None = None


@dataclass(frozen=True)
class DirectoryOptions:
    """A directory that is a destination, usually on a network file system."""

    directory: Path
    destination: str = ""  # Its name, for messages.
    mount: Path | None = None  # The mount point that must be mounted. Without it, the host's tables decide.
    state_directory: Path | None = None  # Where this node remembers that the directory has been used.
    local: LocalSnapshots | None = None  # What the destination must not overlap, or take the space of.


class DirectoryFields(SettingsModel):
    """The keys that only a directory destination has."""

    mount: Text = setting("", "The mount point that must be mounted. Default: the one in /etc/fstab, if any.")

    def directory_options(
        self, url: str, name: str, state_directory: Path, local: LocalSnapshots | None = None
    ) -> DirectoryOptions:
        """Return the options for the backend. Does no I/O. Raises `UsageError` for a URL that is unfit."""
        directory, mount = directory_in(url), Path(os.path.normpath(self.mount)) if self.mount else None
        if mount and not directory.is_relative_to(mount):
            raise UsageError(f"mount: expected {directory} or a directory above it, such as its mount point")
        return DirectoryOptions(directory, name, mount, state_directory, local)


def directory_in(url: str) -> Path:
    """Return the directory that a `file://` URL names, or raise `UsageError`.

    The errors do not repeat the URL, which may hold a password.
    """
    host, slash, rest = url.removeprefix("file://").partition("/")
    if host not in ("", "localhost") or not slash:
        raise UsageError(
            "url: expected three slashes and an absolute path, like file:///mnt/nfs/prod",
            "for a share on another host, mount it and name the directory here",
        )
    if re.search(r"[?#]|%(?![0-9a-fA-F]{2})", rest):
        raise UsageError(
            "url: a file URL takes no options", "in a path, write ? as %3F, # as %23 and % as %25"
        )
    try:
        path = unquote(rest, errors="strict")
    except UnicodeError:
        raise UsageError("url: its percent escapes are not UTF-8", "write a % in the path as %25") from None
    directory = Path("/", path.lstrip("/"))
    if re.search(r"[\x00-\x1f]", path) or ".." in directory.parts:
        raise UsageError("url: the path cannot hold '..' or a control character", "write it out in full")
    if directory == directory.parent:
        raise UsageError("url: expected a directory below /, like file:///mnt/nfs/prod")
    return directory


def unlisted_beside(snapshot_directory: Path) -> Path:
    """Return the directory for local copies of SQLite. k3s takes any file below its own for a snapshot."""
    return Path(f"{snapshot_directory}-sqlite")
