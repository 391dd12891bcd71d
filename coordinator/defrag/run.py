"""Carries out one run. `Runner.run` shows the steps in order, and any error ends the run."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from coordinator.core.errors import CoordinatorError, TransientError
from coordinator.defrag import plan
from coordinator.defrag.members import Cluster, Members
from coordinator.defrag.models import Defrag, DefragRequest, MemberStep


@dataclass(frozen=True)
class Journal:
    """What a compaction must know of the journal."""

    interval: float  # The seconds between its writes.
    # Takes etcd's cluster id. Returns the last revision in each store, or 0 where that is not known.
    stored: Callable[[str], Awaitable[Mapping[str, int]]]


@dataclass(frozen=True)
class Runner:
    """Plans a run and takes its steps, and writes what happens into the run's `Defrag`."""

    members: Members
    threshold: int
    save: Callable[[Defrag], Awaitable[None]]  # Takes a good snapshot and notes it in the run, or raises.
    journal: Journal | None

    async def plan(self, run: Defrag, request: DefragRequest) -> bool:
        """Write the plan into the run, and return whether there is anything to do. Raises to refuse it."""
        cluster = await self.members.healthy()
        run.nospace = plan.has_alarm(cluster.spaces, "NOSPACE")
        threshold = self.threshold if request.threshold is None else request.threshold
        run.members = plan.steps(cluster.spaces, request, threshold)
        if run.nospace and not request.compact:
            plan.require_gain(cluster.spaces)
        if run.pending:
            learners = sum(member.is_learner for member in cluster.membership.members)
            run.warnings += plan.warnings(cluster.spaces, request, learners)
        return bool(run.pending or run.nospace)

    async def run(self, run: Defrag, request: DefragRequest) -> bool:
        """Plan the run and carry it out. Return whether there was anything to do."""
        async with self.members.locks.one_run():
            run.activity = "checking the members"
            if not await self.plan(run, request):
                return False
            compact_to = 0
            if run.pending:
                # Before the snapshot, so that it holds all the history that is discarded.
                revision = max(space.revision for space in (await self.members.healthy()).spaces.values())
                run.activity = "saving a snapshot"
                await self.save(run)
                if request.compact:
                    await self._wait_for_journal(run, revision, allow_gap=request.allow_journal_gap)
                    compact_to = revision - self._spares_last_revision(request)
            cluster = await self.members.healthy()
            while run.pending:
                await self._take_step(run, _next_step(run, cluster), cluster, compact_to)
                cluster = await self.members.healthy()
            if plan.has_alarm(cluster.spaces, "NOSPACE"):
                await self._clear_alarm(run, request, cluster)
            return True

    def _spares_last_revision(self, request: DefragRequest) -> bool:
        """Whether the journal needs it. That reads it again when it reconnects, and etcd drops a delete."""
        return self.journal is not None and not request.allow_journal_gap

    async def _take_step(self, run: Defrag, step: MemberStep, cluster: Cluster, compact_to: int) -> None:
        run.activity = f"defragmenting the member on {step.node}"
        step.action = "failed"  # Unless it gets to the end.
        try:
            step.result = await self.members.defragment(step.node, cluster, compact_to)
        except CoordinatorError as error:
            if compact_to and not run.compacted_to:
                run.warnings.append(f"the history may have been compacted up to revision {compact_to}")
            raise type(error)(f"defragment the member on {step.node}: {error.cause}", error.remedy) from error
        step.action, run.compacted_to = "defragmented", compact_to or None

    async def _wait_for_journal(self, run: Defrag, revision: int, *, allow_gap: bool) -> None:
        """Wait until the journal has stored `revision` everywhere, since it catches up from the history."""
        if not self.journal:
            return
        run.activity = "waiting for the journal"
        _, membership = await self.members.roster()
        limits = self.members.deadlines
        deadline = time.monotonic() + self.journal.interval + limits.journal
        while True:
            stored = await self.journal.stored(membership.cluster_id)
            if not (behind := ", ".join(store for store, last in stored.items() if last < revision)):
                return
            if time.monotonic() >= deadline:
                break
            await asyncio.sleep(limits.stream_poll)
        cause = f"the journal in {behind} has not stored revision {revision}"
        if not allow_gap:
            raise TransientError(
                f"{cause}, so a compaction would leave a gap in it",
                "see 'coordinator status' for why it is behind, or accept the gap with --allow-journal-gap",
            )
        run.warnings.append(f"{cause}, so it gets a gap, and starts a new window")

    async def _clear_alarm(self, run: Defrag, request: DefragRequest, cluster: Cluster) -> None:
        run.activity = "clearing the NOSPACE alarm"
        plan.require_room(
            cluster.spaces, compacted=request.compact, spared=self._spares_last_revision(request)
        )
        node = next(node for node in cluster.spaces if self.members.is_direct(node, cluster.roster))
        await self.members.upkeep.clear_nospace(cluster.spaces[node].url)
        run.alarm_cleared = True


def _next_step(run: Defrag, cluster: Cluster) -> MemberStep:
    """Return the next member to defragment. The leader comes last, even if it has changed since the plan."""
    if {step.node for step in run.members} != cluster.spaces.keys():
        raise TransientError("etcd's members have changed since the plan", "run the command again")
    return min(run.pending, key=lambda step: cluster.spaces[step.node].leader)
