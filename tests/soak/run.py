"""One soak: storms, incidents and calms in turn, while the traffic, the users and the watchers go on."""

import contextlib
import itertools
import random
import threading
import time
import traceback
from collections import Counter
from functools import partial

from tests.soak.bugs import BUGS
from tests.soak.quiet_period import Calm
from tests.soak.faults import Weather
from tests.soak.checker import PROMISES, History
from tests.soak.incidents import IN_EVERY_RUN, INCIDENTS
from tests.soak.logs import Logs
from tests.soak.metadata import Metadata
from tests.soak.protection import Protection
from tests.soak.records import Records
from tests.soak.restores import Restores
from tests.soak.stores import Shelves
from tests.soak.traffic import Traffic
from tests.soak.users import Users
from tests.soak.resource_usage import LEAST_MINUTES, Vitals
from tests.soak.world import NODES, SMALL, Setup, open_world

STORM_SECONDS = 45


def soak(directory, seconds, seed, *, may_mount, small=False, script=None, bug=None, keep_going=False):
    """Gives the history and the vitals. A script replaces the storms, the incidents and the users."""
    (scratch := directory / "scratch").mkdir(parents=True)
    setup = script.setup if script else SMALL if small else Setup()
    with open_world(directory, setup, may_mount=may_mount, bug=bug) as world:
        # A planted bug may break other promises before its own.
        run = Soak(world, scratch, seed, () if keep_going else (BUGS[bug].promise,) if bug else PROMISES)
        with run.watched():
            if script:
                with _running(run.history, run.records.watch):
                    script.play(run)
            else:
                run.at_random(seconds)
    return run.history, run.vitals


class Soak:
    """The parts of a run. Breaking a promise among `endings` sets `abort`."""

    def __init__(self, world, scratch, seed, endings):
        self.world, self.scratch, self.rng = world, scratch, random.Random(f"{seed}/incidents")
        self.abort, self.vitals = threading.Event(), Vitals(world.instances[world.survivor])
        history = self.history = History(on_broken=lambda promise: promise in endings and self.abort.set())
        self.traffic, self.shelves = Traffic(world.rig, history, seed), Shelves(world, history, scratch)
        self.records, self.logs = Records(world.rig, history, self.shelves), Logs(world, history)
        self.metadata = Metadata(world.rig, history)
        self.users = Users(world, history, self.shelves, seed)
        self.protection = Protection(world, history, self.shelves)
        self.restores = Restores(world, history, self.traffic, self.shelves, self.users.chores, scratch, seed)
        self.calm = Calm(
            world, history, self.traffic, self.shelves, self.records, self.users, self.protection, self.abort
        )
        self._weather = Weather(world, history, seed)
        disk = "a tmpfs that fills" if world.disks["n1"].mounted else "a file size limit"
        history.say(f"seed {seed}; a full disk is {disk}; {world.survivor} is never killed")

    @contextlib.contextmanager
    def watched(self):
        """With the traffic running, and the stores, the logs and the status under watch."""
        history, traffic = self.history, self.traffic
        watchers = (self.shelves.watch, self.metadata.watch, self.logs.watch)
        with (
            _running(history, lambda stop: self.restores.follow(stop, self.abort)),
            _running(history, *watchers, traffic.write_to_etcd, traffic.write_to_kubernetes),
            _running(history, *map(self.protection.watcher, NODES)),
            _failing_the_soak(history),
        ):
            yield
        self.restores.judge_answers()

    def at_random(self, seconds):
        """No storm reaches past `seconds`. Then come the incidents that were not met, and the last checks."""
        users = (self.users.keep_house, *map(self.users.saver, range(2)))
        with _running(self.history, partial(self.vitals.watch, seconds), self.records.watch, *users):
            self.calm.prove_key()
            self._check_in_calm()
            for step in self._steps(time.monotonic() + seconds):
                if self.abort.is_set():
                    break
                step(self)
                self._check_in_calm()
            self.calm.wait_for_background_work()
        if not self.abort.is_set():
            self.calm.rebuild_catalog()
        self.vitals.judge(self.history)

    def _steps(self, end):
        def storm(_):
            self.users.saving.set()
            self._weather.storm(min(end - time.monotonic(), STORM_SECONDS), self.abort)
            self.users.saving.clear()

        unmet = list(IN_EVERY_RUN)
        for step in itertools.cycle(step for incident in INCIDENTS for step in (storm, incident)):
            if time.monotonic() >= end:
                break
            unmet = [incident for incident in unmet if incident is not step]
            yield step
        if unmet:
            yield lambda _: self._in_a_row(unmet)

    def _in_a_row(self, incidents):
        """With no calm between them, to keep a short run short. Each needs a round of the present era."""
        for incident in incidents:
            self.calm.wait_for_ticks(1, max(self.history.era_starts, default=0))
            if not self.abort.is_set():
                incident(self)

    def _check_in_calm(self):
        if not self.abort.is_set():
            self.calm.check()
        if not self.abort.is_set():
            quiet_since = time.time()
            for node in NODES[:1] if self.history.faults else NODES:
                self.users.save(node)
            self.restores.judge_answers()
            self.restores.judge_latest()
            self.restores.judge_journal(self.calm.windows)
            self.logs.require_no_error(quiet_since)
            self.history.say("the calm has been checked")


@contextlib.contextmanager
def _failing_the_soak(history):
    try:
        yield
    except Exception:
        history.require(False, "soak", traceback.format_exc())


@contextlib.contextmanager
def _running(history, *jobs):
    """Each job in a thread, until the block ends. One that crashes fails the soak."""
    stop = threading.Event()

    def guarded(job):
        with _failing_the_soak(history):
            job(stop)

    threads = [threading.Thread(target=guarded, args=[job], daemon=True) for job in jobs]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
    for thread in threads:
        thread.join()


def summary(history, vitals):
    kinds = Counter(fault.kind for fault in history.faults)
    lines = [f"{len(history.faults)} faults in {(time.time() - history.began) / 60:.1f} minutes:"]
    lines += [f"{count:7}  {kind}" for kind, count in kinds.most_common()]
    lines += ["Checked:", *(f"{count:7}  {what}" for what, count in sorted(history.counts.items()))]
    if quarters := vitals.quarters():
        lines += ["The instance that was never killed, in each quarter of the run:"]
        lines += [f"{''.join(f'{v:7.0f}' for v in values)}  {name}" for name, values in quarters.items()]
    else:
        lines += [f"Growth is not judged with less than {LEAST_MINUTES} minutes of faults."]
    lines += [f"BROKEN {promise} ({PROMISES[promise]}): {finding}" for promise, finding in history.broken]
    return "\n".join(lines if history.broken else [*lines, "No promise was broken."])
