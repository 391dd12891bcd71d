"""Watches etcd's members for rounds, the status, the metrics and the peers."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import structlog
from pydantic import BaseModel

from coordinator.backup.members import problems
from coordinator.backup.members.comparison import Comparison, Dissent, dissents, suspects
from coordinator.backup.members.roster import Roster, Rosters
from coordinator.backup.members.survey import PEER_STATE_SECONDS, STREAM_WAIT_SECONDS, MemberSurveyor
from coordinator.core.disks import DiskHungError, disk_at
from coordinator.core.errors import CoordinatorError, NotFoundError, UnavailableError, describe
from coordinator.core.files import write_file
from coordinator.core.models import Reason
from coordinator.core.timeouts import TIMEOUTS, Timeouts
from coordinator.datastores.etcd.members import SMALL_DATABASE, MemberHash, Membership, MemberState, Survey
from coordinator.datastores.live import Datastore

log = structlog.get_logger()

SURVEY_SECONDS = 3.0

_ROSTER_SECONDS = 0.5
_METRICS_SECONDS = 30.0
_POLL_SECONDS = 0.1
_DISK_SECONDS = 2.0


class MemberObserver(Protocol):
    """Takes what the monitor learns about the members, for the metrics."""

    def count(self, comparison: Comparison) -> None: ...

    def observe(self, survey: Survey, dissenting_ids: Collection[str]) -> None: ...


@dataclass
class MemberMonitor:
    """Compares the members, remembers which of them disagreed, and reports on their health."""

    datastore: Datastore
    rosters: Rosters
    surveyor: MemberSurveyor
    state_directory: Path
    metrics: MemberObserver
    is_streaming: Callable[[], bool]  # Whether a snapshot is being read from etcd.
    serving: bool  # Without a service, gathering the status writes nothing to the state directory.
    timeouts: Timeouts = TIMEOUTS

    def __post_init__(self) -> None:
        self._record = DissentRecord(self.state_directory)
        self._comparing = asyncio.Lock()
        self._hashing_for_peer = asyncio.Lock()
        self._last, self._survey = Comparison(), Survey()
        self._last_began = self._observed = float("-inf")
        self._refresh: asyncio.Task[None] | None = None
        self._saving: asyncio.Task[None] | None = None

    async def judge(self, roster: Roster, doubts: Mapping[str, str]) -> tuple[Comparison, dict[str, str]]:
        """Compare the members for a round. Return the comparison and, by node, why its copies are suspect.

        `doubts` has the nodes that were already suspect when the round saved them, each with the reason that
        went into its sidecars. Such a node stays suspect if its member does not answer now.
        """
        asked = time.monotonic()
        await self._record.load()
        survey = await self.surveyor.survey(roster, SURVEY_SECONDS)
        await self._wait_for_streams(survey.largest_size)
        async with self._comparing:
            if self._last_began < asked:  # Rounds that waited together share one comparison.
                await self._compare(roster, survey)
            comparison = self._last
            await self._record.save()
        self._observe(survey)
        self.metrics.count(comparison)
        unanswered = {node: doubt for node, doubt in doubts.items() if node not in survey.answering}
        return comparison, unanswered | suspects(survey, comparison, self._record.dissenting)

    async def known_suspects(self, roster: Roster) -> dict[str, str]:
        """Return, by node, why earlier comparisons found its member suspect. No member is asked."""
        await self._record.load()
        survey = Survey(ids={node: f"{member.id:x}" for node, member in roster.members.items()})
        return suspects(survey, Comparison(), dissents(survey, Comparison(), self._record.dissenting))

    async def reasons(self) -> list[Reason]:
        """Return the members' present problems as status reasons.

        A small database is compared now. For a large one, the last round's comparison is used.
        """
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self.timeouts.member_status
        try:
            async with asyncio.timeout_at(deadline):
                roster = await self._quick_roster()
        except TimeoutError:
            endpoints = ", ".join(self.datastore.endpoints)
            text = f"no etcd member answers within {self.timeouts.member_status:g} s ({endpoints})"
            return [problems.MemberProblem(text, "check that etcd runs, then run 'coordinator check'").reason]
        if not roster.members:  # The status says by itself that etcd does not answer.
            return []
        survey, _ = await asyncio.gather(
            self.surveyor.survey(roster, deadline - loop.time()), self._record.load()
        )
        if survey.largest_size <= SMALL_DATABASE and not self._comparing.locked():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(deadline), self._comparing:
                    await self._compare(roster, survey)
        if self.serving and self._record.members_changed and (self._saving is None or self._saving.done()):
            self._saving = asyncio.create_task(self._save())  # The status does not wait for the disk.
        self._observe(survey)
        found = [
            *problems.availability_problems(survey),
            *problems.data_problems(dissents(survey, Comparison(), self._record.dissenting)),
            *self._omissions(survey),
            *problems.alarm_problems(survey),
            *problems.quota_problems(survey),
        ]
        return [problem.reason for problem in found]

    def survey_since(self, began: float) -> Survey:
        """Return the latest survey if it ended after the monotonic time `began`, and else an empty one."""
        return self._survey if self._observed >= began else Survey()

    def refresh_metrics(self) -> None:
        """Update the metrics in the background if they are over 30 s old. Nothing is hashed."""
        is_stale = time.monotonic() - self._observed > _METRICS_SECONDS
        if is_stale and (self._refresh is None or self._refresh.done()):
            self._refresh = asyncio.create_task(self._read_for_metrics())

    async def own_state(self) -> MemberState:
        """Return the state of the member on this node, for a peer that asks."""
        roster = self.rosters.last_seen()
        if self.rosters.per_node and roster.own is None:
            roster = await self.rosters.current()
        if self.rosters.per_node and not isinstance(roster.membership, Membership):
            return MemberState(id="", error=str(roster.membership))
        if roster.own is None or not isinstance(roster.membership, Membership):
            raise NotFoundError("this instance has no member of its own", "that takes scope node and a voter")
        member = roster.members[roster.own]
        return await self.surveyor.state(member, roster.membership, PEER_STATE_SECONDS)

    async def own_hash(self, revision: int) -> MemberHash:
        """Hash the data of the member on this node at a revision, for a peer that asks."""
        state = await self.own_state()
        if not state.quorum:
            raise UnavailableError(f"the member on {self.rosters.node} has no quorum, or does not answer")
        await self._wait_for_streams(state.size)
        async with self._hashing_for_peer:
            try:
                return await self.datastore.hash(state, revision)
            except CoordinatorError as error:
                raise UnavailableError(error.cause, error.remedy) from error

    async def close(self) -> None:
        """Stop the refresh of the metrics, and finish writing to the state directory."""
        if self._refresh:
            self._refresh.cancel()
            await asyncio.wait([self._refresh])
        if self._saving:
            await self._saving

    async def _save(self) -> None:
        async with self._comparing:
            await self._record.save()

    async def _compare(self, roster: Roster, survey: Survey) -> None:
        began = time.monotonic()
        self._last, self._last_began = await self.surveyor.compare(roster, survey), began
        if survey.ids:
            self._record.dissenting = dissents(survey, self._last, self._record.dissenting)

    def _omissions(self, survey: Survey) -> list[problems.MemberProblem]:
        """Return a warning if the last comparison left out a member that now answers with quorum.

        Members that do not answer are reported by `problems.availability_problems` instead.
        """
        last = self._last
        if len(survey.with_quorum) > 1 and not (last.groups or last.left_out):
            last = Comparison(left_out=dict.fromkeys(survey.ids, "no comparison has ended in this process"))
        return (
            list(problems.omission_problems(last)) if last.left_out.keys() & survey.with_quorum.keys() else []
        )

    async def _wait_for_streams(self, size: int) -> None:
        """Let running snapshots finish before a large database is hashed, since hashing slows them."""
        deadline = time.monotonic() + STREAM_WAIT_SECONDS
        while size > SMALL_DATABASE and self.is_streaming() and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)

    async def _quick_roster(self) -> Roster:
        """Return the present members if they can be learned quickly, and else those last seen."""
        with contextlib.suppress(TimeoutError, CoordinatorError):
            async with asyncio.timeout(_ROSTER_SECONDS if self.datastore.last_known else None):
                await self.datastore.discover()
        if self.rosters.per_node and self.rosters.last_seen().own is None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_ROSTER_SECONDS):
                    await self.rosters.current()
        return self.rosters.last_seen()

    async def _read_for_metrics(self) -> None:
        await self._record.load()
        self._observe(await self.surveyor.survey(await self.rosters.current(), SURVEY_SECONDS))

    def _observe(self, survey: Survey) -> None:
        self._survey, self._observed = survey, time.monotonic()
        self.metrics.observe(survey, dissents(survey, Comparison(), self._record.dissenting).keys())


class _DissentFile(BaseModel):
    version: int = 1
    members: dict[str, Dissent] = {}  # By member id, in hex.


class DissentRecord:
    """The members that disagreed, kept in the state directory so that a restart does not clear them."""

    def __init__(self, state_directory: Path) -> None:
        self.dissenting: dict[str, Dissent] = {}
        self._disk = disk_at(state_directory)
        self._path = state_directory / "members.json"
        self._on_disk: dict[str, Dissent] | None = None

    @property
    def members_changed(self) -> bool:
        """Whether the set of member ids in `dissenting` differs from the one in the file.

        The reasons are ignored: they quote a revision, so they change with nearly every comparison.
        """
        return self.dissenting.keys() != (self._on_disk or {}).keys()

    async def load(self) -> None:
        """Read the file, unless that was done before. A missing or damaged one names nobody."""
        if self._on_disk is None:
            try:
                async with asyncio.timeout(_DISK_SECONDS):
                    stored = _DissentFile.model_validate_json(await self._disk.run(self._path.read_bytes))
            except (TimeoutError, DiskHungError):  # The next call tries again.
                return
            except (OSError, ValueError):
                stored = _DissentFile()
            if self._on_disk is None:
                self.dissenting, self._on_disk = stored.members | self.dissenting, stored.members

    async def save(self) -> None:
        """Write the file if `dissenting` has changed. A failure is only logged."""
        if (members := self.dissenting) != (self._on_disk or {}):
            content = _DissentFile(members=members).model_dump_json().encode()
            try:
                async with asyncio.timeout(_DISK_SECONDS):
                    await self._disk.run(write_file, self._path, content)
                self._on_disk = members
            except OSError as error:
                log.warning("cannot keep the comparison in the state directory", error=describe(error))
