"""Data of one version of etcd, with the real programs of several on PATH."""

import os
import shutil
import urllib.request

import pytest

from coordinator.datastores.bbolt.check import etcd_version
from coordinator.datastores.bbolt.reader import Database
from coordinator.restore.config import RestoreConfig
from coordinator.restore.data_directory import DataDirectoryLayout
from coordinator.restore.restorer import RestoreOptions, Restorer
from coordinator.rig import binaries, etcd_builds
from coordinator.rig.etcd import LoopbackEtcd
from coordinator.rig.instance import COORDINATOR
from coordinator.rig.process import run
from tests.support.drills import verify
from tests.support.waiting import wait_until

pytestmark = pytest.mark.endurance


def version_of(path):
    with path.open("rb") as file:
        return etcd_version(Database(file.fileno()))


def put_on_path(monkeypatch, *versions):
    monkeypatch.setenv("PATH", os.pathsep.join(str(etcd_builds.built(version)) for version in versions))


@pytest.fixture(params=["3.5", "3.6"])
def version(request, monkeypatch):
    """The version of the members that the test starts."""
    monkeypatch.setenv(binaries.BIN_VARIABLE, str(etcd_builds.built(request.param)))
    return request.param


@pytest.fixture
def stopped(version, make_etcd, tmp_path):
    """A stopped member with one key, and its snapshot in saved.db."""
    etcd = make_etcd(size=1, tls=False)
    etcd.etcdctl("put", "k", "v")
    wait_until(lambda: f'"etcdcluster":"{version}' in versions_served(etcd), "the cluster's version")
    etcd.etcdctl("snapshot", "save", tmp_path / "saved.db")
    etcd["n1"].stop()
    return etcd["n1"]


def versions_served(etcd):
    with urllib.request.urlopen(f"{etcd['n1'].client_url}/version", timeout=10) as answer:
        return answer.read().decode()


def test_rescue_keeps_the_datas_version_and_raises_it_only_when_told_to(
    version, stopped, tmp_path, monkeypatch
):
    def rescue(name, *flags):
        command = [*COORDINATOR, "rescue", "--from-data-dir", stopped.data_dir, "--to", tmp_path / name]
        return run([*command, *flags], check=False)

    put_on_path(monkeypatch, "3.7", "3.6", "3.5")
    assert rescue("same.db").returncode == 0
    assert version_of(tmp_path / "same.db") == version
    assert LoopbackEtcd.restored_keys(tmp_path / "same.db") == {b"k": b"v"}

    put_on_path(monkeypatch, "3.7")
    refused = rescue("newer.db")
    assert (refused.returncode, (tmp_path / "newer.db").exists()) == (2, False)
    assert f"install etcd {version} from" in refused.stderr and "--allow-newer-etcd" in refused.stderr
    allowed = rescue("newer.db", "--allow-newer-etcd")
    assert allowed.returncode == 0 and "an older one may refuse the result" in allowed.stderr


async def test_a_drill_boots_the_same_version_or_a_newer_one(version, stopped, tmp_path, monkeypatch):
    settings = {name: tmp_path / name for name in ("etcd-snapshot-dir", "state-dir", "drill-dir")}
    for installed in (etcd_builds.VERSIONS, ["3.7"]):
        put_on_path(monkeypatch, *installed)
        [finding] = await verify(settings | {"catalog": "off"}, tmp_path / "saved.db", "boot")
        assert (finding.result, finding.depth, finding.summary.etcd_version) == ("good", "boot", version)


async def test_directories_from_a_newer_etcdutl_start_a_cluster_of_the_datas_version(
    version, stopped, make_etcd, tmp_path, monkeypatch
):
    etcd = make_etcd(tls=False)
    put_on_path(monkeypatch, "3.7")
    layout = DataDirectoryLayout.of(tmp_path / "new", "", "", etcd["n1"].initial_cluster, "")
    await Restorer({}, RestoreConfig(tmp_path)).to_data_directories(
        str(tmp_path / "saved.db"), layout, RestoreOptions()
    )
    assert version_of(layout.directory / etcd["n1"].name / "member/snap/db") == version
    etcd.replace_data(lambda member: shutil.move(layout.directory / member.name, member.data_dir))
    etcd.etcdctl("put", "later", "v")
    assert etcd.keys(node="n3") == {b"k": b"v", b"later": b"v"}
