"""`coordinator rescue`: makes a snapshot from a stopped member's data directory."""

import os
from dataclasses import replace
from pathlib import Path

import click

from coordinator.app.unsupported import require_etcd
from coordinator.cli.options import absolute_path, output_option
from coordinator.cli.output import print_json, print_lines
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
    help="The data directory of a stopped etcd member. It is only read.",
)
@click.option("--to", "target", required=True, metavar="FILE", callback=absolute_path, help="The new file.")
@click.option(
    "--allow-newer-etcd",
    is_flag=True,
    help="Accept an etcd that is newer than the data. The older etcd may then refuse the snapshot.",
)
@output_option("table", "json")
def rescue(
    configuration: Configuration, source: Path, target: Path, output: str, allow_newer_etcd: bool = False
) -> None:
    """Make a snapshot from a stopped etcd member's data.

    Use it when quorum is lost and no backup is recent. It needs an etcd program of the minor version that
    wrote the data, on PATH or named by --etcd-binary.
    """
    from coordinator.host.installation import kubeadm_member
    from coordinator.recover.steps import steps_after_rescue
    from coordinator.restore import rescue as rescuing
    from coordinator.restore.config import RestoreConfig
    from coordinator.restore.revision_bump import revision_by_clock

    settings = configuration.settings
    # A host on SQLite may be given the data of another host's etcd.
    if not any(os.path.isdir(source / part) for part in ("member", "etcd/member", "snap")):
        is_sqlite = source.name == "state.db" or os.path.exists(source / "state.db")
        require_etcd("rescue", "sqlite" if is_sqlite else settings.datastore)
    # By default the work is done beside the result, as that disk was chosen to hold a database.
    config = replace(RestoreConfig.of(settings), work_directory=settings.drill_dir or target.parent)
    rescued = run_until_signal(
        lambda: rescuing.rescue(source, target, config, allow_newer_etcd=allow_newer_etcd)
    )
    if output == "json":
        print_json(rescued)
        return
    lines = [
        f"Wrote {rescued.path} with {rescued.snapshot.keys} keys at revision {rescued.snapshot.revision}.",
        *(f"Cleared the alarm {alarm}." for alarm in rescued.cleared_alarms),
        "This member may have lagged, and a crash can cost it its last acknowledged writes.",
        "If you have others, rescue them too and take the highest revision. Next:",
        *steps_after_rescue(target, Path(rescued.source), revision_by_clock(), kubeadm_member()),
    ]
    print_lines(lines)
