"""The cluster with a running journal that the tests of the object commands share."""

import pytest

from tests.objects.scene import Scene


@pytest.fixture(scope="module")
def scene(shared_rig, tmp_path_factory):
    """The shared rig with one journal for the whole module."""
    shared_rig.reset(tmp_path_factory.mktemp("objects"))
    made = Scene(shared_rig)
    yield made
    shared_rig.kill_instances()
    made.clean_up()


@pytest.fixture
def space(scene):
    """A new namespace."""
    return scene.space()
