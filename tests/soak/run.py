"""One soak: storms and calms in turn, while the traffic, the users and the watchers go on."""

import contextlib
import threading
import time
import traceback
from collections import Counter

from tests.soak.bugs import BUGS
from tests.soak.calm import Calm
from tests.soak.faults import Weather
from tests.soak.history import PROMISES, History
from tests.soak.logs import Logs
from tests.soak.records import Records
from tests.soak.restores import Restores
from tests.soak.shelves import Shelves
from tests.soak.traffic import Traffic
from tests.soak.users import Users
from tests.soak.vitals import LEAST_MINUTES, Vitals
from tests.soak.world import NODES, open_world

STORM_SECONDS = 45


def soak(directory, seconds, seed, *, may_mount, bug=None, keep_going=False):
    """Gives the history and the vitals. No storm reaches past `seconds`; the last checks come after."""
    (scratch := directory / "scratch").mkdir(parents=True)
    with open_world(directory, may_mount=may_mount, bug=bug) as world:
        abort, vitals = threading.Event(), Vitals(world.instances[world.survivor])
        # A planted bug may break other promises before its own.
        endings = () if keep_going else (BUGS[bug][1],) if bug else PROMISES
        history = History(on_broken=lambda promise: promise in endings and abort.set())
        disk = "a tmpfs that fills" if world.disks["n1"].mounted else "a file size limit"
        history.say(f"seed {seed}; a full disk is {disk}; {world.survivor} is never killed")
        traffic, shelves = Traffic(world.rig, seed), Shelves(world.rig, history, scratch)
        records, logs = Records(world.rig, history, shelves), Logs(world, history)
        users = Users(world, history, shelves, seed)
        restores = Restores(world, history, traffic, scratch, seed)
        calm = Calm(world, history, traffic, shelves, records, users, abort)
        weather = Weather(world, history, seed)

        def check_in_calm():
            calm.check()
            if not abort.is_set():
                quiet_since = time.time()
                for node in NODES[:1] if history.faults else NODES:
                    users.save(node)
                restores.judge_answers(shelves)
                restores.judge_journal(calm.windows)
                logs.require_no_error(quiet_since)
                history.say("the calm has been checked")

        with (
            _running(history, lambda stop: restores.follow(stop, abort, shelves.to_restore)),
            _running(history, shelves.watch, logs.watch, traffic.write_to_etcd, traffic.write_to_kubernetes),
        ):
            with _running(
                history, vitals.watch, records.watch, users.keep_house, *map(users.saver, range(2))
            ):
                check_in_calm()
                end = time.monotonic() + seconds
                while (left := end - time.monotonic()) > 0 and not abort.is_set():
                    weather.storm(min(left, STORM_SECONDS), abort)
                    check_in_calm()
                calm.wait_for_drills()
            if not abort.is_set():
                calm.rebuild_catalog()
        restores.judge_answers(shelves)
        history.count("writes acknowledged", len(traffic.revisions))
        vitals.judge(history)
    return history, vitals


@contextlib.contextmanager
def _running(history, *jobs):
    """Each job in a thread, until the block ends. One that crashes fails the soak."""
    stop = threading.Event()

    def guarded(job):
        try:
            job(stop)
        except Exception:
            history.require(False, "soak", traceback.format_exc())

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
        lines += [f"Growth is not judged in a run of less than {LEAST_MINUTES} minutes."]
    lines += [f"BROKEN {promise} ({PROMISES[promise]}): {finding}" for promise, finding in history.broken]
    return "\n".join(lines if history.broken else [*lines, "No promise was broken."])
