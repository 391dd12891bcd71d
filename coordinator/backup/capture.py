"""Reads a snapshot from the datastore in one pass: check it, zip it if asked, and write it to the spool."""

import hashlib

from coordinator.backends.spool import Spool
from coordinator.backup.models import Progress
from coordinator.backup.space import SpoolWriter
from coordinator.backup.zipping import zipped
from coordinator.core import names
from coordinator.core.disks import DiskHungError
from coordinator.core.errors import CoordinatorError, PermanentError, describe
from coordinator.core.times import now
from coordinator.datastores.etcd.cluster import SnapshotSource
from coordinator.datastores.etcd.stream import read_snapshot
from coordinator.datastores.live import Datastore, SnapshotStream


class SpoolError(PermanentError):
    """The snapshot could not be written to its spool. The datastore is not at fault."""

    def __init__(self, cause: str, remedy: str = "", *, hung: bool = False) -> None:
        super().__init__(cause, remedy)
        self.hung = hung  # Whether the disk stopped answering, rather than being full or broken.

    @classmethod
    def caused_by(cls, error: Exception) -> "SpoolError":
        if isinstance(error, CoordinatorError):
            return cls(error.cause, error.remedy, hung=isinstance(error, DiskHungError))
        return cls(describe(error))


async def capture(
    source: SnapshotSource, name: str, spool: Spool, progress: Progress, datastore: Datastore | None = None
) -> None:
    """Stream a snapshot into the spool, and seal the spool once the snapshot is known to be whole.

    It is zipped if `name` ends in `.zip`. Raises `SpoolError` if the spool's disk is at fault.
    Without a `datastore`, the source is a member of etcd.
    """
    writer = SpoolWriter(spool)

    def write(stream: SnapshotStream) -> str:
        if not names.is_compressed(name):
            for batch in stream:
                writer.write(batch)
            writer.flush()
            return stream.sha256
        stored = hashlib.sha256()
        for chunk in zipped(stream, name.removesuffix(names.ZIP_SUFFIX), names.time_in_name(name) or now()):
            stored.update(chunk)
            writer.write(chunk)
        writer.flush()
        return stored.hexdigest()

    def report(received: int) -> None:
        progress.received, progress.stored = received, spool.size

    try:
        if datastore:
            spool.seal(await datastore.read_snapshot(source, spool.file.disk, write, report))
        else:
            spool.seal(await read_snapshot(source, write, report))
    except CoordinatorError as error:
        if error is writer.error or isinstance(error, DiskHungError):
            raise SpoolError.caused_by(error) from error
        raise
    except OSError as error:
        raise SpoolError(
            f"write {name} to {spool.file.disk.directory}: {describe(error)}",
            "free space there, or check the disk",
        ) from error
