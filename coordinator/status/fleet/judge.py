"""Turns what was read of a folder into one row for each cluster, by the ordinary status's rules. No I/O.

Those rules ask etcd which cluster it is, and the settings what to expect. Here the newest sidecars answer.
"""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property
from typing import Literal

from coordinator.config.repositories import S3
from coordinator.core import names
from coordinator.core.cron import parse_schedule
from coordinator.core.durations import format_duration, parse_duration
from coordinator.core.errors import UsageError
from coordinator.core.models import Reason
from coordinator.core.times import CLOCK_TOLERANCE, format_time
from coordinator.drills.choice import kit_is_of_cluster
from coordinator.journal.models import JournalReport
from coordinator.repository.copies import Copy, checked_time
from coordinator.repository.histories import HistoryStart, lineage
from coordinator.repository.note_types import DEPTHS, Drill
from coordinator.repository.ownership import Cluster
from coordinator.repository.sidecars import Origin, Setup
from coordinator.status import rebuild, store_rules, verdict
from coordinator.status.evidence import GRACE, UNSCHEDULED_LIFETIME, Evidence, KitListing, OwnKit, StoreFacts
from coordinator.status.fleet.models import ClusterStatus
from coordinator.status.models import Encryption

DueBy = Literal["schedule", "max-age", "gaps", "default"]

_USUAL_JOURNAL_INTERVAL = timedelta(seconds=5)  # For copies that do not state theirs.
_RECENT_GAPS = 6
_ONE_RUN_OF_DRILLS = timedelta(hours=1)


@dataclass(frozen=True)
class Found:
    """One cluster of a folder, as its newest copies describe it."""

    cluster: Cluster
    copies: Sequence[Copy]  # Those that were read of its last history, oldest first. Never empty.

    @cached_property
    def origins(self) -> list[Origin]:
        """The origins of `copies`, newest first."""
        return [copy.origin for copy in reversed(self.copies) if copy.origin]

    @cached_property
    def setup(self) -> Setup:
        """The settings of the service when it last saved."""
        return next((origin.setup for origin in self.origins if origin.setup.schedule), Setup())


@dataclass(frozen=True)
class FolderFacts:
    """What holds for all clusters of a folder."""

    folder: str
    now: datetime
    max_age: timedelta | None
    listed: Sequence[str]  # The names of all copies.
    copies: Sequence[Copy] = ()  # Those that were read.
    starts: Sequence[HistoryStart] = ()
    kits: KitListing = field(default_factory=KitListing)
    has_all_kits: bool = True
    clusters: int = 1
    reasons: Sequence[Reason] = ()  # From the bucket's old versions and its ledger.


@dataclass(frozen=True)
class ClusterFacts:
    """What was read for one cluster of a folder."""

    journal: JournalReport | None = None
    journal_error: str = ""  # Why its end was not found.
    encryption: Encryption = "off"
    key_reasons: Sequence[Reason] = ()


@dataclass(frozen=True)
class _Evidence(Evidence):
    cutoff: datetime = field(kw_only=True)

    @cached_property
    def due(self) -> datetime:
        return self.cutoff


def clusters_in(copies: Sequence[Copy], starts: Sequence[HistoryStart], now: datetime) -> list[Found]:
    """Tell a folder's clusters apart. A history that led to another, as by a wipe, is part of that one."""
    found = []
    while line := lineage(copies, now, Cluster(), starts):
        history = line.current
        ours = sorted(history.copies, key=lambda copy: (copy.created, copy.name))
        origins = [copy.origin for copy in ours if copy.origin]
        newest = max(reversed(origins), key=lambda origin: origin.quorum)
        ids = history.start
        # A wipe may have been noted before any copy of the emptied cluster was saved.
        for start in sorted(starts, key=lambda start: start.began):
            if not line.others and history.start.began <= start.after and history.ended < start.began:
                ids = start
        uid = history.uid if ids is history.start else ids.uid
        nodes = frozenset(
            newest.members or {origin.node for origin in origins if origin.round == newest.round}
        )
        found.append(Found(Cluster(ids.etcd_cluster_id, uid or "", nodes, uid_absent=uid == ""), ours))
        copies = [copy for other in line.others for copy in other.copies]
    return found


def judge(folder: FolderFacts, found: Found, facts: ClusterFacts) -> ClusterStatus:
    """Return a cluster's row."""
    setup, origins = found.setup, found.origins
    due, due_by = _due(folder, found)
    tokens = {origin.token_hash for origin in origins}
    kits = [
        kit
        for kit in folder.kits.listed
        if kit_is_of_cluster(kit.cluster_uid, kit.token_hash, found.cluster.uid, tokens)
    ]
    kit_is_on = setup.recovery_kit == "on" if setup.recovery_kit else bool(kits or folder.kits.error)
    journal_is_on = setup.journal_interval != "off" and bool(setup.journal_interval or facts.journal)
    journal = (facts.journal or JournalReport()) if journal_is_on and not facts.journal_error else None
    store = StoreFacts(
        journal=journal, encryption=facts.encryption, key_reasons=facts.key_reasons, kits=folder.kits
    )
    evidence = _Evidence(
        now=folder.now,
        node=kits[-1].node if kits else origins[0].node,
        cluster=found.cluster,
        stores=[S3.name],
        copies=folder.copies,
        starts=folder.starts,
        scope="cluster" if setup.scope == "cluster" else "node",  # With node, every host's kit counts.
        journal=journal,
        journal_interval=_journal_interval(setup) if journal_is_on else None,
        facts={S3.name: store},
        kit=OwnKit(is_on=kit_is_on),
        datastore=found.copies[-1].datastore,
        cutoff=due,
    )
    # The verdict's own notes are about this machine, and those on older snapshots need all kits.
    reasons = [reason for reason in verdict.reasons(evidence, []) if reason.level == "problem"]
    reasons += [r for r in store_rules.reasons(evidence, []) if r.level == "note" and folder.has_all_kits]
    reasons += folder.reasons
    if facts.journal_error:
        text = f"The journal's lag is not known: {facts.journal_error}."
        reasons.append(Reason(level="problem", text=text, remedy="Run 'coordinator status' on that cluster."))
    if folder.clusters > 1:
        text = f"The folder holds the copies of {folder.clusters} clusters, and each has a row."
        reasons.append(Reason(level="note", text=text, remedy="Give each cluster its own etcd-s3-folder."))
    good = [own.copy for own in evidence.own if own.state == "good"]
    newest = {node: time for (node, _), time in evidence.newest_good.items() if node in found.cluster.nodes}
    overdue = any(time < due for time in newest.values())
    if overdue and due_by != "schedule":
        reasons.append(_why_due(folder.now - due, due_by))
    last_drill = _last_drill([own.copy.drill for own in evidence.own if own.copy.drill])
    if last_drill and last_drill.result != "good":
        text = f"The last drill's result was {last_drill.result}: {last_drill.detail}"
        reasons.append(Reason(level="note", text=text, remedy="Run 'coordinator verify latest' for it."))

    def latest(values: Sequence[str]) -> str:
        return next(filter(None, values), "")

    return ClusterStatus(
        folder=folder.folder,
        verdict=verdict.verdict(evidence, reasons),
        overdue=overdue,
        name=latest([origin.setup.cluster_name for origin in origins]),
        cluster_uid=found.cluster.uid,
        datastore=evidence.datastore,
        nodes=sorted(found.cluster.nodes),
        newest_good=good[-1].created if good else None,
        newest_good_name=good[-1].name if good else "",
        schedule=setup.schedule or None,
        due=due,
        due_by=due_by,
        last_drill=last_drill,
        journal=None if facts.journal_error else "on" if journal_is_on else "off",
        journal_lag_seconds=journal.lag_seconds if journal else None,
        kit=rebuild.judge(evidence, S3.name).answer if kit_is_on else "off",
        kit_time=kits[-1].time if kits else None,
        kubernetes_version=latest([origin.kubernetes_version for origin in origins]),
        distribution_version=latest([origin.distribution_version for origin in origins]),
        etcd_version=latest([origin.etcd_version for origin in origins])
        if evidence.traits.has_members
        else "",
        reasons=sorted(reasons, key=lambda reason: reason.level != "problem"),
    )


def judge_unclaimed(folder: FolderFacts) -> ClusterStatus:
    """Return the row of a folder in which no copy names its cluster, as when only k3s saves there."""
    if not folder.listed:
        text = "The folder has the coordinator's sidecars or notes, but no snapshot."
        remedy = "Run 'coordinator status' on that cluster. If the cluster is gone, remove its folder."
        return _row(folder.folder, "unprotected", text, remedy)
    last = max(folder.listed, key=checked_time)
    time, datastore = checked_time(last), names.datastore_of(last)
    if time > folder.now + CLOCK_TOLERANCE:
        text = f"The newest snapshot, {last}, is dated in the future."
        return _row(folder.folder, "unknown", text, "Fix the clock, of that cluster or of this machine.")
    due, due_by = _due_without_schedule(folder, last)
    text = (
        "No snapshot that was looked at has the coordinator's sidecar, so nothing shows that it is complete. "
        f"k3s or RKE2 may save here by itself. The newest is {last}, of {format_time(time)}"
    )
    text += ", which is overdue." if time < due else "."
    row = _row(folder.folder, "unprotected" if time < due else "unknown", text, "Run the coordinator there.")
    return row.model_copy(
        update={"overdue": time < due, "due": due, "due_by": due_by, "datastore": datastore}
    )


def unreadable(folder: str, cause: str) -> ClusterStatus:
    """Return the row of a folder that could not be read."""
    remedy = "Ask again, and check that the key may list and read this folder."
    row = _row(folder, "unknown", f"The folder cannot be read: {cause}.", remedy)
    return row.model_copy(update={"error": cause})


def _row(folder: str, answer: Literal["unprotected", "unknown"], text: str, remedy: str) -> ClusterStatus:
    reason = Reason(level="problem", text=text, remedy=remedy)
    return ClusterStatus(folder=folder, verdict=answer, reasons=[reason])


def _due(folder: FolderFacts, found: Found) -> tuple[datetime, DueBy]:
    """Return the time before which a copy is overdue. `max_age` can only tighten a known schedule."""
    now, stated = folder.now, found.setup.schedule
    limits: dict[DueBy, datetime] = {}
    if stated == "off":
        limits["default"] = now - UNSCHEDULED_LIFETIME
    elif stated:
        with contextlib.suppress(UsageError):  # As for a time zone that this machine does not know.
            limits["schedule"] = parse_schedule(stated).latest_until(now - GRACE)
    if not limits:
        origins: Mapping[str, Origin] = {copy.name: copy.origin for copy in found.copies if copy.origin}
        ticks = [name for name, o in origins.items() if o.trigger == "scheduled" and not o.is_journal_base]
        return _due_without_schedule(folder, ticks[-1] if ticks else "")
    if folder.max_age:
        limits["max-age"] = now - folder.max_age
    return max(((time, source) for source, time in limits.items()), key=lambda limit: limit[0])


def _due_without_schedule(folder: FolderFacts, scheduled: str) -> tuple[datetime, DueBy]:
    """Estimate the schedule's period from the names of the copies that led up to the copy `scheduled`."""
    if folder.max_age:
        return folder.now - folder.max_age, "max-age"
    series = names.without_time(scheduled)
    times = sorted({checked_time(name) for name in folder.listed if names.without_time(name) == series})
    times = [time for time in times if time <= checked_time(scheduled)][-_RECENT_GAPS - 1 :]
    gaps = sorted(later - earlier for earlier, later in itertools.pairwise(times))
    if not gaps or series.startswith(names.ON_DEMAND_PREFIX):
        return folder.now - UNSCHEDULED_LIFETIME, "default"
    # The longest of several may have been an outage.
    return folder.now - gaps[-2 if len(gaps) > 2 else -1] - GRACE, "gaps"


def _last_drill(drills: Sequence[Drill]) -> Drill | None:
    """Return the latest drill if it failed, and otherwise the deepest that passed in the same run.

    A scheduled run boots the newest copy, and then checks only the checksum of an older one.
    """
    latest = max(drills, key=lambda drill: drill.time, default=None)
    if not latest or latest.result != "good":
        return latest
    run = [one for one in drills if one.result == "good" and latest.time - one.time <= _ONE_RUN_OF_DRILLS]
    return max(run, key=lambda drill: (DEPTHS.index(drill.depth), drill.time))


def _why_due(age: timedelta, due_by: DueBy) -> Reason:
    text = f"A copy counts for {format_duration(age)}, "
    if due_by == "max-age":
        return Reason(level="note", text=text + "as --max-age says.", remedy="")
    text += "going by the gaps between the last rounds." if due_by == "gaps" else "as no schedule is known."
    return Reason(level="note", text=text, remedy="--max-age sets that for copies that state no schedule.")


def _journal_interval(setup: Setup) -> timedelta:
    try:
        return parse_duration(setup.journal_interval)
    except UsageError:
        return _USUAL_JOURNAL_INTERVAL
