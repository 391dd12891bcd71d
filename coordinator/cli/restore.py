import os
from pathlib import Path
from typing import Any

import click

from coordinator.cli.options import absolute_path, moment_options, output_option, skip_hash_check_option
from coordinator.cli.output import complain, print_json, printable
from coordinator.cli.running import restorer, run_until_signal
from coordinator.cli.settings import command
from coordinator.config.settings import Configuration
from coordinator.core.errors import UsageError
from coordinator.core.names import snapshot_name, token_hash
from coordinator.core.times import Moment, now


@command
@click.argument("snapshot", default="latest")
@click.option(
    "--to",
    "file",
    metavar="FILE",
    callback=absolute_path,
    help="Write an ordinary snapshot, for k3s or RKE2.",
)
@click.option(
    "--to-data-dir", "directory", metavar="DIR", callback=absolute_path, help="Make etcd's data directory."
)
@moment_options
@click.option("--no-bump", is_flag=True, help="Keep the snapshot's revision. Watchers may then miss changes.")
@click.option(
    "--bump-to", type=click.IntRange(2, 2**62), metavar="REVISION", help="Default: Unix time times 100,000."
)
@click.option(
    "--ignore-token", is_flag=True, help="Go on although the known token does not match the snapshot."
)
@click.option("--no-hold", is_flag=True, help="Hold no snapshot, for a look that is not a real restore.")
@skip_hash_check_option
@click.option(
    "--without-rancher", is_flag=True, help="Print the steps for a restore by hand, even under Rancher."
)
@click.option("--name", default="", help="The member to make. Default: each one, in DIR/<name>.")
@click.option(
    "--initial-cluster", "cluster", default="", metavar="NAME=URL,...", help="The new cluster's members."
)
@click.option(
    "--initial-advertise-peer-urls", "peer_urls", default="", metavar="URLS", help="The member's peer URLs."
)
@click.option("--initial-cluster-token", "cluster_token", default="", help="As in etcd.")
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
    **member: Any,
) -> None:
    """Check a snapshot, and make it the start of a new cluster. Nothing is deleted or overwritten.

    SNAPSHOT is a name, a path, an s3:// URL or 'latest', which is the default. With --at-time or
    --at-revision, the journal is applied to it, and 'latest' picks the one that fits.
    """
    from coordinator.host.installation import (
        kubeadm_member,
        rancher_manages_host,
        server_config,
        server_service,
    )
    from coordinator.recover import steps
    from coordinator.restore.data_directory import DataDirectoryLayout
    from coordinator.restore.restorer import RestoreOptions, RestoreResult

    if (file is None) == (directory is None):
        raise UsageError("give one of --to FILE (for k3s and RKE2) and --to-data-dir DIR (for etcd itself)")
    if file and any(member.values()):
        raise UsageError("--name and the --initial-… flags describe a member, so they need --to-data-dir")
    if no_bump and bump_to:
        raise UsageError("--no-bump and --bump-to contradict each other", "give one")
    settings = configuration.settings
    token = "" if ignore_token else settings.secret("token")
    choices = RestoreOptions(
        not no_bump,
        bump_to,
        token_hash(token) if token else "",
        Moment.of(at_revision, at_time, now()),
        hold=not no_hold,
        skip_hash_check=skip_hash_check,
    )
    layout = DataDirectoryLayout.of(directory, **member) if directory else None
    if layout and not (member["cluster"] or member["peer_urls"]):
        complain(
            "the member gets etcd's default peer URL, http://localhost:2380, so no other member can join it; "
            "for a real cluster, give --name and --initial-cluster",
            "warning",
        )

    if file:
        steps.require_outside_etcd_data(file, settings.server_directory)
        if configuration.cluster and configuration.cluster.external_datastore:
            complain(
                f"this {settings.distribution} uses an external etcd, which --cluster-reset does not "
                "restore; use --to-data-dir on etcd's own hosts, and ignore the steps below",
                "warning",
            )

    async def work() -> RestoreResult:
        async with restorer(settings) as recovery:
            if layout:
                return await recovery.to_data_directories(snapshot, layout, choices)
            assert file
            return await recovery.to_file(snapshot, file, choices)

    written = run_until_signal(work)
    written.under_rancher = not without_rancher and (written.under_rancher or rancher_manages_host(settings))
    if layout:
        written.next_steps = steps.steps_for_directories(layout, kubeadm_member())
    elif written.under_rancher:
        name = snapshot_name("restored", settings.node, int(now().timestamp()), compressed=False)
        written.next_steps = steps.steps_under_rancher(Path(written.path), settings.server_directory, name)
    else:
        # The steps read the token's file again, which a pipe does not allow.
        reusable = token and settings.token_file and os.path.isfile(settings.token_file)
        written.next_steps = steps.steps_for_file(
            Path(written.path),
            settings.distribution,
            settings.server_directory,
            settings.token_file if reusable else None,
            config=server_config(settings),
            own_directories=(settings.snapshot_directory, settings.state_directory),
            service=server_service(settings),
        )
    if output == "json":
        print_json(written.model_dump(mode="json"))
        return
    assert written.snapshot
    lines = [
        *(f"Passed over: {reason}" for reason in written.passed_over),
        f"Wrote {written.path} from {written.source}.",
        f"It holds {written.snapshot.keys} keys from revision {written.snapshot.revision}, "
        f"and starts at {written.revision}.",
        *(f"Held for at least a week: {location}" for location in written.held),
        "",
        *written.next_steps,
    ]
    click.echo("\n".join(map(printable, lines)))
