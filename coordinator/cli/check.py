"""`coordinator check`: tests everything that backups depend on."""

from collections import Counter

import click

from coordinator.cli.options import output_option
from coordinator.cli.output import EXIT_CODES, print_json, print_table
from coordinator.cli.running import run_until_signal
from coordinator.cli.settings import command
from coordinator.config.settings import Configuration


@command
@click.option("--notify", is_flag=True, help="Also send a test message to each URL of notify-url.")
@output_option("table", "json")
def check(configuration: Configuration, notify: bool, output: str) -> int:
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
        rows = []
        for finding in findings:
            rows.append([finding.status, finding.subject, finding.check, finding.detail])
            if finding.remedy:
                rows.append(["", "", "", f"remedy: {finding.remedy}"])
        print_table(["Status", "Subject", "Check", "Detail"], rows)
        click.echo("\n" + ", ".join(f"{status}: {counts[status]}" for status in ("ok", "warning", "failed")))
    return EXIT_CODES["failed" if failed else "ok"]
