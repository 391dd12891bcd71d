"""`coordinator verify`: checks that a snapshot's copies can be restored."""

from datetime import datetime
from typing import TYPE_CHECKING

import click

from coordinator.cli.options import STORES, output_option
from coordinator.cli.output import EXIT_CODES, complain, download_bar, print_json, printable
from coordinator.cli.reading import as_of_option, command_line
from coordinator.cli.running import run_until_signal
from coordinator.cli.settings import command
from coordinator.config.repositories import StoreName
from coordinator.config.settings import Configuration
from coordinator.datastores.kinds import TRAITS
from coordinator.repository.note_types import DEPTHS, Depth

if TYPE_CHECKING:
    from coordinator.drills.verify import VerifyResult


@command
@click.argument("snapshot")
@click.option(
    "--depth", type=click.Choice(DEPTHS), help="How far to check. Default: as far as tools and keys allow."
)
@click.option("--store", type=STORES, help="Check only the copy in this store. Default: in every store.")
@as_of_option
@output_option("table", "json")
def verify(
    configuration: Configuration,
    snapshot: str,
    depth: Depth | None,
    store: StoreName | None,
    output: str,
    as_of: datetime | None = None,
) -> int:
    """Check that a snapshot's copies are intact.

    SNAPSHOT is a name from 'ls', a path, a URL or 'latest'. Depth 'checksum' reads every byte, 'pages'
    also walks the whole database, and 'boot' also restores it into a temporary etcd. For a copy of SQLite,
    'pages' is the full check. The result is recorded beside each copy. A copy is marked damaged only after a
    second read has found the same damage.

    It also says whether each copy's store holds a recovery kit that fits, and opens that with an identity
    file. A kit changes neither the copy's result nor the exit code.
    """
    from coordinator.api.verify import verify_snapshot

    settings = configuration.settings
    with download_bar() as on_progress:
        results = run_until_signal(
            lambda: verify_snapshot(
                settings, snapshot, depth, store, on_progress, as_of, command_line(settings)
            )
        )
    good = all(result.result == "good" for result in results)
    if output == "json":
        print_json({"status": "ok" if good else "failed", "copies": results})
    else:
        click.echo("\n\n".join("\n".join(map(printable, _lines(result))) for result in results))
    for detail, verdict in dict.fromkeys((each.detail, each.result) for each in results if each.detail):
        complain(detail, "note" if verdict == "good" else "error")
    kits = (kit for result in results if result.recovery_kit for kit in result.recovery_kit.kits)
    for kit in {kit.location: kit for kit in kits if kit.result != "good"}.values():
        complain(f"the recovery kit {kit.location} is {kit.result}: {kit.detail}", "warning")
    return EXIT_CODES["ok" if good else "failed"]


def _lines(result: "VerifyResult") -> list[str]:
    facts: dict[str, object] = {"Copy": result.location, "Result": result.result, "Depth": result.depth}
    if result.result == "good" and result.undecrypted:
        facts["Result"] = "Checksum matches. Not decrypted: give --identity-file to prove the key."
    if summary := result.summary:
        facts |= {"Revision": summary.revision, "Keys": summary.keys, "Size": summary.size}
        if (traits := TRAITS[summary.datastore]).has_members:
            facts["etcd version"] = summary.etcd_version or "unknown"
            facts["Members"] = ", ".join(member.name or member.id for member in summary.members) or "none"
        else:
            facts["Datastore"] = traits.title
    facts["Token hash"] = ", ".join(result.token_hashes) or "none"
    if result.suspicion:
        facts["Suspect"] = result.suspicion
    if result.quota_backend_bytes:
        facts["Quota"] = result.quota_backend_bytes
    if result.recovery_kit:
        facts["Recovery kit"] = result.recovery_kit.summary
    return [f"{name + ':':14}{value}" for name, value in facts.items()]
