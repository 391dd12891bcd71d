"""A host's files as they were before the recovery began, with its kit behind or in front of them.

A run that resumes finds the host half changed. Through this view it sees what the first run saw, and so
decides the same.
"""

import dataclasses
import os
import posixpath
import stat
from collections.abc import Mapping
from pathlib import Path

from coordinator.config.files import read_small_file
from coordinator.core.disks import explain_disk_errors
from coordinator.host.kit import Kit, KitEntry
from coordinator.host.machine import Machine
from coordinator.recover.common import cluster_files
from coordinator.recover.kubeadm.pods import MANIFESTS
from coordinator.recover.progress import Progress

STOPPED_MANIFESTS = f"{MANIFESTS}.stopped"  # Where the runbook's steps for a restore by hand put them.
_MAX_LINKS = 8


def _target_of(path: str, link: KitEntry) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(path), link.target))


def _below_links(entries: dict[str, KitEntry]) -> dict[str, KitEntry]:
    """Name the files of a linked directory by the link, such as /var/lib/kubelet, as the host's programs do.

    A kit has them where the link leads. The new host may have a plain directory in the link's place.
    """
    for path, link in sorted(entries.items()):
        target = _target_of(path, link) + "/"
        if link.type == "link" and path in entries and not path.startswith(target):
            for old in [old for old in entries if old.startswith(target)]:
                entries[f"{path}/{old.removeprefix(target)}"] = entries.pop(old)
    return entries


def in_order(entries: Mapping[str, KitEntry]) -> list[str]:
    """Return the paths so that each one's directory comes before it, even if a link leads there."""
    links = tuple(f"{path}/" for path, entry in entries.items() if entry.type == "link")
    return sorted(entries, key=lambda path: (path.startswith(links), path))


class HostFiles:
    """Reads files by their absolute paths on the host, and collects edits without making them. Blocking."""

    def __init__(self, machine: Machine, progress: Progress, kit: Kit | None, *, kit_first: bool) -> None:
        self._machine, self._progress, self.kit_first = machine, progress, kit_first
        self.kit_entries = _below_links(cluster_files(kit)) if kit else {}
        self.edits: dict[str, KitEntry] = {}

    def before(self, path: str) -> Path | None:
        """Return where the file or directory is now that the host had at `path`, or None if it had none."""
        live = self._machine.path(path)
        changes = {c.action: c for c in self._progress.pending() if c.path == str(live)}
        if "aside" in changes and os.path.lexists(changes["aside"].other):
            return Path(changes["aside"].other)
        return live if "placed" not in changes and os.path.lexists(live) else None

    def own(self, path: str) -> KitEntry | None:
        """Return what the host itself had at `path`.

        An empty file counts as none, since the kubelet makes one where a pod mounts a file that is missing.
        """
        if (found := self.before(path)) is None:
            return None
        status = found.lstat()
        entry = KitEntry("file", stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid)
        if stat.S_ISLNK(status.st_mode):
            return dataclasses.replace(entry, type="link", target=os.readlink(found))
        if stat.S_ISDIR(status.st_mode):
            return dataclasses.replace(entry, type="directory")
        with explain_disk_errors("read", found):
            content = read_small_file(found)
        return dataclasses.replace(entry, content=content) if content else None

    def entry(self, path: str) -> KitEntry | None:
        """Return what the host will have at `path`."""
        chosen = self.edits.get(path) or (self.kit_entries.get(path) if self.kit_first else None)
        return chosen or self.own(path) or self.kit_entries.get(path)

    def resolve(self, path: str) -> str:
        """Return the path of the file that a symbolic link leads to. Any other path stays."""
        for _ in range(_MAX_LINKS):
            if not ((entry := self.entry(path)) and entry.type == "link"):
                break
            path = _target_of(path, entry)
        return path

    def read(self, path: str) -> bytes | None:
        """Return the content that a file will have, or None if there will be no such file."""
        entry = self.entry(self.resolve(path)) if path else None
        return entry.content if entry and entry.type == "file" else None

    def paths_in(self, directory: str) -> list[str]:
        """Return the paths of what the host had in a directory, and of what the kit has there."""
        live = self._machine.path(directory)
        own = [*live.glob("[!.]*"), *(Path(change.path) for change in self._progress.pending())]
        paths = {f"{directory}/{path.name}" for path in own if path.parent == live}
        return sorted(paths | {path for path in self.kit_entries if posixpath.dirname(path) == directory})

    def host_has(self, path: str) -> bool:
        """Whether the host itself had the file, and not only a link to it."""
        return bool(self.own(path) and self.own(self.resolve(path)))

    def write(self, path: str, content: bytes) -> None:
        """Note a file's new content. It keeps its mode and its owner, and a link to it stays a link."""
        if content != self.read(path):
            path = self.resolve(path)
            old = self.entry(path) or KitEntry("file", 0o600)
            self.edits[path] = dataclasses.replace(old, type="file", content=content)

    def read_text(self, path: str) -> str:
        """Like `read`, as text that `write_text` gives back byte for byte. A missing file is empty."""
        return (self.read(path) or b"").decode(errors="surrogateescape")

    def write_text(self, path: str, text: str) -> None:
        """Like `write`, for text."""
        self.write(path, text.encode(errors="surrogateescape"))
