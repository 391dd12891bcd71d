"""A directory tree that is found as this host's k3s server."""

import pytest

from coordinator.config.server import discovery as finding
from tests.support.hosts import Host


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A k3s server whose root directory is tmp_path."""
    monkeypatch.setattr(finding, "ROOT", tmp_path)
    monkeypatch.delenv("COORDINATOR_CLUSTER_CONFIG")
    return Host(tmp_path)
