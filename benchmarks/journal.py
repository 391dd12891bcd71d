"""Recording writes at full speed and applying them, against replaying them through etcd."""

import json
import random
import statistics
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from aetcd import rpc

from benchmarks.data import grow_to
from benchmarks.measure import MB, Case, InvalidRunError, Options, interleaved, peak_megabytes, say
from benchmarks.report import Figure, Report, times_table
from coordinator.rig.etcd import LoopbackEtcd, restored
from coordinator.rig.instance import Instance
from coordinator.rig.process import wait_until
from coordinator.rig.s3 import Minio

REVISIONS_PER_300_MB = 200_000
SAMPLE = 3000
IN_FLIGHT = 256
INTERVAL = 1


def puts(count: int) -> Iterator[rpc.PutRequest]:
    """The size of a node's Lease, which is what a cluster writes most."""
    rng = random.Random(1)
    for _ in range(count):
        yield rpc.PutRequest(
            key=b"/bench/leases/%d" % rng.randrange(5000), value=rng.randbytes(100) + bytes(400)
        )


def stored_revision(instance: Instance) -> int:
    windows = instance.get("/v1/snapshots").json().get("journal", {}).get("windows")
    return windows[-1]["last_revision"] if windows else 0


def write_at_full_speed(etcd: LoopbackEtcd, instance: Instance, count: int) -> tuple[int, float, list[float]]:
    """The last revision, the writes a second, and the journal's lag at points along the way."""
    lags, waiting, started = [], deque(), time.perf_counter()
    with etcd.channel() as channel:
        put = rpc.KVStub(channel).Put
        for number, request in enumerate(puts(count), 1):
            waiting.append(put.future(request, timeout=60))
            if len(waiting) > IN_FLIGHT:
                waiting.popleft().result()
            if number % (count // 20) == 0:
                lines = instance.get("/metrics").text.splitlines()
                lags += [
                    float(line.split()[1])
                    for line in lines
                    if line.startswith("coordinator_journal_lag_seconds ")
                ]
        last = max(future.result().header.revision for future in waiting)
    return last, count / (time.perf_counter() - started), lags


def hash_at(etcd: LoopbackEtcd, revision: int) -> int:
    with etcd.channel() as channel:
        return rpc.MaintenanceStub(channel).HashKV(rpc.HashKVRequest(revision=revision), timeout=300).hash


def run(options: Options, directory: Path) -> Report:
    count, target = REVISIONS_PER_300_MB * options.megabytes // 300, directory / "restored.db"
    with Minio.on_loopback(directory / "minio") as minio, LoopbackEtcd(directory / "etcd", size=1) as etcd:
        size = grow_to(etcd, options.megabytes)
        settings = {
            **etcd.settings(),
            **minio.settings(minio.create_bucket()),
            "cluster-config": "off",
            "etcd-snapshot-dir": directory / "node" / "snapshots",
            "etcd-snapshot-schedule-cron": "off",
            "drill-schedule-cron": "off",
            "journal": True,
            "journal-interval": f"{INTERVAL}s",
        }
        with Instance(directory / "service", settings) as instance:
            wait_until(lambda: stored_revision(instance), "the journal's base", 300)
            say(f"writing {count} revisions")
            last, rate, lags = write_at_full_speed(etcd, instance, count)
            wait_until(lambda: stored_revision(instance) >= last, "the journal to catch up", 300)
            peak = peak_megabytes(instance.pid)
            instance.stop()
        expected, checked = hash_at(etcd, last), []

        def apply() -> dict:
            done = instance.run(
                "restore", "--at-revision", str(last), "--no-bump", "--to", target, "-o", "json"
            )
            if done.returncode:
                raise InvalidRunError(f"the restore failed: {done.stderr}")
            return json.loads(done.stdout)

        def check(written: dict) -> None:
            if written["revision"] != last:
                raise InvalidRunError(f"the restore is at revision {written['revision']}, not {last}")
            if not checked:
                with restored(target) as copy:
                    checked.append(hash_at(copy, last))
                if checked != [expected]:
                    raise InvalidRunError("the restored HashKV differs from the live member's")
            target.unlink()

        def replay() -> None:
            with etcd.channel() as channel:
                transact = rpc.KVStub(channel).Txn
                for request in puts(SAMPLE):
                    transact(rpc.TxnRequest(success=[rpc.RequestOp(request_put=request)]), timeout=60)

        cases = [
            Case(f"Restore through {count} revisions", apply, check),
            Case(f"Replay of {SAMPLE} revisions", replay, bool),
        ]
        timings = interleaved(cases, options.runs)
    ours, sample = (timings[case.name].median for case in cases)
    return Report(
        f"a database of {size / MB:.0f} MB, medians of {options.runs} interleaved runs",
        [times_table(timings)],
        [
            Figure("Applying: speed against replaying", sample * count / SAMPLE / ours, at_least=30),
            Figure("The fastest writer", rate, "revisions/s"),
            Figure("Greatest lag meanwhile", max(lags), "s", at_most=3 * INTERVAL),
            Figure("Median lag meanwhile", statistics.median(lags), "s"),
            Figure("Peak memory of the service", peak, "MB"),
        ],
    )
