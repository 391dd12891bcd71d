"""What a store's journal can restore, and which snapshots it needs for that."""

from collections.abc import Sequence
from datetime import timedelta

from coordinator.journal.shelf import Shelf
from coordinator.model.copies import Copy
from coordinator.model.journal_status import JOURNAL_DRILL_LABEL, JournalDrill, JournalReport
from coordinator.model.moments import Moment
from coordinator.model.windows import needed_bases, window_for, windows
from coordinator.stores.base import Store


async def report_on(store: Store, copies: Sequence[Copy]) -> JournalReport | None:
    """None if there is no journal. Only that store's copies count as bases, as after a disaster."""
    segments = await Shelf(store).segments()
    if not segments:
        return None
    found = windows(segments, [copy for copy in copies if copy.store == store.kind])
    end = window_for(Moment(), found, store.now()).end if found else None
    return JournalReport(
        windows=[window.report() for window in found],
        lag_seconds=max(0, round((store.now() - end).total_seconds(), 3)) if end else None,
        drill=await store.notes.get(JournalDrill, JOURNAL_DRILL_LABEL),
    )


async def pinned_bases(store: Store, copies: Sequence[Copy], retention: timedelta) -> dict[str, str]:
    """For retention: the reason to keep each, by its name."""
    found = windows(await Shelf(store).segments(), copies)
    bases = (base for window in found for base in needed_bases(window, store.now(), retention))
    return {base.name: "the journal starts from it" for base in bases}
