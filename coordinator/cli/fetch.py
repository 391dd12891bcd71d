from pathlib import Path
from typing import TYPE_CHECKING

import click

from coordinator.cli.options import absolute_path, output_option, skip_hash_check_option
from coordinator.cli.output import print_json, printable
from coordinator.cli.running import restorer, run_until_signal
from coordinator.cli.settings import command
from coordinator.config.settings import Configuration

if TYPE_CHECKING:
    from coordinator.restore.restorer import RestoreResult


@command
@click.argument("snapshot")
@click.option("--to", "target", required=True, metavar="FILE", callback=absolute_path, help="A new file.")
@skip_hash_check_option
@output_option("table", "json")
def fetch(
    configuration: Configuration, snapshot: str, target: Path, output: str, skip_hash_check: bool = False
) -> None:
    """Get a snapshot as etcd sent it: plain, checked and unchanged.

    SNAPSHOT is a name, a path, an s3:// URL or 'latest'. With --skip-hash-check, a copy of member/snap/db
    gets a checksum, and so becomes an ordinary snapshot.
    """

    async def work() -> "RestoreResult":
        async with restorer(configuration.settings) as recovery:
            return await recovery.fetch(snapshot, target, skip_hash_check=skip_hash_check)

    written = run_until_signal(work)
    if output == "json":
        print_json(written.model_dump(mode="json", include={"source", "path", "passed_over"}))
    else:
        for reason in written.passed_over:
            click.echo(printable(f"Passed over: {reason}"))
        click.echo(printable(f"Wrote {written.path} from {written.source}."))
