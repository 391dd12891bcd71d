"""Point-in-time recovery: choose among the stores' journals, and go on to the next if one cannot be read.

`load_point` is the entry point, for moments and for plain snapshots alike. `journal_reader.py` reads a single
store's journal.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import structlog

from coordinator.config.repositories import StoreName
from coordinator.core.age import AgeKeys
from coordinator.core.errors import CoordinatorError, DamagedError
from coordinator.core.times import Moment, format_time_ms, from_milliseconds, now
from coordinator.journal.windows import Window, window_for
from coordinator.repository.asking import ask_each, unless_hung
from coordinator.repository.copies import Copy
from coordinator.repository.repository import Repository
from coordinator.restore import loading
from coordinator.restore.find import LATEST, find
from coordinator.restore.journal_reader import (
    JournalReader,
    open_readers,
    refuse_sqlite,
    skipping_damaged_segments,
)
from coordinator.restore.output_files import DraftFile
from coordinator.restore.sources import Stores

log = structlog.get_logger()

T = TypeVar("T")

# The stores are written at slightly different moments. Journals that differ by more are not equally good.
_TOLERANCE_MILLISECONDS = 60_000
_NEWEST = Moment()


async def load_point(
    snapshot: str,
    moment: Moment | None,
    stores: Stores,
    keys: AgeKeys,
    draft: DraftFile,
    on_progress: loading.OnProgress | None = None,
    before_reading: loading.BeforeReading | None = None,
    *,
    skip_hash_check: bool = False,
    before_older: loading.BeforeOlder | None = None,
    visitor: loading.Visitor | None = None,
) -> loading.LoadedSnapshot:
    """Write a snapshot into `draft`, with the journal applied up to `moment` if one is given.

    Either way the pages of the result are checked. `skip_hash_check` never applies to the journal's base,
    which is always a stored copy. `visitor` is used only without a `moment`.
    """
    if moment is None:
        sources = await find(snapshot, stores, skip_hash_check=skip_hash_check)
        return await loading.load_first_intact(
            sources,
            keys,
            draft,
            on_progress,
            pages=True,
            before_reading=before_reading,
            before_older=before_older,
            visitor=visitor,
        )
    journals = await Journals.open(stores, snapshot, by_time=moment.time is not None)
    return await journals.load(moment, keys, draft, on_progress, before_reading)


async def locate_point(
    snapshot: str, moment: Moment, stores: Stores, keys: AgeKeys
) -> tuple[JournalReader, Window, int]:
    """Return the best journal for `moment`, with the window and the revision of that. No snapshot is read."""
    journals = await Journals.open(stores, snapshot, by_time=moment.time is not None)
    (best, *_), _ = await journals.points(moment, keys)
    return best.journal, *await best.confirm(moment, keys)


@dataclass(frozen=True)
class _Point:
    """Where one store's journal has the moment that was asked for."""

    journal: JournalReader
    window: Window
    revision: int
    caveat: str = ""  # A warning for the case that this point is used.

    async def confirm(self, moment: Moment, keys: AgeKeys) -> tuple[Window, int]:
        """Return the window and the revision, and say which was chosen. The newest point may be refused."""
        if moment == _NEWEST:
            return await self.journal.locate(moment, keys)
        if self.caveat:
            log.warning(self.caveat, store=self.journal.shelf.name)
        if moment.time and moment.on_chosen:
            moment.on_chosen(self.revision, moment.time)
        return self.window, self.revision


@dataclass(frozen=True)
class Journals:
    """The journals of all stores that answer. Any one of them is enough."""

    readers: Sequence[JournalReader]

    @classmethod
    async def open(cls, stores: Stores, snapshot: str = LATEST, *, by_time: bool = False) -> "Journals":
        """List the stores. The arguments are those of `open_readers`."""
        return cls(await open_readers(stores, snapshot, despite_notes=True, by_time=by_time))

    @property
    def windows(self) -> list[Window]:
        """The windows of all stores."""
        return [window for reader in self.readers for window in reader.windows]

    @property
    def copies(self) -> Sequence[Copy]:
        """The copies of all stores."""
        return self.readers[0].copies if self.readers else ()

    async def points(self, moment: Moment, keys: AgeKeys) -> tuple[list[_Point], list[CoordinatorError]]:
        """Return the moment's place in each journal that has it, best first, and the others' errors.

        The best has the highest revision: a store that was behind gave the changes it caught up on a later
        time than they had. Raises if there is no place.
        """
        holding = {journal.shelf.repository: (journal, window) for journal, window in self._holding(moment)}

        async def locate(store: Repository) -> _Point:
            journal, window = holding[store]
            if moment.time is None:
                return _Point(journal, window, moment.revision or window.span.last)
            return _Point(journal, window, *await journal.revision_at(window, moment.time, keys))

        answers = await ask_each(holding, locate)
        if not answers.results:
            raise next(iter(answers.errors.values()))
        for name, error in answers.errors.items():
            _log_passing_over(name, error)
        points = sorted(answers.results.values(), key=lambda point: -point.revision)
        return points, list(answers.errors.values())

    async def load(
        self,
        moment: Moment,
        keys: AgeKeys,
        draft: DraftFile,
        on_progress: loading.OnProgress | None,
        before_reading: loading.BeforeReading | None,
    ) -> loading.LoadedSnapshot:
        """Write the cluster's state at `moment` into `draft`, from the first journal that can be replayed."""
        points, earlier = await self.points(moment, keys)
        errors: list[CoordinatorError] = []
        for point in points:
            window, revision = await point.confirm(moment, keys)
            _warn_if_behind(point.journal, revision, points[0].revision)
            loading_it = point.journal.load(window, revision, keys, draft, on_progress, before_reading)
            try:
                loaded = await _unless_hung(point.journal, loading_it, is_last=point is points[-1])
            except CoordinatorError as error:
                errors.append(error)
                if point is not points[-1]:
                    _log_passing_over(point.journal.shelf.name, error)
            else:
                return replace(loaded, passed_over=[*map(str, earlier + errors), *loaded.passed_over])
        self._mention_stale(moment, [point.journal for point in points])
        raise errors[0]

    async def read(self, until: Moment | None, read: Callable[[JournalReader], Awaitable[T]]) -> T:
        """Return `read(journal)` for the journal that reaches `until`, or the end, and covers the most time.

        Of journals of about the same length, the one with the newest changes comes first. If it fails, the
        next is tried. Damaged segments are left out only if no journal of about the same length is intact.
        """
        moment = until or _NEWEST
        holding = self._holding(moment)
        ends = {journal.shelf.name: window.span.last for journal, window in holding}
        journals = sorted((journal for journal, _ in holding), key=_length, reverse=True)
        longest = [j for j in journals if _length(j) >= _length(journals[0]) - _TOLERANCE_MILLISECONDS]
        longest.sort(key=lambda journal: -ends[journal.shelf.name])
        attempts = [(journal, read) for journal in longest if len(longest) > 1]
        attempts += [(journal, partial(skipping_damaged_segments, read=read)) for journal in journals]
        errors: list[CoordinatorError] = []
        unreadable: list[JournalReader] = []
        for journal, attempt in attempts:
            if any(journal is other for other in unreadable):
                continue
            try:
                result = await _unless_hung(
                    journal, attempt(journal), is_last=len(journals) - len(unreadable) == 1
                )
            except CoordinatorError as error:
                errors.append(error)
                if not isinstance(error, DamagedError):
                    unreadable.append(journal)
                if len(journals) > 1:
                    _log_passing_over(journal.shelf.name, error)
            else:
                if moment == _NEWEST:
                    _warn_if_behind(journal, ends[journal.shelf.name], max(ends.values()))
                return result
        self._mention_stale(moment, journals)
        raise errors[0]

    def _holding(self, moment: Moment) -> list[tuple[JournalReader, Window]]:
        """Return each journal that has the moment, with its window. Raises as `window_for` does.

        The choice is made among all stores' windows, so a revision that occurred twice is refused even if no
        single store has both. For the newest point, a journal that stopped well before another is left out,
        since using it would lose changes without being asked to.
        """
        if not self.windows:
            refuse_sqlite(self.copies)
        best = window_for(moment, self.windows, now())
        since = best.span.stretch.started  # A window that ended earlier may be of another history.
        if moment == _NEWEST:
            since = max(since, best.span.until - _TOLERANCE_MILLISECONDS)
            self._mention_unreachable(best)
        found = []
        for journal in self.readers:
            if any(window.holds(moment) for window in journal.windows):
                window = window_for(moment, journal.windows, now())
                same_cluster = window.span.stretch.etcd_id == best.span.stretch.etcd_id
                if window is best or (same_cluster and window.span.until >= since):
                    found.append((journal, window))
        return found

    def _mention_unreachable(self, newest: Window) -> None:
        """Warn of each other journal that goes on well beyond the `newest` window, but has no base there."""
        for journal in self.readers:
            is_later = journal.recorded_until > newest.span.until + _TOLERANCE_MILLISECONDS
            if is_later and not any(window is newest for window in journal.windows):
                log.warning(
                    "later changes are left out, since their journal has no snapshot to start from",
                    store=journal.shelf.name,
                    until=format_time_ms(from_milliseconds(journal.recorded_until)),
                )

    def _mention_stale(self, moment: Moment, tried: Sequence[JournalReader]) -> None:
        """After a failure to read the newest point, log how far each journal goes that was not tried."""
        if moment == _NEWEST:
            for journal in self.readers:
                if journal.windows and not any(journal is other for other in tried):
                    log.warning(
                        f"another journal ends earlier; '--store {journal.shelf.name}' uses it all the same",
                        ends=format_time_ms(journal.windows[-1].end),
                    )


def _length(journal: JournalReader) -> int:
    """Return the milliseconds that the journal's windows cover."""
    return sum(window.span.until - window.span.since for window in journal.windows)


async def _unless_hung(journal: JournalReader, work: Awaitable[T], *, is_last: bool) -> T:
    """Await the work, but give it up if the journal's store hangs and another can take its place."""
    return await (work if is_last else unless_hung(journal.shelf.repository, work))


def _warn_if_behind(journal: JournalReader, revision: int, best: int) -> None:
    if revision < best:
        log.warning(
            "this store's journal lacks the last changes",
            store=journal.shelf.name,
            revision=revision,
            instead_of=best,
        )


def _log_passing_over(store: StoreName, error: CoordinatorError) -> None:
    log.warning("passing over a store's journal", store=store, error=str(error))
