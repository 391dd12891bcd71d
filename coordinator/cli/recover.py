"""`coordinator recover`: the group of commands that bring a whole cluster back."""

import click

from coordinator.cli.recover_apply import recover_apply
from coordinator.cli.recover_plan import recover_plan
from coordinator.cli.recover_undo import recover_undo


@click.group
def recover() -> None:
    """Bring a whole cluster back, on running hosts or on empty ones.

    Run 'recover plan' once, and then 'recover apply' on each control-plane host.
    """


recover.add_command(recover_plan, "plan")
recover.add_command(recover_apply, "apply")
recover.add_command(recover_undo, "undo")
