"""The faults that the soak injects at random, in bursts."""

import contextlib
import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from coordinator.rig.kube import RECORDS
from coordinator.rig.process import RigError
from tests.soak.names import snapshot_in
from tests.soak.world import NODES, OUTAGES
from tests.support.fault_proxy import reads_snapshot

MEAN_PAUSE = 2.5
_LONG_SHARE, _LONG_SECONDS = 0.08, 35  # Longer than any of the product's timeouts.


@contextlib.contextmanager
def _killed(server):
    server.kill()
    yield
    for tries_left in (2, 1, 0):  # The API server gives up if etcd has no quorum when it starts.
        try:
            server.start()
            return
        except RigError:
            if not tries_left or server.name != "kube-apiserver":
                raise


@contextlib.contextmanager
def _frozen(server):
    server.freeze()
    yield
    server.thaw()


@contextlib.contextmanager
def hung(world, checker, node):
    with world.mounts[node].hung(), checker.obstacle("its directory hung", node):
        yield


def lie_once_per_object(proxy):
    """Flips a bit in the first read of each copy and each segment of the journal. A second read is true."""
    lied_about = set()

    def is_first_read(request):
        is_segment = request.method == "GET" and "/coordinator.journal." in request.path
        first = (is_segment or reads_snapshot(request)) and request.path not in lied_about
        if first:
            lied_about.add(request.path)
        return first

    return proxy.flip(is_first_read, offset=300)


@contextlib.contextmanager
def _in_s3(proxy, begin, obstacle):
    begin()
    with obstacle():
        yield
    proxy.clear()
    proxy.requests.clear()


@contextlib.contextmanager
def _records_deleted(rig, checker, rng):
    with contextlib.suppress(*OUTAGES):
        records = rig.kube.records()
        for record in rng.sample(records, min(5, len(records))):
            meta = record["metadata"]
            checker.records_deleted_by_hand.add(meta["uid"])
            checker.failures_deleted_by_hand.add(snapshot_in(record["spec"]["snapshotName"]))
            rig.kube.request("DELETE", f"{RECORDS}/{meta['name']}", {"preconditions": {"uid": meta["uid"]}})
    yield


def _fault_kinds(world, checker, rng):
    """Return, for each kind of fault and each of its targets, a context manager that injects it."""
    rig, s3 = world.rig, world.s3
    killable = [node for node in NODES if node != world.survivor]
    outages = {
        "S3 refuses connections": s3.refuse,
        "S3 answers 503": partial(s3.answer, 503, "SlowDown"),
        "S3 answers 403": partial(s3.answer, 403, "AccessDenied"),
        "S3 stalls": s3.stall,
    }
    degradations = {
        "S3 resets some requests": partial(s3.reset, lambda _: rng.random() < 0.5),
        "S3 loses some answers": partial(s3.reset, lambda _: rng.random() < 0.5, response=True),
        "S3 lies on a first read": partial(lie_once_per_object, s3),
        "S3 is slow": partial(s3.slow, 0.5, bytes_per_second=2 << 20),
    }
    out = partial(checker.obstacle, "S3 was out of reach")
    return {
        "instance killed": {f"instance {n}": partial(_killed, world.instances[n]) for n in killable},
        "instance frozen": {f"instance {n}": partial(_frozen, world.instances[n]) for n in NODES},
        "member killed": {f"member {n}": partial(_killed, rig.etcd[n]) for n in NODES},
        "member frozen": {f"member {n}": partial(_frozen, rig.etcd[n]) for n in NODES},
        "disk full": {f"disk {n}": partial(world.disks[n].full, world.instances[n]) for n in NODES},
        "directory hung": {f"directory {n}": partial(hung, world, checker, n) for n in NODES},
        "API server killed": {"api": partial(_killed, rig.kube)},
        "API server frozen": {"api": partial(_frozen, rig.kube)},
        "records deleted by hand": {"records": partial(_records_deleted, rig, checker, rng)},
        **{kind: {"s3": partial(_in_s3, s3, begin, out)} for kind, begin in outages.items()},
        **{kind: {"s3": partial(_in_s3, s3, b, contextlib.nullcontext)} for kind, b in degradations.items()},
    }


class RandomFaults:
    """Injects faults at random. Their kinds come in shuffled order, so a short run meets most of them."""

    def __init__(self, world, checker, seed):
        self._checker, self._rng = checker, random.Random(seed)
        self._fault_kinds = _fault_kinds(world, checker, random.Random(f"{seed}/details"))
        deck = [*self._fault_kinds, "instance killed", "instance killed", "member killed"]
        self._kinds = itertools.chain.from_iterable(
            self._rng.sample(deck, len(deck)) for _ in itertools.count()
        )

    def burst(self, seconds, stop):
        """Inject overlapping faults for `seconds`, one at a time for each target.

        Return when all have ended.
        """
        began, plan = time.monotonic(), list(self._plan(seconds))
        with ThreadPoolExecutor(len(plan) or 1) as pool:
            latest, running = {}, []
            for offset, kind, target, duration in plan:
                if stop.wait(max(0, began + offset - time.monotonic())):
                    break
                latest[target] = pool.submit(self._inject, kind, target, duration, latest.get(target), stop)
                running.append(latest[target])
        for fault in running:
            fault.result()

    def _plan(self, seconds):
        rng, offset, free_at = self._rng, 0, {}
        while (offset := offset + rng.expovariate(1 / MEAN_PAUSE)) < seconds:
            kind = next(self._kinds)
            target = rng.choice(list(self._fault_kinds[kind]))
            duration = _LONG_SECONDS if rng.random() < _LONG_SHARE else rng.uniform(0.5, 8)
            if (start := max(offset, free_at.get(target, 0))) < seconds:
                free_at[target] = min(start + duration, seconds + 2)
                yield offset, kind, target, free_at[target] - start

    def _inject(self, kind, target, duration, earlier, stop):
        if earlier:
            earlier.result()
        self._checker.say(f"{kind} ({target}) for {duration:.1f} s")
        with self._checker.fault(kind, target), self._fault_kinds[kind][target]():
            stop.wait(duration)
