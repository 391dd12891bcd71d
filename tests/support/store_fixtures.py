"""Fixtures that open repositories on every backend, and reach MinIO through a fault proxy."""

from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest

from coordinator.backends.backend import SmallObject
from coordinator.backends.memory import MemoryBackend
from coordinator.config.repositories import RepositoryConfig
from coordinator.core.times import now
from coordinator.repository.repository import Repository
from coordinator.repository.storage import LocalStore, S3Store
from tests.support.stores import NAME, PART, SMALL, STAMP, options_for, sha256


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

        def make(server, bucket, *, distribution="k3s", cache_dir=None, tuning=None, **changes):
            tuning = {"part_size": PART} | (tuning or {})
            store = S3Store(options_for(server, bucket, **changes), distribution, cache_dir, **tuning)
            stack.push_async_callback(store.close)
            return store

        yield make


@pytest.fixture
def bucket(minio):
    return minio.create_bucket()


@pytest.fixture
def proxy(s3_proxy):
    return s3_proxy


@pytest.fixture
def proxied(make_s3, minio, bucket, proxy):
    """Makes stores that reach MinIO through the fault proxy."""
    return lambda **changes: make_s3(minio, bucket, endpoint=proxy.endpoint, **changes)


@pytest.fixture(params=["directory", "memory", "moto", "minio"])
def site(request, tmp_path, make_s3):
    """A place with `open()` for a new repository, and `plant` and `files` to go behind its back."""
    if request.param == "directory":
        root = tmp_path / "db"

        def plant(name, content):
            path = root / name if name.startswith(".metadata/") else root / "snapshots" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)

        def files():
            paths = [path for path in root.rglob("*") if path.is_file()]
            return {str(p.relative_to(root)).removeprefix("snapshots/"): p.read_bytes() for p in paths}

        return SimpleNamespace(open=lambda: LocalStore(root / "snapshots", "n1"), plant=plant, files=files)
    if request.param == "memory":
        memory = MemoryBackend()
        return SimpleNamespace(
            open=lambda: Repository(memory, RepositoryConfig("offsite")),
            plant=lambda name, data: memory.objects.update({name: SmallObject(sha256(data), data, now())}),
            files=lambda: {key: found.content for key, found in memory.objects.items()},
        )
    server = request.getfixturevalue(request.param)
    bucket = server.create_bucket()
    return SimpleNamespace(
        open=lambda: make_s3(server, bucket),
        plant=lambda name, content: server.client.put_object(Bucket=bucket, Key=f"prod/{name}", Body=content),
        files=lambda: {key.removeprefix("prod/"): server.read(bucket, key) for key in server.keys(bucket)},
    )
