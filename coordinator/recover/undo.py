"""`recover undo`: takes back the newest recovery on this host, from its progress record alone."""

from coordinator.config.settings import Settings
from coordinator.core.errors import NotFoundError, PermanentError
from coordinator.core.threads import entered_in_thread, in_thread
from coordinator.host.machine import Machine
from coordinator.recover import checks, reports
from coordinator.recover.point_data import PointData
from coordinator.recover.procedure import Job, Procedure, Step
from coordinator.recover.procedures import procedure_for
from coordinator.recover.progress import Progress
from coordinator.recover.records import RECORDS, Record, only_recovery, read_records
from coordinator.recover.runner import Operator, run_steps
from coordinator.recover.steps import comment
from coordinator.recover.waits import PollingWaits
from coordinator.restore.config import RestoreConfig


async def undo_recovery(settings: Settings, operator: Operator, plan_id: str = "") -> None:
    """Undo the newest recovery that is not undone, or go on with an undo that was interrupted.

    Once a later recovery has been undone, `plan_id` must name this one, so that a repeated command is safe.
    """
    machine = Machine()
    await in_thread(checks.require_root, machine)
    async with entered_in_thread(lambda: only_recovery(machine)):
        records = await in_thread(read_records, machine)
        files = [file for file, record in records.items() if record.phase != "undone"]
        if not files:
            reason = "each recovery on this host is undone already" if records else f"{RECORDS} has no record"
            raise NotFoundError(f"there is nothing to undo: {reason}", "run this where a plan was applied")
        progress = Progress(files[-1], records[files[-1]], operator.warn)
        record = progress.record
        _require_meant(record, [*records.values()][-1], plan_id)
        if lost := await in_thread(progress.lost):
            raise PermanentError(
                f"plan {record.plan.id} cannot be undone: what it moved aside is gone: {', '.join(lost)}",
                "put that back, or restore an earlier point with a new plan"
                if record.phase == "applied"
                else f"put that back; {reports.giving_up(progress)}",
            )
        if record.phase != "undoing":  # In memory only, until the first step begins.
            record.applied_steps = list(dict.fromkeys(filter(None, [*record.steps, record.current])))
            record.phase, record.steps, record.current = "undoing", [], ""
        procedure = _procedure(settings, machine, progress, operator)
        only_files = Step("files", "Take back the changes to files.", lambda: in_thread(progress.undo))
        steps = procedure.undo_steps() if record.stopped else [only_files]
        operator.say_all(reports.what_undo_does(progress, steps))
        if operator.dry_run:
            operator.say("This was a dry run, and nothing was changed.")
            return
        await operator.confirm()
        await run_steps(procedure, steps, operator)
        if record.stopped and not record.empty:
            operator.say_all(
                comment(
                    "Once the cluster is up, run 'coordinator save' where the coordinator runs. Until then, "
                    "the newest snapshot may be one of the recovered data."
                )
            )


def _require_meant(record: Record, newest: Record, plan_id: str) -> None:
    """Raise unless the operator means to undo `record`, the last recovery that is in effect."""
    in_effect = record.plan.id
    remedy = f"to take that back, add --plan {in_effect}"
    if record.empty:
        remedy += f", which leaves {record.node} empty, as it was before"
    if plan_id and plan_id != in_effect:
        raise PermanentError(f"the last plan that is in effect here is {in_effect}, not {plan_id}", remedy)
    if not plan_id and newest is not record and record.phase != "undoing":
        cause = f"plan {newest.plan.id} is undone already, and this host runs on the earlier plan {in_effect}"
        raise PermanentError(cause, remedy)


def _procedure(settings: Settings, machine: Machine, progress: Progress, operator: Operator) -> Procedure:
    record = progress.record
    job = Job(
        plan=record.plan,
        host=record.host,
        kit=None,
        settings=settings,
        machine=machine,
        progress=progress,
        data=PointData(record.plan, record.host, {}, RestoreConfig(progress.file.parent)),
        waits=PollingWaits(operator.wait, operator.say),
        say=operator.say,
        command="coordinator recover undo",
        replaces_cluster=record.replaces_cluster,
    )
    return procedure_for(record.plan)(job)
