"""Which etcd and which restore tool are chosen for the data's version.

The first tests fake the programs by scripts. The others have the real ones of several versions on PATH.
"""

import os
import shutil
import urllib.request

import pytest

from coordinator.datastores.bbolt.check import etcd_version
from coordinator.datastores.bbolt.reader import Database
from coordinator.restore.config import RestoreConfig
from coordinator.restore.data_directory import DataDirectoryLayout
from coordinator.restore.restorer import RestoreOptions, Restorer
from coordinator.restore.temporary_etcd.programs import NoToolError, find_etcd, find_restore_tool
from coordinator.restore.temporary_etcd.workspace import workspace
from coordinator.rig import binaries, etcd_builds
from coordinator.rig.etcd import LoopbackEtcd
from coordinator.rig.instance import COORDINATOR
from coordinator.rig.process import run
from coordinator.status.check.tools import check_tools
from tests.support.drills import verify
from tests.support.hosts import write_script
from tests.support.services import loaded
from tests.support.waiting import wait_until


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes opt/<version>/ with the named programs, and adds it to a PATH that is empty at first."""
    monkeypatch.setenv("PATH", "")

    def install(version, names=("etcd", "etcdutl", "etcdctl"), *, on_path=True):
        directory = tmp_path / "opt" / version
        for name in names:
            write_script(directory / name, f"echo {name} version: {version}.1")
        if on_path:
            monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{directory}")
        return directory

    return install


async def chosen(tmp_path, needed, setting=""):
    """The versions of the etcd and of the tool."""
    async with workspace(tmp_path) as space:
        etcd, _ = await find_etcd(str(setting), space, needed)
        return etcd.parent.name, (await find_restore_tool(str(setting), space, needed)).parent.name


@pytest.mark.parametrize(
    ("needed", "version"), [("3.5", "3.5"), ("3.7", "3.7"), ("3.6", "3.7"), ("3.8", "3.10"), ("", "3.5")]
)
async def test_the_same_minor_version_is_chosen_or_else_the_nearest_newer(install, tmp_path, needed, version):
    for installed in ("broken", "3.10", "3.5", "3.7"):
        install(installed)
    assert await chosen(tmp_path, needed) == (version, version)


async def test_the_setting_wins_over_path_and_may_be_a_directory_of_versions(install, tmp_path):
    install("3.5")
    newer, newest = install("3.6", on_path=False), install("3.7", on_path=False)
    assert await chosen(tmp_path, "3.5", newest / "etcd") == ("3.7", "3.7")
    assert await chosen(tmp_path, "3.5", newer) == ("3.6", "3.6")
    assert await chosen(tmp_path, "3.6", tmp_path / "opt") == ("3.6", "3.6")
    (newest / "etcdutl").unlink()
    assert await chosen(tmp_path, "3.5", newest / "etcd") == ("3.7", "3.5")


async def test_an_etcdctl_that_cannot_restore_is_passed_over(install, tmp_path):
    install("3.6", ["etcd", "etcdctl"])  # As in RKE2's etcd image.
    with pytest.raises(NoToolError, match=r"can no longer restore; install etcdutl 3\.6 or newer"):
        await chosen(tmp_path, "3.6")
    install("3.7", ["etcdutl"])
    assert await chosen(tmp_path, "3.6") == ("3.6", "3.7")


@pytest.mark.parametrize(
    ("cluster", "status", "words"),
    [
        ("3.7.0", "ok", "3.7.1, fits the cluster's 3.7 (also found: 3.5.1 in "),
        ("3.6.9", "warning", "but rescue cannot (also found: 3.5.1 in "),
        ("3.8.0", "warning", "is version 3.7.1, too old for data of etcd 3.8"),
    ],
)
async def test_check_says_which_versions_there_are_and_whether_one_fits(
    install, tmp_path, cluster, status, words
):
    install("3.5")
    install("3.7")
    [finding] = [
        f for f in await check_tools(loaded({"drill-dir": tmp_path}), [cluster]) if f.check == "etcd"
    ]
    assert (finding.status, words in finding.detail) == (status, True), finding
    assert status == "ok" or f"install etcd {cluster[:3]} " in finding.remedy


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (None, "is not a program; install etcd 3.5 from"),
        (
            "echo etcd Version: 3.4.16",
            "is version 3.4.16, too old for data of etcd 3.5; install etcd 3.5 from",
        ),
        ("exit 1", "does not tell an etcd version; install etcd"),
    ],
)
async def test_an_unfit_binary_says_what_to_install(script, words, tmp_path):
    if script:
        write_script(tmp_path / "etcd", script)
    async with workspace(tmp_path) as space:
        with pytest.raises(NoToolError, match=words):
            await find_etcd(str(tmp_path / "etcd"), space, "3.5")


async def test_an_empty_path_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    async with workspace(tmp_path) as space:
        for find, words in (
            (find_etcd, "no etcd on PATH; install"),
            (find_restore_tool, "no etcdutl.*install"),
        ):
            with pytest.raises(NoToolError, match=words):
                await find("", space, "")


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


@pytest.mark.endurance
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


@pytest.mark.endurance
async def test_a_drill_boots_the_same_version_or_a_newer_one(version, stopped, tmp_path, monkeypatch):
    settings = {name: tmp_path / name for name in ("etcd-snapshot-dir", "state-dir", "drill-dir")}
    for installed in (etcd_builds.VERSIONS, ["3.7"]):
        put_on_path(monkeypatch, *installed)
        [finding] = await verify(settings | {"catalog": "off"}, tmp_path / "saved.db", "boot")
        assert (finding.result, finding.depth, finding.summary.etcd_version) == ("good", "boot", version)


@pytest.mark.endurance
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
