"""`lock-for` puts each copy and its sidecar under Object Lock."""

from dataclasses import replace
from datetime import timedelta

import pytest
from botocore.exceptions import ClientError

from coordinator.core.errors import PermanentError
from coordinator.core.times import now
from coordinator.repository.kits import KitNote, put_kit
from tests.support.stores import NAME, both_sizes

MONTH = timedelta(days=30)


@pytest.fixture
def locking(make_s3, minio, proxy):
    def make(bucket):
        store = make_s3(minio, bucket, endpoint=proxy.endpoint)
        store.config = replace(store.config, lock_for=MONTH)
        return store

    return make


@both_sizes
async def test_not_even_the_administrator_can_destroy_a_locked_copy(locking, minio, proxy, put, content):
    bucket, began = minio.create_bucket(locked=True), now()
    await put(store := locking(bucket), content)
    assert all("content-md5" in request.headers for request in proxy.requests if request.method == "PUT")
    await store.delete(NAME)
    assert await store.list() == []

    versions = [version for version in minio.versions(bucket) if "Size" in version]
    assert {version["Key"] for version in versions} == {f"prod/{NAME}", f"prod/.metadata/{NAME}"}
    for version in versions:
        one = {"Bucket": bucket, "Key": version["Key"], "VersionId": version["VersionId"]}
        until = minio.client.get_object_retention(**one)["Retention"]["RetainUntilDate"]
        assert began + MONTH <= until <= now() + MONTH + timedelta(seconds=1)
        with pytest.raises(ClientError, match="WORM"):
            minio.client.delete_object(**one, BypassGovernanceRetention=True)


@both_sizes
async def test_a_bucket_without_object_lock_takes_no_copy_and_the_error_has_the_remedy(
    locking, minio, put, content
):
    bucket = minio.create_bucket(versioned=True)
    with pytest.raises(PermanentError, match="Object Lock on the bucket, or remove etcd-s3-lock-for"):
        await put(locking(bucket), content)
    assert minio.versions(bucket) == []


async def test_journal_segments_that_will_be_merged_are_not_locked(locking, minio):
    bucket = minio.create_bucket(locked=True)
    await locking(bucket).blobs.write("segment", b"changes")
    assert "ObjectLockMode" not in minio.client.head_object(Bucket=bucket, Key="prod/.metadata/segment")


async def test_a_recovery_kit_and_its_note_are_locked(locking, minio):
    bucket = minio.create_bucket(locked=True)
    await put_kit(locking(bucket), KitNote(node="n1"), b"encrypted")
    heads = [minio.client.head_object(Bucket=bucket, Key=key) for key in minio.keys(bucket)]
    assert [head["ObjectLockRetainUntilDate"] > now() + MONTH * 0.9 for head in heads] == [True, True]
