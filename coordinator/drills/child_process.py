"""Examining a copy in a process of its own, which yields CPU, disk and memory to everything else.

The job arrives on standard input, since it holds the S3 keys.
"""

import asyncio
import contextlib
import ctypes
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from coordinator.config.s3 import S3Options
from coordinator.core.errors import CoordinatorError
from coordinator.core.logs import configure_logs
from coordinator.core.names import Distribution
from coordinator.drills.verify import VerifyResult, examine
from coordinator.drills.verify_journal import Expected, examine_journal
from coordinator.repository.drill_results import Depth
from coordinator.repository.repository import Repository
from coordinator.repository.storage import open_repository
from coordinator.restore.config import RestoreConfig
from coordinator.restore.sources import RestoreSource

MAX_SECONDS = 6 * 3600

_IOPRIO_SET = {"x86_64": 251, "aarch64": 30}
_LOWEST_BEST_EFFORT = 2 << 13 | 7


@dataclass(frozen=True)
class DrillJob:
    subject: str | Expected  # A copy's name, or a point in the journal.
    place: S3Options | Path
    distribution: Distribution
    depth: Depth
    toolkit: RestoreConfig
    logging: tuple[str, str]  # Level and format.


_JOB = TypeAdapter(DrillJob)


async def verify_in_subprocess(job: DrillJob, location: str) -> VerifyResult | None:
    """None if the copy has been pruned meanwhile."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("COORDINATOR_")}
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        "-P",
        "-m",
        __name__,
        stdin=pipe,
        stdout=pipe,
        env=environment | _import_path(),
        process_group=0,  # Not a session: Linux would give that a share of the CPU regardless of nice.
    )
    assert process.stdin and process.stdout
    try:
        async with asyncio.timeout(MAX_SECONDS):
            process.stdin.write(_JOB.dump_json(job) + b"\n")  # It stays open: its closing ends the process.
            answer = await process.stdout.read()
            code = await process.wait()
        if code == 0:
            return VerifyResult.model_validate_json(answer) if answer.strip() else None
        detail = f"the drill's process ended with code {code}; if memory ran out, the kernel killed it first"
    except TimeoutError:
        detail = f"the drill did not end within {MAX_SECONDS // 3600} hours"
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()  # Its janitor then removes the temporary etcd.
        process.stdin.close()
        await process.wait()
    return VerifyResult(location=location, result="inconclusive", depth=job.depth, detail=detail)


def _import_path() -> dict[str, str]:
    """The same code as ours, and nothing from the working directory."""
    return {
        "PYTHONPATH": os.pathsep.join(
            filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")])
        )
    }


async def _work(job: DrillJob) -> VerifyResult | None:
    asyncio.get_running_loop().add_reader(sys.stdin, os._exit, 1)  # The service is gone.
    return await verify_in_this_process(job)


async def verify_in_this_process(job: DrillJob) -> VerifyResult | None:
    store = open_repository(job.place, job.distribution)
    try:
        return await verify_in(store, job.subject, job.depth, job.toolkit)
    finally:
        await store.close()


async def verify_in(
    store: Repository, subject: str | Expected, depth: Depth, config: RestoreConfig
) -> VerifyResult | None:
    """Check a copy, or a point in the journal, in an open store. None if the copy has been pruned."""
    try:
        if isinstance(subject, Expected):
            return await examine_journal(store, subject, depth, config)
        if (copy := await store.stat(subject)) is None:
            return None
        finding = await examine(RestoreSource.of(copy, store), depth, config, insist=False)
        return finding if finding.result == "good" or await store.stat(subject) else None
    except CoordinatorError as error:
        return VerifyResult(location=store.location(str(subject)), result="inconclusive", detail=str(error))


def _step_back() -> None:
    """Threads and programs that it starts inherit all of this."""
    os.nice(19)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    if number := _IOPRIO_SET.get(os.uname().machine):
        ctypes.CDLL(None).syscall(number, 1, 0, _LOWEST_BEST_EFFORT)


if __name__ == "__main__":
    _step_back()
    _job = _JOB.validate_json(sys.stdin.buffer.readline())
    configure_logs(*_job.logging)
    if _finding := asyncio.run(_work(_job)):
        print(_finding.model_dump_json())
