"""What a drill reports to the ledger and the notifications."""

from dataclasses import dataclass

from coordinator.config.repositories import StoreName
from coordinator.repository.copies import Copy
from coordinator.repository.note_types import Drill


@dataclass(frozen=True)
class EndedDrill:
    """One check of a copy, or of a store's journal, with its result."""

    store: StoreName
    copy: Copy | None  # None for the journal.
    drill: Drill
    trigger: str = "scheduled"  # Or "gate", for `save --verify`.
