"""`coordinator recover undo`: puts back what `recover apply` moved on this host."""

from functools import partial

import click

from coordinator.cli.recover_host import host_options, run_on_host
from coordinator.cli.settings import command
from coordinator.config.settings import Configuration


@command
@host_options
@click.option("--plan", default="", metavar="ID", help="The plan to take back. An earlier one must be named.")
def recover_undo(configuration: Configuration, plan: str, dry_run: bool, yes: bool, wait: str) -> int:
    """Take back the newest recovery on this host, whether it has finished or not.

    It needs only the host's progress record, and ignores all settings but those of the log. The recovered
    data is moved aside, and not deleted. Run it as root on each host that has applied the plan.
    """
    from coordinator.recover.undo import undo_recovery

    settings = configuration.settings
    work = partial(undo_recovery, settings, plan_id=plan)
    return run_on_host(work, settings, dry_run=dry_run, yes=yes, wait=wait)
