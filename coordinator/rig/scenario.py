"""The acceptance scenario, shared by the demo and compose.yaml's `test` service.

It sees the coordinator as a user does: through its API, the Kubernetes API and the bucket.
"""

import json
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from coordinator.rig.etcd import LoopbackEtcd
from coordinator.rig.instance import BlockingApiClient
from coordinator.rig.kube import ApiServer
from coordinator.rig.process import RigError, wait_until
from coordinator.rig.s3 import S3Server

SCHEDULED_PREFIX = "etcd-snapshot"
STORES = ("local", "s3")
WAIT_SECONDS = 150  # It covers the wait for a tick of compose.yaml's schedule.


@dataclass(frozen=True)
class ObservedCopy:
    """A stored copy as the API or a record describes it, reduced to what the scenario compares."""

    name: str
    store: str
    location: str

    @classmethod
    def of_record(cls, record: dict[str, Any]) -> "ObservedCopy":
        spec = record["spec"]
        return cls(spec["snapshotName"], "s3" if spec.get("s3") else "local", spec["location"])


@dataclass(frozen=True)
class Scenario:
    """Checks a running coordinator from outside. Each step raises `RigError` if its check fails."""

    api: BlockingApiClient
    kube: ApiServer
    s3: S3Server
    nodes: Sequence[str]
    say: Callable[[str], object]
    scope: str = "cluster"

    def run(self) -> None:
        """Check a scheduled round, an on-demand round, their records, and a restore from S3."""
        copies = self.scheduled_round()
        self.say(f"A scheduled round saved {len(self.nodes)} members, each to disk and to S3.")
        on_demand = self.on_demand_round()
        self.say("POST /v1/snapshots did the same on demand.")
        self.check_catalog(copies + on_demand)
        self.say(f"All {len(copies + on_demand)} copies have an ETCDSnapshotFile and a ConfigMap entry.")
        if self.scope == "node":
            self.say("Each local copy is recorded under the node that it was taken from.")
        copy = next(copy for copy in on_demand if copy.store == "s3")
        self.say(f"etcd's own tool restored {copy.location} to {self.restore(copy)} keys.")

    def burst(self, requests: int) -> None:
        """Request many rounds at once, and check that each copy gets its own name and record."""
        with ThreadPoolExecutor(requests) as pool:
            rounds = list(pool.map(lambda _: self.on_demand_round(), range(requests)))
        copies = [copy for round_ in rounds for copy in round_]
        if len(set(copies)) != len(copies):
            raise RigError("simultaneous rounds gave two snapshots the same name")
        self.check_catalog(copies)
        self.say(f"{requests} simultaneous POSTs gave {len(copies)} copies, all in the catalog.")

    def scheduled_round(self) -> list[ObservedCopy]:
        """Wait for a scheduled round that has every node in every store, and give the newest such."""
        wanted = sorted((f"{SCHEDULED_PREFIX}-{node}", store) for node in self.nodes for store in STORES)

        def newest() -> list[ObservedCopy] | None:
            rounds = defaultdict(list)
            for record in sorted(self._ready_records(), key=lambda record: record["status"]["creationTime"]):
                rounds[_origin(record, "round")].append(ObservedCopy.of_record(record))
            for copies in reversed(rounds.values()):
                if sorted((copy.name.rpartition("-")[0], copy.store) for copy in copies) == wanted:
                    return copies
            return None

        return wait_until(newest, "the records of a scheduled round", WAIT_SECONDS, interval=0.3)

    def on_demand_round(self) -> list[ObservedCopy]:
        reply = self.api.post("/v1/snapshots")
        if reply.status != 201 or reply.json()["status"] != "ok":
            raise RigError(f"POST /v1/snapshots: {reply.status} {reply.text}")
        entries = reply.json()["snapshots"]
        wanted = [(node, store) for node in self.nodes for store in STORES]
        if sorted((entry["node"], entry["store"]) for entry in entries) != sorted(wanted):
            raise RigError(f"a round should have one copy for each node and store: {reply.text}")
        return [ObservedCopy(entry["name"], entry["store"], entry["location"]) for entry in entries]

    def check_catalog(self, copies: Iterable[ObservedCopy], timeout: float = WAIT_SECONDS) -> None:
        """Wait until each of the copies has a ready record and a ConfigMap entry."""
        wanted = set(copies)

        def missing() -> list[str]:
            entries = {
                json.loads(value).get("location")
                for key, value in self.kube.config_map().items()
                if key.startswith(STORES)
            }
            recorded = {
                copy
                for copy in map(ObservedCopy.of_record, self._ready_records())
                if copy.location in entries
            }
            return sorted(copy.location for copy in wanted - recorded)

        try:
            wait_until(lambda: not missing(), "the catalog", timeout, interval=0.3)
        except RigError as error:
            record = "a record under the copy's own node" if self.scope == "node" else "a record"
            raise RigError(f"{error}; {record} or ConfigMap entry is missing for {missing()}") from None

    def restore(self, copy: ObservedCopy) -> int:
        """Restore an S3 copy and find the Nodes in it. Returns the number of keys."""
        url = urlsplit(copy.location)
        with tempfile.TemporaryDirectory() as directory:
            file = Path(directory, copy.name)
            file.write_bytes(self.s3.read(url.netloc, url.path.removeprefix("/")))
            keys = LoopbackEtcd.restored_keys(file)
        if lost := [node for node in self.nodes if f"/registry/minions/{node}".encode() not in keys]:
            raise RigError(f"{copy.location} lacks the Nodes {lost}")
        return len(keys)

    def _ready_records(self) -> list[dict[str, Any]]:
        """Return the ETCDSnapshotFiles that are `readyToUse`.

        With scope node, the record of a local copy counts only if it names the node whose member was saved.
        """
        return [
            record
            for record in self.kube.records()
            if record.get("status", {}).get("readyToUse")
            and (
                self.scope != "node"
                or "s3" in record["spec"]
                or record["spec"]["nodeName"] == _origin(record, "node")
            )
        ]


def _origin(record: dict[str, Any], key: str) -> str:
    return str(record["spec"].get("metadata", {}).get(f"coordinator.{key}", ""))
