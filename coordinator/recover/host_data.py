"""Finds out whose data a host's etcd database holds, while that may be in use or damaged."""

import contextlib
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coordinator.core.errors import PermanentError, describe
from coordinator.core.threads import in_own_thread
from coordinator.datastores.bbolt.check import check_database
from coordinator.datastores.bbolt.reader import Database
from coordinator.datastores.stored_objects import KUBE_SYSTEM_KEYS, decode

_ATTEMPTS = 2  # A running etcd may reuse a page while it is read.


@dataclass
class HostData:
    """What could be read of a database. With `damage`, that is only the part before it."""

    uid: str = ""  # Of kube-system. Empty if there is none, or it cannot be read.
    revision: int = 0
    damage: str = ""


async def read_host_data(database: Path) -> HostData:
    """Read etcd's database file, without a lock and without changing it."""
    stop = threading.Event()

    def read() -> HostData:
        found = HostData()

        def visit(revision: int, _: bytes, __: bytes, entry: Any) -> None:
            found.revision = max(found.revision, revision)
            if entry.key in KUBE_SYSTEM_KEYS and entry.value:
                with contextlib.suppress(PermanentError):  # It may be encrypted at rest.
                    found.uid = decode(entry.value).uid[:64]

        for _ in range(_ATTEMPTS):
            try:
                with database.open("rb") as file:
                    summary = check_database(Database(file.fileno()), stop, visit)
                return HostData(summary.cluster_uid or found.uid, summary.revision)
            except (PermanentError, OSError) as error:
                found.damage = error.cause if isinstance(error, PermanentError) else describe(error)
        return found

    return await in_own_thread(read, interrupt=stop.set)
