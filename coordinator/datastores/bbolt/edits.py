"""Moving a snapshot to another revision, by writing the journal's events as etcd would have. Blocking."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from coordinator.core.errors import PermanentError
from coordinator.datastores.bbolt import mvcc
from coordinator.datastores.bbolt.pages import IS_BUCKET, Item
from coordinator.datastores.bbolt.reader import BoltBucket, Database
from coordinator.datastores.bbolt.writer import Writer
from coordinator.datastores.protobuf import Message
from coordinator.datastores.revisions import Event, Revision

UNKNOWN_LEASE_SECONDS = 60  # For a lease that ended before the journal could ask about it.


class UnfitBaseError(PermanentError):
    """This snapshot cannot lead to that revision, though another may."""


class Roll:
    """Pass `visit` to the survey of the file; then `apply` the revisions that follow `compare_after`."""

    def __init__(self, target: int) -> None:
        self._target = target
        self._lease_by_key: dict[bytes, int] = {}
        self._last = 0
        self._last_entries: list[tuple[bytes, bytes]] = []

    def visit(self, revision: int, key: bytes, value: bytes, entry: Any) -> None:
        if revision <= self._target:
            if revision != self._last:
                self._last, self._last_entries = revision, []
            self._last_entries.append((key, value))
            self._track(entry)

    def compare_after(self, file_revision: int, journal_after: int) -> int:
        """One before the file's last change if the journal has that too, so that the two can be compared."""
        return self._last - 1 if self._last > journal_after else min(file_revision, self._target)

    def events_at(self, database: Database, revision: int) -> list[Event]:
        """Those of the file's last change, if that is `revision` and no compaction can have thinned it."""
        if self._last != revision or mvcc.compacted_revision(database) >= revision:
            return []
        return [(mvcc.is_deletion(key), value) for key, value in self._last_entries]

    def apply(
        self,
        database: Database,
        file_revision: int,
        revisions: Iterable[Revision],
        granted: Mapping[int, int],
    ) -> None:
        """It leaves the file without a trailer. `granted` is read only after the revisions."""
        writer, new = Writer(database), self._items(revisions, file_revision)
        if file_revision > self._target:
            # The file is a little newer than its sidecar says, so its end is cut off.
            if mvcc.compacted_revision(database) > self._target:
                raise UnfitBaseError(
                    f"it is compacted beyond revision {self._target}", f"--at-revision {file_revision} works"
                )
            list(new)
            bucket, end = database.bucket(b"key"), mvcc.revision_key(self._target + 1)
            assert bucket
            writer.replace(b"key", (item for item in database.items(bucket) if item[0] < end))
        else:
            writer.append(b"key", new)
        # A key whose lease is missing would never expire. Leases without keys have no revision to go by.
        known, leases = database.values(b"lease"), {}
        for lease in set(self._lease_by_key.values()):
            key = lease.to_bytes(8, "big", signed=True)
            fresh = bytes(Message().set(1, lease).set(2, granted.get(lease, UNKNOWN_LEASE_SECONDS)))
            leases[key] = fresh if lease in granted else known.get(key, fresh)
        writer.replace(b"lease", sorted((key, value, 0) for key, value in leases.items()))
        writer.commit(trailer=False)

    def _items(self, revisions: Iterable[Revision], file_revision: int) -> Iterator[Item]:
        for number, _, events in revisions:
            items = [
                (mvcc.revision_key(number, sub) + (mvcc.TOMBSTONE if deleted else b""), data, 0)
                for sub, (deleted, data) in enumerate(events)
            ]
            if number > file_revision:
                for _, data in events:
                    self._track(mvcc.decode(data))
                yield from items
            elif number == self._last and not {item[:2] for item in items}.issuperset(self._last_entries):
                raise UnfitBaseError(
                    f"it differs from the journal at revision {number}, so it is of another history"
                )

    def _track(self, entry: Any) -> None:
        if entry.lease:
            self._lease_by_key[entry.key] = entry.lease
        elif self._lease_by_key:
            self._lease_by_key.pop(entry.key, None)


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
