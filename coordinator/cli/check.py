"""`coordinator check`: tests everything that backups depend on."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from coordinator.cli.options import output_option
from coordinator.cli.output import EXIT_CODES, print_json, print_lines, print_table
from coordinator.cli.running import run_until_signal
from coordinator.cli.settings import command
from coordinator.config.settings import Configuration

if TYPE_CHECKING:
    from coordinator.status.check.findings import Finding


@command
@click.option("--notify", is_flag=True, help="Also send a test message to each URL of notify-url.")
@click.option("--all", "show_all", is_flag=True, help="Also list each test that passed. JSON always does.")
@output_option("table", "json")
def check(configuration: Configuration, notify: bool, show_all: bool, output: str) -> int:
    """Test all that backups depend on, and say how to fix it.

    It tests these settings as this user, and never asks a running service, so run it where the service runs.
    It saves no snapshot. In S3 and in each destination it writes one small object, and removes it unless the
    store is append-only. With an identity file it opens the recovery kits, and notes that the key works.

    The exit code is 1 if any test failed. Warnings leave it 0, and a destination that
    is not required gives only warnings.
    """
    from coordinator.api.checks import run_checks
    from coordinator.status.check.server_settings import check_settings

    findings = check_settings(configuration.settings) + run_until_signal(
        lambda: run_checks(configuration, notify=notify)
    )
    counts = Counter(finding.status for finding in findings)
    failed = counts["failed"] > 0
    if output == "json":
        print_json({"status": "failed" if failed else "ok", "findings": findings})
    else:
        _print_findings(findings, show_all)
        click.echo("\n" + ", ".join(f"{status}: {counts[status]}" for status in ("ok", "warning", "failed")))
    return EXIT_CODES["failed" if failed else "ok"]


def _print_findings(findings: Sequence["Finding"], show_all: bool) -> None:
    """Print a row for each finding. Without `show_all`, those that passed share one line."""
    rows = []
    for finding in findings:
        if show_all or finding.status != "ok":
            rows.append([finding.status, finding.subject, finding.check, finding.detail])
            if finding.remedy:
                rows.append(["", "", "", f"remedy: {finding.remedy}"])
    if rows:
        print_table(["Status", "Subject", "Check", "Detail"], rows)
    passed = Counter(finding.subject for finding in findings if finding.status == "ok")
    if passed and not show_all:
        subjects = ", ".join(f"{subject} ({count})" for subject, count in passed.items())
        print_lines([*([""] if rows else []), f"Passed: {subjects}. --all shows each."])
