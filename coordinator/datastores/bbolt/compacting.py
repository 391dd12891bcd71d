"""Copying a snapshot without its history. Blocking."""

from coordinator.datastores.bbolt import mvcc
from coordinator.datastores.bbolt.pages import IS_BUCKET
from coordinator.datastores.bbolt.reader import BoltBucket, Database
from coordinator.datastores.bbolt.writer import Writer


def write_compacted(database: Database, descriptor: int) -> bool:
    """Into an empty file, without a trailer, and right only once its revision is bumped.

    False, with nothing written, if a bucket holds further buckets; none of etcd's does.
    """
    buckets = {
        name: BoltBucket.decode(value)
        for name, value, flags in database.items(database.root)
        if flags & IS_BUCKET
    }
    others = (bucket for name, bucket in buckets.items() if name != b"key")
    if any(flags for bucket in others for _, _, flags in database.items(bucket)):
        return False
    newest: dict[bytes, bytes] = {}
    for key, value, _ in database.items(buckets[b"key"]):
        entry = mvcc.decode(value)
        if mvcc.is_deletion(key):
            newest.pop(entry.key, None)
        elif value:
            newest[entry.key] = key
    live = set(newest.values())
    writer = Writer.create(descriptor, database.meta.page_size)
    for name, bucket in buckets.items():
        writer.replace(name, (item for item in database.items(bucket) if name != b"key" or item[0] in live))
    writer.commit(trailer=False)
    return True
