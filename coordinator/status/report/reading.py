"""Reads the ledger and the copies from the stores, and builds the report. It needs no etcd."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime

from coordinator.core.errors import CoordinatorError, DamagedError
from coordinator.core.threads import checkpoint, in_thread
from coordinator.core.times import CLOCK_TOLERANCE, format_time
from coordinator.repository.asking import ask_each
from coordinator.repository.copies import Copy
from coordinator.repository.ledger_entries import VERSION, Entry, ObjectName, month_of
from coordinator.repository.ledger_objects import MAX_STORED_BYTES, lines_of, list_objects
from coordinator.repository.notes import list_with_notes
from coordinator.repository.repository import Repository
from coordinator.restore.sources import Stores
from coordinator.status.report.clusters import Written, by_cluster
from coordinator.status.report.models import Period, Report
from coordinator.status.report.summary import summarize


@dataclass
class _Found:
    """What one store holds."""

    objects: list[tuple[ObjectName, str, bytes]] = field(default_factory=list)  # With location and content.
    copies: list[Copy] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


async def build_report(stores: Stores, since: datetime, until: datetime, writer: str = "") -> Report:
    """Report on the time from `since` to `until`, which is now. The cluster of `writer` comes first.

    What cannot be read is named in the report. If no store answers, the first one's error is raised.
    """
    answers = await ask_each(stores.values(), lambda store: _read(store, since), lambda one: one.objects)
    if not answers.results:
        raise next(iter(answers.errors.values()))
    problems = [f"the store {name} could not be read: {error}" for name, error in answers.errors.items()]
    locations = {name: stores[name].location("") for name in answers.results}
    if not any(found.objects or found.problems for found in answers.results.values()):
        remedy = "check etcd-snapshot-dir, etcd-s3-bucket and etcd-s3-folder, or save once"
        problems.append(f"there is no ledger in {' or '.join(locations.values())}; {remedy}")
    period = Period(since=since, until=until, stores=list(locations), locations=locations, problems=problems)
    return await in_thread(_build, list(answers.results.values()), period, writer)


async def _read(store: Repository, since: datetime) -> _Found:
    found = _Found()
    for name in _needed(await list_objects(store), month_of(since)):
        location = store.blobs.location(str(name))
        try:
            if stored := await store.blobs.get(str(name), MAX_STORED_BYTES):
                found.objects.append((name, location, stored.content))
        except CoordinatorError as error:
            found.problems.append(f"{location} could not be read: {error}")
    try:
        found.copies = await list_with_notes(store)
    except CoordinatorError as error:
        found.problems.append(f"the copies in {store.name} could not be listed: {error}")
    return found


def _needed(names: Iterable[ObjectName], first_month: str) -> list[ObjectName]:
    """Return the period's objects, and each cluster's of one earlier month, where a gap may have begun."""
    names = sorted(names)
    before = {name.cluster: name.month for name in names if name.month < first_month}
    return [name for name in names if name.month >= before.get(name.cluster, first_month)]


def _build(stores: list[_Found], period: Period, writer: str) -> Report:
    entries: dict[str, Written] = {}
    for found in stores:
        period.problems += found.problems
        for name, location, content in found.objects:
            if problem := _parse(content, name.writer, entries):
                period.problems.append(f"{location}: {problem}")
    past, early = [], 0
    for one in sorted(entries.values(), key=lambda one: one.time):
        if one.entry.kind == "loss":
            if month_of(one.time) >= month_of(period.since):
                period.problems.append(f"noted on {format_time(one.time)}: {one.entry.detail}")
        elif one.time > period.until + CLOCK_TOLERANCE:
            early += 1
        else:
            past.append(one)
    if early:
        period.problems.append(f"entries that are dated in the future are left out: {early}")
    clusters = by_cluster(past, [copy for found in stores for copy in found.copies], writer)
    first, *others = (summarize(cluster, period.since, period.until) for cluster in clusters)
    active = [one for one in others if one.rounds or one.drills or one.restores or one.deletions or one.other]
    return Report(**dict(period), **dict(first), other_clusters=active)


def _parse(content: bytes, writer: str, entries: dict[str, Written]) -> str:
    """Add an object's entries to `entries`, by id. Return what could not be read, if anything."""
    try:
        lines = list(lines_of(content))  # First, since only the checksum at its end shows that it is intact.
    except DamagedError as error:
        return f"damaged, since {error}"
    unread = 0
    for line in lines:
        checkpoint()
        try:
            entry = Entry.model_validate_json(line)
        except ValueError:
            unread += 1
            continue
        if entry.version > VERSION or not (entry.time and entry.id):
            unread += 1
        else:
            entries.setdefault(entry.id, Written(entry.time, writer, entry))
    return f"entries that are damaged or of a later version are left out: {unread}" if unread else ""
