"""Checks each remote store under its own name, all at once. S3 has its own, finer checks in `s3`."""

import asyncio
import contextlib
import hashlib
from collections.abc import Awaitable, Callable, Sequence

from coordinator.backends.backend import PutOptions
from coordinator.backends.errors import DeniedError, ExistsError
from coordinator.backends.mounted import MountedBackend
from coordinator.config.repositories import S3, RepositoryConfig, title
from coordinator.config.s3 import S3Options, S3Place
from coordinator.config.settings import Settings
from coordinator.core.errors import CoordinatorError, PermanentError, TransientError, fields_of
from coordinator.core.names import NOTE_PREFIX
from coordinator.core.readable import readable_size
from coordinator.core.threads import in_thread
from coordinator.core.times import now
from coordinator.repository.repository import Repository
from coordinator.repository.storage import open_storage
from coordinator.status.check.findings import CHECK_TIMEOUT_SECONDS, Finding, Subject, excused
from coordinator.status.check.hidden import check_hidden_copies
from coordinator.status.check.protection import check_protection
from coordinator.status.check.schedule import newest_rounds_span

_CONTENT = b"Written by 'coordinator check'. It is safe to delete.\n"
# What goes wrong without each kind of request.
_LOSSES = {
    "list": "copies are neither listed nor pruned",
    "put": "nothing is uploaded",
    "get": "copies are not listed, pruned or restored",
    "replace": "holds and drill results cannot be changed",
    "delete": "nothing is pruned, and the store grows without end",
}


async def check_remotes(settings: Settings) -> tuple[list[Finding], S3Place | None]:
    """Check every remote store. Also return the place of the `s3` store, if that is on and can be set up."""
    subject = Subject(S3.name)
    try:
        async with open_storage(settings, make_state=False) as storage:
            options = storage.s3_options
            each = await asyncio.gather(*(check_remote(settings, store) for store in storage.remotes))
    except CoordinatorError as error:
        return [subject.error("connection", error, "check the etcd-s3 settings and destinations")], None
    findings = [finding for of_one in each for finding in of_one]
    if options:
        return findings, options.place
    off = "S3 is off" if findings else "S3 is off, so every copy stays on this disk"
    return [subject.skipped("connection", off), *findings], None


async def check_remote(
    settings: Settings, store: Repository, timeout: float = CHECK_TIMEOUT_SECONDS
) -> list[Finding]:
    """Check one remote store. `timeout` is for each request. If it is not required, it can only warn."""
    address, config = store.backend.address, store.config
    kept_for = await in_thread(newest_rounds_span, settings, config.retention, now())
    journal_for = settings.journal_retention if settings.journal and config.journal else None
    if isinstance(address, S3Options):
        from coordinator.status.check.s3 import check_s3  # Slow to import, and not always needed.

        findings = await check_s3(
            address,
            timeout,
            config=config,
            kept_for=kept_for,
            journal_for=journal_for,
            datastore=settings.datastore,
        )
        if any(finding.check == "protection" for finding in findings):  # The bucket has answered.
            findings += await check_hidden_copies(store, timeout)
    else:
        findings = await _BackendCheck(store, settings.node, timeout).run()
        if findings[0].status == "ok":
            findings += await _check_directory(store, timeout)
            findings += await check_protection(store.backend, config, kept_for, timeout, journal_for)
    findings += _plaintext(config, settings.repositories)
    return [excused(finding, config) for finding in findings]


async def _check_directory(store: Repository, timeout: float) -> list[Finding]:
    """Check the file system of a store that is a directory. A missing mount has failed its connection."""
    if not isinstance(store.backend, MountedBackend):
        return []
    subject = Subject(store.name)
    try:
        async with asyncio.timeout(timeout):
            facts = await store.backend.facts()
    except (CoordinatorError, TimeoutError) as error:
        return [subject.error("mount", error, "check the mount")]
    mount = subject.ok("mount", f"it is on {facts.mount.point} ({facts.mount.kind})")
    if facts.shares_local_disk:
        detail = "it is on the file system of the local snapshots, so one failed disk loses both"
        mount = subject.warning("mount", detail, "mount its volume, or choose a directory on another disk")
    if facts.spare_bytes <= 0:
        return [mount, subject.failed("space", "nothing is free above the reserve", "free space there")]
    return [mount, subject.ok("space", f"{readable_size(facts.spare_bytes)} are free above the reserve")]


def _plaintext(config: RepositoryConfig, stores: Sequence[RepositoryConfig]) -> list[Finding]:
    """Warn of a remote store that gets plaintext while another is encrypted, since that is seldom meant."""
    encrypted = [title(store.name) for store in stores if store.recipients]
    if config.recipients or not encrypted:
        return []
    detail = f"it gets the cluster's data unencrypted, unlike {', '.join(encrypted)}"
    return [Subject(config.name).warning("encryption", detail, "set its encrypt-to, unless that is meant")]


class _UnreachableError(Exception):
    """The store as a whole cannot be used. Its argument is the finding that says why."""


class _BackendCheck:
    """Tries each kind of request of the `Backend` contract on one small object in the metadata area.

    The object's name is fixed, so that checks which cannot remove it leave no more than one for each node.
    In an append-only store it stays, and all nodes share it.
    """

    def __init__(self, store: Repository, node: str, timeout: float) -> None:
        self._store, self._backend, self._timeout = store, store.backend, timeout
        self._subject, self._stays = Subject(store.name), store.config.append_only
        own = "" if self._stays else f".{hashlib.sha256(node.encode()).hexdigest()[:16]}"
        self._key = self._backend.metadata_key(f"{NOTE_PREFIX}check{own}")
        self._found: dict[str, Finding] = {}

    async def run(self) -> list[Finding]:
        """Return the finding on the connection, and then one for each kind of request."""
        subject = self._subject
        try:
            await self._try("list", self._list)
            if await self._try("put", self._put):
                await self._try("get", self._get)
                await self._try("replace", self._replace)
                if not self._stays:
                    await self._try("delete", self._delete)
        except _UnreachableError as unreachable:
            return [unreachable.args[0], *self._found.values()]
        if self._stays:
            self._found["delete"] = subject.ok("delete", "not needed, since the store is append-only")
        untried = "not tried, since it builds on a request that failed"
        requests = [self._found.get(name) or subject.skipped(name, untried) for name in _LOSSES]
        return [subject.ok("connection", self._store.location("")), *requests]

    async def _list(self) -> None:
        """List both areas, since a policy may allow only one."""
        for prefix in (self._backend.key(NOTE_PREFIX), self._key):
            await self._backend.list(prefix)

    async def _put(self) -> None:
        with contextlib.suppress(ExistsError):  # An earlier check left it, and this write was allowed too.
            await self._backend.put(self._key, _CONTENT, PutOptions(exclusive=True))

    async def _get(self) -> None:
        if await self._backend.read(self._key) != _CONTENT:
            location = self._backend.location(self._key)
            raise PermanentError(f"{location} does not hold what was written", "remove it, and check again")

    async def _replace(self) -> None:
        await self._backend.put(self._key, _CONTENT, PutOptions())

    async def _delete(self) -> None:
        await self._backend.delete(self._key)

    async def _try(self, name: str, request: Callable[[], Awaitable[None]]) -> bool:
        """Make one kind of request, record the finding, and return whether it worked."""
        subject, settings = self._subject, f"check the settings of destination {self._store.name}"
        try:
            async with asyncio.timeout(self._timeout):
                await request()
        except TimeoutError:
            detail = f"{self._store.location('')} did not finish {name} in {self._timeout:g} s"
            raise _UnreachableError(subject.failed("connection", detail, "check that it is up")) from None
        except CoordinatorError as error:
            if isinstance(error, TransientError) or not (self._found or isinstance(error, DeniedError)):
                raise _UnreachableError(subject.error("connection", error, settings)) from None
            cause, remedy = fields_of(error)
            remedy = remedy or settings
            if name == "delete":
                remedy += "; if it is meant to refuse deletes, set append-only"
            self._found[name] = subject.failed(name, f"{cause}, so {_LOSSES[name]}", remedy)
            return False
        self._found[name] = subject.ok(name, "works")
        return True
