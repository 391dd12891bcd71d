"""Walks a bucket's folders, a few at a time and each under a deadline, and judges the clusters in them."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta

from coordinator.backends.s3.backend import S3Backend
from coordinator.config.repositories import S3
from coordinator.config.settings import Settings
from coordinator.core import names
from coordinator.core.errors import CoordinatorError, UnavailableError, UsageError
from coordinator.core.models import Reason
from coordinator.core.tasks import task_group
from coordinator.core.times import Moment, from_milliseconds, to_milliseconds
from coordinator.journal.models import JOURNAL_DRILL_LABEL, JournalDrill, JournalReport
from coordinator.journal.segments import Segment, short_uid
from coordinator.journal.windows import window_for, windows
from coordinator.repository.copies import checked_time
from coordinator.repository.ledger_entries import ObjectName, cluster_of, month_of, tag
from coordinator.repository.note_types import note_name
from coordinator.repository.sidecars import RECIPIENTS_KEY
from coordinator.status.fleet import judge
from coordinator.status.fleet.hidden import HiddenSearch
from coordinator.status.fleet.journal import JournalEnds, listed_segments
from coordinator.status.fleet.listing import Bucket, Folder, list_areas, list_entries
from coordinator.status.fleet.models import ClusterStatus, Fleet, overall
from coordinator.status.fleet.sample import Sample
from coordinator.status.key_proof import key_state, proven_keys
from coordinator.status.kit_reader import read_kits
from coordinator.status.models import Encryption

FOLDERS_AT_ONCE = 8
FOLDER_SECONDS = 60.0
TOTAL_SECONDS = 300.0  # After this, no further folder is begun.
MOST_FOLDERS = 2000

_K3S_PREFIXES = ("etcd-snapshot-", f"{names.ON_DEMAND_PREFIX}-")


async def fleet_status(settings: Settings, max_age: timedelta | None = None) -> Fleet:
    """Judge every cluster at or below the settings' S3 folder. It only lists and reads, and only there."""
    if not settings.uses_s3:
        raise UsageError("--fleet reads a bucket, and none is set", "set etcd-s3-bucket")
    backend = S3Backend(await asyncio.to_thread(settings.s3_options))
    try:
        return await Survey(backend, backend.prefix, max_age, HiddenSearch(backend)).run()
    finally:
        await backend.close()


@dataclass
class Survey:
    """One walk through the folders at and below the prefix `top`."""

    bucket: Bucket
    top: str = ""
    max_age: timedelta | None = None
    hidden: HiddenSearch | None = None
    folder_seconds: float = FOLDER_SECONDS
    _rows: list[ClusterStatus] = field(default_factory=list)
    _unsearched: list[str] = field(default_factory=list)

    async def run(self) -> Fleet:
        """Return the fleet. Only a failure to list `top` itself is raised. Any other becomes a row."""
        slots, count, loop = asyncio.Semaphore(FOLDERS_AT_ONCE), 1, asyncio.get_running_loop()
        last_start = loop.time() + TOTAL_SECONDS

        async def visit(prefix: str) -> None:
            nonlocal count
            async with slots:  # First come, first served, so shallow folders come before deep ones.
                folder = Folder(prefix, self.bucket.now().replace(microsecond=0))
                if loop.time() > last_start:
                    self._unsearched.append(folder.name)
                    return
                await self._visit(folder)
            below = folder.below[: MOST_FOLDERS - count]
            count += len(below)
            if folder.is_cut or len(below) < len(folder.below):
                self._unsearched.append(folder.name)
            for one in below:
                group.create_task(visit(one))

        async with task_group() as group:
            group.create_task(visit(self.top))
        rows = sorted(self._rows, key=lambda row: (row.folder, row.name, row.cluster_uid))
        return Fleet(
            verdict=overall(rows, is_complete=not self._unsearched),
            location=self.bucket.location(self.top),
            time=self.bucket.now().replace(microsecond=0),
            clusters=rows,
            unsearched=sorted(self._unsearched),
        )

    async def _visit(self, folder: Folder) -> None:
        is_listed = False
        try:
            try:
                async with asyncio.timeout(self.folder_seconds):
                    await list_entries(self.bucket, folder)
                    is_listed = True
                    await list_areas(self.bucket, folder)
                    rows = await self._read(folder)
            except TimeoutError:
                text = (
                    f"{self.bucket.location(folder.prefix)} gave no answer within {self.folder_seconds:g} s"
                )
                raise UnavailableError(text, "check etcd-s3-endpoint, and ask again") from None
        except CoordinatorError as error:
            if folder.prefix == self.top and not is_listed:
                raise
            rows = [judge.unreadable(folder.name, error.cause)]
        self._rows += rows

    async def _read(self, folder: Folder) -> list[ClusterStatus]:
        if not (folder.copies or folder.metadata):
            return []
        sample = Sample(self.bucket, folder)
        await sample.read()
        facts = judge.FolderFacts(folder.name, folder.time, self.max_age, list(folder.copies))
        if not (clusters := judge.clusters_in(sample.copies, sample.starts, folder.time)):
            return [judge.judge_unclaimed(facts)] if await self._is_of_a_cluster(folder) else []
        ends = JournalEnds(self.bucket, folder)
        details = [await _details(folder, sample, ends, found) for found in clusters]
        kits = await read_kits(sample.store, asyncio.get_running_loop().time() + self.folder_seconds)
        hidden = await self.hidden.reasons(folder, sample.copies) if self.hidden else []
        facts = replace(
            facts,
            copies=sample.copies,
            starts=sample.starts,
            kits=kits,
            has_all_kits=sample.has_all_kits,
            clusters=len(clusters),
            reasons=[*hidden, *_unseen_clusters(folder, sample)],
        )
        return await asyncio.to_thread(
            lambda: [judge.judge(facts, *one) for one in zip(clusters, details, strict=True)]
        )

    async def _is_of_a_cluster(self, folder: Folder) -> bool:
        """Tell snapshots from other files that have a Unix time in their name."""
        if any(
            name.startswith(names.NOTE_PREFIX) or names.is_snapshot_name(name) for name in folder.metadata
        ):
            return True
        if not folder.copies:
            return False
        newest = max(folder.copies, key=checked_time)
        if names.datastore_of(newest) == "sqlite" or any(n.startswith(_K3S_PREFIXES) for n in folder.copies):
            return True
        head = await self.bucket.stat(folder.prefix + newest)
        return head is not None and any(label.startswith(("k3s-", "rke2-")) for label in head.labels)


def _unseen_clusters(folder: Folder, sample: Sample) -> list[Reason]:
    """Note the clusters that wrote to the ledger during the copies' months, and of which none was read.

    A copy's name does not tell its cluster, but that of a ledger object does.
    """
    seen = {tag(""), *(tag(id_) for copy in sample.copies for id_ in cluster_of(copy).values())}
    seen |= {tag(id_) for start in sample.starts for id_ in (start.uid, start.etcd_cluster_id)}
    first = month_of(min(map(checked_time, folder.copies)))
    objects = filter(None, map(ObjectName.parse, folder.metadata))
    if not (unseen := {name.cluster for name in objects if name.month >= first} - seen):
        return []
    text = f"Clusters that this folder's ledger names, that have no row, and may have stopped: {len(unseen)}."
    remedy = "Run 'coordinator report' on this folder, and give each cluster its own etcd-s3-folder."
    return [Reason(level="note", text=text, remedy=remedy)]


async def _details(
    folder: Folder, sample: Sample, ends: JournalEnds, found: judge.Found
) -> judge.ClusterFacts:
    """Read a cluster's journal and the proofs of its keys."""
    journal, journal_error = None, ""
    if found.setup.journal_interval != "off":
        try:
            journal = await _journal(folder, sample, ends, found)
        except CoordinatorError as error:
            journal_error = error.cause
    return judge.ClusterFacts(journal, journal_error, *await _keys(sample, found))


async def _journal(
    folder: Folder, sample: Sample, ends: JournalEnds, found: judge.Found
) -> JournalReport | None:
    etcd_id, uids = found.cluster.etcd_id, ("0", short_uid(found.cluster.uid))
    if folder.lacks_segments:
        listed: Sequence[Segment] = await ends.segments(etcd_id, found.copies)
    else:
        listed = await asyncio.to_thread(listed_segments, folder)
    segments = [one for one in listed if one.stretch.etcd_id == etcd_id and one.stretch.uid in uids]
    if not segments:
        return None
    # A journal that has stopped starts from an older copy than those read so far.
    last = min(max(segment.until for segment in segments), to_milliseconds(folder.time))
    await sample.add(sample.last_before(from_milliseconds(last)))
    known = await asyncio.to_thread(windows, segments, sample.copies)
    end = window_for(Moment(), known, folder.time).end if known else None
    sample.show([note_name(JournalDrill, JOURNAL_DRILL_LABEL)])
    return JournalReport(
        windows=[window.report() for window in known],
        lag_seconds=max(0, round((folder.time - end).total_seconds(), 3)) if end else None,
        drill=await sample.store.notes.get(JournalDrill, JOURNAL_DRILL_LABEL),
    )


async def _keys(sample: Sample, found: judge.Found) -> tuple[Encryption, list[Reason]]:
    """Judge the proofs of the keys to which the cluster's newest copy is encrypted."""
    newest = found.copies[-1]
    if not newest.name.endswith(names.AGE_SUFFIX):
        return "off", []
    stated = newest.metadata.get(RECIPIENTS_KEY, "")
    # Older sidecars do not name their recipients, so any proof has to do.
    recipients = stated.split(",") if stated else sorted(await proven_keys(sample.store) - {""})
    sample.store.config = replace(S3, recipients=tuple(recipients or ["its recipients"]))
    return await key_state(sample.store)
