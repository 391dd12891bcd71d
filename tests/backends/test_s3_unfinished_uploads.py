"""Which unfinished multipart uploads are aborted, and by whose clock."""

import asyncio
from datetime import timedelta

import pytest

from coordinator.core.errors import CoordinatorError
from coordinator.core.scheduler import Clock
from coordinator.core.times import now
from tests.support.stores import NAME


def begin(server, bucket, keys):
    for key in keys:
        server.client.create_multipart_upload(Bucket=bucket, Key=key)


def unfinished(server, bucket):
    listed = server.client.list_multipart_uploads(Bucket=bucket).get("Uploads", [])
    return {upload["Key"]: upload["Initiated"] for upload in listed}


@pytest.mark.parametrize("kind", ["moto", "minio"])
async def test_an_interrupted_save_loses_its_own_upload_only(request, make_s3, kind):
    server = request.getfixturevalue(kind)
    bucket = server.create_bucket()
    store = make_s3(server, bucket)
    begin(server, bucket, keys := [f"prod/{NAME}", f"prod/{NAME}.zip"])
    await store.clear_remains(NAME)  # After a delete, which begins none.
    assert server.unfinished_uploads(bucket) == keys
    await store.clear_remains(NAME, "round-1")
    assert server.unfinished_uploads(bucket) == keys[1:]


async def test_the_sweep_aborts_old_uploads_of_snapshots_in_its_folder(moto, make_s3):
    """On moto, since MinIO lists no uploads by folder, and expires them by itself."""
    bucket, name = moto.create_bucket(), "on-demand-n1-1200000000"
    store = make_s3(moto, bucket)
    foreign = {f"other/{name}", f"prod/below/{name}", f"prod2/{name}", "prod/video.mp4"}
    begin(moto, bucket, [f"prod/{name}", *foreign])
    began = unfinished(moto, bucket)[f"prod/{name}"]
    await store.sweep(began - timedelta(minutes=1))
    assert f"prod/{name}" in unfinished(moto, bucket)
    await store.sweep(began + timedelta(minutes=1))
    assert unfinished(moto, bucket).keys() == foreign


async def test_a_clock_that_is_far_ahead_is_corrected_even_by_a_refusal(proxied):
    """Or the sweep would take live uploads for old ones."""
    ahead = Clock(lambda: now() + timedelta(days=365), asyncio.sleep)
    store = proxied(secret_key="not the right one", tuning={"clock": ahead})
    with pytest.raises(CoordinatorError):
        await store.list()
    assert abs(store.now() - now()) < timedelta(minutes=1)
