"""Getting the cluster's state at a moment into a file: a snapshot, rolled on through the journal."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any

import structlog

from coordinator.config.repositories import StoreName
from coordinator.core.errors import CoordinatorError, DamagedError, NotFoundError, UsageError
from coordinator.core.times import (
    CLOCK_TOLERANCE,
    Moment,
    format_time_ms,
    from_milliseconds,
    now,
    to_milliseconds,
)
from coordinator.datastores.bbolt.edits import RollForward, UnfitBaseError
from coordinator.datastores.bbolt.reader import Database
from coordinator.journal.frames import UNKNOWN_DIGEST, digest_of
from coordinator.journal.segment_store import Replay, SegmentStore, replay
from coordinator.journal.windows import Window, revision_of, window_for, windows
from coordinator.repository.copies import Copy
from coordinator.repository.histories import Lineage, lineage
from coordinator.repository.notes import history_starts, list_with_notes
from coordinator.repository.ownership import Cluster
from coordinator.repository.repository import Repository
from coordinator.restore import loading
from coordinator.restore.find import LATEST, find
from coordinator.restore.latest import refuse_emptied, require_one_cluster, without_emptied
from coordinator.restore.output_files import DraftFile, writing_in
from coordinator.restore.sources import RestoreSource

log = structlog.get_logger()

_USUAL_LAG = timedelta(seconds=60)

BeforeReading = Callable[[RestoreSource], Awaitable[None]]


@dataclass(frozen=True)
class JournalReader:
    """The journal in the stores, as it is now."""

    stores: Mapping[StoreName, Repository]
    shelf: SegmentStore
    copies: Sequence[Copy]
    windows: Sequence[Window]
    recorded_until: int = 0  # Also where no snapshot leads.
    lineage: Lineage | None = None

    @classmethod
    async def open(
        cls,
        stores: Mapping[StoreName, Repository],
        snapshot: str = LATEST,
        *,
        despite_notes: bool = False,
        by_time: bool = False,
    ) -> "JournalReader":
        """With a `snapshot`, only what can be reached from it. Else it must all be of one cluster.

        With `despite_notes`, a copy that a note calls damaged is a base too, and is judged when it is read.
        With `by_time`, a cluster and those that it has replaced count as one, since a time tells them apart.
        """
        shelf = SegmentStore(stores.get("s3") or stores["local"])
        if snapshot == LATEST:
            copies = [copy for store in stores.values() for copy in await list_with_notes(store)]
        else:
            copies = [source.copy for source in await find(snapshot, stores) if source.copy and source.store]
            if not copies:
                raise UsageError(
                    f"{snapshot} is a file outside the stores, and the journal needs a stored copy",
                    "name the copy from another directory, or by its s3:// URL",
                )
        segments = await shelf.segments()
        found = windows(segments, copies, despite_notes=despite_notes)
        line = lineage(copies, now(), Cluster(), await history_starts(stores.values()))
        if found:
            bases = without_emptied([base for window in found for base in window.bases], line)
            if not (by_time and line and line.earlier and not line.others):
                require_one_cluster(bases)
        elif snapshot != LATEST:
            raise UsageError(
                f"the journal does not continue {snapshot}", "leave it out, and one that fits is picked"
            )
        return cls(
            stores, shelf, copies, found, max((segment.until for segment in segments), default=0), line
        )

    async def locate(self, moment: Moment, keys: Sequence[Any]) -> tuple[Window, int]:
        """The window and the revision that a moment stands for."""
        window = window_for(moment, self.windows, now())
        if moment.revision is not None:
            return window, moment.revision
        if moment.time is not None:
            return window, max(window.first_revision, await self._revision_at(window, moment.time, keys))
        refuse_emptied(self.lineage)
        log.info("the journal ends here", time=format_time_ms(window.end), revision=window.span.last)
        if self.recorded_until > window.span.until:
            log.warning(
                "later changes are left out, since a gap or a restore parts them from this snapshot",
                until=format_time_ms(from_milliseconds(self.recorded_until)),
            )
        if newer := self.taken_after(window.end):
            log.warning(
                "the journal stopped before this snapshot was taken, which 'latest' would use",
                name=newer.name,
            )
        return window, window.span.last

    def taken_after(self, time: datetime) -> Copy | None:
        """The newest sound snapshot, if it is clearly from after that time."""
        sound = (c for c in self.copies if c.trusted and c.created <= now() + CLOCK_TOLERANCE)
        newest = max(sound, key=lambda copy: copy.created, default=None)
        return newest if newest and newest.created > time + _USUAL_LAG else None

    async def around_damage(self) -> "JournalReader | None":
        """Without the segments that proved damaged, if a snapshot beyond them leads to the same end."""
        segments = [segment for segment in await self.shelf.segments() if segment not in self.shelf.damaged]
        rest = windows(segments, self.copies)
        met = any(not self.shelf.damaged.isdisjoint(window.segments) for window in self.windows)
        return replace(self, windows=rest) if met and rest and rest[-1].end >= self.windows[-1].end else None

    async def load(
        self,
        window: Window,
        revision: int,
        keys: Sequence[Any],
        draft: DraftFile,
        on_progress: loading.OnProgress | None,
        before_reading: BeforeReading | None = None,
    ) -> loading.LoadedSnapshot:
        """From the nearest base that proves sound and of the same history."""
        bases = [base for base in window.bases if revision_of(base) <= revision]
        problems: list[CoordinatorError] = []
        # One from after the journal's end comes last: the cluster may have been restored in between.
        bases.sort(key=lambda base: (base.created <= window.end, revision_of(base), base.store == "local"))
        damage: DamagedError | None = None
        for base in reversed(bases):
            if damage and revision_of(base) <= self._damage_ends(window, revision):
                continue
            source, roll = RestoreSource.of(base, self.stores[base.store]), RollForward(revision)
            try:
                if before_reading:
                    await before_reading(source)
                await loading.load(source, keys, draft, on_progress)
                saved = await loading.check_pages(draft, source.location, roll.visit)
            except (DamagedError, NotFoundError) as error:
                problems.append(error)
            else:
                try:
                    await self._roll(roll, window, revision, saved.revision, keys, draft)
                except UnfitBaseError as error:
                    problems.append(UnfitBaseError(f"{source.location} cannot be the base: {error}"))
                except DamagedError as error:
                    if not self._damage_ends(window, revision):
                        raise
                    problems.append(damage := error)  # A base that is still to be tried may lie beyond it.
                    continue
                else:
                    rolled = await loading.check_pages(draft, "the rolled snapshot")
                    return loading.LoadedSnapshot(source, rolled, list(map(str, problems)), saved)
            log.warning("passing over a base", error=str(problems[-1]))
        raise damage or problems[0]

    def _damage_ends(self, window: Window, revision: int) -> int:
        """The last revision in the segments that proved damaged on the way to `revision`, or 0."""
        met = (s for s in self.shelf.damaged if s.stretch == window.span.stretch and s.after < revision)
        return max((segment.last for segment in met), default=0)

    async def _roll(
        self,
        roll: RollForward,
        window: Window,
        revision: int,
        saved: int,
        keys: Sequence[Any],
        draft: DraftFile,
    ) -> None:
        def apply(revisions: Replay) -> None:
            with writing_in(draft.directory):
                database = Database(draft.descriptor)
                events = roll.events_at(database, window.span.after)
                roll.apply(database, saved, revisions, revisions.leases)
            # Of the revision that it starts after, the journal has only a digest.
            if events and revisions.digest_before not in (UNKNOWN_DIGEST, digest_of(events)):
                raise UnfitBaseError(
                    f"it differs from the journal at revision {window.span.after}, "
                    "so it is of another history"
                )

        await replay(
            self.shelf, window.segments, roll.compare_after(saved, window.span.after), revision, keys, apply
        )

    async def _revision_at(self, window: Window, time: datetime, keys: Sequence[Any]) -> int:
        wanted = to_milliseconds(time)
        passed = max((s.last for s in window.segments if s.until <= wanted), default=window.span.after)

        def search(revisions: Replay) -> int:
            for revision in revisions:
                if revision.seen > wanted:
                    seen = format_time_ms(from_milliseconds(revision.seen))
                    log.info("the first change that is left out", revision=revision.number, seen=seen)
                    return revision.number - 1
            return window.span.last

        return await replay(self.shelf, window.segments, passed, window.span.last, keys, search)


async def load_point(
    snapshot: str,
    moment: Moment | None,
    stores: Mapping[StoreName, Repository],
    keys: Sequence[Any],
    draft: DraftFile,
    on_progress: loading.OnProgress | None = None,
    before_reading: BeforeReading | None = None,
    *,
    skip_hash_check: bool = False,
) -> loading.LoadedSnapshot:
    """A snapshot as it is or, with a moment, the state then. Either way its pages are checked.

    `skip_hash_check` never applies to the journal's base, which is always a stored copy.
    """
    if moment is None:
        sources = await find(snapshot, stores, skip_hash_check=skip_hash_check)
        return await loading.load_first_intact(
            sources, keys, draft, on_progress, pages=True, before_reading=before_reading
        )
    journal = await JournalReader.open(stores, snapshot, despite_notes=True, by_time=moment.time is not None)
    return await journal.load(*await journal.locate(moment, keys), keys, draft, on_progress, before_reading)
