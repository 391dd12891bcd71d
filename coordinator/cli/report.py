"""`coordinator report`: what happened to the backups in a period, from the ledger."""

from typing import TYPE_CHECKING

import click

from coordinator.cli.options import output_option
from coordinator.cli.output import EXIT_CODES, complain, print_json, print_lines, print_table
from coordinator.cli.reading import EVERYTHING, Reading, open_stores, reading_options
from coordinator.cli.running import run_until_signal
from coordinator.cli.settings import command
from coordinator.cli.times import typed_times
from coordinator.config.settings import Configuration
from coordinator.core.errors import UsageError
from coordinator.core.times import format_time

if TYPE_CHECKING:
    from coordinator.status.report.models import Report


@command
@click.option(
    "--since", default="90d", metavar="TIME", help="Start here, like 30d or 2026-01-01. Default: 90d."
)
@click.option("--all", "everything", is_flag=True, help="List every row. JSON always does.")
@reading_options
@output_option("table", "json", "html")
def report(
    configuration: Configuration, since: str, everything: bool, output: str, reading: Reading = EVERYTHING
) -> int:
    """List the rounds, drills, restores, deletions and gaps of a period.

    It reads the ledger in the stores, which outlives the copies, and needs neither etcd nor a service. It
    states the longest gap between good backups. HTML is one file with a timeline. Exit code 3 means that a
    part of the ledger could not be read.
    """
    from coordinator.repository.ledger import writer_of
    from coordinator.status.report.reading import build_report

    settings, times = configuration.settings, typed_times()
    start, end = times.instant("--since", since, as_start=True), reading.as_of or times.now
    if not start or start >= end:
        raise UsageError(
            f"--since must be before the end of the report, {times.describe(end)}", "give a time like 90d"
        )

    async def work() -> "Report":
        async with open_stores(settings, reading) as stores:
            return await build_report(stores, start, end, writer_of(settings))

    found = run_until_signal(work)
    if output == "json":
        print_json(found)
    elif output == "html":
        from coordinator.status.report.html import render

        click.echo(render(found, everything=everything))
    else:
        _print_text(found, everything)
    for problem in found.problems:
        complain(problem, "warning")
    return EXIT_CODES["partial" if found.problems else "ok"]


def _print_text(found: "Report", everything: bool) -> None:
    from coordinator.status.report import wording

    period = f"{format_time(found.since)} to {format_time(found.until)}"
    print_lines([f"Backups from {period}, read from {wording.sources(found)}."])
    if found.problems:
        print_lines(["This report may be incomplete; the warnings say why."])
    for cluster in (found, *found.other_clusters):
        print_lines(["", wording.title(cluster), wording.headline(cluster), *wording.facts(cluster, found)])
        for table in wording.tables(cluster, everything=everything):
            print_lines(["", f"{table.title}: {table.left_out}".rstrip()])
            print_table(table.header, (cells for cells, _ in table.rows))
