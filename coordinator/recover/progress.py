"""Makes a recovery's changes to the host's files, in a way that can be resumed and taken back.

Every change is recorded before it is made, and files change only by renames, so nothing of the host's is ever
deleted or overwritten. All methods block, and may be repeated after an interruption.
"""

import contextlib
import errno
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import structlog

from coordinator.core.errors import PermanentError, describe
from coordinator.core.files import make_private_directory, sync_directory, write_file
from coordinator.host.kit import KitEntry
from coordinator.host.machine import restore_labels
from coordinator.recover.records import RECORDS, Action, Change, Record

__all__ = ["RECORDS", "Change", "Progress", "Record"]

_BEFORE, _OURS = "before-recovery", "recovery"
_DIRECTORY_MODE = 0o755


class Progress:
    """A `Record` that is kept in `file`. All paths are as `Machine.path` gives them."""

    def __init__(self, file: Path, record: Record, warn: Callable[[str], object] | None = None) -> None:
        self.file, self.record = file, record
        self.warn = warn or structlog.get_logger().warning

    def save(self) -> None:
        with _explained("write", self.file):
            write_file(self.file, self.record.model_dump_json(indent=2).encode())

    def remember(self, name: str, value: str) -> None:
        """Record a fact that a step has found, for later steps and for `undo`."""
        self.record.facts[name] = value
        self.save()

    def beside(self, path: Path, purpose: str) -> Path:
        """Return a place for `path` in a hidden directory next to it, and so on the same file system."""
        return path.parent / f".{purpose}-{self.record.tag}" / path.name

    def avoid_leftovers(self, directory: Path) -> None:
        """Before the first change, take a tag that no hidden directory in `directory` has.

        An attempt whose record is lost may have left data under this one, which staging would replace.
        """
        while not self.record.changes and any(
            os.path.lexists(directory / f".{purpose}-{self.record.tag}") for purpose in (_BEFORE, _OURS)
        ):
            self.record.attempt += 1

    def move_aside(self, path: Path) -> None:
        """Move what the host had at `path`, if anything, out of the way. Once done, it does nothing."""
        change = self._find("aside", path)
        if change is None:
            absent = not os.path.lexists(path)
            change = self._add("aside", path, _free(self.beside(path, _BEFORE)), absent=absent, done=absent)
        if not change.done:
            # The name was free when it was recorded. If it is taken, only the record is behind.
            if not os.path.lexists(change.other):
                change.absent = not os.path.lexists(path)
                if not change.absent:
                    _rename(path, Path(change.other))
            self._finish(change)

    def staging(self, path: Path) -> Path:
        """Return where to build what `place` will move to `path`. Its parent exists."""
        self._make_directories(path.parent)
        staged = self.beside(path, _OURS)
        if not self._find("made", staged.parent):
            self._add("made", staged.parent, done=True)
        with _explained("create", staged.parent):
            make_private_directory(staged.parent)
        return staged

    def place(self, path: Path) -> None:
        """Move what the host had at `path` aside, and what was built at `staging(path)` into its place."""
        staged = self.beside(path, _OURS)
        change = self._find("placed", path)
        if change is None:
            if not os.path.lexists(staged):
                raise PermanentError(
                    f"{staged}, which an earlier step wrote, is gone", "undo the recovery, and apply it anew"
                )
            self.move_aside(path)
            change = self._add("placed", path, staged)
        if not change.done:
            if os.path.lexists(staged):
                self.displace(path)
                _rename(staged, path)
            self._label(path)
            self._finish(change)

    def claim(self, path: Path) -> None:
        """Like `place`, for a `path` that another program is about to make. `undo` moves that away."""
        if os.path.lexists(self.beside(path, _OURS)):
            self.place(path)
        elif not self._find("placed", path):
            self.move_aside(path)
            self._add("placed", path, self.beside(path, _OURS), done=True)

    def stage(self, path: Path, entry: KitEntry) -> None:
        """Build a file or a link, with its mode and owner, for `place`. Once that has begun, do nothing."""
        if self._find("placed", path):
            return
        staged = self.staging(path)
        with _explained("write", staged):
            staged.unlink(missing_ok=True)
            if entry.type == "link":
                staged.symlink_to(entry.target)
                sync_directory(staged.parent)
            else:
                write_file(staged, entry.content)
            _set_mode(staged, entry.mode, entry.uid, entry.gid)

    def put(self, path: Path, entry: KitEntry) -> None:
        """Place a file or a link, or make a missing directory, with the entry's mode and owner."""
        if entry.type != "directory":
            self.stage(path, entry)
            self.place(path)
            return
        if os.path.lexists(path) and not path.is_dir():
            self.move_aside(path)
        self._make_directories(path)
        if self._find("made", path):  # A kit lists directories such as /etc too, whose modes are the host's.
            with _explained("set the mode of", path):
                _set_mode(path, entry.mode, entry.uid, entry.gid)

    def displace(self, path: Path) -> None:
        """Move away what has appeared at a path that must be free, as when a reboot started a service."""
        if os.path.lexists(path):
            staged = self.beside(path, _OURS)
            kept = _free(staged.with_name(f"{staged.name}.found"))
            change = self._add("displaced", path, kept)
            if not any(c.action == "made" and c.path == str(path) for c in self.record.changes):
                self.warn(f"{path} has appeared since the recovery began, and is moved to {kept}")
            _rename(path, kept)
            self._finish(change)

    def undo(self, below: Path = Path("/")) -> None:
        """Take back the changes at or below a path, the last one first."""
        for change in reversed(self.pending()):
            if Path(change.path).is_relative_to(below):
                self._take_back(change)

    def pending(self) -> list[Change]:
        """Return the changes that `undo` has yet to take back."""
        return [
            change for change in self.record.changes if not change.undone and change.action != "displaced"
        ]

    def lost(self) -> list[str]:
        """Return the places of what was moved aside, is needed by `undo`, and is no longer there."""
        changes = self.pending()
        return [
            change.other
            for number, change in enumerate(changes)
            if change.action == "aside"
            and change.done
            and not (change.absent or change.undoing or os.path.lexists(change.other))
            # It may have gone along when a directory above it was moved aside.
            and not any(
                later.action == "aside" and Path(change.other).is_relative_to(later.path)
                for later in changes[number + 1 :]
            )
        ]

    def leftovers(self) -> list[Path]:
        """Return this recovery's hidden directories that hold something."""
        return [directory for directory in self._hidden() if any(directory.iterdir())]

    def remove_empty_leftovers(self) -> None:
        for directory in self._hidden():
            with contextlib.suppress(OSError):
                directory.rmdir()

    def _hidden(self) -> list[Path]:
        names = {f".{purpose}-{self.record.tag}" for purpose in (_BEFORE, _OURS)}
        places = (Path(c.other).parent if c.other else Path(c.path) for c in self.record.changes)
        return sorted({place for place in places if place.name in names and place.is_dir()})

    def _take_back(self, change: Change) -> None:
        path, other = Path(change.path), Path(change.other)
        if change.action == "aside":
            self._bring_back(change, path, other)
        elif change.action == "placed":
            was_placed = change.done or not os.path.lexists(other)
            if was_placed and os.path.lexists(path):
                change.other, change.done = str(_free(other)), True
                self.save()
                _rename(path, Path(change.other))
        else:
            # A directory that has gained files, such as new snapshots, stays.
            with contextlib.suppress(OSError):
                path.rmdir()
        change.undone = True
        self.save()

    def _bring_back(self, change: Change, path: Path, other: Path) -> None:
        if change.absent:
            self.displace(path)
        elif os.path.lexists(other):
            change.undoing = True
            self.save()
            self.displace(path)
            _rename(other, path)
        elif change.done and not change.undoing:
            raise PermanentError(f"{other} is gone, so {path} cannot be put back", "put it there again")
        with contextlib.suppress(OSError):
            other.parent.rmdir()

    def _make_directories(self, path: Path) -> None:
        for directory in reversed([one for one in (path, *path.parents) if not one.is_dir()]):
            if not self._find("made", directory):
                self._add("made", directory, done=True)
            with _explained("create", directory):
                directory.mkdir(_DIRECTORY_MODE)
                directory.chmod(_DIRECTORY_MODE)  # Whatever the umask is.
                sync_directory(directory.parent)
            self._label(directory)

    def _label(self, path: Path) -> None:
        if problem := restore_labels(path):
            self.warn(f"cannot set the SELinux labels of {path}: {problem}; run 'restorecon -R' on it")

    def _find(self, action: Action, path: Path) -> Change | None:
        found = next((c for c in self.pending() if (c.action, c.path) == (action, str(path))), None)
        if found and found.undoing:  # A step that takes a temporary change back was interrupted.
            self._take_back(found)
            return None
        return found

    def _add(self, action: Action, path: Path, other: Path | str = "", **fields: object) -> Change:
        change = Change.model_validate({"action": action, "path": str(path), "other": str(other), **fields})
        self.record.changes.append(change)
        self.save()
        return change

    def _finish(self, change: Change) -> None:
        change.done = True
        self.save()


def _free(path: Path) -> Path:
    """Return `path`, or if that is taken, the same with a number after it."""
    numbered = (path.with_name(f"{path.name}.{number}") for number in itertools.count(2))
    return next(name for name in itertools.chain([path], numbered) if not os.path.lexists(name))


def _set_mode(path: Path, mode: int, uid: int, gid: int) -> None:
    if os.geteuid() == 0:
        os.chown(path, uid, gid, follow_symlinks=False)
    if not path.is_symlink():
        path.chmod(mode)


def _rename(source: Path, target: Path) -> None:
    with _explained(f"move {source} to", target):
        if os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, "it exists")
        make_private_directory(target.parent)
        sync_directory(target.parent.parent)
        source.rename(target)
        sync_directory(target.parent)
        sync_directory(source.parent)


@contextlib.contextmanager
def _explained(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "check that disk's free space and permissions"
        if error.errno in (errno.EBUSY, errno.EXDEV):
            remedy = "a mount point, a bind-mounted file or an image's layer cannot be renamed, so unmount it"
        raise PermanentError(f"cannot {action} {path}: {describe(error)}", remedy) from error
