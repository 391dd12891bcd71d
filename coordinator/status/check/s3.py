"""The bucket: each verb that the product uses, and what is lost without it."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from coordinator.backends.backend import DeniedError
from coordinator.backends.s3.errors import BYPASS_CACHE, BlockedError, UnsupportedError
from coordinator.backends.s3.probe import Probe
from coordinator.config.s3 import S3Options
from coordinator.core.errors import CoordinatorError, TransientError
from coordinator.status.check.findings import PATIENCE_SECONDS, Finding, Status, Subject, cause_and_remedy

S3 = Subject("s3")

Step = Callable[[], Awaitable[None]]


@dataclass(frozen=True)
class Verb:
    action: str
    loss: str
    status: Status = "failed"
    on_bucket: bool = False
    workaround: str = ""  # For a store that lacks the request.


_LIFECYCLE = "let a lifecycle rule remove unfinished uploads"
VERBS = {
    "list": Verb("s3:ListBucket", "copies are neither listed nor pruned", on_bucket=True),
    "put": Verb("s3:PutObject", "nothing is uploaded"),
    "multipart": Verb("s3:PutObject", "large snapshots are not uploaded"),
    "get": Verb("s3:GetObject", "copies are not listed, pruned or restored"),
    "absent key": Verb("s3:ListBucket", "a missing copy cannot be told from a forbidden one", on_bucket=True),
    "conditional write": Verb(
        "s3:PutObject",
        "two writers that pick one name at once could overwrite each other",
        "warning",
        workaround="let only one instance save each member, and give each cluster its own etcd-s3-folder",
    ),
    "abort": Verb(
        "s3:AbortMultipartUpload", "the parts of failed uploads stay", "warning", workaround=_LIFECYCLE
    ),
    "list uploads": Verb(
        "s3:ListBucketMultipartUploads", "the parts that a crash leaves stay", "warning", True, _LIFECYCLE
    ),
    "delete": Verb("s3:DeleteObject", "nothing is pruned, and the bucket grows without end"),
}


class _NoUseError(Exception):
    """Further requests would fail in the same way."""


async def check_s3(options: S3Options) -> list[Finding]:
    probe = Probe(options)
    probe.bucket.retry_policy.max_wait = PATIENCE_SECONDS / 2  # So that throttling is not taken for silence.
    trial = _Trial(probe)
    try:
        with contextlib.suppress(_NoUseError):
            await trial.run()
    finally:
        await trial.clean_up()
    return trial.findings()


class _Trial:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._found: dict[str, Finding] = {}
        self._connection: Finding | None = None

    async def run(self) -> None:
        probe = self._probe
        listed = await self._try("list", probe.list)
        await self._try("list uploads", probe.list_uploads)
        # Before the put, so that it completes as a copy's upload does: on a free name, in the storage class.
        if await self._try("multipart", probe.begin_upload, probe.complete_upload):
            await self._try("abort", probe.begin_upload, probe.abort_upload)
        if await self._try("put", probe.put):
            await self._try("conditional write", probe.put_again_exclusively)
            if await self._try("get", probe.get) and listed:
                await self._try("absent key", probe.head_absent)
        await self._end_upload()
        await self._try("delete", probe.delete)

    async def clean_up(self) -> None:
        """For a run that broke off. A write whose answer never came may still have happened."""
        try:
            with contextlib.suppress(CoordinatorError, TimeoutError):
                async with asyncio.timeout(PATIENCE_SECONDS / 2):
                    if self._found and "delete" not in self._found:
                        await self._end_upload()
                        await self._probe.delete()
        finally:
            await self._probe.close()

    def findings(self) -> list[Finding]:
        probe, bucket = self._probe, self._probe.bucket
        where = f"{bucket.location(bucket.key(''))} at {bucket.place.endpoint}"
        findings = [self._connection or S3.ok("connection", where)]
        if self._found:
            untried = "not tried, since it builds on a request that failed"
            findings += [self._found.get(name) or S3.skipped(name, untried) for name in VERBS]
        if bucket.lookup.avoids_head:
            detail = (
                "HEAD is refused for a name that ends in .zip and GET is not, as when a CDN turns one into "
                "the other. The coordinator uses GET instead, but a restore by k3s may fail"
            )
            findings.append(S3.warning("head", detail, BYPASS_CACHE))
        if probe.written or probe.upload_id:
            left = "an unfinished upload of " if probe.upload_id else ""
            findings.append(
                S3.warning("probe", f"{left}{bucket.location(probe.key)} stays", "remove it by hand")
            )
        if offset := abs(bucket.clock_offset):
            detail = (
                f"this machine's clock and the store's differ by {offset.total_seconds() / 60:.0f} minutes"
            )
            findings.append(S3.warning("clock", detail, "set the wrong one right"))
        return findings

    async def _end_upload(self) -> None:
        """One that may not be aborted can still be completed, and then deleted."""
        for end in (self._probe.abort_upload, self._probe.complete_upload):
            if self._probe.upload_id:
                with contextlib.suppress(CoordinatorError, TimeoutError):
                    await asyncio.wait_for(end(), PATIENCE_SECONDS)

    async def _try(self, name: str, *steps: Step) -> bool:
        verb = VERBS[name]
        try:
            for step in steps:
                await asyncio.wait_for(step(), PATIENCE_SECONDS)
        except (DeniedError, UnsupportedError) as error:
            cause, remedy = cause_and_remedy(str(error))
            if isinstance(error, UnsupportedError):
                remedy = verb.workaround or remedy
            elif not isinstance(error, BlockedError):
                remedy = self._grant(verb)
            report = S3.failed if verb.status == "failed" else S3.warning
            self._found[name] = report(name, f"{cause}, so {verb.loss}", remedy)
        except TimeoutError:
            detail = f"{self._probe.bucket.place.endpoint} did not finish {name} in {PATIENCE_SECONDS:g} s"
            self._connection = S3.failed("connection", detail, "check that S3 is up, and etcd-s3-endpoint")
            raise _NoUseError from None
        except CoordinatorError as error:
            if isinstance(error, TransientError) or not self._found:
                self._connection = S3.error("connection", error, "check the etcd-s3 settings")
                raise _NoUseError from None
            self._found[name] = S3.error(name, error, "check the etcd-s3 settings", verb.status)
        else:
            self._found[name] = S3.ok(name, "works")
        return self._found[name].status == "ok"

    def _grant(self, verb: Verb) -> str:
        bucket = self._probe.bucket
        resource = bucket.place.bucket + ("" if verb.on_bucket else f"/{bucket.key('*')}")
        remedy = f"allow {verb.action} on arn:aws:s3:::{resource}"
        if verb.action == "s3:PutObject":
            return f"{remedy}, and set etcd-s3-sse if the policy demands encryption"
        return f"{remedy}, with no condition" if verb.on_bucket else remedy
