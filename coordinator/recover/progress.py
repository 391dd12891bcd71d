"""Records on the host how far a recovery has come, and what it has changed.

Every change to the host's files goes through `Progress`. Each is recorded before it is made, and is a rename,
so nothing is ever deleted or overwritten. All methods block, and may be repeated after an interruption.
"""

import os
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from coordinator.core.files import make_private_directory, sync_directory, write_file
from coordinator.host.kit import KitEntry
from coordinator.recover.plan import Plan

RECORDS = Path("/var/lib/etcd-snapshot-coordinator/recovery")


class Change(BaseModel):
    """One rename. `path` is the live place, and `other` the place out of the way."""

    action: Literal["aside", "placed"]  # From `path` to `other`, or the other way.
    path: str
    other: str
    done: bool = False
    undone: bool = False


class Record(BaseModel):
    """The progress file, version 1."""

    version: int = 1
    plan: Plan
    node: str
    phase: Literal["applying", "applied", "undoing", "undone"] = "applying"
    steps: list[str] = Field(default_factory=list, description="The steps of this phase that have ended.")
    changes: list[Change] = Field(default_factory=list)
    facts: dict[str, str] = Field(default_factory=dict, description="What was found before the first step.")


class Progress:
    """A `Record` that is kept in `file`. All paths are as `Machine.path` gives them."""

    def __init__(self, file: Path, record: Record) -> None:
        self.file, self.record = file, record

    def save(self) -> None:
        write_file(self.file, self.record.model_dump_json(indent=2).encode())

    def remember(self, name: str, value: str) -> None:
        """Record a fact that a step has found, for later steps and for `undo`."""
        self.record.facts[name] = value
        self.save()

    def beside(self, path: Path, purpose: str) -> Path:
        """Return a place for `path` in a hidden directory next to it, and so on the same file system."""
        return path.parent / f".{purpose}-{self.record.plan.id}" / path.name

    def move_aside(self, path: Path) -> None:
        """Move what the host had at `path`, if anything, out of the way. Once done, it does nothing."""
        self._change("aside", path, self.beside(path, "before-recovery"))

    def staging(self, path: Path) -> Path:
        """Return where to build what `place` will move to `path`. Its parent exists."""
        staged = self.beside(path, "recovery")
        make_private_directory(staged.parent)
        return staged

    def place(self, path: Path) -> None:
        """Move what the host had at `path` aside, and what was built at `staging(path)` into its place."""
        self.move_aside(path)
        self._change("placed", path, self.beside(path, "recovery"))

    def claim(self, path: Path) -> None:
        """Like `place`, for a `path` that another program is about to make. `undo` moves that away."""
        self.place(path)

    def put(self, path: Path, entry: KitEntry) -> None:
        """Place a file or a link with its mode and owner, or make a directory that does not exist."""
        if entry.type == "directory":
            path.mkdir(entry.mode, parents=True, exist_ok=True)
            return
        if not self._find("placed", path):
            staged = self.staging(path)
            staged.unlink(missing_ok=True)
            if entry.type == "link":
                staged.symlink_to(entry.target)
            else:
                write_file(staged, entry.content)
                staged.chmod(entry.mode)
        self.place(path)

    def undo(self, below: Path = Path("/")) -> None:
        """Take back the changes at or below a path, the last one first."""
        for change in reversed(self.record.changes):
            if not change.undone and Path(change.path).is_relative_to(below):
                ends = (
                    (change.other, change.path) if change.action == "aside" else (change.path, change.other)
                )
                _rename(*map(Path, ends))
                change.undone = True
                self.save()

    def _find(self, action: str, path: Path) -> Change | None:
        return next((c for c in self.record.changes if (c.action, c.path) == (action, str(path))), None)

    def _change(self, action: Literal["aside", "placed"], path: Path, other: Path) -> None:
        if (change := self._find(action, path)) is None:
            self.record.changes.append(change := Change(action=action, path=str(path), other=str(other)))
            self.save()
        if not change.done:
            _rename(*((path, other) if action == "aside" else (other, path)))
            change.done = True
            self.save()


def _rename(source: Path, target: Path) -> None:
    if os.path.lexists(source) and not os.path.lexists(target):
        make_private_directory(target.parent)
        source.rename(target)
        sync_directory(target.parent)
        sync_directory(source.parent)
