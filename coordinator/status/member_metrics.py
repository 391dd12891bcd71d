"""Prometheus metrics on etcd's members."""

from collections.abc import Collection, Mapping
from typing import get_args

from prometheus_client import Gauge

from coordinator.backup.members.comparison import Comparison, ComparisonResult
from coordinator.datastores.etcd.member_state import Survey
from coordinator.status.metrics import Metrics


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
