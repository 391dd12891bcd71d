"""Works out from a bucket's versions when its backups were last intact. No I/O.

This program never writes other bytes to a copy, or to the sidecar of one, so the first version of each is
the good one. It does rewrite notes, which are therefore ignored. It also deletes: pruning announces that
with a note, and the journal deletes the segments that it has merged.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from coordinator.backends.object_versions import Version, VersionsByName, version_at
from coordinator.core.times import from_milliseconds
from coordinator.journal.segments import Segment, Timeline
from coordinator.repository.copies import checked_time

TICK = timedelta(milliseconds=1)  # The finest step of any store's times.
_BURST = timedelta(seconds=60)  # Deletes that follow each other this closely are taken for one event.
_ANNOUNCED = timedelta(minutes=5)  # Pruning's deletes reach the store within this time of their note.


@dataclass(frozen=True)
class Change:
    """A write of other bytes to an object, or a delete."""

    time: datetime
    deleted: bool


@dataclass(frozen=True)
class _Period:
    since: datetime
    end: Change | None  # None if it lasts until now.

    def covers(self, time: datetime | None) -> bool:
        """Whether it includes `time`, or the present for None."""
        if time is None:
            return self.end is None
        return self.since <= time and (self.end is None or time < self.end.time)


@dataclass(frozen=True)
class Lifetime(_Period):
    """The last period in which a copy and its sidecar were as they had first been written."""

    name: str
    copy: Version
    sidecar: Version | None


@dataclass(frozen=True)
class SegmentLifetime(_Period):
    """The period in which a segment of the journal was as it had first been written."""

    segment: Segment


def lifetimes(copies: VersionsByName, sidecars: VersionsByName) -> list[Lifetime]:
    """Return the lifetime of each copy that can be read at some time, oldest snapshot first."""
    found = (_lifetime(name, versions, sidecars.get(name, ())) for name, versions in copies.items())
    return sorted(filter(None, found), key=lambda one: (checked_time(one.name), one.since))


def _lifetime(name: str, copies: Sequence[Version], sidecars: Sequence[Version]) -> Lifetime | None:
    if (copy := next((version for version in copies if version.size), None)) is None:
        return None
    # Ours is written before the copy, and k3s's after it. One that came after a change is not the first.
    changed = _first_change(copies, copy)
    later = (v for v in sidecars if v.time >= copy.time and not (changed and v.time >= changed.time))
    sidecar = version_at(sidecars, copy.time) or next((v for v in later if not v.deleted), None)
    wanted = [(copies, copy), *([(sidecars, sidecar)] if sidecar else [])]
    since: datetime | None = None
    last: Lifetime | None = None
    for time in sorted({version.time for versions, _ in wanted for version in versions}):
        states = [(version_at(versions, time), first) for versions, first in wanted]
        if all(state and state.etag == first.etag for state, first in states):
            since = since or time
        elif since:
            change = Change(time, deleted=any(state is None for state, _ in states))
            last = Lifetime(since, change, name, copy, sidecar)
            since = None
    return Lifetime(since, None, name, copy, sidecar) if since else last


def _first_change(versions: Sequence[Version], first: Version) -> Change | None:
    later = versions[versions.index(first) + 1 :]
    return next((Change(v.time, v.deleted) for v in later if v.deleted or v.etag != first.etag), None)


def segment_lifetimes(segments: VersionsByName) -> list[SegmentLifetime]:
    """Return the lifetime of each segment, given the versions by the segments' labels."""
    found = []
    for label, versions in segments.items():
        first = next((version for version in versions if not version.deleted), None)
        if first and (segment := Segment.parse(label, first.size)):
            put_back = not versions[-1].deleted and versions[-1].etag == first.etag
            end = None if put_back else _first_change(versions, first)
            found.append(SegmentLifetime(first.time, end, segment))
    return found


def lost(copies: Sequence[Lifetime]) -> list[Lifetime]:
    """Return the copies that are no longer intact, newest first, but for those that were merely pruned.

    A copy counts as pruned if it was deleted and a later one is intact.
    """
    newest = max((checked_time(one.name) for one in copies if not one.end), default=None)
    return [
        one
        for one in reversed(copies)
        if one.end and not (one.end.deleted and newest and checked_time(one.name) < newest)
    ]


@dataclass(frozen=True)
class Changes:
    """The times at which backups were overwritten or deleted, other than by pruning and merging."""

    certain: Sequence[datetime]  # This program and a lifecycle rule would not have made them.
    possible: Sequence[datetime]  # Deletes that may also be those of a lifecycle rule, k3s or expiry.

    @classmethod
    def of(
        cls,
        copies: Sequence[Lifetime],
        segments: Sequence[SegmentLifetime],
        announcements: VersionsByName,
        kits: VersionsByName | None = None,
    ) -> "Changes":
        """`announcements` are the versions of the notes that this program writes before it deletes copies.

        `kits` are those of the recovery kits' archives and notes, which a recovery needs as much as a copy.
        """
        certain, possible = [], []
        is_announced = announced(announcements)
        for end in filter(None, (copy.end for copy in copies)):
            if not end.deleted:
                certain.append(end.time)
            elif not is_announced(end.time):
                possible.append(end.time)
        for versions in (kits or {}).values():
            if change := _first_change(versions, versions[0]):
                possible.append(change.time)
        written = sorted(copy.since for copy in copies)
        for one in _unmerged(segments):
            assert one.end
            # An expired segment is older than some copy, which has taken over as the base.
            index = bisect.bisect_right(written, one.end.time)
            expired = index and from_milliseconds(one.segment.until) < written[index - 1]
            (possible if one.end.deleted and expired else certain).append(one.end.time)
        return cls(sorted(certain), sorted(possible))

    def last_calm_time(self, copy: Lifetime) -> datetime:
        """Return the last time at which a lost copy was intact, and the event that took it had not begun."""
        assert copy.end
        start = min([copy.end.time, *(time for time in self.certain if time > copy.since)])
        for time in reversed(self.possible):
            if copy.since < time < start and start - time <= _BURST:
                start = time
        return start - TICK

    def calm_times(self) -> list[datetime]:
        """Return the time just before each burst of changes, newest first."""
        times = sorted([*self.certain, *self.possible])
        starts = times[:1] + [time for before, time in itertools.pairwise(times) if time - before > _BURST]
        return [time - TICK for time in reversed(starts)]


def announced(announcements: VersionsByName) -> Callable[[datetime], bool]:
    """Return a test of whether this program was deleting copies at a time, given its notes' versions."""
    periods = sorted(_announced_periods(announcements))
    ends = list(itertools.accumulate((end for _, end in periods), max))  # Peers' periods may overlap.

    def covers(time: datetime) -> bool:
        index = bisect.bisect_right(periods, time, key=lambda period: period[0])
        return index > 0 and time <= ends[index - 1]

    return covers


def _announced_periods(announcements: VersionsByName) -> Iterator[tuple[datetime, datetime]]:
    for versions in announcements.values():
        for version, following in itertools.zip_longest(versions, versions[1:]):
            if not version.deleted:
                latest = version.time + _ANNOUNCED
                yield version.time, min(following.time, latest) if following else latest


def _unmerged(segments: Iterable[SegmentLifetime]) -> Iterator[SegmentLifetime]:
    """Yield the segments that were changed, but for those deleted while a larger one held their content."""
    timelines: dict[Timeline, list[SegmentLifetime]] = defaultdict(list)
    for one in segments:
        timelines[one.segment.stretch].append(one)
    for group in timelines.values():
        around: list[SegmentLifetime] = []  # Those that begin no later than the present one, and reach it.
        for one in sorted(group, key=lambda one: (one.segment.since, -one.segment.until, -one.segment.last)):
            around = [other for other in around if other.segment.until >= one.segment.until]
            end = one.end
            if end and not (end.deleted and any(_replaces(other, one, end.time) for other in around)):
                yield one
            around.append(one)


def _replaces(merged: SegmentLifetime, part: SegmentLifetime, time: datetime) -> bool:
    return (
        merged.covers(time)
        and merged.segment.after <= part.segment.after <= part.segment.last <= merged.segment.last
    )
