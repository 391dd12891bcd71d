"""Runs the steps of `apply` or `undo`, and records each, so that a later run goes on where this one ended."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta

from coordinator.core.errors import PermanentError, describe
from coordinator.core.threads import in_thread
from coordinator.recover import reports
from coordinator.recover.own_service import STOP_STEP
from coordinator.recover.procedure import Procedure, Step, WaitingError
from coordinator.recover.records import Record


@dataclass(frozen=True)
class Operator:
    """Whoever runs the command: what they asked for, and how to talk to them."""

    say: Callable[[str], None]
    warn: Callable[[str], None]
    confirm: Callable[[], Awaitable[None]]  # Raises unless they agree.
    command: str  # As they would type it again.
    dry_run: bool = False
    wait: timedelta = timedelta(minutes=15)  # For other hosts.

    def say_all(self, lines: Sequence[str]) -> None:
        for line in lines:
            self.say(line)


async def run_steps(procedure: Procedure, steps: Sequence[Step], operator: Operator) -> None:
    """Run the steps that have not ended, close the record's phase, and say what is left and what is next."""
    progress = procedure.job.progress
    record = progress.record
    names = [step.name for step in steps]
    first_stop = names.index(STOP_STEP) if STOP_STEP in names else 0
    try:
        for index, step in enumerate(steps):
            is_new = step.name not in record.steps
            if not (is_new or _has_lapsed(step, record)):
                continue
            if is_new:
                record.current = step.name
                record.stopped |= record.phase == "applying" and index >= first_stop
                await in_thread(progress.save)
            operator.say(f"Step {index + 1} of {len(steps)}: {step.text}")
            await _run(step)
            if is_new:
                record.steps.append(step.name)
                await in_thread(progress.save)
        if record.phase == "undoing":
            await in_thread(progress.undo)  # The directories that were made, and whatever else is left.
        await in_thread(progress.remove_empty_leftovers)
    except WaitingError:
        raise
    except (Exception, asyncio.CancelledError):
        operator.say_all(reports.state_after_failure(record, steps, operator.command))
        raise
    record.phase = "applied" if record.phase == "applying" else "undone"
    await in_thread(progress.save)
    await say_done(procedure, operator, f"Plan {record.plan.id} is {record.phase} on {record.node}.")


async def say_done(procedure: Procedure, operator: Operator, headline: str) -> None:
    """Say what a finished recovery has left on the host, and what to run next."""
    left = await in_thread(reports.what_is_left, procedure.job.progress)
    following = await procedure.next_steps() if procedure.job.progress.record.stopped else []
    operator.say_all([headline, *left, *following])


def _has_lapsed(step: Step, record: Record) -> bool:
    """Whether a step that has ended must run again, since a reboot may have started what it stopped."""
    return bool(step.until) and step.until not in (*record.steps, record.current)


async def _run(step: Step) -> None:
    try:
        await step.run()
    except OSError as error:
        raise PermanentError(f"{error.filename or step.name}: {describe(error)}") from error
