"""The owner of running rounds. A round belongs to the service, not to the request that started it."""

import asyncio
import contextlib
import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import datetime

import structlog

from coordinator.backup.models import (
    SCHEDULED_ROUND_PREFIX,
    CopyResult,
    Round,
    SaveRequest,
    new_round_id,
    scheduled_round_id,
)
from coordinator.backup.round_log import REMEMBERED_ROUNDS, RoundLog, RoundLogEntry
from coordinator.config.repositories import StoreName
from coordinator.core.errors import BusyError, NotFoundError, UnavailableError, UsageError
from coordinator.core.tasks import AbandonedError
from coordinator.core.times import now

log = structlog.get_logger()

MAX_RUNNING = 256  # Bounds requests that have not yet reached a member's own limit.
_STOPPING = "the coordinator is stopping; try again once it is back"

Run = Callable[[Round, SaveRequest, Callable[[], None]], Awaitable[None]]


@dataclass
class _Running:
    entry: RoundLogEntry
    decided: asyncio.Event = field(default_factory=asyncio.Event)
    local_part_ended: asyncio.Event = field(default_factory=asyncio.Event)
    answered: asyncio.Event = field(default_factory=asyncio.Event)  # Only its comparison may still run.
    refusal: Exception | None = None
    suspect_nodes: set[str] | None = None  # None until the members are compared.
    task: asyncio.Task[None] = field(init=False)


class Rounds:
    def __init__(
        self, run: Run, history: RoundLog, on_end: Callable[[Round], None], *, catalog: bool
    ) -> None:
        self.history = history
        self.accepting = True
        self._run = run
        self._on_end = on_end
        self._catalog = catalog
        self._running: dict[str, _Running] = {}
        for entry in history.entries.values():
            _end_comparison(entry.round)

    @property
    def running(self) -> int:
        return len(self._running)

    async def start(
        self, request: SaveRequest, *, key: str = "", tick: datetime | None = None, for_journal: bool = False
    ) -> Round:
        """Admit a round or raise. With a known `key`, the earlier round is the answer."""
        if request.round and request.round.startswith(SCHEDULED_ROUND_PREFIX):
            raise UsageError(
                f"round ids that start with {SCHEDULED_ROUND_PREFIX} are the schedule's", "use another"
            )
        key_hash = hashlib.sha256(key.encode(errors="replace")).hexdigest() if key else ""
        asked = request.model_dump_json(include={"name", "nodes"})
        entry = self._by_key(key_hash) if key else None
        if request.round and entry is None:  # A peer that asks again gets the same part.
            known = self._running.get(request.round)
            entry = known.entry if known else self.history.entries.get(request.round)
        if entry and entry.request != asked:
            raise UsageError(
                "this Idempotency-Key or round was used for a different request", "use a new one"
            )
        if entry is None:
            round_ = Round(
                id=scheduled_round_id(tick, for_journal=for_journal)
                if tick
                else request.round or new_round_id(now()),
                trigger="journal" if for_journal else "scheduled" if tick else "on-demand",
                catalog="pending" if self._catalog else "off",
                started=now().replace(microsecond=0),
            )
            entry = RoundLogEntry(round=round_, key_hash=key_hash, request=asked)
            self._launch(entry, request)
        if running := self._running.get(entry.round.id):
            await running.decided.wait()
            if running.refusal:
                raise running.refusal
        return entry.round

    async def get(self, round_id: str, wait: float | None = 0) -> Round:
        """The round, after waiting up to `wait` seconds for its end; None waits as long as it takes."""
        if running := self._running.get(round_id):
            await asyncio.wait([running.task], timeout=wait)
            return running.entry.round
        if entry := self.history.entries.get(round_id):
            return entry.round
        raise NotFoundError("no such round", f"the last {REMEMBERED_ROUNDS} that ended are remembered")

    async def reply(self, round_id: str, wait: float | None = 0) -> Round:
        """Like `get`, but a round that is still saving is given as soon as only its comparison is left."""
        if (running := self._running.get(round_id)) and not running.answered.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(running.answered.wait(), wait)
            return running.entry.round
        return await self.get(round_id, 0 if wait is None else wait)

    async def local_part(self, round_id: str) -> None:
        """Wait until a round's local copies are made, compared and marked. Its uploads may still run."""
        if running := self._running.get(round_id):
            await running.local_part_ended.wait()

    async def drain(self) -> None:
        """Refuse new rounds, and wait for the running ones. Cancelling this cancels none of them."""
        self.accepting = False
        if self._running:
            await asyncio.wait([running.task for running in self._running.values()])

    async def cancel(self) -> None:
        for running in self._running.values():
            running.task.cancel()
        await self.drain()

    def _end_local_part(self, round_: Round) -> None:
        self._running[round_.id].local_part_ended.set()

    async def _answer_early(self, round_: Round) -> None:
        """Give a round its status while its comparison goes on."""
        running = self._running[round_.id]
        round_.status, round_.progress = round_.outcome, []
        await self.history.add(running.entry)
        running.answered.set()

    def _by_key(self, key_hash: str) -> RoundLogEntry | None:
        entries = [*(running.entry for running in self._running.values()), *self.history.entries.values()]
        return next((entry for entry in entries if entry.key_hash == key_hash), None)

    def _launch(self, entry: RoundLogEntry, request: SaveRequest) -> None:
        if not self.accepting:
            raise UnavailableError(_STOPPING)
        if len(self._running) >= MAX_RUNNING and entry.round.trigger == "on-demand":
            raise BusyError(f"{MAX_RUNNING} rounds are running already", "try again when they are done")
        running = self._running[entry.round.id] = _Running(entry)
        running.task = asyncio.create_task(self._conduct(running, request))

    async def _conduct(self, running: _Running, request: SaveRequest) -> None:
        round_ = running.entry.round
        try:
            await self._run(round_, request, running.decided.set)
        except asyncio.CancelledError:
            if not running.decided.is_set():
                running.refusal = UnavailableError(_STOPPING)
            _fail_unreported(round_, str(AbandonedError()))
            raise
        except Exception as error:
            if running.decided.is_set():
                log.exception("unexpected error in a round", round=round_.id)
                _fail_unreported(round_, "unexpected error; the log has the details")
            else:
                running.refusal = error
        finally:
            _end_comparison(round_)
            round_.status, round_.progress = round_.outcome, []
            try:
                if running.decided.is_set():
                    log.info("round ended", round=round_.id, status=round_.status, catalog=round_.catalog)
                    self._on_end(round_)
                    await self.history.add(running.entry)
            finally:
                for event in (running.decided, running.local_part_ended, running.answered):
                    event.set()
                del self._running[round_.id]


def _end_comparison(round_: Round) -> None:
    if round_.comparison == "running":
        round_.comparison, round_.comparison_detail = "not-compared", "the round was cut short"


def _fail_unreported(round_: Round, error: str) -> None:
    """Or a round that was cut short would be judged by its finished copies alone, and pass."""
    reported = {(copy.node, copy.store) for copy in round_.snapshots}
    for member in round_.progress:
        stores: tuple[StoreName, ...] = ("local",) if member.uploaded is None else ("local", "s3")
        for store in stores:
            if (member.node, store) not in reported:
                log.error("snapshot failed", node=member.node, store=store, error=error)
                round_.snapshots.append(
                    CopyResult(
                        name="",
                        node=member.node,
                        store=store,
                        location="",
                        size=0,
                        created=round_.started,
                        error=error,
                    )
                )
