"""Runs one check of a drill in a child process, which yields CPU, disk and memory to everything else.

The job arrives as one line of JSON on standard input, since it holds the S3 keys. The result leaves on
standard output. Both formats must stay compatible: after an upgrade on disk, a service of the earlier release
starts this code.
"""

import asyncio
import contextlib
import ctypes
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from coordinator.config.addresses import Address
from coordinator.core.children import module_process
from coordinator.core.errors import CoordinatorError
from coordinator.core.logs import configure_logs
from coordinator.core.names import Distribution
from coordinator.drills.verify import VerifyResult, verify_copy
from coordinator.drills.verify_journal import JournalTarget, verify_journal
from coordinator.repository.note_types import Depth
from coordinator.repository.repository import Repository
from coordinator.repository.storage import open_repository
from coordinator.restore.config import RestoreConfig
from coordinator.restore.sources import RestoreSource

MAX_SECONDS = 6 * 3600

_IOPRIO_SET = {"x86_64": 251, "aarch64": 30}  # The system call's number.
_LOWEST_BEST_EFFORT = 2 << 13 | 7


@dataclass(frozen=True)
class DrillJob:
    """One check, with all that another process needs to run it."""

    subject: str | JournalTarget  # A copy's name, or a point in the journal.
    place: Address  # The address of the store.
    distribution: Distribution
    depth: Depth
    toolkit: RestoreConfig  # Where to work, and which programs and keys to use.
    logging: tuple[str, str]  # Level and format.


_JOB = TypeAdapter(DrillJob)


async def verify_in_subprocess(job: DrillJob, location: str) -> VerifyResult | None:
    """Run the job's check in a child process. Return None if the copy has been deleted meanwhile.

    If the child dies or times out, the result is "inconclusive". `location` is the path or URL of what is
    checked, and is used only in that result.
    """
    async with module_process(__name__) as process:  # If it is killed, its workspace removes its etcd.
        assert process.stdin and process.stdout
        try:
            async with asyncio.timeout(MAX_SECONDS):
                process.stdin.write(_JOB.dump_json(job) + b"\n")  # Left open: the child exits when it closes.
                answer = await process.stdout.read()
                code = await process.wait()
        except TimeoutError:
            detail = f"the drill did not end within {MAX_SECONDS // 3600} hours"
        else:
            if code == 0:
                return VerifyResult.model_validate_json(answer) if answer.strip() else None
            detail = (
                f"the drill's process ended with code {code}; if memory ran out, the kernel killed it first"
            )
    return VerifyResult(location=location, result="inconclusive", depth=job.depth, detail=detail)


def _lower_priority() -> None:
    """Take the lowest CPU and disk priority, and be killed first if memory runs out. Children inherit it."""
    os.nice(19)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    if number := _IOPRIO_SET.get(os.uname().machine):
        ctypes.CDLL(None).syscall(number, 1, 0, _LOWEST_BEST_EFFORT)


async def _work(job: DrillJob) -> VerifyResult | None:
    asyncio.get_running_loop().add_reader(sys.stdin, os._exit, 1)  # stdin closes if the service dies.
    return await verify_in_this_process(job)


async def verify_in_this_process(job: DrillJob) -> VerifyResult | None:
    """Open the job's store and run the job. Return None if the copy has been pruned meanwhile."""
    store = open_repository(job.place, job.distribution)
    try:
        return await verify_in(store, job.subject, job.depth, job.toolkit)
    finally:
        await store.close()


async def verify_in(
    store: Repository, subject: str | JournalTarget, depth: Depth, config: RestoreConfig
) -> VerifyResult | None:
    """Check a copy or the journal in an open store. Return None if the copy has been deleted meanwhile.

    `subject` is the copy's name, or the point to which the journal is replayed. A `CoordinatorError` is not
    raised, but gives an "inconclusive" result.
    """
    try:
        if isinstance(subject, JournalTarget):
            return await verify_journal(store, subject, depth, config)
        if (copy := await store.stat(subject)) is None:
            return None
        outcome = await verify_copy(RestoreSource.of(copy, store), depth, config, insist=False)
        return outcome if outcome.result == "good" or await store.stat(subject) else None
    except CoordinatorError as error:
        return VerifyResult(location=store.location(str(subject)), result="inconclusive", detail=str(error))


if __name__ == "__main__":
    _lower_priority()
    _job = _JOB.validate_json(sys.stdin.buffer.readline())
    configure_logs(*_job.logging)
    if _outcome := asyncio.run(_work(_job)):
        print(_outcome.model_dump_json())
