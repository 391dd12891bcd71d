"""Finds how far a cluster's journal reaches, without listing all of a long one.

A merged journal has a few hundred segments, which come with the folder's listing. In an append-only store
nothing is merged, and 17,280 are added each day. There, only those since the newest good copy are listed.
"""

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta

from coordinator.backends.backend import Children
from coordinator.core.errors import PermanentError
from coordinator.core.times import to_milliseconds
from coordinator.journal.segments import SEGMENT_PREFIX, Segment, Timeline
from coordinator.journal.windows import could_start, revision_of
from coordinator.repository.copies import Copy
from coordinator.status.fleet.listing import PAST_ALL, Bucket, Folder

MOST_PAGES = 60
_SETTLED = timedelta(minutes=2)  # By then, the segment that holds a copy's revision has had a successor.


def listed_segments(folder: Folder) -> list[Segment]:
    """Return the segments that came with the folder's listing."""
    return _parsed(folder.metadata)


class JournalEnds:
    """Lists the ends of the journals in one folder, in at most `MOST_PAGES` requests."""

    def __init__(self, bucket: Bucket, folder: Folder) -> None:
        self._bucket, self._folder, self._pages = bucket, folder, 0

    async def segments(self, etcd_id: str, copies: Sequence[Copy]) -> list[Segment]:
        """Return enough segments of this etcd cluster to show the last point that `copies` can lead to."""
        found: list[Segment] = []
        cut: list[Timeline] = []
        after = ""
        while True:  # Each page either ends the listing or lets the rest of one timeline be skipped.
            segments, token = await self._page(f"v1.{etcd_id}-", after=after)
            found += segments
            if not (token and segments):
                break
            cut.append(max(segments, key=lambda segment: segment.label).stretch)
            after = f"v1.{cut[-1]}.{PAST_ALL}"
        for timeline in sorted(cut, reverse=True):
            if bases := [copy for copy in copies if could_start(copy, timeline, 0)]:
                end = await self._end(timeline, bases)
                if not end and timeline == max(segment.stretch for segment in found):
                    raise PermanentError("it does not reach the last two rounds")
                return found + end
        return found

    async def _end(self, timeline: Timeline, bases: Sequence[Copy]) -> list[Segment]:
        """List the segments from the newest round on or, unless they join it, from the round before."""
        settled = [copy for copy in bases if copy.created < self._folder.time - _SETTLED] or bases[:1]
        by_round = {copy.origin.round: copy for copy in settled if copy.origin}
        found: list[Segment] = []
        for base in list(by_round.values())[:-3:-1]:
            found = await self._since(timeline, base)
            if found and (first := min(found)).since <= to_milliseconds(base.created + _SETTLED):
                # The segment that holds the base's own revision sorts before the listed ones.
                return [replace(first, after=revision_of(base)), *found]
        return found

    async def _since(self, timeline: Timeline, base: Copy) -> list[Segment]:
        """List the segments from the base's revision on. Labels sort as text, so 1000 comes before 999."""
        found: list[Segment] = []
        revision = revision_of(base)
        while True:
            found += await self._same_length(timeline, revision)
            reached = max((segment.last for segment in found), default=0)
            if len(str(reached)) <= len(str(revision)):
                return found
            revision = reached

    async def _same_length(self, timeline: Timeline, revision: int) -> list[Segment]:
        """List the segments that follow `revision` or a higher one with as many digits."""
        found: list[Segment] = []
        token = ""
        while True:
            segments, token = await self._page(f"v1.{timeline}.", f"v1.{timeline}.{revision}", token)
            found += (later := [one for one in segments if len(str(one.after)) == len(str(revision))])
            if not (token and later):
                return found

    async def _page(self, start: str, after: str = "", token: str = "") -> tuple[list[Segment], str]:
        """List one page of the labels that begin with `start`, and sort after `after`."""
        self._pages += 1
        if self._pages > MOST_PAGES:
            raise PermanentError(f"its end is not within {MOST_PAGES} pages of a listing")
        prefix = self._folder.metadata_prefix + SEGMENT_PREFIX + start
        page = await self._bucket.page(prefix, after=after.removeprefix(start), token=token)
        named = {SEGMENT_PREFIX + start + rest: facts for rest, facts in page.objects.items()}
        return _parsed(named), page.token or ""


def _parsed(objects: Children) -> list[Segment]:
    parsed = (
        Segment.parse(name.removeprefix(SEGMENT_PREFIX), size)
        for name, (_, size) in objects.items()
        if name.startswith(SEGMENT_PREFIX)
    )
    return list(filter(None, parsed))
