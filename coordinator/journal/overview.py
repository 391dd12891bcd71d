"""What a store's journal can restore, and which snapshots it needs for that."""

from collections.abc import Sequence
from datetime import timedelta

from coordinator.core.times import Moment, from_milliseconds
from coordinator.journal.models import JOURNAL_DRILL_LABEL, JournalDrill, JournalReport
from coordinator.journal.segment_store import SegmentStore
from coordinator.journal.windows import needed_bases, window_for, windows, windows_to_keep
from coordinator.repository.copies import Copy
from coordinator.repository.repository import Repository

_NEW_BASE_LIFETIME = timedelta(minutes=5)


async def report_on(store: Repository, copies: Sequence[Copy]) -> JournalReport | None:
    """None if there is no journal. Only that store's copies count as bases, as after a disaster."""
    segments = await SegmentStore(store).segments()
    if not segments:
        return None
    found = windows(segments, [copy for copy in copies if copy.store == store.name])
    end = window_for(Moment(), found, store.now()).end if found else None
    return JournalReport(
        windows=[window.report() for window in found],
        lag_seconds=max(0, round((store.now() - end).total_seconds(), 3)) if end else None,
        drill=await store.notes.get(JournalDrill, JOURNAL_DRILL_LABEL),
    )


async def pinned_bases(store: Repository, copies: Sequence[Copy], retention: timedelta) -> dict[str, str]:
    """For retention: the reason to keep each, by its name."""
    segments, now = await SegmentStore(store).segments(), store.now()
    found = windows_to_keep(segments, copies)
    bases = [base for window in found for base in needed_bases(window, now, retention)]
    # A new base stays for a moment in any case: its first segment, or its upload, may still be on the way.
    recorded = from_milliseconds(max((segment.until for segment in segments), default=0))
    since = max(recorded - timedelta(seconds=1), now - min(retention, _NEW_BASE_LIFETIME))
    bases += [
        copy for copy in copies if copy.origin and copy.origin.is_journal_base and copy.created >= since
    ]
    return {base.name: "the journal starts from it" for base in bases}
