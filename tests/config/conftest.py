"""A directory tree that is found as this host's k3s server."""

import pytest

from tests.support.hosts import Host


@pytest.fixture
def host(root):
    """A k3s server whose root directory is tmp_path."""
    return Host(root)
