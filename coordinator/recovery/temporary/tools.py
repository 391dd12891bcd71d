"""Finding etcd and its restore tool, and making sure that they are new enough."""

import asyncio
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from coordinator.model.errors import PermanentError, UsageError
from coordinator.recovery.temporary.workspace import NOT_ISOLATED, Workspace
from coordinator.runtime.threads import in_thread

_VERSION_SECONDS = 60
_INSTALL = "from etcd's release archive or your system's etcd packages"


class NoToolError(UsageError):
    """etcd or its tool is missing or too old."""


def which(program: str, directory: Path | None = None) -> Path | None:
    """Blocking."""
    found = shutil.which(os.path.expanduser(program), path=directory)
    return Path(os.path.abspath(found)) if found else None


async def find_etcd(setting: str, space: Workspace, needed: str) -> tuple[Path, str]:
    """The program and its version. `needed` is the snapshot's, like 3.5, or empty."""
    found = await in_thread(which, setting or "etcd")
    if not found:
        cause = f"etcd-binary {setting} is not a program" if setting else "there is no etcd on PATH"
        raise NoToolError(f"{cause}; install etcd {needed or '3.4'} or newer {_INSTALL}, and set etcd-binary")
    return found, await _checked_version([found, "--version"], space, needed)


async def find_restore_tool(setting: str, space: Workspace, needed: str) -> Path:
    """Beside etcd if it is there, since the two should be of one version. 3.4 has only etcdctl."""

    def search() -> Path | None:
        etcd = which(setting or "etcd")
        beside = [etcd.parent, etcd.resolve().parent] if etcd else []
        places: list[Path | None] = [*beside, None]
        found = (which(name, place) for place in places for name in ("etcdutl", "etcdctl"))
        return next(filter(None, found), None)

    if not (found := await in_thread(search)):
        raise NoToolError(
            "there is no etcdutl or etcdctl beside etcd-binary or on PATH; install them, "
            f"version {needed or '3.4'} or newer, {_INSTALL}"
        )
    await _checked_version([found, "version"], space, needed)
    return found


async def run_tool(command: Sequence[str | Path], space: Workspace) -> str:
    """Its output. There is no deadline, since the time grows with the database."""
    output = space.directory / "tool.log"
    # etcdctl 3.4 looks up the peers' host names, though it dials none of them.
    async with space.running(command, space.directory, output, isolated=False) as process:
        code = await process.wait()
    text = await in_thread(tail_of, output)
    if code:
        raise PermanentError(f"{Path(command[0]).name} failed with exit code {code}: {last_words(text)}")
    return text


def tail_of(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - (256 << 10)))
        return file.read().decode(errors="replace")


def last_words(log: str) -> str:
    lines = [line for line in log.splitlines() if line.strip() and line != NOT_ISOLATED]
    if not lines:
        return "it printed nothing"
    grave = [
        line
        for line in lines
        if re.search(r'^(panic|error)|"(fatal|panic)"|error verifying flags', line, re.I)
    ]
    return (grave[0] if grave else lines[-1]).partition(',"stacktrace"')[0][:500]


def minor_version(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


async def _checked_version(command: Sequence[str | Path], space: Workspace, needed: str) -> str:
    try:
        async with asyncio.timeout(_VERSION_SECONDS):
            text = await run_tool(command, space)
    except (PermanentError, TimeoutError):
        text = ""
    match = re.search(r"etcd\w* version: v?([0-9]+\.[0-9]+\.[0-9]+)", text, re.I)
    if not match:
        raise NoToolError(
            f"{command[0]} does not tell an etcd version; install etcd {_INSTALL}, and set etcd-binary"
        )
    if minor_version(match[1]) < minor_version(needed or "3.4"):
        raise NoToolError(
            f"{command[0]} is version {match[1]}, too old for data of etcd {needed or '3.4'}; "
            f"install etcd {needed or '3.4'} or newer {_INSTALL}, and set etcd-binary"
        )
    return match[1]
