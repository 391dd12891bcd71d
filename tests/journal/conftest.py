import pytest

from coordinator.core import tasks
from coordinator.journal import service
from tests.journal.helpers import Site
from tests.support.restoring import QUICK


@pytest.fixture
def make_site(make_etcd, minio, tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "_FIRST_RETRY", 0.05)
    monkeypatch.setattr(service, "merges", lambda *_: [])  # Or the turn of a minute would move segments.
    sites = []

    def make(**options):
        sites.append(Site(make_etcd(tls=False, **options), minio, tmp_path))
        return sites[-1]

    yield make
    for site in sites:
        site.live.channel.close()


@pytest.fixture
def site(make_site):
    site = make_site(size=1, extra_args=QUICK)
    site.live.put(b"/first", b"1")
    return site


@pytest.fixture
def eager(monkeypatch):
    """The chores of each minute run all the time."""
    monkeypatch.setattr(service, "TIDY_SECONDS", 0.2)
    monkeypatch.setattr(service, "_BASE_RETRY_SECONDS", 0.2)
