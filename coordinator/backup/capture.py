"""The one pass over a snapshot: read, check, zip if asked, and write to the spool."""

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
from coordinator.datastores.etcd.stream import CheckedStream, read_snapshot


class SpoolError(PermanentError):
    """The snapshot could not be written to its spool. etcd is not at fault."""

    def __init__(self, message: str, *, hung: bool = False) -> None:
        super().__init__(message)
        self.hung = hung


async def capture(source: SnapshotSource, name: str, spool: Spool, progress: Progress) -> None:
    """Seal the spool if the stream was whole, or else raise. `SpoolError` blames the spool's disk."""
    writer = SpoolWriter(spool)

    def write(stream: CheckedStream) -> str:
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
        spool.seal(await read_snapshot(source, write, report))
    except CoordinatorError as error:
        raise (
            SpoolError(str(error), hung=isinstance(error, DiskHungError)) if error is writer.error else error
        ) from None
    except OSError as error:
        raise SpoolError(
            f"write {name} to {spool.file.disk.directory}: {describe(error)}; "
            "free space there, or check the disk"
        ) from None
