"""The settings that only `serve` reads, and with which it would not start."""

from collections.abc import Callable

from coordinator.config.settings import Settings
from coordinator.model.errors import UsageError
from coordinator.service.check.findings import Finding, Subject
from coordinator.service.credentials import certificate_of, save_token
from coordinator.service.heartbeat import heartbeat_url

SERVE = Subject("serve")


def check_serving(settings: Settings) -> list[Finding]:
    """Blocking."""
    return [
        _try("certificate", lambda: certificate_of(settings)),
        _try("save token", lambda: save_token(settings, settings.secret("api-token"))),
        _try("heartbeat", lambda: heartbeat_url(settings)),
    ]


def _try(check: str, read: Callable[[], object]) -> Finding:
    try:
        return SERVE.ok(check, "is well formed") if read() else SERVE.skipped(check, "is not set")
    except UsageError as error:
        return SERVE.error(check, error, "correct that setting")
