"""`coordinator defrag`: gives the free pages of etcd's members back, one member at a time."""

import asyncio
from dataclasses import replace

import click

from coordinator.cli.options import output_option, yes_option
from coordinator.cli.output import complain, print_json, print_table, printable, require_yes
from coordinator.cli.settings import command
from coordinator.config.settings import Configuration
from coordinator.core.errors import CoordinatorError, UsageError
from coordinator.core.readable import readable_size
from coordinator.defrag.models import SNAPSHOT_PREFIX, Defrag, DefragRequest, MemberStep

# Not another state-dir, as for other commands: the locks there keep a defrag apart from the service's work.
_IGNORED_FLAGS = "drop that, or change the service's settings and restart it"


@command
@click.option("--dry-run", is_flag=True, help="Only show the plan.")
@yes_option
@click.option("--compact", is_flag=True, help="First discard etcd's history, and defragment every member.")
@click.option(
    "--allow-journal-gap", is_flag=True, help="With --compact: go on even if the journal is behind."
)
@output_option("table", "json")
def defrag(
    configuration: Configuration,
    dry_run: bool,
    yes: bool,
    compact: bool,
    allow_journal_gap: bool,
    output: str,
) -> int:
    """Defragment etcd, one member at a time, the leader last.

    It needs every member to be healthy, saves a snapshot first, and clears a NOSPACE alarm once there is
    room. It shows its plan and asks first.
    """
    if allow_journal_gap and not compact:
        raise UsageError("--allow-journal-gap needs --compact")
    given = dict(configuration.given)
    threshold = configuration.settings.defrag_threshold if given.pop("defrag-threshold", None) else None
    configuration = replace(configuration, given=given)  # The request carries it, so no service ignores it.
    request = DefragRequest(compact=compact, allow_journal_gap=allow_journal_gap, threshold=threshold)
    run = asyncio.run(_run(configuration, request.model_copy(update={"dry_run": True})))
    shown: list[str] = []
    if run.status != "failed" and not dry_run:  # Also with nothing to do, which ends an earlier failure.
        if run.status == "planned":
            _print(run, request, err=True)
            if not yes:
                require_yes(_question(run), "nothing was changed")
        shown, nodes = run.warnings, [step.node for step in run.pending]
        run = asyncio.run(_run(configuration, request.model_copy(update={"nodes": nodes})))
    if output == "json":
        print_json(run)
    else:
        _print(run.model_copy(update={"warnings": [w for w in run.warnings if w not in shown]}), request)
    if run.status == "failed":
        raise CoordinatorError(run.error, run.remedy)
    return 0


async def _run(configuration: Configuration, request: DefragRequest) -> Defrag:
    """Start the run and wait for its end, saying what it is doing."""
    from coordinator.api import dispatch
    from coordinator.api.client import ApiClient

    async with dispatch.operations(configuration, remedy=_IGNORED_FLAGS) as operations:
        run, said = await operations.defrag.start_defrag(request), ""
        if run.status == "running" and isinstance(operations, ApiClient):
            complain(f"the service does this as run {run.id}, and goes on if this command is stopped", "note")
        while run.status == "running":
            if run.activity != said:
                said = run.activity
                click.echo(printable(f"{said} ..."), err=True)
            run = await operations.defrag.get_defrag(run.id, wait=0.5)
        return run


def _question(plan: Defrag) -> str:
    if not plan.pending:
        return "Clear the NOSPACE alarm?"
    return f"Defragment etcd on {', '.join(printable(step.node) for step in plan.pending)}?"


def _print(run: Defrag, request: DefragRequest, *, err: bool = False) -> None:
    if run.members:
        rows = (
            (
                step.node,
                "leader" if step.leader else "follower",
                readable_size(step.size),
                readable_size(step.in_use),
                step.action,
                _note(step),
            )
            for step in run.members
        )
        print_table(("Node", "Role", "Size", "In use", "Action", "Note"), rows, err=err)
    lines = _intentions(run, request) if run.status == "planned" else _outcomes(run)
    if run.freed:
        lines.append(f"Freed {readable_size(run.freed)} in all.")
    for line in lines:
        click.echo(printable(line), err=err)
    for warning in run.warnings:
        complain(warning, "warning")


def _note(step: MemberStep) -> str:
    done = step.result
    return f"now {readable_size(done.size)}, after {done.seconds:.1f} s" if done else step.reason


def _intentions(plan: Defrag, request: DefragRequest) -> list[str]:
    lines = []
    if plan.pending:
        lines.append(f"First a snapshot of every member is saved, with the prefix {SNAPSHOT_PREFIX}.")
        if request.compact:
            lines.append("Then etcd's history is compacted. If the journal is on, it gets to store it first.")
        lines.append(
            "Each member answers no request while it is defragmented, and catches up before the next."
        )
    if plan.nospace:
        lines.append("The NOSPACE alarm is cleared once every member has room.")
    return lines


def _outcomes(run: Defrag) -> list[str]:
    happened = {
        "Nothing to do.": run.status == "nothing-to-do",
        f"Saved {', '.join(run.snapshots)}.": run.snapshots,
        f"Compacted the history up to revision {run.compacted_to}.": run.compacted_to,
        "Cleared the NOSPACE alarm, so etcd takes writes again.": run.alarm_cleared,
    }
    return [line for line, applies in happened.items() if applies]
