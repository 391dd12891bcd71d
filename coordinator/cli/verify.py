from typing import TYPE_CHECKING

import click

from coordinator.cli.options import output_option
from coordinator.cli.output import EXIT_CODES, complain, print_json, printable
from coordinator.cli.running import run_until_signal
from coordinator.cli.settings import command
from coordinator.config.repositories import StoreName
from coordinator.config.settings import Configuration
from coordinator.repository.drill_results import DEPTHS, Depth

if TYPE_CHECKING:
    from coordinator.drills.verify import VerifyResult


@command
@click.argument("snapshot")
@click.option(
    "--depth", type=click.Choice(DEPTHS), help="Default: as deep as the programs and keys at hand allow."
)
@click.option("--store", type=click.Choice(["local", "s3"]), help="Only this store's copy. Default: each.")
@output_option("table", "json")
def verify(
    configuration: Configuration, snapshot: str, depth: Depth | None, store: StoreName | None, output: str
) -> int:
    """Prove a snapshot's copies good, and record the result beside them.

    SNAPSHOT is a name, a path, an s3:// URL or 'latest'. The depths: checksum reads every byte; pages walks
    the whole database; boot restores it into a temporary etcd. A copy is marked damaged only after a second
    read has found the same damage.
    """
    from coordinator.api.verify import verify_snapshot
    from coordinator.cli.output import download_bar

    with download_bar() as on_progress:
        findings = run_until_signal(
            lambda: verify_snapshot(configuration.settings, snapshot, depth, store, on_progress)
        )
    good = all(finding.result == "good" for finding in findings)
    if output == "json":
        print_json(
            {"status": "ok" if good else "failed", "copies": [f.model_dump(mode="json") for f in findings]}
        )
    else:
        click.echo("\n\n".join("\n".join(map(printable, _lines(finding))) for finding in findings))
    for detail, result in dict.fromkeys((f.detail, f.result) for f in findings if f.detail):
        complain(detail, "note" if result == "good" else "error")
    return EXIT_CODES["ok" if good else "failed"]


def _lines(finding: "VerifyResult") -> list[str]:
    facts: dict[str, object] = {"Copy": finding.location, "Result": finding.result, "Depth": finding.depth}
    if summary := finding.summary:
        facts |= {
            "Revision": summary.revision,
            "Keys": summary.keys,
            "Size": summary.size,
            "etcd version": summary.etcd_version or "unknown",
            "Members": ", ".join(member.name or member.id for member in summary.members) or "none",
        }
    facts["Token hash"] = ", ".join(finding.token_hashes) or "none"
    if finding.suspicion:
        facts["Suspect"] = finding.suspicion
    if finding.quota_backend_bytes:
        facts["Quota"] = finding.quota_backend_bytes
    return [f"{name + ':':14}{value}" for name, value in facts.items()]
