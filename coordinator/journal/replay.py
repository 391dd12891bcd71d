"""Reading revisions back in order, and refusing frames that do not follow from one another."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from coordinator.core.errors import PermanentError
from coordinator.core.threads import consume_in_thread
from coordinator.datastores.revisions import Revision
from coordinator.journal.frames import UNKNOWN, Frame, digest_of
from coordinator.journal.segment_store import SegmentStore
from coordinator.journal.segments import Segment

T = TypeVar("T")


class Replay:
    """Iterating blocks. `leases` grows as it goes, and `digest_before` is then that of revision `after`."""

    def __init__(self, frames: Iterator[Frame], after: int, last: int, keys: Sequence[Any]) -> None:
        self.leases: dict[int, int] = {}
        self.digest_before = UNKNOWN
        self._frames = frames
        self._after = after
        self._last = last
        self._keys = keys

    def __iter__(self) -> Iterator[Revision]:
        reached, digest = self._after, UNKNOWN
        for frame in self._frames:
            revisions, leases = frame.open(self._keys)
            repeated = reached - frame.span.after
            theirs = digest_of(revisions[repeated - 1].events) if repeated else frame.digest_before
            if reached == self._after:
                self.digest_before = theirs
            if UNKNOWN not in (digest, theirs) and digest != theirs:
                raise PermanentError(
                    f"the journal holds two histories at revision {reached}", "pick an earlier point"
                )
            self.leases |= leases
            yield from revisions[repeated : self._last - frame.span.after]
            reached, digest = frame.span.last, frame.digest_last


async def replay(
    shelf: SegmentStore,
    segments: Sequence[Segment],
    after: int,
    last: int,
    keys: Sequence[Any],
    consume: Callable[[Replay], T],
) -> T:
    """Run `consume` in a thread over the revisions above `after`, up to `last`."""
    async with contextlib.aclosing(shelf.frames(segments, after, last)) as frames:
        return await consume_in_thread(frames, lambda arriving: consume(Replay(arriving, after, last, keys)))
