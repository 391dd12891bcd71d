"""What `Backend` promises, on every backend and server that the fixture `site` has."""

import asyncio
import contextlib
from datetime import timedelta

import pytest
from pydantic import TypeAdapter

from coordinator.backends.backend import PutOptions
from coordinator.backends.errors import ExistsError
from coordinator.config.addresses import Address
from coordinator.core.errors import CoordinatorError, DamagedError, NotFoundError
from coordinator.repository.storage import open_repository
from tests.support.stores import LARGE, PART, SMALL, both_sizes, other_bytes, sha256


@pytest.fixture
def backend(site):
    return site.open().backend


async def commit_at_once(_seal, commit):
    return await commit()


@pytest.fixture
def upload(backend, open_spool):
    async def upload(content, publish=commit_at_once, key=None):
        async with open_spool() as spool:
            spool.write(content)
            spool.seal(sha256(content))
            options = PutOptions(labels={"by": "us"})
            return await backend.upload(key or backend.key("a"), spool, options, publish)

    return upload


async def test_an_absent_object_is_absent_in_every_way(backend):
    for key in (backend.key("a"), backend.metadata_key("a"), backend.unlisted_key("a")):
        assert await backend.list(key) == {}
        assert (await backend.stat(key), await backend.get(key, 9)) == (None, None)
        await backend.delete(key)
        for call in (backend.read, backend.sha256, lambda key: anext(backend.download(key))):
            with pytest.raises(NotFoundError):
                await call(key)


async def test_a_put_replaces_an_object_unless_it_is_exclusive(backend, site):
    key = backend.metadata_key("a")
    first = await backend.put(key, other_bytes(SMALL), PutOptions(exclusive=True))
    etag = await backend.put(key, SMALL, PutOptions())
    with pytest.raises(ExistsError):
        await backend.put(key, b"other", PutOptions(exclusive=True))
    found = await backend.get(key, len(SMALL))
    assert (found.content, site.files()) == (SMALL, {".metadata/a": SMALL})
    assert found.etag == etag != first
    assert abs(found.modified - backend.now()) < timedelta(minutes=1)
    assert (await backend.get(key, len(SMALL) - 1)).content == b""
    await backend.delete(key)
    assert site.files() == {}


async def test_a_listing_has_the_accepted_keys_directly_below_its_prefix(backend, site):
    for name in ("ab", "ac", "b", "a/deeper", ".metadata/ad", "xx", "xy", "xya/deeper", "xyz", "xz"):
        site.plant(name, SMALL)
    assert (await backend.list(backend.key("xy"), lambda rest: rest != "a")).keys() == {"", "z"}
    assert (await backend.list(backend.key("a"), lambda rest: rest not in ("", "c"))).keys() == {"b"}
    etag = (await backend.stat(backend.metadata_key("ad"))).etag
    assert await backend.list(backend.metadata_key("")) == {"ad": (etag, len(SMALL))}


@both_sizes
async def test_an_upload_appears_at_its_commit_and_replaces_nothing(backend, site, upload, content):
    key, chunks = backend.key("a"), []

    async def publish(seal, commit):
        assert (seal.size, await backend.stat(key)) == (len(content), None)
        return await commit()

    etag, info = await upload(content, publish), await backend.stat(key)
    assert (info.etag, info.size) == (etag, len(content))
    assert info.labels == ({"by": "us"} if backend.keeps_labels else {})
    with pytest.raises(ExistsError):
        await upload(other_bytes(content))
    await backend.clear_unfinished(backend.key(""), lambda *_: True)
    assert site.files() == {"a": content} and await backend.sha256(key) == sha256(content)
    assert await backend.read_again(key, chunks.append)
    assert b"".join(chunks) == await backend.read(key) == content


async def test_the_unlisted_area_works_like_the_main_one_and_is_apart_from_the_others(backend, site, upload):
    key, area = backend.unlisted_key("a"), backend.unlisted_key("")
    assert await backend.list(area) == {}
    etag = await upload(SMALL, key=key)
    with pytest.raises(ExistsError):
        await upload(other_bytes(SMALL), key=key)
    await backend.clear_unfinished(backend.key(""), lambda *_: True)
    assert await backend.list(area) == {"a": (etag, len(SMALL))}
    place = "coordinator-sqlite/.metadata" if site.open().shared else "snapshots-sqlite"
    assert site.files() == {f"{place}/a": SMALL}
    for other in (backend.key(""), backend.metadata_key("")):
        assert await backend.list(other, "a".__eq__) == {}
    await upload(b"main")
    assert ((await backend.stat(key)).etag, await backend.read(key)) == (etag, SMALL)
    await backend.delete(key)
    assert site.files() == {"a": b"main"}


@pytest.mark.parametrize("ending", [DamagedError, asyncio.CancelledError])
async def test_an_upload_that_is_not_committed_leaves_nothing(site, upload, ending):
    async def refuse(*_):
        raise ending

    with pytest.raises(ending):
        await upload(LARGE, refuse)
    assert site.files() == {}


async def test_an_upload_follows_a_growing_spool_and_yields_to_an_object_that_came_meanwhile(
    backend, site, open_spool
):
    progress = []

    async def publish(_seal, commit):
        site.plant("b", SMALL)
        return await commit()

    async with open_spool() as spool:
        options = PutOptions(on_progress=progress.append)
        first = asyncio.create_task(backend.upload(backend.key("a"), spool, options, commit_at_once))
        second = asyncio.create_task(backend.upload(backend.key("b"), spool, PutOptions(), publish))
        for piece in (LARGE[:7], LARGE[7 : PART + 1]):
            spool.write(piece)
            assert await backend.list(backend.key(""), "ab".__contains__) == {}
        spool.seal(sha256(content := LARGE[: PART + 1]))
        await first
        with pytest.raises(ExistsError):
            await second
    assert site.files() == {"a": content, "b": SMALL}
    assert progress == sorted(progress)


async def test_a_download_never_mixes_two_versions(backend, site):
    site.plant("a", content := LARGE[:PART])
    async with contextlib.aclosing(backend.download(backend.key("a"))) as chunks:
        received = await anext(chunks)
        await backend.delete(backend.key("a"))
        site.plant("a", other_bytes(content))
        with contextlib.suppress(CoordinatorError):
            received += b"".join([chunk async for chunk in chunks])
            assert len(received) == len(content)
    assert content.startswith(received)


async def test_an_empty_object_is_not_absent_and_the_address_leads_to_it(backend):
    key = backend.metadata_key("a")
    await backend.put(key, b"", PutOptions())
    assert ((await backend.get(key, 9)).content, await backend.read(key)) == (b"", b"")
    if backend.address:
        as_json = TypeAdapter(Address)  # So it reaches a drill's child process.
        other = open_repository(as_json.validate_json(as_json.dump_json(backend.address)), "k3s")
        assert await other.backend.stat(key) == await backend.stat(key)
        await other.close()
