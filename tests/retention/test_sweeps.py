"""Outdated notes and the files of dead processes are swept away."""

import os
from datetime import timedelta

from coordinator.core.files import TEMPORARY_PREFIX, locked
from coordinator.core.times import now
from coordinator.repository.note_types import Deletion, Hold
from coordinator.repository.pending import Intents
from coordinator.repository.pending_records import Task
from coordinator.repository.storage import LocalStore
from coordinator.retention.sweep import sweep
from tests.support.faults import serving
from tests.support.waiting import async_wait_until


async def test_markers_go_after_seven_days_and_ended_holds_with_their_copy(tmp_path):
    store = LocalStore(tmp_path / "snapshots", "n1")
    for label, hours in {"young": 167, "old": 169}.items():
        await store.notes.put(label, Deletion(time=now() - timedelta(hours=hours)))
    holds = {"gone": now(), "present": now(), "running": now() + timedelta(hours=1), "endless": None}
    for prefix, until in holds.items():
        await store.notes.put(f"{prefix}-n1-1700000000", Hold(until=until))
    store.directory.mkdir()
    (store.directory / "present-n1-1700000000").write_bytes(b"a copy")
    await sweep(store)
    assert (await store.notes.all(Deletion)).keys() == {"young"}
    assert {label.partition("-")[0] for label in await store.notes.all(Hold)} == holds.keys() - {"gone"}


async def test_the_files_of_dead_processes_are_swept_at_start(tmp_path):
    state = tmp_path / "state"
    dead = [
        tmp_path / ".coordinator-spool" / "spool-dead",
        tmp_path / ".metadata" / f"{TEMPORARY_PREFIX}dead",
        state / "rounds" / f"{TEMPORARY_PREFIX}dead",
        state / "pending" / "1-dead.withdrawn",
        state / "pending" / "2-dead.json",
    ]
    foreign = [tmp_path / "snapshots" / "theirs.part", tmp_path / ".metadata" / "theirs-n1-1700000000"]
    for path in dead + foreign:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"{")
        os.utime(path, (0, 0))
    live = [path.with_name(path.name.replace("dead", "live")) for path in dead[:2]]
    intents, name = Intents(state), "on-demand-n1-1700000000"
    settings = {"etcd-snapshot-dir": tmp_path / "snapshots", "state-dir": state, "catalog": "off"}

    with locked(live[0]), locked(live[1]) as descriptor:
        os.write(descriptor, b"{")
        async with intents.begin(Task(round="r", names={"s3": [name]})) as intent:
            await intents.withdraw(name)
            async with serving({**settings, "etcd-snapshot-schedule-cron": "off"}):
                await async_wait_until(lambda: not any(path.exists() for path in dead), "the sweep")
            assert await intent.withdrawn()
    assert all(path.exists() for path in live + foreign)
