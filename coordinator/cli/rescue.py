from dataclasses import replace
from pathlib import Path

import click

from coordinator.cli.options import absolute_path, output_option
from coordinator.cli.output import print_json, printable
from coordinator.cli.running import run_until_signal
from coordinator.cli.settings import command
from coordinator.config.settings import Configuration


@command
@click.option(
    "--from-data-dir",
    "source",
    required=True,
    metavar="DIR",
    callback=absolute_path,
    help="A stopped member's data. It is only read.",
)
@click.option("--to", "target", required=True, metavar="FILE", callback=absolute_path, help="A new file.")
@click.option(
    "--allow-newer-etcd",
    is_flag=True,
    help="Go on with an etcd that is newer than the data. The data's own version may then refuse the result.",
)
@output_option("table", "json")
def rescue(
    configuration: Configuration, source: Path, target: Path, output: str, allow_newer_etcd: bool = False
) -> None:
    """Make a snapshot from a stopped member's data, when quorum is lost and no backup is recent.

    It needs an etcd of the data's own minor version, on PATH or named by etcd-binary.
    """
    from coordinator.host.installation import kubeadm_member
    from coordinator.recover.steps import steps_after_rescue
    from coordinator.restore import rescue as rescuing
    from coordinator.restore.config import RestoreConfig
    from coordinator.restore.revision_bump import revision_by_clock

    settings = configuration.settings
    # Beside the result by default, as that disk was chosen to hold a database.
    toolkit = replace(RestoreConfig.of(settings), work_directory=settings.drill_dir or target.parent)
    rescued = run_until_signal(
        lambda: rescuing.rescue(source, target, toolkit, allow_newer_etcd=allow_newer_etcd)
    )
    if output == "json":
        print_json(rescued.model_dump(mode="json"))
        return
    lines = [
        f"Wrote {rescued.path} with {rescued.snapshot.keys} keys at revision {rescued.snapshot.revision}.",
        *(f"Cleared the alarm {alarm}." for alarm in rescued.cleared_alarms),
        "This member may have lagged, and a crash can cost it its last acknowledged writes.",
        "If you have others, rescue them too and take the highest revision. Next:",
        *steps_after_rescue(target, Path(rescued.source), revision_by_clock(), kubeadm_member()),
    ]
    click.echo("\n".join(map(printable, lines)))
