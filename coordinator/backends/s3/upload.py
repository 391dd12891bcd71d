"""One upload, which follows the spool while it grows."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable

import structlog

from coordinator.backends.s3.bucket import Answer
from coordinator.backends.s3.errors import UploadConflictError, UploadGoneError
from coordinator.backends.s3.transport import Body
from coordinator.backends.spool import Spool
from coordinator.core.errors import CoordinatorError, describe
from coordinator.core.names import ZIP_SUFFIX
from coordinator.core.tasks import task_group
from coordinator.repository.claim import Claim
from coordinator.repository.objects import Head, Objects, Sidecar, etag_of
from coordinator.repository.sidecars import Stamp

PART_SIZE = 16 << 20  # S3 takes 10,000 parts, so a copy can have 156 GiB.
PARTS_IN_FLIGHT = 4
ABORT_TIMEOUT = 5
_RESTARTS = 2

log = structlog.get_logger()


class Upload:
    def __init__(
        self,
        objects: Objects,
        slots: asyncio.Semaphore,
        name: str,
        spool: Spool,
        stamp: Stamp,
        on_progress: Callable[[int], None] | None,
    ) -> None:
        self._objects = objects
        self._bucket = objects.bucket
        self._slots = slots
        self._name = name
        self._key = self._bucket.key(name)
        self._spool = spool
        self._stamp = stamp
        self._on_progress = on_progress
        self._sent: dict[int, int] = {}
        self._completed = False
        self._name_claim: Claim | None = None
        self._description: Answer = {
            "Key": self._key,
            "ContentType": "application/zip" if name.endswith(ZIP_SUFFIX) else "application/octet-stream",
            "Metadata": objects.labels(stamp.origin),
        }
        # Not for sidecars and notes, which are small and often read.
        if storage_class := self._bucket.client.options.storage_class:
            self._description["StorageClass"] = storage_class

    async def run(self) -> tuple[Head, Sidecar | None]:
        if await self._spool.grown_to(PART_SIZE) < PART_SIZE:
            return await (await self._claim()).publish(self._put_whole)
        for _ in range(_RESTARTS):
            with contextlib.suppress(UploadConflictError):
                return await self._put_in_parts()
        return await self._put_in_parts()

    async def _put_in_parts(self) -> tuple[Head, Sidecar | None]:
        # A task of its own: cancelled midway, it would leave an upload whose id we never learn.
        creation = asyncio.create_task(self._bucket.call("CreateMultipartUpload", **self._description))
        try:
            upload_id = (await asyncio.shield(creation)).get("UploadId")
            parts = await self._send_parts(upload_id)
            return await (await self._claim()).publish(lambda: self._complete(upload_id, parts))
        finally:
            if not self._completed:
                await self._abort(creation)

    async def _claim(self) -> Claim:
        if self._name_claim is None:
            self._name_claim = Claim(self._objects, self._name, await self._spool.sealed(), self._stamp)
        return self._name_claim

    async def _put_whole(self) -> str:
        seal = await self._spool.sealed()
        body = self._body(0, seal.size)
        body.sha256 = seal.sha256
        async with self._slots:
            return etag_of(await self._bucket.create("PutObject", body=body, **self._description))

    async def _send_parts(self, upload_id: str | None) -> list[Answer]:
        """All parts but the last have one size, as Cloudflare R2 demands."""
        tasks: list[asyncio.Task[Answer]] = []
        async with task_group() as group:
            for start in itertools.count(0, PART_SIZE):
                size = min(PART_SIZE, await self._spool.grown_to(start + PART_SIZE) - start)
                if size <= 0:
                    break
                tasks.append(group.create_task(self._send_part(upload_id, len(tasks) + 1, start, size)))
        return [task.result() for task in tasks]

    async def _send_part(self, upload_id: str | None, number: int, start: int, size: int) -> Answer:
        async with self._slots:
            answer = await self._bucket.call(
                "UploadPart",
                Key=self._key,
                UploadId=upload_id,
                PartNumber=number,
                body=self._body(start, size),
            )
        return {"PartNumber": number, "ETag": answer.get("ETag", "")}

    async def _complete(self, upload_id: str | None, parts: list[Answer]) -> str:
        answer = await self._bucket.create(
            "CompleteMultipartUpload", Key=self._key, UploadId=upload_id, MultipartUpload={"Parts": parts}
        )
        if not etag_of(answer):  # The status, 200, is sent before the outcome is known.
            raise UploadGoneError(
                f"S3 did not confirm the upload of {self._bucket.location(self._key)}", "save again"
            )
        self._completed = True
        return etag_of(answer)

    async def _abort(self, creation: asyncio.Task[Answer]) -> None:
        upload_id = None
        try:
            async with asyncio.timeout(min(ABORT_TIMEOUT, self._bucket.client.patience)):
                upload_id = (await creation).get("UploadId")
                with contextlib.suppress(UploadGoneError):
                    await self._bucket.call("AbortMultipartUpload", Key=self._key, UploadId=upload_id)
        except (CoordinatorError, TimeoutError) as error:
            if upload_id:
                log.warning(
                    "an unfinished upload stays in S3; a lifecycle rule can remove such uploads",
                    location=self._bucket.location(self._key),
                    upload_id=upload_id,
                    error=describe(error),
                )

    def _body(self, start: int, size: int) -> Body:
        def on_sent(count: int) -> None:
            self._sent[start] = max(count, self._sent.get(start, 0))  # A retry does not move it back.
            if self._on_progress:
                self._on_progress(sum(self._sent.values()))

        return Body.of_spool(self._spool, start, size, on_sent)
