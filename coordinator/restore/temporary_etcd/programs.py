"""Chooses the etcd and the restore tool that fit the data's version, and runs the tool.

A program fits if it is of the data's minor version or a newer one, and the nearest is chosen. A newer etcd
raises the version of the data that it runs on. A newer restore tool leaves that version as it is.

Throughout, `setting` is the value of etcd-binary, and `needed` is the data's version, like 3.5, or empty.
"""

import asyncio
import os
import re
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from coordinator.core.errors import PermanentError, UsageError
from coordinator.core.threads import in_thread
from coordinator.restore.temporary_etcd.workspace import NOT_ISOLATED, Workspace

_VERSION_SECONDS = 60
_OLDEST = "3.4"
_FIRST_ETCDUTL = "3.5"
_ETCDCTL_RESTORES_BEFORE = (3, 6)
_FATAL_LINE = re.compile(r'^(panic|error)|"(fatal|panic)"|error verifying flags', re.IGNORECASE)


class NoToolError(UsageError):
    """etcd or its tool is missing or too old."""


@dataclass(frozen=True)
class EtcdProgram:
    """An installed etcd, etcdutl or etcdctl, and the version that it reports."""

    path: Path
    version: str  # Like 3.6.4. Empty if the program does not tell one.

    @property
    def minor(self) -> tuple[int, ...]:
        return minor_version(self.version) if self.version else ()


def which(program: str, directory: Path | None = None) -> Path | None:
    """Return the absolute path of a program in `directory`, or by default on PATH. Blocking."""
    found = shutil.which(os.path.expanduser(program), path=directory)
    return Path(os.path.abspath(found)) if found else None


async def installed_etcds(setting: str, space: Workspace) -> list[EtcdProgram]:
    """Return every etcd that the etcd-binary `setting` names or, if that is empty, every etcd on PATH."""
    return [await _identify(path, space) for path in await in_thread(_etcd_paths, setting)]


async def find_etcd(setting: str, space: Workspace, needed: str) -> tuple[Path, str]:
    """Choose an etcd for data of the version `needed`, like 3.5, and return its path and version."""
    chosen = choose_etcd(await installed_etcds(setting, space), setting, needed)
    return chosen.path, chosen.version


def choose_etcd(installed: Sequence[EtcdProgram], setting: str, needed: str) -> EtcdProgram:
    """Return the etcd whose version is nearest above or at `needed`. Raises NoToolError if there is none."""
    if chosen := _nearest(installed, needed):
        return chosen
    absent = f"etcd-binary {setting} is not a program"
    cause = _why_unfit(installed, needed) or (absent if setting else "there is no etcd on PATH")
    wanted = f"etcd {needed or f'{_OLDEST} or newer'}"  # A newer one would serve drills, but not rescue.
    raise NoToolError(cause, how_to_install(wanted, setting))


async def find_restore_tool(setting: str, space: Workspace, needed: str) -> Path:
    """Choose an etcdutl, or an etcdctl that can restore. One beside etcd-binary wins over those on PATH."""
    seen: list[EtcdProgram] = []
    for paths in await in_thread(_restore_tool_paths, setting):
        for path in paths:
            tool = await _identify(path, space)
            if _can_restore(tool) and tool.minor == minor_version(needed or _OLDEST):
                return path  # No other can be nearer.
            seen.append(tool)
        if chosen := _nearest(filter(_can_restore, seen), needed):
            return chosen.path
    cause = _why_unfit(seen, needed) or "there is no etcdutl or etcdctl beside etcd or on PATH"
    wanted = f"etcdutl {max(needed or _OLDEST, _FIRST_ETCDUTL, key=minor_version)} or newer"
    raise NoToolError(cause, how_to_install(wanted, setting=""))


def how_to_install(wanted: str, setting: str) -> str:
    """Return the remedy for a missing program. With etcd-binary set, an etcd on PATH would be ignored."""
    then = "set etcd-binary to it" if setting else "put it on PATH"
    return f"install {wanted} from etcd's release archive, and {then}"


async def run_tool(command: Sequence[str | Path], space: Workspace) -> str:
    """Run a command and return its output. There is no timeout, since the time grows with the database."""
    output = space.directory / "tool.log"
    # etcdctl 3.4 looks up the peers' host names, though it dials none of them.
    async with space.running(command, space.directory, output, isolated=False) as process:
        code = await process.wait()
    text = await in_thread(tail_of, output)
    if code:
        raise PermanentError(f"{Path(command[0]).name} failed with exit code {code}: {last_error_line(text)}")
    return text


def tail_of(log: Path) -> str:
    """Return the last 256 KiB of a log file. Blocking."""
    with log.open("rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - (256 << 10)))
        return file.read().decode(errors="replace")


def last_error_line(log: str) -> str:
    """Return the line of a program's output that best explains its failure: a fatal one, or else the last."""
    lines = [line for line in log.splitlines() if line.strip() and line != NOT_ISOLATED]
    if not lines:
        return "it printed nothing"
    return next(filter(_FATAL_LINE.search, lines), lines[-1]).partition(',"stacktrace"')[0][:500]


def minor_version(version: str) -> tuple[int, ...]:
    """Return the first two numbers of a version: (3, 5) for "3.5.21"."""
    return tuple(map(int, version.split(".")[:2]))


def _etcd_paths(setting: str) -> list[Path]:
    """List the candidates for etcd. A directory as `setting` holds etcd, or a subdirectory per version."""
    if not setting:
        return _programs_in(_path_directories(), ["etcd"])
    if found := which(setting):
        return [found]
    directory = Path(os.path.expanduser(setting))
    try:
        return _programs_in([directory, *sorted(directory.iterdir())], ["etcd"])
    except OSError:
        return []


def _restore_tool_paths(setting: str) -> list[list[Path]]:
    """List the restore tools in groups. A later group counts only if no earlier one has a tool that fits."""
    names = ["etcdutl", "etcdctl"]
    beside = [place for etcd in _etcd_paths(setting) for place in (etcd.parent, etcd.resolve().parent)]
    if not setting:
        return [_programs_in([*beside, *_path_directories()], names)]
    first = _programs_in(beside, names)
    return [first, [path for path in _programs_in(_path_directories(), names) if path not in first]]


def _path_directories() -> list[Path]:
    return [Path(entry) for entry in os.get_exec_path() if entry]


def _programs_in(directories: Sequence[Path], names: Sequence[str]) -> list[Path]:
    """List the named programs in the directories. One that several links lead to is listed once."""
    found: dict[tuple[Path, str], Path] = {}
    for directory in directories:
        for path in filter(None, (which(name, directory) for name in names)):
            found.setdefault((path.resolve(), path.name), path)
    return list(found.values())


async def _identify(path: Path, space: Workspace) -> EtcdProgram:
    option = "version" if path.name in ("etcdutl", "etcdctl") else "--version"
    try:
        async with asyncio.timeout(_VERSION_SECONDS):
            text = await run_tool([path, option], space)
    except (PermanentError, TimeoutError):
        text = ""
    match = re.search(r"etcd\w* version: v?([0-9]+\.[0-9]+\.[0-9]+)", text, re.I)
    return EtcdProgram(path, match[1] if match else "")


def _can_restore(tool: EtcdProgram) -> bool:
    return tool.path.name != "etcdctl" or tool.minor < _ETCDCTL_RESTORES_BEFORE


def _nearest(programs: Iterable[EtcdProgram], needed: str) -> EtcdProgram | None:
    """Return the program with the lowest major.minor version that is at least `needed`, or None.

    Among programs of the same minor version, the first wins.
    """
    fitting = (program for program in programs if program.minor >= minor_version(needed or _OLDEST))
    return min(fitting, key=lambda program: program.minor, default=None)


def _why_unfit(programs: Sequence[EtcdProgram], needed: str) -> str:
    def why(program: EtcdProgram) -> str:
        if not program.version:
            return "does not tell an etcd version"
        if not _can_restore(program):
            return f"is version {program.version}, which can no longer restore"
        return f"is version {program.version}, too old for data of etcd {needed or _OLDEST}"

    return ", and ".join(f"{program.path} {why(program)}" for program in programs)
