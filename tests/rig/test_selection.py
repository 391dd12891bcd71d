"""`--no-servers` must leave out what needs a server, and fail whatever its rule misses."""

import sys
from pathlib import Path

import pytest

from coordinator.rig import process

ROOT = Path(__file__).parents[2]
CASES = """
import importlib

import pytest

from coordinator.rig.instance import Instance
from tests.support.restores import samples


@pytest.fixture
def indirect(minio):
    pass


def test_plain(tmp_path):
    Instance(tmp_path, {})


def test_with_a_fixture(indirect):
    assert False


def test_with_a_helper():
    assert not samples()


def test_with_a_hidden_download():
    importlib.import_module("coordinator.rig.binaries").find("etcd")


def test_with_a_hidden_server(tmp_path):
    importlib.import_module("tests.support.moto_server").Moto(tmp_path).start()
"""


@pytest.mark.endurance
def test_servers_are_left_out_and_a_hidden_one_fails_its_test(tmp_path):
    (cases := tmp_path / "tests" / "test_cases.py").parent.mkdir()
    cases.write_text(CASES)
    options = ["-c", ROOT / "pyproject.toml", f"--rootdir={tmp_path}", f"--basetemp={tmp_path}/t"]
    line = [sys.executable, "-m", "pytest", "-p", "tests.conftest", "--no-servers", *options, cases]
    output = process.run(line, env={"XDG_CACHE_HOME": str(tmp_path / "cache")}, check=False).stdout
    assert "2 failed, 1 passed, 2 deselected" in output, output
    assert "needs etcd, which --no-servers forbids" in output
    assert "needs moto, which --no-servers forbids" in output
    assert not (tmp_path / "cache").exists()
