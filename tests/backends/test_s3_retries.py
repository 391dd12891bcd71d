"""What a store asks of its clients: to slow down, to begin an upload again, or to leave a header out."""

import asyncio
import time

import pytest

from coordinator.backends.retries import RetryPolicy
from coordinator.core.errors import NameTakenError, PermanentError, TransientError
from tests.support.stores import LARGE, NAME, SMALL, is_complete, makes_copy_appear, other_bytes, read
from tests.support.waiting import async_wait_until

KEY = f"prod/{NAME}"


def is_conditional(request):
    return "if-none-match" in request.headers


@pytest.mark.parametrize("rights", ["all", "put"])
async def test_an_upload_begins_again_after_a_conflict(proxied, proxy, put, minio, bucket, rights):
    proxy.answer(409, "ConditionalRequestConflict", is_complete, times=1)
    if rights == "put":
        proxy.answer(403, "AccessDenied", lambda r: r.method in ("GET", "HEAD"))
    await put(proxied(), LARGE)
    first, second = (r.query["uploadId"] for r in proxy.requests if is_complete(r))
    assert first != second and minio.read(bucket, KEY) == LARGE
    assert minio.unfinished_uploads(bucket) == []


async def test_an_upload_that_always_conflicts_ends(proxied, proxy, put, minio, bucket):
    conflict = proxy.answer(409, "ConditionalRequestConflict", is_complete)
    with pytest.raises(TransientError, match=r"409.*another client"):
        await put(proxied(), LARGE)
    assert (conflict.hits, minio.unfinished_uploads(bucket)) == (3, [])


@pytest.mark.parametrize("content", [SMALL, LARGE], ids=["small", "large"])
async def test_a_400_for_if_none_match_stops_no_upload_and_overwrites_nothing(
    proxied, proxy, put, minio, bucket, content
):
    """The rival's object appears after the first lookup, while the refused request is under way."""
    store, rival = proxied(), f"rival-{NAME}"
    hold = proxy.hold(lambda r: rival in r.path and makes_copy_appear(r), times=1)
    proxy.answer(400, "InvalidArgument", is_conditional)
    await put(store, content)
    assert await read(store) == content

    hold.status, hold.code = 400, "InvalidArgument"
    task = asyncio.create_task(put(store, content, rival))
    await async_wait_until(lambda: hold.hits)
    minio.client.put_object(Bucket=bucket, Key=f"prod/{rival}", Body=other_bytes(content))
    hold.kind = "answer"  # What it holds is refused like every other conditional write.
    hold.release()
    with pytest.raises(NameTakenError):
        await task
    assert minio.read(bucket, f"prod/{rival}") == other_bytes(content)


async def test_one_400_does_not_turn_conditional_writes_off(proxied, proxy, put):
    store = proxied()
    proxy.answer(400, "InvalidArgument", is_conditional, times=1)
    await put(store)
    assert all(is_conditional(request) for request in proxy.requests if request.method == "PUT")
    proxy.answer(400, "InvalidStorageClass", makes_copy_appear)
    with pytest.raises(PermanentError, match="etcd-s3-storage-class"):
        await put(store, name=f"b-{NAME}")
    assert is_conditional(proxy.requests[-1])


async def test_two_seconds_of_slow_down_fail_no_upload(proxied, proxy, put):
    times = []

    def in_first_two_seconds(_):
        times.append(time.monotonic())
        return times[-1] - times[0] < 2

    fault = proxy.answer(503, "SlowDown", in_first_two_seconds)
    await put(proxied())
    assert 1 <= fault.hits <= 4


async def test_throttling_that_goes_on_is_treated_as_an_outage(proxied, proxy):
    store = proxied(tuning={"retry_policy": RetryPolicy(first_pause=0)})
    fault = proxy.answer(503, "SlowDown")
    for attempts in (5, 5 + 3):
        with pytest.raises(TransientError, match="SlowDown"):
            await store.list()
        assert fault.hits == attempts


async def test_retry_after_is_obeyed_up_to_a_limit(proxied, proxy):
    store, times = proxied(), []
    proxy.answer(
        429,
        "TooManyRequests",
        lambda _: times.append(time.monotonic()) or not times[1:],
        headers={"Retry-After": "1"},
    )
    assert await store.list() == [] and times[1] - times[0] >= 1
    fault = proxy.answer(429, "TooManyRequests", headers={"Retry-After": "3600"})
    with pytest.raises(TransientError, match="wait 3600 s"):
        await store.list()
    assert fault.hits == 1
