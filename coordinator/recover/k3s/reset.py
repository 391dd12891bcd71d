"""Runs the server's own restore, `--cluster-reset`, and ends one that an interrupted run has left behind."""

import asyncio
import contextlib
import fcntl
import json
import os
import re
import signal
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import IO

from coordinator.core.errors import NotFoundError, PermanentError, TransientError, describe
from coordinator.core.threads import entered_in_thread, in_thread

RESET_SECONDS = 1800  # RKE2 first pulls its images.
EXIT_SECONDS = 60

# The exit code does not tell: some releases end a good reset with 1, and a failed one with 0.
_SUCCESS = re.compile(
    r"cluster membership has been reset|Etcd is running, restart without --cluster-reset flag now"
)
_POLL_SECONDS = 0.1
_TAIL_BYTES, _SHOWN_LINES, _SHOWN_CHARACTERS = 1 << 20, 3, 400
_SHORTEST_SECRET = 4
_LOOKS_SECRET = re.compile(
    r"K10[0-9a-f]*::\S+|-----BEGIN [A-Z ]*PRIVATE KEY.*?(-----END[^\n]*|\Z)", re.DOTALL
)


async def run_reset(
    command: Sequence[str], variables: Mapping[str, str], lock: Path, secrets: Collection[str]
) -> None:
    """Run the reset to its end. Raises an error with the end of its log, without `secrets`, if it fails.

    The process gets the locked file `lock` as its standard input, so the lock lasts exactly as long as the
    process, even if this one is killed. Its log goes to a file without a name, since it may quote secrets.
    """
    async with (
        entered_in_thread(lambda: lock.open("w+b", buffering=0)) as held,
        entered_in_thread(lambda: tempfile.TemporaryFile(dir=lock.parent)) as log,
    ):
        fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            process = await asyncio.create_subprocess_exec(
                *command, env=variables, cwd="/", stdin=held, stdout=log, stderr=log, start_new_session=True
            )
        except OSError as error:
            raise NotFoundError(f"cannot run {command[0]}: {describe(error)}", "install it") from None
        try:
            await in_thread(os.pwrite, held.fileno(), str(process.pid).encode(), 0)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(RESET_SECONDS):
                    while process.returncode is None and not _SUCCESS.search(await in_thread(_tail, log)):
                        await asyncio.sleep(_POLL_SECONDS)
                await asyncio.wait_for(process.wait(), EXIT_SECONDS)
        finally:
            timed_out = process.returncode is None
            _kill(process.pid)
            await process.wait()
        if _SUCCESS.search(output := await in_thread(_tail, log)):
            return
    lines = redacted(output, secrets).strip().splitlines()[-_SHOWN_LINES:]
    ending = "its log ends with: " + (" | ".join(line[:_SHOWN_CHARACTERS] for line in lines) or "nothing")
    remedy = "correct the cause and run the same command again, or run 'coordinator recover undo'"
    if timed_out:
        raise TransientError(f"the server's reset did not end within {RESET_SECONDS} s; {ending}", remedy)
    raise PermanentError(f"the server's reset failed; {ending}", remedy)


def end_earlier_reset(lock: Path) -> bool:
    """Kill the reset that holds `lock`, if one does. Return True once none does. Blocking."""
    with contextlib.suppress(FileNotFoundError), lock.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            # While the lock is held, the process lives, so its id has not gone to another.
            if (pid := file.read(16)).isdigit():
                _kill(int(pid))
            return False
    return True


def redacted(text: str, secrets: Collection[str]) -> str:
    """Return a server's log without these secrets, plain or quoted, and without tokens and private keys."""
    forms = {form for secret in secrets for form in (secret, json.dumps(secret)[1:-1])}
    for form in sorted(forms, key=len, reverse=True):
        text = text.replace(form, "********") if len(form) >= _SHORTEST_SECRET else text
    return _LOOKS_SECRET.sub("********", text)


def _tail(log: IO[bytes]) -> str:
    start = max(0, os.fstat(log.fileno()).st_size - _TAIL_BYTES)
    text = os.pread(log.fileno(), _TAIL_BYTES, start).decode(errors="replace")
    return text.partition("\n")[2] if start else text  # Half a secret would not be recognised.


def _kill(group: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
