"""Runs saves and prunes in forked processes that send themselves SIGKILL at a chosen step.

A step is the moment before a call that changes a file, or before or after a request that changes something.
Each line of input is one job. Each line of output gives its exit code and the steps that it reached.
"""

import asyncio
import gc
import json
import os
import signal
import sys
import threading
import traceback
from collections import Counter

import aiohttp
from yarl import URL

from coordinator.backends.s3 import upload
from coordinator.retention.models import PruneRequest
from tests.support.services import coordinator_with, save
from tests.support.stores import PART

FILE_CALLS = ("link", "unlink", "replace", "fsync", "fdatasync", "ftruncate", "posix_fadvise")
TARGETS = ("etcdsnapshotfiles", "configmaps", "events", ".metadata")


def watch_steps(fatal, report):
    seen, lock = Counter(), threading.Lock()

    def step(kind):
        with lock:
            seen[kind] += 1
            os.write(report, f"{kind} #{seen[kind]}\n".encode())
            if f"{kind} #{seen[kind]}" == fatal:
                os.kill(os.getpid(), signal.SIGKILL)

    def watched(name, call):
        return lambda *args, **options: (step(name), call(*args, **options))[1]

    for name in FILE_CALLS:
        setattr(os, name, watched(name, getattr(os, name)))
    send = aiohttp.ClientSession._request

    async def request(session, method, url, **options):
        if method in ("GET", "HEAD"):
            return await send(session, method, url, **options)
        address = URL(url)
        target = next((part for part in address.parts if part in TARGETS), None)
        kind = f"{method} {target or ' '.join(['object', *sorted(address.query)])}"
        step(f"before {kind}")
        response = await send(session, method, url, **options)
        step(f"after {kind}")
        return response

    aiohttp.ClientSession._request = request


async def work(job, report):
    async with coordinator_with(job["settings"]) as coordinator:
        watch_steps(job["fatal"], report)
        if job["action"] == "save":
            assert (await save(coordinator, name=job["prefix"], nodes=["n1"])).status == "ok"
        else:
            assert not (await coordinator.retention.prune(PruneRequest(name=job["prefix"]))).errors
        os._exit(0)


def main():
    upload.PART_SIZE = PART
    gc.disable()  # Or each child would spend its short life copying pages.
    for line in sys.stdin:
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            try:
                os.dup2(2, 1)
                signal.alarm(60)
                asyncio.run(work(json.loads(line), writer))
            finally:
                traceback.print_exc()
                os._exit(1)
        os.close(writer)
        with open(reader) as steps:
            reached = steps.read().splitlines()
        print(json.dumps([os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), reached]), flush=True)


if __name__ == "__main__":
    main()
