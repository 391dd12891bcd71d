"""What reads a snapshot or the journal must not keep it in memory."""

import asyncio
import json
import sys

import pytest

from coordinator.rig.instance import write_config
from coordinator.rig.process import run
from tests.support.drills import save_one

pytestmark = [pytest.mark.endurance, pytest.mark.timeout(600)]

KEY = b"/registry/secrets/shop/x"
VALUE, COUNT = bytes(100_000), 1200

MEASURED = """
import atexit, os
from benchmarks.measure import MB, peak_megabytes
atexit.register(lambda: print(round(peak_megabytes(os.getpid()) * MB)))
"""
COMMAND = "from coordinator.__main__ import run; run()"
# The part of undelete that needs no API server.
UNDELETE = """
import asyncio, json, sys
from coordinator.objects.selection import Selection
from coordinator.restore.config import RestoreConfig
from coordinator.objects.inspector import Inspector
from coordinator.repository.storage import open_storage
from tests.support.drills import loaded

async def main(settings):
    async with open_storage(settings, make_state=False) as storage:
        inspector = Inspector(settings, storage.stores, RestoreConfig.of(settings))
        secret = Selection.of("shop", ["secret/x"], need_names=True)
        assert await inspector.to_undelete(secret, None, await inspector.at_rest())

asyncio.run(main(loaded(json.loads(sys.argv[1]))))
"""


def peak_of(program, *arguments):
    return int(run([sys.executable, "-c", MEASURED + program, *arguments]).stdout.split()[-1])


def peaks(site):
    settings = site.settings("spare")
    config = write_config(site.directory / "spare.yaml", settings)
    commands = {
        "verify": ["verify", "latest", "--depth", "pages"],
        "restore": ["restore", "latest", "--to", site.new_file()],
        "restore a moment": ["restore", "--at-revision", str(site.live.revision()), "--to", site.new_file()],
        "objects": ["objects"],
        "history": ["history", "secret/x", "-n", "shop"],
    }
    found = {name: peak_of(COMMAND, *line, "--config", config) for name, line in commands.items()}
    return found | {"undelete": peak_of(UNDELETE, json.dumps(settings, default=str))}


def fill(site):
    for number in range(COUNT):
        site.live.put(b"/registry/configmaps/other/%d" % number, VALUE)


async def test_memory_does_not_grow_with_the_values_that_are_read(site):
    async with site.journaling(etcd_snapshot_compress=True) as coordinator:
        site.live.put(KEY, b"wanted")
        site.live.delete(KEY)
        await site.caught_up(coordinator)
        small = await asyncio.to_thread(peaks, site)

        await asyncio.to_thread(fill, site)
        await save_one(coordinator)
        await asyncio.to_thread(fill, site)  # As much again, so that a restore sheds the history.
        await site.caught_up(coordinator)
    grown = {name: peak - small[name] for name, peak in peaks(site).items()}
    assert {name: more for name, more in grown.items() if more > len(VALUE) * COUNT / 2} == {}
