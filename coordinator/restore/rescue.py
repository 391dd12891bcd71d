"""Makes a snapshot from a stopped member's data directory, when quorum is lost and no backup is recent.

The data is copied, and a temporary etcd starts on the copy as a cluster of one, which applies the write-ahead
log. That etcd is defragmented, freed of its alarms, and asked for an ordinary snapshot.
"""

import fcntl
import os
from pathlib import Path

import structlog
from pydantic import BaseModel, Field

from coordinator.core.errors import DamagedError, PermanentError, UsageError, describe
from coordinator.core.files import spare_bytes
from coordinator.core.threads import in_thread
from coordinator.datastores.bbolt.check import etcd_version
from coordinator.datastores.bbolt.reader import Database
from coordinator.datastores.bbolt.summary import Summary
from coordinator.datastores.etcd.stream import CheckedStream, read_snapshot
from coordinator.restore.config import RestoreConfig
from coordinator.restore.loading import check_pages
from coordinator.restore.output_files import DraftFile, open_draft_file, require_free_name
from coordinator.restore.temporary_etcd import programs
from coordinator.restore.temporary_etcd.server import data_directory, temporary_etcd
from coordinator.restore.temporary_etcd.workspace import Workspace, workspace

log = structlog.get_logger()

_COPY_BYTES = 64 << 20
_WAL_SEGMENTS = 128 << 20  # etcd allocates two ahead.


class RescueResult(BaseModel):
    """What `rescue` wrote, and what it repaired on the way. It is the command's JSON output."""

    source: str
    path: str
    snapshot: Summary
    cleared_alarms: list[str]
    quota_backend_bytes: int | None = Field(description="As the temporary etcd reported it.")
    defragmented: str = Field(description="The temporary database that was defragmented. It is gone now.")


async def rescue(
    source: Path, target: Path, toolkit: RestoreConfig, *, allow_newer_etcd: bool = False
) -> RescueResult:
    """Write a snapshot of the data directory `source` to `target`.

    The data directory is only read, and etcd only ever sees a copy of it. `toolkit` says which etcd to run,
    and where.
    """
    await in_thread(require_free_name, target)
    member = await in_thread(_member_directory, source)
    if any(path.resolve().is_relative_to(member.resolve()) for path in (target, toolkit.work_directory)):
        raise UsageError(f"nothing may be written inside {member}", "put --to and drill-dir elsewhere")
    async with workspace(toolkit.work_directory) as space, open_draft_file(target.parent) as draft:
        database = data_directory(space) / "member" / "snap" / "db"
        try:
            with await in_thread((member / "snap" / "db").open, "rb") as original:
                size, version = await in_thread(_lock_and_describe, original.fileno(), member)
                binary = await _etcd_for(version, toolkit.etcd_binary, space, allow_newer_etcd)
                await _copy_member(member, database.parents[1], size)
        except OSError as error:
            raise PermanentError(
                f"cannot copy {member} to {space.directory.parent}: {describe(error)}",
                "check permissions and space",
            ) from error
        async with temporary_etcd(space, binary, toolkit.etcd_args, size, force_new_cluster=True) as etcd:
            log.info("defragmenting the copy", path=str(database))
            await etcd.defragment()
            alarms, quota = await etcd.clear_alarms(), await etcd.quota()
            if "CORRUPT" in alarms:
                log.warning("etcd had found its members to differ; rescue each of them, and compare")
            await read_snapshot(etcd.source, lambda stream: _write(stream, draft), lambda _: None)
        summary = await check_pages(draft, "the rescued snapshot")
        await in_thread(draft.publish, target)
    return RescueResult(
        source=str(member.parent),
        path=str(target),
        snapshot=summary,
        cleared_alarms=alarms,
        quota_backend_bytes=quota,
        defragmented=str(database),
    )


async def _etcd_for(version: str, setting: str, space: Workspace, allow_newer: bool) -> Path:
    """Choose the etcd for data of `version`. A newer one would write its own version into the snapshot."""
    etcd = programs.choose_etcd(await programs.installed_etcds(setting, space), setting, version)
    if not version or etcd.minor == programs.minor_version(version):
        return etcd.path
    if not allow_newer:
        raise programs.NoToolError(
            f"the data is of etcd {version}, and {etcd.path} is version {etcd.version}, which would raise "
            f"the snapshot's version so that etcd {version} refuses it",
            f"{programs.how_to_install(f'etcd {version}', setting)}, or pass --allow-newer-etcd if the "
            "restored cluster will run the newer version",
        )
    log.warning(
        "this etcd is newer than the data's, and an older one may refuse the result",
        data=version,
        etcd=etcd.version,
    )
    return etcd.path


def _member_directory(source: Path) -> Path:
    """Find etcd's `member` directory in or at `source`, and require its write-ahead log. Blocking."""
    for member in (source / "member", source / "etcd" / "member", source):
        if os.path.isfile(member / "snap" / "db"):
            if not any((member / "wal").glob("*.wal")):
                raise UsageError(
                    f"{member / 'wal'} holds no log",
                    "if etcd ran with wal-dir, copy that directory there. "
                    f"If it is lost, give {member / 'snap/db'} to 'coordinator restore --skip-hash-check'",
                )
            return member
    raise UsageError(
        f"cannot find member/snap/db in {source}",
        "name etcd's data directory, such as "
        "/var/lib/rancher/k3s/server/db/etcd, and run as a user who may read it. "
        "For a copy of that file alone, use 'coordinator restore FILE --skip-hash-check'",
    )


def _lock_and_describe(descriptor: int, member: Path) -> tuple[int, str]:
    """Lock the open database, and return its size and etcd version. Blocking.

    The shared lock fails while etcd runs, and keeps etcd from starting during the copy.
    """
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError as error:
        raise UsageError(
            f"an etcd is running on {member.parent}", "stop it, or use 'coordinator save'"
        ) from error
    try:
        return os.fstat(descriptor).st_size, etcd_version(Database(descriptor))
    except DamagedError as error:
        raise DamagedError(f"cannot rescue {member.parent}: {error}", "try another member") from error


async def _copy_member(member: Path, copy: Path, size: int) -> None:
    """Copy the member's database and logs by content, so that no link in the copy leads to the original."""

    def plan() -> list[Path]:
        found = [path for part in ("snap", "wal") for path in (member / part).iterdir() if path.is_file()]
        files = [p for p in found if p.name == "db" or p.name.endswith((".wal", ".snap", ".snap.db"))]
        for part in ("snap", "wal"):
            (copy / part).mkdir(mode=0o700, parents=True)
        # The size counts twice, since defragmenting copies the database again.
        needed = sum(path.stat().st_size for path in files) + size + _WAL_SEGMENTS
        if needed > spare_bytes(copy):
            raise PermanentError(
                f"rescue needs {needed >> 20} MiB in {copy.parents[2]}", "free some, or set drill-dir"
            )
        return files

    for path in await in_thread(plan):
        with path.open("rb") as original, (copy / path.relative_to(member)).open("xb") as duplicate:
            while await in_thread(os.sendfile, duplicate.fileno(), original.fileno(), None, _COPY_BYTES):
                pass


def _write(stream: CheckedStream, draft: DraftFile) -> None:
    for batch in stream:
        draft.write(batch)
