"""The released parts of the old stores still work, over the new backends."""

import asyncio
import importlib

import pytest

from coordinator.core.times import now
from coordinator.repository.note_types import Hold
from coordinator.repository.storage import LocalStore
from tests.support.stores import NAME, SMALL, STAMP, options_for, sha256

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def old(module):
    return importlib.import_module(f"coordinator.stores.{module}")


@pytest.fixture
async def spool(tmp_path):
    async with LocalStore(tmp_path / "snapshots", "n1").open_spool() as spool:
        spool.write(SMALL)
        spool.seal(sha256(SMALL))
        yield spool


async def check_notes_and_blobs(notes, blobs):
    await notes.put(NAME, Hold())
    await blobs.write("blob", SMALL)
    assert (await notes.all(Hold), await blobs.sizes("bl")) == ({NAME: Hold()}, {"ob": len(SMALL)})


async def test_the_parts_of_the_local_store(tmp_path, spool):
    files = old("local_files").CopyFiles(tmp_path / "snapshots", "n1")
    copy, sidecars = files.publish(NAME, spool, await spool.sealed(), STAMP), files.sidecars
    files.sweep(now())
    assert (files.list(), files.stat(NAME), files.size(NAME)) == ([copy], copy, len(SMALL))
    assert sidecars.read(NAME) == copy.metadata and not sidecars.create(NAME, {})
    files.delete(NAME)
    assert sidecars.create(NAME, copy.metadata)
    files.remove_lone_sidecar(NAME, "")
    assert (files.list(), sidecars.read(NAME)) == ([], {})
    await check_notes_and_blobs(
        old("local_notes").LocalNotes(tmp_path), old("local_blobs").LocalBlobs(tmp_path)
    )


async def test_the_parts_of_the_s3_store(minio, spool):
    bucket, listing = old("s3.bucket").Bucket(options_for(minio, minio.create_bucket())), old("s3.listing")
    objects = old("s3.objects").Objects(bucket, "k3s")
    stored = await old("s3.upload").Upload(objects, asyncio.Semaphore(1), NAME, spool, STAMP, None).run()
    await old("s3.remains").clear_remains(objects, NAME, STAMP.origin.round)
    assert await listing.list_copies(objects, old("s3.cache").Cache(objects, None)) == [
        objects.copy(NAME, *stored)
    ]
    assert (await listing.children(bucket, bucket.sidecar_key(""))).keys() == {NAME}
    assert sha256(SMALL).encode() in (await objects.small(NAME))["Content"]
    await check_notes_and_blobs(old("s3.notes").S3Notes(objects), old("s3.blobs").S3Blobs(bucket))
    await bucket.close()
