"""Rounds that compare the members beside their saves, and mark the copies that are suspect."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping

import structlog

from coordinator.backup.members.comparison import Comparison
from coordinator.backup.members.monitor import MemberMonitor
from coordinator.backup.members.survey import STREAM_WAIT_SECONDS
from coordinator.backup.members.suspect_notes import SuspectNotes
from coordinator.backup.models import CopyResult, Round, SaveRequest
from coordinator.backup.outcomes import Outcomes
from coordinator.backup.round_log import RoundLog
from coordinator.backup.round_manager import Rounds
from coordinator.backup.rounds import RoundRunner, RoundState
from coordinator.config.repositories import StoreName
from coordinator.core.errors import CoordinatorError, describe
from coordinator.core.tasks import AbandonedError, Interrupter, task_group
from coordinator.datastores.etcd.members import SMALL_DATABASE
from coordinator.repository.copies import Copy
from coordinator.repository.note_types import Suspicion

log = structlog.get_logger()

REPLY_WAIT_SECONDS = 4.0  # For the comparison of a small database. Nobody waits for that of a large one.


class ComparedRounds(Rounds):
    def __init__(
        self,
        runner: RoundRunner,
        members: MemberMonitor,
        notes: SuspectNotes,
        outcomes: Outcomes,
        interrupter: Interrupter,
        history: RoundLog,
        *,
        on_end: Callable[[Round], None],
        on_compared: Callable[[Round, SaveRequest], None],
    ) -> None:
        super().__init__(self._save_and_compare, history, on_end, catalog=outcomes.catalog is not None)
        self.members = members
        self.notes = notes
        self._runner = runner
        self._outcomes = outcomes
        self._interrupter = interrupter
        self._on_compared = on_compared

    def doubts(self, copy: Copy) -> bool:
        """Whether a listed copy awaits its comparison, or is suspect although its note may be unwritten."""
        running = self._running.get(copy.origin.round) if copy.origin else None
        if running and (running.suspect_nodes is None or copy.taken_from in running.suspect_nodes):
            return True
        return self._outcomes.why_suspect(copy) is not None

    async def cancel(self) -> None:
        await super().cancel()
        await self.members.close()
        await self.notes.close()

    async def _save_and_compare(
        self, round_: Round, request: SaveRequest, on_admitted: Callable[[], None]
    ) -> None:
        state, answered = RoundState(), asyncio.Event()
        round_.comparison = "running"
        async with task_group() as group:
            judging = group.create_task(self._judge(round_, state, answered))
            await self._runner.run(round_, request, on_admitted, state)
            if round_.trigger == "on-demand":  # Other rounds are followed by retention, which must wait.
                await asyncio.wait([judging], timeout=REPLY_WAIT_SECONDS if _is_small(round_) else 0)
                if not judging.done():
                    await self._show_known_suspects(round_, state)
                    if not judging.done():
                        await self._answer_early(round_)
            answered.set()
        self._on_compared(round_, request)

    async def _show_known_suspects(self, round_: Round, state: RoundState) -> None:
        """For a reply that does not wait for the comparison. A member is suspect until one clears it."""
        if state.roster and round_.comparison == "running" and not round_.comparison_detail:
            known = await self.members.known_suspects(state.roster)
            for copy in round_.snapshots:
                if not copy.error:
                    copy.suspect = copy.suspect or known.get(copy.node)

    async def _judge(self, round_: Round, state: RoundState, answered: asyncio.Event) -> None:
        await state.stored_locally.wait()
        if not _has_copy(round_):
            self._end_local_part(round_)
            await state.ended.wait()
        elif round_.trigger == "on-demand" and not _is_small(round_):  # Hashing would slow its reply.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(answered.wait(), STREAM_WAIT_SECONDS)
        comparison, suspects = await self._compare(round_, state)
        round_.comparison_detail = comparison.summary
        self._running[round_.id].suspect_nodes = set(suspects)
        judged: set[tuple[str, StoreName]] = set()
        while True:  # Uploads and peers may end long after the comparison.
            last = state.ended.is_set()
            state.changed.clear()
            copies = [copy for copy in round_.snapshots if (copy.node, copy.store) not in judged]
            judged |= {(copy.node, copy.store) for copy in copies}
            await self._mark(round_, state, copies, suspects)
            if last:
                break
            await state.changed.wait()
        round_.comparison = comparison.result

    async def _compare(self, round_: Round, state: RoundState) -> tuple[Comparison, dict[str, str]]:
        if not (state.roster and _has_copy(round_)):
            return Comparison(), state.doubts  # An upload that seemed to fail may have made a copy.
        try:
            async with self._interrupter.scope():
                return await self.members.judge(state.roster, state.doubts)
        except Exception as error:  # The saves must outlive a bug in the comparison.
            expected = isinstance(error, AbandonedError)
            log.warning("the members were not compared", error=describe(error), exc_info=not expected)
            left_out = dict.fromkeys(state.roster.members, describe(error))
            known = await self.members.known_suspects(state.roster)
            return Comparison(left_out=left_out), state.doubts | known

    async def _mark(
        self, round_: Round, state: RoundState, copies: list[CopyResult], suspects: Mapping[str, str]
    ) -> None:
        stores: set[StoreName] = set()
        for copy in copies:
            own = any(copy is other for other in state.own_copies)
            reason = suspects.get(copy.node) or (copy.suspect if own else None)  # The reply has said so.
            if reason and not copy.error:
                copy.suspect = copy.suspect or reason
            # A failed upload gets its note too, since a late upload may have made the copy by now.
            doubt = state.doubts.get(copy.node)
            if (said := reason or doubt) and copy.name and (copy.store == "s3" or (own and not copy.error)):
                note = Suspicion(reason=said, round=round_.id, cleared=not reason)
                self.notes.add(copy.store, copy.name, note)
                stores.add(copy.store)
            if own and not copy.error:
                self._outcomes.confirm(copy)
        await self._flush("local")
        self._end_local_part(round_)
        if "s3" in stores or any(copy.store == "s3" and not copy.error for copy in copies):
            await self._flush("s3")
        for copy in copies:  # The record of a cleared copy may have been written before its note.
            stored = state.copies_in_doubt.get((copy.node, copy.store))
            if stored and not copy.suspect and self._outcomes.catalog:
                self._outcomes.catalog.stored(stored)

    async def _flush(self, store: StoreName) -> None:
        try:
            async with self._interrupter.scope() if store == "s3" else contextlib.nullcontext():
                await self.notes.flush(store)
        except (CoordinatorError, AbandonedError) as error:
            log.error("the result of a comparison is not noted yet; that will be retried", error=str(error))


def _has_copy(round_: Round) -> bool:
    return any(not copy.error for copy in round_.snapshots)


def _is_small(round_: Round) -> bool:
    sizes = [*(member.total for member in round_.progress), *(copy.size for copy in round_.snapshots)]
    return max(sizes, default=0) <= SMALL_DATABASE
