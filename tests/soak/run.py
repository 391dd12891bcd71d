"""One soak: bursts of faults, incidents and quiet periods in turn, under traffic and under watch."""

import contextlib
import itertools
import random
import threading
import time
import traceback
from collections import Counter
from functools import partial

from tests.soak.bugs import BUGS
from tests.soak.checker import PROMISES, Checker
from tests.soak.faults import RandomFaults
from tests.soak.incidents import IN_EVERY_RUN, INCIDENTS
from tests.soak.logs import Logs
from tests.soak.metadata import Metadata
from tests.soak.protection import Protection
from tests.soak.quiet_period import QuietPeriod
from tests.soak.records import Records
from tests.soak.resource_usage import LEAST_MINUTES, ResourceUsage
from tests.soak.restores import Restores
from tests.soak.stores import StoreWatcher
from tests.soak.traffic import Traffic
from tests.soak.users import Users
from tests.soak.world import NODES, SMALL, Setup, open_world

BURST_SECONDS = 45


def soak(directory, seconds, seed, *, may_mount, small=False, script=None, bug=None, keep_going=False):
    """Run a soak, and return its checker and resource usage.

    A script replaces the random faults, the incidents and the users.
    """
    (scratch := directory / "scratch").mkdir(parents=True)
    setup = script.setup if script else SMALL if small else Setup()
    with open_world(directory, setup, may_mount=may_mount, bug=bug) as world:
        # A planted bug may break other promises before its own.
        run = Soak(world, scratch, seed, () if keep_going else (BUGS[bug].promise,) if bug else PROMISES)
        with run.watched():
            if script:
                with _running(run.checker, run.records.watch):
                    script.play(run)
            else:
                run.at_random(seconds)
    return run.checker, run.usage


class Soak:
    """The parts of a run. Breaking a promise among `endings` sets `abort`."""

    def __init__(self, world, scratch, seed, endings):
        self.world, self.scratch, self.rng = world, scratch, random.Random(f"{seed}/incidents")
        self.abort, self.usage = threading.Event(), ResourceUsage(world.instances[world.survivor])
        checker = self.checker = Checker(on_broken=lambda promise: promise in endings and self.abort.set())
        self.traffic, self.stores = Traffic(world.rig, checker, seed), StoreWatcher(world, checker, scratch)
        self.records, self.logs = Records(world.rig, checker, self.stores), Logs(world, checker)
        self.metadata = Metadata(world.rig, checker)
        self.users = Users(world, checker, self.stores, seed)
        self.protection = Protection(world, checker, self.stores)
        self.restores = Restores(
            world, checker, self.traffic, self.stores, self.users.removal_lock, scratch, seed
        )
        self.quiet = QuietPeriod(
            world, checker, self.traffic, self.stores, self.records, self.users, self.protection, self.abort
        )
        self._random_faults = RandomFaults(world, checker, seed)
        disk = "a tmpfs that fills" if world.disks["n1"].mounted else "a file size limit"
        checker.say(f"seed {seed}; a full disk is {disk}; {world.survivor} is never killed")

    @contextlib.contextmanager
    def watched(self):
        """With the traffic running, and the stores, the logs and the status under watch."""
        checker, traffic = self.checker, self.traffic
        watchers = (self.stores.watch, self.metadata.watch, self.logs.watch)
        with (
            _running(checker, lambda stop: self.restores.follow(stop, self.abort)),
            _running(checker, *watchers, traffic.write_to_etcd, traffic.write_to_kubernetes),
            _running(checker, *map(self.protection.watcher, NODES)),
            _failing_the_soak(checker),
        ):
            yield
        self.restores.judge_answers()

    def at_random(self, seconds):
        """Inject faults for `seconds`, then play the incidents that were not met, and check once more."""
        users = (self.users.manage_copies, *map(self.users.saver, range(2)))
        with _running(self.checker, partial(self.usage.watch, seconds), self.records.watch, *users):
            self.quiet.prove_key()
            self._check_quiet_period()
            for step in self._steps(time.monotonic() + seconds):
                if self.abort.is_set():
                    break
                step(self)
                self._check_quiet_period()
            self.quiet.wait_for_background_work()
        if not self.abort.is_set():
            self.quiet.rebuild_catalog()
        self.usage.judge(self.checker)

    def _steps(self, end):
        def burst(_):
            self.users.saving.set()
            self._random_faults.burst(min(end - time.monotonic(), BURST_SECONDS), self.abort)
            self.users.saving.clear()

        unmet = list(IN_EVERY_RUN)
        for step in itertools.cycle(step for incident in INCIDENTS for step in (burst, incident)):
            if time.monotonic() >= end:
                break
            unmet = [incident for incident in unmet if incident is not step]
            yield step
        if unmet:
            yield lambda _: self._in_a_row(unmet)

    def _in_a_row(self, incidents):
        """Play incidents with no quiet period between them, to keep a short run short.

        Each needs a round of the present era.
        """
        for incident in incidents:
            self.quiet.wait_for_ticks(1, max(self.checker.era_starts, default=0))
            if not self.abort.is_set():
                incident(self)

    def _check_quiet_period(self):
        if not self.abort.is_set():
            self.quiet.check()
        if not self.abort.is_set():
            quiet_since = time.time()
            for node in NODES[:1] if self.checker.faults else NODES:
                self.users.save(node)
            self.restores.judge_answers()
            self.restores.judge_latest()
            self.restores.judge_journal(self.quiet.windows)
            self.logs.require_no_error(quiet_since)
            self.checker.say("the quiet period has been checked")


@contextlib.contextmanager
def _failing_the_soak(checker):
    try:
        yield
    except Exception:
        checker.require(False, "soak", traceback.format_exc())


@contextlib.contextmanager
def _running(checker, *jobs):
    """Each job in a thread, until the block ends. One that crashes fails the soak."""
    stop = threading.Event()

    def guarded(job):
        with _failing_the_soak(checker):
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


def summary(checker, usage):
    kinds = Counter(fault.kind for fault in checker.faults)
    lines = [f"{len(checker.faults)} faults in {(time.time() - checker.began) / 60:.1f} minutes:"]
    lines += [f"{count:7}  {kind}" for kind, count in kinds.most_common()]
    lines += ["Checked:", *(f"{count:7}  {what}" for what, count in sorted(checker.counts.items()))]
    if quarters := usage.quarters():
        lines += ["The instance that was never killed, in each quarter of the run:"]
        lines += [f"{''.join(f'{v:7.0f}' for v in values)}  {name}" for name, values in quarters.items()]
    else:
        lines += [f"Growth is not judged with less than {LEAST_MINUTES} minutes of faults."]
    lines += [f"BROKEN {promise} ({PROMISES[promise]}): {finding}" for promise, finding in checker.broken]
    return "\n".join(lines if checker.broken else [*lines, "No promise was broken."])
