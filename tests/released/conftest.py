"""The released version, and one rig on which both versions run."""

import json
from contextlib import ExitStack

import pytest

from coordinator.rig.cluster import Rig
from coordinator.rig.process import RigError
from tests.released import versions
from tests.released.sites import Site


@pytest.fixture(scope="session")
def old():
    try:
        return versions.released()
    except RigError as error:
        message = str(error)
    pytest.fail(message, pytrace=False)


@pytest.fixture(scope="session")
def offered(old):
    """The commands and Python names of the release, as `describe.py` finds them in it."""
    return json.loads(old.python(versions.ROOT / "tests" / "released" / "describe.py").stdout)


@pytest.fixture(scope="session")
def two_members(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("rig"), size=2) as rig:
        yield rig


@pytest.fixture(scope="module")
def make_site(two_members, tmp_path_factory):
    """Empties the catalog, and gives a new bucket and new directories. The processes end with the module."""
    with ExitStack() as stack:

        def make():
            two_members.reset(tmp_path_factory.mktemp("site"))
            stack.callback(two_members.kill_instances)
            return Site(two_members)

        yield make
