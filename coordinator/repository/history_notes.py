"""Reads and writes the notes that mark where a history began."""

import contextlib
from collections.abc import Iterable

from coordinator.core.errors import CoordinatorError
from coordinator.repository.histories import HistoryStart
from coordinator.repository.repository import Repository


async def starts_in(store: Repository) -> list[HistoryStart]:
    return list((await store.notes.all(HistoryStart)).values())


async def history_starts(stores: Iterable[Repository]) -> list[HistoryStart]:
    """Those of the stores that answer."""
    starts = []
    for store in stores:
        with contextlib.suppress(CoordinatorError):
            starts += await starts_in(store)
    return starts
