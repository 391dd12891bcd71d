"""The Prometheus metrics. This is the only module that imports prometheus_client.

Lower packages declare a small Protocol or take a callable, and `app` hands them these objects.
`docs/monitoring.md` lists every metric.
"""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from coordinator.backup.members.comparison import Comparison, ComparisonResult
from coordinator.backup.models import CopyResult, Round
from coordinator.config.repositories import RepositoryConfig, StoreName
from coordinator.core.times import CLOCK_TOLERANCE, now
from coordinator.datastores.etcd.members import Survey
from coordinator.journal.windows import Window
from coordinator.repository.copies import Copy
from coordinator.repository.note_types import DEPTHS, Drill, NotBootedCause, Result, last_not_booted
from coordinator.retention.models import Verdict

METRICS_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"  # Of what `Metrics.render` returns.

_BY_COPY = ("node", "store")
_BY_DRILL = (*_BY_COPY, "depth")
_DURATION_BUCKETS = [0.05 * 2**power for power in range(15)]


class Metrics:
    """All metrics of one coordinator, in a registry of their own. Each name starts with `coordinator_`."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        counter, gauge = self.counter, self.gauge

        # The schedule, rounds and saves
        self.next_run = gauge("next_run_timestamp_seconds", "Unix time of the next scheduled tick, or 0.")
        self.last_tick = gauge("last_tick_timestamp_seconds", "Unix time of the last scheduled tick, or 0.")
        self.skipped_ticks = counter("skipped_ticks", "Number of ticks skipped while the previous one ran.")
        self.running_rounds = gauge("running_rounds", "Number of snapshot rounds that are running.")
        self.rounds = counter("rounds", "Number of snapshot rounds that have ended.", "trigger", "status")
        self.failures = counter("snapshot_failures", "Number of copies that could not be saved.", *_BY_COPY)
        self.duration = Histogram(
            "coordinator_snapshot_duration_seconds",
            "Seconds from the start of a round until a copy was stored.",
            _BY_COPY,
            buckets=_DURATION_BUCKETS,
            registry=self._registry,
        )
        self.pending_uploads = gauge("pending_uploads", "Number of local copies that wait to be uploaded.")
        self.given_up_uploads = counter("given_up_uploads", "Number of uploads that will never be retried.")
        self.heartbeat_failures = counter("heartbeat_failures", "Number of heartbeats that were not sent.")
        self.notifications = counter(
            "notifications",
            "Number of notifications sent, of failed attempts, and of those dropped.",
            "result",
        )
        for result in ("sent", "failed", "dropped"):
            self.notifications.labels(result)
        self.failing_receivers = gauge(
            "notification_receivers_failing", "Number of notify-url's URLs that are invalid or fail."
        )

        # What the stores hold
        self.last_success = gauge(
            "last_success_timestamp_seconds", "Unix time at which the newest good copy was taken.", *_BY_COPY
        )
        self.size = gauge("snapshot_size_bytes", "Size in bytes of the newest good copy.", *_BY_COPY)
        self.copies = gauge(
            "copies", "Number of copies in each store that this instance reports on.", "store"
        )
        self.store_up = gauge("store_up", "1 if the last listing of the store succeeded, else 0.", "store")
        self.stored = gauge("stored_bytes", "Total size in bytes of the copies in each store.", "store")
        self.damaged = gauge("damaged_copies", "Number of damaged copies in each store.", "store")
        self.suspect = gauge(
            "suspect_copies", "Number of copies from an etcd member that disagreed or was corrupt.", "store"
        )
        self.looks_emptied = gauge(
            "cluster_looks_emptied", "1 while the cluster lacks the data of the earlier snapshots, else 0."
        )

        # Retention
        self.removed = counter("removed_snapshots", "Number of copies that were pruned or deleted.", "store")
        self.delete_failures = counter("delete_failures", "Number of copies whose removal failed.", "store")
        self.prune_errors = counter("prune_errors", "Number of times that a store could not be pruned.")
        self.retention_warnings = gauge(
            "retention_warnings", "Number of warnings, such as of a wrong clock, from retention's last run."
        )

        # The catalog
        self.queue_depth = gauge("catalog_queue_depth", "Number of catalog writes that are not done yet.")
        self.catalog_errors = counter("catalog_errors", "Number of catalog writes that failed.")
        self.reconcile_errors = counter("reconcile_errors", "Number of catalog reconciles that failed.")
        self.differences = counter(
            "reconcile_differences", "Number of differences found between the stores and the catalog."
        )
        self.last_reconcile = gauge(
            "last_reconcile_timestamp_seconds", "Unix time of the last catalog reconcile that succeeded."
        )

        # Drills
        self.drills = counter("drills", "Number of copies that drills have read.", "store", "depth", "result")
        self.last_good_drill = gauge(
            "last_good_drill_timestamp_seconds", "Unix time of the last drill that passed.", *_BY_DRILL
        )
        self.not_booted = gauge(
            "drill_not_booted", "1 if the last drill was meant to boot a copy and could not, else 0.", "cause"
        )

        # The journal
        self.journal_enabled = gauge("journal_enabled", "1 if the journal is on, else 0.")
        self.journal_writing = gauge("journal_writing", "1 if this instance writes the journal, else 0.")
        self.journal_lag = gauge(
            "journal_lag_seconds", "Age in seconds of the oldest write that may not be in the journal yet."
        )
        self.journal_waiting = gauge("journal_waiting_bytes", "Bytes of journal changes that wait in memory.")
        self.journal_windows = gauge("journal_windows", "Number of the journal's restorable time windows.")
        self.journal_start = gauge(
            "journal_window_start_timestamp_seconds", "Unix time at which the journal's newest window starts."
        )
        self.journal_drills = counter("journal_drills", "Number of drills of the journal.", "result")
        for result in get_args(Result):
            self.journal_drills.labels(result)

        # The datastore. `MemberMetrics` has etcd's.
        self.datastore = gauge("datastore_info", "1 for the kind of datastore that is saved.", "datastore")
        self.sqlite_up = gauge(
            "sqlite_up", "1 if the SQLite database can be read and is the API server's, else 0.", "node"
        )
        self.sqlite_size = gauge(
            "sqlite_database_bytes", "Size in bytes of the SQLite database, without its free pages.", "node"
        )

        # The label is not `cluster`, which is what Prometheus setups usually add to every series.
        self.cluster = gauge("cluster_info", "1 for the name of the cluster that is saved.", "cluster_name")
        self.tasks = gauge("tasks", "Number of tasks in the event loop. Steady growth is a leak.")

        self.events = 0  # Counts saves and drills, so that a caller can tell that its listing is out of date.
        self._boot_expected = False
        self._drill_results: dict[StoreName, dict[str, Drill]] = {}  # By the copy's name.
        # These are keyed by a series' labels.
        self._newest: dict[tuple[str, str], datetime] = {}
        self._failed: set[tuple[str, str]] = set()
        self._drilled: set[tuple[str, str, str]] = set()

    def render(self) -> bytes:
        """Return all metrics in Prometheus's text format."""
        return generate_latest(self._registry)

    def expect_store(self, store: RepositoryConfig) -> None:
        """Export a store's series as 0 before anything has happened to it, or it has ever answered."""
        self._start_counters(store.name)
        self.store_up.labels(store.name)
        if not store.record_kind:  # For a built-in store, 0 has always meant that it was listed and is empty.
            for gauge in (self.copies, self.stored, self.damaged, self.suspect):
                gauge.labels(store.name)

    def _start_counters(self, store: StoreName) -> None:
        """Start a store's counters at 0, or Prometheus would not see their first increase."""
        self.removed.labels(store)
        self.delete_failures.labels(store)
        for depth, result in itertools.product(DEPTHS, get_args(Result)):
            self.drills.labels(store, depth, result)

    def observe_round(self, round_: Round) -> None:
        self.rounds.labels(round_.trigger, round_.status).inc()

    def observe_copy(self, copy: CopyResult) -> None:
        """Count a copy that was saved or failed, and update the newest good copy of its node and store."""
        labels = copy.node, copy.store
        self.events += not copy.error
        self.failures.labels(*labels).inc(1 if copy.error else 0)
        if copy.error:
            self._failed.add(labels)
        else:
            self.duration.labels(*labels).observe(copy.seconds)
        # A late upload must not turn the time back.
        if not copy.error and copy.quorum and copy.created >= self._newest.get(labels, copy.created):
            self._newest[labels] = min(copy.created, now())
            self.last_success.labels(*labels).set(copy.created.timestamp())
            self.size.labels(*labels).set(copy.size)

    def expect_boot_drills(self) -> None:
        """Turn on the gauge that reports drills which could not boot a temporary etcd.

        Call this only if boot drills are scheduled, since otherwise nothing would ever reset the gauge.
        """
        self._boot_expected = True
        self._set_not_booted()

    def observe_drill(self, copy: Copy, drill: Drill) -> None:
        """Count a drill of a copy, and record its time if it passed."""
        self.drills.labels(copy.store, drill.depth, drill.result).inc()
        self._drill_results.setdefault(copy.store, {})[copy.name] = drill.after(copy.drill)
        self._set_not_booted()
        if drill.result == "good":
            self.events += 1
            self._set_drilled((copy.taken_from, copy.store, drill.depth), drill.time)

    def observe_unknown_store(self, store: StoreName, nodes: Collection[str]) -> None:
        """Create the per-node series that alerts need, for a store whose copies are not known.

        A node is reported as having no good copy only after one of its saves has failed. A failed listing is
        not enough, since S3 credentials may allow uploads but not listing.
        """
        for node in nodes:
            self.failures.labels(node, store)
            if (node, store) in self._failed - self._newest.keys():
                self._set_newest(node, store, None, now())

    def observe_store(
        self,
        store: StoreName,
        copies: Sequence[Copy],
        nodes: Collection[str],
        time: datetime,
        doubts: Callable[[Copy], bool] = lambda _: False,
    ) -> None:
        """Set a store's gauges from its copies, which must come oldest first.

        `nodes` are the nodes to report on, and the series of other nodes are removed. `time` is the present
        by the store's clock: a copy dated well after it does not count as good. `doubts` tells whether a copy
        may yet prove suspect. Such a copy counts as stored, but not as its node's last success.
        """
        self.copies.labels(store).set(len(copies))
        self.stored.labels(store).set(sum(copy.size for copy in copies))
        self.damaged.labels(store).set(sum(copy.damaged for copy in copies))
        self.suspect.labels(store).set(sum(copy.suspicion is not None for copy in copies))
        self._drill_results[store] = {copy.name: copy.drill for copy in copies if copy.drill}
        self._set_not_booted()
        good = [copy for copy in copies if not copy.damaged and copy.created <= time + CLOCK_TOLERANCE]
        newest = {copy.taken_from: copy for copy in good if copy.trusted and not doubts(copy)}
        for labels in [labels for labels in self._newest if labels[1] == store and labels[0] not in nodes]:
            del self._newest[labels]
            self.last_success.remove(*labels)
            self.size.remove(*labels)
        self._start_counters(store)
        for node in nodes:
            self._set_newest(node, store, newest.get(node), time)
            self.failures.labels(node, store)
        passed = {
            (copy.taken_from, store, depth): when
            for when, depth, copy in sorted(_passed_drills(good), key=lambda item: item[0])
        }
        for series in [series for series in self._drilled - passed.keys() if series[1] == store]:
            self._drilled.remove(series)
            self.last_good_drill.remove(*series)
        for series, when in passed.items():
            self._set_drilled(series, when)

    def _set_not_booted(self) -> None:
        drills = [drill for results in self._drill_results.values() for drill in results.values()]
        stopped = last_not_booted(drills) if self._boot_expected else None
        for cause in get_args(NotBootedCause):
            self.not_booted.labels(cause).set(stopped is not None and stopped.cause == cause)

    def _set_newest(self, node: str, store: StoreName, copy: Copy | None, time: datetime) -> None:
        self._newest[node, store] = min(copy.created, time) if copy else datetime.fromtimestamp(0, UTC)
        self.last_success.labels(node, store).set(copy.created.timestamp() if copy else 0)
        self.size.labels(node, store).set(copy.size if copy else 0)

    def _set_drilled(self, series: tuple[str, str, str], time: datetime) -> None:
        self._drilled.add(series)
        self.last_good_drill.labels(*series).set(time.timestamp())

    def follow_journal(self, measure: Callable[[], tuple[float, int]] | None) -> None:
        """Report that the journal is on.

        `measure` returns the lag in seconds and the bytes that wait. It is None unless this instance writes
        the journal.
        """
        self.journal_enabled.set(1)
        self.journal_writing.set(measure is not None)
        self.journal_lag.set_function(lambda: measure()[0] if measure else 0)
        self.journal_waiting.set_function(lambda: measure()[1] if measure else 0)
        self.observe_windows([])

    def observe_windows(self, windows: Sequence[Window]) -> None:
        """Set the gauges from the journal's restorable windows, which come oldest first."""
        self.journal_windows.set(len(windows))
        self.journal_start.set(windows[-1].start.timestamp() if windows else 0)

    def observe_removal(self, verdict: Verdict) -> None:
        """Count what pruning or a delete did to one copy."""
        self.removed.labels(verdict.store).inc(verdict.action == "removed")
        self.delete_failures.labels(verdict.store).inc(verdict.action == "failed")

    def counter(self, name: str, text: str, *labels: str) -> Counter:
        """Register a counter. `text` is its help: a sentence that stands alone, and names the unit."""
        return Counter(f"coordinator_{name}", text, labels, registry=self._registry)

    def gauge(self, name: str, text: str, *labels: str) -> Gauge:
        """Register a gauge. `text` is its help: a sentence that stands alone, and names the unit."""
        return Gauge(f"coordinator_{name}", text, labels, registry=self._registry)


def _passed_drills(copies: Sequence[Copy]) -> Iterator[tuple[datetime, str, Copy]]:
    """Yield the time, depth and copy of the passed drills that are on record for these copies.

    A copy has up to two: its last drill, if that passed, and the deepest drill that it has passed.
    """
    for copy in copies:
        if (drill := copy.drill) and drill.result == "good":
            yield drill.time, drill.depth, copy
        if drill and drill.proven and drill.proven_time:
            yield drill.proven_time, drill.proven, copy


class MemberMetrics:
    """The metrics on etcd's members: whether they answer and agree, and their alarms, size and quota."""

    def __init__(self, metrics: Metrics) -> None:
        gauge = metrics.gauge
        self._up = gauge("etcd_member_up", "1 if the etcd member answers with quorum, else 0.", "node")
        self._disagrees = gauge(
            "etcd_member_disagrees", "1 while the etcd member's data differs from others', else 0.", "node"
        )
        self._alarm = gauge("etcd_alarm", "1 while etcd has raised this alarm, else 0.", "alarm")
        self._size = gauge("etcd_database_bytes", "Size in bytes of the etcd member's database file.", "node")
        self._quota = gauge("etcd_quota_bytes", "Database size in bytes at which etcd stops writes.", "node")
        self._comparisons = metrics.counter(
            "member_comparisons", "Number of rounds, by the result of comparing etcd's members.", "result"
        )
        for result in get_args(ComparisonResult):
            self._comparisons.labels(result)
        self._nodes: dict[Gauge, set[str]] = {}

    def count(self, comparison: Comparison) -> None:
        """Count the result of one round's comparison."""
        self._comparisons.labels(comparison.result).inc()

    def observe(self, survey: Survey, dissenting_ids: Collection[str]) -> None:
        """Set the gauges from a survey. `dissenting_ids` are the members whose data differs."""
        answering = survey.answering
        self._set(self._up, {node: state.quorum for node, state in survey.states.items()})
        self._set(self._disagrees, {node: key in dissenting_ids for node, key in survey.ids.items()})
        self._set(self._size, {node: state.size for node, state in answering.items()})
        self._set(self._quota, {node: state.quota for node, state in answering.items() if state.quota})
        if answering:  # Silence does not clear an alarm.
            for kind in ("CORRUPT", "NOSPACE"):
                self._alarm.labels(kind).set(bool(survey.alarmed(kind)))

    def _set(self, gauge: Gauge, by_node: Mapping[str, int]) -> None:
        """Set a gauge for each of the nodes, and remove the series of all other nodes."""
        for node in self._nodes.get(gauge, set()) - by_node.keys():
            gauge.remove(node)
        self._nodes[gauge] = set(by_node)
        for node, value in by_node.items():
            gauge.labels(node).set(value)


class SqliteMetrics:
    """What takes the place of `MemberMetrics` on SQLite. `is_foreign` tells that it is another cluster's."""

    def __init__(self, metrics: Metrics, node: str, is_foreign: Callable[[], bool]) -> None:
        self._node, self._is_foreign = node, is_foreign
        self._up, self._size = metrics.sqlite_up, metrics.sqlite_size

    def count(self, comparison: Comparison) -> None:
        """Count nothing, since there is nothing to compare it with."""

    def observe(self, survey: Survey, dissenting_ids: Collection[str]) -> None:
        self._up.labels(self._node).set(bool(survey.answering) and not self._is_foreign())
        if survey.answering:
            self._size.labels(self._node).set(survey.largest_size)
        else:
            self._size.clear()
