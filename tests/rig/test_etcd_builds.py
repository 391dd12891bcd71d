"""Building etcd from the pinned Go modules."""

import shutil

import pytest

from coordinator.core.errors import CoordinatorError
from coordinator.rig import etcd_builds
from coordinator.rig.process import run


@pytest.fixture
def go(tmp_path, monkeypatch):
    """Sets the script that replaces Go, with an empty cache and a copy of the pins."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(etcd_builds, "MODULES", shutil.copytree(etcd_builds.MODULES, tmp_path / "pins"))

    def install(script):
        (tmp_path / "go").write_text(f"#!/bin/sh\nPATH=/usr/bin:/bin\n{script}\n")
        (tmp_path / "go").chmod(0o755)

    return install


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
