from contextlib import AsyncExitStack

import pytest

from coordinator.backends.s3 import upload
from coordinator.repository.storage import LocalStore, S3Store
from tests.support.fault_proxy import FaultProxy
from tests.support.stores import NAME, PART, SMALL, STAMP, options_for, sha256


@pytest.fixture(autouse=True)
def _small_parts(monkeypatch):
    monkeypatch.setattr(upload, "PART_SIZE", PART)


@pytest.fixture
def open_spool(tmp_path):
    return LocalStore(tmp_path / "spools", "n1").open_spool


@pytest.fixture
def put(open_spool):
    async def put(store, content=SMALL, name=NAME, stamp=STAMP, on_progress=None):
        async with open_spool() as spool:
            spool.write(content)
            spool.seal(sha256(content))
            return await store.put(name, spool, stamp, on_progress)

    return put


@pytest.fixture
async def make_s3():
    async with AsyncExitStack() as stack:

        def make(server, bucket, *, distribution="k3s", cache_dir=None, **changes):
            store = S3Store(options_for(server, bucket, **changes), distribution, cache_dir)
            stack.push_async_callback(store.close)
            return store

        yield make


@pytest.fixture
def bucket(minio):
    return minio.create_bucket()


@pytest.fixture
def proxy(minio):
    with FaultProxy(minio.url) as proxy:
        yield proxy


@pytest.fixture
def proxied(make_s3, minio, bucket, proxy):
    """Makes stores that reach MinIO through the fault proxy."""
    return lambda **changes: make_s3(minio, bucket, endpoint=proxy.endpoint, **changes)
