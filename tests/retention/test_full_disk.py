"""A full disk heals by what retention would remove anyway."""

import pytest

from tests.support.metrics import scheduled_rounds
from tests.support.services import EVERY_SECOND, ask, coordinator_on, local_copies, run_ticks, sidecars
from tests.support.small_disk import SmallDisk
from tests.support.waiting import wait_until

pytestmark = pytest.mark.endurance


def used(instance):
    return sum(path.stat().st_size for path in instance.settings["etcd-snapshot-dir"].iterdir())


def test_saving_resumes_when_quorum_returns_to_a_disk_that_copies_without_it_have_filled(
    make_etcd, minio, tmp_path
):
    etcd = make_etcd(size=2, tls=False)
    s3 = minio.settings(minio.create_bucket())
    instance = coordinator_on(etcd, tmp_path, s3, etcd_snapshot_retention=9)
    disk = SmallDisk(instance, tmp_path)
    run_ticks(instance, 1)
    good = set(local_copies(instance))

    etcd["n2"].kill()
    instance.settings["etcd-snapshot-schedule-cron"] = EVERY_SECOND
    with instance:
        wait_until(lambda: len(local_copies(instance)) >= len(good) + 3, "copies without quorum", timeout=120)
        disk.resize(used(instance) / 0.9)  # Full, to the reserve.
        etcd.start()
        wait_until(lambda: scheduled_rounds(instance, "ok"), "a good round", timeout=60)
        stored = sidecars(instance)
    assert good <= set(local_copies(instance))
    new = {store for (store, name), s in stored.items() if name not in good and s["quorum"] == "true"}
    assert new == {"local", "s3"}


@pytest.mark.parametrize("rounds", [2, 1])
def test_a_disk_with_room_for_just_the_kept_rounds_goes_on_but_never_loses_its_last_one(
    tmp_path, rounds, lone_etcd
):
    instance = coordinator_on(lone_etcd, tmp_path, etcd_snapshot_retention=rounds)
    disk = SmallDisk(instance, tmp_path)
    run_ticks(instance, rounds)
    before = local_copies(instance)
    disk.resize(used(instance) * 1.2 / 0.9)

    # A save on request displaces no scheduled round, so it gets no room from them.
    assert "not enough space" in ask(instance, "save", code=1)["snapshots"][0]["error"]
    assert local_copies(instance) == before

    instance.settings["etcd-snapshot-schedule-cron"] = EVERY_SECOND
    with instance:
        status = "ok" if rounds > 1 else "failed"
        wait_until(lambda: scheduled_rounds(instance, status) >= 3, status)
        instance.stop()
    assert len(local_copies(instance)) == rounds
    assert (local_copies(instance) == before) == (rounds == 1)


def test_a_save_leaves_the_kubelets_eviction_threshold_free(tmp_path, lone_etcd):
    instance = coordinator_on(lone_etcd, tmp_path)
    disk = SmallDisk(instance, tmp_path)
    ask(instance, "save")
    disk.resize(2 * used(instance) / 0.92)  # A second copy would leave 8%.
    assert "disk-reserve" in ask(instance, "save", code=1)["snapshots"][0]["error"]
    ask(instance, "save", "--disk-reserve", "5")
