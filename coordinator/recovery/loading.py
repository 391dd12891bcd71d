"""Getting a checked, plain snapshot into a file, from the first source that is sound."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import structlog

from coordinator.model.drills import Depth, Drill
from coordinator.model.errors import CoordinatorError, DamagedError, NotFoundError
from coordinator.model.summary import Summary
from coordinator.recovery.outputs import Draft, writing_in
from coordinator.recovery.sources import Source
from coordinator.recovery.unpack import unpack
from coordinator.runtime.threads import in_own_thread, in_thread
from coordinator.snapfile.reader import Database
from coordinator.snapfile.survey import Visit, survey
from coordinator.stores.noted import record_drill

log = structlog.get_logger()

OnProgress = Callable[[Source, int], None]


class PagesDamagedError(DamagedError):
    """The hashes match, so the database was already broken when it was saved."""


@dataclass(frozen=True)
class Loaded:
    source: Source
    summary: Summary | None
    passed_over: list[str]  # Why each better source was not used.
    rolled_from: Summary | None = None  # The base, if the journal was applied to it.


async def load(
    source: Source, keys: Sequence[Any], draft: Draft, on_progress: OnProgress | None = None
) -> None:
    await in_thread(draft.clear)
    await unpack(source, keys, draft.write, (lambda size: on_progress(source, size)) if on_progress else None)


async def check_pages(draft: Draft, location: str, visit: Visit | None = None) -> Summary:
    stop = threading.Event()
    try:
        with writing_in(draft.directory):
            return await in_own_thread(
                lambda: survey(Database(draft.descriptor), stop, visit), interrupt=stop.set
            )
    except DamagedError as error:
        raise PagesDamagedError(f"{location} matches its checksum, but {error}") from None


async def load_first_sound(
    sources: Sequence[Source],
    keys: Sequence[Any],
    draft: Draft,
    on_progress: OnProgress | None,
    *,
    pages: bool,
) -> Loaded:
    """Only damage and absence lead on to the next source: any other error could hide the newest data."""
    problems: list[CoordinatorError] = []
    for source in sources:
        copy = source.copy
        if copy and copy.drill and copy.damaged:
            problems.append(DamagedError(copy.drill.detail or f"{source.location} is damaged"))
            log.warning("passing over a copy that a drill found damaged", location=source.location)
            continue
        try:
            await load(source, keys, draft, on_progress)
            summary = await check_pages(draft, source.location) if pages else None
            if copy and not copy.quorum:
                log.warning("this snapshot was saved without quorum, and may lack the last writes before it")
            return Loaded(source, summary, list(map(str, problems)))
        except (DamagedError, NotFoundError) as error:
            problems.append(error)
            if source is not sources[-1]:
                log.warning("passing over a copy that cannot be used", error=str(error))
            if isinstance(error, DamagedError):
                await _note_damage(source, error)
    more = f", and {len(problems) - 1} more cannot be used either" if len(problems) > 1 else ""
    raise type(problems[0])(f"{problems[0]}{more}; 'coordinator ls -o wide' shows the other copies")


def depth_of(error: DamagedError) -> Depth:
    return "pages" if isinstance(error, PagesDamagedError) else "checksum"


async def _note_damage(source: Source, error: DamagedError) -> None:
    if source.store and source.copy:
        drill = Drill(result="damaged", depth=depth_of(error), time=source.store.now(), detail=str(error))
        with contextlib.suppress(CoordinatorError):  # A key that may only read is enough to restore.
            await record_drill(source.store, source.copy.name, drill)
