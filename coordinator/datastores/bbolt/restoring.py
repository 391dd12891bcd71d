"""The changes that make a snapshot the start of a new cluster. Blocking."""

from coordinator.datastores.bbolt import mvcc
from coordinator.datastores.bbolt.reader import Database
from coordinator.datastores.bbolt.writer import Writer


def prepare_for_restore(database: Database, revision: int | None) -> None:
    """In place. With a `revision`, above the file's own, move there and mark all history compacted."""
    writer = Writer(database)
    # etcdctl 3.4 leaves the old members in, and a later etcd would bring them back. Alarms name them too.
    for name in (b"members", b"members_removed", b"alarm"):
        writer.replace(name, [])
    if revision is not None:
        writer.append(b"key", [(mvcc.revision_key(revision), b"", 0)])
        writer.update(b"meta", {b"scheduledCompactRev": mvcc.revision_key(revision)})
    writer.commit()
