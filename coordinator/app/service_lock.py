"""The running service's files in the state directory: its lock, its private socket, and the API token.

The lock allows one service for each state directory, and is how a command finds out that one runs. The
command then reaches it through the socket.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import secrets
import socket
import time
from collections.abc import Iterator
from pathlib import Path

import structlog
from pydantic import SecretStr

from coordinator.config.files import read_small_file
from coordinator.config.settings import Settings
from coordinator.core.disks import BRIEF_SECONDS, DiskCall, DiskHungError, disk_at
from coordinator.core.errors import UnavailableError, UsageError, describe
from coordinator.core.files import make_private_directory, write_file

log = structlog.get_logger()

FORMAT_VERSION = 1  # Of the JSON in the lock file.
_LOCK = "service.lock"
_SOCKET = "api.sock"


class StartingOverError(UnavailableError):
    """The service did nothing, since it is starting over with another datastore. It is back in seconds."""


def fingerprints(settings: Settings) -> dict[str, str]:
    """Return a short hash of each setting's value.

    The lock file holds these, so a command can compare its settings with the service's, and no value is
    written down.
    """
    values = dict(settings) | {
        "node_name": settings.node,
        "etcd_s3": settings.uses_s3,
        "etcd_snapshot_dir": settings.snapshot_directory,
        # As written and in any order. Their secrets are hidden in `repr`, so they do not count.
        "destinations": sorted(repr(one.as_written) for one in settings.destinations),
    }
    plain = {
        name: value.get_secret_value() if isinstance(value, SecretStr) else value
        for name, value in values.items()
    }
    # Short, so that it tells values apart but is of little help in guessing a secret.
    return {
        name.replace("_", "-"): hashlib.sha256(repr(value).encode()).hexdigest()[:6]
        for name, value in plain.items()
    }


@contextlib.contextmanager
def hold_state_directory(settings: Settings) -> Iterator[socket.socket]:
    """Lock the state directory for this service, and give a listening socket that only this user can open."""
    directory = settings.state_directory
    disk, stack = disk_at(directory), contextlib.ExitStack()
    try:
        listener = disk.run_blocking(lambda: stack.enter_context(_lock_and_listen(settings)))
    except OSError as error:
        remedy = "" if isinstance(error, DiskHungError) else "name a writable one"
        raise UsageError(f"state-dir: cannot use {directory}: {describe(error)}", remedy) from error
    try:
        yield listener
    finally:
        with contextlib.suppress(DiskHungError):  # The lock ends with the process.
            DiskCall(disk, stack.close, closes_after=set(), hung_seconds=BRIEF_SECONDS).start().wait()


@contextlib.contextmanager
def _lock_and_listen(settings: Settings) -> Iterator[socket.socket]:
    directory = settings.state_directory
    make_private_directory(directory)
    with open(os.open(directory / _LOCK, os.O_RDWR | os.O_CREAT, 0o600), "r+b", 0) as lock:
        if not any(_try_lock(lock.fileno(), fcntl.LOCK_EX, pause) for pause in (0, 0.05, 0.2)):
            raise UsageError(
                f"another 'coordinator serve' holds {directory}", "stop it, or set another state-dir"
            )
        text = json.dumps({"version": FORMAT_VERSION, "settings": fingerprints(settings)}).encode()
        try:
            lock.truncate(lock.write(text))
        except OSError as error:  # A full disk must not keep the service down.
            log.warning("commands may not find this service in state-dir", error=describe(error))
        with socket_path(directory) as path, socket.socket(socket.AF_UNIX) as listener:
            Path(path).unlink(missing_ok=True)
            os.fchmod(listener.fileno(), 0o600)
            listener.bind(path)
            try:
                listener.listen()
                yield listener
            finally:
                Path(path).unlink(missing_ok=True)


def running_service(directory: Path) -> dict[str, str] | None:
    """Return the `fingerprints` of the service that has locked the directory, or None if none has."""
    try:
        return disk_at(directory).run_blocking(_read_if_locked, directory)
    except DiskHungError as error:
        log.warning("cannot tell whether a service runs, so this command works by itself", error=str(error))
        return None
    except (OSError, ValueError, KeyError):
        return None


def has_other_destinations(settings: Settings) -> bool:
    """Whether a service holds the state directory, and is known to have other destinations. Blocking."""
    directory = settings.state_directory
    try:
        theirs = disk_at(directory).run_briefly_blocking(_read_if_locked, directory)
    except (OSError, ValueError, KeyError):
        return False
    if theirs is None or "destinations" not in theirs:  # The service may be of a release without them.
        return theirs is not None and bool(settings.destinations)
    return theirs["destinations"] != fingerprints(settings)["destinations"]


def _read_if_locked(directory: Path) -> dict[str, str] | None:
    with (directory / _LOCK).open("rb") as lock:
        if _try_lock(lock.fileno(), fcntl.LOCK_SH):
            return None
        return dict(json.loads(lock.read())["settings"])


@contextlib.contextmanager
def socket_path(directory: Path) -> Iterator[str]:
    """Give a short path to the private socket in the directory. A socket's address holds only 107 bytes."""
    descriptor = os.open(directory, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/{_SOCKET}"
    finally:
        os.close(descriptor)


def api_token(settings: Settings, *, create: bool) -> str:
    """Return the api-token setting, or else the token in the state directory. Blocks on file I/O.

    If there is neither and `create` is set, a token is generated and stored there. Without `create`, that
    raises `UsageError`.
    """
    if given := settings.secret("api-token"):
        return given
    path, disk = settings.state_directory / "token", disk_at(settings.state_directory)
    with contextlib.suppress(OSError, UnicodeError):
        if token := disk.run_blocking(read_small_file, path).decode().strip():
            return token
    if not create:
        raise UsageError("api-url is set, but there is no token", "set api-token or api-token-file")
    token = secrets.token_urlsafe(32)
    try:
        disk.run_blocking(write_file, path, token.encode() + b"\n")
    except OSError as error:
        raise UsageError(
            f"cannot write the API token to {path}: {describe(error)}", "fix that, or set api-token"
        ) from error
    return token


def _try_lock(descriptor: int, kind: int, pause: float = 0) -> bool:
    """Sleep for `pause` seconds, and then try once to lock the file. Return whether that worked.

    `kind` is `fcntl.LOCK_EX` or `fcntl.LOCK_SH`. The pause is for retries: a command that tests the lock
    holds it for an instant, so the service must try more than once.
    """
    time.sleep(pause)
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
