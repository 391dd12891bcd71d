"""Whether `serve` runs, and the settings that only it reads, with which it would not start."""

import asyncio
from collections.abc import Callable

from coordinator.api.client import connect_to_state_directory, connect_to_url
from coordinator.api.credentials import certificate_of, save_token
from coordinator.app.service_lock import api_token, running_service
from coordinator.config.settings import Settings
from coordinator.core.errors import CoordinatorError, UsageError, describe
from coordinator.status.check.findings import PATIENCE_SECONDS, Finding, Subject, cause_and_remedy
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
