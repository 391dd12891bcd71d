"""Fragments and fills etcd, and reads what a defragmentation has done to it."""

import itertools
import os
import threading
import time

import grpc
from aetcd import rpc

from coordinator.defrag.models import DefragRequest
from tests.support.waiting import wait_until

SECONDS = 60
PIECE = 1 << 18
QUOTA = 4 << 20
# etcd holds the size at its last commit against the quota. Without commits, `fill` gets beyond it.
SMALL = [f"--quota-backend-bytes={QUOTA}", "--backend-batch-interval=1h"]


def status(etcd, node="n1"):
    with etcd.channel(node) as channel:
        return rpc.MaintenanceStub(channel).Status(rpc.StatusRequest(), timeout=SECONDS)


def sizes(etcd):
    return {member.node: status(etcd, member.node).dbSize for member in etcd.members}


def leader(etcd):
    states = {member.node: status(etcd, member.node) for member in etcd.members}
    return next(node for node, state in states.items() if state.leader == state.header.member_id)


def put(etcd, key=b"/probe", value=b"1"):
    with etcd.channel() as channel:
        return rpc.KVStub(channel).Put(rpc.PutRequest(key=key, value=value), timeout=SECONDS).header.revision


def takes_writes(etcd):
    try:
        return bool(put(etcd))
    except grpc.RpcError as error:
        assert "space exceeded" in error.details()
        return False


def fragment(etcd, megabytes=3):
    """Leave so much free space in every member's file, and wait until each of them reports it."""
    with etcd.channel() as channel:
        stub = rpc.KVStub(channel)
        for _ in range(4 * megabytes):
            stub.Put(rpc.PutRequest(key=b"/churn", value=os.urandom(PIECE)), timeout=SECONDS)
        stub.Compact(rpc.CompactionRequest(revision=put(etcd, b"/churn"), physical=True), timeout=SECONDS)

    def is_reported():
        put(etcd)  # etcd counts its free pages only when it commits.
        states = [status(etcd, member.node) for member in etcd.members]
        return all(state.dbSize - state.dbSizeInUse > megabytes * 0.6 * 2**20 for state in states)

    wait_until(is_reported, "the free space")


def fill(etcd, *, live=False):
    """Bring an etcd with the arguments `SMALL` to NOSPACE: by one key's history or, with `live`, by keys."""
    for number in range(QUOTA // PIECE + 2):
        put(etcd, b"/filler/%d" % (number * live), os.urandom(PIECE))
    for member in etcd.members:
        with etcd.channel(member.node) as channel:  # A snapshot makes etcd commit.
            list(rpc.MaintenanceStub(channel).Snapshot(rpc.SnapshotRequest(), timeout=SECONDS))
    wait_until(lambda: not takes_writes(etcd) and status(etcd).errors, "the alarm")


async def defrag(coordinator, **request):
    """Run a defragmentation to its end, and return its result."""
    run = await coordinator.defrag.start_defrag(DefragRequest(**request))
    return await coordinator.defrag.get_defrag(run.id, SECONDS) if run.status == "running" else run


def actions(run):
    return [step.action for step in run.members]


class Traffic:
    """During a `with` block, writes new keys through every member, and notes which were acknowledged."""

    def __init__(self, etcd):
        self.acknowledged, self.errors = {}, []
        self.times = {member.node: [] for member in etcd.members}
        self._etcd, self._stop = etcd, threading.Event()
        self._threads = [threading.Thread(target=self._write, args=[node]) for node in self.times]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def longest_pause(self, node=None):
        """Return the longest time between two acknowledgements, from one member or from any."""
        times = self.times[node] if node else sorted(itertools.chain(*self.times.values()))
        return max(later - earlier for earlier, later in itertools.pairwise(times))

    def _write(self, node):
        with self._etcd.channel(node) as channel:
            for number in itertools.count():
                key, value = f"/traffic/{node}/{number}".encode(), os.urandom(32)
                try:
                    rpc.KVStub(channel).Put(rpc.PutRequest(key=key, value=value), timeout=SECONDS)
                except grpc.RpcError as error:
                    self.errors.append(error.details())
                else:
                    self.acknowledged[key] = value
                    self.times[node].append(time.monotonic())
                if self._stop.wait(0.01):
                    return
