"""Prometheus metrics."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from coordinator.backup.members.comparison import Comparison, ComparisonResult
from coordinator.backup.models import CopyResult, Round
from coordinator.config.repositories import StoreName
from coordinator.core.times import CLOCK_TOLERANCE, now
from coordinator.datastores.etcd.members import Survey
from coordinator.journal.windows import Window
from coordinator.repository.copies import Copy
from coordinator.repository.drill_results import DEPTHS, Drill, NotBootedCause, Result, last_not_booted
from coordinator.retention.models import Verdict

_BY_COPY = ("node", "store")
_SECONDS = [0.05 * 2**power for power in range(15)]


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self.rounds = self.counter("rounds", "Rounds that ended.", "trigger", "status")
        self.failures = self.counter("snapshot_failures", "Copies that could not be made.", *_BY_COPY)
        self.skipped_ticks = self.counter(
            "skipped_ticks", "Ticks that passed while the last one still worked on etcd or the disk."
        )
        self.catalog_errors = self.counter("catalog_errors", "Catalog writes that failed.")
        self.reconcile_errors = self.counter("reconcile_errors", "Reconciles that could not read something.")
        self.differences = self.counter(
            "reconcile_differences", "Differences between stores and catalog that reconciles found."
        )
        self.removed = self.counter("removed_snapshots", "Copies that were pruned or deleted.", "store")
        self.delete_failures = self.counter("delete_failures", "Copies that could not be removed.", "store")
        self.prune_errors = self.counter("prune_errors", "Stores that could not be pruned.")
        self.retention_warnings = self.gauge(
            "retention_warnings",
            "Kinds of trouble, such as a wrong clock or a clone, that retention last saw.",
        )
        self.last_reconcile = self.gauge(
            "last_reconcile_timestamp_seconds", "When a reconcile last succeeded."
        )
        self.pending_uploads = self.gauge("pending_uploads", "Local copies that wait to be sent to S3.")
        self.drills = self.counter("drills", "Copies that drills read.", "store", "depth", "result")
        self.last_good_drill = self.gauge(
            "last_good_drill_timestamp_seconds",
            "When a copy last passed a drill of this depth.",
            *_BY_COPY,
            "depth",
        )
        self.not_booted = self.gauge(
            "drill_not_booted", "1 if the last drill was meant to boot a copy and could not, else 0.", "cause"
        )
        self._boot_expected = False
        self._drill_results: dict[StoreName, dict[str, Drill]] = {}  # By the copy's name.
        self._newest: dict[tuple[str, str], datetime] = {}
        self._failed: set[tuple[str, str]] = set()
        self._drilled: set[tuple[str, str, str]] = set()
        self.events = 0  # Counts saves and drills, so that a listing can tell that it was overtaken.
        self.last_success = self.gauge(
            "last_success_timestamp_seconds", "When the newest good copy was taken.", *_BY_COPY
        )
        self.size = self.gauge("snapshot_size_bytes", "The size of the newest good copy.", *_BY_COPY)
        self.copies = self.gauge("copies", "Copies that this instance answers for.", "store")
        self.stored = self.gauge("stored_bytes", "Their size.", "store")
        self.damaged = self.gauge("damaged_copies", "Those that a drill found damaged.", "store")
        self.suspect = self.gauge(
            "suspect_copies", "Copies of a member that disagreed with the others or was corrupt.", "store"
        )
        self.given_up_uploads = self.counter("given_up_uploads", "Late uploads that were given up.")
        self.looks_emptied = self.gauge(
            "cluster_looks_emptied", "1 while etcd lacks the data of the earlier snapshots, else 0."
        )
        self.heartbeat_failures = self.counter("heartbeat_failures", "Heartbeats that could not be sent.")
        self.last_tick = self.gauge(
            "last_tick_timestamp_seconds", "The schedule's last tick; 0 if it is off."
        )
        self.journal_writing = self.gauge(
            "journal_writing", "1 on the instance that writes the journal, else 0."
        )
        self.journal_lag = self.gauge(
            "journal_lag_seconds", "The age of the oldest write that may not be stored yet."
        )
        self.journal_waiting = self.gauge("journal_waiting_bytes", "Changes that wait in memory.")
        self.journal_windows = self.gauge(
            "journal_windows", "The windows in which any point can be restored."
        )
        self.journal_start = self.gauge(
            "journal_window_start_timestamp_seconds", "The newest window's start."
        )
        self.journal_enabled = self.gauge("journal_enabled", "1 if the journal is on.")
        self.journal_drills = self.counter("journal_drills", "Drills of the journal.", "result")
        for result in get_args(Result):
            self.journal_drills.labels(result)
        self.running_rounds = self.gauge("running_rounds", "Rounds that are running.")
        self.tasks = self.gauge("tasks", "The event loop's tasks. Steady growth is a leak.")
        self.queue_depth = self.gauge(
            "catalog_queue_depth", "Catalog writes that are waiting or being retried."
        )
        self.next_run = self.gauge("next_run_timestamp_seconds", "The schedule's next tick; 0 if it is off.")
        self.duration = Histogram(
            "coordinator_snapshot_duration_seconds",
            "From the start of a round until a copy was stored.",
            _BY_COPY,
            buckets=_SECONDS,
            registry=self._registry,
        )

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def observe_round(self, round_: Round) -> None:
        self.rounds.labels(round_.trigger, round_.status).inc()

    def observe_copy(self, copy: CopyResult) -> None:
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
        """Start to report drills that could not boot. Without boot drills, nothing would clear that."""
        self._boot_expected = True
        self._set_not_booted()

    def observe_drill(self, copy: Copy, drill: Drill) -> None:
        self.drills.labels(copy.store, drill.depth, drill.result).inc()
        self._drill_results.setdefault(copy.store, {})[copy.name] = drill.after(copy.drill)
        self._set_not_booted()
        if drill.result == "good":
            self.events += 1
            self._set_drilled((copy.taken_from, copy.store, drill.depth), drill.time)

    def observe_unknown_store(self, store: StoreName, nodes: Collection[str]) -> None:
        """Alerts need a series. Only a failed save makes one, since a key with put rights cannot list."""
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
        """Set the gauges from what a store holds, oldest first. Nodes that have left lose their series.

        A copy for which `doubts` is true counts as stored, but not as a success.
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
        # Counters start at 0, or Prometheus would not see their first increase.
        self.delete_failures.labels(store)
        for depth, result in itertools.product(DEPTHS, get_args(Result)):
            self.drills.labels(store, depth, result)
        for node in nodes:
            self._set_newest(node, store, newest.get(node), time)
            self.failures.labels(node, store)
        passed = {
            (copy.taken_from, store, depth): when
            for when, depth, copy in sorted(_passes(good), key=lambda item: item[0])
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
        """`measure` gives the lag and the bytes that wait, while this instance is the writer."""
        self.journal_enabled.set(1)
        self.journal_writing.set(measure is not None)
        self.journal_lag.set_function(lambda: measure()[0] if measure else 0)
        self.journal_waiting.set_function(lambda: measure()[1] if measure else 0)
        self.observe_windows([])

    def observe_windows(self, windows: Sequence[Window]) -> None:
        self.journal_windows.set(len(windows))
        self.journal_start.set(windows[-1].start.timestamp() if windows else 0)

    def observe_removal(self, verdict: Verdict) -> None:
        self.removed.labels(verdict.store).inc(verdict.action == "removed")
        self.delete_failures.labels(verdict.store).inc(verdict.action == "failed")

    def counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"coordinator_{name}", text, labels, registry=self._registry)

    def gauge(self, name: str, text: str, *labels: str) -> Gauge:
        return Gauge(f"coordinator_{name}", text, labels, registry=self._registry)


def _passes(copies: Sequence[Copy]) -> Iterator[tuple[datetime, str, Copy]]:
    for copy in copies:
        if (drill := copy.drill) and drill.result == "good":
            yield drill.time, drill.depth, copy
        if drill and drill.proven and drill.proven_time:
            yield drill.proven_time, drill.proven, copy


class MemberMetrics:
    def __init__(self, metrics: Metrics) -> None:
        self._up = metrics.gauge("etcd_member_up", "1 if the member answers with quorum, else 0.", "node")
        self._disagrees = metrics.gauge(
            "etcd_member_disagrees", "1 from when the member's data differs until it agrees again.", "node"
        )
        self._alarm = metrics.gauge("etcd_alarm", "1 while this alarm of etcd is raised, else 0.", "alarm")
        self._size = metrics.gauge("etcd_database_bytes", "The size of the member's database file.", "node")
        self._quota = metrics.gauge(
            "etcd_quota_bytes", "The size at which the member refuses writes.", "node"
        )
        self._comparisons = metrics.counter(
            "member_comparisons", "Rounds, by the result of comparing the members.", "result"
        )
        for result in get_args(ComparisonResult):
            self._comparisons.labels(result)
        self._nodes: dict[Gauge, set[str]] = {}

    def count(self, comparison: Comparison) -> None:
        self._comparisons.labels(comparison.result).inc()

    def observe(self, survey: Survey, dissenting_ids: Collection[str]) -> None:
        answering = survey.answering
        self._set(self._up, {node: state.quorum for node, state in survey.states.items()})
        self._set(self._disagrees, {node: key in dissenting_ids for node, key in survey.ids.items()})
        self._set(self._size, {node: state.size for node, state in answering.items()})
        self._set(self._quota, {node: state.quota for node, state in answering.items() if state.quota})
        if answering:  # Silence does not clear an alarm.
            for kind in ("CORRUPT", "NOSPACE"):
                self._alarm.labels(kind).set(bool(survey.alarmed(kind)))

    def _set(self, gauge: Gauge, by_node: Mapping[str, int]) -> None:
        """Nodes that are not named lose their series."""
        for node in self._nodes.get(gauge, set()) - by_node.keys():
            gauge.remove(node)
        self._nodes[gauge] = set(by_node)
        for node, value in by_node.items():
            gauge.labels(node).set(value)
