"""This host as a recovery sees it: its files, its addresses, its programs and its systemd units."""

import asyncio
import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coordinator.config.server import discovery
from coordinator.core.errors import NotFoundError, PermanentError, TransientError, describe
from coordinator.core.threads import in_thread

# The programs of a host get only these of our variables. Others could hold the bucket's keys.
_PASSED_ON = ("PATH", "HOME")
_SYSTEMCTL_SECONDS = 300
_LABEL_SECONDS = 60
_MAX_OUTPUT = 16 << 20  # Of a program's output, only this much at its end is kept.
_ANY_PORT = 9
# Asks for SIGKILL when the parent dies (prctl 1), and then becomes the program.
_TETHER = """
import ctypes, os, signal, sys
ctypes.CDLL(None).prctl(1, signal.SIGKILL)
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
try:
    os.execvp(sys.argv[1], sys.argv[1:])
except OSError as error:
    sys.exit(f"cannot run {sys.argv[1]}: {error.strerror}")
"""


@dataclass(frozen=True)
class Finished:
    """The exit code of a program, and its two output streams in one."""

    code: int
    output: str


class Machine:
    """The host on which this process runs."""

    def __init__(self) -> None:
        self.root = discovery.ROOT

    def path(self, on_host: str | Path) -> Path:
        """Return where this process finds the host's file. A path that is below the root already stays."""
        path = Path(on_host)
        return path if path.is_relative_to(self.root) else self.root / path.relative_to("/")

    def has_address(self, address: str) -> bool:
        """Whether the IP address, or one that the DNS name has, is this host's. Blocking."""
        with contextlib.suppress(OSError, UnicodeError):
            found = socket.getaddrinfo(address, _ANY_PORT, type=socket.SOCK_DGRAM)
            return any(_is_local(family, target) for family, _, _, _, target in found)
        return False

    async def run(
        self, command: Sequence[str | Path], *, timeout: float, variables: Mapping[str, str] | None = None
    ) -> Finished:
        """Run a program to its end. Give it secrets only in `variables` or in files.

        It is killed if this process dies, so that it cannot work beside a run that resumes.
        """
        environment = _environment() | dict(variables or {})
        if not await in_thread(shutil.which, command[0], path=environment.get("PATH")):
            raise NotFoundError(f"cannot run {command[0]}: there is no such program", "install it")
        tether = () if command[0] == "systemctl" else (sys.executable, "-I", "-S", "-c", _TETHER)
        # A pipe would stay open for as long as any daemon that the program has started.
        with tempfile.TemporaryFile() as output:
            try:
                process = await asyncio.create_subprocess_exec(
                    *tether,
                    *command,
                    env=environment,
                    stdin=asyncio.subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                )
            except OSError as error:
                raise NotFoundError(f"cannot run {command[0]}: {describe(error)}", "install it") from None
            try:
                async with asyncio.timeout(timeout):
                    code = await process.wait()
            except TimeoutError:
                raise TransientError(f"{command[0]} did not end within {timeout:.0f} s") from None
            finally:
                with contextlib.suppress(ProcessLookupError):
                    process.kill()
                await process.wait()
            start = max(0, os.fstat(output.fileno()).st_size - _MAX_OUTPUT)
            return Finished(code, os.pread(output.fileno(), _MAX_OUTPUT, start).decode(errors="replace"))

    async def systemctl(self, *arguments: str) -> str:
        """Run systemctl and return its output. Raises `PermanentError` if it fails."""
        done = await self.run(["systemctl", *arguments], timeout=_SYSTEMCTL_SECONDS)
        if done.code:
            raise PermanentError(f"'systemctl {' '.join(arguments)}' failed: {done.output.strip()}")
        return done.output

    async def unit_is(self, question: str, unit: str) -> bool:
        """Whether a unit is "active" or "enabled"."""
        return (await self.run(["systemctl", f"is-{question}", unit], timeout=_SYSTEMCTL_SECONDS)).code == 0


def restore_labels(path: Path) -> str:
    """Give a tree the SELinux labels of its place, on a host that has them. Return any problem. Blocking."""
    if not (program := shutil.which("restorecon")):
        return ""
    try:
        done = subprocess.run(
            [program, "-R", path], env=_environment(), capture_output=True, timeout=_LABEL_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return describe(error)
    return " ".join(done.stderr.decode(errors="replace").split()) or "it failed" if done.returncode else ""


def _environment() -> dict[str, str]:
    return {name: os.environ[name] for name in _PASSED_ON if name in os.environ}


def _is_local(family: int, target: tuple[Any, ...]) -> bool:
    # A bind alone succeeds for any address with ip_nonlocal_bind, which hosts with keepalived have.
    # Connecting a datagram socket sends nothing.
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        if family == socket.AF_INET:
            probe.bind((target[0], 0))
        probe.connect(target)
        return bool(probe.getsockname()[0] == target[0])
    return False
