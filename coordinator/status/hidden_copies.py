"""Finds the copies that a versioned bucket holds only as old versions, though the coordinator removed none.

All that it needs is in the bucket, so a restart forgets nothing. `docs/stolen-key.md` states the rules.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, cast

import structlog

from coordinator.backends.object_versions import Version, VersionsByName
from coordinator.backends.protection import Lifecycle, Protection
from coordinator.config.s3 import S3Options
from coordinator.core.errors import CoordinatorError, PermanentError
from coordinator.core.scheduler import SYSTEM_CLOCK, Clock
from coordinator.core.tasks import task_group
from coordinator.core.threads import in_thread
from coordinator.core.times import format_time, format_time_ms
from coordinator.repository.copies import Copy
from coordinator.repository.note_types import Deletion, Removal, SnapshotId, note_name
from coordinator.repository.objects import list_areas
from coordinator.repository.repository import Repository
from coordinator.restore.older_versions import original_copy
from coordinator.restore.version_history import Changes, Lifetime, announced, lifetimes
from coordinator.retention.policy import rounds_to_keep
from coordinator.status.evidence import HiddenCopies

if TYPE_CHECKING:
    from coordinator.backends.s3.backend import S3Backend

log = structlog.get_logger()

SEARCH_LIFETIME = timedelta(hours=1)  # Of a search's result, unless a copy goes or changes sooner.
RETRY_AFTER = timedelta(minutes=1)
REPORTED_FOR = timedelta(days=7)  # If retention does not decide how long a copy matters.
_SHORTEST_EXPIRY = timedelta(days=1)  # Lifecycle rules count in days.
_MOST_SIDECARS = 500
_READS_IN_FLIGHT = 8


@dataclass(frozen=True)
class Loss:
    """A copy that was overwritten or deleted, and that neither this program nor a known rule removed."""

    lifetime: Lifetime
    time: datetime
    overwritten: bool
    like_pruning: bool  # It was deleted while a later copy stayed.
    may_have_expired: bool


def can_hide_copies(store: Repository, protection: Protection) -> bool:
    """Whether the store may keep old versions, and is of a kind whose versions can be read."""
    return isinstance(store.backend.address, S3Options) and protection.versioned is not False


class HiddenCopyWatch:
    """Searches one bucket's versions when that may show something new, and remembers the result."""

    def __init__(self, store: Repository, clock: Clock = SYSTEM_CLOCK) -> None:
        self._store, self._clock, self._lock = store, clock, asyncio.Lock()
        self.found: HiddenCopies | None = None
        self.error: CoordinatorError | None = None  # Of the last search.
        self.searched = False  # Whether any search has succeeded.
        self._seen: set[tuple[str, str, str]] = set()
        self._address: object = None
        self._since = self._until = clock.now()
        self._originals: dict[tuple[str, Version | None], Copy] = {}

    async def update(self, copies: Sequence[Copy], protection: Protection) -> None:
        """Search if it is due, given the store's present `copies`. A failure keeps the last result."""
        async with self._lock:
            seen = await in_thread(lambda: {(one.name, one.version, one.sidecar_digest) for one in copies})
            now, address = self._clock.now(), self._store.backend.address
            # A new copy hides none, but may end a finding.
            changed = seen != self._seen if self.found else not seen >= self._seen
            due = address != self._address or not self._since <= now < self._until
            if due or (changed and not self.error):
                try:
                    self._report(await self._search(copies, protection.lifecycle))
                    self.error, self.searched = None, True
                except CoordinatorError as error:
                    self.error = error
                soon = self.error and not isinstance(self.error, PermanentError)
                self._since, self._until = now, now + (RETRY_AFTER if soon else SEARCH_LIFETIME)
            self._seen, self._address = seen, address

    def _report(self, found: HiddenCopies | None) -> None:
        if found and found.sure and not (self.found and self.found.sure):
            log.warning(found.text, store=self._store.name, remedy=found.remedy)
        self.found = found

    async def _search(self, present: Sequence[Copy], rules: Lifecycle | None) -> HiddenCopies | None:
        store, backend = self._store, cast("S3Backend", self._store.backend)
        if not (listed := await list_areas(backend, backend.versions_by_name)):
            return None
        sidecars = await backend.versions_by_name(backend.metadata_key(""), listed.__contains__)
        # Listed last, since an announcement is written before its deletes.
        announcements = await backend.versions_by_name(backend.metadata_key(note_name(Removal, "")))
        history, now = await in_thread(lifetimes, listed, sidecars), store.now()
        sound = {copy.name for copy in present if copy.origin and not copy.damaged}
        losses = await in_thread(
            unexplained_losses, history, listed, sound, announced(announcements), rules, now
        )
        if not losses:
            return None
        losses = sorted(losses, key=lambda loss: loss.like_pruning)[:_MOST_SIDECARS]
        originals = await self._read_originals([loss.lifetime for loss in losses])
        markers = (await store.notes.all(Deletion)).values()
        ours = {
            copy.name: copy
            for copy in originals
            if copy.origin and not any(one.covers(copy.name, SnapshotId.of(copy.origin)) for one in markers)
        }
        kept = await in_thread(self._kept_by_retention, [*present, *ours.values()])
        judged = [
            (loss, self._is_sure(loss, ours[name], name in kept, now))
            for loss in losses
            if (name := loss.lifetime.name) in ours
        ]
        if not (hidden := [loss for loss, sure in judged if sure is not None]):
            return None
        certain = [loss for loss, sure in judged if sure]
        first = min(certain or hidden, key=lambda loss: loss.time)
        changes = await in_thread(Changes.of, history, [], announcements)
        return self._describe(hidden, bool(certain), first.time, changes.last_calm_time(first.lifetime))

    async def _read_originals(self, lost: Sequence[Lifetime]) -> list[Copy]:
        """Describe the copies as they were written. Each sidecar is read once, as versions do not change."""
        known = self._originals
        unread = [one for one in lost if (one.name, one.sidecar) not in known]

        async def read() -> None:
            while unread:
                one = unread.pop()
                known[one.name, one.sidecar] = await original_copy(self._store, one)

        async with task_group() as group:
            for _ in range(_READS_IN_FLIGHT):
                group.create_task(read())
        self._originals = {(one.name, one.sidecar): known[one.name, one.sidecar] for one in lost}
        return list(self._originals.values())

    def _kept_by_retention(self, copies: Sequence[Copy]) -> set[str]:
        """Return the names of the scheduled copies that the store's policy keeps by its counts."""
        by_round: dict[str, list[Copy]] = defaultdict(list)
        for copy in sorted(copies, key=lambda copy: copy.created):
            if copy.origin and _is_scheduled(copy) and copy.trusted:
                by_round[copy.origin.round].append(copy)
        rounds = sorted(by_round.values(), key=lambda round_: round_[-1].created, reverse=True)
        return {
            copy.name for at in rounds_to_keep(rounds, self._store.config.retention) for copy in rounds[at]
        }

    def _is_sure(self, loss: Loss, copy: Copy, kept: bool, now: datetime) -> bool | None:
        """Return whether nothing ordinary can explain the loss, or None if it is not to be reported."""
        config, recent = self._store.config, now - loss.time < REPORTED_FOR
        by_hand = copy.origin is not None and copy.origin.trigger == "on-demand"
        wanted = kept or (recent and (by_hand or config.retention.rounds < 1))
        if loss.overwritten:
            return True if wanted or recent else None
        if not (wanted or (recent and config.append_only and not loss.like_pruning)):
            return None
        return not loss.may_have_expired and (config.append_only or not loss.like_pruning)

    def _describe(self, hidden: Sequence[Loss], sure: bool, first: datetime, calm: datetime) -> HiddenCopies:
        store, count = self._store, len(hidden)
        how = " or ".join(sorted({"overwritten" if loss.overwritten else "deleted" for loss in hidden}))
        text = (
            f"copies in {store.name} that were {how} since {format_time(first)}, not by the coordinator, and "
            f"are now only old versions, which may expire: {count}{' or more' * (count == _MOST_SIDECARS)}"
        )
        cause = "Find out who did it" if sure else "k3s's pruning or a lifecycle rule may have done it"
        command = f"coordinator ls --store {store.name} --as-of {format_time_ms(calm)}"
        remedy = (
            f"{cause}; see docs/stolen-key.md. '{command}' lists them, and 'restore' takes the same flags"
        )
        return HiddenCopies(count, sure, text, remedy)


def _is_scheduled(copy: Copy) -> bool:
    return copy.origin is not None and copy.origin.trigger == "scheduled" and not copy.origin.is_journal_base


def unexplained_losses(
    history: Sequence[Lifetime],
    versions: VersionsByName,
    sound: Collection[str],
    is_announced: Callable[[datetime], bool],
    rules: Lifecycle | None,
    now: datetime,
) -> list[Loss]:
    """Return the unexplained losses of copies that had a sidecar, newest copy first.

    `sound` names the present copies that are the coordinator's, and are not known to be damaged.
    """
    ages = [age for age in (rules.copies, rules.sidecars) if age is not None] if rules else []
    losses = []
    succeeded: datetime | None = None  # When the first later copy came that is intact or was pruned.
    removed: list[Lifetime] = []  # Later copies whose end is explained.
    for one in reversed(history):
        end, stored = one.end, versions[one.name]
        written = min(version.time for version in (one.copy, one.sidecar) if version)
        explained = (
            end is None
            or (stored[-1].deleted and is_announced(stored[-1].time))
            or any(max(now, end.time) - written >= age for age in ages)
            # A repeated upload may write another sidecar and, after a delete, other encrypted bytes.
            or (one.name in sound and (stored[-1].etag == one.copy.etag or stored[-2].deleted))
        )
        if end and explained:
            removed.append(one)
            continue
        like_pruning = bool(
            end
            and end.deleted
            and ((succeeded and succeeded <= end.time) or any(later.covers(end.time) for later in removed))
        )
        if like_pruning or not end:
            succeeded = min(succeeded or one.since, one.since)
        if end and one.sidecar:
            may_have_expired = rules is None and end.time - written >= _SHORTEST_EXPIRY
            losses.append(Loss(one, end.time, not end.deleted, like_pruning, may_have_expired))
    return losses
