"""Saves and deletes on a full disk, and where an upload is spooled then.

The disk is simulated: mounting a small one takes rights that tests do not have everywhere. /dev/shm is the
other file system.
"""

import errno
import os
from datetime import timedelta
from types import SimpleNamespace

import pytest

from coordinator.backup import space
from coordinator.core.errors import PermanentError
from coordinator.core.times import now
from coordinator.repository.storage import LocalStore
from coordinator.rig.instance import Instance
from tests.support.catalog import assert_agreement, failure_records
from tests.support.faults import contents, pending, uploads
from tests.support.metrics import metric
from tests.support.services import coordinator_on, coordinator_with, save, serving
from tests.support.waiting import async_wait_until

pytestmark = pytest.mark.usefixtures("small_parts")

MIB = 1 << 20


@pytest.fixture
def disk(monkeypatch):
    """1,000 MiB, so `disk-reserve` is 100. What a spool holds is taken off `free`."""
    disk = SimpleNamespace(free=1000 * MIB, total=1000 * MIB)

    def status(descriptor):
        free = disk.free - (os.fstat(descriptor).st_size if isinstance(descriptor, int) else 0)
        return SimpleNamespace(f_frsize=1, f_blocks=disk.total, f_bavail=free)

    monkeypatch.setattr(os, "statvfs", status)
    return disk


def no_space(*args, **options):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("moment", ["before", "zip-outgrows-its-guess", "ENOSPC"])
async def test_a_save_that_does_not_fit_fails_cleanly(rig, large_etcd, disk, monkeypatch, moment):
    settings = rig.settings("n1", large_etcd.settings(), etcd_snapshot_compress=moment.startswith("zip"))
    async with coordinator_with(settings) as coordinator:
        await save(coordinator)
        before, write = contents(rig), os.write
        if moment == "ENOSPC":  # Past the first part, so that an upload has begun.
            monkeypatch.setattr(
                os,
                "write",
                lambda fd, data: (no_space if os.fstat(fd).st_size > 5 * MIB else write)(fd, data),
            )
        else:
            disk.free = 105 * MIB
        round_ = await save(coordinator)
        assert await coordinator.replicator.catch_up()

    assert round_.status == "failed"
    assert all("space" in copy.error for copy in round_.snapshots)
    assert (str(rig.snapshot_dir()) in round_.snapshots[0].error) == (not moment.startswith("zip"))
    assert (contents(rig), uploads(rig), pending(rig)) == (before, [], [])
    assert len(failure_records(rig)) == 2
    assert_agreement(rig, 2)


@pytest.mark.endurance
async def test_full_for_several_ticks_keeps_the_last_round_and_then_each_tick_runs_once(
    rig, large_etcd, disk
):
    settings = rig.settings("n1", large_etcd.settings(), s3=False, kube=False, etcd_snapshot_retention=1)
    async with coordinator_with(settings) as coordinator:
        for hours in (2, 1):
            name = coordinator.settings.etcd_snapshot_name
            await save(coordinator, name=name, tick=now() - timedelta(hours=hours))
    good = set(rig.snapshot_dir().iterdir())
    disk.free = 0

    async with serving({**settings, "etcd-snapshot-schedule-cron": "@every 1s"}) as coordinator:
        await async_wait_until(lambda: metric(coordinator, "snapshot_failures_total") >= 3)
        # Retention would have removed the older one anyway.
        assert len(good) == 2 and set(rig.snapshot_dir().iterdir()) == {max(good)}
        disk.free, freed = disk.total, now()
        await async_wait_until(lambda: good.isdisjoint(rig.snapshot_dir().iterdir()), "retention")
        saved = [entry.round for entry in coordinator.rounds.history.entries.values() if entry.round.protects]
        assert 1 <= len(saved) <= (now() - freed).total_seconds() + 2


async def test_a_full_disk_does_not_stop_the_delete_that_frees_it(rig, monkeypatch):
    async with coordinator_with(rig.settings()) as coordinator:
        name = (await save(coordinator, nodes=["n1"])).snapshots[0].name
        monkeypatch.setattr(os, "fdatasync", no_space)
        assert not (await coordinator.retention.delete(name)).errors
    assert_agreement(rig, 0)


async def test_saves_that_run_together_share_the_free_space(tmp_path, disk):
    store, budget = LocalStore(tmp_path, "n1"), space.SpaceBudget(tmp_path)
    async with store.open_spool() as one, store.open_spool() as other:
        async with budget.reserve(one, 500 * MIB, compressed=False, encrypted=False):
            with pytest.raises(PermanentError, match="500 MiB more are needed, and 450 MiB are free"):
                async with budget.reserve(other, 500 * MIB, compressed=False, encrypted=False):
                    pass
        async with budget.reserve(other, 950 * MIB, compressed=False, encrypted=False):
            disk.free = disk.total = 100_000 * MIB
            assert space.spare_bytes(other.descriptor) == (100_000 - 512) * MIB


def test_serve_starts_on_a_disk_that_takes_no_write(rig):
    class Limited(Instance):
        def command(self):
            return ["sh", "-c", 'ulimit -f 0 && exec "$@"', "sh", *super().command()]

    with Limited(rig.scratch / "limited", rig.settings("n1", kube=False)) as instance:
        assert instance.post().json()["status"] == "failed"


@pytest.fixture
def full_disk(tmp_path, monkeypatch):
    real, device = os.statvfs, tmp_path.stat().st_dev
    full = SimpleNamespace(f_frsize=1, f_blocks=1 << 30, f_bavail=0, f_bfree=0)
    return lambda: monkeypatch.setattr(
        os, "statvfs", lambda place: full if os.stat(place).st_dev == device else real(place)
    )


async def test_s3_gets_its_copy_only_by_way_of_a_file_system_with_room(
    minio, tmp_path, monkeypatch, full_disk, lone_etcd
):
    settings = coordinator_on(lone_etcd, tmp_path, minio.settings(minio.create_bucket())).settings
    monkeypatch.setenv("TMPDIR", "/dev/shm")
    async with coordinator_with(settings) as coordinator:
        full_disk()
        errors = {copy.store: copy.error for copy in (await save(coordinator)).snapshots}
        assert "not enough space" in errors["local"] and not errors["s3"]

        monkeypatch.setattr(space, "spare_memory", lambda: 1000)
        errors = {copy.store: copy.error for copy in (await save(coordinator)).snapshots}
        assert "on the same file system" in errors["s3"] and "held in memory" in errors["s3"]
