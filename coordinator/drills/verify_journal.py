"""Proving that the journal restores: its checksums, then a roll to its end, then real etcd's hash."""

from dataclasses import dataclass

from coordinator.core.errors import CoordinatorError, DamagedError, PermanentError
from coordinator.core.names import AGE_SUFFIX
from coordinator.core.threads import in_thread
from coordinator.core.times import Moment, now
from coordinator.datastores.bbolt.summary import Summary
from coordinator.drills.verify import UnreliableReadError, VerifyResult, booted, confirm_blob, examine
from coordinator.journal.frames import Frame, frames_of
from coordinator.journal.segment_store import SegmentStore
from coordinator.journal.segments import SEGMENT_PREFIX, Segment
from coordinator.journal.windows import window_for, windows
from coordinator.repository.drill_results import Depth
from coordinator.repository.notes import list_with_notes
from coordinator.repository.repository import Repository
from coordinator.restore.config import RestoreConfig
from coordinator.restore.output_files import DraftFile, open_draft_file
from coordinator.restore.point_in_time import JournalReader
from coordinator.restore.sources import ReadChecksum, RestoreSource
from coordinator.restore.temporary_etcd.programs import NoToolError, minor_version
from coordinator.restore.temporary_etcd.workspace import Workspace, workspace


@dataclass(frozen=True)
class Expected:
    """What a live member said of one revision. It has no hash if that was compacted already."""

    stretch: str
    revision: int
    hash: int | None = None
    compacted: int = 0
    etcd_version: str = ""


class _RecordingShelf(SegmentStore):
    """Remembers what was read of each segment that proved damaged."""

    def __init__(self, store: Repository) -> None:
        super().__init__(store)
        self.failed_reads: dict[str, ReadChecksum] = {}

    async def read(self, segment: Segment) -> list[Frame]:
        name = SEGMENT_PREFIX + segment.label
        content = await self.store.blobs.read(name)
        try:
            return await in_thread(frames_of, segment, content)
        except DamagedError:
            self.failed_reads[name] = await in_thread(ReadChecksum.of, content)
            raise


async def examine_journal(
    store: Repository, expected: Expected, depth: Depth, toolkit: RestoreConfig
) -> VerifyResult:
    """Check the journal. It is damaged only if a second read gives the same bytes, and they fail again."""
    shelf, bases = _RecordingShelf(store), dict[str, RestoreSource]()
    finding = await _examine_once(shelf, expected, depth, toolkit, bases)
    if finding.result != "damaged":
        return finding
    try:
        for name, first in shelf.failed_reads.items():
            await confirm_blob(store, name, first)
        if finding.summary is None:  # Every base that was tried may have been misread.
            for base in bases.values():
                checked = await examine(base, "checksum", toolkit, insist=False)
                if checked.result == "inconclusive":
                    raise PermanentError(checked.detail)
        again = await _examine_once(SegmentStore(store), expected, depth, toolkit, {})
        if again.result == "inconclusive":
            return again
        if (again.result, again.depth) != (finding.result, finding.depth):
            raise UnreliableReadError(finding.location, "a second check did not find the same damage")
    except CoordinatorError as error:
        finding.result, finding.detail = "inconclusive", str(error)
    return finding


async def _examine_once(
    shelf: SegmentStore,
    expected: Expected,
    depth: Depth,
    toolkit: RestoreConfig,
    bases: dict[str, RestoreSource],
) -> VerifyResult:
    """Adds each base that it reads to `bases`."""

    def on_progress(base: RestoreSource, _: int) -> None:
        bases[base.location] = base

    store = shelf.store
    finding = VerifyResult(location=location_of(store))
    try:
        segments = [s for s in await shelf.segments() if str(s.stretch) == expected.stretch]
        copies = await list_with_notes(store)
        journal = JournalReader({store.name: store}, shelf, copies, windows(segments, copies))
        window = window_for(Moment(expected.revision), journal.windows, now())
        encrypted = False
        async for frame in shelf.frames(window.segments, window.first_revision, expected.revision):
            encrypted |= frame.encrypted
        keys = await toolkit.keys()
        if not keys and (encrypted or window.bases[-1].name.endswith(AGE_SUFFIX)):
            finding.detail = "stopped at checksum: it is encrypted, and there is no identity-file"
        elif depth != "checksum":
            async with (
                workspace(toolkit.work_directory) as space,
                open_draft_file(space.directory, named=True) as draft,
            ):
                finding.depth = "pages"
                loaded = await journal.load(window, expected.revision, keys, draft, on_progress)
                finding.summary = loaded.summary
                if depth == "boot" and finding.summary:
                    finding.depth = "boot"
                    finding.detail = await _compare(draft, finding.summary, expected, toolkit, space)
    except NoToolError as error:
        finding.depth, finding.detail = "pages", f"stopped at pages: {error}"
    except CoordinatorError as error:
        finding.result = "damaged" if isinstance(error, DamagedError) else "inconclusive"
        finding.detail = str(error)
    return finding


def location_of(store: Repository) -> str:
    return f"the journal of {store.location('')}"


async def _compare(
    draft: DraftFile, summary: Summary, expected: Expected, toolkit: RestoreConfig, space: Workspace
) -> str:
    async with booted(draft, summary, toolkit, space, bump=False) as (etcd, version):
        if expected.hash is None:
            return "not compared with a live member, which is suspect, is down or has compacted that revision"
        if minor_version(version) != minor_version(expected.etcd_version):
            return "not compared with a live member, which runs another version of etcd"
        found, compacted = await etcd.hash_at(expected.revision, expected.compacted)
        if max(compacted, 0) != max(expected.compacted, 0):
            return "not compared with a live member, which has compacted differently"
        if found != expected.hash:
            raise DamagedError(
                f"at revision {expected.revision} the restored HashKV is {found}, and the live member's is "
                f"{expected.hash}",
                "save a snapshot now, and compare the members with 'etcdctl endpoint hashkv'",
            )
        return f"HashKV at revision {expected.revision} equals the live member's"
