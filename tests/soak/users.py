"""People and scripts that call the API, and what they may expect of its answers (promises 5 and 6)."""

import contextlib
import random
import re
import threading
import time

from tests.soak.checker import CLUSTER, Episode, Failure
from tests.soak.names import SCHEDULED, place_of, snapshot_in
from tests.soak.world import NODES, OUTAGES

STORES = ("local", "s3")
LOCAL_SECONDS = 20  # Ample on a busy machine, and less than the time for which S3 may stall.
_LATE_PEER_SECONDS = 120  # For which a peer that was cut off may go on with its part of a prune.


class Users:
    """Saves, prunes, deletes, holds and releases at random through the API, and checks the replies."""

    def __init__(self, world, checker, stores, seed):
        self._world, self._checker, self._stores = world, checker, stores
        self._seed = seed
        self.saving = (
            threading.Event()
        )  # Set during bursts of faults. Saves at all times would overload two cores.
        self.removal_lock = threading.Lock()  # Whoever holds it keeps copies from being removed on request.

    def saver(self, number):
        def keep_saving(stop):
            while not stop.wait(rng.uniform(1, 25)):
                if self.saving.is_set():
                    self.save(rng.choice(NODES))

        rng = random.Random(f"{self._seed}/{number}")
        return keep_saving

    def manage_copies(self, stop):
        rng = random.Random(f"{self._seed}/house")
        while not stop.wait(rng.uniform(1, 8)):
            action = rng.choice([self._prune, self._prune, self._delete, self._hold, self._release])
            with self.removal_lock, contextlib.suppress(*OUTAGES):
                action(self._world.instances[rng.choice(NODES)], rng)

    def save(self, node):
        checker, asked = self._checker, time.time()
        try:
            reply = self._world.instances[node].post()
        except OUTAGES as error:
            hit = {fault.target for fault in checker.faults_between(asked, time.time())}
            checker.require(f"instance {node}" in hit, 6, f"{node} did not answer a save: {error!r}")
            return
        if not checker.require("snapshots" in reply.json(), 6, f"{node} refused a save: {reply.text}"):
            return
        round_ = reply.json()
        checker.count(f"requested rounds, {round_['status']}")
        for copy in round_["snapshots"]:
            name = snapshot_in(copy["name"])
            if copy["error"]:
                reporters = frozenset({node, copy["node"]})
                checker.failures.append(Failure(asked, reporters, name, copy["store"]))
            else:
                checker.answers.append((asked, copy))
                checker.reported.add((place_of(copy["store"], copy["node"]), name))
        self._check_reply(reply.status, round_)
        self._check_isolation(node, round_, checker.faults_between(asked, time.time()))

    def _check_reply(self, code, round_):
        copies = round_["snapshots"]
        good = [copy for copy in copies if not copy["error"] and copy["quorum"] and not copy["suspect"]]
        for name in {snapshot_in(copy["name"]) for copy in copies if copy["suspect"]}:
            finding = f"{name} was called suspect, but its member was healthy"
            self._checker.require(self._stores.may_be_corrupt(name), "verdict", finding)
        whole = {(copy["node"], copy["store"]) for copy in good} == {(n, s) for n in NODES for s in STORES}
        protects = {copy["store"] for copy in good} == set(STORES)
        consistent = (round_["status"] == "ok") == whole and (code == 201) == protects
        self._checker.require(consistent, 5, f"HTTP {code} and status {round_['status']} contradict {copies}")

    def _check_isolation(self, asked, round_, faults):
        hit = {fault.target for fault in faults}
        copies = {(copy["node"], copy["store"]): copy for copy in round_["snapshots"]}
        has_quorum = sum(f"member {node}" in hit for node in NODES) < 2
        for node in NODES:
            if hit & {CLUSTER, f"instance {asked}", f"instance {node}", f"member {node}", f"disk {node}"}:
                continue
            for store, target in (("local", f"directory {node}"), ("s3", "s3")):
                if target in hit:
                    continue
                copy = copies.get((node, store))
                good = copy and not copy["error"] and (copy["quorum"] or not has_quorum)
                what = f"the {store} copy of {node} in round {round_['id']}"
                self._checker.require(good, 6, f"{what} suffered from {sorted(hit)}: {copy}")
                self._checker.count("copies made in spite of a fault elsewhere", bool(good and hit))
                if good and store == "local" and "s3" in hit and has_quorum:
                    self._checker.count("local copies timed while S3 was faulty")
                    self._checker.require(copy["seconds"] < LOCAL_SECONDS, 8, f"S3 held up {what}")

    def _prune(self, instance, _):
        self.prune(instance, "on-demand", {})

    def prune(self, instance, target, request):
        self._checker.prunes.append(episode := Episode("prune", target))
        whole = False
        try:
            whole = instance.post("/v1/prune", request).json().get("status") == "ok"
        finally:
            episode.end = time.time() + (0 if whole else _LATE_PEER_SECONDS)

    def _delete(self, instance, rng):
        if names := [name for name in self._stores.names() if name.startswith("on-demand")]:
            self._checker.to_delete.add(name := rng.choice(names))
            if instance.request("DELETE", f"/v1/snapshots/{name}").status == 200:
                self._checker.deleted.add(name)

    def _hold(self, instance, rng):
        """Hold a scheduled copy that was never released, since a release may still wait in a frozen peer."""
        scheduled = {name for name in self._stores.names() if name.startswith(SCHEDULED)}
        if names := sorted(scheduled - self._checker.released):
            name = rng.choice(names)
            for copy in instance.request("PUT", f"/v1/snapshots/{name}/hold", {}).json().get("copies", []):
                if copy["action"] == "held" and snapshot_in(copy["name"]) == name:
                    self._checker.held.add((place_of(copy["store"], copy["node"]), name))
                    self._checker.count("holds confirmed")

    def keep_evidence(self, findings, seconds):
        """Hold the copies that the findings name, or retention would remove them and so hide the fault."""
        for name in set(re.findall(rf"{SCHEDULED}-n\d-\d{{10}}(?:\.zip)?", " ".join(findings))):
            self._checker.released.add(name)  # This hold replaces any other, and it ends.
            survivor = self._world.instances[self._world.survivor]
            survivor.request("PUT", f"/v1/snapshots/{name}/hold", {"duration": f"{seconds}s"})

    def _release(self, instance, rng):
        """Release all holds but one, also those that a restore has made."""
        items = instance.get("/v1/snapshots").json().get("items", [])
        names = sorted({snapshot_in(i["spec"]["snapshotName"]) for i in items if "held-until" in str(i)})
        for name in rng.sample(names, len(names))[1:]:
            self._checker.released.add(name)
            instance.request("DELETE", f"/v1/snapshots/{name}/hold")
