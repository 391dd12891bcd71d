"""`coordinator prune`: applies the retention settings now."""

from collections import Counter

import click

from coordinator.cli import reports
from coordinator.cli.options import output_option
from coordinator.cli.settings import command
from coordinator.config.settings import Configuration
from coordinator.core.errors import UsageError
from coordinator.core.names import check_prefix
from coordinator.retention.models import PruneRequest


@command
@click.option("--name", metavar="PREFIX", help="Prune the snapshots with this prefix. Default: on-demand.")
@click.option("--scheduled", is_flag=True, help="Prune this cluster's scheduled snapshots instead.")
@click.option(
    "--former", is_flag=True, help="Remove snapshots from before a restore or wipe, or of clusters now gone."
)
@click.option("--dry-run", is_flag=True, help="Only say what would be removed.")
@output_option("table", "json")
def prune(
    configuration: Configuration, name: str | None, scheduled: bool, former: bool, dry_run: bool, output: str
) -> int:
    """Remove the snapshots that retention does not keep.

    It says why each copy stays or goes. Each store has its own retention. An append-only one loses nothing.
    With recovery-kit-to, the recovery kits that nothing needs any more are removed too.
    """
    if scheduled + former + (name is not None) > 1:
        raise UsageError("--name, --scheduled and --former each choose what to prune", "give one")
    request = PruneRequest(
        name=name if name is None else check_prefix(name), scheduled=scheduled, former=former, dry_run=dry_run
    )
    report = reports.run(configuration, lambda service: service.prune(request))
    code = reports.show(report, output)
    subject = "scheduled copies" if scheduled else f"copies with the prefix {request.prefix}"
    subject = "copies of former histories" if former else subject
    actions = Counter(copy.action for copy in report.copies)
    counts = ", ".join(f"{count} {action}" for action, count in actions.items())
    hint = "see --name and --scheduled for others"
    click.echo(f"{len(report.copies)} {subject}: {counts or hint}", err=True)
    return code
