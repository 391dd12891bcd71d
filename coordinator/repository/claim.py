"""Keeps a new copy from replacing, or vouching for, another one of the same name."""

import contextlib
import hashlib
from collections.abc import Awaitable, Callable, Mapping

from coordinator.backends.s3.errors import DeniedError, ExistsError, UploadConflictError, UploadGoneError
from coordinator.backends.s3.transport import Body
from coordinator.backends.spool import Seal
from coordinator.core.errors import CoordinatorError, NotFoundError, TransientError
from coordinator.core.threads import in_thread
from coordinator.repository.layout import name_taken
from coordinator.repository.objects import MARKER, Head, Objects, Sidecar, etag_of
from coordinator.repository.sidecars import SHA256_KEY, Stamp, decode_sidecar, encode_sidecar


class Claim:
    """It needs only put rights. Where they leave a doubt, the name counts as taken."""

    def __init__(self, objects: Objects, name: str, seal: Seal, stamp: Stamp) -> None:
        self._objects = objects
        self._bucket = objects.bucket
        self._name = name
        self._seal = seal
        self._content = encode_sidecar(stamp.metadata(seal.sha256, seal.size))
        self._labels: Mapping[str, str] = objects.labels(stamp.origin)
        self._written: Sidecar | None = None  # By an earlier call of `publish`.
        self._taken = name_taken(self._bucket.location(self._bucket.key(name)))

    async def publish(self, write_copy: Callable[[], Awaitable[str]]) -> tuple[Head, Sidecar | None]:
        """Write the sidecar, then call `write_copy`, which gives the new object's ETag."""
        # Looking first, since some stores ignore If-None-Match, and k3s's copies may have no sidecar.
        with contextlib.suppress(DeniedError):
            if head := await self._objects.head(self._name):
                return await self._accept_if_same(head)
        sidecar = await self._claim_sidecar()
        try:
            return Head(await write_copy(), self._seal.size, self._labels), sidecar
        except (ExistsError, UploadGoneError, UploadConflictError) as error:
            # Either another writer won, or an attempt of ours succeeded and its answer was lost.
            try:
                head = await self._objects.head(self._name)
            except DeniedError:
                raise (self._taken if isinstance(error, ExistsError) else error) from None
            if head is None:
                raise (error if isinstance(error, TransientError) else TransientError(str(error))) from None
            return await self._accept_if_same(head)

    async def _claim_sidecar(self) -> Sidecar:
        sidecar = await self._readable_sidecar()
        if sidecar is None:
            try:
                answer = await self._bucket.create(
                    "PutObject",
                    Key=self._bucket.sidecar_key(self._name),
                    ContentType="application/json",
                    Metadata=self._labels,
                    body=Body.of_bytes(self._content),
                )
                self._written = Sidecar(etag_of(answer), decode_sidecar(self._content))
                return self._written
            except ExistsError:
                sidecar = await self._readable_sidecar() or self._written
        if sidecar is None or sidecar.metadata.get(SHA256_KEY) != self._seal.sha256:
            raise self._taken
        return sidecar

    async def _readable_sidecar(self) -> Sidecar | None:
        try:
            return await self._objects.sidecar(self._name)
        except DeniedError:
            return None

    async def _accept_if_same(self, head: Head) -> tuple[Head, Sidecar | None]:
        sidecar = await self._readable_sidecar()
        stated = sidecar.metadata.get(SHA256_KEY) if sidecar else None
        if head.size == self._seal.size:
            stored = stated if stated and MARKER in head.labels else await self._hash_stored_bytes()
            if stored == self._seal.sha256:
                return head, sidecar
        if stated == self._seal.sha256:  # Our sidecar, on their object.
            with contextlib.suppress(CoordinatorError):
                await self._bucket.delete(self._bucket.sidecar_key(self._name))
        raise self._taken

    async def _hash_stored_bytes(self) -> str | None:
        digest = hashlib.sha256()
        try:
            async with contextlib.aclosing(self._bucket.download(self._bucket.key(self._name))) as chunks:
                async for chunk in chunks:
                    await in_thread(digest.update, chunk)
        except (DeniedError, NotFoundError):
            return None
        return digest.hexdigest()
