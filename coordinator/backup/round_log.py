"""Recent rounds, kept in the state directory so that their ids and idempotency keys outlive a restart."""

import contextlib
from collections import OrderedDict
from pathlib import Path

import structlog
from pydantic import BaseModel

from coordinator.backup.models import Round
from coordinator.core.disks import disk_at
from coordinator.core.errors import describe
from coordinator.core.files import write_file
from coordinator.core.threads import checkpoint

log = structlog.get_logger()

REMEMBERED_ROUNDS = 500


class RoundLogEntry(BaseModel):
    """A round, with the request and the idempotency key that started it."""

    version: int = 1
    round: Round
    key_hash: str = ""  # Of the Idempotency-Key.
    request: str = ""
    number: int = 0  # Keeps the order over a restart: times are whole seconds.


class RoundLog:
    """The most recent rounds that have ended, oldest first, with one file for each."""

    def __init__(self, directory: Path | None) -> None:
        """Without a directory, nothing is kept beyond this process."""
        self.entries: OrderedDict[str, RoundLogEntry] = OrderedDict()
        self._directory = directory

    async def load(self) -> None:
        """Read the rounds that earlier processes have kept."""
        known = await disk_at(self._directory.parent).run(_read, self._directory) if self._directory else []
        for entry in sorted(known, key=lambda entry: entry.number):
            self.entries[entry.round.id] = entry

    async def add(self, entry: RoundLogEntry) -> None:
        """Add or update a round, and drop the oldest beyond the limit. A failed write is only logged."""
        entry.number = max((known.number for known in self.entries.values()), default=0) + 1
        self.entries[entry.round.id] = entry
        self.entries.move_to_end(entry.round.id)
        excess = len(self.entries) - REMEMBERED_ROUNDS
        forgotten = [self.entries.popitem(last=False)[0] for _ in range(excess)]
        try:
            if self._directory:
                await disk_at(self._directory.parent).run_briefly(_write, self._directory, entry, forgotten)
        except OSError as error:
            log.warning("cannot keep the round's result in the state directory", error=describe(error))


def _read(directory: Path) -> list[RoundLogEntry]:
    entries = []
    for path in directory.glob("*.json"):
        checkpoint()
        with contextlib.suppress(OSError, ValueError):
            entries.append(RoundLogEntry.model_validate_json(path.read_bytes()))
    return entries


def _write(directory: Path, entry: RoundLogEntry, forgotten: list[str]) -> None:
    for round_id in forgotten:
        (directory / f"{round_id}.json").unlink(missing_ok=True)
    write_file(directory / f"{entry.round.id}.json", entry.model_dump_json().encode(), durable=False)
