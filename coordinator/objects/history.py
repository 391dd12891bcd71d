"""What the journal saw happen to objects."""

import hashlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any, Literal, TypeVar

import structlog

from coordinator.core.errors import DamagedError, PermanentError
from coordinator.core.threads import in_thread
from coordinator.core.times import Moment, format_time_ms, from_milliseconds, now, to_milliseconds
from coordinator.datastores.bbolt import mvcc
from coordinator.datastores.stored_objects import is_terminating
from coordinator.journal.segment_store import Replay, replay
from coordinator.journal.windows import Window, window_for, windows_before
from coordinator.objects.contents import Row, read_objects, row_of
from coordinator.objects.encryption_at_rest import AtRestDecryptor
from coordinator.objects.selection import Ref
from coordinator.objects.undelete_plan import When
from coordinator.restore.output_files import DraftFile
from coordinator.restore.point_in_time import JournalReader

log = structlog.get_logger()

T = TypeVar("T")


class ObjectChange(Row):
    time: datetime
    revision: int
    change: Literal["created", "changed", "deleting", "deleted"]
    size: int


@dataclass(frozen=True)
class ObjectVersion:
    key: bytes
    value: bytes

    @classmethod
    def of(cls, entry: Any) -> "ObjectVersion":
        return cls(entry.key, entry.value)


@dataclass
class ObjectDeletion:
    """An object's last deletion."""

    version: ObjectVersion | None  # From before its deletion began: finalizers and more go after that.
    began: When
    back: When | None = None  # When it was created again. Then `version` is the newest.


async def skipping_damaged_segments(
    journal: JournalReader, read: Callable[[JournalReader], Awaitable[T]]
) -> T:
    """A damaged segment from yesterday must not hide today's deletion."""
    while True:
        try:
            return await read(journal)
        except DamagedError as error:
            if (rest := await journal.around_damage()) is None:
                raise
            log.warning("changes from a damaged segment to the next snapshot are left out", error=str(error))
            journal = rest


async def changes(
    journal: JournalReader, wanted: Callable[[Ref], bool], until: Moment | None, keys: Sequence[Any]
) -> list[ObjectChange]:
    found: dict[tuple[Ref, int, str, bytes], ObjectChange] = {}

    def collect(revisions: Replay) -> None:
        for number, seen, events in revisions:
            for deleted, data in events:
                entry = mvcc.decode(data)
                if wanted(ref := Ref.of_key(entry.key)):
                    value = entry.value
                    live: Literal["created", "changed"] = "created" if entry.version == 1 else "changed"
                    change = ObjectChange(
                        **row_of(ref),
                        time=from_milliseconds(seen),
                        revision=number,
                        change="deleted" if deleted else "deleting" if is_terminating(value) else live,
                        size=len(value),
                    )
                    # Windows overlap where two instances each started one.
                    found.setdefault((ref, number, change.change, hashlib.sha256(data).digest()), change)

    for window, last in await _spans(journal, until, keys):
        await replay(journal.shelf, window.segments, window.span.after, last, keys, collect)
    return list(found.values())


async def deletions(
    journal: JournalReader,
    wanted: Callable[[Ref], bool],
    at_rest: AtRestDecryptor,
    keys: Sequence[Any],
    draft: DraftFile,
) -> dict[Ref, ObjectDeletion]:
    """The objects whose deletion the journal saw, or saw begin."""
    gone: dict[Ref, ObjectDeletion] = {}

    def is_leaving(version: ObjectVersion) -> bool:
        try:
            return is_terminating(at_rest.open(version.key, version.value))
        except PermanentError:
            return False

    def stands(ref: Ref, version: ObjectVersion, when: When) -> None:
        if known := gone.get(ref):
            known.version, known.back = version, known.back or when

    def follow(revisions: Replay, present: dict[Ref, ObjectVersion], leaving: set[Ref]) -> None:
        for number, seen, events in revisions:
            for deleted, data in events:
                entry = mvcc.decode(data)
                if not wanted(ref := Ref.of_key(entry.key)):
                    continue
                version = None if deleted else ObjectVersion.of(entry)
                if version and not is_leaving(version):
                    present[ref] = version
                    stands(ref, version, When(seen, number))
                    continue
                if ref not in leaving:
                    gone[ref] = ObjectDeletion(present.pop(ref, version), When(seen, number))
                (leaving.discard if deleted else leaving.add)(ref)

    def start_from(window: Window) -> tuple[dict[Ref, ObjectVersion], set[Ref]]:
        present, leaving = read_objects(draft, wanted, ObjectVersion.of), set()
        when = When(to_milliseconds(window.bases[0].created), window.first_revision)
        for ref, version in list(present.items()):
            if not is_leaving(version):
                stands(ref, version, when)
                continue
            leaving.add(ref)
            del present[ref]
            if ref not in gone or gone[ref].back:
                gone[ref] = ObjectDeletion(version, when)
        return present, leaving

    for window, last in await _spans(journal, None, keys):
        await journal.load(window, window.first_revision, keys, draft, None)
        present, leaving = await in_thread(start_from, window)
        following = partial(follow, present=present, leaving=leaving)
        await replay(journal.shelf, window.segments, window.first_revision, last, keys, following)
    log.info("the journal ends here", time=format_time_ms(window.end), revision=last)
    # The journal may end in the middle of a namespace's deletion, which takes all that is left in it.
    for ref, version in present.items():
        if Ref.of_namespace(ref.namespace) in leaving:
            gone[ref] = ObjectDeletion(version, When(to_milliseconds(window.end), last + 1))
    return gone


async def _spans(
    journal: JournalReader, until: Moment | None, keys: Sequence[Any]
) -> list[tuple[Window, int]]:
    """Each window, oldest first, with the last revision to read in it."""
    final, last = (
        await journal.locate(until, keys) if until else (window_for(Moment(), journal.windows, now()), 0)
    )
    earlier = windows_before(final, journal.windows, now())
    return [*((window, window.span.last) for window in earlier), (final, last or final.span.last)]
