"""`coordinator release`: ends holds."""

import click

from coordinator.cli import reports
from coordinator.cli.options import output_option
from coordinator.cli.settings import command
from coordinator.config.settings import Configuration


@command
@click.argument("names", nargs=-1, required=True, metavar="NAME...")
@output_option("table", "json")
def release(configuration: Configuration, names: tuple[str, ...], output: str) -> int:
    """End the hold on snapshots, so that they can be removed."""
    report = reports.run_for_each(configuration, names, lambda service, name: service.release(name))
    return reports.show(report, output)
