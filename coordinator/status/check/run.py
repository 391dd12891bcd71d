"""Runs all the checks of `coordinator check`, as far as possible at once, and orders their findings."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from coordinator.backup.members.roster import Roster, Rosters
from coordinator.backup.members.survey import PeerMembers
from coordinator.config.settings import Configuration, Settings
from coordinator.core.disks import DiskHungError, disk_at
from coordinator.core.threads import in_thread
from coordinator.core.timeouts import Timeouts
from coordinator.core.times import now
from coordinator.datastores.kinds import TRAITS
from coordinator.datastores.live import Datastore, open_datastore
from coordinator.kube.facts import ClusterFacts
from coordinator.status.check.copies import check_copies
from coordinator.status.check.destinations import check_remotes
from coordinator.status.check.disk import DISK, check_directories, check_space
from coordinator.status.check.findings import Finding
from coordinator.status.check.kits import check_kits
from coordinator.status.check.kubernetes import check_kubernetes, connect_to_kubernetes
from coordinator.status.check.members import check_database, check_members
from coordinator.status.check.schedule import check_schedules
from coordinator.status.check.server_settings import check_built_in
from coordinator.status.check.tools import check_tools

ServiceCheck = Callable[[Settings], Coroutine[Any, Any, list[Finding]]]
PeerCheck = Callable[[Settings, Roster], Awaitable[list[Finding]]]


async def run_all_checks(
    configuration: Configuration,
    check_service: ServiceCheck,
    check_peers: PeerCheck,
    peer_members: PeerMembers,
    timeouts: Timeouts,
) -> list[Finding]:
    """Run every check of `coordinator check`, and return the findings in the order in which they are shown.

    A fault becomes a finding and is not raised, so a server that is down fails only its own checks.
    `check_service` checks the running service and its settings, `check_peers` checks that the peers answer,
    and `peer_members` asks the peers about their members. These need the HTTP API's client, which this
    package may not import, so `api.checks` passes them in.
    """
    settings = configuration.settings
    schedules, rounds_kept = await in_thread(check_schedules, settings, now())
    async with contextlib.AsyncExitStack() as stack:
        api, not_connected = await connect_to_kubernetes(configuration, stack)
        facts = ClusterFacts(api, settings.distribution) if api and settings.has_catalog else None
        datastore = open_datastore(settings, timeouts)
        async with asyncio.TaskGroup() as group:
            roster = group.create_task(
                Rosters(datastore, facts, settings.node, per_node=settings.scope == "node").current()
            )
            kits = group.create_task(check_kits(settings, roster))
            cluster = group.create_task(
                _check_cluster(settings, datastore, roster, check_peers, peer_members, rounds_kept)
            )
            service = group.create_task(check_service(settings))
            remotes = group.create_task(check_remotes(settings))
            kubernetes = group.create_task(check_kubernetes(configuration, api)) if api else None
            copies = group.create_task(check_copies(configuration, api))
    remote_findings, place = remotes.result()
    return [
        *cluster.result(),
        *remote_findings,
        *kits.result(),
        *(kubernetes.result() if kubernetes else not_connected),
        *schedules,
        *service.result(),
        *check_built_in(configuration, place),
        *copies.result(),
    ]


async def _check_cluster(
    settings: Settings,
    datastore: Datastore,
    asked: Awaitable[Roster],
    check_peers: PeerCheck,
    peer_members: PeerMembers,
    kept: int | None,
) -> list[Finding]:
    """Check the members, peers and directories; then the space and tools that the members' data needs.

    `kept` is the number of rounds that the local store keeps, or None if there is no limit.
    """
    roster = await asked
    (members, sources), peers, directories = await asyncio.gather(
        check_members(settings, datastore, roster, peer_members)
        if TRAITS[datastore.kind].has_members
        else check_database(settings, datastore, roster),
        check_peers(settings, roster),
        _on_disk(settings, "directories", lambda: check_directories(settings)),
    )
    sizes, scratch = [source.size for source in sources], datastore.needs_scratch
    space, tools = await asyncio.gather(
        _on_disk(settings, "space", lambda: [check_space(settings, sizes, kept, scratch=scratch)]),
        check_tools(settings, [source.version for source in sources]),
    )
    return [*members, *peers, *directories, *space, *tools]


async def _on_disk(settings: Settings, check: str, run: Callable[[], list[Finding]]) -> list[Finding]:
    """Run a blocking check in a thread of the snapshot directory, so that a hung mount becomes a finding."""
    try:
        return await disk_at(settings.snapshot_directory).run(run)
    except DiskHungError as error:
        return [DISK.error(check, error, "check the mount")]
