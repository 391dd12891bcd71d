"""Keeps a range of the journal beyond journal-retention, while a recovery plan needs it.

A hold on the base snapshot alone would not do: the segments after it expire by their age.
"""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

from pydantic import AwareDatetime

from coordinator.journal.segments import Segment, Timeline
from coordinator.repository.note_types import Note
from coordinator.repository.repository import Repository


class JournalHold(Note):
    """Protects the segments of one timeline that hold any revision from `first` to `last`."""

    kind = "journal-hold"
    timeline: str = ""
    first: int = 0
    last: int = 0
    until: AwareDatetime = datetime.fromtimestamp(0, UTC)

    def covers(self, segment: Segment) -> bool:
        return (
            str(segment.stretch) == self.timeline
            and segment.after <= self.last
            and segment.last >= self.first
        )


async def hold_range(
    store: Repository, timeline: Timeline, first: int, last: int, duration: timedelta
) -> None:
    """Keep the segments that lead from revision `first` to `last` for `duration`."""
    until = (store.now() + duration).replace(microsecond=0)
    hold = JournalHold(timeline=str(timeline), first=first, last=last, until=until)
    await store.notes.put(f"{timeline}.{first}-{last}", hold)


async def without_held(store: Repository, segments: Iterable[Segment]) -> set[Segment]:
    """Return the segments that no hold protects, and delete the notes of holds that have ended."""
    unheld = set(segments)
    for label, hold in (await store.notes.all(JournalHold)).items() if unheld else ():
        if hold.until > store.now():
            unheld = {segment for segment in unheld if not hold.covers(segment)}
        else:
            await store.notes.delete(JournalHold, label)
    return unheld
