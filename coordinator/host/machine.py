"""This host as a recovery sees it: its files, its addresses, its programs and its systemd units."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from coordinator.config.server import discovery
from coordinator.core.errors import NotFoundError, PermanentError, TransientError, describe

# The programs of a host get only these of our variables. Others could hold the bucket's keys.
_PASSED_ON = ("PATH", "HOME")
_SYSTEMCTL_SECONDS = 300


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
        """Whether the IP address is one of this host's."""
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.bind((address, 0))
            return True
        return False

    async def run(
        self, command: Sequence[str | Path], *, timeout: float, variables: Mapping[str, str] | None = None
    ) -> Finished:
        """Run a program to its end. Give it secrets only in `variables` or in files."""
        environment = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        try:
            process = await asyncio.create_subprocess_exec(
                *command,
                env=environment | dict(variables or {}),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
            )
        except OSError as error:
            raise NotFoundError(f"cannot run {command[0]}: {describe(error)}", "install it") from None
        try:
            async with asyncio.timeout(timeout):
                output, _ = await process.communicate()
        except TimeoutError:
            raise TransientError(f"{command[0]} did not end within {timeout:.0f} s") from None
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()
        return Finished(process.returncode or 0, output.decode(errors="replace"))

    async def systemctl(self, *arguments: str) -> str:
        """Run systemctl and return its output. Raises `PermanentError` if it fails."""
        done = await self.run(["systemctl", *arguments], timeout=_SYSTEMCTL_SECONDS)
        if done.code:
            raise PermanentError(f"'systemctl {' '.join(arguments)}' failed: {done.output.strip()}")
        return done.output

    async def unit_is(self, question: str, unit: str) -> bool:
        """Whether a unit is "active" or "enabled"."""
        return (await self.run(["systemctl", f"is-{question}", unit], timeout=_SYSTEMCTL_SECONDS)).code == 0
