"""The notes of the local directory: files among its sidecars."""

import contextlib
import os
from pathlib import Path

from coordinator.core.disks import Disk, disk_at, explain_disk_errors
from coordinator.core.files import write_file
from coordinator.core.threads import checkpoint
from coordinator.repository.note_types import N, Note, note_name


class LocalNotes:
    def __init__(self, directory: Path, disk: Disk | None = None) -> None:
        self._disk = disk or disk_at(directory)
        self._directory = directory

    async def all(self, kind: type[N]) -> dict[str, N]:
        def read_all() -> dict[str, N]:
            prefix, notes = note_name(kind, ""), {}
            with contextlib.suppress(FileNotFoundError):
                for name in os.listdir(self._directory):
                    checkpoint()
                    if name.startswith(prefix) and (note := self._read(kind, name)):
                        notes[name.removeprefix(prefix)] = note
            return notes

        with explain_disk_errors("list", self._directory):
            return await self._disk.run(read_all)

    async def get(self, kind: type[N], label: str) -> N | None:
        with explain_disk_errors("read a note in", self._directory):
            return await self._disk.run(self._read, kind, note_name(kind, label))

    async def put(self, label: str, note: Note) -> None:
        path = self._directory / note_name(type(note), label)
        with explain_disk_errors("write", path):
            await self._disk.change(write_file, path, note.encode())

    async def delete(self, kind: type[Note], label: str) -> None:
        path = self._directory / note_name(kind, label)
        with explain_disk_errors("delete", path):
            await self._disk.change(path.unlink, missing_ok=True)

    def _read(self, kind: type[N], name: str) -> N | None:
        try:
            return kind.decode((self._directory / name).read_bytes())
        except FileNotFoundError:
            return None
