"""Proving a copy good, at three depths."""

import contextlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from pydantic import BaseModel, Field

from coordinator.model.drills import Depth, Drill, Result
from coordinator.model.errors import CoordinatorError, DamagedError, PermanentError, UsageError
from coordinator.model.summary import Summary
from coordinator.model.times import now
from coordinator.recovery import finishing, loading
from coordinator.recovery.datadir import Identity, unpack_with_tool
from coordinator.recovery.identities import NoKeyError
from coordinator.recovery.outputs import Draft, draft_in
from coordinator.recovery.sources import Source
from coordinator.recovery.temporary.tools import NoToolError, find_etcd, find_restore_tool
from coordinator.recovery.temporary.workspace import Workspace, workspace
from coordinator.recovery.toolkit import Toolkit
from coordinator.recovery.unpack import unpack

if TYPE_CHECKING:
    from coordinator.etcd.private import PrivateEtcd


class Finding(BaseModel):
    location: str
    result: Result = "good"
    depth: Depth = Field("checksum", description="The depth that was passed, or at which it failed.")
    detail: str = Field("", description="What is wrong, or why it went no deeper.")
    token_hashes: list[str] = Field(default_factory=list)
    summary: Summary | None = None
    quota_backend_bytes: int | None = Field(None, description="As the temporary etcd reported it.")

    def as_drill(self) -> Drill:
        return Drill(
            result=self.result, depth=self.depth, time=now().replace(microsecond=0), detail=self.detail
        )


async def examine(
    source: Source,
    depth: Depth,
    toolkit: Toolkit,
    *,
    insist: bool,
    on_progress: loading.OnProgress | None = None,
) -> Finding:
    """Without `insist`, a missing key or program ends it at a lesser depth, and the finding says so."""
    stated = source.copy.token_hash if source.copy else ""
    finding = Finding(location=source.location, token_hashes=[stated] if stated else [])
    try:
        if depth == "checksum":
            await _checksum(source, toolkit, finding)
        else:
            try:
                await _open_and_check(source, depth, toolkit, finding, on_progress)
            except (NoKeyError, NoToolError) as error:
                # A key that does not open the copy is what a rehearsal is there to find.
                if insist or (isinstance(error, NoKeyError) and toolkit.identity_file):
                    raise
                if isinstance(error, NoKeyError):
                    await unpack(source, [], None)
                finding.depth = "checksum" if isinstance(error, NoKeyError) else "pages"
                finding.detail = f"stopped at {finding.depth}: {error}"
    except DamagedError as error:
        finding.result, finding.depth, finding.detail = "damaged", loading.depth_of(error), str(error)
    except CoordinatorError as error:
        if insist and isinstance(error, UsageError):
            raise
        finding.result, finding.detail = "inconclusive", str(error)
    return finding


async def _checksum(source: Source, toolkit: Toolkit, finding: Finding) -> None:
    keys = await toolkit.keys()
    try:
        opened = await unpack(source, keys, None)
    except NoKeyError:  # An older copy may be for an older key. Its sidecar's hash has matched by now.
        if not (source.copy and source.copy.sha256):
            raise
        opened = False
    if not opened:
        finding.detail = "it is encrypted, so its bytes were checked against the SHA-256 in its sidecar"


async def _open_and_check(
    source: Source, depth: Depth, toolkit: Toolkit, finding: Finding, on_progress: loading.OnProgress | None
) -> None:
    keys = await toolkit.keys()
    async with workspace(toolkit.work_directory) as space, draft_in(space.directory, named=True) as draft:
        await loading.load(source, keys, draft, on_progress)
        finding.depth = "pages"
        summary = finding.summary = await loading.check_pages(draft, source.location)
        finding.token_hashes = summary.token_hashes or finding.token_hashes
        if depth == "boot":
            finding.depth = "boot"
            async with booted(draft, summary, toolkit, space, bump=True) as (etcd, _):
                finding.quota_backend_bytes = await etcd.quota()


@contextlib.asynccontextmanager
async def booted(
    draft: Draft, summary: Summary, toolkit: Toolkit, space: Workspace, *, bump: bool
) -> AsyncIterator[tuple["PrivateEtcd", str]]:
    """An etcd on the very file that `restore` would write, unpacked by etcd's own tool; and its version."""
    binary, version = await find_etcd(toolkit.etcd_binary, space, summary.etcd_version)
    tool = await find_restore_tool(toolkit.etcd_binary, space, summary.etcd_version)
    from coordinator.recovery.temporary import server  # Loads gRPC, which the lesser depths do without.

    revision = finishing.bumped_revision(summary) if bump else summary.revision
    await finishing.make_restorable(draft, revision if bump else None)
    assert draft.path
    member = Identity(server.MEMBER_NAME, server.PEER_URL, f"{server.MEMBER_NAME}={server.PEER_URL}")
    await unpack_with_tool(tool, draft.path, server.data_directory(space), member, space)
    async with server.temporary_etcd(space, binary, toolkit.etcd_args, summary.size) as etcd:
        served, keys = await etcd.count_keys(revision)
        # A lease that runs out before we have asked adds one revision.
        if not revision <= served <= revision + summary.leases or keys != summary.keys:
            raise PermanentError(
                f"etcd serves {keys} keys at revision {served}, "
                f"but the file has {summary.keys} at {revision}; "
                "keep the copy, and try it with 'coordinator fetch' and etcd's own tools"
            )
        yield etcd, version
