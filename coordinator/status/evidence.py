"""What the status is worked out from, and what one copy is worth."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import cached_property
from typing import Literal

from coordinator.backup.models import Round
from coordinator.config.repositories import StoreName
from coordinator.core.cron import Schedule
from coordinator.core.models import Reason
from coordinator.core.times import CLOCK_TOLERANCE
from coordinator.journal.models import JournalReport
from coordinator.repository.copies import Copy
from coordinator.repository.drill_results import Drill, NotBooted, last_not_booted
from coordinator.repository.histories import HistoryStart, Lineage, lineage
from coordinator.repository.ownership import Cluster, why_not_ours
from coordinator.repository.sidecars import Origin
from coordinator.status.models import CopyState

GRACE = timedelta(minutes=15)  # For a tick's round to end.
UNSCHEDULED_LIFETIME = timedelta(hours=24)


@dataclass(frozen=True)
class OwnCopy:
    copy: Copy
    origin: Origin
    state: CopyState


@dataclass(frozen=True)
class Evidence:
    now: datetime
    node: str
    cluster: Cluster
    stores: Sequence[StoreName]
    copies: Sequence[Copy]
    unlisted: Mapping[StoreName, str] = field(default_factory=dict)  # With the cause.
    history: Sequence[Round] = ()
    scope: Literal["cluster", "node"] = "cluster"
    own_member: str | None = None  # With scope node: the only one whose local copies are on this disk.
    schedule: Schedule | None = None
    drill_schedule: Schedule | None = None
    pending_uploads: int = 0
    running_rounds: int = 0
    journal: JournalReport | None = None
    journal_interval: timedelta | None = None  # None while it is off.
    reported: Sequence[Reason] = ()  # What the members, the keys and the background jobs add.
    starts: Sequence[HistoryStart] = ()
    serving: bool = True  # False if no service runs, and a command has gathered this.
    drills_boot: bool = True  # False if the user has chosen a lesser depth.

    @cached_property
    def lineage(self) -> Lineage | None:
        return lineage(self.copies, self.now, self.cluster, self.starts) if self.cluster.etcd_id else None

    @cached_property
    def due(self) -> datetime:
        """Copies from before this are overdue."""
        if self.schedule:
            return self.schedule.latest_until(self.now - GRACE)
        return self.now - UNSCHEDULED_LIFETIME

    @cached_property
    def own(self) -> list[OwnCopy]:
        """The oldest first. Any file in a store is listed as a copy, so only ours are known to be whole."""
        histories = [*self.lineage.earlier, *self.lineage.others] if self.lineage else []
        former = {(copy.store, copy.name) for history in histories for copy in history.copies}
        return [
            OwnCopy(copy, copy.origin, self._state(copy, copy.origin))
            for copy in sorted(self.copies, key=lambda copy: (copy.created, copy.name, copy.store))
            if copy.origin and not ((copy.store, copy.name) in former or self._is_foreign(copy, copy.origin))
        ]

    @cached_property
    def newest_good(self) -> dict[tuple[str, StoreName], datetime]:
        return {
            (own.origin.node, own.copy.store): own.copy.created for own in self.own if own.state == "good"
        }

    @cached_property
    def not_booted(self) -> list[NotBooted]:
        """For each instance that drills, its last drill if that was meant to boot a copy and could not."""
        if not (self.drill_schedule and self.drills_boot):
            return []
        by_instance: dict[str, list[Drill]] = {}
        for own in self.own:
            if own.copy.drill and self.scope == "cluster":
                by_instance.setdefault("", []).append(own.copy.drill)
            elif own.copy.drill and own.origin.node in self.cluster.nodes:  # Each drills its own copies.
                by_instance.setdefault(own.origin.node, []).append(own.copy.drill)
        return [found for _, drills in sorted(by_instance.items()) if (found := last_not_booted(drills))]

    def sees(self, node: str, store: StoreName) -> bool:
        """Whether that node's copies in that store would be among `copies`."""
        on_a_peer = self.scope == "node" and store == "local" and node != self.own_member
        return store not in self.unlisted and not on_a_peer

    def _is_foreign(self, copy: Copy, origin: Origin) -> bool:
        # A local copy is ours to prune whatever its ids, but after a reinstall it protects nothing.
        cluster = replace(self.cluster, etcd_id=self.cluster.etcd_id or origin.etcd_cluster_id or "unknown")
        return why_not_ours(replace(copy, store="s3"), origin.node, cluster) is not None

    def _state(self, copy: Copy, origin: Origin) -> CopyState:
        if copy.damaged:
            return "damaged"
        if copy.suspicion:
            return "suspect"
        if not origin.quorum:
            return "no-quorum"
        if copy.created > self.now + CLOCK_TOLERANCE:
            return "future"
        return "good" if self.cluster.etcd_id else "unchecked"
