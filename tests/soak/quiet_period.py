"""What must hold once every fault has ended, with the schedule and the traffic still running."""

import json
import math
import shutil
import signal
import time
from functools import partial

from tests.soak.failures import Failures
from tests.soak.checker import Episode
from tests.soak.metadata import MERGED
from tests.soak.names import SCHEDULED, node_in
from tests.soak.restores import traffic_in
from tests.soak.traffic import COUNT
from tests.soak.resource_usage import metrics_of
from tests.soak.world import CANARY, DRILL_SECONDS, FOREIGN, NODES, OUTAGES

HEALING_SECONDS = 90  # Retries are at most 30 s apart.
MOST_ROUNDS = 30  # Beside those that retention counts, some are held, drilled, or bases of the journal.
_EVIDENCE_SECONDS = 3
_TELLING_SECONDS = 20
# Drills run at the lowest priority, and the status is at-risk while a busy machine lists S3 too slowly.
_SLOW_SECONDS = 480
_OTHER_WRITERS = ("/registry/", "/soak/", "/filler/", "compact_rev_key", CANARY.decode())


class Calm:
    def __init__(self, world, history, traffic, shelves, records, users, protection, stop):
        self._world, self._history, self._traffic = world, history, traffic
        self._shelves, self._records, self._stop = shelves, records, stop
        self._rig, self._users, self._protection = world.rig, users, protection
        self._failures = Failures(world, history, shelves)
        self._members = self._member_list()
        self._aside = ""  # More about what is being waited for.
        self.windows = []

    def check(self):
        began = time.time()
        self.require_running()
        with self._users.chores:
            self.wait_for_uploads()
            self._eventually(1, self._records.disagreements)
            self._eventually(1, self._unlisted_copies)
            self._eventually(7, self._copies_that_came_back)
        self.wait_for_ticks(1, began)
        self._eventually(7, self._crowded_shelves)
        self.wait_for_journal()
        self._eventually(5, self._failures.unreported_since_last_calm())
        self._check_cluster()
        self._wait_for_protection()

    def require_running(self):
        for node, instance in self._world.instances.items():
            self._history.require(instance.running, 6, f"{node} exited by itself: {instance.log_tail}")
            self._history.require(self._rig.etcd[node].running, 8, f"the member on {node} has died")
            instance.start()
        self._rig.heal()

    def wait_for_uploads(self, seconds=HEALING_SECONDS):
        self._eventually(6, self._unsent_copies, seconds)

    def wait_for_ticks(self, count, since, nodes=NODES):
        """Until each node has saved so many scheduled rounds to both stores, from that time on."""
        for number in range(1, count + 1):
            self._eventually(6, partial(self._idle_schedules, number, since, nodes))

    def wait_for_rounds_to_end(self, node):
        def findings():
            if self._protection.ask(node)["running_rounds"]:
                yield f"{node} always has a round running"

        self._eventually(6, findings)

    def wait_for_journal(self):
        self._eventually("journal", self._journal_behind)

    def wait_until_outvoted(self, corrupt):
        """Each instance compares for itself, and on a busy machine a comparison may run out of time."""

        def findings():
            for node in NODES:
                if f"member on {corrupt} disagrees with those on" not in str(self._protection.ask(node)):
                    yield f"{node} does not say that the member on {corrupt} is outvoted"

        self._eventually(10, findings)

    def wait_for_background_work(self):
        wanted = ("drills of copies, good", "drills of the journal, good", MERGED)
        counts = self._history.counts
        self._eventually("soak", lambda: [f"no {w}" for w in wanted if not counts[w]], _SLOW_SECONDS)

    def prove_key(self):
        """No status may say "protected" until a copy has been opened with the key: by a drill, or now."""
        first_drill = math.ceil(self._world.launched / DRILL_SECONDS) * DRILL_SECONDS
        unproven = Episode("the key was unproven", "all", end=first_drill)
        self._history.obstacles.append(unproven)
        self.wait_for_ticks(1, 0)
        for node in NODES:
            self._protection.ask(node)
        unproven.end = min(first_drill, time.time())
        done = self._world.laptop.run("verify", "latest", "--depth", "pages")
        self._history.require(not done.returncode, 10, f"'verify latest' failed: {done.stderr}")

    def stop_instances(self):
        instances = self._world.instances.values()
        for instance in instances:
            instance.signal(signal.SIGTERM)
        for instance in instances:
            self._history.require(instance.wait() == 0, 5, f"SIGTERM ended in an error: {instance.log_tail}")

    def rebuild_catalog(self):
        """With the instances stopped, all but the stores is thrown away."""
        instances = self._world.instances.values()
        self.stop_instances()
        for instance in instances:
            instance.settings |= {"etcd-snapshot-schedule-cron": "off", "drill-schedule-cron": "off"}
            instance.settings["journal"] = False
        before = self._records.contents()
        self._rig.kube.wipe_catalog()
        for instance in instances:
            shutil.rmtree(instance.settings["state-dir"])
            instance.start(wait=False)
        self._eventually(2, self._records.disagreements)
        after = self._records.contents()
        for location in before.keys() & self._shelves.sizes().keys():
            was, rebuilt = before[location], after.get(location)
            # The entry may not have been written yet when its instance stopped.
            same = rebuilt and was == (*rebuilt[:-1], was[-1] and rebuilt[-1])
            self._history.require(same, 2, f"the record of {location} was {was}, and came back as {rebuilt}")
            self._history.count("records rebuilt from the stores")

    def _eventually(self, promise, findings, seconds=HEALING_SECONDS):
        """A finding counts if every look in that time has it: work in progress comes and goes."""
        deadline, lasting = time.monotonic() + seconds, None
        keep_at, tell_at = time.monotonic() + _EVIDENCE_SECONDS, time.monotonic() + _TELLING_SECONDS
        self._aside = ""
        while True:
            try:
                lasting = set(findings()) if lasting is None else lasting & set(findings())
                if time.monotonic() > keep_at:
                    self._users.keep_evidence(lasting, seconds)
                    keep_at = math.inf
            except OUTAGES:  # The API server takes a while to find etcd's new leader.
                if time.monotonic() > deadline:
                    raise
            if lasting == set() or self._stop.wait(0.5):
                return
            if lasting and time.monotonic() > tell_at:
                self._history.say(f"still waiting, since {min(lasting)}{self._aside}")
                tell_at = time.monotonic() + _TELLING_SECONDS
            if lasting and time.monotonic() > deadline:
                break
        for finding in sorted(lasting):
            self._history.require(False, promise, finding)

    def _unsent_copies(self):
        self._shelves.look()
        present = self._shelves.present
        for name in {name for node in NODES for name in present[node]} - present["s3"].keys():
            if not (name in self._history.to_delete or self._shelves.was_removed("s3", name)):
                yield f"{name} never reached S3"
        for node, instance in self._world.instances.items():
            if metrics_of(instance)["coordinator_pending_uploads"]:
                yield f"{node} has pending uploads"

    def _unlisted_copies(self):
        for node, instance in self._world.instances.items():
            listed = {item["spec"]["location"] for item in instance.get("/v1/snapshots").json()["items"]}
            self._shelves.look()
            for shelf in ("s3", node):
                there = {self._shelves.location(shelf, name) for name in self._shelves.present[shelf]}
                yield from (f"{node} does not list {location}" for location in there - listed)

    def _copies_that_came_back(self):
        self._shelves.look()
        return [
            f"{name} was deleted, and is there" for name in self._history.deleted & {*self._shelves.names()}
        ]

    def _wait_for_protection(self):
        """Or a status that is never "protected" would keep promise 10."""

        def findings():
            for node in NODES:
                status = self._protection.ask(node)
                if status["verdict"] != "protected":
                    problems = [r["text"] for r in status["reasons"] if r["level"] == "problem"]
                    self._aside = f"; {node} says {problems}"
                    yield f"{node} does not say protected while all is well"

        self._eventually(10, findings, _SLOW_SECONDS)

    def _scheduled(self, shelf, node):
        """Of the present era. The earlier ones stay until they are pruned on request."""
        ours = {name for name, seen in self._shelves.present[shelf].items() if seen.era == self._history.era}
        return [name for name in ours - {*FOREIGN} if name.startswith(SCHEDULED) and node_in(name) == node]

    def _idle_schedules(self, count, since, nodes):
        for node in nodes:
            for shelf in ("s3", node):
                if self._shelves.ticks_saved(shelf, node, since) < count:
                    yield f"the schedule of {node} has brought no new copy to {shelf}"

    def _crowded_shelves(self):
        for node in NODES:
            for shelf in ("s3", node):
                if len(self._scheduled(shelf, node)) > MOST_ROUNDS:
                    yield f"retention lets the copies of {node} pile up on {shelf}"

    def _journal_behind(self):
        # Some write of the present era, even if that is less than 5 s old.
        revisions = self._traffic.revisions
        first = next(filter(None, revisions), math.inf)
        wanted = max([first, *revisions[: self._traffic.count_before(time.time() - 5)]])
        listing = self._world.instances[self._world.survivor].get("/v1/snapshots").json()
        self.windows = listing.get("journal", {}).get("windows", [])
        if not any(window["last_revision"] >= wanted for window in self.windows):
            yield "no window reaches the last 5 s"

    def _check_cluster(self):
        history, etcd = self._history, self._rig.etcd
        history.require(self._member_list() == self._members, 8, "etcd's membership has changed")
        keys = etcd.etcdctl("get", "", "--from-key", "--keys-only").split()
        strays = [key for key in keys if not key.startswith(_OTHER_WRITERS)]
        history.require(not strays, 8, f"etcd holds keys that nobody should have written: {strays[:5]}")
        owed, state = len(self._traffic.revisions), traffic_in(etcd)
        count = int(state[COUNT])
        history.require(
            count >= owed and state == self._traffic.state_after(count), 8, "live data has changed"
        )

    def _member_list(self):
        members = json.loads(self._rig.etcdctl("member", "list", "--write-out=json"))["members"]
        return sorted((member["ID"], member["name"], member["peerURLs"]) for member in members)
