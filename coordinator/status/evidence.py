"""The facts that the status is computed from, and which of the stored copies count as protection."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import cached_property
from typing import Literal

from coordinator.backup.models import Round
from coordinator.config.repositories import StoreName, is_shared
from coordinator.core.cron import Schedule
from coordinator.core.models import Reason
from coordinator.core.names import DatastoreKind
from coordinator.core.times import CLOCK_TOLERANCE
from coordinator.datastores.kinds import TRAITS, Traits
from coordinator.journal.models import JournalReport
from coordinator.repository.copies import Copy
from coordinator.repository.histories import HistoryStart, Lineage, lineage
from coordinator.repository.note_types import Drill, NotBooted, last_not_booted
from coordinator.repository.ownership import Cluster, why_not_ours
from coordinator.repository.sidecars import Origin
from coordinator.status.models import BucketProtection, CopyState, Encryption, KitStatus

GRACE = timedelta(minutes=15)  # How long a scheduled round may take before its copies are overdue.
UNSCHEDULED_LIFETIME = timedelta(hours=24)  # How long a copy stays current if there is no schedule.


@dataclass(frozen=True)
class OwnCopy:
    """A copy that the coordinator made of this cluster's current history, and whether it is usable."""

    copy: Copy
    origin: Origin
    state: CopyState


@dataclass(frozen=True)
class HiddenCopies:
    """The copies that a bucket holds only as old versions, though the coordinator did not remove them."""

    count: int
    sure: bool  # False if k3s's pruning or a lifecycle rule that cannot be read may explain them all.
    text: str  # A clause.
    remedy: str


@dataclass(frozen=True)
class KitListing:
    """The recovery kits in one store."""

    listed: Sequence[KitStatus] = ()  # Those of every cluster, oldest first.
    proven_keys: frozenset[str] = frozenset()  # The recipients whose private key has opened something here.
    error: str = ""  # Why they could not be listed.


@dataclass(frozen=True)
class StoreFacts:
    """What is known of one store, apart from its copies."""

    required: bool = True
    location: str = ""
    append_only: bool = False
    pending_uploads: int = 0
    journal: JournalReport | None = None
    encryption: Encryption = "off"
    key_reasons: Sequence[Reason] = ()  # On the recipients whose private keys are not proven.
    protection: BucketProtection | None = None
    older_versions: str = ""  # How to read them. Asked only of a store that is empty or damaged.
    hidden: HiddenCopies | None = None
    unsearched: bool = False  # It is versioned, and a search for hidden copies is due and has not ended.
    kits: KitListing = KitListing()


@dataclass(frozen=True)
class OwnKit:
    """What this instance knows about storing its own host's recovery kit."""

    is_on: bool = False
    is_starting: bool = False  # The service's first attempt to store it has not ended.
    failures: Mapping[StoreName, str] = field(default_factory=dict)  # Why a store lacks the present kit.


@dataclass(frozen=True)
class Evidence:
    """Everything that the verdict depends on, as gathered at one moment. Nothing here does I/O."""

    now: datetime
    node: str
    cluster: Cluster
    stores: Sequence[StoreName]
    copies: Sequence[Copy]
    unlisted: Mapping[StoreName, str] = field(default_factory=dict)  # Why a store could not be listed.
    history: Sequence[Round] = ()  # The results of the latest rounds, from the round log.
    scope: Literal["cluster", "node"] = "cluster"
    own_member: str | None = None  # With scope node: the only node whose local copies are on this disk.
    schedule: Schedule | None = None
    drill_schedule: Schedule | None = None
    pending_uploads: int = 0
    running_rounds: int = 0
    journal: JournalReport | None = None  # In the journal's main store.
    journal_interval: timedelta | None = None  # None while the journal is off.
    reported: Sequence[Reason] = ()  # The reasons that other parts of the program gave.
    starts: Sequence[HistoryStart] = ()  # The notes that mark where a history began.
    serving: bool = True  # False if no service runs, and a command has gathered the evidence.
    drills_boot: bool = True  # False if drill-depth is pages.
    schedule_is_unusable: bool = False  # There is no schedule because the cluster's own cannot be used.
    facts: Mapping[StoreName, StoreFacts] = field(default_factory=dict)
    kit: OwnKit = OwnKit()
    datastore: DatastoreKind = "etcd"
    is_foreign_datastore: bool = False  # It is not the API server's, so its copies do not protect that.

    @property
    def traits(self) -> Traits:
        return TRAITS[self.datastore]

    @cached_property
    def full_drills(self) -> list[Drill]:
        """The drills of those of `own` that are of this datastore, and have passed its deepest check."""
        copies = (own.copy for own in self.own if own.copy.datastore == self.datastore)
        return [c.drill for c in copies if c.drill and c.drill.proven == self.traits.full_depth]

    def about(self, store: StoreName) -> StoreFacts:
        """Return what is known of the store, apart from its copies."""
        return self.facts.get(store) or StoreFacts()

    def own_in(self, store: StoreName) -> list[OwnCopy]:
        """Return those of `own` that are in the store."""
        return [own for own in self.own if own.copy.store == store]

    @property
    def shared_stores(self) -> list[StoreName]:
        """The stores that are not on a node's own disk."""
        return list(filter(is_shared, self.stores))

    @cached_property
    def lineage(self) -> Lineage | None:
        """The cluster's current and earlier histories. None while etcd has not said which cluster it is."""
        return lineage(self.copies, self.now, self.cluster, self.starts) if self.cluster.etcd_id else None

    @cached_property
    def due(self) -> datetime:
        """The cutoff for freshness: a copy that was taken before this time is overdue.

        It is the last tick of the schedule that is at least `GRACE` ago, so that its round has had time to
        end. With no schedule, it is `UNSCHEDULED_LIFETIME` ago.
        """
        if self.schedule:
            return self.schedule.latest_until(self.now - GRACE)
        return self.now - UNSCHEDULED_LIFETIME

    @cached_property
    def own(self) -> list[OwnCopy]:
        """The copies that a coordinator saved of this cluster's current history, oldest first.

        A file without the coordinator's sidecar is left out, since nothing shows that it is a complete
        snapshot.
        """
        histories = [*self.lineage.earlier, *self.lineage.others] if self.lineage else []
        former = {(copy.store, copy.name) for history in histories for copy in history.copies}
        return [
            OwnCopy(copy, copy.origin, self._state(copy, copy.origin))
            for copy in sorted(self.copies, key=lambda copy: (copy.created, copy.name, copy.store))
            if copy.origin and not ((copy.store, copy.name) in former or self._is_foreign(copy, copy.origin))
        ]

    @cached_property
    def newest_good(self) -> dict[tuple[str, StoreName], datetime]:
        """When the newest good copy was taken, by node and store."""
        good = (own for own in self.own if own.state == "good")
        return {(own.origin.node, own.copy.store): own.copy.created for own in good}

    @cached_property
    def not_booted(self) -> list[NotBooted]:
        """The last drill of each instance, if that drill was meant to boot a copy and could not."""
        if not (self.drill_schedule and self.drills_boot):
            return []
        by_instance: dict[str, list[Drill]] = {}
        for own in self.own:
            if own.copy.drill and self.scope == "cluster":  # One instance drills the copies of all nodes.
                by_instance.setdefault("", []).append(own.copy.drill)
            elif own.copy.drill and own.origin.node in self.cluster.nodes:  # Each drills its own copies.
                by_instance.setdefault(own.origin.node, []).append(own.copy.drill)
        return [found for _, drills in sorted(by_instance.items()) if (found := last_not_booted(drills))]

    def sees(self, node: str, store: StoreName) -> bool:
        """Tell whether this instance can see the node's copies in the store.

        It cannot if the store could not be listed, or if the copies are on a peer's disk. Their absence from
        `copies` then proves nothing.
        """
        on_a_peer = self.scope == "node" and not is_shared(store) and node != self.own_member
        return store not in self.unlisted and not on_a_peer

    def _is_foreign(self, copy: Copy, origin: Origin) -> bool:
        # A local copy is ours to prune whatever its ids, but after a reinstall it protects nothing.
        cluster = replace(self.cluster, etcd_id=self.cluster.etcd_id or origin.etcd_cluster_id or "unknown")
        return why_not_ours(copy, origin.node, cluster, by_ids=True) is not None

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
