"""Runs etcd on a private copy of some data, reachable only through Unix sockets in its own directory."""

import asyncio
import contextlib
import json
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import structlog

from coordinator.core.errors import CoordinatorError, PermanentError
from coordinator.core.threads import in_thread
from coordinator.datastores.etcd.temporary import TemporaryEtcdClient
from coordinator.restore.output_files import writing_in
from coordinator.restore.temporary_etcd import arguments
from coordinator.restore.temporary_etcd.programs import last_error_line, tail_of
from coordinator.restore.temporary_etcd.workspace import NOT_ISOLATED, Workspace

log = structlog.get_logger()

MEMBER_NAME = "temporary"
PEER_URL = "unix://peer:0"  # etcd makes a socket file of this name in its working directory.
_CLIENT_SOCKET = "client:0"

_LEARNER = "this is a learner's data, and etcd cannot start on that alone; rescue a voting member"

_START_SECONDS = 120.0
_SLOWEST_START = 2 << 20  # Bytes of database a second, for a drill that yields to everything else.


class _ExitedError(PermanentError):
    """The temporary etcd exited by itself. `last_line` is the line of its log that says why."""

    def __init__(self, last_line: str) -> None:
        remedy = _LEARNER if "removed all voters" in last_line else "check etcd-binary and etcd-arg"
        super().__init__(f"the temporary etcd exited: {last_line}", remedy)
        self.last_line = last_line


def data_directory(space: Workspace) -> Path:
    """Return the directory in which the caller must put the data for `temporary_etcd`."""
    return space.directory / "etcd-tmp"


@contextlib.asynccontextmanager
async def temporary_etcd(
    space: Workspace, binary: Path, etcd_args: Sequence[str], size: int, *, force_new_cluster: bool = False
) -> AsyncIterator[TemporaryEtcdClient]:
    """Run etcd on the data in `data_directory(space)`, and kill it when the block ends.

    `size` is the database's size in bytes, which sets the quota and the timeout for the start.

    The cluster's etcd may take arguments that this one refuses, being of another version or having fewer
    privileges. So if it exits while starting, it is started once more with only the limits among them.
    """
    given = arguments.translate(etcd_args, size)
    if given.withheld:
        log.info("these etcd-arg values are not given to the temporary etcd", names=",".join(given.withheld))
    async with contextlib.AsyncExitStack() as stack:

        async def start(settings: Mapping[str, Any]) -> TemporaryEtcdClient:
            return await stack.enter_async_context(_running(space, binary, settings, size, force_new_cluster))

        try:
            etcd = await start(given.settings)
        except _ExitedError as error:
            if not (optional := sorted(given.settings.keys() - given.limits.keys())):
                raise
            log.warning(
                "the temporary etcd did not start, so it is tried without these etcd-arg values",
                names=",".join(optional),
                error=error.last_line,
            )
            etcd = await start(given.limits)
        yield etcd


@contextlib.asynccontextmanager
async def _running(
    space: Workspace, binary: Path, given: Mapping[str, Any], size: int, force_new_cluster: bool
) -> AsyncIterator[TemporaryEtcdClient]:
    """Start etcd once with the `given` settings, and wait until it answers."""
    directory, output = data_directory(space), space.directory / "etcd.log"
    settings = {
        "logger": "zap",
        **given,
        **arguments.TIMING,
        "name": MEMBER_NAME,
        "data-dir": str(directory),
        "listen-client-urls": f"unix://{_CLIENT_SOCKET}",
        "advertise-client-urls": f"unix://{_CLIENT_SOCKET}",
        "listen-peer-urls": PEER_URL,
        "initial-advertise-peer-urls": PEER_URL,
        "initial-cluster": f"{MEMBER_NAME}={PEER_URL}",
        "force-new-cluster": force_new_cluster,
    }
    config = space.directory / "etcd.json"
    with writing_in(space.directory):
        await in_thread(config.write_text, json.dumps(settings))
        await in_thread(directory.chmod, 0o700)
    descriptor = os.open(directory, os.O_PATH)  # A socket's address holds only 107 bytes.
    try:
        async with space.running([binary, "--config-file", config], directory, output) as process:
            etcd = TemporaryEtcdClient(f"/proc/self/fd/{descriptor}/{_CLIENT_SOCKET}")
            try:
                await _until_ready(etcd, process, _START_SECONDS + size / _SLOWEST_START)
                log.info(
                    "temporary etcd started", data_dir=str(directory), quota_backend_bytes=await etcd.quota()
                )
                if force_new_cluster:
                    _warn_about(await in_thread(tail_of, output))
                yield etcd
            except CoordinatorError as error:
                if process.returncode is None:
                    raise
                raise _ExitedError(last_error_line(await in_thread(tail_of, output))) from error
            finally:
                for line in (await in_thread(tail_of, output)).splitlines():
                    log.debug("temporary etcd log", line=line)
    finally:
        os.close(descriptor)


def _warn_about(output: str) -> None:
    if NOT_ISOLATED in output:
        log.warning("this system allows no network namespace, so etcd may have dialled its old peers")
    if "discarding uncommitted WAL entries" in output:
        log.warning("etcd dropped the last writes in this member's log, which it had not noted as committed")


async def _until_ready(
    etcd: TemporaryEtcdClient, process: asyncio.subprocess.Process, seconds: float
) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while process.returncode is None:
                if await etcd.is_ready():
                    return
                await asyncio.sleep(0.03)
    raise PermanentError(
        f"the temporary etcd was not ready after {seconds:.0f} s", "--log-level debug shows its log"
    )
