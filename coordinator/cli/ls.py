"""`coordinator ls`: lists the stored copies."""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from coordinator.catalog.snapshot_file import (
    DRILL_DEPTH,
    DRILL_RESULT,
    DRILL_TIME,
    HELD_UNTIL,
    SUSPECT,
    WRONG_SIZE,
    Record,
)
from coordinator.cli.options import output_option
from coordinator.cli.output import EXIT_CODES, complain, print_json, print_table, to_yaml
from coordinator.cli.reading import EVERYTHING, Reading, command_line, open_stores, reading_options
from coordinator.cli.rounds_view import print_rounds
from coordinator.cli.settings import command
from coordinator.config.repositories import NO_NODE, S3, where
from coordinator.config.settings import Configuration, Settings
from coordinator.core.names import datastore_of, folder_of
from coordinator.core.times import format_time, format_time_ms, now
from coordinator.datastores.kinds import TRAITS
from coordinator.journal.models import JournalReport
from coordinator.repository.sidecars import Origin

if TYPE_CHECKING:
    from coordinator.status.listing import Listing

_COLUMNS = ("Name", "Location", "Size", "Created")
_WIDE_COLUMNS = ("Node", "Revision", "Quorum", "Hold", "Drill")


@command
@reading_options
@output_option("table", "wide", "rounds", "json", "yaml")
def ls(configuration: Configuration, output: str, reading: Reading = EVERYTHING) -> int:
    """List the snapshots on this node's disk, in S3 and in every destination.

    Each copy is one row, oldest first. -o wide adds its node, revision, quorum, hold and last restore drill,
    and the periods that each store's journal can restore. -o rounds is easier to read: one row for each
    round, with its age, size, stores, drill and hold.
    """
    from coordinator.api import dispatch

    settings = configuration.settings
    # A service lists all of its stores, as they are now.
    listing = asyncio.run(
        dispatch.listing(configuration) if reading == EVERYTHING else _list(settings, reading, output)
    )
    records = [Record(item) for item in listing.items]
    if output == "json":
        print_json(listing.document())
    elif output == "yaml":
        click.echo(to_yaml(listing.document()), nl=False)
    elif output == "rounds":
        print_rounds(records, now())
    elif output == "wide":
        _print_wide(records)
        if listing.journals:
            _print_journals(listing.journals)
        elif listing.journal:
            _print_journals({"": listing.journal})
    else:
        print_table(_COLUMNS, map(_row, records))
    for error in listing.errors:
        complain(error)
    asks_service = (
        settings.api_url and reading == EVERYTHING
    )  # Its stores need not be those of these settings.
    if not (asks_service or (records and listing.errors)):
        warnings = [] if records else asyncio.run(_other_folders(settings, reading, listing.errors))
        for warning in [*warnings, *asyncio.run(_older_versions(settings, reading, records))]:
            complain(warning, "warning")
    return EXIT_CODES["ok" if not listing.errors else "partial" if records else "failed"]


async def _list(settings: Settings, reading: Reading, output: str) -> "Listing":
    from coordinator.repository.storage import open_storage
    from coordinator.restore.sources import only_store
    from coordinator.status.listing import list_snapshots

    async with open_storage(settings, make_state=False, as_of=reading.as_of) as storage:
        # These tables do not show the journal, whose old versions can take minutes to list.
        stores = only_store(storage.stores, reading.store)
        return await list_snapshots(storage, stores, with_journal=output not in ("table", "rounds"))


async def _other_folders(settings: Settings, reading: Reading, errors: Sequence[str]) -> list[str]:
    """Return a warning that names the folders with snapshots, for an empty listing with no errors."""
    if errors or reading.as_of or not (settings.uses_s3 or settings.destinations):
        return []
    from coordinator.restore.folders import other_folders

    async with open_stores(settings, reading) as stores:
        return list(filter(None, [await other_folders(stores)]))


async def _older_versions(settings: Settings, reading: Reading, records: list[Record]) -> list[str]:
    """Return advice for each bucket that lists no copy, or a damaged one, and holds older versions."""

    def looks_wrong(folder: str) -> bool:
        own = [record for record in records if folder_of(record.location) == folder.rstrip("/")]
        return not own or any(map(_is_damaged, own))

    # From the settings alone, since opening a store is slow.
    folders = (
        {S3.name: f"s3://{settings.etcd_s3_bucket}/{settings.etcd_s3_folder}"} if settings.uses_s3 else {}
    )
    folders |= {one.name: one.url for one in settings.destinations if one.url.startswith("s3://")}
    asked = [
        name for name, folder in folders.items() if reading.store in (None, name) and looks_wrong(folder)
    ]
    if not asked:
        return []
    from coordinator.restore.older_versions import advice  # Slow to import, and seldom needed.

    line = command_line(settings)
    async with open_stores(settings, EVERYTHING) as stores:
        found = await asyncio.gather(*(advice("latest", {name: stores[name]}, line) for name in asked))
    return list(filter(None, found))


def _is_damaged(record: Record) -> bool:
    replaced = record.node == NO_NODE and not record.metadata  # Neither k3s nor this program wrote it.
    return replaced or WRONG_SIZE in record.annotations or record.annotations.get(DRILL_RESULT) == "damaged"


def _print_wide(records: list[Record]) -> None:
    """Print the table of `ls -o wide`. A last column, Warning, is added only if some copy has a warning."""
    rows = [_row(record) + _wide_row(record) for record in records]
    warnings = list(map(_warning, records))
    if any(warnings):
        warned = ((*row, warning or "-") for row, warning in zip(rows, warnings, strict=True))
        print_table((*_COLUMNS, *_WIDE_COLUMNS, "Warning"), warned)
    else:
        print_table(_COLUMNS + _WIDE_COLUMNS, rows)


def _warning(record: Record) -> str:
    notes = record.annotations
    labels = {SUSPECT: "suspect", WRONG_SIZE: "damaged"}
    return "; ".join(f"{label}: {notes[key]}" for key, label in labels.items() if key in notes)


def _print_journals(journals: dict[str, JournalReport]) -> None:
    """Print the windows and the state of each store's journal. A lone one may have an empty name."""
    click.echo()
    first = 1 if "" in journals else 0
    rows = (
        (
            store,
            format_time_ms(w.start),
            format_time_ms(w.end),
            f"{w.first_revision}-{w.last_revision}",
            w.base,
            w.segments,
            w.size,
        )[first:]
        for store, journal in journals.items()
        for w in journal.windows
    )
    print_table(("Store", "Restorable-From", "Until", "Revisions", "Base", "Segments", "Size")[first:], rows)
    for store, journal in journals.items():
        click.echo(f"Journal{f' {where(store)}' if store else ''}: {_journal_state(journal)}")


def _journal_state(journal: JournalReport) -> str:
    lag, drill = "nothing is restorable, since no snapshot starts it", "none"
    if journal.lag_seconds is not None:
        lag = f"lag {journal.lag_seconds:.1f} s"
    if journal.drill:
        drill = f"{journal.drill.result}/{journal.drill.depth}/{format_time(journal.drill.time)}"
    return f"{lag}; last drill {drill}"


def _row(record: Record) -> tuple[str, ...]:
    return record.snapshot_name, record.location, record.status["size"], record.status["creationTime"]


def _wide_row(record: Record) -> tuple[str, ...]:
    notes = record.annotations
    held = f"until-{notes[HELD_UNTIL]}" if HELD_UNTIL in notes else "-"
    drill = (
        f"{notes[DRILL_RESULT]}/{notes[DRILL_DEPTH]}/{notes[DRILL_TIME]}" if DRILL_RESULT in notes else "-"
    )
    if (origin := Origin.from_metadata(record.metadata)) is None:
        return record.node, "-", "-", held, drill
    has_members = TRAITS[datastore_of(record.snapshot_name)].has_members
    quorum = ("yes" if origin.quorum else "no") if has_members else "-"
    return origin.node, f">={origin.revision_at_least}", quorum, held, drill
