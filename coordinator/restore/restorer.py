"""Fetching and restoring: check first, build aside, and never delete or overwrite."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import structlog
from pydantic import BaseModel, Field

from coordinator.config.repositories import StoreName
from coordinator.core.errors import PermanentError, UsageError
from coordinator.core.threads import in_thread
from coordinator.core.times import Moment
from coordinator.datastores.bbolt.summary import TESTED_ETCD_VERSIONS, Summary
from coordinator.repository.copies import taken_under_rancher
from coordinator.repository.repository import Repository
from coordinator.restore import loading, revision_bump
from coordinator.restore.config import RestoreConfig
from coordinator.restore.data_directory import DataDirectoryLayout, unpack_with_tool
from coordinator.restore.find import LATEST, find
from coordinator.restore.holds import RestoreHolds
from coordinator.restore.output_files import DraftFile, open_draft_file, require_free_name
from coordinator.restore.point_in_time import load_point
from coordinator.restore.sources import RestoreSource
from coordinator.restore.temporary_etcd.programs import find_restore_tool
from coordinator.restore.temporary_etcd.workspace import workspace

log = structlog.get_logger()


@dataclass(frozen=True)
class RestoreOptions:
    bump: bool = True
    bump_to: int | None = None
    token_hash: str = ""  # Of the cluster's token, if it is known and should be checked.
    moment: Moment | None = None
    hold: bool = True
    skip_hash_check: bool = False


class RestoreResult(BaseModel):
    source: str
    path: str
    revision: int | None = Field(None, description="The revision that the restored cluster starts at.")
    snapshot: Summary | None = Field(None, description="As it was saved, or at the chosen point.")
    passed_over: list[str] = Field(default_factory=list, description="Why better copies were not used.")
    held: list[str] = Field(default_factory=list)
    next_steps: list[str] = Field(default_factory=list)
    under_rancher: bool = Field(
        False, description="Whether Rancher manages the cluster, and so runs its restore."
    )


class Restorer:
    def __init__(
        self,
        stores: Mapping[StoreName, Repository],
        toolkit: RestoreConfig,
        on_progress: loading.OnProgress | None = None,
    ) -> None:
        self._stores = stores
        self._toolkit = toolkit
        self._on_progress = on_progress

    async def fetch(self, snapshot: str, target: Path, *, skip_hash_check: bool = False) -> RestoreResult:
        """Checked by its hashes alone, so that it works for any version of etcd.

        With `skip_hash_check`, the pages are checked, and a database without a trailer gets one.
        """
        await in_thread(require_free_name, target)
        async with open_draft_file(target.parent) as draft:
            sources = await find(snapshot, self._stores, skip_hash_check=skip_hash_check)
            keys = await self._toolkit.keys()
            loaded = await loading.load_first_intact(sources, keys, draft, self._on_progress, pages=False)
            await in_thread(draft.publish, target)
        return RestoreResult(source=loaded.source.location, path=str(target), passed_over=loaded.passed_over)

    async def to_file(self, snapshot: str, target: Path, choices: RestoreOptions) -> RestoreResult:
        await in_thread(require_free_name, target)
        async with self._holds(choices) as holds, open_draft_file(target.parent) as draft:
            source, written = await self._prepare(snapshot, draft, target, choices, holds)
            # The result appears last, so that a run that was stopped can simply be repeated.
            written.held = await holds.extend(source)
            await in_thread(draft.publish, target)
        return written

    async def to_data_directories(
        self, snapshot: str, layout: DataDirectoryLayout, choices: RestoreOptions
    ) -> RestoreResult:
        if len(layout.members) < layout.cluster_size:
            _require_same_result_everywhere(snapshot, choices)
        await in_thread(layout.require_free)
        # Inside a directory that exists, since it may be a file system of its own.
        parent = layout.directory if await in_thread(layout.directory.is_dir) else layout.directory.parent
        async with (
            self._holds(choices) as holds,
            workspace(parent) as space,
            open_draft_file(space.directory, named=True) as draft,
        ):
            await find_restore_tool(self._toolkit.etcd_binary, space, "")  # Before a long download.
            source, written = await self._prepare(snapshot, draft, layout.directory, choices, holds)
            assert written.snapshot and draft.path
            tool = await find_restore_tool(self._toolkit.etcd_binary, space, written.snapshot.etcd_version)
            built = space.directory / "built"
            for below, member in layout.members.items():
                await unpack_with_tool(tool, draft.path, built / below, member, space)
            written.held = await holds.extend(source)
            await in_thread(layout.publish, built)
        return written

    def _holds(self, choices: RestoreOptions) -> RestoreHolds:
        return RestoreHolds(self._stores if choices.hold else {})

    async def _prepare(
        self, snapshot: str, draft: DraftFile, target: Path, choices: RestoreOptions, holds: RestoreHolds
    ) -> tuple[RestoreSource, RestoreResult]:
        keys = await self._toolkit.keys()
        loaded = await load_point(
            snapshot,
            choices.moment,
            self._stores,
            keys,
            draft,
            self._on_progress,
            holds.before_reading,
            skip_hash_check=choices.skip_hash_check,
        )
        source, summary = loaded.source, loaded.summary
        assert summary
        _check_token(source, summary, choices.token_hash)
        if summary.etcd_version and summary.etcd_version not in TESTED_ETCD_VERSIONS:
            log.warning(
                "this version of etcd is untested; 'coordinator verify' boots the result, and "
                "'coordinator fetch' gives the snapshot unchanged",
                version=summary.etcd_version,
            )
        revision = (choices.bump_to or revision_bump.bumped_revision(summary)) if choices.bump else None
        if revision is not None and revision <= summary.revision:
            raise UsageError(f"--bump-to must be above the snapshot's revision, {summary.revision}")
        if revision is not None:
            await revision_bump.shed_history(draft, loaded)
        await revision_bump.make_restorable(draft, revision)
        return source, RestoreResult(
            source=source.location,
            path=str(target),
            revision=revision or summary.revision,
            snapshot=summary,
            passed_over=loaded.passed_over,
            under_rancher=taken_under_rancher(source.copy),
        )


def _check_token(source: RestoreSource, summary: Summary, ours: str) -> None:
    """The file's own bootstrap key is the truth. What a sidecar says only stands in for it."""
    copy = source.copy
    stated = copy and ((copy.origin and copy.origin.token_hash) or copy.token_hash)
    theirs = summary.token_hashes or ([stated] if stated else [])
    if ours and theirs and ours not in theirs:
        raise PermanentError(
            f"the token does not match {source.location}: its fingerprint is {ours}, and the snapshot's is "
            f"{' or '.join(theirs)}. The server could not decrypt its certificates. Give the token from the "
            "time of the snapshot with --token-file, here and to the server, or pass --ignore-token. "
            "Nothing was changed"
        )


def _require_same_result_everywhere(snapshot: str, choices: RestoreOptions) -> None:
    """Members that start from different revisions or snapshots silently form a corrupt cluster."""
    if choices.moment and choices.moment.revision is None:
        raise UsageError(
            "every member needs the same point, and a time can differ between hosts", "use --at-revision"
        )
    if snapshot == LATEST:
        raise UsageError(
            "every member needs the same snapshot, and 'latest' can differ between hosts", "name one"
        )
    if choices.bump and not choices.bump_to:
        raise UsageError(
            "every member needs the same revision",
            f"pass --bump-to {revision_bump.revision_by_clock()} on each "
            "host, or leave out --name to make all the directories here",
        )
