"""The one pass over a snapshot: read, check, zip if asked, and write to the spool."""

import hashlib

from coordinator.backup.spool_writer import SpoolWriter
from coordinator.backup.zipping import zipped
from coordinator.etcd.cluster import Source
from coordinator.etcd.stream import CheckedStream, read_snapshot
from coordinator.model import names
from coordinator.model.errors import CoordinatorError, PermanentError, describe
from coordinator.model.rounds import Progress
from coordinator.model.times import now
from coordinator.stores.disks import DiskHungError
from coordinator.stores.spool import Spool


class SpoolError(PermanentError):
    """The snapshot could not be written to its spool. etcd is not at fault."""

    def __init__(self, message: str, *, hung: bool = False) -> None:
        super().__init__(message)
        self.hung = hung


async def capture(source: Source, name: str, spool: Spool, progress: Progress) -> None:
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
