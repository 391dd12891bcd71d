"""k3s and the coordinator write to one catalog without undoing each other's work."""

from datetime import timedelta

import pytest

from tests.support.catalog import assert_agreement, failure_records
from tests.support.inprocess import save
from tests.support.interleaving import RecordWatch, reconcile, versions


@pytest.mark.endurance
async def test_neither_k3s_nor_the_coordinator_undoes_the_others_writes(rig, k3s, start):
    k3s.s3_grace = timedelta(0)  # As if every record were old.
    n1, n2 = await start("n1", token="secret"), await start("n2", etcd_snapshot_compress=True)
    off_node, refused = await start("cp1"), await start("n3", etcd_s3_secret_key="wrong-secret")

    def k3s_turn():
        k3s.control()
        for node in ("n1", "n2", "n3"):
            k3s.reconcile(node)
        k3s.control()
        k3s.full_pass()

    async def assert_peace():
        before = versions(rig)
        assert [await reconcile(each) for each in (n1, n2, off_node)] == [0, 0, 0]
        k3s_turn()
        assert versions(rig) == before

    with RecordWatch(rig) as watch:
        ours = (await save(n1, nodes=["n1"], name="Pre_Upgrade")).snapshots[0].name
        await save(n2, nodes=["n2"])
        await save(off_node, nodes=["n3"], name="off-node")
        await save(refused, nodes=["n3"], name="refused")
        k3s_turn()
        assert [method for method, _ in k3s.writes] == ["PATCH"] * 7  # Finalizers, and nothing else.
        await assert_peace()

        k3s.write_file("n1", "etcd-snapshot-n1-1700000000", {"spec": "<a&b> é"})
        k3s.upload("n1", "etcd-snapshot-n1-1700000000", {"spec": "<a&b> é"})
        k3s.upload("", "etcd-snapshot-n2-1700000000.zip", {"spec": "x"})
        k3s_turn()
        await assert_peace()
    assert not [kind for kind, record in watch.events if "deletionTimestamp" in record["metadata"]]
    assert_agreement(rig, 9)
    assert len(failure_records(rig)) == 1

    await n1.retention.delete(ours)
    (rig.snapshot_dir() / "etcd-snapshot-n1-1700000000").unlink()  # k3s's retention.
    k3s_turn()
    await assert_peace()
    assert_agreement(rig, 6)
