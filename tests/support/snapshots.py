"""Snapshot files, good and damaged, as bytes and with no server. etcd restores the good ones."""

import contextlib
import hashlib
import io
import json
import os
import tempfile
import zipfile

from coordinator.datastores.bbolt import mvcc, pages
from coordinator.datastores.bbolt.check import check_database
from coordinator.datastores.bbolt.reader import Database
from coordinator.datastores.bbolt.writer import BoltWriter

KEYS = {b"/registry/things/%03d" % number: b"value %d " % number * 20 for number in range(60)}


def entry(revision, key, value, *, sub=0, created=None, version=1, lease=0):
    """One item of the bucket `key`. A value of None is a deletion."""
    if value is None:
        return (
            mvcc.revision_key(revision, sub) + mvcc.TOMBSTONE,
            mvcc.KeyValue(key=key).SerializeToString(),
            0,
        )
    stored = mvcc.KeyValue(
        key=key,
        value=value,
        create_revision=created or revision,
        mod_revision=revision,
        version=version,
        lease=lease,
    )
    return mvcc.revision_key(revision, sub), stored.SerializeToString(), 0


def good(keys=KEYS, *, version="3.4", members=("old-1",), token_hash="", page_size=4096):
    """Return a valid snapshot with these keys. Each takes one revision, starting at 2."""
    keys = {**keys, **({b"/bootstrap/" + token_hash.encode(): b"sealed"} if token_hash else {})}
    listed = {
        b"%x" % number: json.dumps({"id": number, "name": name, "peerURLs": [f"http://127.0.0.1:{number}"]})
        for number, name in enumerate(members, 1)
    }
    with tempfile.TemporaryFile() as file:
        writer = BoltWriter.create(file.fileno(), page_size)
        writer.replace(b"key", [entry(revision, *pair) for revision, pair in enumerate(keys.items(), 2)])
        writer.update(b"meta", {b"consistent_index": (9).to_bytes(8, "big")})
        writer.update(b"cluster", {b"clusterVersion": f"{version}.0".encode()})
        writer.update(b"members", {key: text.encode() for key, text in listed.items()})
        for name in (b"members_removed", b"lease", b"alarm", b"auth", b"authUsers", b"authRoles"):
            writer.replace(name, [])
        writer.commit()
        return file.read()


def sealed(database):
    """Append the SHA-256 trailer that makes a database a snapshot."""
    return bytes(database) + hashlib.sha256(database).digest()


def flipped(data, offset=None, bit=0):
    changed = bytearray(data)
    changed[len(data) // 2 if offset is None else offset] ^= 1 << bit
    return bytes(changed)


def truncated(data):
    return data[: len(data) * 2 // 3]


def without_trailer(data):
    return data[:-32]


def with_broken_pages(data):
    """Return the snapshot with the top page of its history zeroed, and a trailer that matches."""
    with opened(data) as database:
        size, page = database.meta.page_size, database.bucket(b"key").root or database.meta.root
    return sealed(data[: page * size] + bytes(size) + data[(page + 1) * size : -32])


DAMAGES = {damage.__name__: damage for damage in (flipped, truncated, without_trailer, with_broken_pages)}


class _Pipe(io.BytesIO):
    def seek(self, *_):
        raise OSError("a pipe")


def zipped(data, name="snapshot", **options):
    return zipped_together({name: data}, **options)


def zipped_together(files, *, method=zipfile.ZIP_DEFLATED, streamed=False, zip64=False):
    """Zip several files. `streamed` puts the sizes after the data, as Go and so k3s do."""
    target = _Pipe() if streamed else io.BytesIO()
    with zipfile.ZipFile(target, "w", method) as archive:
        for name, data in files.items():
            with archive.open(name, "w", force_zip64=zip64) as member:
                member.write(data)
    return target.getvalue()


@contextlib.contextmanager
def opened(data):
    """Open a scratch copy of these bytes as a `Database`."""
    with open(os.memfd_create("snapshot"), "w+b", buffering=0) as file:
        file.write(data)
        yield Database(file.fileno())


def contents(database):
    """The file's bytes as they are now."""
    return os.pread(database.descriptor, os.fstat(database.descriptor).st_size, 0)


def summary(data):
    with opened(data) as database:
        return check_database(database)


def buckets(data):
    """Each bucket's keys and values."""
    with opened(data) as database:
        names = [name for name, _, flags in database.items(database.root) if flags & pages.IS_BUCKET]
        return {name: database.values(name) for name in names}
