"""The package as a user installs it, away from the checkout."""

import os
import shutil
import sys
import venv
from pathlib import Path

import pytest

from coordinator.rig.instance import write_config
from coordinator.rig.process import run
from tests.deploy.chart import ROOT

pytestmark = [pytest.mark.endurance, pytest.mark.timeout(900)]


def files_of(package):
    found = (path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(package) for path in found}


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

    def install(*args):
        pip = [
            sys.executable,
            "-m",
            "pip",
            "--python",
            program.with_name("python"),
            "install",
            "--no-compile",
        ]
        run([*pip, "--constraint", ROOT / "requirements.lock", *args], timeout=600)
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

    install(wheel)
    save_and_restore("wheel")
    assert "needs the rig extra" in run([program, "demo", "--once"], check=False).stderr

    run([sys.executable, "-m", "pip", "--python", program.with_name("python"), "uninstall", "--yes", wheel])
    assert not program.exists()
    install(f"etcd-snapshot-coordinator[rig] @ git+file://localhost{source}")
    save_and_restore("git")
    assert "k3s-etcd-snapshots" in run([program, "demo", "--once"], timeout=300).stdout
