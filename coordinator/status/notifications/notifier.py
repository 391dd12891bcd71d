"""Looks at the status when something may have changed, and queues a message if there is news.

With scope node, the instances exchange their observations and what was announced. Of those that answer and
can send, the one whose node's name sorts first sends for all.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from coordinator.backup.members.roster import Rosters
from coordinator.backup.models import Round
from coordinator.config.settings import Settings
from coordinator.core.errors import CoordinatorError
from coordinator.core.scheduler import Clock
from coordinator.core.tasks import wait_for_event
from coordinator.core.timeouts import Timeouts
from coordinator.datastores.etcd.members import Member
from coordinator.defrag.models import Defrag
from coordinator.drills.models import EndedDrill
from coordinator.status.metrics import Metrics
from coordinator.status.models import Status
from coordinator.status.notifications.failures import OpenFailures
from coordinator.status.notifications.incidents import decide
from coordinator.status.notifications.models import Observation, PeerReport
from coordinator.status.notifications.observer import Observer, awaits_first_round, observe, overdue_at
from coordinator.status.notifications.outbox import Outbox
from coordinator.status.notifications.state_file import StateFile
from coordinator.status.service import StatusService

Exchange = Callable[[Member, PeerReport], Awaitable[PeerReport]]

_LONGEST_IDLE = 600.0


class Notifier:
    """Sends the notifications of one process. A service calls `run`, and a command `decide_once`.

    `file` must have been loaded. `exchange` gives a peer this instance's report, and returns the peer's.
    """

    def __init__(
        self,
        settings: Settings,
        file: StateFile,
        status: StatusService,
        rosters: Rosters,
        exchange: Exchange,
        metrics: Metrics,
        timeouts: Timeouts,
        clock: Clock,
    ) -> None:
        self._settings, self._file, self._state = settings, file, file.state
        self._status, self._rosters, self._exchange = status, rosters, exchange
        self._timeouts, self._clock = timeouts, clock
        self._failures = OpenFailures(file.state)
        idle = min(_LONGEST_IDLE, settings.etcd_snapshot_reconcile_interval.total_seconds())
        self._observer = Observer(settings.schedule, idle, timeouts)
        self._peers: dict[str, PeerReport] = {}  # Those that answered the last exchange.
        self._wake = asyncio.Event()
        self._look_at = 0.0  # When the status is due, in the event loop's time.
        self.has_met_peers = asyncio.Event()  # Before that, a peer may have sent what the outbox holds.
        self.outbox = Outbox(settings, file.state, self._delivered, metrics, timeouts, clock)

    def after_round(self, round_: Round) -> None:
        self._failures.after_round(round_)
        self._look_soon()

    def after_drill(self, drill: EndedDrill) -> None:
        self._failures.after_drill(drill)
        self._look_soon()

    def after_defrag(self, run: Defrag, *, led: bool = True) -> None:
        self._failures.after_defrag(run, led=led)
        self._look_soon()

    def answer_peer(self, theirs: PeerReport) -> PeerReport:
        """Return this instance's report. If the peer's has changed, ask all the peers soon."""
        if theirs.node in self._other_members():
            known = self._peers.get(theirs.node)
            if not known or _gist(known) != _gist(theirs):
                self._wake.set()
                if not (self._observer.current or Observation()).healthy:
                    self._look_soon()  # It may have healed here too.
        return self._report()

    async def run(self) -> None:
        """Follow the status until cancelled."""
        loop = asyncio.get_running_loop()
        if self._rosters.per_node:
            await self._rosters.current()
        self._look_at = loop.time() + self._timeouts.notify_settle
        while True:
            self._wake.clear()
            if loop.time() >= self._look_at:
                await self._look()
            shared = self._report()
            await self._ask_peers(shared)
            if (own := self._observer.current) and self._is_sender():
                seen = {node: peer.observation for node, peer in self._peers.items() if peer.observation}
                self._decide(seen | {self._node: own}, self._other_members().keys() - seen.keys())
            await self._file.save()
            pause = self._look_at - loop.time()
            if self._other_members():
                pause = min(
                    pause, self._timeouts.notify_peers if _gist(shared) == _gist(self._report()) else 0
                )
            await wait_for_event(self._wake, pause)

    async def decide_once(self) -> None:
        """Look at the status once, as a command does after its round, and queue any news."""
        status = await self._status.current(serving=False)
        self._state.new_since = None
        self._decide({self._node: self._observe(status)}, set())
        await self._file.save()

    @property
    def _node(self) -> str:
        return self._rosters.last_seen().own or self._settings.node

    def _other_members(self) -> dict[str, Member]:
        members = self._rosters.last_seen().members if self._rosters.per_node else {}
        return {node: member for node, member in members.items() if node != self._node}

    def _look_soon(self) -> None:
        """Have the status read after a short pause, in which related events gather."""
        soon = asyncio.get_running_loop().time() + self._timeouts.notify_settle
        self._look_at = min(self._look_at, soon)
        self._wake.set()

    async def _look(self) -> None:
        loop, state = asyncio.get_running_loop(), self._state
        self._look_at = loop.time() + _LONGEST_IDLE  # An event during the look brings this forward.
        if any(failure.node in self._other_members() for failure in state.failures):
            await self._ask_peers(self._report())
            self._failures.leave_to({node for node, peer in self._peers.items() if peer.can_send})
        # The status must be newer than the failures, or its verdict would follow in a second message.
        failures = self._failures.take()
        status, now = await self._status.current(), self._clock.now()
        self._close_failures(status)
        seen = observe(status, failures)
        if any(failure not in state.failures for failure in failures):
            self._look_soon()
        if state.new_since and not failures and awaits_first_round(status):
            if now < overdue_at(self._settings.schedule, state.new_since):
                seen = Observation()
        else:
            state.new_since = None
        pause = self._observer.update(seen, status, now, frozenset(state.announced.topics))
        self._look_at = min(self._look_at, loop.time() + pause)
        self.outbox.wake()

    def _observe(self, status: Status) -> Observation:
        self._close_failures(status)
        return observe(status, self._failures.take())

    def _close_failures(self, status: Status) -> None:
        self._failures.after_status(
            status,
            drills_are_on=bool(self._settings.drill_schedule),
            journal_is_on=self._settings.journal,
            defrag_is_on=bool(self._settings.defrag_schedule),
        )

    def _decide(self, observations: dict[str, Observation], silent: set[str]) -> None:
        told, cluster = self._state.announced, self._settings.cluster_title
        self._state.announced, message = decide(
            told, observations, silent, cluster=cluster, sender=self._node, now=self._clock.now()
        )
        if message:
            self.outbox.add(message, told)

    async def _delivered(self) -> None:
        await self._file.save()
        if self._other_members():
            self._wake.set()

    def _report(self) -> PeerReport:
        # A message that nobody has got does not count, so that a peer sends it if this instance dies.
        unsent = (queued.before for queued in self._state.outbox if not queued.sent_to)
        return PeerReport(
            node=self._node,
            can_send=self.outbox.can_send,
            observation=self._observer.current,
            announced=next(unsent, self._state.announced),
        )

    async def _ask_peers(self, own: PeerReport) -> None:
        """Exchange reports with all peers, and adopt the latest announcement."""

        async def ask(member: Member) -> PeerReport | None:
            with contextlib.suppress(CoordinatorError, TimeoutError):
                async with asyncio.timeout(self._timeouts.notify_peer_answer):
                    return await self._exchange(member, own)
            return None

        members, state = self._other_members(), self._state
        answers = await asyncio.gather(*map(ask, members.values()))
        answered = {node: answer for node, answer in zip(members, answers, strict=True) if answer}
        if answered.keys() != self._peers.keys():  # A peer that does not answer is a problem in the status.
            self._look_soon()
        self._peers = answered
        for announced in (peer.announced for peer in self._peers.values()):
            mine = self._report().announced
            is_later = (announced.sequence, announced.sender) > (mine.sequence, mine.sender)
            if is_later and (announced.sender != self._node or announced.sequence > state.announced.sequence):
                state.announced = announced
                state.outbox[:] = [queued for queued in state.outbox if queued.sent_to]
        self.has_met_peers.set()

    def _is_sender(self) -> bool:
        able = [node for node, peer in self._peers.items() if peer.can_send]
        is_member = self._rosters.last_seen().own is not None  # Nobody asks an instance without a member.
        return not able or (is_member and self.outbox.can_send and self._node < min(able))


def _gist(report: PeerReport) -> object:
    return report.can_send, report.observation and report.observation.summary, report.announced
