"""The larger objects among an S3 folder's sidecars."""

from coordinator.backends.s3.bucket import Bucket
from coordinator.backends.s3.listing import children
from coordinator.backends.s3.transport import Body


class S3Blobs:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket

    async def sizes(self, prefix: str) -> dict[str, int]:
        listed = await children(self._bucket, self._bucket.sidecar_key(prefix), accept=bool)
        return {label: size for label, (_, size) in listed.items()}

    async def read(self, name: str) -> bytes:
        return await self._bucket.read(self._bucket.sidecar_key(name))

    async def write(self, name: str, content: bytes) -> None:
        key, body = self._bucket.sidecar_key(name), Body.of_bytes(content)
        await self._bucket.call("PutObject", Key=key, ContentType="application/octet-stream", body=body)

    async def delete(self, name: str) -> None:
        await self._bucket.delete(self._bucket.sidecar_key(name))
