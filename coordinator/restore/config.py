"""The settings that recovery needs. None of them involves a cluster, a service or a state directory."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coordinator.config.settings import Settings
from coordinator.core.disks import DiskHungError, disk_at
from coordinator.core.threads import in_thread
from coordinator.restore.decryption import Keyring


@dataclass(frozen=True)
class RestoreConfig:
    work_directory: Path
    etcd_binary: str = ""
    etcd_args: tuple[str, ...] = ()
    identity_file: Path | None = None

    @classmethod
    def of(cls, settings: Settings) -> "RestoreConfig":
        """Blocking. A machine that has only the bucket gets no state directory made for it."""
        state = settings.state_directory
        try:
            usable = disk_at(state).run_blocking(lambda: os.path.isdir(state) and os.access(state, os.W_OK))
        except DiskHungError:
            usable = False
        work = settings.drill_dir or (state / "drills" if usable else Path(tempfile.gettempdir()))
        return cls(work, settings.etcd_binary, settings.etcd_arg, settings.identity_file)

    async def keys(self) -> list[Any]:
        return await in_thread(Keyring.load, self.identity_file) if self.identity_file else []
