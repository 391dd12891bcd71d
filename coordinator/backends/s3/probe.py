"""Tries each kind of request that the S3 backend makes, so that `check` can name a missing right."""

import secrets
from datetime import timedelta

from coordinator.backends.errors import ExistsError, UploadGoneError
from coordinator.backends.s3.backend import S3Backend
from coordinator.backends.s3.bucket import Answer, etag_of
from coordinator.backends.s3.errors import BadRequestError, UnsupportedError
from coordinator.backends.s3.protection import lock_parameters
from coordinator.backends.s3.transport import Body
from coordinator.config.s3 import S3Options
from coordinator.core.errors import PermanentError
from coordinator.core.names import NOTE_PREFIX, ZIP_SUFFIX, DatastoreKind

_CONTENT = b"Written by 'coordinator check'. It is safe to delete.\n"
_LOCK_TIME = timedelta(minutes=20)  # Over the 15 minutes by which the clocks may differ unnoticed.


class Probe:
    """Tests S3 permissions and features for `check`, with one method for each kind of request.

    It writes only a small test object in the metadata area. That has a random name, unless it `stays` because
    nothing may be deleted. Each run then overwrites the object of the last.
    """

    def __init__(self, options: S3Options, *, stays: bool = False, datastore: DatastoreKind = "etcd") -> None:
        self.bucket, self.stays = S3Backend(options), stays
        self._folders = [
            self.bucket.key(""),
            *([self.bucket.unlisted_key("")] if datastore == "sqlite" else []),
        ]
        # The names end like those of compressed snapshots, since a CDN goes by the extension.
        stem = self.bucket.metadata_key(
            f"{NOTE_PREFIX}check.{'append-only' if stays else secrets.token_hex(8)}"
        )
        self.key, self._absent_key = stem + ZIP_SUFFIX, f"{stem}.absent{ZIP_SUFFIX}"
        self.written = False
        self.upload_id = ""  # Of the unfinished upload, if there is one.
        self._parts: list[Answer] = []

    async def list(self) -> None:
        """List each folder of snapshots and the metadata folder, since a policy may allow only some."""
        for folder in self._folders:
            await self.bucket.call("ListObjectsV2", Prefix=folder, Delimiter="/", MaxKeys=1)
        await self.bucket.list(self.key)

    async def put(self) -> None:
        await self.bucket.call("PutObject", Key=self.key, body=Body.of_bytes(_CONTENT))
        self.written = True

    async def put_again_exclusively(self) -> None:
        try:
            await self.bucket.call("PutObject", Key=self.key, IfNoneMatch="*", body=Body.of_bytes(_CONTENT))
        except ExistsError:
            return
        except BadRequestError:  # The same request has just worked without the header.
            raise UnsupportedError("the store answers If-None-Match with HTTP 400") from None
        raise UnsupportedError("the store ignores If-None-Match")

    async def put_locked(self) -> bool:
        """Write the object with a short lock, and return whether the store then shows that lock."""
        lock = lock_parameters(self.bucket.now() + _LOCK_TIME)
        await self.bucket.call("PutObject", Key=self.key, body=Body.of_bytes(_CONTENT), **lock)
        return bool((await self.bucket.lookup.describe(self.key)).get("ObjectLockMode"))

    async def get(self) -> None:
        if await self.bucket.read(self.key) != _CONTENT:
            raise PermanentError(
                f"{self.bucket.location(self.key)} came back changed",
                "check etcd-s3-endpoint and etcd-s3-proxy",
            )
        await self.bucket.lookup.describe(self.key)

    async def head_absent(self) -> None:
        if await self.bucket.stat(self._absent_key):
            raise PermanentError(
                "an object that was never written is said to exist", "check etcd-s3-endpoint"
            )

    async def begin_upload(self) -> None:
        storage_class = self.bucket.client.options.storage_class
        described: Answer = {"StorageClass": storage_class} if storage_class else {}
        begun = await self.bucket.call("CreateMultipartUpload", Key=self.key, **described)
        self.upload_id = begun.get("UploadId", "")
        part = await self.bucket.call(
            "UploadPart", Key=self.key, UploadId=self.upload_id, PartNumber=1, body=Body.of_bytes(_CONTENT)
        )
        self._parts = [{"PartNumber": 1, "ETag": part.get("ETag", "")}]

    async def complete_upload(self) -> None:
        upload: Answer = {
            "Key": self.key,
            "UploadId": self.upload_id,
            "MultipartUpload": {"Parts": self._parts},
        }
        send = self.bucket.call if self.written or self.stays else self.bucket.create
        if not etag_of(await send("CompleteMultipartUpload", **upload)):
            raise UploadGoneError("S3 did not confirm the multipart upload", "check the S3 server")
        self.upload_id, self.written = "", True

    async def abort_upload(self) -> None:
        await self.bucket.call("AbortMultipartUpload", Key=self.key, UploadId=self.upload_id)
        self.upload_id = ""

    async def list_uploads(self) -> None:
        await self.bucket.call("ListMultipartUploads", Prefix=self.key)

    async def delete(self) -> None:
        await self.bucket.delete(self.key)
        self.written = False

    async def close(self) -> None:
        await self.bucket.close()
