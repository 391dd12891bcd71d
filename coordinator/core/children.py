"""Runs one of the coordinator's modules in a child process, from a checkout, an image or the bundle alike."""

import asyncio
import contextlib
import os
import sys
from collections.abc import AsyncIterator
from pathlib import Path


@contextlib.asynccontextmanager
async def module_process(module: str, *, quiet: bool = False) -> AsyncIterator[asyncio.subprocess.Process]:
    """Start `module` with pipes for stdin and stdout, and kill it at the end of the block.

    It gets none of the coordinator's variables, which may hold secrets. `quiet` discards its stderr.
    """
    environment = {key: value for key, value in os.environ.items() if not key.startswith("COORDINATOR_")}
    # With -P, the child runs the same code as this process, and nothing from the working directory.
    import_path = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, import_path))
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", module),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL if quiet else None,
        env=environment,
        # Ctrl-C is for the parent. Not a session: Linux would give that a share of the CPU despite nice.
        process_group=0,
    )
    assert process.stdin
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        process.stdin.close()
        await process.wait()
