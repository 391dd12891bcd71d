"""Measures how a case slows others down: the latency of writes to etcd, and of health checks."""

import contextlib
import itertools
import math
import multiprocessing
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

from aetcd import rpc

from benchmarks.measure import InvalidRunError, Timing
from coordinator.datastores.etcd.channels import Credentials
from coordinator.rig import network
from coordinator.rig.certificates import Identity

PAUSE_SECONDS = 0.05

# Makes its connection, and gives the request to repeat.
Target = Callable[[], Callable[[], object]]


def health_check(url: str) -> Callable[[], object]:
    def ask() -> None:
        if (status := network.request("GET", f"{url}/healthz").status) != 200:
            raise InvalidRunError(f"/healthz answered {status}")

    return ask


def etcd_write(url: str, client: Identity) -> Callable[[], object]:
    put = rpc.KVStub(Credentials.load(client.ca, client.cert, client.key).blocking_channel(url)).Put
    numbers = itertools.count()
    return lambda: put(rpc.PutRequest(key=b"/probe/%d" % (next(numbers) % 100), value=bytes(256)), timeout=60)


class Samples:
    """The latencies that a probe has measured."""

    def __init__(self) -> None:
        self.spans: list[tuple[float, float]] = []

    def milliseconds(self, share: float, *timings: Timing) -> float:
        """That percentile of the requests that were due during those runs.

        A slow answer holds up the probe, so the requests that it missed meanwhile count with their waits.
        """
        runs = [span for timing in timings for span in timing.spans]
        waits = sorted(
            end - due
            for start, end in self.spans
            for due in (start + n * PAUSE_SECONDS for n in range(math.ceil((end - start) / PAUSE_SECONDS)))
            if any(since <= due < to for since, to in runs)
        )
        if not waits:
            raise InvalidRunError("a probe made no request during a case")
        return 1000 * waits[math.ceil(share * len(waits)) - 1]


@contextlib.contextmanager
def probing(target: Target) -> Iterator[Samples]:
    """The samples are there when the block has ended. Another process takes them, with its own GIL."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process, samples = context.Process(target=_probe, args=(target, theirs), daemon=True), Samples()
    process.start()
    theirs.close()
    try:
        ours.recv()
        yield samples
        ours.send("stop")
        samples.spans = ours.recv()
    except (EOFError, BrokenPipeError):
        raise InvalidRunError("a probe's request failed; its error is above") from None
    finally:
        process.kill()
        process.join()


def _probe(target: Target, parent: Connection) -> None:
    request, spans = target(), []
    request()
    parent.send("ready")
    while not parent.poll(PAUSE_SECONDS):
        start = time.monotonic()
        request()
        spans.append((start, time.monotonic()))
    parent.send(spans)
