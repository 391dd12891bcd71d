"""Checks the S3 bucket: tries each kind of request that we make, and says what is lost without it."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import timedelta

from coordinator.backends.errors import DeniedError
from coordinator.backends.s3.errors import BYPASS_CACHE, NO_LOCK, BlockedError, UnsupportedError
from coordinator.backends.s3.probe import Probe
from coordinator.config import repositories
from coordinator.config.repositories import RepositoryConfig
from coordinator.config.s3 import S3Options, for_destination
from coordinator.core.errors import CoordinatorError, TransientError, fields_of
from coordinator.core.names import DatastoreKind
from coordinator.status.check.findings import CHECK_TIMEOUT_SECONDS, Finding, FindingStatus, Subject
from coordinator.status.check.protection import check_protection

S3 = Subject("s3")  # A destination's findings have its name instead.

ProbeRequest = Callable[[], Awaitable[None]]


@dataclass(frozen=True)
class Requirement:
    """One kind of request that the product needs from S3, and how `check` reports its refusal."""

    action: str  # The IAM action that allows it.
    loss: str  # What goes wrong without it.
    status: FindingStatus = "failed"  # Of the finding if it is refused.
    on_bucket: bool = False  # Whether the action is granted on the bucket rather than on its objects.
    workaround: str = ""  # The remedy if the server does not implement it.


_LIFECYCLE = "let a lifecycle rule remove unfinished uploads"
REQUIREMENTS = {
    "list": Requirement("s3:ListBucket", "copies are neither listed nor pruned", on_bucket=True),
    "put": Requirement("s3:PutObject", "nothing is uploaded"),
    "multipart": Requirement("s3:PutObject", "large snapshots are not uploaded"),
    "get": Requirement("s3:GetObject", "copies are not listed, pruned or restored"),
    "absent key": Requirement(
        "s3:ListBucket", "a missing copy cannot be told from a forbidden one", on_bucket=True
    ),
    "conditional write": Requirement(
        "s3:PutObject",
        "two writers that pick one name at once could overwrite each other",
        "warning",
        workaround="let only one instance save each member, and give each cluster its own etcd-s3-folder",
    ),
    "abort": Requirement(
        "s3:AbortMultipartUpload", "the parts of failed uploads stay", "warning", workaround=_LIFECYCLE
    ),
    "list uploads": Requirement(
        "s3:ListBucketMultipartUploads", "the parts that a crash leaves stay", "warning", True, _LIFECYCLE
    ),
    "delete": Requirement("s3:DeleteObject", "nothing is pruned, and the bucket grows without end"),
}
_LOCK = Requirement("s3:PutObjectRetention", "nothing is uploaded", workaround=NO_LOCK)  # With `lock-for`.


class _UnusableError(Exception):
    """The bucket as a whole cannot be used, so further requests would fail in the same way."""


async def check_s3(
    options: S3Options,
    timeout: float = CHECK_TIMEOUT_SECONDS,
    *,
    config: RepositoryConfig = repositories.S3,
    kept_for: timedelta | None = None,
    journal_for: timedelta | None = None,
    datastore: DatastoreKind = "etcd",
) -> list[Finding]:
    """Try each of the `REQUIREMENTS` on one small object, and say how the bucket protects its copies.

    The object is removed, unless the store is append-only. `timeout` is for each request. The findings'
    subject is the name in `config`. `kept_for` and `journal_for` are as in `check_protection`.
    """
    probe = Probe(options, stays=config.append_only, datastore=datastore)
    probe.bucket.retry_policy.max_wait = timeout / 2  # So that throttling is not taken for silence.
    check = _BucketCheck(probe, timeout, config)
    protection: list[Finding] = []
    try:
        with contextlib.suppress(_UnusableError):
            await check.run()
            protection = await check_protection(probe.bucket, config, kept_for, timeout, journal_for)
    finally:
        await check.clean_up()
    findings = [*check.findings(), *protection]
    for finding in findings:
        finding.remedy = for_destination(finding.remedy, options.destination)
    return findings


class _BucketCheck:
    """One run of `check_s3`, and the findings that it has so far."""

    def __init__(self, probe: Probe, timeout: float, config: RepositoryConfig) -> None:
        self._probe, self._timeout, self._config = probe, timeout, config
        self._subject = Subject(config.name)
        self._requirements = REQUIREMENTS | ({"lock": _LOCK} if config.lock_for else {})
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
            if await self._try("get", probe.get):
                if listed:
                    await self._try("absent key", probe.head_absent)
                if self._config.lock_for:
                    await self._try_lock()
        await self._end_upload()
        if probe.stays:
            self._found["delete"] = self._subject.ok("delete", "not needed, since the store is append-only")
        else:
            await self._try("delete", probe.delete)

    async def _try_lock(self) -> None:
        """Lock the test object, and read the lock back, since some servers accept one and ignore it."""
        shown = False

        async def lock() -> None:
            nonlocal shown
            shown = await self._probe.put_locked()

        if await self._try("lock", lock) and not shown:
            self._found["lock"] = self._subject.warning(
                "lock",
                "the store accepts a lock but does not show it, so copies may not be locked",
                "allow s3:GetObjectRetention, and check that the store implements Object Lock",
            )

    async def clean_up(self) -> None:
        """Close the S3 connection, first removing the test object if the run stopped before its delete check.

        Removal is tried even after a write that timed out, since that write may still have happened.
        """
        try:
            with contextlib.suppress(CoordinatorError, TimeoutError):
                async with asyncio.timeout(self._timeout / 2):
                    if self._found and "delete" not in self._found:
                        await self._end_upload()
                        if not self._probe.stays:
                            await self._probe.delete()
        finally:
            await self._probe.close()

    def findings(self) -> list[Finding]:
        probe, bucket = self._probe, self._probe.bucket
        where = f"{bucket.location(bucket.key(''))} at {bucket.place.endpoint}"
        findings = [self._connection or self._subject.ok("connection", where)]
        if self._found:
            untried = "not tried, since it builds on a request that failed"
            findings += [
                self._found.get(name) or self._subject.skipped(name, untried) for name in self._requirements
            ]
        if bucket.lookup.avoids_head:
            detail = (
                "HEAD is refused for a name that ends in .zip and GET is not, as when a CDN turns one into "
                "the other. The coordinator uses GET instead, but a restore by k3s may fail"
            )
            findings.append(self._subject.warning("head", detail, BYPASS_CACHE))
        if (probe.written and not probe.stays) or probe.upload_id:
            left = "an unfinished upload of " if probe.upload_id else ""
            detail = f"{left}{bucket.location(probe.key)} stays"
            findings.append(self._subject.warning("probe", detail, "remove it by hand"))
        if offset := abs(bucket.clock_offset):
            minutes = offset.total_seconds() / 60
            detail = f"this machine's clock and the store's differ by {minutes:.0f} minutes"
            findings.append(self._subject.warning("clock", detail, "set the wrong one right"))
        return findings

    async def _end_upload(self) -> None:
        """End the test's multipart upload, if it is unfinished, ignoring any error.

        If the bucket's policy forbids aborting it, the upload is completed instead, so that the caller can
        delete the object.
        """
        for end in (self._probe.abort_upload, self._probe.complete_upload):
            if self._probe.upload_id:
                with contextlib.suppress(CoordinatorError, TimeoutError):
                    await asyncio.wait_for(end(), self._timeout)

    async def _try(self, name: str, *steps: ProbeRequest) -> bool:
        """Make the requests that test one requirement, record the finding, and return whether they worked."""
        need = self._requirements[name]
        try:
            for step in steps:
                await asyncio.wait_for(step(), self._timeout)
        except (DeniedError, UnsupportedError) as error:
            cause, remedy = fields_of(error)
            if isinstance(error, UnsupportedError):
                remedy = need.workaround or remedy
            elif not isinstance(error, BlockedError):
                remedy = self._grant(need)
            self._found[name] = self._subject.finding(name, need.status, f"{cause}, so {need.loss}", remedy)
        except TimeoutError:
            detail = f"{self._probe.bucket.place.endpoint} did not finish {name} in {self._timeout:g} s"
            self._connection = self._subject.failed(
                "connection", detail, "check that S3 is up, and etcd-s3-endpoint"
            )
            raise _UnusableError from None
        except CoordinatorError as error:
            if isinstance(error, TransientError) or not self._found:
                self._connection = self._subject.error("connection", error, "check the etcd-s3 settings")
                raise _UnusableError from None
            self._found[name] = self._subject.error(name, error, "check the etcd-s3 settings", need.status)
        else:
            self._found[name] = self._subject.ok(name, "works")
        return self._found[name].status == "ok"

    def _grant(self, need: Requirement) -> str:
        """Return the remedy for a denied request: the statement to add to the policy."""
        bucket = self._probe.bucket
        resource = bucket.place.bucket + ("" if need.on_bucket else f"/{bucket.key('*')}")
        remedy = f"allow {need.action} on arn:aws:s3:::{resource}"
        if need.action == "s3:PutObject":
            return f"{remedy}, and set etcd-s3-sse if the policy demands encryption"
        if need.action == "s3:DeleteObject":
            return f"{remedy}, or set etcd-s3-append-only"
        return f"{remedy}, with no condition" if need.on_bucket else remedy
