"""Starts rounds and keeps track of them.

A round belongs to the service, not to the request that started it, so it goes on if the client hangs up.
"""

import asyncio
import contextlib
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import partial

import structlog

from coordinator.backup import models
from coordinator.backup.gate import Gatekeeper
from coordinator.backup.models import SCHEDULED_ROUND_PREFIX, CopyResult, Gate, Round, SaveRequest
from coordinator.backup.round_log import REMEMBERED_ROUNDS, RoundLog, RoundLogEntry
from coordinator.backup.rounds import LiveRound, RoundRunner
from coordinator.config.repositories import StoreName
from coordinator.core.errors import BusyError, NotFoundError, UnavailableError, UsageError
from coordinator.core.tasks import AbandonedError, wait_for_event
from coordinator.core.times import now
from coordinator.repository.copies import Copy

log = structlog.get_logger()

MAX_RUNNING = 256  # Bounds requests that have not yet reached a member's own limit.
_STOPPING = "the coordinator is stopping", "try again once it is back"


@dataclass
class RoundManager:
    """Starts rounds, owns their tasks, and answers questions about running and past ones."""

    runner: RoundRunner
    history: RoundLog
    observe: Callable[[Round], None]  # Gets each admitted round at its end.
    heartbeat: Callable[[Round, SaveRequest], None]  # Gets each round that was not cut short.

    def __post_init__(self) -> None:
        self.members, self.notes = self.runner.members, self.runner.notes
        self.accepting = True
        self.gatekeeper: Gatekeeper | None = None  # Set later, since it needs parts that need the rounds.
        self._running: dict[str, LiveRound] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        for entry in self.history.entries.values():
            _end_comparison(entry.round)
            entry.round.uploading = []

    @property
    def running(self) -> int:
        return len(self.running_ids)

    @property
    def running_ids(self) -> list[str]:
        """The ids of the rounds that have not ended, oldest first."""
        return [round_id for round_id, live in self._running.items() if not live.ended.is_set()]

    async def start(
        self, request: SaveRequest, *, key: str = "", tick: datetime | None = None, for_journal: bool = False
    ) -> Round:
        """Start a round and return it as soon as it is admitted, or raise why it is refused.

        A known idempotency `key` or round id returns the earlier round. `tick` makes it a scheduled round.
        """
        if request.round and request.round.startswith(SCHEDULED_ROUND_PREFIX):
            raise UsageError(
                f"round ids that start with {SCHEDULED_ROUND_PREFIX} are the schedule's", "use another"
            )
        key_hash = hashlib.sha256(key.encode(errors="replace")).hexdigest() if key else ""
        if request.has_gate and not self.gatekeeper:
            raise UsageError("this coordinator cannot verify or hold in a save", "use 'open_coordinator'")
        gate_fields = ("verify", "hold") if request.has_gate else ()  # Older entries have none.
        asked = request.model_dump_json(include={"name", "nodes", *gate_fields})
        entry = self._by_key(key_hash) if key else None
        if request.round and entry is None:  # A peer that asks again gets the same part.
            known = self._running.get(request.round)
            entry = known.entry if known else self.history.entries.get(request.round)
        if entry and entry.request != asked:
            raise UsageError(
                "this Idempotency-Key or round was used for a different request", "use a new one"
            )
        if entry is None:
            round_id = models.scheduled_round_id(tick, for_journal=for_journal) if tick else request.round
            round_ = Round(
                id=round_id or models.new_round_id(now()),
                trigger="journal" if for_journal else "scheduled" if tick else "on-demand",
                catalog="pending" if self.runner.outcomes.catalog else "off",
                comparison="running",
                started=now().replace(microsecond=0),
                gate=Gate(verify=request.verify, hold=request.hold) if request.has_gate else None,
            )
            entry = RoundLogEntry(round=round_, key_hash=key_hash, request=asked)
            self._launch(LiveRound(entry, request, self.history, self.runner.saver.stores))
        if live := self._running.get(entry.round.id):
            await live.admitted.wait()
            if live.refusal:
                raise live.refusal
        return entry.round

    async def get(self, round_id: str, wait: float | None = 0) -> Round:
        """Return a round after waiting up to `wait` seconds for its end. None waits as long as it takes."""
        if live := self._running.get(round_id):
            await wait_for_event(live.ended, wait)
            return live.round
        if entry := self.history.entries.get(round_id):
            return entry.round
        raise NotFoundError("no such round", f"the last {REMEMBERED_ROUNDS} that ended are remembered")

    async def reply(self, round_id: str, wait: float | None = 0) -> Round:
        """Return a round once its saves have their results, waiting up to `wait` seconds (None: no limit).

        Unlike `get`, this does not wait for a slow comparison of the members. If the results were already
        there when it is called, a numeric `wait` is spent on waiting for the comparison, and None returns at
        once.
        """
        if (live := self._running.get(round_id)) and not live.answered.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(live.answered.wait(), wait)
            return live.round
        return await self.get(round_id, 0 if wait is None else wait)

    async def local_part(self, round_id: str) -> None:
        """Wait until a round's local copies are stored, the members compared, and suspect copies marked.

        The round's uploads may still run. Returns at once if the round is not running.
        """
        if live := self._running.get(round_id):
            await live.local_part_ended.wait()

    async def store_part(self, round_id: str, store: StoreName) -> None:
        """Wait until each of a round's copies in one store is made or has failed, and is compared.

        The uploads to other stores may still run. Returns at once if the round is not running.
        """
        if live := self._running.get(round_id):
            await live.part_ended[store].wait()

    def is_saving(self, copy: Copy) -> bool:
        """Whether the round that made a copy is still running."""
        return bool(copy.origin and copy.origin.round in self._running)

    def doubts(self, copy: Copy) -> bool:
        """Whether a copy may be suspect, even if its store has no note that says so yet.

        True if its round is still running and has not compared the members yet, or if the copy is known to be
        suspect from a comparison or from its note.
        """
        live = self._running.get(copy.origin.round) if copy.origin else None
        if live and (live.suspects is None or copy.taken_from in live.suspects):
            return True
        return self.runner.outcomes.why_suspect(copy) is not None

    def abandon(self) -> None:
        """End the running saves and any later ones. They report their failure and leave nothing behind."""
        self.runner.saver.interrupter.fire()

    async def drain(self, *, optional_uploads: bool = True) -> None:
        """Refuse new rounds, and wait for the running ones. Cancelling this cancels none of them.

        With `optional_uploads`, wait also for the uploads that go on after their round has ended.
        """
        self.accepting = False
        for live in list(self._running.values()):
            await live.ended.wait()
        if self._tasks and optional_uploads:
            await asyncio.wait(list(self._tasks.values()))

    async def cancel(self) -> None:
        """Cancel the running rounds, and stop the background work on members and notes."""
        self.accepting = False
        for task in self._tasks.values():
            task.cancel()
        if self._tasks:
            await asyncio.wait(list(self._tasks.values()))
        await self.members.close()
        await self.notes.close()

    def _by_key(self, key_hash: str) -> RoundLogEntry | None:
        entries = [*(live.entry for live in self._running.values()), *self.history.entries.values()]
        return next((entry for entry in entries if entry.key_hash == key_hash), None)

    def _launch(self, live: LiveRound) -> None:
        if not self.accepting:
            raise UnavailableError(*_STOPPING)
        if len(self._running) >= MAX_RUNNING and live.round.trigger == "on-demand":
            raise BusyError(f"{MAX_RUNNING} rounds are running already", "try again when they are done")
        live.gatekeeper = self.gatekeeper
        self._running[live.round.id] = live
        self._tasks[live.round.id] = asyncio.create_task(self._run(live))

    async def _run(self, live: LiveRound) -> None:
        """Run a round. However it ends, give it a status and release all who wait for it."""
        round_ = live.round

        async def end_early() -> None:
            self.heartbeat(round_, live.request)
            await self._end(live)

        try:
            await self.runner.run(live, end_early)
            if not live.ended.is_set():
                self.heartbeat(round_, live.request)
        except asyncio.CancelledError:
            if not live.admitted.is_set():
                live.refusal = UnavailableError(*_STOPPING)
            self._fail_unreported(round_, str(AbandonedError()))
            raise
        except Exception as error:
            if live.admitted.is_set():
                log.exception("unexpected error in a round", round=round_.id)
                self._fail_unreported(round_, "unexpected error; the log has the details")
            else:
                live.refusal = error
        finally:
            try:
                await (self.history.add(live.entry) if live.ended.is_set() else self._end(live))
            finally:
                for event in live.part_ended.values():
                    event.set()
                del self._running[round_.id], self._tasks[round_.id]

    async def _end(self, live: LiveRound) -> None:
        """Give a round its status, record it, and release those who wait for its end."""
        round_ = live.round
        _end_comparison(round_)
        if (gate := round_.gate) and gate.status == "running":
            gate.status = "failed"
            gate.errors.append("the round was cut short before its copies were proven and held; save again")
        if gate and gate.errors:
            log.error("the round did not pass its gate", round=round_.id, error="; ".join(gate.errors))
        round_.status, round_.progress = round_.outcome, []
        try:
            if live.admitted.is_set():
                log.info("round ended", round=round_.id, status=round_.status, catalog=round_.catalog)
                self.observe(round_)
                await self.history.add(live.entry)
        finally:
            for event in (live.admitted, live.local_part_ended, live.answered, live.ended):
                event.set()

    def _fail_unreported(self, round_: Round, error: str) -> None:
        """Add a failed result with `error` for each member and store that has no result yet.

        Otherwise a round that was cut short would be judged by its finished copies alone, and look
        successful.
        """
        reported = {(copy.node, copy.store) for copy in round_.snapshots}
        failed = partial(CopyResult, name="", location="", size=0, created=round_.started, error=error)
        for member in round_.progress:
            for store, repository in self.runner.saver.stores.items():
                if (member.node, store) not in reported:
                    log.error("snapshot failed", node=member.node, store=store, error=error)
                    required = repository.config.required
                    round_.snapshots.append(failed(node=member.node, store=store, required=required))


def _end_comparison(round_: Round) -> None:
    if round_.comparison == "running":
        round_.comparison, round_.comparison_detail = "not-compared", "the round was cut short"
