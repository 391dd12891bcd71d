"""Old modules and names give the present objects, with a warning."""

import importlib
import sys
import warnings
from operator import attrgetter

import pytest

from coordinator.old_names import OLD_NAMES
from coordinator.repository.storage import LocalStore
from coordinator.rig.process import run
from tests.support.services import coordinator_with


def find(row):
    module, _, name = row.partition(":")
    imported = importlib.import_module(f"coordinator.{module}")
    return attrgetter(name)(imported) if name else imported


def test_each_old_name_warns_and_gives_its_successor():
    rows = {old: new for old, new in OLD_NAMES.items() if ":" in new}
    assert rows
    for old, new in rows.items():
        module, name = old.split(":")
        with warnings.catch_warnings(record=True, action="always") as warned:
            assert find(old) is find(new), old
            still_imported_there = name in vars(find(module))
        assert still_imported_there or new.replace(":", ".") in str(warned[-1].message)


def test_a_renamed_attribute_warns_on_an_object_that_was_made_under_the_new_names(tmp_path):
    store = LocalStore(tmp_path, "n1")
    with pytest.warns(DeprecationWarning, match="kind is now named name"):
        assert store.kind == "local"


async def test_a_script_reaches_the_released_members_of_an_open_coordinator(tmp_path):
    settings = {"cluster-config": "off", "catalog": "off", "etcd-snapshot-dir": tmp_path / "snapshots"}
    async with coordinator_with(settings) as coordinator:
        with pytest.warns(DeprecationWarning):
            assert coordinator.journal_state().state == "off"
            assert await coordinator.storage.listing() == await coordinator.listing()
            assert coordinator.storage.policies == {"local": coordinator.settings.retention("local")}


def test_a_star_import_gives_the_names_that_stayed_and_those_that_went_elsewhere():
    found = {}
    with pytest.warns(DeprecationWarning):
        exec("from coordinator.model.copies import *", found)
    assert found["Copy"] is find("repository.copies:Copy") and found["S3Place"] is find("config.s3:S3Place")


def test_a_star_import_from_a_module_that_stayed_gives_the_names_that_left_it():
    found = {}
    with pytest.warns(DeprecationWarning):
        exec("from coordinator.kube.api import *", found)
    assert found["ConflictError"] is find("kube.errors:ConflictError") and "KubeApi" in found


def test_a_name_that_never_existed_is_an_ordinary_error():
    with warnings.catch_warnings(action="ignore"), pytest.raises(ImportError, match="no_such_name"):
        from coordinator.model.names import no_such_name  # noqa: F401
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("coordinator.model.no_such_module")


@pytest.mark.parametrize(
    "line",
    [
        "import coordinator.service; from coordinator.model.names import snapshot_name",
        "from coordinator.model import names; snapshot_name = names.snapshot_name",
        "import coordinator.model.names; snapshot_name = coordinator.model.names.snapshot_name",
    ],
)
def test_a_script_is_told_once_at_its_own_line_what_to_use(line):
    done = run([sys.executable, "-c", f"{line}; print(snapshot_name('a', 'n1', 7, compressed=True))"])
    assert done.stdout == "a-n1-7.zip\n"
    assert done.stderr == (
        "<string>:1: DeprecationWarning: coordinator.model.names has moved to coordinator.core.names\n"
    )
