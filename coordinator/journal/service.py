"""The journal in `serve`: who writes it, the snapshots that it starts from, and keeping it small."""

import asyncio
import contextlib
import time
from functools import partial

import structlog

from coordinator.api.peers import Peers
from coordinator.app.coordinator import Coordinator
from coordinator.app.maintenance import reported
from coordinator.backup.members.roster import Roster
from coordinator.backup.models import SaveRequest
from coordinator.config.values import parse_recipient
from coordinator.core.errors import CoordinatorError, PermanentError, TransientError, describe
from coordinator.core.tasks import background, repeat
from coordinator.core.times import now, to_milliseconds
from coordinator.datastores.etcd.members import Membership
from coordinator.journal.models import Writing
from coordinator.journal.recorder import Recorder
from coordinator.journal.segment_store import SegmentStore
from coordinator.journal.segments import Timeline, merges, runs, short_uid
from coordinator.journal.windows import could_start, expired_segments, windows, windows_to_keep
from coordinator.journal.write_buffer import WriteBuffer
from coordinator.repository.copies import Copy
from coordinator.repository.notes import list_with_notes

log = structlog.get_logger()

ELECTION_SECONDS = 2.0
_ROSTER_SECONDS = 60.0
_LAST_FLUSH_SECONDS = 5.0


class JournalService:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._settings = coordinator.settings
        self._metrics = coordinator.metrics
        self._timeouts = coordinator.timeouts
        self._roster: tuple[float, Roster] | None = None
        self._new_stretch = asyncio.Event()
        self._base_error = ""
        self._last_base: tuple[Timeline, float] | None = None

    async def run(self) -> None:
        try:
            while True:
                self._coordinator.journal_state = lambda: Writing(state="standby")
                self._metrics.follow_journal(None)
                while not await self._is_our_turn():
                    await asyncio.sleep(ELECTION_SECONDS)
                await self._write_during_our_turn()
        except Exception as error:
            # Until the restart, so that the status says so and another instance takes over.
            crashed = Writing(state="failing", error=f"it crashed: {describe(error)}")
            self._coordinator.journal_state = lambda: crashed
            raise

    async def _write_during_our_turn(self) -> None:
        coordinator, interval = self._coordinator, self._settings.journal_interval.total_seconds()
        shelf = SegmentStore(coordinator.storage.journal_store)
        recipients = (
            [parse_recipient(text) for text in self._settings.encrypt_to] if shelf.store.place else []
        )
        outbox = WriteBuffer(shelf, recipients, interval, self._timeouts)
        recorder = Recorder(coordinator.etcd, shelf, outbox, interval, self._uid, self._new_stretch.set)

        def state() -> Writing:
            error = outbox.error or recorder.error or self._base_error
            return Writing(state="failing" if error else "writing", error=error)

        began = time.time()
        coordinator.journal_state = state
        self._metrics.follow_journal(
            lambda: (time.time() - (recorder.safe_until / 1000 or began), outbox.waiting_bytes)
        )
        log.info("this instance writes the journal", store=shelf.store.name)
        base = reported(coordinator.jobs, "journal-base", partial(self._ensure_base, shelf, recorder))
        tidy = reported(coordinator.jobs, "journal-tidy", partial(self._tidy, shelf, recorder))
        bases = repeat(base, self._timeouts.journal_maintenance, self._new_stretch, self._timeouts)
        trims = repeat(tidy, self._timeouts.journal_maintenance, timeouts=self._timeouts)
        try:
            async with background(recorder.run(), outbox.run(), bases, trims):
                while await self._is_our_turn():
                    await asyncio.sleep(ELECTION_SECONDS)
            log.info("another instance takes the journal over")
        finally:
            for job in ("journal-base", "journal-tidy"):  # They no longer run here.
                coordinator.jobs.succeeded(job)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(outbox.flush(), _LAST_FLUSH_SECONDS)

    async def _is_our_turn(self) -> bool:
        """It falls to the first instance, by member id, that is able. Two at once for a while do no harm."""
        roster = await self._recent_roster()  # In either scope, since a stretch needs the cluster's UID.
        if not self._coordinator.rosters.per_node:
            return True
        if roster.own is None:
            return False
        ahead = [member for member in roster.members.values() if member.id < roster.members[roster.own].id]
        return not any(await asyncio.gather(*map(Peers(self._settings).can_write_journal, ahead)))

    async def _recent_roster(self) -> Roster:
        rosters = self._coordinator.rosters
        if self._roster:
            asked, roster = self._roster
            if not rosters.per_node or (roster.members and time.monotonic() - asked <= _ROSTER_SECONDS):
                return roster
        self._roster = time.monotonic(), await rosters.current()
        return self._roster[1]

    def _uid(self) -> str:
        return self._coordinator.rosters.last_seen().cluster.uid

    async def _ensure_base(self, shelf: SegmentStore, recorder: Recorder) -> bool:
        """A stretch needs a snapshot at its start, and newer ones so that its start can be let go."""
        if (tip := recorder.tip) is None:
            return False
        after = 0
        with contextlib.suppress(CoordinatorError):
            if pieces := runs(
                segment for segment in await shelf.segments() if segment.stretch == tip.stretch
            ):
                after = pieces[-1][0].after
        # A base is compared at its last change, so that must lie beyond the damage.
        beyond = (
            s.last + 1 for s in shelf.damaged if s.stretch == tip.stretch and s.after < s.last < tip.revision
        )
        after = max([after, *beyond])
        copies, errors = await self._coordinator.storage.copies()
        if not (errors or self._coordinator.late.pending_uploads):  # A local copy is lost with its node.
            copies = _copies_in(shelf, copies)
        recent = now() - self._settings.journal_retention / 2
        if any(could_start(copy, tip.stretch, after) and copy.created >= recent for copy in copies):
            self._base_error = ""
            return True
        if (
            self._last_base
            and self._last_base[0] == tip.stretch
            and time.monotonic() - self._last_base[1] < self._timeouts.journal_base_retry
        ):
            return False
        self._last_base = tip.stretch, time.monotonic()
        try:
            await self._save_base()
        except CoordinatorError as error:
            self._base_error = f"it has no snapshot to start from: {error}"
            raise TransientError(self._base_error) from None
        self._base_error = ""
        with contextlib.suppress(CoordinatorError):
            segments = await shelf.segments()
            copies, _ = await self._coordinator.storage.copies()
            self._metrics.observe_windows(windows(segments, _copies_in(shelf, copies)))
        return True

    async def _save_base(self) -> None:
        coordinator = self._coordinator
        await self._require_quorum()
        await self._require_trust()
        request = SaveRequest(name=self._settings.etcd_snapshot_name)
        started = await coordinator.rounds.start(request, tick=now(), for_journal=True)
        round_ = await coordinator.rounds.get(started.id, wait=None)
        if not round_.protected_stores:
            raise PermanentError(
                next(filter(None, (c.error or c.suspect for c in round_.snapshots)), "there is no quorum")
            )
        await coordinator.keeper.apply_retention(round_)

    async def _require_quorum(self) -> None:
        """A copy without it is no base and is followed by no pruning, so each retry would add to the pile."""
        etcd, roster = self._coordinator.etcd, await self._coordinator.rosters.current()
        if not (roster.own and isinstance(roster.membership, Membership)):
            await etcd.member_with_quorum()
        elif not (await etcd.prepare(roster.members[roster.own], roster.membership)).quorum:
            raise TransientError(f"the member on {roster.own} has no quorum")

    async def _require_trust(self) -> None:
        """A suspect copy is no base either. It is kept, so each retry would add to the pile."""
        roster = await self._coordinator.rosters.current()
        suspects = await self._coordinator.rounds.members.known_suspects(roster)
        nodes = [roster.own] if roster.own else list(roster.members)
        if nodes and all(node in suspects for node in nodes):
            raise TransientError(f"its snapshot would be suspect, because {suspects[nodes[0]]}")

    async def _tidy(self, shelf: SegmentStore, recorder: Recorder) -> bool:
        if (tip := recorder.tip) is None:
            return False
        uid, store = short_uid(self._uid()), shelf.store
        try:
            # By the UID too, since a restore can give the cluster a new etcd id.
            ours = [
                s
                for s in await shelf.segments()
                if s.stretch.etcd_id == tip.stretch.etcd_id or s.stretch.uid == uid != "0"
            ]
            # Only the journal's own store counts, so that a fault of the other one does not stop this.
            copies = await list_with_notes(store, self._coordinator.storage.stores.values())
            self._metrics.observe_windows(windows(ours, copies))
            known = windows_to_keep(ours, copies)
            expired = set(expired_segments(ours, known, store.now(), self._settings.journal_retention))
            if any(segment.stretch != tip.stretch for segment in expired):
                line = await self._coordinator.status.present_lineage()
                if line and (lost := line.lost):  # Its last changes are in no snapshot.
                    expired = {segment for segment in expired if segment.stretch.started > lost.ended}
            for segment in sorted(expired):
                await shelf.delete(segment)
            for group in merges(set(ours) - expired, to_milliseconds(now())):
                await shelf.merge(group)
        except CoordinatorError as error:
            log.warning("the journal could not be merged and trimmed", error=str(error))
            raise PermanentError(str(error)) from None  # The next turn is soon enough.
        return True


def _copies_in(shelf: SegmentStore, copies: list[Copy]) -> list[Copy]:
    return [copy for copy in copies if copy.store == shelf.store.name]
