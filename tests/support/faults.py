"""For tests that inject faults: reading what the stores hold, and checking that the service has recovered."""

import hashlib
import io
import json
import zipfile

from tests.support.catalog import failure_records, in_agreement, views
from tests.support.waiting import async_wait_until


def pending(rig):
    """Return n1's files for saves and deletes that were begun and not finished."""
    return list((rig.scratch / "n1" / "state" / "pending").glob("*"))


def files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("*")}


def contents(rig):
    """Return (copies, sidecars) for the local store and for S3, as bytes by name, without notes."""
    objects = {
        key.removeprefix(f"{rig.folder}/"): rig.minio.read(rig.bucket, key)
        for key in rig.minio.keys(rig.bucket)
    }
    stores = [
        (files(rig.snapshot_dir()), files(rig.snapshot_dir().parent / ".metadata")),
        (
            {key: data for key, data in objects.items() if "/" not in key},
            {key.partition("/")[2]: data for key, data in objects.items() if "/" in key},
        ),
    ]
    return [
        (copies, {name: data for name, data in sidecars.items() if not name.startswith("coordinator.")})
        for copies, sidecars in stores
    ]


def assert_whole(rig):
    """Assert that every stored copy matches its sidecar's hash and its own trailer."""
    for copies, sidecars in contents(rig):
        for name, data in copies.items():
            assert json.loads(sidecars[name])["coordinator.sha256"] == hashlib.sha256(data).hexdigest()
            if name.endswith(".zip"):
                data = zipfile.ZipFile(io.BytesIO(data)).read(name.removesuffix(".zip"))
            assert hashlib.sha256(data[:-32]).digest() == data[-32:], name


def uploads(rig):
    """Return the keys of the unfinished multipart uploads."""
    return rig.minio.unfinished_uploads(rig.bucket)


async def healed(rig, copies=None):
    """Wait until nothing is pending or failed and the catalog is right.

    Then assert that nothing is left over.
    """

    def settled():
        return not pending(rig) and not failure_records(rig) and in_agreement(rig, copies)

    try:
        await async_wait_until(settled, "everything to heal", 60)
    except AssertionError:
        print(pending(rig), failure_records(rig), *views(rig), sep="\n")
        raise
    assert_whole(rig)
    for found, sidecars in contents(rig):
        assert sidecars.keys() == found.keys()
    assert uploads(rig) == []
