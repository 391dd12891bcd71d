"""Where an upload is spooled when the snapshot directory is full. /dev/shm is the other file system."""

import os
from types import SimpleNamespace

import pytest

from coordinator.backup import space
from tests.support.inprocess import coordinator_with, save
from tests.support.restores import QUICK
from tests.support.services import coordinator_on


@pytest.fixture
def full_disk(tmp_path, monkeypatch):
    real, device = os.statvfs, tmp_path.stat().st_dev
    full = SimpleNamespace(f_frsize=1, f_blocks=1 << 30, f_bavail=0, f_bfree=0)
    return lambda: monkeypatch.setattr(
        os, "statvfs", lambda place: full if os.stat(place).st_dev == device else real(place)
    )


async def test_s3_gets_its_copy_only_by_way_of_a_file_system_with_room(
    make_etcd, minio, tmp_path, monkeypatch, full_disk
):
    etcd = make_etcd(size=1, tls=False, extra_args=QUICK)
    settings = coordinator_on(etcd, tmp_path, minio.settings(minio.create_bucket())).settings
    monkeypatch.setenv("TMPDIR", "/dev/shm")
    async with coordinator_with(settings) as coordinator:
        full_disk()
        errors = {copy.store: copy.error for copy in (await save(coordinator)).snapshots}
        assert "not enough space" in errors["local"] and not errors["s3"]

        monkeypatch.setattr(space, "spare_memory", lambda: 1000)
        errors = {copy.store: copy.error for copy in (await save(coordinator)).snapshots}
        assert "on the same file system" in errors["s3"] and "held in memory" in errors["s3"]
