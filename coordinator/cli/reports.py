"""Runs a prune, delete, hold or release, and prints its report."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from coordinator.cli.output import EXIT_CODES, complain, print_json, print_table
from coordinator.config.settings import Configuration
from coordinator.core.errors import NotFoundError
from coordinator.core.names import check_snapshot_name
from coordinator.retention.models import Report, RetentionOperations


def run(configuration: Configuration, ask: Callable[[RetentionOperations], Awaitable[Report]]) -> Report:
    """Run a prune, delete, hold or release, and return its report.

    `ask` makes the call. It gets the retention operations of the running service or, if there is none, of a
    coordinator in this process.
    """
    from coordinator.api import dispatch

    async def ask_once() -> Report:
        async with dispatch.operations(configuration) as operations:
            return await ask(operations.retention)

    return asyncio.run(ask_once())


def run_for_each(
    configuration: Configuration,
    names: Sequence[str],
    ask: Callable[[RetentionOperations, str], Awaitable[Report]],
) -> Report:
    """Call `ask` for each snapshot name, and join the reports.

    All names are validated first. One that is not found is an error in the report, and stops no other.
    """
    checked = dict.fromkeys(map(check_snapshot_name, names))

    async def ask_each(retention: RetentionOperations) -> Report:
        reports = []
        for name in checked:
            try:
                reports.append(await ask(retention, name))
            except NotFoundError as error:
                reports.append(Report(errors=[str(error)]))
        whole = Report.joined(reports)
        return whole if len(reports) == 1 else whole.model_copy(update={"snapshot": None})

    return run(configuration, ask_each)


def show(report: Report, output: str) -> int:
    """Print the report in the `output` format, and return the exit code."""
    if output == "json":
        print_json(report)
    elif report.copies:
        rows = ((copy.name, copy.store, copy.node, copy.action, copy.reason) for copy in report.copies)
        print_table(("Name", "Store", "Node", "Action", "Reason"), rows)
    if report.kits and output != "json":
        rows = ((kit.name, kit.store, kit.node, kit.action, kit.reason) for kit in report.kits)
        print_table(("Recovery kit", "Store", "Node", "Action", "Reason"), rows)
    failed = [copy for copy in report.copies if copy.action == "failed"]
    if failed:
        more = f" (and {len(failed) - 1} more)" if len(failed) > 1 else ""
        complain(f"{failed[0].location}: {failed[0].reason}{more}")
    for error in report.errors:
        complain(error)
    for warning in report.warnings:
        complain(warning, "warning")
    if report.catalog == "pending":
        complain("Kubernetes does not show every change yet; 'serve' brings it up to date", "warning")
    return EXIT_CODES[report.status]
