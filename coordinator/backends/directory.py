"""The copies in the snapshot directory, each with its sidecar. Blocking: call these in a thread."""

import contextlib
import hashlib
import os
import stat
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path

from coordinator.backends.sidecar_files import SidecarFiles
from coordinator.backends.spool import Seal, Spool, spool_file, sweep_spool_files
from coordinator.core.disks import explain_disk_errors
from coordinator.core.files import (
    link_open_file,
    make_private_directory,
    sweep_temporary_files,
    sync_directory,
    write_file,
)
from coordinator.core.names import NOTE_PREFIX, is_snapshot_name
from coordinator.core.threads import checkpoint
from coordinator.repository.copies import Copy
from coordinator.repository.layout import (
    SIDECAR_DIRECTORY,
    checked_time,
    may_be_stale,
    name_taken,
    was_left_by,
)
from coordinator.repository.note_types import Note
from coordinator.repository.sidecars import SHA256_KEY, Origin, Stamp


class CopyFiles:
    def __init__(self, directory: Path, node: str) -> None:
        # Lexical, as in k3s: behind a symbolic link, the sibling is the link's and not the target's.
        self.directory = Path(os.path.abspath(directory))
        self.sidecars = SidecarFiles(self.directory.parent / SIDECAR_DIRECTORY)
        self._node = node

    def location(self, name: str) -> str:
        return f"file://{os.path.join(self.directory, name)}"

    @contextlib.contextmanager
    def open_spool_file(self) -> Iterator[tuple[int, Path | None]]:
        stack = contextlib.ExitStack()
        with explain_disk_errors("create a file in", self.directory):
            file = stack.enter_context(spool_file(self.directory))
        try:
            yield file
        finally:
            with explain_disk_errors("close a spool file of", self.directory):
                stack.close()

    def list(self) -> Sequence[Copy]:
        try:
            names = {name for name in os.listdir(self.directory) if is_snapshot_name(name)}
        except FileNotFoundError:
            return []
        self.sidecars.forget_all_but(names)
        return [copy for name in names if (copy := self.stat(name))]

    def size(self, name: str) -> int:
        """0 for all that is no copy: absent, empty or not a regular file."""
        status = self._status(name)
        return status.st_size if status else 0

    def _status(self, name: str) -> os.stat_result | None:
        checkpoint()
        try:
            status = os.lstat(os.path.join(self.directory, name))
        except FileNotFoundError:
            return None
        return status if stat.S_ISREG(status.st_mode) and status.st_size else None

    def stat(self, name: str) -> Copy | None:
        status = self._status(name)
        return self._copy(name, status) if status else None

    def _copy(self, name: str, status: os.stat_result) -> Copy:
        metadata = self.sidecars.read(name)
        origin = Origin.from_metadata(metadata)
        return Copy(
            store="local",
            name=name,
            location=self.location(name),
            size=status.st_size,
            version=f"{status.st_size}-{status.st_mtime_ns}",
            created=checked_time(name),
            node=self._node,
            metadata=metadata,
            token_hash=origin.token_hash if origin else "",
            cluster_uid=origin.cluster_uid if origin else "",
        )

    def publish(self, name: str, spool: Spool, seal: Seal, stamp: Stamp) -> Copy:
        path = self.directory / name
        make_private_directory(self.directory)
        if os.path.lexists(path):
            self._require_same_bytes(name, seal)
        else:
            claimed = self.sidecars.create(name, stamp.metadata(seal.sha256, seal.size))
            if not claimed and self.sidecars.read(name).get(SHA256_KEY) != seal.sha256:
                raise name_taken(self.location(name))
            try:
                self._link(name, spool, seal)
            except Exception:
                if claimed:  # Or it would vouch for somebody else's file.
                    self.sidecars.remove(name)
                raise
        sync_directory(self.directory)
        return self._copy(name, self._status(name) or os.fstat(spool.descriptor))

    def _link(self, name: str, spool: Spool, seal: Seal) -> None:
        try:
            link_open_file(spool.descriptor, spool.path, self.directory / name)
        except FileExistsError:
            self._require_same_bytes(name, seal)

    def _require_same_bytes(self, name: str, seal: Seal) -> None:
        if self.size(name) == seal.size > 0:
            digest = hashlib.sha256()
            with (self.directory / name).open("rb") as file:
                while chunk := file.read(1 << 20):
                    checkpoint()
                    digest.update(chunk)
            if digest.hexdigest() == seal.sha256:
                return
        raise name_taken(self.location(name))

    def volume_is_missing(self) -> bool:
        """The sidecars lie beside the directory, so they stay when its volume is not mounted."""
        marker = self.sidecars.directory / f"{NOTE_PREFIX}volume.{self.directory.name[:50]}"
        with contextlib.suppress(FileNotFoundError):
            if self.directory.stat().st_dev != self.sidecars.directory.stat().st_dev:
                if not marker.exists():
                    write_file(marker, Note().encode())
                return False
        return marker.exists()

    def sweep(self, before: datetime) -> None:
        sweep_spool_files(self.directory)
        sweep_temporary_files(self.sidecars.directory)
        for path in self.sidecars.directory.glob("*"):
            checkpoint()
            with contextlib.suppress(FileNotFoundError):
                if may_be_stale(path.name, before) and path.stat().st_mtime < before.timestamp():
                    self.remove_lone_sidecar(path.name, "")

    def remove_lone_sidecar(self, name: str, round_id: str) -> None:
        if os.path.lexists(self.directory / name) or not was_left_by(self.sidecars.read(name), round_id):
            return
        # Snapshot directories that stand side by side share one directory of sidecars.
        others = (path for path in self.directory.parent.iterdir() if path != self.sidecars.directory)
        if not any(os.path.lexists(other / name) for other in others):
            checkpoint()
            self.sidecars.remove(name)

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            (self.directory / name).unlink()
            sync_directory(self.directory)
        self.sidecars.remove(name)
