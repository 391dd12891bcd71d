"""Whether `serve` runs, and the settings that only it reads, with which it would not start."""

import asyncio
import contextlib
from collections.abc import Callable

from coordinator.api.client import connect_to_state_directory, connect_to_url
from coordinator.api.credentials import certificate_of, save_token
from coordinator.app.service_lock import api_token, running_service
from coordinator.backup.members.roster import Rosters
from coordinator.config.s3 import S3Place
from coordinator.config.settings import Configuration, Settings
from coordinator.core.disks import DiskHungError, disk_at
from coordinator.core.errors import CoordinatorError, UsageError, describe
from coordinator.core.threads import in_thread
from coordinator.core.timeouts import TIMEOUTS, Timeouts
from coordinator.core.times import now
from coordinator.datastores.etcd.cluster import EtcdCluster
from coordinator.kube.api import KubeApi, open_api
from coordinator.kube.facts import ClusterFacts
from coordinator.repository.storage import open_storage
from coordinator.status.check.built_in import check_built_in
from coordinator.status.check.copies import check_copies
from coordinator.status.check.disk import DISK, check_directories, check_space
from coordinator.status.check.findings import PATIENCE_SECONDS, Finding, Subject, cause_and_remedy
from coordinator.status.check.kubernetes import (
    KUBERNETES,
    check_kubernetes,
    uses_kubernetes,
    without_credentials,
)
from coordinator.status.check.members import check_members, check_peers
from coordinator.status.check.schedule import check_schedules
from coordinator.status.check.tools import check_tools
from coordinator.status.heartbeat import heartbeat_url

SERVE = Subject("serve")
_START = "start 'coordinator serve' or, if it runs elsewhere, set api-url"


def check_serving(settings: Settings) -> list[Finding]:
    """Blocking."""
    return [
        _try("certificate", lambda: certificate_of(settings)),
        _try("save token", lambda: save_token(settings, settings.secret("api-token"))),
        _try("heartbeat", lambda: heartbeat_url(settings)),
    ]


async def check_running(settings: Settings) -> Finding:
    """Only a warning, since `check` is also run before the first start."""
    try:
        if settings.api_url:
            token = await asyncio.to_thread(api_token, settings, create=False)
            async with connect_to_url(settings.api_url, token, settings.api_tls_ca) as client:
                await asyncio.wait_for(client.check_alive(), PATIENCE_SECONDS)
            return SERVE.ok("running", f"the service at {settings.api_url} answers")
        if await asyncio.to_thread(running_service, settings.state_directory) is not None:
            async with connect_to_state_directory(settings.state_directory) as client:
                await asyncio.wait_for(client.check_alive(), PATIENCE_SECONDS)
            return SERVE.ok("running", f"a service holds {settings.state_directory}, and answers")
    except (CoordinatorError, TimeoutError) as error:
        cause, _ = cause_and_remedy(describe(error))
        return SERVE.warning("running", f"it may be that nothing is running the schedule: {cause}", _START)
    detail = f"nothing is running the schedule, since no service holds {settings.state_directory}"
    return SERVE.warning("running", detail, _START) if settings.schedule else SERVE.skipped("running", detail)


def _try(check: str, read: Callable[[], object]) -> Finding:
    try:
        return SERVE.ok(check, "is well formed") if read() else SERVE.skipped(check, "is not set")
    except UsageError as error:
        return SERVE.error(check, error, "correct that setting")


async def run_checks(configuration: Configuration, timeouts: Timeouts = TIMEOUTS) -> list[Finding]:
    settings = configuration.settings
    schedules, rounds_kept = await in_thread(check_schedules, settings, now())
    async with contextlib.AsyncExitStack() as stack:
        kube = await _connect(configuration, stack)
        api = kube if isinstance(kube, KubeApi) and settings.has_catalog else None
        async with asyncio.TaskGroup() as group:
            etcd = group.create_task(_check_etcd_and_what_follows(settings, api, rounds_kept, timeouts))
            running = group.create_task(check_running(settings))
            s3 = group.create_task(_check_s3(settings))
            permissions = group.create_task(_check_kubernetes(configuration, kube))
            copies = group.create_task(
                check_copies(configuration, kube if isinstance(kube, KubeApi) else None)
            )
    s3_findings, place = s3.result()
    built_in = check_built_in(configuration, place)
    serving = await in_thread(check_serving, settings)
    return [
        *etcd.result(),
        *s3_findings,
        *permissions.result(),
        *schedules,
        running.result(),
        *serving,
        *built_in,
        *copies.result(),
    ]


async def _connect(configuration: Configuration, stack: contextlib.AsyncExitStack) -> KubeApi | Finding:
    settings = configuration.settings
    if not uses_kubernetes(configuration):
        return without_credentials(settings)
    try:
        return await stack.enter_async_context(open_api(settings.kubeconfig))
    except CoordinatorError as error:
        return KUBERNETES.error("connection", error, "check kubeconfig")


async def _check_kubernetes(configuration: Configuration, kube: KubeApi | Finding) -> list[Finding]:
    return await check_kubernetes(configuration, kube) if isinstance(kube, KubeApi) else [kube]


async def _check_etcd_and_what_follows(
    settings: Settings, api: KubeApi | None, rounds_kept: int | None, timeouts: Timeouts
) -> list[Finding]:
    """Space goes by the members' sizes, and the tools by their versions."""
    etcd = EtcdCluster.of(settings, timeouts)
    facts = ClusterFacts(api, settings.distribution) if api else None
    roster = await Rosters(etcd, facts, settings.node, per_node=settings.scope == "node").current()
    (members, sources), peers, directories = await asyncio.gather(
        check_members(settings, etcd, roster),
        check_peers(settings, roster),
        _on_disk(settings, "directories", lambda: check_directories(settings)),
    )
    space, tools = await asyncio.gather(
        _on_disk(settings, "space", lambda: [check_space(settings, [s.size for s in sources], rounds_kept)]),
        check_tools(settings, [source.version for source in sources]),
    )
    return [*members, *peers, *directories, *space, *tools]


async def _on_disk(settings: Settings, check: str, run: Callable[[], list[Finding]]) -> list[Finding]:
    try:
        return await disk_at(settings.snapshot_directory).run(run)
    except DiskHungError as error:
        return [DISK.error(check, error, "check the mount")]


async def _check_s3(settings: Settings) -> tuple[list[Finding], S3Place | None]:
    subject = Subject("s3")
    try:
        async with open_storage(settings, make_state=False) as storage:
            options = storage.s3_options
    except CoordinatorError as error:
        return [subject.error("connection", error, "check the etcd-s3 settings")], None
    if options is None:
        return [subject.skipped("connection", "S3 is off, so every copy stays on this disk")], None
    from coordinator.status.check.s3 import check_s3  # Slow to import, and not always needed.

    return await check_s3(options), options.place
