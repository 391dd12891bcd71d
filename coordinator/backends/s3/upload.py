"""Uploads a spool to S3 while it grows: in one request if it is small, and otherwise in parts."""

import asyncio
import contextlib
import itertools

import structlog

from coordinator.backends.backend import OnProgress, Publish, T
from coordinator.backends.errors import UploadConflictError, UploadGoneError
from coordinator.backends.s3.bucket import Answer, Bucket, etag_of
from coordinator.backends.s3.transport import Body
from coordinator.backends.spool import Spool
from coordinator.core.errors import CoordinatorError, describe
from coordinator.core.tasks import task_group

PART_SIZE = 16 << 20  # S3 takes 10,000 parts, so a copy can have 156 GiB.
PARTS_IN_FLIGHT = 4
ABORT_TIMEOUT = 5
_RESTARTS = 2

log = structlog.get_logger()


class SpoolUpload:
    """One upload. `described` has the object's key and headers, and `slots` limits the bodies in flight."""

    def __init__(
        self,
        bucket: Bucket,
        slots: asyncio.Semaphore,
        part_size: int,
        spool: Spool,
        described: Answer,
        on_progress: OnProgress,
    ) -> None:
        self._bucket, self._slots, self._part_size, self._spool = bucket, slots, part_size, spool
        self._described, self._key, self._on_progress = described, described["Key"], on_progress
        self._sent: dict[int, int] = {}  # The bytes sent of each part, by its offset.
        self._completed = False

    async def run(self, publish: Publish[T]) -> T:
        """Carry out the upload, as `Backend.upload` describes it."""
        if await self._spool.grown_to(self._part_size) < self._part_size:
            return await publish(await self._spool.sealed(), self._put_whole)
        for _ in range(_RESTARTS):
            with contextlib.suppress(UploadConflictError):
                return await self._put_in_parts(publish)
        return await self._put_in_parts(publish)

    async def _put_whole(self) -> str:
        seal = await self._spool.sealed()
        body = self._body(0, seal.size)
        body.sha256 = seal.sha256
        async with self._slots:
            return etag_of(await self._bucket.create("PutObject", body=body, **self._described))

    async def _put_in_parts(self, publish: Publish[T]) -> T:
        # A task of its own: cancelled midway, it would leave an upload whose id we never learn.
        creation = asyncio.create_task(self._bucket.call("CreateMultipartUpload", **self._described))
        try:
            upload_id = (await asyncio.shield(creation)).get("UploadId")
            parts = await self._send_parts(upload_id)
            return await publish(await self._spool.sealed(), lambda: self._complete(upload_id, parts))
        finally:
            if not self._completed:
                await self._abort(creation)

    async def _send_parts(self, upload_id: str | None) -> list[Answer]:
        """Send each part as soon as the spool has it. All but the last have one size, as R2 demands."""
        tasks: list[asyncio.Task[Answer]] = []
        async with task_group() as group:
            for start in itertools.count(0, self._part_size):
                size = min(self._part_size, await self._spool.grown_to(start + self._part_size) - start)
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
            async with asyncio.timeout(min(ABORT_TIMEOUT, self._bucket.client.stall_timeout)):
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
