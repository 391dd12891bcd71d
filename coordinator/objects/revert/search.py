"""Finds the earlier versions to which `revert` can go back, and the edits that were made since."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial

import structlog
from pydantic import BaseModel

from coordinator.core.errors import CoordinatorError, NotFoundError, PermanentError
from coordinator.core.threads import in_thread
from coordinator.core.times import Moment, from_milliseconds
from coordinator.journal.segment_store import Replay, replay
from coordinator.kube.documents import Document
from coordinator.objects.backed_up_cluster import KUBE_SYSTEM, BackedUpCluster
from coordinator.objects.contents import ObjectVersion, read_objects
from coordinator.objects.documents import document_of
from coordinator.objects.encryption_at_rest import AtRestDecryptor
from coordinator.objects.journal_events import events, windows_to_read
from coordinator.objects.managers import manager_of
from coordinator.objects.revert.kept_fields import changes_but_status, edited_fields
from coordinator.objects.scans import prefix_of
from coordinator.objects.selection import Ref, Selection, one_of_each
from coordinator.objects.source import ObjectSource, RecoveryPoint
from coordinator.restore.find import LATEST
from coordinator.restore.journal_reader import JournalReader
from coordinator.restore.older_versions import naming_older_versions
from coordinator.restore.point_in_time import Journals

log = structlog.get_logger()

# More than the last two, since a write that only added a new release's defaults looks like an edit.
_RECENT_VERSIONS = 5


class Edit(BaseModel):
    """A write that changed what `revert` can change. It has no time if only a snapshot shows it."""

    revision: int
    time: datetime | None = None
    manager: str = ""
    fields: list[str] = []


@dataclass
class Past:
    """What the backups hold of one object."""

    edits: list[Edit] = field(default_factory=list)  # Oldest first. The first is its oldest known version.
    # By an edit's revision: the object as it stood until the next edit. Only those that may be needed.
    versions: dict[int, ObjectVersion] = field(default_factory=dict)
    chosen: ObjectVersion | None = None  # The version at the point that the user named.
    uid: str = ""  # Of the newest version, if that could be read.
    # By the revision of a version that only a window's base snapshot has: the revision of that snapshot.
    bases: dict[int, int] = field(default_factory=dict)
    passed_over: list[str] | None = None  # If the write that --edit names is no edit: what it changed.

    @property
    def newest(self) -> ObjectVersion | None:
        return self.versions.get(self.edits[-1].revision) if self.edits else None

    def edit_of(self, version: ObjectVersion) -> Edit:
        """Return the edit that gave the version its contents, as far as the journal knows."""
        if not self.newest or version.revision > self.newest.revision:
            return Edit(revision=version.revision)
        earlier = (edit for edit in reversed(self.edits) if edit.revision <= version.revision)
        return next(earlier, Edit(revision=version.revision))

    def point_of(self, version: ObjectVersion) -> str:
        """Return the flag with which another command finds one of `versions`."""
        return f"--at-revision={self.bases.get(version.revision, version.revision)}"

    def around(self, revision: int) -> tuple[ObjectVersion, ObjectVersion]:
        """Return the versions before and after the edit at `revision`. Raises `NotFoundError`."""
        revisions = [edit.revision for edit in self.edits]
        if revision not in revisions[1:]:
            write = f"the write of revision {revision}"
            if revision in revisions:
                cause = f"{write} is its oldest known version, so there is none to go back to"
            elif self.passed_over:
                cause = f"{write} changed only {', '.join(self.passed_over)}, which a revert keeps"
            elif self.passed_over is not None:
                cause = f"{write} changed only the status or bookkeeping, which a revert keeps"
            else:
                cause = f"the journal has no edit of it to undo at revision {revision}"
            last = ", ".join(map(str, revisions[1:][-_RECENT_VERSIONS:]))
            remedy = f"its last edits are at {last}" if last else "it has no edit that a revert can undo"
            if self.passed_over:
                remedy = f"if you are sure, change that with 'kubectl edit'; {remedy}"
            raise NotFoundError(cause, remedy)
        return self.versions[revisions[revisions.index(revision) - 1]], self.versions[revision]


async def pasts_to_revert(
    source: ObjectSource,
    selection: Selection,
    point: RecoveryPoint | None,
    edit: int | None,
    at_rest: AtRestDecryptor,
    origin: BackedUpCluster,
) -> dict[Ref, Past]:
    """Return the past of each named object.

    With a `point`, its version there is `chosen`. So is that of the latest snapshot, if there is no journal.
    `edit` is the revision of an edit whose versions are needed. `at_rest` gets the keys of the recovery kits
    if it lacks one. `origin` learns which cluster the versions are from.
    """
    if edit:
        journal: Journals | None = await Journals.open(source.stores)
    else:
        journal = None if point else await source.current_journal()
    if journal:
        async with naming_older_versions(LATEST, source.stores, source.command, Moment()):
            pasts = await _follow(source, journal, selection.includes, edit, at_rest)
        if edit:
            source.warn_if_old(journal)
        origin.note_journal(journal)
        return {ref: pasts[ref] for ref in sorted(one_of_each(selection, set(pasts), "in the journal"))}
    versions = await source.objects_at(
        point or RecoveryPoint(), lambda ref: selection.includes(ref) or ref == KUBE_SYSTEM, ObjectVersion.of
    )
    origin.note_namespace(versions.get(KUBE_SYSTEM), at_rest)
    try:
        refs = one_of_each(selection, set(versions), "at that point")
    except NotFoundError as error:
        remedy = "take a point at which it existed; 'coordinator history' shows when it was created"
        raise NotFoundError(error.cause, source.advice_without_journal or remedy) from None
    await source.gains_keys(at_rest, (versions[ref] for ref in refs))
    pasts = await _edits_if_recorded(source, refs.__contains__, at_rest) if point else {}
    for ref in refs:
        pasts.setdefault(ref, Past()).chosen = versions[ref]
    return dict(sorted(pasts.items()))


async def _edits_if_recorded(
    source: ObjectSource, wanted: Callable[[Ref], bool], at_rest: AtRestDecryptor
) -> dict[Ref, Past]:
    """Follow the objects only to list their edits, which a revert to a given point can do without."""
    try:
        journal = await Journals.open(source.stores)
        return await _follow(source, journal, wanted, None, at_rest) if journal.windows else {}
    except CoordinatorError as error:
        log.warning("the journal cannot be read, so the plan does not list the edits", error=str(error))
        return {}


async def _follow(
    source: ObjectSource,
    journals: Journals,
    wanted: Callable[[Ref], bool],
    edit: int | None,
    at_rest: AtRestDecryptor,
) -> dict[Ref, Past]:
    keys = await source.config.keys()

    async def read(journal: JournalReader) -> dict[Ref, Past]:
        follower = _Follower(wanted, edit, at_rest)
        async with source.scratch_file() as draft:
            for window, last in await windows_to_read(journal, None, keys):
                # The version before an edit may be older than the journal.
                await journal.load(window, window.first_revision, keys, draft, None)
                base = await in_thread(lambda: read_objects(draft, wanted, ObjectVersion.of))
                await in_thread(follower.start_from, base, window.first_revision)
                following = partial(follower.follow, await in_thread(prefix_of, draft))
                await replay(journal.shelf, window.segments, window.first_revision, last, keys, following)
        return follower.pasts

    pasts = await journals.read(None, read)
    return await journals.read(None, read) if await source.gains_keys(at_rest) else pasts


class _Follower:
    """Sorts each object's writes into edits and the rest, and keeps the versions that a revert may need."""

    def __init__(self, wanted: Callable[[Ref], bool], edit: int | None, at_rest: AtRestDecryptor) -> None:
        self.pasts: dict[Ref, Past] = {}
        self._wanted, self._edit, self._at_rest = wanted, edit, at_rest
        self._documents: dict[Ref, Document | None] = {}  # Of the newest versions.

    def start_from(self, base: Mapping[Ref, ObjectVersion], revision: int) -> None:
        for ref, version in base.items():
            self._add(ref, version, None)
            self.pasts[ref].bases[version.revision] = revision

    def follow(self, prefix: bytes, revisions: Replay) -> None:
        for ref, entry, _, deleted, when in events(revisions, self._wanted, prefix):
            if not deleted:
                self._add(ref, ObjectVersion.of(entry), from_milliseconds(when.time))

    def _add(self, ref: Ref, version: ObjectVersion, time: datetime | None) -> None:
        past = self.pasts.setdefault(ref, Past())
        # A window starts before the last one's end if they overlap, or if a restore has undone those edits.
        while past.edits and past.edits[-1].revision > version.revision:
            past.versions.pop(past.edits.pop().revision, None)
            self._documents[ref] = self._document(past.newest or version) if past.edits else None
        old, new = self._documents.get(ref), self._document(version)
        edit = Edit(revision=version.revision, time=time)
        is_new = not past.edits or version.revision > past.edits[-1].revision
        if old and new:
            # Most writes change only the status, which this finds faster.
            changed = edited_fields(old, new) if changes_but_status(old, new) else []
            edit.fields, is_new = [one.path for one in changed], is_new and bool(changed)
            edit.manager = manager_of(old, new, changed) if changed else ""
            if version.revision == self._edit and not changed:
                past.passed_over = [one.path for one in changes_but_status(old, new)]
        if is_new:
            past.edits.append(edit)
            self._forget_versions(past)
        past.versions[past.edits[-1].revision], self._documents[ref] = version, new
        past.uid = new["metadata"].get("uid", "") if new else ""

    def _forget_versions(self, past: Past) -> None:
        if len(past.edits) > _RECENT_VERSIONS:
            oldest, following = (edit.revision for edit in past.edits[-_RECENT_VERSIONS - 1 :][:2])
            if self._edit not in (oldest, following):
                past.versions.pop(oldest, None)

    def _document(self, version: ObjectVersion) -> Document | None:
        try:
            return document_of(version, self._at_rest)
        except PermanentError:
            return None
