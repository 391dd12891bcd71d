"""`coordinator recover apply`: does this host's part in a recovery plan."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from coordinator.cli.options import absolute_path
from coordinator.cli.reading import Reading, open_stores
from coordinator.cli.recover_host import host_options, run_on_host
from coordinator.cli.settings import command
from coordinator.config.settings import Configuration

if TYPE_CHECKING:
    from coordinator.recover.plan import Plan
    from coordinator.recover.runner import Operator
    from coordinator.repository.ledger_entries import Entry


@command
@click.argument("file", callback=absolute_path)
@host_options
@click.option(
    "--replace-other-cluster",
    is_flag=True,
    help="Go on if this host holds another cluster, such as a newly installed one, and move that aside.",
)
def recover_apply(
    configuration: Configuration, file: Path, dry_run: bool, yes: bool, wait: str, replace_other_cluster: bool
) -> int:
    """Do this host's part in the plan FILE. Run it as root on each control-plane host.

    It checks everything first. Then it stops the host's services, moves the old data aside, puts the restored
    data in its place, and starts them again. After an interruption, run it again. Exit code 3 means that it
    waits for another host, and must be run again.
    """
    from coordinator.recover.apply import HostRecovery
    from coordinator.recover.plan_file import read_plan
    from coordinator.recover.procedure import WaitingError
    from coordinator.repository.ledger import record_entries

    settings, plan = configuration.settings, read_plan(file)

    async def work(operator: "Operator") -> None:
        result = ""  # It stays empty if the run changes nothing, as a dry run or a refusal.

        async def confirm() -> None:
            nonlocal result
            await operator.confirm()
            result = "failed"

        async with open_stores(settings, Reading(as_of=plan.point.as_of)) as stores:
            try:
                await HostRecovery(
                    plan,
                    settings,
                    stores,
                    replace(operator, confirm=confirm),
                    replace_other=replace_other_cluster,
                    for_others=shlex.join(["coordinator", "recover", "apply", file.name]),
                ).run()
                result = result and "ok"
            except WaitingError:
                result = result and "waiting"
                raise
            finally:
                if result and not plan.point.as_of:
                    await record_entries(settings, stores, [_entry(plan, result)])

    return run_on_host(work, settings, dry_run=dry_run, yes=yes, wait=wait)


def _entry(plan: "Plan", result: str) -> "Entry":
    from coordinator.repository.ledger_entries import Entry

    return Entry(
        kind="restore",
        trigger="recover",
        result=result,
        detail=f"plan {plan.id}: revision {plan.point.revision} from {plan.point.location}",
        cluster_uid=plan.cluster_uid,
        etcd_cluster_id=plan.point.etcd_cluster_id,
    )
