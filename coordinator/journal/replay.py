"""Reads the journal's revisions back in order, and refuses frames that are from different histories."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from coordinator.core.errors import PermanentError
from coordinator.core.threads import consume_in_thread
from coordinator.datastores.revisions import Revision
from coordinator.journal.frames import UNKNOWN_DIGEST, Frame, digest_of
from coordinator.journal.segment_store import SegmentStore
from coordinator.journal.segments import Segment

T = TypeVar("T")


class Replay:
    """An iterable of the revisions above `after`, up to `last`. Iterating blocks.

    `keys` are the age identities that decrypt the frames. While it is iterated, `leases` collects each
    lease's granted seconds, and `digest_before` becomes the digest of revision `after`.
    """

    def __init__(self, frames: Iterator[Frame], after: int, last: int, keys: Sequence[Any]) -> None:
        self.leases: dict[int, int] = {}
        self.digest_before = UNKNOWN_DIGEST
        self._frames = frames
        self._after = after
        self._last = last
        self._keys = keys

    def __iter__(self) -> Iterator[Revision]:
        reached, digest = self._after, UNKNOWN_DIGEST
        for frame in self._frames:
            revisions, leases = frame.open(self._keys)
            repeated = reached - frame.span.after
            found = digest_of(revisions[repeated - 1].events) if repeated else frame.digest_before
            if reached == self._after:
                self.digest_before = found
            if UNKNOWN_DIGEST not in (digest, found) and digest != found:
                raise PermanentError(
                    f"the journal holds two histories at revision {reached}", "pick an earlier point"
                )
            self.leases |= leases
            yield from revisions[repeated : self._last - frame.span.after]
            reached, digest = frame.span.last, frame.digest_last


async def replay(
    store: SegmentStore,
    segments: Sequence[Segment],
    after: int,
    last: int,
    keys: Sequence[Any],
    consume: Callable[[Replay], T],
) -> T:
    """Run `consume` in a thread over the revisions above `after`, up to `last`."""
    async with contextlib.aclosing(store.frames(segments, after, last)) as frames:
        return await consume_in_thread(frames, lambda arriving: consume(Replay(arriving, after, last, keys)))
