"""Starts runs of `defrag`, owns their tasks, and reports how they ended.

A run belongs to the service, not to the request that started it. With scope node, the instance whose member
has the lowest id leads every run. The others pass requests and ticks on to it, and follow its run.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable, Coroutine
from datetime import datetime
from functools import partial
from typing import Any, Protocol, TypeVar

import structlog

from coordinator.core.errors import (
    BusyError,
    CoordinatorError,
    NotFoundError,
    UnavailableError,
    UsageError,
    fields_of,
)
from coordinator.core.models import Reason
from coordinator.core.tasks import AbandonedError, Interrupter
from coordinator.core.times import format_time, now
from coordinator.datastores.etcd.members import Member, MemberSpace
from coordinator.defrag.models import SCHEDULED_PREFIX, Defrag, DefragRequest, MemberRequest, MemberResult
from coordinator.defrag.run import Runner

log = structlog.get_logger()

T = TypeVar("T")

REMEMBERED_RUNS = 20
_FOLLOW_SECONDS = 1.0


class PeerRuns(Protocol):
    """Starts and follows a run on the coordinator of a member's node."""

    async def start_defrag(self, member: Member, request: DefragRequest) -> Defrag: ...

    async def get_defrag(self, member: Member, run_id: str, wait: float) -> Defrag: ...


class DefragMetrics(Protocol):
    """Registers metrics, as `status.metrics.Metrics` does."""

    def counter(self, name: str, text: str, *labels: str) -> Any: ...

    def gauge(self, name: str, text: str, *labels: str) -> Any: ...


class DefragService:
    """Runs `defrag` for commands, the API, the schedule and the peers.

    `require_etcd` raises if the datastore is another.
    """

    def __init__(
        self, runner: Runner, peers: PeerRuns, metrics: DefragMetrics, require_etcd: Callable[[], None]
    ) -> None:
        self.runner, self.members = runner, runner.members
        # Each is called with every run that this instance has led, at its end. None may block or raise.
        self.after_run: list[Callable[[Defrag], None]] = []
        self.after_followed_run: list[Callable[[Defrag], None]] = []  # The same, for those that a peer led.
        self._peers, self._require_etcd = peers, require_etcd
        self._interrupter = Interrupter()
        self._runs: dict[str, Defrag] = {}
        self._running: dict[str, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._failure: Defrag | None = None  # The last run, if it failed.
        self._count = metrics.counter(
            "defrag_runs", "Number of defrag runs that this instance led.", "status"
        )
        for status in ("ok", "nothing-to-do", "failed"):
            self._count.labels(status)
        self._freed = metrics.counter("defrag_freed_bytes", "Bytes that those runs freed, on all members.")
        failing = metrics.gauge("defrag_failing", "1 if the last defrag run failed, else 0.")
        failing.set_function(lambda: self._failure is not None)

    async def start_defrag(self, request: DefragRequest) -> Defrag:
        """Start a run and return without waiting for its end. For a dry run, return the plan."""
        self._require_etcd()
        if request.allow_journal_gap and not request.compact:
            raise UsageError("only a compaction can leave a gap in the journal", "add compact, or drop that")
        run = _new_run(request.id)
        try:
            leader = await self._leading_peer()
            if leader and not request.forward:
                raise UnavailableError("etcd's members have changed meanwhile", "try again")
            if leader:
                forwarded = request.model_copy(update={"id": run.id, "forward": False})
                run = await self._peers.start_defrag(leader, forwarded)
            elif request.dry_run:
                run.status = "planned" if await self.runner.plan(run, request) else "nothing-to-do"
        except BusyError:
            raise
        except CoordinatorError as error:
            _fail(run, error)
            if not request.dry_run and run.id not in self._runs:
                self._remember(run)
                self._ended(run, led=True)
            return run
        if request.dry_run:
            return run
        if run.id not in self._runs:
            if self._running and not leader:
                raise BusyError("etcd is being defragmented already", "try again when that has ended")
            work = partial(self._follow, run, leader) if leader else partial(self._lead, run, request)
            self._remember(run)
            self._running[run.id] = self._spawn(self._see_through(run, work, led=not leader))
        return self._runs[run.id]

    async def get_defrag(self, run_id: str, wait: float) -> Defrag:
        """Return the run once it has ended, or as it stands after `wait` seconds."""
        if not (run := self._runs.get(run_id)):
            raise NotFoundError(
                "no such run of defrag", f"the last {REMEMBERED_RUNS} are kept until a restart"
            )
        if task := self._running.get(run_id):
            await asyncio.wait([task], timeout=wait)
        return run

    async def tick(self, tick: datetime) -> None:
        """Start the tick's run, and wait for its end. Its id is the same on every node, so it runs once."""
        try:
            run = await self.start_defrag(DefragRequest(id=f"{SCHEDULED_PREFIX}{int(tick.timestamp())}"))
        except BusyError as error:
            log.info("the scheduled defrag is skipped", reason=error.cause)
            return
        if task := self._running.get(run.id):
            await asyncio.wait([task])

    async def own_space(self) -> MemberSpace:
        """Measure the member on this node, for a peer."""
        self._require_etcd()
        return await self._for_peer(self.members.own_space)

    async def defragment_own(self, request: MemberRequest) -> MemberResult:
        """Defragment the member on this node, for a peer. The locks are kept even if that hangs up."""
        self._require_etcd()
        task = self._spawn(self._for_peer(partial(self.members.defragment_own, request)))
        await asyncio.wait([task])
        return task.result()

    async def reasons(self) -> list[Reason]:
        """Return a note for the status while the last run is one that failed."""
        if not (run := self._failure):
            return []
        remedy = run.remedy or "run 'coordinator defrag' again"
        text = f"The {run.trigger} defrag of {format_time(run.started)} failed: {run.error}."
        return [Reason(level="note", text=text, remedy=f"{remedy[0].upper()}{remedy[1:]}.")]

    def abandon(self) -> None:
        """End the running work and any later one. A member that is being defragmented goes on by itself."""
        self._interrupter.fire()

    async def close(self) -> None:
        self.abandon()
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def _leading_peer(self) -> Member | None:
        """Return the member whose coordinator leads the runs, or None if this instance does."""
        if not self.members.rosters.per_node:
            return None
        roster, _ = await self.members.roster()
        node = min(roster.members, key=lambda node: roster.members[node].id)
        return None if node == roster.own else roster.members[node]

    async def _lead(self, run: Defrag, request: DefragRequest) -> None:
        run.status = "ok" if await self.runner.run(run, request) else "nothing-to-do"

    async def _follow(self, run: Defrag, leader: Member) -> None:
        while run.status == "running":
            for name, value in await self._peers.get_defrag(leader, run.id, _FOLLOW_SECONDS):
                setattr(run, name, value)

    async def _see_through(self, run: Defrag, work: Callable[[], Awaitable[None]], *, led: bool) -> None:
        try:
            async with self._interrupter.scope():
                await work()
        except Exception as error:
            if not isinstance(error, CoordinatorError | AbandonedError):
                log.exception("unexpected error in defrag")
            _fail(run, error)
            if not led:
                run.remedy = "the run may go on; see the log of the instance that leads it"
        finally:
            del self._running[run.id]
        self._ended(run, led=led)

    async def _for_peer(self, work: Callable[[], Awaitable[T]]) -> T:
        try:
            async with self._interrupter.scope():
                return await work()
        except NotFoundError:
            raise
        except (CoordinatorError, AbandonedError) as error:
            raise UnavailableError(*fields_of(error)) from error

    def _ended(self, run: Defrag, *, led: bool) -> None:
        run.activity = ""
        self._failure = run if run.status == "failed" else None
        if self._failure:
            log.error("defrag failed", run=run.id, error=run.error, remedy=run.remedy)
        else:
            log.info("defrag ended", run=run.id, status=run.status, freed=run.freed)
        if led:
            self._count.labels(run.status).inc()
            self._freed.inc(run.freed)
        for observe in self.after_run if led else self.after_followed_run:
            observe(run)

    def _remember(self, run: Defrag) -> None:
        self._runs[run.id] = run
        for run_id in list(self._runs)[:-REMEMBERED_RUNS]:
            if run_id not in self._running:
                del self._runs[run_id]

    def _spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        with contextlib.suppress(asyncio.CancelledError):
            if error := task.exception():
                log.error("this node's member was not defragmented", error=str(error))


def _new_run(run_id: str | None) -> Defrag:
    started = now().replace(microsecond=0)
    run_id = run_id or f"{int(started.timestamp())}-{secrets.token_hex(4)}"
    is_scheduled = run_id.startswith(SCHEDULED_PREFIX)
    return Defrag(id=run_id, trigger="scheduled" if is_scheduled else "on-demand", started=started)


def _fail(run: Defrag, error: Exception) -> None:
    run.status = "failed"
    run.error, run.remedy = fields_of(error)
    for step in run.pending:
        step.action = "not-reached"
