"""A private temporary directory and the programs that run in it. Both go when this process ends, or dies."""

import asyncio
import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from coordinator.core.disks import disk_at
from coordinator.core.files import make_private_directory
from coordinator.core.threads import in_thread
from coordinator.restore.output_files import writing_in

PREFIX = ".coordinator-work-"

_PYTHON = (sys.executable, "-I", "-S", "-c")

# This script leads the programs' process group. When its stdin closes, as it does even if we are killed,
# it kills the group and removes the directory.
_CLEANUP_SCRIPT = """
import os, shutil, signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
sys.stdin.buffer.read()
group = os.getpid()
if os.fork():
    time.sleep(60)
os.setsid()
os.killpg(group, signal.SIGKILL)
for _ in range(50):
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    if not os.path.exists(sys.argv[1]):
        break
    time.sleep(0.1)
"""

# This script runs a program in an empty network namespace.
# A member's data names its old peers, and etcd would dial them. Without a network it cannot.
# The first argument is what to print if the network cannot be taken away; if it is empty, the network stays.
_LAUNCH_SCRIPT = """
import ctypes, os, sys
NET, USER = 0x40000000, 0x10000000
unshare = ctypes.CDLL(None).unshare
uid, gid = "%d " % os.getuid(), "%d " % os.getgid()
if sys.argv[1] and unshare(NET) != 0:
    if unshare(NET | USER) != 0:
        print(sys.argv[1], flush=True)
    else:
        try:
            for name, text in ("setgroups", "deny"), ("uid_map", uid * 2 + "1"), ("gid_map", gid * 2 + "1"):
                with open("/proc/self/" + name, "w") as file:
                    file.write(text)
        except OSError:
            pass
os.execv(sys.argv[2], sys.argv[2:])
"""
NOT_ISOLATED = "no network namespace"


class Workspace:
    """A private temporary directory, and the process group of the programs that run in it."""

    def __init__(self, directory: Path, group: int) -> None:
        self.directory = directory
        self._group = group

    @contextlib.asynccontextmanager
    async def running(
        self, command: Sequence[str | Path], cwd: Path, output: Path, *, isolated: bool = True
    ) -> AsyncIterator[asyncio.subprocess.Process]:
        """Run a command while the block lasts, with its output in the file `output`. It is killed at the end.

        It gets none of our environment variables, which could hold secrets or lead etcd to live data. With
        `isolated` it has no network either, where the system allows that.
        """
        environment = {"PATH": os.environ.get("PATH", os.defpath), "ETCDCTL_API": "3"}
        if os.uname().machine == "aarch64":
            environment["ETCD_UNSUPPORTED_ARCH"] = "arm64"  # etcd 3.4 insists.
        with await in_thread(output.open, "wb") as file:
            process = await asyncio.create_subprocess_exec(
                *_PYTHON,
                _LAUNCH_SCRIPT,
                NOT_ISOLATED if isolated else "",
                *command,
                cwd=cwd,
                env=environment,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                process_group=self._group,
            )
        try:
            yield process
        finally:
            await _kill(process)


@contextlib.asynccontextmanager
async def workspace(parent: Path) -> AsyncIterator[Workspace]:
    """Create a `Workspace` inside `parent`, and remove it with all its content when the block ends."""
    made: list[Path] = []

    def make() -> None:
        make_private_directory(parent)
        made.append(Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent)))

    cleaner = None
    try:
        with writing_in(parent):
            await disk_at(parent).run(make)
        quiet = asyncio.subprocess.DEVNULL
        cleaner = await asyncio.create_subprocess_exec(
            *_PYTHON,
            _CLEANUP_SCRIPT,
            made[0],
            stdin=asyncio.subprocess.PIPE,
            stdout=quiet,
            stderr=quiet,
            env={},
            process_group=0,
        )
        yield Workspace(made[0], cleaner.pid)
    finally:
        try:
            for directory in made:
                await in_thread(shutil.rmtree, directory, ignore_errors=True)
        finally:
            if cleaner:
                await _kill(cleaner)


async def _kill(process: asyncio.subprocess.Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        process.kill()
    await process.wait()
