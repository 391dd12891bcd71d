"""`coordinator recover undo`: puts back what `recover apply` moved on this host."""

from functools import partial

from coordinator.cli.recover_host import host_options, run_on_host
from coordinator.cli.settings import command
from coordinator.config.settings import Configuration


@command
@host_options
def recover_undo(configuration: Configuration, dry_run: bool, yes: bool, wait: str) -> int:
    """Take back the newest recovery on this host, whether it has finished or not.

    It needs only the host's progress record, and ignores all settings but those of the log. The recovered
    data is moved aside, and not deleted. Run it as root on each host that has applied the plan.
    """
    from coordinator.recover.undo import undo_recovery

    settings = configuration.settings
    return run_on_host(partial(undo_recovery, settings), settings, dry_run=dry_run, yes=yes, wait=wait)
