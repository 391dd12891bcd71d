"""Uploads a spool to S3 while it grows: in one request if it is small, and otherwise in parts."""

import asyncio
import contextlib
import itertools
from dataclasses import dataclass, field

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


@dataclass
class SpoolUpload:
    """One upload of a spool to one key."""

    bucket: Bucket
    slots: asyncio.Semaphore  # Limits the request bodies in flight.
    part_size: int
    spool: Spool
    described: Answer  # The object's key and headers, as request parameters.
    on_progress: OnProgress
    _sent: dict[int, int] = field(default_factory=dict)  # The bytes sent of each part, by its offset.
    _completed: bool = False

    async def run(self, publish: Publish[T]) -> T:
        """Carry out the upload, as `Backend.upload` describes it."""
        if await self.spool.grown_to(self.part_size) < self.part_size:
            return await publish(await self.spool.sealed(), self._put_whole)
        for _ in range(_RESTARTS):
            with contextlib.suppress(UploadConflictError):
                return await self._put_in_parts(publish)
        return await self._put_in_parts(publish)

    async def _put_whole(self) -> str:
        seal = await self.spool.sealed()
        body = self._body(0, seal.size)
        body.sha256 = seal.sha256
        async with self.slots:
            return etag_of(await self.bucket.create("PutObject", body=body, **self.described))

    async def _put_in_parts(self, publish: Publish[T]) -> T:
        # A task of its own: cancelled midway, it would leave an upload whose id we never learn.
        creation = asyncio.create_task(self.bucket.call("CreateMultipartUpload", **self.described))
        try:
            created = await asyncio.shield(creation)
            upload = {"Key": self.described["Key"], "UploadId": created.get("UploadId")}
            parts = await self._send_parts(upload)
            return await publish(await self.spool.sealed(), lambda: self._complete(upload, parts))
        finally:
            if not self._completed:
                await self._abort(creation)

    async def _send_parts(self, upload: Answer) -> list[Answer]:
        """Send each part as soon as the spool has it. All but the last have one size, as R2 demands."""
        tasks: list[asyncio.Task[Answer]] = []
        async with task_group() as group:
            for start in itertools.count(0, self.part_size):
                size = min(self.part_size, await self.spool.grown_to(start + self.part_size) - start)
                if size <= 0:
                    break
                part = self._send_part(upload, len(tasks) + 1, self._body(start, size))
                tasks.append(group.create_task(part))
        return [task.result() for task in tasks]

    async def _send_part(self, upload: Answer, number: int, body: Body) -> Answer:
        async with self.slots:
            answer = await self.bucket.call("UploadPart", PartNumber=number, body=body, **upload)
        return {"PartNumber": number, "ETag": answer.get("ETag", "")}

    async def _complete(self, upload: Answer, parts: list[Answer]) -> str:
        upload = upload | {"MultipartUpload": {"Parts": parts}}
        answer = await self.bucket.create("CompleteMultipartUpload", **upload)
        if not etag_of(answer):  # The status, 200, is sent before the outcome is known.
            location = self.bucket.location(upload["Key"])
            raise UploadGoneError(f"S3 did not confirm the upload of {location}", "save again")
        self._completed = True
        return etag_of(answer)

    async def _abort(self, creation: asyncio.Task[Answer]) -> None:
        key, upload_id = self.described["Key"], None
        try:
            async with asyncio.timeout(min(ABORT_TIMEOUT, self.bucket.client.stall_timeout)):
                upload_id = (await creation).get("UploadId")
                with contextlib.suppress(UploadGoneError):
                    await self.bucket.call("AbortMultipartUpload", Key=key, UploadId=upload_id)
        except (CoordinatorError, TimeoutError) as error:
            if upload_id:
                log.warning(
                    "an unfinished upload stays in S3; a lifecycle rule can remove such uploads",
                    location=self.bucket.location(key),
                    upload_id=upload_id,
                    error=describe(error),
                )

    def _body(self, start: int, size: int) -> Body:
        def on_sent(count: int) -> None:
            self._sent[start] = max(count, self._sent.get(start, 0))  # A retry does not move it back.
            if self.on_progress:
                self.on_progress(sum(self._sent.values()))

        return Body.of_spool(self.spool, start, size, on_sent)
