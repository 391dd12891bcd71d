"""`coordinator hold`: protects snapshots from removal."""

import click

from coordinator.cli import reports
from coordinator.cli.options import output_option
from coordinator.cli.settings import command
from coordinator.config.settings import Configuration
from coordinator.core.models import check_hold_duration
from coordinator.retention.models import HoldRequest


@command
@click.argument("names", nargs=-1, required=True, metavar="NAME...")
@click.option("--for", "duration", metavar="DURATION", help="How long, like 30d. Default: until released.")
@output_option("table", "json")
def hold(configuration: Configuration, names: tuple[str, ...], duration: str | None, output: str) -> int:
    """Protect snapshots from retention, prune and delete.

    A hold lasts until it expires or 'release' ends it. It does not stop a bucket's lifecycle rules.
    """
    request = HoldRequest(duration=duration if duration is None else check_hold_duration(duration))
    report = reports.run_for_each(configuration, names, lambda service, name: service.hold(name, request))
    return reports.show(report, output)
