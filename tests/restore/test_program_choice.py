"""Which etcd and which restore tool are chosen for the data's version. They are faked by scripts."""

import os

import pytest

from coordinator.restore.temporary_etcd.programs import NoToolError, find_etcd, find_restore_tool
from coordinator.restore.temporary_etcd.workspace import workspace
from coordinator.status.check.tools import check_tools
from tests.support.drills import loaded


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes opt/<version>/ with the named programs, and adds it to a PATH that is empty at first."""
    monkeypatch.setenv("PATH", "")

    def install(version, names=("etcd", "etcdutl", "etcdctl"), *, on_path=True):
        (directory := tmp_path / "opt" / version).mkdir(parents=True)
        for name in names:
            (directory / name).write_text(f"#!/bin/sh\necho {name} version: {version}.1\n")
            (directory / name).chmod(0o755)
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
        (tmp_path / "etcd").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "etcd").chmod(0o755)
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
