"""What an interrupted upload or delete leaves in S3: unfinished multipart uploads and lone sidecars."""

import contextlib
from datetime import datetime

from coordinator.backends.s3.bucket import Answer, Bucket
from coordinator.backends.s3.errors import DeniedError, UnsupportedError, UploadGoneError
from coordinator.backends.s3.listing import children
from coordinator.core.errors import NotFoundError
from coordinator.core.names import time_in_name
from coordinator.repository.layout import may_be_stale, was_left_by
from coordinator.repository.objects import Objects
from coordinator.repository.sidecars import decode_sidecar


async def clear_remains(objects: Objects, name: str, round_id: str) -> None:
    """As far as the key's rights go: they need not cover this."""
    bucket, key = objects.bucket, objects.bucket.key(name)
    if round_id:
        # By the exact key, which is the only way that MinIO finds them.
        await _abort(bucket, [upload for upload in await _uploads(bucket, key) if upload["Key"] == key])
    with contextlib.suppress(DeniedError):
        await _remove_lone_sidecar(objects, name, round_id, None)


async def sweep(objects: Objects, before: datetime) -> None:
    bucket, folder = objects.bucket, objects.bucket.key("")
    copies = await children(bucket, folder)
    for name in (await children(bucket, bucket.sidecar_key(""))).keys() - copies.keys():
        if may_be_stale(name, before):
            await _remove_lone_sidecar(objects, name, "", before)
    abandoned = [
        upload
        for upload in await _uploads(bucket, folder)
        if upload["Initiated"] < before
        and (time_in_name(upload["Key"].removeprefix(folder)) or before) < before
    ]
    await _abort(bucket, abandoned)


async def _remove_lone_sidecar(objects: Objects, name: str, round_id: str, before: datetime | None) -> None:
    answer = await objects.small(name)
    # A late upload writes a new sidecar under an old name, so the name's time is not enough.
    if not answer or (before and answer.get("LastModified", before) >= before):
        return
    if was_left_by(decode_sidecar(answer["Content"]), round_id) and await objects.head(name) is None:
        await objects.bucket.delete(objects.bucket.sidecar_key(name))


async def _uploads(bucket: Bucket, prefix: str) -> list[Answer]:
    """The first thousand. Any more fall to the next sweep."""
    try:
        return list((await bucket.call("ListMultipartUploads", Prefix=prefix)).get("Uploads", []))
    except (DeniedError, UnsupportedError):
        return []


async def _abort(bucket: Bucket, uploads: list[Answer]) -> None:
    for upload in uploads:
        with contextlib.suppress(UploadGoneError, NotFoundError, DeniedError):
            await bucket.call("AbortMultipartUpload", Key=upload["Key"], UploadId=upload["UploadId"])
