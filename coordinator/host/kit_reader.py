"""Reads a host's files into the entries of a recovery kit, within limits, and notes what it could not read.

Paths are text, as the host has them. A link to a directory is taken as a directory, and a link to a file
stays a link only if the kit has that file too. So a kit never depends on a place that it does not hold.
"""

import contextlib
import errno
import os
import posixpath
import re
import stat
from collections.abc import Callable, Collection
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from coordinator.config.files import read_small_file
from coordinator.config.yamlfile import SERVER_LOADER
from coordinator.core import sqlite_files
from coordinator.core.errors import describe
from coordinator.core.files import TEMPORARY_PREFIX
from coordinator.core.threads import checkpoint
from coordinator.host.kit import MAX_ENTRIES, MAX_LINKS, KitEntry, is_valid_path, plain_path, read_entry

MAX_FILE_BYTES = 4 << 20
MAX_TOTAL_BYTES = 16 << 20
_MAX_DEPTH = 20
_MAX_LISTED = 20  # Of the sentences in `missing`, which go into a note and the status.

# What a recovery has moved aside or is building, temporary files, editors' swap files, logs and snapshots.
_NEVER = re.compile(
    rf"\.(before-)?recovery-.*|{re.escape(TEMPORARY_PREFIX)}.*|\..*\.sw[a-p]"
    r"|.*\.log([.-][\d-]+)?(\.gz)?|.*\.(lock|db)"
)
_AGE_IDENTITY = re.compile(rb"AGE-SECRET-KEY-(PQ-)?1[0-9A-Z]{58}")
# How a SQLite database and its write-ahead log begin. One that is no longer in use has every Secret too.
_SQLITE_STARTS = (sqlite_files.MAGIC, b"\x37\x7f\x06\x82", b"\x37\x7f\x06\x83")

# Errors that show a file in a directory to be none of the server's: a socket or a database, a loop, a dump or
# an age key.
_STRAY = (errno.ENXIO, errno.ELOOP, errno.EFBIG, errno.ENOKEY)

Skip = Callable[[str], bool]


class HostReader:
    """Gathers entries from the host whose root directory is at `root`. All its methods block.

    `changing` are files that did not stay the same from one reading to the next. They are not taken.
    """

    def __init__(self, root: Path, *, in_pod: bool, changing: Collection[str] = ()) -> None:
        self.root, self.in_pod = root, in_pod
        self.entries: dict[str, KitEntry] = {}
        self._changing = changing
        self._excluded: list[Skip] = []
        self._extras: dict[str, Skip] = {}
        self._identities: set[bytes] = set()
        self._never_opened: list[Path] = []
        self._missing: dict[str, str] = {}  # The reason, by path or description.
        self._left_out: dict[str, str] = {}
        self._size = 0

    @property
    def missing(self) -> list[str]:
        """What a recovery needs and was not taken, each with the reason."""
        return _listed(self._missing)

    @property
    def left_out(self) -> list[str]:
        """What else was not taken, each with the reason."""
        return _listed({what: why for what, why in self._left_out.items() if what not in self._missing})

    def lacks(self, what: str, why: str, *, needed: bool = True) -> None:
        """Note that the kit lacks something. Neither text may hold a secret."""
        (self._missing if needed else self._left_out).setdefault(what, why)

    def on_host(self, path: str | Path) -> str:
        """Return the host's own name for a path, which may be one below `root`."""
        plain = Path(plain_path(str(path)))
        return plain_path(str(plain.relative_to(self.root) if plain.is_relative_to(self.root) else plain))

    def exclude(self, path: str | Path) -> None:
        """Never take this file or directory."""
        self._excluded.append(self.on_host(path).__eq__)

    def exclude_database(self, path: Path) -> None:
        """Never take a SQLite database or the files beside it, and never open them, under any name.

        Closing a file drops all of this process's POSIX locks on it, also those that SQLite holds for a save.
        """
        for database in {path, Path(os.path.realpath(path))}:
            for file in (database, *sqlite_files.side_paths(database)):
                self.exclude(file)
                self._never_opened.append(file)

    def exclude_log(self, path: str) -> None:
        """Never take this log, nor its rotated files, such as audit-2026-01-01T00-00-00.000.json."""
        stem, suffix = map(re.escape, posixpath.splitext(self.on_host(path)))
        pattern = re.compile(rf"{stem}(-\d[^/]*)?{suffix}(\.gz)?")
        self._excluded.append(lambda other: bool(pattern.fullmatch(other)))

    def exclude_identity(self, path: str | Path) -> None:
        """Never take this identity file, nor a copy of it."""
        if content := self.peek(self.on_host(path)).strip():
            self._identities.add(content)

    def exists(self, path: str) -> bool:
        """Whether the host has something at `path`. What may not be looked at counts as there."""
        try:
            self._resolve(path)
        except OSError as error:
            return isinstance(error, PermissionError)
        return True

    def names_in(self, directory: str) -> list[str]:
        """Return the names in a directory, sorted. One that cannot be listed has none."""
        try:
            return sorted(os.listdir(self._resolve(directory)))
        except OSError:
            return []

    def peek(self, path: str) -> bytes:
        """Return a file's content without taking it. One that cannot be read is empty."""
        try:
            return self._read(self._resolve(path)).content
        except OSError:
            return b""

    def document(self, path: str) -> Any:
        """Return a file's first YAML or JSON document, with every scalar as text, or None."""
        try:
            return next(yaml.load_all(self.peek(path), SERVER_LOADER), None)
        except (yaml.YAMLError, ValueError, OverflowError):
            return None

    def has_file(self, path: str) -> bool:
        """Whether a file, or a link to one, was taken."""
        return read_entry(self.entries, path) is not None

    def take(self, path: str, *, needed: bool = True, optional: bool = False) -> None:
        """Take one file. `needed` says that a recovery needs it, and `optional` that a host may have none."""
        if not optional or self.exists(path):
            self._take(path, needed, None, ())

    def take_tree(
        self, path: str, *, needed: bool = True, optional: bool = False, skip: Skip = lambda _: False
    ) -> None:
        """Like `take`, for a directory with all below it, except the paths for which `skip` is true."""
        if not optional or self.exists(path):
            self._take(path, needed, skip, ())

    def take_extras(self, path: str, skip: Skip) -> None:
        """Take a directory that no recovery needs, if it exists. That is done last, with the room left."""
        self._extras[path] = skip

    def take_directory(self, path: str) -> None:
        """Take a directory without its content, if it exists."""
        try:
            self._add_directories(PurePosixPath(path))
        except OSError as error:
            self.lacks(path, self._why(error), needed=False)

    def finish(self) -> dict[str, KitEntry]:
        """Return the entries. A link becomes a link again if the kit has the file to which it leads."""
        for path, skip in self._extras.items():
            self.take_tree(path, needed=False, optional=True, skip=skip)
        entries = dict(sorted(self.entries.items()))
        for path, entry in self.entries.items():
            if entry.type == "file" and (link := self._link_at(path)):
                entries[path] = link
                if read_entry(entries, path) != entry.content:
                    entries[path] = entry
        return entries

    def _take(self, path: str, needed: bool, skip: Skip | None, above: tuple[Path, ...]) -> None:
        checkpoint()
        if any(excludes(path) for excludes in self._excluded) or self.has_file(path):
            return
        try:
            if not is_valid_path(path):
                raise OSError(errno.EINVAL, "its name is too long or not printable")
            if path in self._changing:
                raise OSError(errno.EAGAIN, "it keeps changing")
            if above and (link := self._link_at(path)) and link.target == os.devnull:
                self._add(path, link)  # This masks a unit's drop-in.
            elif (real := self._resolve(path)).is_dir() and skip:
                self._take_children(path, real, needed, skip, above)
            elif not self._is_identity(entry := self._read(real)):
                self._add(path, entry)
            else:
                raise OSError(errno.ENOKEY, "it holds a private key for age")
        except OSError as error:
            # A link that leads nowhere is of no use to the host either, but a pod may just not see its end.
            is_stray = error.errno in _STRAY or (error.errno == errno.ENOENT and not self.in_pod)
            self.lacks(path, self._why(error), needed=needed and not (above and is_stray))

    def _take_children(
        self, path: str, real: Path, needed: bool, skip: Skip, above: tuple[Path, ...]
    ) -> None:
        if any(one.is_relative_to(real) for one in above) or len(above) > _MAX_DEPTH:
            raise OSError(errno.ELOOP, "it leads to a directory above it, or is nested too deeply")
        self._add_directories(PurePosixPath(path))
        for name in sorted(os.listdir(real)):
            child = posixpath.join(path, name)
            if len(self.entries) + len(self._left_out) >= MAX_ENTRIES and child not in self.entries:
                raise _too_many()
            if not (_NEVER.fullmatch(name) or skip(child)):
                self._take(child, needed, skip, (*above, real))

    def _is_identity(self, entry: KitEntry) -> bool:
        return entry.content.strip() in self._identities or bool(_AGE_IDENTITY.search(entry.content))

    def _add(self, path: str, entry: KitEntry) -> None:
        if self._size + len(entry.content) > MAX_TOTAL_BYTES:
            raise OSError(errno.ENOSPC, f"a kit holds at most {MAX_TOTAL_BYTES >> 20} MiB")
        self._add_directories(PurePosixPath(path).parent)
        if len(self.entries) >= MAX_ENTRIES:
            raise _too_many()
        self.entries[path] = entry
        self._size += len(entry.content)

    def _add_directories(self, path: PurePosixPath) -> None:
        if is_valid_path(str(path)) and str(path) not in self.entries:
            status = self._resolve(str(path)).stat()
            if not stat.S_ISDIR(status.st_mode):
                raise OSError(errno.ENOTDIR, "it is not a directory")
            self._add(str(path), KitEntry("directory", status.st_mode & 0o3777, status.st_uid, status.st_gid))

    def _read(self, real: Path) -> KitEntry:
        status = real.stat()
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.ENXIO, "it is not a regular file")
        if status.st_size > MAX_FILE_BYTES:
            raise OSError(errno.EFBIG, f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
        content = None if self._is_never_opened(status) else read_small_file(real, MAX_FILE_BYTES)
        if content is None or content.startswith(_SQLITE_STARTS):
            raise OSError(errno.ENXIO, "it is part of a SQLite database")
        return KitEntry("file", status.st_mode & 0o777, status.st_uid, status.st_gid, content)

    def _is_never_opened(self, status: os.stat_result) -> bool:
        for path in self._never_opened:
            with contextlib.suppress(OSError):
                if os.path.samestat(status, path.stat()):
                    return True
        return False

    def _link_at(self, path: str) -> KitEntry | None:
        try:
            link = self._resolve(posixpath.dirname(path)) / posixpath.basename(path)
            target, status = os.readlink(link), link.lstat()
        except OSError:
            return None
        target = self.on_host(target) if target.startswith("/") else target
        is_valid = is_valid_path(plain_path(target)) and target.isprintable()
        return KitEntry("link", 0o777, status.st_uid, status.st_gid, target=target) if is_valid else None

    def _resolve(self, path: str) -> Path:
        """Return where this process finds the host's `path`. Absolute links start again at `root`."""
        if not path.isprintable():
            raise OSError(errno.EINVAL, "its name is not printable")
        current, remaining, links = self.root, path.split("/")[::-1], 0
        while remaining:
            name = remaining.pop()
            if name == "..":
                current = current if current == self.root else current.parent
            elif name not in ("", "."):
                current /= name
                if stat.S_ISLNK(current.lstat().st_mode):
                    if (links := links + 1) > MAX_LINKS:
                        raise OSError(errno.ELOOP, "its links form a loop")
                    target, current = os.readlink(current), current.parent
                    if target.startswith("/"):
                        target, current = self.on_host(target), self.root
                    remaining += target.split("/")[::-1]
        return current

    def _why(self, error: OSError) -> str:
        if error.errno == errno.ENOENT:
            return "not mounted in this pod, or absent" if self.in_pod else "it does not exist"
        return "permission denied" if isinstance(error, PermissionError) else describe(error)


def _too_many() -> OSError:
    return OSError(errno.EMFILE, f"a kit holds at most {MAX_ENTRIES} files")


def _listed(reasons: dict[str, str]) -> list[str]:
    lines = [
        f"{(what if what.isprintable() else ascii(what))[:200]} ({why})" for what, why in reasons.items()
    ]
    more = len(lines) - _MAX_LISTED
    return [*lines[:_MAX_LISTED], f"{more} more files"] if more > 0 else lines
