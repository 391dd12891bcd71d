"""`coordinator status`: says whether the cluster is protected."""

from datetime import datetime

import click

from coordinator.cli.options import output_option
from coordinator.cli.output import EXIT_CODES, print_json, print_table, printable
from coordinator.cli.running import run_until_signal
from coordinator.cli.settings import command
from coordinator.config.settings import Configuration
from coordinator.core.times import format_time
from coordinator.status.models import Status

_EXIT_CODES = {"protected": EXIT_CODES["ok"], "at-risk": EXIT_CODES["partial"]}


@command
@output_option("table", "json")
def status(configuration: Configuration, output: str) -> int:
    """Say whether a restore would work, and if not, why.

    It asks the running service, or else reads the stores itself. The exit code is 0 if the cluster is
    protected, 3 if it is at risk, and 1 if it is unprotected or the answer is unknown.
    """
    from coordinator.api import dispatch

    found = run_until_signal(lambda: dispatch.status(configuration))
    if output == "json":
        print_json(found)
    else:
        _show(found)
    return _EXIT_CODES.get(found.verdict, EXIT_CODES["failed"])


def _show(found: Status) -> None:
    facts = {
        "Status": found.verdict,
        "Newest good copy": _time(found.newest_good),
        "Last boot drill": _time(found.last_good_drill),
        "Next run": _time(found.next_run),
    }
    if found.journal and found.journal.lag_seconds is not None:
        facts["Journal lag"] = f"{found.journal.lag_seconds:.1f} s"
    click.echo("".join(f"{name + ':':18}{value}\n" for name, value in facts.items()))
    rows = (
        (store.store, "?", "?", "?")
        if store.error
        else (store.store, store.copies, store.size, _time(store.newest_good))
        for store in found.stores
    )
    print_table(("Store", "Copies", "Size", "Newest-Good"), rows)
    for reason in found.reasons:
        click.echo(f"\n{reason.level}: {printable(reason.text)}")
        if reason.remedy:
            click.echo(f"  remedy: {printable(reason.remedy)}")


def _time(time: datetime | None) -> str:
    return format_time(time) if time else "none"
