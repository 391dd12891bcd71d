"""How the image gets its etcd programs, and the package as a user installs it, away from the checkout."""

import functools
import hashlib
import http.server
import io
import os
import platform
import re
import shutil
import sys
import tarfile
import threading
import venv
from pathlib import Path

import pytest

from coordinator.rig import etcd_builds
from coordinator.rig.instance import write_config
from coordinator.rig.process import run
from tests.deploy.chart import ROOT

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]


def archive(directory, version, says=None):
    """A release archive and its SHA256SUMS, with programs that only print their version."""
    name = f"etcd-v{version}-linux-{ARCHITECTURE}"
    script = f"#!/bin/sh\necho 'etcd Version: {says or version}'\n".encode()
    directory.mkdir(parents=True, exist_ok=True)
    file = directory / f"{name}.tar.gz"
    with tarfile.open(file, "w:gz") as tar:
        for program in ("etcd", "etcdctl", "etcdutl", "README.md"):
            member = tarfile.TarInfo(f"{name}/{program}")
            member.size = len(script)
            tar.addfile(member, io.BytesIO(script))
    (directory / "SHA256SUMS").write_text(f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.name}\n")
    return file


@pytest.fixture
def install(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "mirror")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        script = [sys.executable, ROOT / "docker" / "install-etcd.py", "--to", tmp_path / "out"]
        sources = ["--offline", tmp_path / "offline", "--releases", f"http://127.0.0.1:{server.server_port}/"]
        yield lambda versions: run([*script, *sources, versions], check=False)
        server.shutdown()


def installed(tmp_path):
    return {path.name: run([path / "etcdutl"]).stdout.split()[-1] for path in (tmp_path / "out").iterdir()}


def test_only_what_the_offline_folder_lacks_is_downloaded(install, tmp_path):
    archive(tmp_path / "mirror" / "v3.5.30", "3.5.30")
    for version in ("3.6.9", "3.6.10", "3.7.1", "3.7.2"):
        archive(tmp_path / "offline", version)
    assert install("3.5.30 3.6.18 3.7.1 ").returncode == 0
    assert installed(tmp_path) == {"3.5": "3.5.30", "3.6": "3.6.10", "3.7": "3.7.1", "default": "3.5.30"}


def test_one_more_version_replaces_its_minor_and_becomes_the_default(install, tmp_path):
    for version in ("3.5.30", "3.6.4"):
        archive(tmp_path / "mirror" / f"v{version}", version)
    assert install("3.5.30 3.6.18 v3.6.4").returncode == 0
    assert installed(tmp_path) == {"3.5": "3.5.30", "3.6": "3.6.4", "default": "3.6.4"}


@pytest.mark.parametrize(
    ("prepare", "cause"),
    [
        (lambda path: None, "cannot download .* docker/offline/etcd"),
        (lambda path: archive(path / "mirror" / "v3.6.4", "3.6.4").write_text("x"), "does not match"),
        (lambda path: archive(path / "offline", "3.6.4").write_text("<html>"), "no tar archive"),
        (lambda path: archive(path / "offline", "3.6.4", says="3.5.1"), "of another version"),
        (lambda path: (path / "offline" / "3.6").mkdir(parents=True), "is missing"),
    ],
)
def test_a_wrong_program_fails_the_build_with_its_cause(install, tmp_path, prepare, cause):
    prepare(tmp_path)
    done = install("3.6.4")
    assert done.returncode == 1
    assert re.search(cause, done.stderr)
    assert "Traceback" not in done.stderr


def test_the_image_downloads_the_releases_that_the_tests_use():
    dockerfile = (ROOT / "docker" / "coordinator.Dockerfile").read_text()
    pins = [(etcd_builds.MODULES / minor / "go.mod").read_text() for minor in etcd_builds.VERSIONS]
    tested = [re.search(r"etcd/server/v3 v(\S+)", text)[1] for text in pins]
    assert re.search(r'ETCD_VERSIONS="(.*)"', dockerfile)[1].split() == tested


def files_of(package):
    found = (path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(package) for path in found}


@pytest.mark.endurance
@pytest.mark.timeout(900)
def test_from_a_wheel_and_from_git_it_saves_restores_and_gives_the_demo(etcd, minio, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # Or each command would compile all anew.
    # A repository of its own, so that the test sees uncommitted work and needs no history.
    source = tmp_path / "source"
    shutil.copytree(
        ROOT / "coordinator", source / "coordinator", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], ["commit", "--message=source"]):
        run([*git, *command], env={"GIT_CONFIG_GLOBAL": os.devnull})
    run([sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir=dist", source], timeout=300)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    venv.create("venv")
    program = tmp_path / "venv" / "bin" / "coordinator"
    pip = [sys.executable, "-m", "pip", "--python", program.with_name("python")]

    def pip_install(*args):
        run([*pip, "install", "--no-compile", "--constraint", ROOT / "requirements.lock", *args], timeout=600)
        (package,) = tmp_path.glob("venv/lib/*/site-packages/coordinator")
        assert files_of(package) == files_of(source / "coordinator")

    def save_and_restore(name):
        etcd.etcdctl("put", "/installed", f"installed-from-{name}")
        settings = etcd.settings() | minio.settings(minio.create_bucket()) | {"cluster-config": "off"}
        config = write_config(
            tmp_path / "config.yaml", settings | {"etcd-snapshot-dir": tmp_path / name / "saved"}
        )
        run([program, "save", "--config", config])
        shutil.rmtree(tmp_path / name)
        run([program, "restore", "latest", "--config", config, "--to", f"{name}.db"])
        assert f"installed-from-{name}".encode() in Path(f"{name}.db").read_bytes()

    pip_install(wheel)
    save_and_restore("wheel")
    assert "needs the rig extra" in run([program, "demo", "--once"], check=False).stderr

    run([*pip, "uninstall", "--yes", wheel])
    assert not program.exists()
    pip_install(f"etcd-snapshot-coordinator[rig] @ git+file://localhost{source}")
    save_and_restore("git")
    assert "k3s-etcd-snapshots" in run([program, "demo", "--once"], timeout=300).stdout
