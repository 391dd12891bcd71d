"""A digest of the data that etcd would serve from a snapshot, whichever way the file came about. Blocking."""

import hashlib
from collections.abc import Iterable

from coordinator.datastores.bbolt import mvcc
from coordinator.datastores.bbolt.reader import Database


def state_digest(database: Database) -> str:
    """Return the SHA-256 over the newest version of each live key, with its revision, and over etcd's users.

    Older versions, deletions and the layout of the pages do not count. So two files have the same digest if
    the journal was replayed to one revision onto different snapshots, or if one of them was compacted.
    """
    digest = digest_of_changes(mvcc.changes(database))
    for name in (b"authUsers", b"authRoles"):
        for value in database.values(name).values():
            digest.update(hashlib.sha256(name + value).digest())
    return digest.hexdigest()


def digest_of_changes(changes: Iterable[tuple[bytes, bytes]]) -> "hashlib._Hash":
    """Hash the newest version of each key that these `mvcc.changes` leave alive."""
    newest: dict[bytes, bytes] = {}  # In the order of the revisions. Hashes, since keys can take gigabytes.
    for key, value in changes:
        name = hashlib.sha256(mvcc.decode(value).key).digest()[:16]
        newest.pop(name, None)
        if not mvcc.is_deletion(key):
            newest[name] = hashlib.sha256(key + value).digest()
    digest = hashlib.sha256()
    for one in newest.values():
        digest.update(one)
    return digest
