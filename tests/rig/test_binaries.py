"""Finding, installing and building the servers' programs, and the environment that they get."""

import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from coordinator.core.errors import CoordinatorError, UsageError
from coordinator.rig import binaries, etcd_builds
from coordinator.rig.process import child_environment, run
from tests.support.hosts import write_script


@pytest.fixture
def installs(tmp_path, monkeypatch):
    """An empty cache, and the list of the installs into it."""
    installs = []

    def install(command, **_):
        installs.append(prefix := Path(command[3]))  # python -m MODULE PREFIX PACKAGE...
        time.sleep(0.1)  # Long enough for an unlocked rival to come in.
        (prefix / "bin").mkdir(parents=True, exist_ok=True)
        for name in binaries.PROGRAMS:
            (prefix / "bin" / name).touch()

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv(binaries.BIN_VARIABLE, raising=False)
    monkeypatch.setattr(subprocess, "run", install)
    return installs


def test_simultaneous_users_install_once(installs):
    with ThreadPoolExecutor(5) as pool:
        found = list(pool.map(binaries.find, binaries.PROGRAMS))
    assert len(installs) == 1
    assert {path.parent for path in found} == {installs[0] / "bin"}


def test_a_given_directory_wins_and_the_cache_has_the_rest(installs, tmp_path, monkeypatch):
    monkeypatch.setenv(binaries.BIN_VARIABLE, str(tmp_path))
    for name in ("etcd", "etcdutl"):
        (tmp_path / name).touch()
    assert (binaries.find("etcd"), binaries.restore_tool()) == (tmp_path / "etcd", tmp_path / "etcdutl")
    assert installs == []
    assert binaries.find("minio") == installs[0] / "bin" / "minio"


def test_a_mistyped_directory_is_refused(installs, tmp_path, monkeypatch):
    monkeypatch.setenv(binaries.BIN_VARIABLE, str(tmp_path / "missing"))
    with pytest.raises(UsageError, match="missing is not a directory"):
        binaries.find("etcd")


def test_children_see_none_of_the_users_credentials_or_proxies(monkeypatch):
    foreign = {"AWS_PROFILE", "COORDINATOR_ETCD_S3_BUCKET", "https_proxy", "KUBECONFIG", "ETCDCTL_ENDPOINTS"}
    for name in (*foreign, binaries.BIN_VARIABLE):
        monkeypatch.setenv(name, "x")
    environment = child_environment()
    assert not foreign & environment.keys()
    assert (environment[binaries.BIN_VARIABLE], environment["AWS_EC2_METADATA_DISABLED"]) == ("x", "true")


@pytest.fixture
def go(tmp_path, monkeypatch):
    """Sets the script that replaces Go, with an empty cache and a copy of the pins."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(etcd_builds, "MODULES", shutil.copytree(etcd_builds.MODULES, tmp_path / "pins"))
    return lambda script: write_script(tmp_path / "go", f"PATH=/usr/bin:/bin\n{script}")


def test_a_build_is_kept_until_its_pins_change_and_a_failed_one_is_not(go):
    with pytest.raises(CoordinatorError, match="go is not on PATH; install Go"):
        etcd_builds.built("3.6")
    go('while [ "$1" != -o ]; do shift; done; mkdir -p "$2"; touch "$2/server"')
    first = etcd_builds.built("3.6")
    assert (first / "etcd").is_file()

    go("echo checksum mismatch >&2; exit 1")
    assert etcd_builds.built("3.6") == first
    (etcd_builds.MODULES / "3.6" / "go.sum").write_text("")
    for _ in range(2):
        with pytest.raises(CoordinatorError, match="checksum mismatch; check Go's version"):
            etcd_builds.built("3.6")


@pytest.mark.endurance
@pytest.mark.parametrize("version", etcd_builds.VERSIONS)
def test_the_programs_are_static_and_of_their_version(version):
    for program, asking in {"etcd": "--version", "etcdutl": "version", "etcdctl": "version"}.items():
        path = etcd_builds.built(version) / program
        assert f"{program} version: {version}." in run([path, asking]).stdout.lower()
        assert b"/ld-linux" not in path.read_bytes()[:4096]
