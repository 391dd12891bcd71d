"""The checks that need the API's client or credentials: the service, its own settings, and its peers.

All other checks, and the code that runs them, are in `coordinator.status.check`.
"""

import asyncio
from collections.abc import Callable
from functools import partial

from coordinator.api.access import WRONG_TOKEN, certificate_of, save_token
from coordinator.api.client import TokenRefusedError, connect_to_state_directory, connect_to_url
from coordinator.api.peers import Peers
from coordinator.app.service_lock import api_token, running_service
from coordinator.backup.members.roster import Roster
from coordinator.config.settings import Configuration, Settings
from coordinator.core.errors import CoordinatorError, UsageError, fields_of
from coordinator.core.threads import in_thread
from coordinator.core.timeouts import TIMEOUTS, Timeouts
from coordinator.datastores.etcd.members import Membership
from coordinator.datastores.kinds import TRAITS
from coordinator.status.check.findings import CHECK_TIMEOUT_SECONDS, Finding, Subject
from coordinator.status.check.notifications import check_notifications
from coordinator.status.check.run import run_all_checks
from coordinator.status.heartbeat import heartbeat_url

SERVE, PEERS = Subject("serve"), Subject("peers")
_START = "start 'coordinator serve' or, if it runs elsewhere, set api-url"


async def run_checks(
    configuration: Configuration, timeouts: Timeouts = TIMEOUTS, *, notify: bool = False
) -> list[Finding]:
    """Run the checks of `coordinator check`, and return their findings in the order shown.

    With `notify`, each receiver of notifications gets a test message.
    """
    check_service = partial(_check_service, notify=notify)
    return await run_all_checks(
        configuration, check_service, check_peers, Peers(configuration.settings), timeouts
    )


async def _check_service(settings: Settings, *, notify: bool) -> list[Finding]:
    running, notifications = await asyncio.gather(
        _check_running(settings), check_notifications(settings, send_test=notify)
    )
    return [running, *await in_thread(check_serving, settings), *notifications]


def check_serving(settings: Settings) -> list[Finding]:
    """Check the settings that only `serve` reads, and that would keep it from starting. Blocking."""
    return [
        _check_setting("certificate", lambda: certificate_of(settings)),
        _check_setting("save token", lambda: save_token(settings, settings.secret("api-token"))),
        _check_setting("heartbeat", lambda: heartbeat_url(settings)),
    ]


async def _check_running(settings: Settings) -> Finding:
    """Check that a service runs. If none does, only warn: `check` is also run before the first start."""
    try:
        if settings.api_url:
            token = await asyncio.to_thread(api_token, settings, create=False)
            async with connect_to_url(settings.api_url, token, settings.api_tls_ca) as client:
                await asyncio.wait_for(client.check_alive(), CHECK_TIMEOUT_SECONDS)
            return SERVE.ok("running", f"the service at {settings.api_url} answers")
        if await asyncio.to_thread(running_service, settings.state_directory) is not None:
            async with connect_to_state_directory(settings.state_directory) as client:
                await asyncio.wait_for(client.check_alive(), CHECK_TIMEOUT_SECONDS)
            return SERVE.ok("running", f"a service holds {settings.state_directory}, and answers")
    except (CoordinatorError, TimeoutError) as error:
        # A 401 reply has its cause and its advice for HTTP clients in one text, so that text is not used.
        cause = WRONG_TOKEN if isinstance(error, TokenRefusedError) else fields_of(error)[0]
        return SERVE.warning("running", f"it may be that nothing is running the schedule: {cause}", _START)
    detail = f"nothing is running the schedule, since no service holds {settings.state_directory}"
    return SERVE.warning("running", detail, _START) if settings.schedule else SERVE.skipped("running", detail)


def _check_setting(check: str, read: Callable[[], object]) -> Finding:
    """Return the finding, named `check`, on whether one setting is well formed.

    `read` returns the setting's value, which is empty if it is not set, or raises `UsageError`.
    """
    try:
        return SERVE.ok(check, "is well formed") if read() else SERVE.skipped(check, "is not set")
    except UsageError as error:
        return SERVE.error(check, error, "correct that setting")


async def check_peers(settings: Settings, roster: Roster) -> list[Finding]:
    """With scope node, check that each other node's instance answers and accepts this instance's token."""
    if settings.scope != "node" or not TRAITS[settings.datastore].has_members:
        return []
    if not isinstance(roster.membership, Membership):
        return [PEERS.skipped("peers", "they are not known while etcd does not answer")]

    async def check(node: str) -> Finding:
        name, remedy = f"peer {node}", f"check the coordinator on {node}"
        try:
            async with asyncio.timeout(CHECK_TIMEOUT_SECONDS):
                await Peers(settings).check_alive(roster.members[node])
        except TimeoutError:
            return PEERS.failed(name, f"no answer in {CHECK_TIMEOUT_SECONDS:g} s", remedy)
        except TokenRefusedError:
            detail = "it refuses this instance's token"
            return PEERS.failed(name, detail, "give all instances the same api-token")
        except CoordinatorError as error:
            return PEERS.error(name, error, remedy)
        return PEERS.ok(name, "answers, and accepts this instance's token")

    return await asyncio.gather(*(check(node) for node in roster.members if node != roster.own))
