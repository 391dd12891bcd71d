"""A copy in S3 is two objects: the snapshot with k3s's user metadata, and its sidecar."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass

from coordinator.backends.s3.bucket import Answer, Bucket
from coordinator.backends.s3.errors import ArchivedError
from coordinator.backends.s3.transport import CHUNK
from coordinator.core.errors import NotFoundError
from coordinator.core.names import Distribution
from coordinator.repository.copies import Copy
from coordinator.repository.layout import checked_time
from coordinator.repository.sidecars import FORMAT_VERSION, MAX_SIDECAR_BYTES, Origin, decode_sidecar

MARKER = "coordinator-format"  # User metadata that tells our objects from k3s's.


@dataclass(frozen=True, slots=True)
class Head:
    etag: str
    size: int
    labels: Mapping[str, str]  # The user metadata.


@dataclass(frozen=True, slots=True)
class Sidecar:
    etag: str
    metadata: Mapping[str, str]


class Objects:
    def __init__(self, bucket: Bucket, distribution: Distribution) -> None:
        self.bucket = bucket
        self._distribution = distribution

    def labels(self, origin: Origin) -> dict[str, str]:
        values = {"cluster-id": origin.cluster_uid, "node-name": origin.node, "token-hash": origin.token_hash}
        labels = {f"{self._distribution}-{key}": value for key, value in values.items() if value}
        return labels | {MARKER: FORMAT_VERSION}

    def copy(self, name: str, head: Head, sidecar: Sidecar | None) -> Copy:
        # Interned, because thousands of copies repeat the cluster's extra metadata, which can be large.
        metadata = sidecar.metadata if sidecar else {}
        return Copy(
            store="s3",
            name=name,
            location=self.bucket.location(self.bucket.key(name)),
            size=head.size,
            version=f"{head.size}-{head.etag}",
            created=checked_time(name),
            node=head.labels.get(f"{self._distribution}-node-name") or "s3",
            metadata={sys.intern(key): sys.intern(value) for key, value in metadata.items()},
            token_hash=head.labels.get(f"{self._distribution}-token-hash", ""),
            cluster_uid=head.labels.get(f"{self._distribution}-cluster-id", ""),
            place=self.bucket.place,
        )

    async def head(self, name: str) -> Head | None:
        try:
            answer = await self.bucket.lookup.describe(self.bucket.key(name))
        except NotFoundError:
            return None
        labels = {key.lower(): value for key, value in answer.get("Metadata", {}).items()}
        return Head(etag_of(answer), answer.get("ContentLength", 0), labels)

    async def sidecar(self, name: str) -> Sidecar | None:
        answer = await self.small(name)
        return Sidecar(etag_of(answer), decode_sidecar(answer["Content"])) if answer else None

    async def small(self, name: str) -> Answer | None:
        """An object among the sidecars. Its "Content" is empty if it is too large, or archived."""

        async def read(answer: Answer) -> None:
            content = bytearray()
            while len(content) <= MAX_SIDECAR_BYTES and (chunk := await answer["Body"].read(CHUNK)):
                content += chunk
            answer["Body"].raw_stream.release()
            answer["Content"] = bytes(content) if len(content) <= MAX_SIDECAR_BYTES else b""

        try:
            return await self.bucket.call("GetObject", Key=self.bucket.sidecar_key(name), finish=read)
        except NotFoundError:
            await self.bucket.lookup.confirm_absent(self.bucket.sidecar_key(name))
            return None
        except ArchivedError:  # One archived sidecar must not hide every copy.
            return {"Content": b""}


def etag_of(answer: Answer) -> str:
    return str(answer.get("ETag", "")).strip('"')
