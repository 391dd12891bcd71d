"""Connects the ledger to the parts whose work it records."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from datetime import datetime
from functools import partial

from coordinator.app.coordinator import Coordinator
from coordinator.backup.models import CopyResult, Round
from coordinator.config.repositories import StoreName
from coordinator.core.cron import Schedule
from coordinator.core.readable import readable_size
from coordinator.core.tasks import background
from coordinator.defrag.models import Defrag
from coordinator.repository.copies import Copy
from coordinator.repository.ledger import Ledger
from coordinator.repository.ledger_entries import (
    NO_QUORUM,
    Entry,
    LedgerCopy,
    cluster_of,
    drill_entry,
    problem_of,
)
from coordinator.retention.models import Verdict

_COPIES_PER_ENTRY = 200


@contextlib.asynccontextmanager
async def recording(coordinator: Coordinator, *, serving: bool) -> AsyncIterator[None]:
    """Record rounds, drills, defrags, deletions and holds during the block, and write the rest at its end."""
    ledger, retention = coordinator.ledger, coordinator.retention
    schedule = coordinator.settings.schedule if serving else None
    coordinator.after_round.append(lambda round_: ledger.add(round_entry(round_, schedule)))
    coordinator.after_round.append(partial(_add_gate_holds, ledger))
    coordinator.after_drill.append(
        lambda ended: ledger.add(drill_entry(ended.store, ended.copy, ended.drill, ended.trigger))
    )
    coordinator.defrag.after_run.append(lambda run: ledger.add(_defrag_entry(run)))
    retention.remover.after_removal.append(partial(_add_deletions, ledger))
    retention.after_hold.append(partial(_add_holds, ledger))

    async def write(store: StoreName) -> None:
        supervisor, job = coordinator.supervisor, f"ledger-{store}"
        report = partial(supervisor.report, job)
        await supervisor.supervised(job, partial(ledger.run, store, serving=serving, report=report))

    try:
        async with background(*map(write, coordinator.storage.stores)):
            yield
    finally:
        await ledger.flush()


def round_entry(round_: Round, schedule: Schedule | None) -> Entry:
    """Describe a round that has ended. `schedule` is that of the service, if one runs."""
    gate_errors = "; ".join(round_.gate.errors) if round_.gate else ""
    return Entry(
        kind="round",
        time=round_.started,
        round=round_.id,
        trigger=round_.trigger,
        result=round_.status,
        detail=f"its gate failed: {gate_errors}" if round_.gate_failed else "",
        overdue=_overdue(schedule, round_.started) if schedule else None,
        copies=[
            LedgerCopy(store=copy.store, name=copy.name, node=copy.node, problem=_problem(copy))
            for copy in round_.snapshots
        ],
    )


def _defrag_entry(run: Defrag) -> Entry:
    done = ", ".join(step.node for step in run.members if step.result)
    facts = [
        run.error,
        f"defragmented {done}, which freed {readable_size(run.freed)}" if done else "",
        f"compacted up to revision {run.compacted_to}" if run.compacted_to else "",
        "cleared the NOSPACE alarm" if run.alarm_cleared else "",
    ]
    detail = "; ".join(filter(None, facts))
    return Entry(kind="defrag", time=run.started, result=run.status, trigger=run.trigger, detail=detail)


def _overdue(schedule: Schedule, started: datetime) -> datetime:
    """Return the time by which the next tick counts as missed: halfway to the one after it."""
    due = schedule.next_after(started)
    return due + (schedule.next_after(due) - due) / 2


def _problem(copy: CopyResult) -> str:
    if copy.error:
        return f"failed: {copy.error}"
    if copy.suspect:
        return f"suspect, because {copy.suspect}"
    return "" if copy.quorum else NO_QUORUM


def _add_deletions(ledger: Ledger, removed: Sequence[tuple[Copy, Verdict]]) -> None:
    """Add one entry for each cluster and reason. A copy's problem is kept, since its notes go with it."""
    groups: dict[tuple[str, ...], list[Copy]] = {}
    for copy, verdict in removed:
        groups.setdefault((verdict.reason, *cluster_of(copy).values()), []).append(copy)
    for (reason, uid, etcd_id), copies in groups.items():
        listed = [LedgerCopy(store=copy.store, name=copy.name, problem=problem_of(copy)) for copy in copies]
        for start in range(0, len(listed), _COPIES_PER_ENTRY):
            part = listed[start : start + _COPIES_PER_ENTRY]
            ledger.add(
                Entry(kind="deletion", detail=reason, copies=part, cluster_uid=uid, etcd_cluster_id=etcd_id)
            )


def _add_gate_holds(ledger: Ledger, round_: Round) -> None:
    held = [LedgerCopy(store=copy.store, name=copy.name) for copy in round_.snapshots if copy.held_until]
    if round_.gate and held:
        ledger.add(Entry(kind="hold", detail=f"held for {round_.gate.hold} by a save's gate", copies=held))


def _add_holds(ledger: Ledger, verdicts: Sequence[Verdict]) -> None:
    for action, kind in (("held", "hold"), ("released", "release")):
        if done := [verdict for verdict in verdicts if verdict.action == action]:
            copies = [LedgerCopy(store=verdict.store, name=verdict.name) for verdict in done]
            ledger.add(Entry(kind=kind, detail=done[0].reason, copies=copies))
