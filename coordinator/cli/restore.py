"""`coordinator restore`: turns a snapshot into the start of a new cluster."""

import asyncio
import contextlib
from pathlib import Path
from typing import Any

import click

from coordinator.cli.options import absolute_path, moment_options, output_option, skip_hash_check_option
from coordinator.cli.output import complain, print_json, print_lines
from coordinator.cli.reading import EVERYTHING, Reading, open_stores, reading_options
from coordinator.cli.running import restorer, run_until_signal
from coordinator.cli.settings import command
from coordinator.cli.times import typed_times
from coordinator.config.settings import Configuration
from coordinator.core.errors import CoordinatorError, UsageError
from coordinator.core.names import token_hash
from coordinator.core.readable import readable_size


@command
@click.argument("snapshot", default="latest")
@click.option(
    "--to", "file", metavar="FILE", callback=absolute_path, help="Write a snapshot file, for k3s or RKE2."
)
@click.option(
    "--to-data-dir", "directory", metavar="DIR", callback=absolute_path, help="Write an etcd data directory."
)
@moment_options
@click.option("--no-bump", is_flag=True, help="Do not raise the revision. Watchers may then miss changes.")
@click.option(
    "--bump-to",
    type=click.IntRange(2, 2**62),
    metavar="REVISION",
    help="The revision at which the restored etcd starts. Default: Unix time times 100,000.",
)
@click.option("--compact", is_flag=True, help="Leave history and free pages out, as after a defragmentation.")
@click.option("--ignore-token", is_flag=True, help="Go on even if --token does not match the snapshot.")
@click.option("--no-hold", is_flag=True, help="Do not protect the snapshot from retention, as for a trial.")
@skip_hash_check_option
@click.option("--without-rancher", is_flag=True, help="Print the manual restore steps, even under Rancher.")
@click.option("--name", default="", help="Write only this member's directory. Default: each, in DIR/<name>.")
@click.option(
    "--initial-cluster", "cluster", default="", metavar="NAME=URL,...", help="The new cluster's members."
)
@click.option(
    "--initial-advertise-peer-urls", "peer_urls", default="", metavar="URLS", help="The member's peer URLs."
)
@click.option("--initial-cluster-token", "cluster_token", default="", help="As etcd's flag of this name.")
@reading_options
@output_option("table", "json")
def restore(
    configuration: Configuration,
    snapshot: str,
    file: Path | None,
    directory: Path | None,
    at_revision: int | None,
    at_time: str | None,
    no_bump: bool,
    bump_to: int | None,
    ignore_token: bool,
    no_hold: bool,
    output: str,
    skip_hash_check: bool = False,
    without_rancher: bool = False,
    compact: bool = False,
    reading: Reading = EVERYTHING,
    **member: Any,
) -> None:
    """Turn a snapshot into the start of a new cluster.

    It checks the snapshot, writes a file or an etcd data directory, and prints the steps that you take next.
    Nothing is deleted or overwritten, and the running cluster is not touched. SNAPSHOT is a name from 'ls',
    a path, a URL or 'latest', which is the default. For point-in-time recovery, give --at-time or
    --at-revision: the journal is replayed up to that point, and 'latest' picks the snapshot to start from.
    """
    from coordinator.recover.next_steps import add_next_steps
    from coordinator.recover.steps import require_outside_etcd_data
    from coordinator.repository.ledger import record_entries
    from coordinator.repository.ledger_entries import Entry
    from coordinator.restore.data_directory import DataDirectoryLayout
    from coordinator.restore.loading import passed_over_lines
    from coordinator.restore.restorer import RestoreOptions, RestoreResult

    if (file is None) == (directory is None):
        raise UsageError("give one of --to FILE (for k3s and RKE2) and --to-data-dir DIR (for etcd itself)")
    if file and any(member.values()):
        raise UsageError("--name and the --initial-… flags describe a member, so they need --to-data-dir")
    if no_bump and bump_to:
        raise UsageError("--no-bump and --bump-to contradict each other", "give one")
    settings = configuration.settings
    token = "" if ignore_token else settings.secret("token")
    options = RestoreOptions(
        not no_bump,
        bump_to,
        token_hash(token) if token else "",
        typed_times().moment(at_revision, at_time),
        hold=not no_hold,
        skip_hash_check=skip_hash_check,
        compact=compact,
    )
    layout = DataDirectoryLayout.of(directory, **member) if directory else None

    if file:
        require_outside_etcd_data(file, settings.server_directory)

    async def write() -> RestoreResult:
        async with restorer(settings, reading) as recovery:
            if layout:
                return await recovery.to_data_directories(snapshot, layout, options)
            assert file
            return await recovery.to_file(snapshot, file, options)

    async def work() -> RestoreResult:
        result = await write()
        if result.snapshot and not (reading.as_of or no_hold):  # These two write nothing to the stores.
            detail = f"revision {result.snapshot.revision} from {result.source} to {result.path}"
            uid = result.snapshot.cluster_uid
            entry = Entry(kind="restore", trigger="restore", result="ok", detail=detail, cluster_uid=uid)
            # The result is written, so neither an error nor a signal may keep the next steps from the user.
            with contextlib.suppress(CoordinatorError, asyncio.CancelledError):
                async with open_stores(settings, reading) as stores:
                    await record_entries(settings, stores, [entry])
        return result

    written = run_until_signal(work)
    assert written.snapshot
    if layout and not (member["cluster"] or member["peer_urls"]):
        complain(
            "the member gets etcd's default peer URL, http://localhost:2380, so no other member can join it; "
            "for a real cluster, give --name and --initial-cluster",
            "warning",
        )
    if file and (cluster := configuration.cluster) and cluster.external_datastore:
        if cluster.no_etcd or written.snapshot.datastore != "etcd":
            text = "has a datastore-endpoint, and the steps below work only once that is removed"
        else:
            text = (
                "uses an external etcd, which --cluster-reset does not restore; use --to-data-dir on etcd's "
                "own hosts, and ignore the steps below"
            )
        complain(f"this {settings.distribution} {text}", "warning")
    add_next_steps(written, settings, layout, has_token=bool(token), without_rancher=without_rancher)
    if output == "json":
        print_json(written)
        return
    lines = [
        *passed_over_lines(written.passed_over),
        f"Wrote {written.path} from {written.source}.",
        f"It holds {written.snapshot.keys} keys from revision {written.snapshot.revision}, "
        f"and starts at {written.revision}.",
        *([_compaction(written.snapshot.size, written.size or 0)] if compact else []),
        *(f"Held for at least a week: {location}" for location in written.held),
        "",
        *written.next_steps,
    ]
    print_lines(lines)


def _compaction(before: int, after: int) -> str:
    """Say what --compact saved. Raising the revision appends pages, which can outweigh a short history."""
    if after < before:
        return f"Compacting saved {readable_size(before - after)}: the database has {readable_size(after)}."
    return (
        f"Compacting saved no space: the database has {readable_size(after)}, with the pages that "
        f"a restore adds, and the snapshot had {readable_size(before)}."
    )
