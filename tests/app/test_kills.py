"""SIGKILL at every step, then one restart that must repair what all of them left."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.catalog import ready_records, stored
from tests.support.faults import assert_whole, contents, healed, pending, uploads
from tests.support.services import coordinator_with, save
from tests.support.waiting import async_wait_until

pytestmark = [pytest.mark.endurance, pytest.mark.timeout(600), pytest.mark.usefixtures("small_parts")]


@pytest.fixture
def run(tmp_path):
    with subprocess.Popen(
        [sys.executable, "-m", "tests.app.killer"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "TMPDIR": str(tmp_path)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as killer:

        def run(action, settings, prefix, fatal=None):
            job = {"action": action, "settings": settings, "prefix": prefix, "fatal": fatal}
            print(json.dumps(job, default=str), file=killer.stdin, flush=True)
            code, steps = json.loads(killer.stdout.readline())
            assert code == (-signal.SIGKILL if fatal else 0), (fatal, steps)
            return steps

        yield run


def worth_a_kill(step):
    """Choose where to kill. A kill before a request leaves the same as one after the previous request."""
    # The number of writes to the spool and to the ConfigMap varies from run to run.
    if step.startswith("posix_fadvise") or ("after" in step and "configmaps" in step):
        return step.endswith(" #1")
    return not step.startswith("before") or "object" in step


@pytest.mark.parametrize("large", [False, True], ids=["plain", "zipped-multipart"])
async def test_a_save_killed_at_any_step_leaves_nothing_wrong(rig, run, request, large):
    etcd = request.getfixturevalue("large_etcd").settings() if large else {}
    settings = rig.settings("n1", etcd, etcd_snapshot_compress=large)
    async with coordinator_with(settings) as coordinator:  # The first save also makes the CRD and the map.
        await save(coordinator, nodes=["n1"])
    steps = list(filter(worth_a_kill, run("save", settings, "whole")))
    assert {"link #2", "after PUT .metadata #1", "after POST etcdsnapshotfiles #2"} <= set(steps)
    if large:
        steps = [step for step in steps if any(word in step for word in ("object", ".metadata", "fadvise"))]
        assert "after POST object uploadId #1" in steps

    for number, step in enumerate(steps):
        run("save", settings, f"killed{number}", step)

    assert_whole(rig)
    before = stored(rig)
    assert {record["spec"]["location"] for record in ready_records(rig)} <= before.keys()
    assert pending(rig)
    assert not large or uploads(rig)

    rig.serve("n1", etcd)
    await async_wait_until(lambda: not list(rig.scratch.rglob(".coordinator-tmp-*")), "the sweep")
    await healed(rig)
    assert before.items() <= stored(rig).items()
    (local, _), (s3, _) = contents(rig)
    assert local.items() <= s3.items()


async def test_a_prune_killed_at_any_step_leaves_nothing_wrong(rig, run):
    settings = rig.settings(etcd_snapshot_retention=1)

    async def save_twice(prefixes):
        """Gives the locations that must stay."""
        async with coordinator_with(settings) as coordinator:
            for _ in range(2):
                saves = (save(coordinator, name=prefix, nodes=["n1"]) for prefix in prefixes)
                rounds = await asyncio.gather(*saves)
        return {copy.location for round_ in rounds for copy in round_.snapshots}

    kept = await save_twice(["whole"])
    steps = list(filter(worth_a_kill, run("prune", settings, "whole")))
    assert {"unlink #2", "after DELETE object #1", "after DELETE etcdsnapshotfiles #2"} <= set(steps)
    prefixes = [f"killed{number}" for number in range(len(steps))]
    kept |= await save_twice(prefixes)

    for prefix, step in zip(prefixes, steps, strict=True):
        run("prune", settings, prefix, step)

    assert_whole(rig)
    assert any(sidecars.keys() - copies.keys() for copies, sidecars in contents(rig))
    before = stored(rig)
    assert kept <= before.keys()
    rig.serve()
    await healed(rig)
    assert stored(rig) == before
