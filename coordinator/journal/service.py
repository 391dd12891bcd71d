"""The journal's background job in `serve`.

It decides which instance writes the journal. On that instance it runs the recorder, makes sure that there is
a base snapshot to replay from, and merges and deletes old segments.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import structlog

from coordinator.backup.members.roster import Roster, Rosters
from coordinator.backup.models import Round, SaveRequest
from coordinator.backup.round_manager import RoundManager
from coordinator.config.settings import Settings
from coordinator.core.age import parse_recipient
from coordinator.core.errors import CoordinatorError, PermanentError, TransientError, describe
from coordinator.core.scheduler import Clock
from coordinator.core.tasks import PeriodicJob, background, repeat
from coordinator.core.timeouts import Timeouts
from coordinator.core.times import to_milliseconds
from coordinator.datastores.etcd.cluster import EtcdCluster
from coordinator.datastores.etcd.members import Member, Membership
from coordinator.journal.models import Writing
from coordinator.journal.recorder import Recorder, WriteBuffer
from coordinator.journal.segment_store import SegmentStore
from coordinator.journal.segments import Timeline, merges, runs, short_uid
from coordinator.journal.windows import Window, could_start, expired_segments, windows, windows_to_keep
from coordinator.repository.copies import Copy
from coordinator.repository.histories import Lineage
from coordinator.repository.notes import list_with_notes
from coordinator.repository.storage import Storage

log = structlog.get_logger()

ELECTION_SECONDS = 2.0  # How often an instance checks whether it should be the writer.
_ROSTER_SECONDS = 60.0  # How long the election reuses a member list.
_LAST_FLUSH_SECONDS = 5.0


class JournalMetrics(Protocol):
    """The metrics that the journal sets."""

    def follow_journal(self, measure: Callable[[], tuple[float, int]] | None) -> None: ...

    def observe_windows(self, windows: Sequence[Window]) -> None: ...


@dataclass(kw_only=True)
class JournalService:
    """Writes the journal whenever this instance is the elected writer, and reports its state."""

    settings: Settings
    storage: Storage
    etcd: EtcdCluster
    rosters: Rosters
    rounds: RoundManager
    metrics: JournalMetrics
    timeouts: Timeouts
    clock: Clock
    known_suspects: Callable[[Roster], Awaitable[Mapping[str, str]]]  # Why each suspect node is in doubt.
    apply_retention: Callable[[Round], Awaitable[object]]
    pending_uploads: Callable[[], int]
    peer_can_write: Callable[[Member], Awaitable[bool]]
    present_lineage: Callable[[], Awaitable[Lineage | None]]
    # Wraps a named job, so that its errors show in the status.
    reported: Callable[[str, PeriodicJob], PeriodicJob]
    clear_errors: Callable[[str], None]  # Takes a named job's errors out of the status.

    def __post_init__(self) -> None:
        self._state: Callable[[], Writing] = lambda: Writing(state="off")
        self.segment_store = SegmentStore(self.storage.journal_store)
        # As at the start, so that no reload of the settings can turn encryption off.
        self._recipients = self.storage.journal_store.config.recipients
        self._roster: tuple[float, Roster] | None = None
        self._new_timeline = asyncio.Event()
        self._base_error = ""
        self._last_base_attempt: tuple[Timeline, float] | None = None

    def state(self) -> Writing:
        """Return what this instance is doing for the journal. Peers ask for this in the election."""
        return self._state()

    async def run(self) -> None:
        """Alternate between standing by and writing, until cancelled."""
        try:
            while True:
                self._state = lambda: Writing(state="standby")
                self.metrics.follow_journal(None)
                while not await self._is_elected():
                    await asyncio.sleep(ELECTION_SECONDS)
                await self._write_while_elected()
        except Exception as error:
            # Until the job restarts, so that the status says so and another instance takes over.
            crashed = Writing(state="failing", error=f"it crashed: {describe(error)}")
            self._state = lambda: crashed
            raise

    async def _write_while_elected(self) -> None:
        interval = self.settings.journal_interval.total_seconds()
        self.segment_store = store = SegmentStore(self.storage.journal_store)
        buffer = WriteBuffer(store, list(map(parse_recipient, self._recipients)), interval, self.timeouts)
        recorder = Recorder(self.etcd, store, buffer, interval, self._uid, self._new_timeline.set)

        def state() -> Writing:
            error = buffer.error or recorder.error or self._base_error
            return Writing(state="failing" if error else "writing", error=error)

        self._state, began = state, time.time()
        self.metrics.follow_journal(
            lambda: (time.time() - (recorder.safe_until / 1000 or began), buffer.waiting_bytes)
        )
        log.info("this instance writes the journal", store=store.repository.name)
        ensure_base = self.reported("journal-base", partial(self._ensure_base, recorder))
        trim = self.reported("journal-tidy", partial(self._trim_and_merge, recorder))
        every = partial(repeat, interval=self.timeouts.journal_maintenance, timeouts=self.timeouts)
        bases = every(ensure_base, wake=self._new_timeline)
        try:
            async with background(recorder.run(), buffer.run(), bases, every(trim)):
                while await self._is_elected():
                    await asyncio.sleep(ELECTION_SECONDS)
            log.info("another instance takes the journal over")
        finally:
            for job in ("journal-base", "journal-tidy"):  # They no longer run here.
                self.clear_errors(job)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(buffer.flush(), _LAST_FLUSH_SECONDS)

    async def _is_elected(self) -> bool:
        """Whether this instance should write the journal.

        With scope node, the writer is the instance with the lowest member id among those that can write.
        There is no lock, since two writers at once only produce overlapping segments.
        """
        roster = await self._recent_roster()  # In either scope, since a timeline needs the cluster's UID.
        if not self.rosters.per_node:
            return True
        if roster.own is None:
            return False
        ahead = [member for member in roster.members.values() if member.id < roster.members[roster.own].id]
        return not any(await asyncio.gather(*map(self.peer_can_write, ahead)))

    async def _recent_roster(self) -> Roster:
        if self._roster:
            asked, roster = self._roster
            if not self.rosters.per_node or (roster.members and time.monotonic() - asked <= _ROSTER_SECONDS):
                return roster
        self._roster = time.monotonic(), await self.rosters.current()
        return self._roster[1]

    def _uid(self) -> str:
        return self.rosters.last_seen().cluster.uid

    async def _ensure_base(self, recorder: Recorder) -> bool:
        """Save a base snapshot unless the current timeline has a recent one.

        A timeline needs a snapshot at its start to replay from, and newer ones so that its old segments can
        be deleted. Recent means within half of `journal-retention`. Returns False if it is too early to tell
        or to try again, so that the job reruns before its regular interval. Raises if the save fails.
        """
        if (position := recorder.position) is None:
            return False
        timeline, store, after = position.stretch, self.segment_store, 0
        with contextlib.suppress(CoordinatorError):
            if pieces := runs(segment for segment in await store.segments() if segment.stretch == timeline):
                after = pieces[-1][0].after
        # A restore compares a base's last change with the journal, so that change must lie beyond any damage.
        for damaged in store.damaged:
            if damaged.stretch == timeline and damaged.after < damaged.last < position.revision:
                after = max(after, damaged.last + 1)
        copies, errors = await self.storage.copies()
        if not (errors or self.pending_uploads()):  # A local copy is lost with its node.
            copies = self._in_journal_store(copies)
        recent = self.clock.now() - self.settings.journal_retention / 2
        if any(could_start(copy, timeline, after) and copy.created >= recent for copy in copies):
            self._base_error = ""
            return True
        last = self._last_base_attempt
        if last and last[0] == timeline and time.monotonic() - last[1] < self.timeouts.journal_base_retry:
            return False
        self._last_base_attempt = timeline, time.monotonic()
        try:
            await self.save_base()
        except CoordinatorError as error:
            failure = TransientError(f"it has no snapshot to start from: {error.cause}", error.remedy)
            self._base_error = str(failure)
            raise failure from error
        self._base_error = ""
        with contextlib.suppress(CoordinatorError):
            segments = await store.segments()
            copies, _ = await self.storage.copies()
            self.metrics.observe_windows(windows(segments, self._in_journal_store(copies)))
        return True

    def _in_journal_store(self, copies: list[Copy]) -> list[Copy]:
        return [copy for copy in copies if copy.store == self.segment_store.repository.name]

    async def save_base(self) -> None:
        """Save a round of base snapshots and apply retention, or raise if the round gave no usable copy."""
        await self._require_quorum()
        await self._require_trusted_member()
        request = SaveRequest(name=self.settings.etcd_snapshot_name)
        started = await self.rounds.start(request, tick=self.clock.now(), for_journal=True)
        round_ = await self.rounds.get(started.id, wait=None)
        if not round_.protected_stores:
            reasons = (copy.error or copy.suspect for copy in round_.snapshots)
            raise PermanentError(next(filter(None, reasons), "there is no quorum"))
        await self.apply_retention(round_)

    async def _require_quorum(self) -> None:
        """Raise unless the etcd member that would be saved has quorum.

        A copy without quorum cannot serve as a base, and its round triggers no pruning. Without this check,
        every retry during an outage would leave one more useless copy.
        """
        roster = await self.rosters.current()
        if not (roster.own and isinstance(roster.membership, Membership)):
            await self.etcd.member_with_quorum()
        elif not (await self.etcd.prepare(roster.members[roster.own], roster.membership)).quorum:
            raise TransientError(f"the member on {roster.own} has no quorum")

    async def _require_trusted_member(self) -> None:
        """Raise if every member that this instance would save is suspect.

        A suspect copy cannot serve as a base, and retention keeps it. Without this check, every retry would
        leave one more useless copy.
        """
        roster = await self.rosters.current()
        suspects = await self.known_suspects(roster)
        nodes = [roster.own] if roster.own else list(roster.members)
        if nodes and all(node in suspects for node in nodes):
            raise TransientError(f"its snapshot would be suspect, because {suspects[nodes[0]]}")

    async def _trim_and_merge(self, recorder: Recorder) -> bool:
        """Delete this cluster's expired segments, and merge the small ones.

        Returns False if the recorder has no timeline yet, so that the job reruns before its regular interval.
        """
        if (position := recorder.position) is None:
            return False
        timeline, store, uid = position.stretch, self.segment_store, short_uid(self._uid())
        try:
            listed = await store.segments()
            # By the UID too, since a restore can give the cluster a new etcd id.
            ours = [s for s in listed if s.stretch.etcd_id == timeline.etcd_id or s.stretch.uid == uid != "0"]
            # Only the journal's own store is listed, so that a fault of another one does not stop this.
            copies = await list_with_notes(store.repository, self.storage.stores.values())
            self.metrics.observe_windows(windows(ours, copies))
            known, now = windows_to_keep(ours, copies), store.repository.now()
            expired = set(expired_segments(ours, known, now, self.settings.journal_retention))
            if any(segment.stretch != timeline for segment in expired):
                lineage = await self.present_lineage()
                if lineage and (lost := lineage.lost):  # A wiped history's last changes are in no snapshot.
                    expired = {segment for segment in expired if segment.stretch.started > lost.ended}
            for segment in sorted(expired):
                await store.delete(segment)
            for group in merges(set(ours) - expired, to_milliseconds(self.clock.now())):
                await store.merge(group)
        except CoordinatorError as error:
            log.warning("the journal could not be merged and trimmed", error=str(error))
            # Not transient, so that it is not retried before the next regular run.
            raise PermanentError(error.cause, error.remedy) from error
        return True
