"""Chooses who does a command's work: a running service if there is one, or else this process."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping
from typing import Protocol

import structlog

from coordinator.api.client import ApiClient, connect_to_state_directory, connect_to_url
from coordinator.app.service_lock import api_token, fingerprints, running_service
from coordinator.backup.models import Round, SaveRequest
from coordinator.config.settings import Configuration
from coordinator.core.errors import CoordinatorError, UsageError
from coordinator.core.tasks import on_stop_signal
from coordinator.defrag.models import DefragOperations
from coordinator.repository.storage import open_storage
from coordinator.retention.models import RetentionOperations
from coordinator.status.listing import Listing, list_snapshots
from coordinator.status.models import Status

log = structlog.get_logger()

# The settings that still apply to a command when a service does its work.
_CLIENT_SETTINGS = frozenset(
    {
        "api-url",
        "api-token",
        "api-token-file",
        "api-tls-ca",
        "state-dir",
        "log-level",
        "log-format",
        "cluster-config",
    }
)

# Only commands that read a copy themselves use these, so an operator's settings file often has them alone.
_KEYS_FOR_READING = frozenset({"identity-file", "encryption-config"})

_WORK_ALONE = "drop that, or work without the service by giving another state-dir and no api-url"


class Operations(Protocol):
    """What a command can ask for, whether of a running service or of a coordinator in this process."""

    @property
    def retention(self) -> RetentionOperations: ...

    @property
    def defrag(self) -> DefragOperations: ...

    async def start_round(self, request: SaveRequest, key: str = "") -> Round: ...

    async def get_round(self, round_id: str, wait: float) -> Round: ...

    async def listing(self) -> Listing: ...


@contextlib.asynccontextmanager
async def operations(configuration: Configuration, *, remedy: str = _WORK_ALONE) -> AsyncIterator[Operations]:
    """Give a client for the running service, or else a coordinator that SIGINT and SIGTERM stop cleanly.

    `remedy` is for the refusal of flags that the service would ignore.
    """
    async with _service(configuration, remedy) as service:
        if service:
            yield service
            return
    from coordinator.api.in_process import open_coordinator  # Slow to import, and a client needs none of it.

    async with open_coordinator(configuration.settings) as coordinator:
        task = asyncio.current_task()
        assert task
        # A running round is aborted rather than cancelled, so that it can still report its failure.
        with on_stop_signal(lambda: coordinator.abandon() if coordinator.rounds.running else task.cancel()):
            try:
                yield coordinator
            except asyncio.CancelledError:
                task.uncancel()
                raise CoordinatorError("stopped by a signal", "run the command again to finish") from None


async def listing(configuration: Configuration) -> Listing:
    """List the copies, through the running service or else straight from the stores."""
    async with _service(configuration) as service:
        if service:
            return await service.listing()
    async with open_storage(configuration.settings, make_state=False) as storage:
        return await list_snapshots(storage)


async def status(configuration: Configuration) -> Status:
    """Return the running service's status, or else work one out in this process."""
    async with _service(configuration) as service:
        if service:
            return await service.status()

    from coordinator.api.in_process import open_coordinator  # Slow to import, and a client needs none of it.

    async with open_coordinator(configuration.settings, make_state=False) as coordinator:
        return await coordinator.status.current(serving=False)


@contextlib.asynccontextmanager
async def _service(
    configuration: Configuration, remedy: str = _WORK_ALONE
) -> AsyncIterator[ApiClient | None]:
    """Give a client for the service at api-url or in the state directory, or None if there is none."""
    settings = configuration.settings
    if settings.api_url:
        _refuse_ignored(configuration, f"the service at {settings.api_url}", None, remedy)
        token = await asyncio.to_thread(api_token, settings, create=False)
        async with connect_to_url(settings.api_url, token, settings.api_tls_ca) as client:
            yield client
    elif (theirs := await asyncio.to_thread(running_service, settings.state_directory)) is not None:
        _refuse_ignored(configuration, f"the service that holds {settings.state_directory}", theirs, remedy)
        async with connect_to_state_directory(settings.state_directory) as client:
            yield client
    else:
        yield None


def _refuse_ignored(
    configuration: Configuration, service: str, theirs: Mapping[str, str] | None, remedy: str
) -> None:
    """Raise `UsageError` if a command has flags for settings that the running service would ignore.

    The service does the work with its own settings. A differing value from an environment variable or a
    settings file gives at most a warning, since those are often shared with the service. `service` names the
    service in the error. `theirs` has the hashes of its settings, from `fingerprints`, or is None if they are
    not known.
    """
    ours = fingerprints(configuration.settings)
    ignored = {
        name: given
        for name, given in configuration.given.items()
        if name not in _CLIENT_SETTINGS and (theirs or {}).get(name) != ours[name]
    }
    if flags := [given.origin for given in ignored.values() if given.is_flag]:
        raise UsageError(
            f"{service} does this by its own settings, and would ignore {', '.join(flags)}",
            remedy,
        )
    if theirs is not None and (names := [name for name in ignored if name not in _KEYS_FOR_READING]):
        log.warning("the running service has other values, and uses its own", settings=", ".join(names))
