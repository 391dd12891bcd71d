"""The catalog ends up equal to the stores after long concurrent work, and after a restore."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.catalog import (
    assert_agreement,
    complaints,
    failure_records,
    stored,
    views,
    wait_for_agreement,
)
from tests.support.interleaving import RecordWatch, metric
from tests.support.machines import give_uid
from tests.support.waiting import wait_until


@pytest.mark.endurance
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("rounds", "last"), [(40, 15), pytest.param(100, 30, marks=pytest.mark.exhaustive)])
def test_many_rounds_of_saving_pruning_and_reconciling_end_in_agreement(rig, make_etcd, rounds, last):
    """The last rounds run with no reconcile, so that no pass can cover for a wrong writer."""
    # The records would grow the API server's etcd to 20 MB, and copying that would take most of the time.
    etcd = make_etcd(tls=False)
    give_uid(etcd, rig.kube.call("GET", "/api/v1/namespaces/kube-system")["metadata"]["uid"])
    small = dict.fromkeys(rig.etcd.settings()) | etcd.settings()
    port, saved = etcd.subnet.port(), set()
    with RecordWatch(rig) as watch, ThreadPoolExecutor(15) as pool:
        instances = [
            rig.instance(
                member.node,
                small,
                scope="node",
                api_token="t" * 20,
                api_listen=f"{member.host}:{port}",
                etcd_snapshot_retention=4,
                etcd_snapshot_reconcile_interval="1s",
            ).start(wait=False)
            for member in etcd.members
        ]
        for instance in instances:
            instance.wait_ready()

        def round_(number):
            reply = instances[number % 3].post()
            assert (reply.status, reply.json()["status"]) == (201, "ok"), reply.text
            saved.update(copy["location"] for copy in reply.json()["snapshots"])
            if number % 5 == 4:
                reply = instances[(number + 1) % 3].post("/v1/prune", {})
                assert reply.status == 200, reply.text

        def last_passes():
            return [metric(instance, "last_reconcile") for instance in instances]

        list(pool.map(round_, range(rounds - last)))
        assert all(last_passes())
        for instance in instances:
            assert instance.stop() == 0
            instance.settings["etcd-snapshot-reconcile-interval"] = "1h"
            instance.start(wait=False)
        for instance in instances:
            instance.wait_ready()
        wait_until(lambda: all(last_passes()), "the reconciles at start")
        before = last_passes()
        list(pool.map(round_, range(rounds - last, rounds)))
        wait_until(
            lambda: not any(metric(each, "queue_depth") for each in instances), "the writers to settle"
        )
        assert_agreement(rig)
        assert last_passes() == before
        assert not [line for instance in instances for line in complaints(instance) if "[error" in line]
        rig.kill_instances()

    kept, histories = stored(rig), watch.histories()
    assert len(saved) == 6 * rounds
    # A prune can take the first copies of a round that is still being saved, so S3's rounds may lack some.
    on_disk = sum(location.startswith("file:") for location in kept)
    assert on_disk >= 3 * 4 and len(kept) - on_disk >= 4 and len(kept) < 200
    assert not failure_records(rig)
    assert {location: histories[location] for location in kept} == {location: ["ready"] for location in kept}
    assert {histories[location][-1] for location in histories.keys() - kept.keys()} == {"deleted"}


@pytest.mark.endurance
def test_a_catalog_rolled_back_by_a_restore_is_reported_and_heals(make_rig):
    rig = make_rig(size=1)
    instance = rig.serve(etcd_snapshot_reconcile_interval="1s")
    first, second, _ = (instance.post().json()["snapshots"][0] for _ in range(3))
    assert instance.request("DELETE", f"/v1/snapshots/{first['name']}").status == 200
    wait_for_agreement(rig, 4)
    differences, logged = metric(instance, "differences_total"), len(instance.log)

    instance.freeze()  # Only so that the damage can be seen before it is mended.
    rig.kube.kill()
    rig.etcd.restore(Path(second["location"].removeprefix("file://")))
    rig.kube.start()
    _, in_records, in_configmap = views(rig)
    assert in_records == in_configmap
    assert [location.rpartition("/")[2] for location, _ in in_records] == [first["name"]] * 2
    instance.thaw()

    wait_for_agreement(rig, 4)
    assert metric(instance, "differences_total") >= differences + 6
    assert "differences=" in instance.log[logged:]
