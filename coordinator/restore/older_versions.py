"""Looks for older versions of backups that are gone or damaged, so that an error can say how to read them.

It reads a versioned bucket's history, and `version_history.py` chooses the time to give to `--as-of`.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Collection, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, cast

import structlog

from coordinator.backends.backend import ObjectInfo
from coordinator.backends.errors import DeniedError
from coordinator.config.repositories import StoreName
from coordinator.config.s3 import S3Options
from coordinator.core import names
from coordinator.core.errors import (
    CoordinatorError,
    DamagedError,
    NotFoundError,
    TransientError,
    UsageError,
    WarningText,
)
from coordinator.core.threads import in_thread
from coordinator.core.times import Moment, format_time_ms, from_milliseconds, now
from coordinator.journal.segments import SEGMENT_PREFIX
from coordinator.journal.windows import NoJournalError, window_for, windows
from coordinator.repository.asking import ask_each, unless_hung
from coordinator.repository.copies import Copy, checked_time, sqlite_names
from coordinator.repository.kits import KitNote
from coordinator.repository.note_types import Removal, note_name
from coordinator.repository.objects import Sidecar, list_areas
from coordinator.repository.repository import Repository
from coordinator.repository.sidecars import MAX_SIDECAR_BYTES, decode_sidecar
from coordinator.restore import version_history
from coordinator.restore.find import LATEST, stores_at
from coordinator.restore.folders import other_folders
from coordinator.restore.sources import RestoreSource, Stores, time_of
from coordinator.restore.version_history import TICK, Changes, Lifetime, SegmentLifetime

if TYPE_CHECKING:
    from coordinator.backends.s3.backend import S3Backend

log = structlog.get_logger()

_SEARCH_SECONDS = 30
# A month of the journal leaves millions of versions. Beyond these limits they are not looked at.
_JOURNAL_SECONDS = 15
_MOST_SEGMENTS = 50_000
_STORED_WITHIN = timedelta(
    minutes=1
)  # A change is in a stored segment after this, unless the store was down.
_MOST_TRIES = 20  # Copies whose sidecars are looked at, and times at which the journal is.


@dataclass(frozen=True)
class OlderVersions:
    """A bucket's older versions, and the time at which what was looked for was intact."""

    text: str  # A clause that says what was found.
    time: datetime
    newest: datetime  # When the newest snapshot or change that they bring back was made.

    def remedy(self, command: str = "") -> str:
        """Return the advice to run `command` with `--as-of`, or without a command to add that flag."""
        flag = f"--as-of {format_time_ms(self.time)}"
        return f"run: {command} {flag}" if command else f"add {flag}"


async def older_versions(
    store: Repository, name: str | None = None, moment: Moment | None = None
) -> OlderVersions | None:
    """Find a time at which the store held the snapshot `name`, or else its newest lost one, intact.

    With a `moment`, find one at which the journal could restore that point. Returns None if there is no
    such time, if nothing was lost, or if the store cannot tell. It raises nothing.
    """
    with contextlib.suppress(CoordinatorError):
        return await _search(store, name, moment)
    return None


async def advice(
    snapshot: str,
    stores: Stores,
    command: str,
    moment: Moment | None = None,
    *,
    newer_than: datetime | None = None,
    if_denied: bool = False,
) -> WarningText | None:
    """Ask the stores for older versions of a command's SNAPSHOT, and return any advice for the user.

    The remedy is `command` with `--as-of`. Versions that bring back nothing `newer_than` that time are not
    mentioned. With `if_denied`, it also says so if the keys may not list versions.
    """
    name = None if snapshot == LATEST else snapshot.rpartition("/")[2]
    if name is not None and not names.is_snapshot_name(name):
        return None
    asked = stores_at(snapshot, stores) if "/" in snapshot else stores
    answers = await ask_each(asked.values(), lambda store: _search(store, name, moment), lambda _: False)
    found = [one for one in answers.results.values() if one and not (newer_than and one.newest <= newer_than)]
    if best := max(found, key=lambda one: one.newest, default=None):
        return WarningText(best.text, best.remedy(command))
    denied = (stores[store] for store, error in answers.errors.items() if isinstance(error, DeniedError))
    if if_denied and not time_of(stores) and (store := next(denied, None)):
        return WarningText(
            f"if the bucket of {store.location('')} is versioned, it may hold older versions",
            "to find out, use keys that have s3:ListBucketVersions and s3:GetObjectVersion",
        )
    return None


class NewerVersions:
    """Warns, once, if a bucket holds an intact version of a newer snapshot than `latest` arrives at."""

    def __init__(self, snapshot: str, stores: Stores, command: str) -> None:
        self._stores = stores if snapshot == LATEST else {}
        self._command = command
        self._has_asked = self._has_warned = False

    async def before_older(self, source: RestoreSource) -> None:
        """Ask at the first step back to an older snapshot, since trying all the others can take long."""
        if not self._has_asked:
            self._has_asked = True
            await self.mention(source)

    async def after_loading(self, source: RestoreSource, *, passed_over: bool) -> None:
        """Ask once `source` has loaded.

        Listing versions takes time. So all buckets are asked only if a copy was `passed_over`, and otherwise
        only those that list no copy.
        """
        await self.mention(source, None if passed_over else source.empty_stores)

    async def mention(self, source: RestoreSource, only: Collection[StoreName] | None = None) -> None:
        """Warn if the stores, or `only` these, hold a version that is newer than `source`."""
        asked = {name: store for name, store in self._stores.items() if only is None or name in only}
        if self._has_warned or not (asked and source.copy):
            return
        if found := await advice(LATEST, asked, self._command, newer_than=source.copy.created):
            self._has_warned = True
            log.warning(found)


@contextlib.asynccontextmanager
async def naming_older_versions(
    snapshot: str, stores: Stores, command: str, moment: Moment | None = None
) -> AsyncIterator[NewerVersions]:
    """Add the `advice` on a snapshot to an error of the block, and give the block a way to warn earlier.

    Any error gets it: the one that is raised may be that of a store that is down, while another was emptied.
    It keeps its class, unless it says that there is no journal and older versions show that there was one.
    That is a loss, and no mistake of the user's.

    If nothing was found in an empty folder, the error also names the folders that do hold snapshots.
    """
    try:
        yield NewerVersions(snapshot, stores, command)
    except CoordinatorError as error:
        if isinstance(error, TransientError) and sum(store.shared for store in stores.values()) < 2:
            raise
        cause, remedy, lost = error.cause, error.remedy, isinstance(error, NotFoundError | DamagedError)
        if time := time_of(stores):
            cause = f"as of {format_time_ms(time)}: {cause}"
        if isinstance(error, NotFoundError | NoJournalError) and (folders := await other_folders(stores)):
            remedy = f"{remedy}; {folders}" if remedy else folders
        if found := await advice(snapshot, stores, command, moment, if_denied=lost):
            cause, remedy = f"{WarningText(cause, remedy)}; {found.cause}", found.remedy
            if isinstance(error, NoJournalError):
                raise NotFoundError(cause, remedy) from error
        CoordinatorError.__init__(error, cause, remedy)
        raise


async def original_copy(store: Repository, one: Lifetime) -> Copy:
    """Describe a copy in a versioned bucket as it was first written, by that version of its sidecar."""
    backend, sidecar = cast("S3Backend", store.backend), None
    if version := one.sidecar:
        found = await backend.get(backend.metadata_key(one.name), MAX_SIDECAR_BYTES, version.id)
        sidecar = Sidecar(version.etag, decode_sidecar(found.content if found else b""))
    return store.objects.copy(one.name, ObjectInfo(one.copy.etag, one.copy.size, {}), sidecar)


async def _search(store: Repository, name: str | None, moment: Moment | None) -> OlderVersions | None:
    if not isinstance(store.backend.address, S3Options):
        return None
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_SEARCH_SECONDS):
            return await unless_hung(store, _Search(store).run(name, moment))
    return None


class _Search:
    """One search of a bucket's history."""

    def __init__(self, store: Repository) -> None:
        self._store = store
        self._backend = cast("S3Backend", store.backend)
        self._intro = f"{store.location('')} holds older versions"
        self._copies: dict[str, Copy] = {}

    async def run(self, name: str | None, moment: Moment | None) -> OlderVersions | None:
        backend = self._backend
        listed = await list_areas(backend, backend.versions_by_name)
        if not listed:
            return None
        sidecars = await backend.versions_by_name(backend.metadata_key(""), listed.__contains__)
        copies = await in_thread(version_history.lifetimes, listed, sidecars)
        named = [one for one in copies if name is None or _is_named(one.name, name)]
        gone = version_history.lost(copies) if name is None else [one for one in named if one.end]
        target = await self._first_sound(gone)
        if not (target or moment):
            return None
        segments = await self._segments()
        announcements = await backend.versions_by_name(backend.metadata_key(note_name(Removal, "")))
        kits = await backend.versions_by_name(backend.metadata_key(f"{names.NOTE_PREFIX}{KitNote.kind}"))
        changes = await in_thread(Changes.of, copies, segments or [], announcements, kits)
        if segments is None:
            return self._unchecked(target, changes, moment) if target else None
        found = self._describe(target, changes, changes.last_calm_time(target)) if target else None
        return await self._with_point(moment, named, segments, changes, found) if moment else found

    def _unchecked(self, copy: Lifetime, changes: Changes, moment: Moment | None) -> OlderVersions:
        """Choose a time without knowing when the journal was changed: the earliest that can serve."""
        time = changes.last_calm_time(copy) if moment else copy.since
        if moment and moment.time:
            time = min(time, moment.time + _STORED_WITHIN)
        found = self._describe(copy, changes, time)
        caveat = (
            "the journal has too many versions to search, so another time before that may restore more of it"
        )
        return replace(found, text=f"{found.text}; {caveat}")

    def _describe(self, copy: Lifetime, changes: Changes, time: datetime) -> OlderVersions:
        assert copy.end
        what = "deleted" if copy.end.deleted else "overwritten"
        text = f"{self._intro}: {copy.name} was {what} at {format_time_ms(copy.end.time)}"
        if changes.certain and changes.certain[0] <= time:
            text += f" (for older backups, use a time before {format_time_ms(changes.certain[0])})"
        return OlderVersions(text, time, checked_time(copy.name))

    async def _with_point(
        self,
        moment: Moment,
        copies: Sequence[Lifetime],
        segments: Sequence[SegmentLifetime],
        changes: Changes,
        usual: OlderVersions | None,
    ) -> OlderVersions | None:
        """Find a time at which intact segments and an intact base reached the point, unless they do now."""
        times = [*([usual.time] if usual else []), *changes.calm_times()[:_MOST_TRIES]]
        reaching = [one for one in segments if _reaches(one, moment)]
        # While the first segment with that point was new, no later event had touched its base.
        times += sorted(one.since for one in reaching)[:1] if moment != Moment() else []
        times += [one.end.time - TICK for one in copies[-_MOST_TRIES:] if one.end]
        best: OlderVersions | None = None
        present = await self._end_of_window(moment, copies, segments, None)
        for time in dict.fromkeys(times):
            end = await self._end_of_window(moment, copies, segments, time)
            if (
                end
                and (not present or (moment == Moment() and end > present))
                and (not best or end > best.newest)
            ):
                text = f"{self._intro}, with a journal that reaches {format_time_ms(end)}"
                best = OlderVersions(text, time, end)
                if moment != Moment():
                    break
        return best

    async def _end_of_window(
        self,
        moment: Moment,
        copies: Sequence[Lifetime],
        segments: Sequence[SegmentLifetime],
        time: datetime | None,
    ) -> datetime | None:
        """Return the end of the window of intact objects that held the point at `time`, or holds it now."""
        intact = [one.segment for one in segments if one.covers(time)]
        if not intact:
            return None
        began = from_milliseconds(min(segment.stretch.started for segment in intact))
        recent = (one for one in copies if one.since >= began.replace(microsecond=0))
        bases = [await self._copy(one) for one in recent if one.covers(time)]
        with contextlib.suppress(UsageError):
            return window_for(moment, await in_thread(windows, intact, bases), now()).end
        return None

    async def _first_sound(self, copies: Sequence[Lifetime]) -> Lifetime | None:
        """Return the first copy whose sidecar vouches for it, or else the first that has nothing against it.

        The first version that is left need not be a backup: the real one may have expired, or never existed.
        """
        unproven = None
        for one in copies[:_MOST_TRIES]:
            copy = await self._copy(one)
            if copy.origin and not copy.wrong_size:
                return one
            if not copy.origin and (one.sidecar is None or copy.metadata or one.sidecar.size <= len("null")):
                unproven = unproven or one
        return unproven

    async def _copy(self, one: Lifetime) -> Copy:
        if one.name not in self._copies:
            self._copies[one.name] = await original_copy(self._store, one)
        return self._copies[one.name]

    async def _segments(self) -> list[SegmentLifetime] | None:
        """Return the lifetimes of the journal's segments, or None if there are too many to list."""
        listed, prefix = {}, self._backend.metadata_key(SEGMENT_PREFIX)
        try:
            async with (
                asyncio.timeout(_JOURNAL_SECONDS),
                contextlib.aclosing(self._backend.versions(prefix)) as segments,
            ):
                async for label, versions in segments:
                    listed[label] = versions
                    if len(listed) > _MOST_SEGMENTS:
                        return None
        except TimeoutError:
            return None
        return await in_thread(version_history.segment_lifetimes, listed)


def _is_named(stored: str, name: str) -> bool:
    return names.snapshot_of(stored) in (
        names.snapshot_of(name),
        names.snapshot_of(names.with_zip_suffix(name)),
        *sqlite_names(name),
    )


def _reaches(one: SegmentLifetime, moment: Moment) -> bool:
    if moment.revision is not None:
        return one.segment.after <= moment.revision <= one.segment.last
    return moment.time is not None and moment.time <= from_milliseconds(one.segment.until)
