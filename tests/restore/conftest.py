"""A bucket and a machine to restore on."""

import pytest

from tests.support.restores import Site


@pytest.fixture
def site(minio, tmp_path):
    return Site(minio, tmp_path)
