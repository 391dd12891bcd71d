"""`coordinator status`: says whether the cluster is protected."""

from datetime import datetime, timedelta

import click

from coordinator.cli.options import output_option
from coordinator.cli.output import EXIT_CODES, print_json, print_table, printable
from coordinator.cli.running import run_until_signal
from coordinator.cli.settings import command
from coordinator.config.settings import Configuration, Settings
from coordinator.core.durations import parse_duration
from coordinator.core.errors import UsageError
from coordinator.core.times import format_time
from coordinator.datastores.kinds import TRAITS
from coordinator.status.models import Status, StoreStatus

_EXIT_CODES = {"protected": EXIT_CODES["ok"], "at-risk": EXIT_CODES["partial"]}


@command
@click.option("--fleet", is_flag=True, help="Judge every cluster in the bucket, below etcd-s3-folder if set.")
@click.option(
    "--max-age",
    metavar="DURATION",
    help="With --fleet: a cluster is overdue if its copies are older, like 26h.",
)
@output_option("table", "json")
def status(configuration: Configuration, fleet: bool, max_age: str | None, output: str) -> int:
    """Say whether a restore would work, and if not, why.

    It asks the running service, or else reads the stores itself. The exit code is 0 if the cluster is
    protected, 3 if it is at risk, and 1 if it is unprotected or the answer is unknown.

    With --fleet it needs only a key that may read the bucket, and the worst verdict gives the exit code.
    """
    if fleet:
        return _fleet(configuration.settings, None if max_age is None else _max_age(max_age), output)
    if max_age is not None:
        raise UsageError("--max-age applies only to --fleet", "add --fleet, or leave it out")
    from coordinator.api import dispatch

    found = run_until_signal(lambda: dispatch.status(configuration))
    if output == "json":
        print_json(found)
    else:
        _show(found)
    return _EXIT_CODES.get(found.verdict, EXIT_CODES["failed"])


def _fleet(settings: Settings, max_age: timedelta | None, output: str) -> int:
    from coordinator.cli.fleet import show_fleet
    from coordinator.status.fleet.survey import fleet_status

    found = run_until_signal(lambda: fleet_status(settings, max_age))
    if output == "json":
        print_json(found)
    else:
        show_fleet(found)
    return _EXIT_CODES.get(found.verdict, EXIT_CODES["failed"])


def _max_age(text: str) -> timedelta:
    try:
        age = parse_duration(text)
    except UsageError as error:
        raise UsageError(f"--max-age: {error.cause}", error.remedy) from None
    if not age:
        raise UsageError("--max-age is zero, so every copy would be overdue", "write one such as 26h")
    return age


def _show(found: Status) -> None:
    traits = TRAITS[found.datastore]
    facts = {
        "Status": found.verdict,
        "Datastore": traits.title,
        "Newest good copy": _time(found.newest_good),
        f"Last {traits.full_depth} drill": _time(found.last_good_drill),
        "Next run": _time(found.next_run),
    }
    if found.journal and found.journal.lag_seconds is not None:
        facts["Journal lag"] = f"{found.journal.lag_seconds:.1f} s"
    if found.rebuild:
        facts["Can rebuild"] = found.rebuild.answer
    click.echo("".join(f"{name + ':':18}{value}\n" for name, value in facts.items()))
    columns = ("Store", "Copies", "Size", "Newest-Good", "State", "Last-Drill", "Journal-Lag", "Encryption")
    print_table(columns, map(_row, found.stores))
    protections = [f"{s.store}: {s.protection.summary}" for s in found.stores if s.protection]
    if protections:
        click.echo("\n" + "\n".join(map(printable, protections)))
    if rebuilds := [line for store in found.stores for line in _rebuild_lines(store, found)]:
        click.echo("\n" + "\n".join(map(printable, rebuilds)))
    for reason in found.reasons:
        click.echo(f"\n{reason.level}: {printable(reason.text)}")
        if reason.remedy:
            click.echo(f"  remedy: {printable(reason.remedy)}")


def _row(store: StoreStatus) -> tuple[object, ...]:
    """Return a store's row. What the store, or a service of an older version, did not tell is "?"."""
    traits = ["optional"] * (not store.required) + ["append-only"] * store.append_only
    state, encryption = ",".join([store.state or "?", *traits]), store.encryption or "?"
    if store.error:
        return store.store, "?", "?", "?", state, "?", "?", encryption
    drill = f"{store.last_drill.result}/{store.last_drill.depth}" if store.last_drill else "none"
    lag = "off"
    if store.journal:
        lag = "empty" if store.journal.lag_seconds is None else f"{store.journal.lag_seconds:.1f}s"
    details = (drill, lag) if store.state else ("?", "?")
    return store.store, store.copies, store.size, _time(store.newest_good), state, *details, encryption


def _rebuild_lines(store: StoreStatus, found: Status) -> list[str]:
    """Return a remote store's answer, with what it lacks unless a reason says that too."""
    if not store.rebuild:
        return []
    answer = f"Would {store.store} and the age key alone rebuild the cluster? {store.rebuild.answer}"
    said = " ".join(reason.text for reason in found.reasons)
    lines = [f"  {text}" for text in store.rebuild.missing if text not in said]
    if store.rebuild.answer != "yes" and store.rebuild.missing and not lines:
        lines = ["  The reasons are below."]
    return [answer, *lines]


def _time(time: datetime | None) -> str:
    return format_time(time) if time else "none"
