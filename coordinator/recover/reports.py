"""The text with which `apply` and `undo` say what they will do, and what they have left on the host."""

import shlex
from collections.abc import Sequence

from coordinator.core.times import format_time
from coordinator.recover.procedure import Job, Step
from coordinator.recover.progress import Progress
from coordinator.recover.records import Record


def what_apply_does(job: Job, steps: Sequence[Step], kit_paths: Sequence[str], *, in_full: bool) -> list[str]:
    """Describe this host's part in a plan. `in_full` lists each path that the kit would write."""
    plan, point, host, record = job.plan, job.plan.point, job.host, job.progress.record
    nodes = ", ".join(one.node for one in plan.hosts)
    lines = [
        f"Plan {plan.id}, made at {format_time(plan.created)}, returns the {plan.kind} cluster to "
        f"{format_time(point.time)}, revision {point.revision}.",
        f"This host is {host.node} at {host.address}. The plan's hosts are {nodes}.",
    ]
    if record.current:
        lines.append("The recovery was begun here, and goes on where it stopped.")
    elif record.empty:
        lines.append("It has none of that cluster's data. Whatever is in the way is moved aside.")
    else:
        lines.append("Its present data is moved aside, so the cluster loses all changes since that time.")
    lines += _listed(steps, record)
    if kit_paths and in_full:
        lines += [f"The recovery kit {host.kit} would write:", *(f"  {_kit_line(job, p)}" for p in kit_paths)]
    elif kit_paths:
        lines.append(f"The recovery kit {host.kit} writes {len(kit_paths)} paths, which --dry-run lists.")
    return lines


def what_undo_does(progress: Progress, steps: Sequence[Step]) -> list[str]:
    """Describe the undoing of a recovery on this host."""
    record = progress.record
    moved = [change for change in progress.pending() if change.action == "aside" and not change.absent]
    lines = [f"This takes back plan {record.plan.id} on {record.node}."]
    if record.stopped:
        result = "returns to the data that it had before, without the changes since the recovery"
        if record.empty:
            result = "had none of this cluster's data before, so it will no longer serve the cluster"
        lines.append(f"The host {result}. Undo it on every host that has applied the plan.")
    return [*lines, *_listed(steps, record), *(f"It puts back {change.path}" for change in moved)]


def what_is_left(progress: Progress) -> list[str]:
    """Say which hidden directories hold something, and how to remove them. Blocking."""
    directories = progress.leftovers()
    if not directories:
        return []
    if progress.record.phase == "undone":
        text = "What the recovery wrote, its data included, is kept in the directories below. They hold"
        when = "When you no longer need them"
    else:
        text = "What the recovery moved aside is kept in the directories below. They may hold"
        when = "'coordinator recover undo' needs them. When you are sure of the result"
    return [
        f"{text} the cluster's Secrets and private keys. {when}, remove them:",
        *(f"  rm -r {shlex.quote(str(directory))}" for directory in directories),
    ]


def state_after_failure(record: Record, steps: Sequence[Step], command: str) -> list[str]:
    """Say what state an interrupted `apply` or `undo` has left the host in, and the ways on."""
    number = next((n for n, step in enumerate(steps, 1) if step.name == record.current), 1)
    where = f"stopped in step {number} of {len(steps)}"
    if record.phase == "undoing":
        back = " The earlier files are back. If they do not start, repair them or apply a plan."
        state = f"The undo {where}, so this host's services may be down.{back if record.is_put_back else ''}"
        return [state, f"To go on, run: {command}"]
    if not record.stopped:
        state = "No service was stopped, and the host's own files are as they were."
    else:
        state = "This host's services may be down. Nothing was deleted."
    return [
        f"The recovery {where}. {state}",
        f"To go on from there, run: {command}",
        "To put the host back as it was, run: coordinator recover undo",
    ]


def giving_up(progress: Progress) -> str:
    """Return the remedy for a recovery that can be neither finished nor undone."""
    return f"if that cannot be done, move {progress.file} away, and apply a new plan to the host as it is"


def _listed(steps: Sequence[Step], record: Record) -> list[str]:
    return [
        f"  {number}. {step.text}{' (done)' if step.name in record.steps else ''}"
        for number, step in enumerate(steps, 1)
    ]


def _kit_line(job: Job, path: str) -> str:
    entry = job.kit.entries.get(path) if job.kit else None
    if entry is None:
        return path
    if entry.type == "link":
        return f"{path} -> {entry.target}"
    return f"{path}{'/' if entry.type == 'directory' else ''} (mode {entry.mode:04o})"
