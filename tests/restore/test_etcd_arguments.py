"""An etcd-arg that k3s runs with stops neither a drill nor a rescue."""

import pytest
from structlog.testing import capture_logs

from coordinator.restore.config import RestoreConfig
from coordinator.restore.rescue import rescue
from coordinator.rig import binaries
from coordinator.rig.etcd import LoopbackEtcd
from tests.support.drills import verify

pytestmark = pytest.mark.etcd_versions


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Holds a stopped member with one key in n1/data, and its snapshot in saved.db."""
    directory = tmp_path_factory.mktemp("member")
    with LoopbackEtcd(directory, size=1, tls=False) as cluster:
        cluster.etcdctl("put", "k", "v")
        cluster.etcdctl("snapshot", "save", directory / "saved.db")
        cluster["n1"].stop()
    return directory


@pytest.mark.parametrize(
    ("argument", "second_start"),
    [
        # k3s pairs it with an election timeout of 5000. etcd's own 1000 would be too short for it.
        ("heartbeat-interval=500", False),
        # The cluster's etcd may know a value that the one on this machine does not.
        ("logger=of-another-version", True),
    ],
)
async def test_a_drill_and_a_rescue_work_with_it(directory, tmp_path, argument, second_start):
    etcd = str(binaries.find("etcd"))
    settings = {name: tmp_path / name for name in ("etcd-snapshot-dir", "state-dir", "drill-dir")}
    settings |= {"catalog": "off", "etcd-binary": etcd, "etcd-arg": argument}
    with capture_logs() as logs:
        [finding] = await verify(settings, directory / "saved.db", "boot")
        rescued = await rescue(
            directory / "n1/data", tmp_path / "out.db", RestoreConfig(tmp_path, etcd, (argument,))
        )
    assert (finding.result, finding.depth, finding.detail) == ("good", "boot", "")
    assert rescued.snapshot.keys == 1
    assert sum("is tried without" in line["event"] for line in logs) == 2 * second_start
