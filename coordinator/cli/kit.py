"""`coordinator kit`: lists and extracts recovery kits."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from coordinator.cli.options import absolute_path, output_option
from coordinator.cli.output import EXIT_CODES, complain, print_json, print_lines, print_table
from coordinator.cli.reading import EVERYTHING, Reading, open_stores, reading_options
from coordinator.cli.running import run_until_signal
from coordinator.cli.settings import command
from coordinator.config.settings import Configuration
from coordinator.core.errors import UsageError
from coordinator.core.threads import in_thread
from coordinator.core.times import format_time

if TYPE_CHECKING:
    from coordinator.host.kit import Kit
    from coordinator.repository.kits import StoredKit

_COLUMNS = ("Name", "Node", "Created", "Kind", "Version", "Stores", "Missing")
_FROM_NOTE = {
    *("node", "time", "cluster_kind", "cluster_uid", "kubernetes_version", "distribution_version"),
    *("etcd_version", "token_hash", "members", "recipients", "missing", "kms_providers", "sha256", "size"),
}


@click.group
def kit() -> None:
    """List and extract recovery kits: the keys and settings that a host needs and snapshots lack."""


@command
@reading_options
@output_option("table", "json")
def kit_ls(configuration: Configuration, output: str, reading: Reading = EVERYTHING) -> int:
    """List the recovery kits in every store. This needs no key.

    Each kit is one row, oldest first. The last column names what a recovery needs and the kit lacks.
    """
    from coordinator.restore.kit_choice import no_kits
    from coordinator.restore.kits import ask_for_kits

    async def work() -> tuple[list["StoredKit"], list[str]]:
        async with open_stores(configuration.settings, reading) as stores:
            answers = await ask_for_kits(stores)
            found = [one for kits in answers.results.values() for one in kits]
            if not (found or answers.errors):
                complain(str(await no_kits(stores)), "warning")
            return found, [f"{name}: {error}" for name, error in answers.errors.items()]

    found, errors = run_until_signal(work)
    by_name: dict[str, list[StoredKit]] = {}
    for one in sorted(found, key=lambda one: (one.note.time, one.label)):
        by_name.setdefault(one.label, []).append(one)
    if output == "json":
        print_json({"kits": list(map(_document, by_name.values())), "errors": errors})
    else:
        print_table(_COLUMNS, map(_row, by_name.values()))
    for error in errors:
        complain(error)
    return EXIT_CODES["ok" if not errors else "partial" if found else "failed"]


def _document(copies: list["StoredKit"]) -> dict[str, Any]:
    first = copies[0]
    return {
        "name": first.label,
        **first.note.model_dump(mode="json", include=_FROM_NOTE),
        "has_note": first.has_note,
        "copies": [
            {"store": one.store.name, "location": one.location, "damage": one.damage} for one in copies
        ],
    }


def _row(copies: list["StoredKit"]) -> tuple[str, ...]:
    note = copies[0].note
    missing = "; ".join(note.missing) if copies[0].has_note else "not known, since its note is lost"
    version = note.distribution_version or note.kubernetes_version
    stores = ",".join(one.store.name + "(damaged)" * bool(one.damage) for one in copies)
    cells = (copies[0].label, note.node, format_time(note.time), note.cluster_kind, version, stores, missing)
    return tuple(cell or "-" for cell in cells)


@command
@click.argument("snapshot", required=False)
@click.option(
    "--to", "target", required=True, metavar="DIR", callback=absolute_path, help="A new or empty directory."
)
@click.option("--node", metavar="NODE", help="The host whose kit it is. Default: this host, if it has one.")
@reading_options
@output_option("table", "json")
def kit_extract(
    configuration: Configuration,
    snapshot: str | None,
    target: Path,
    node: str | None,
    output: str,
    reading: Reading = EVERYTHING,
) -> None:
    """Decrypt a recovery kit into a private directory. This needs --identity-file.

    SNAPSHOT picks the kit that fits a snapshot's time, cluster and token: a name from 'ls', a URL or
    'latest'. It may also be a name from 'kit ls'. Without it, the newest kit is used.

    A file such as /etc/kubernetes/admin.conf becomes DIR/etc/kubernetes/admin.conf. Nothing outside DIR is
    changed.
    """
    from coordinator.host.kit import MANIFEST_NAME
    from coordinator.host.kit_extraction import extract, require_empty_target
    from coordinator.restore.decryption import load_identities
    from coordinator.restore.kit_choice import choose_kit

    settings, warn = configuration.settings, partial(complain, kind="warning")
    if "" in (snapshot, node):
        raise UsageError(
            f"{'SNAPSHOT' if snapshot == '' else '--node'} is empty", "name one, or leave it out"
        )
    require_empty_target(target)
    keys = load_identities(settings.identity_file) if settings.identity_file else []

    async def work() -> tuple["StoredKit", "Kit", bool]:
        async with open_stores(settings, reading) as stores:
            stored, opened = await choose_kit(
                stores, keys, wanted=snapshot, node=node and node.lower(), this_node=settings.node, warn=warn
            )
        return stored, opened, await in_thread(extract, opened, target)

    stored, opened, has_owners = run_until_signal(work)
    manifest = opened.manifest
    count = sum(entry.type != "directory" for entry in opened.entries.values())
    if output == "json":
        facts = manifest.model_dump(mode="json", include={"node", "kind", "missing", "left_out"})
        print_json(
            {"name": stored.label, "source": stored.location, "path": str(target), "files": count, **facts}
        )
    else:
        host = f"the {manifest.kind} host {manifest.node}"
        print_lines(
            [
                f"Wrote {count} files of {host} to {target}, from {stored.location}.",
                f"The versions and the members are in {target / MANIFEST_NAME}.",
                "The directory holds the cluster's keys, so remove it when you are done.",
            ]
        )
    for what in manifest.missing:
        warn(f"the kit lacks {what}")
    if not has_owners:
        complain("the files belong to this user; run it as root to keep their owners", "note")


kit.add_command(kit_ls, "ls")
kit.add_command(kit_extract, "extract")
