"""What listing and reading a repository in S3 costs in requests, with and without the cache."""

import asyncio
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from coordinator.core.errors import CoordinatorError, PermanentError, TransientError
from coordinator.repository.note_types import Deletion
from tests.support.stores import LARGE, NAME, SMALL, read
from tests.support.waiting import async_wait_until


async def cost(proxy, call):
    """The result, and the requests that it took."""
    proxy.requests.clear()
    result = await call
    return result, sorted("LIST" if "list-type" in r.query else r.method for r in proxy.requests)


async def test_a_folder_does_not_see_its_neighbours(make_s3, minio, bucket, put):
    stores = [make_s3(minio, bucket, folder=folder) for folder in ("", "prod", "prod2", "prod/a b+é")]
    copies = [await put(store, name=f"{number}-{NAME}") for number, store in enumerate(stores)]
    assert [await store.list() for store in stores] == [[copy] for copy in copies]


async def test_copies_of_k3s_are_described_by_their_labels(make_s3, minio, bucket):
    labels = {"K3s-Node-Name": "n7", "K3s-Cluster-Id": "uid-7", "K3s-Token-Hash": "abc"}
    minio.client.put_object(Bucket=bucket, Key=f"prod/a-{NAME}", Body=SMALL, Metadata=labels)
    minio.client.put_object(Bucket=bucket, Key=f"prod/b-{NAME}", Body=SMALL)
    copies = await make_s3(minio, bucket).list()
    assert [(c.node, c.cluster_uid, c.token_hash) for c in copies] == [("n7", "uid-7", "abc"), ("s3", "", "")]


@pytest.mark.endurance
async def test_listing_is_plain_and_reads_every_page(proxied, proxy, put, minio, bucket):
    copy = await put(proxied())
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: minio.client.put_object(Bucket=bucket, Key=f"prod/{n}"), range(1000)))
    assert await cost(proxy, proxied().list()) == ([copy], ["GET", "HEAD", "LIST", "LIST", "LIST", "LIST"])
    used = {name for r in proxy.requests for name in r.query}
    assert used == {"list-type", "prefix", "delimiter", "encoding-type", "continuation-token"}


async def test_known_copies_cost_no_lookups_even_after_a_restart(proxied, proxy, put, tmp_path):
    store = proxied(cache_dir=tmp_path)
    copies = [await put(store), await put(store, LARGE, f"x-{NAME}")]
    assert await cost(proxy, store.list()) == (copies, ["LIST", "LIST", "LIST"])
    written = (tmp_path / "s3-copies.jsonl").stat()

    restarted = proxied(cache_dir=tmp_path)
    assert await cost(proxy, restarted.stat(NAME)) == (copies[0], ["HEAD"])
    assert await cost(proxy, restarted.list()) == (copies, ["LIST", "LIST", "LIST"])
    assert (tmp_path / "s3-copies.jsonl").stat().st_mtime_ns == written.st_mtime_ns


async def test_the_cache_does_not_grow_while_listing_is_refused(proxied, proxy, put, tmp_path):
    proxy.answer(403, "AccessDenied", lambda r: r.method not in ("PUT", "POST"))
    store = proxied(cache_dir=tmp_path)
    await put(store)
    with pytest.raises(PermanentError):
        await store.list()
    await put(store, name="later-n1-1729899999")
    await store.close()
    assert NAME not in (tmp_path / "s3-copies.jsonl").read_text()


async def test_a_passing_refusal_leaves_the_cache(proxied, proxy, put):
    store = proxied()
    copy = await put(store)
    await store.list()
    proxy.answer(403, "AccessDenied", times=1)
    with pytest.raises(PermanentError):
        await store.list()
    assert await cost(proxy, store.list()) == ([copy], ["LIST", "LIST", "LIST"])


async def test_notes_that_were_read_before_a_failure_are_not_read_again(proxied, proxy):
    notes = proxied().notes
    for label in "abc":
        await notes.put(label, Deletion(names=(label,)))
    proxy.answer(403, "AccessDenied", lambda request: request.path.endswith(".c"), times=1)
    with pytest.raises(PermanentError):
        await notes.all(Deletion)
    found, requests = await cost(proxy, notes.all(Deletion))
    assert ([note.names for note in found.values()], requests) == ([("a",), ("b",), ("c",)], ["GET", "LIST"])


async def test_a_replaced_copy_is_looked_up_again(proxied, put):
    watchers, writer = [proxied(), proxied()], proxied()
    old = await put(writer)
    assert [await watcher.list() for watcher in watchers] == [[old], [old]]
    await writer.delete(NAME)
    new = await put(writer, SMALL[::-1])
    assert (await watchers[0].list(), await watchers[1].stat(NAME)) == ([new], new)


@pytest.mark.parametrize("damage", ["cut", "changed", "unwritable"])
async def test_a_damaged_cache_does_no_harm(proxied, put, tmp_path, damage):
    directory = tmp_path / "cache"
    store = proxied(cache_dir=directory)
    copy = await put(store)
    await store.close()
    file = directory / "s3-copies.jsonl"
    content = file.read_bytes()
    file.write_bytes(content[:-20] if damage == "cut" else content.replace(b"round-1", b"round-2"))
    if damage == "unwritable":
        shutil.rmtree(directory)
        directory.write_bytes(b"a file")
    assert await proxied(cache_dir=directory).list() == [copy]


async def test_a_copy_deleted_during_a_listing_is_left_out(proxied, proxy, put, make_s3, minio, bucket):
    direct = make_s3(minio, bucket)
    await put(direct)
    hold = proxy.hold(lambda r: r.method == "HEAD")
    listing = asyncio.create_task(proxied().list())
    await async_wait_until(lambda: hold.hits)
    await direct.delete(NAME)
    hold.release()
    assert await listing == []


@pytest.mark.parametrize("page", ["<html><p>Log in</p></html>", "<!doctype html><p>Log in", ""])
async def test_a_web_page_is_not_an_empty_folder(make_s3, minio, page):
    async def console(_):
        return web.Response(text=page)

    async with RawTestServer(console, host="127.0.0.1") as server:
        with pytest.raises(CoordinatorError, match="ListObjectsV2 of s3://bucket/prod/"):
            await make_s3(minio, "bucket", endpoint=f"127.0.0.1:{server.port}").list()


async def test_an_unreadable_sidecar_is_not_a_missing_one(proxied, proxy, put):
    await put(proxied())
    proxy.answer(403, "AccessDenied", lambda r: "/.metadata/" in r.path)
    for call in (proxied().list(), proxied().stat(NAME)):
        with pytest.raises(PermanentError, match=r"GetObject.*AccessDenied"):
            await call


async def test_each_delete_is_one_request_and_the_sidecar_goes_last(proxied, proxy, put, bucket):
    store = proxied()
    await put(store)
    await cost(proxy, store.delete(NAME))
    assert [(r.method, r.path) for r in proxy.requests] == [
        ("DELETE", f"/{bucket}/prod/{NAME}"),
        ("DELETE", f"/{bucket}/prod/.metadata/{NAME}"),
    ]


async def test_a_broken_download_goes_on_where_it_was(proxied, proxy, put):
    store = proxied()
    await put(store, LARGE)
    proxy.slow(times=1, bytes_per_second=1 << 20)
    chunks = store.read(NAME)
    first = await anext(chunks)
    proxy.cut()
    proxy.restore()
    assert first + b"".join([chunk async for chunk in chunks]) == LARGE
    assert "range" in proxy.requests[-1].headers


async def test_a_silent_server_is_given_up_after_three_attempts(proxied, proxy):
    stall = proxy.stall()
    with pytest.raises(TransientError, match=r"GetObject.*no progress for 1 s"):
        await read(proxied(timeout=1))
    assert stall.hits == 3
