import click

from coordinator.cli import reports
from coordinator.cli.options import output_option
from coordinator.cli.settings import command
from coordinator.config.repositories import StoreName
from coordinator.config.settings import Configuration


@command
@click.argument("names", nargs=-1, required=True, metavar="NAME...")
@click.option("--store", type=click.Choice(["local", "s3"]), help="Only from this store. Default: from both.")
@output_option("table", "json")
def delete(configuration: Configuration, names: tuple[str, ...], store: StoreName | None, output: str) -> int:
    """Remove snapshots, with their records and any upload that still waits.

    An S3 copy of that name which is another cluster's stays, unless you pass --store s3.
    """
    report = reports.run_for_each(configuration, names, lambda keeper, name: keeper.delete(name, store))
    return reports.show(report, output)
