"""Watches etcd's members for rounds, the status, the metrics and the peers."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import structlog
from pydantic import BaseModel

from coordinator.backup.members.comparison import Comparison, Dissent, dissents, suspects
from coordinator.backup.members.problems import (
    MemberProblem,
    alarm_problems,
    availability_problems,
    data_problems,
    omission_problems,
    quota_problems,
)
from coordinator.backup.members.roster import Roster, Rosters
from coordinator.backup.members.survey import PEER_STATE_SECONDS, STREAM_WAIT_SECONDS, MemberSurveyor
from coordinator.config.settings import Settings
from coordinator.core.disks import DiskHungError, disk_at
from coordinator.core.errors import CoordinatorError, NotFoundError, UnavailableError, describe
from coordinator.core.files import write_file
from coordinator.core.models import Reason
from coordinator.datastores.etcd.cluster import EtcdCluster
from coordinator.datastores.etcd.member_state import SMALL_DATABASE, MemberHash, MemberState, Survey
from coordinator.datastores.etcd.members import Membership
from coordinator.status.metrics import MemberMetrics, Metrics

SURVEY_SECONDS = 3.0
STATUS_SECONDS = 2.8

_ROSTER_SECONDS = 0.5
_METRICS_SECONDS = 30.0
_POLL_SECONDS = 0.1


class MemberMonitor:
    def __init__(
        self,
        settings: Settings,
        etcd: EtcdCluster,
        rosters: Rosters,
        metrics: Metrics,
        is_streaming: Callable[[], bool],
    ) -> None:
        self.serving = False  # Without a service, the status writes nothing.
        self._etcd = etcd
        self._rosters = rosters
        self._is_streaming = is_streaming
        self._surveyor = MemberSurveyor(settings, etcd)
        self._record = DissentRecord(settings.state_directory)
        self._metrics = MemberMetrics(metrics)
        self._comparing = asyncio.Lock()
        self._hashing_for_peer = asyncio.Lock()
        self._last = Comparison()
        self._last_began = self._observed = float("-inf")
        self._refresh: asyncio.Task[None] | None = None
        self._saving: asyncio.Task[None] | None = None

    async def judge(self, roster: Roster, doubts: Mapping[str, str]) -> tuple[Comparison, dict[str, str]]:
        """Compare the members for a round. Also gives why each suspect node's copies are suspect.

        The `doubts` from the round's sidecars stand for the members that do not answer now.
        """
        asked = time.monotonic()
        await self._record.load()
        survey = await self._surveyor.survey(roster, SURVEY_SECONDS)
        await self._yield_to_streams(survey.largest_size)
        async with self._comparing:
            if self._last_began < asked:  # Rounds that waited together share one comparison.
                await self._compare(roster, survey)
            comparison = self._last
            await self._record.save()
        self._observe(survey)
        self._metrics.count(comparison)
        standing = {node: doubt for node, doubt in doubts.items() if node not in survey.answering}
        return comparison, standing | suspects(survey, comparison, self._record.dissenting)

    async def known_suspects(self, roster: Roster) -> dict[str, str]:
        """The suspects from earlier comparisons, which stand until a round's own comparison has ended."""
        await self._record.load()
        survey = Survey(ids={node: f"{member.id:x}" for node, member in roster.members.items()})
        return suspects(survey, Comparison(), dissents(survey, Comparison(), self._record.dissenting))

    async def reasons(self) -> list[Reason]:
        """For the status: the members' state now. A large database's comparison is that of the last round."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + STATUS_SECONDS
        try:
            async with asyncio.timeout_at(deadline):
                roster = await self._quick_roster()
        except TimeoutError:
            text = f"no etcd member answers within {STATUS_SECONDS:g} s ({', '.join(self._etcd.endpoints)})"
            return [MemberProblem(text, "check that etcd runs, then run 'coordinator check'").reason]
        if not roster.members:  # The status says by itself that etcd does not answer.
            return []
        survey, _ = await asyncio.gather(
            self._surveyor.survey(roster, deadline - loop.time()), self._record.load()
        )
        if survey.largest_size <= SMALL_DATABASE and not self._comparing.locked():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(deadline), self._comparing:
                    await self._compare(roster, survey)
        if self.serving and self._record.members_changed and (self._saving is None or self._saving.done()):
            self._saving = asyncio.create_task(self._save())  # The status does not wait for the disk.
        self._observe(survey)
        problems = [
            *availability_problems(survey),
            *data_problems(dissents(survey, Comparison(), self._record.dissenting)),
            *self._omissions(survey),
            *alarm_problems(survey),
            *quota_problems(survey),
        ]
        return [problem.reason for problem in problems]

    def refresh_metrics(self) -> None:
        """Update the metrics in the background if they are over 30 s old. Nothing is hashed."""
        if time.monotonic() - self._observed > _METRICS_SECONDS and not (
            self._refresh and not self._refresh.done()
        ):
            self._refresh = asyncio.create_task(self._read_for_metrics())

    async def own_state(self) -> MemberState:
        """For a peer: the state of the member on this node."""
        roster = self._rosters.last_seen()
        if self._rosters.per_node and roster.own is None:
            roster = await self._rosters.current()
        if self._rosters.per_node and not isinstance(roster.membership, Membership):
            return MemberState(id="", error=str(roster.membership))
        if roster.own is None or not isinstance(roster.membership, Membership):
            raise NotFoundError("this instance has no member of its own", "that takes scope node and a voter")
        return await self._surveyor.health.state(
            roster.members[roster.own], roster.membership, PEER_STATE_SECONDS
        )

    async def own_hash(self, revision: int) -> MemberHash:
        """For a peer: the hash of the member on this node."""
        state = await self.own_state()
        if not state.quorum:
            raise UnavailableError(f"the member on {self._rosters.node} has no quorum, or does not answer")
        await self._yield_to_streams(state.size)
        async with self._hashing_for_peer:
            try:
                return await self._surveyor.health.hash(state, revision)
            except CoordinatorError as error:
                raise UnavailableError(str(error)) from None

    async def close(self) -> None:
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
        self._last, self._last_began = await self._surveyor.compare(roster, survey), began
        if survey.ids:
            self._record.dissenting = dissents(survey, self._last, self._record.dissenting)

    def _omissions(self, survey: Survey) -> list[MemberProblem]:
        """Members that answer and were not compared. Those that do not answer are problems of their own."""
        last = self._last
        if len(survey.with_quorum) > 1 and not (last.groups or last.left_out):
            last = Comparison(left_out=dict.fromkeys(survey.ids, "no comparison has ended in this process"))
        return list(omission_problems(last)) if last.left_out.keys() & survey.with_quorum.keys() else []

    async def _yield_to_streams(self, size: int) -> None:
        deadline = time.monotonic() + STREAM_WAIT_SECONDS
        while size > SMALL_DATABASE and self._is_streaming() and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)

    async def _quick_roster(self) -> Roster:
        """The members as they are now if that is quick to learn, and else as they were last seen."""
        with contextlib.suppress(TimeoutError, CoordinatorError):
            async with asyncio.timeout(_ROSTER_SECONDS if self._etcd.last_known else None):
                await self._etcd.discover()
        if self._rosters.per_node and self._rosters.last_seen().own is None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_ROSTER_SECONDS):
                    await self._rosters.current()
        return self._rosters.last_seen()

    async def _read_for_metrics(self) -> None:
        await self._record.load()
        self._observe(await self._surveyor.survey(await self._rosters.current(), SURVEY_SECONDS))

    def _observe(self, survey: Survey) -> None:
        self._observed = time.monotonic()
        self._metrics.observe(survey, dissents(survey, Comparison(), self._record.dissenting).keys())


log = structlog.get_logger()

_DISK_SECONDS = 2.0


class _Stored(BaseModel):
    version: int = 1
    members: dict[str, Dissent] = {}  # By member id, in hex.


class DissentRecord:
    def __init__(self, state_directory: Path) -> None:
        self.dissenting: dict[str, Dissent] = {}
        self._disk = disk_at(state_directory)
        self._path = state_directory / "members.json"
        self._on_disk: dict[str, Dissent] | None = None

    @property
    def members_changed(self) -> bool:
        """Whether the file names other members. Their reasons change with each revision."""
        return self.dissenting.keys() != (self._on_disk or {}).keys()

    async def load(self) -> None:
        """Read the file, unless that was done before. A missing or damaged one names nobody."""
        if self._on_disk is None:
            try:
                async with asyncio.timeout(_DISK_SECONDS):
                    stored = _Stored.model_validate_json(await self._disk.run(self._path.read_bytes))
            except (TimeoutError, DiskHungError):  # The next call tries again.
                return
            except (OSError, ValueError):
                stored = _Stored()
            if self._on_disk is None:
                self.dissenting, self._on_disk = stored.members | self.dissenting, stored.members

    async def save(self) -> None:
        if (members := self.dissenting) != (self._on_disk or {}):
            content = _Stored(members=members).model_dump_json().encode()
            try:
                async with asyncio.timeout(_DISK_SECONDS):
                    await self._disk.run(write_file, self._path, content)
                self._on_disk = members
            except OSError as error:
                log.warning(
                    "cannot keep the members' comparison in the state directory", error=describe(error)
                )
