"""The sidecars of the local directory. Blocking: call these in a thread."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path

from coordinator.core.files import write_file
from coordinator.repository.sidecars import MAX_SIDECAR_BYTES, decode_sidecar, encode_sidecar


class SidecarFiles:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._cache: dict[str, tuple[tuple[int, int, int], dict[str, str]]] = {}

    def read(self, name: str) -> dict[str, str]:
        """Empty if there is none."""
        path = os.path.join(self.directory, name)
        try:
            status = os.stat(path)
            version = (status.st_ino, status.st_mtime_ns, status.st_size)
            cached = self._cache.get(name)
            if cached and cached[0] == version:
                return cached[1]
            metadata = {}
            if os.path.isfile(path) and status.st_size <= MAX_SIDECAR_BYTES:
                metadata = decode_sidecar(Path(path).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return {}
        self._cache[name] = (version, metadata)
        return metadata

    def create(self, name: str, metadata: Mapping[str, str]) -> bool:
        """False if the name already has a sidecar, which stays as it is."""
        try:
            write_file(self.directory / name, encode_sidecar(metadata), exclusive=True)
        except FileExistsError:
            if not self.directory.is_dir():
                raise
            return False
        return True

    def remove(self, name: str) -> None:
        (self.directory / name).unlink(missing_ok=True)
        self._cache.pop(name, None)

    def forget_all_but(self, names: Collection[str]) -> None:
        for name in self._cache.copy().keys() - names:
            self._cache.pop(name, None)
