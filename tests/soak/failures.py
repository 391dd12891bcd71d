"""Whether each failed copy shows as a metric, an Event and a record (promise 5)."""

from coordinator.catalog.snapshot_file import FAILURES_PER_NODE_AND_STORE
from tests.soak.names import node_in, shelf_of, snapshot_in
from tests.soak.resource_usage import metrics_of
from tests.support.catalog import failure_records


class Failures:
    def __init__(self, world, history, shelves):
        self._world, self._history, self._shelves = world, history, shelves
        self._judged = 0

    def unreported_since_last_calm(self):
        """Gives the function that looks. A kill takes an instance's counters and its unwritten records."""
        history = self._history
        known = list(history.failures)
        fresh, self._judged = known[self._judged :], len(known)
        fresh = [f for f in fresh if f.time > history.last_replacement()]
        fresh = {(f.name, f.store): f for f in fresh if f.time > history.last_kill(f.reporters)}.values()
        history.count("failed copies followed", len(fresh))
        return lambda: [*self._uncounted(known), *self._unpublished(fresh)]

    def _uncounted(self, failures):
        for node, instance in self._world.instances.items():
            since = self._history.last_kill([node])
            logged = {(f.name, f.store) for f in failures if f.reporters == {node} and f.time > since}
            metrics = metrics_of(instance).items()
            counted = sum(v for name, v in metrics if name.startswith("coordinator_snapshot_failures_total"))
            if counted < len(logged):
                yield f"{node} reported {len(logged)} failed copies, but its metric counts fewer"

    def _unpublished(self, failures):
        history, rig = self._history, self._world.rig
        events = " ".join(e["message"] for e in rig.kube.events() if e["reason"] == "ETCDSnapshotFailed")
        recorded = {snapshot_in(record["spec"]["snapshotName"]) for record in failure_records(rig)}
        for failure in failures:
            name, store = failure.name, failure.store
            # A late upload or a delete ends the failure, perhaps before it was recorded.
            if name in history.to_delete or self._shelves.has_seen(shelf_of(store, node_in(name)), name):
                continue
            if name not in events:
                yield f"the failure of {name} in {store} lacks its Event"
            # A minute's margin, since a failure is dated from its request.
            rivals = {
                f.name for f in list(history.failures) if f.store == store and f.time > failure.time - 60
            }
            crowded_out = len(rivals) > FAILURES_PER_NODE_AND_STORE
            if not (name in recorded or name in history.failures_deleted_by_hand or crowded_out):
                yield f"the failure of {name} in {store} lacks its record"
