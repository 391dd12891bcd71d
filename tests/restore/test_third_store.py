"""A second shared store beside "s3" is searched, read and held like the first."""

import contextlib

from coordinator.config.repositories import RepositoryConfig
from coordinator.repository.repository import Repository
from coordinator.repository.storage import LocalStore, S3Store, journal_store
from coordinator.restore.config import RestoreConfig
from coordinator.restore.find import find
from coordinator.restore.restorer import RestoreOptions, Restorer
from tests.support.restores import Site, flipped, samples
from tests.support.stores import options_for


async def test_copies_are_tried_local_first_and_then_in_each_shared_store(minio, tmp_path):
    (tmp_path / "far").mkdir()
    near, far = Site(minio, tmp_path), Site(minio, tmp_path / "far")
    for site, store in ((near, "local"), (near, "s3"), (far, "s3")):
        name = site.plant(0, store=store)
    minio.client.put_object(Bucket=near.bucket, Key=f"f/{name}", Body=flipped(samples()[0]))
    s3, other = (S3Store(options_for(minio, site.bucket, folder="f"), "k3s") for site in (near, far))
    offsite = Repository(other.backend, RepositoryConfig("offsite"))
    stores = {"local": LocalStore(near.snapshots, "n1"), "s3": s3, "offsite": offsite}
    async with contextlib.AsyncExitStack() as stack:
        for store in (s3, offsite):
            stack.push_async_callback(store.close)
        for text, expected in ((name, list(stores)), ("latest", list(stores)), (far.url(name), ["offsite"])):
            assert [source.store.name for source in await find(text, stores)] == expected
        (near.snapshots / name).unlink()
        result = await Restorer(stores, RestoreConfig(tmp_path)).to_file(
            name, near.out / "new", RestoreOptions()
        )
    assert (result.source, result.held) == (far.url(name), sorted([near.url(name), far.url(name)]))
    assert (journal_store(stores.values()), journal_store([stores["local"], offsite])) == (
        s3,
        stores["local"],
    )
