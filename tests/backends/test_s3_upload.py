"""Uploads to S3: their parts, headers, retries, races and aborts.

Also which unfinished uploads are aborted, and what a store may ask of its clients: to slow down, to begin an
upload again, or to leave a header out.
"""

import asyncio
import base64
import hashlib
import time
from dataclasses import replace
from datetime import timedelta

import pytest

from coordinator.backends.retries import RetryPolicy
from coordinator.backends.s3 import transport
from coordinator.core.errors import (
    CoordinatorError,
    DamagedError,
    NameTakenError,
    PermanentError,
    TransientError,
)
from coordinator.core.scheduler import Clock
from coordinator.core.times import now
from coordinator.repository.sidecars import Origin, Stamp
from tests.support.stores import (
    LARGE,
    NAME,
    PART,
    SMALL,
    STAMP,
    both_sizes,
    is_complete,
    is_part,
    is_sidecar_write,
    makes_copy_appear,
    options_for,
    other_bytes,
    read,
    sha256,
)
from tests.support.waiting import async_wait_until

KEY = f"prod/{NAME}"


@both_sizes
async def test_objects_carry_the_types_and_labels_of_k3s(make_s3, minio, bucket, put, content):
    def described(key):
        answer = minio.client.head_object(Bucket=bucket, Key=key)
        return answer["ContentType"], answer["Metadata"]

    await put(make_s3(minio, bucket), content)
    labels = {"k3s-cluster-id": "uid-1", "k3s-node-name": "n1", "k3s-token-hash": "0123456789ab"}
    labels["coordinator-format"] = "1"
    assert described(KEY) == ("application/octet-stream", labels)
    assert described(f"prod/.metadata/{NAME}") == ("application/json", labels)

    rke2 = make_s3(minio, bucket, distribution="rke2", folder="")
    await put(rke2, content, f"{NAME}.zip", Stamp(Origin("p", "n2", "r", "scheduled"), {}))
    labels = {"rke2-node-name": "n2", "coordinator-format": "1"}
    assert described(f"{NAME}.zip") == ("application/zip", labels)


async def test_equal_parts_follow_the_spool_and_wait_for_its_seal(proxied, proxy, open_spool):
    store = proxied()
    async with open_spool() as spool:
        task = asyncio.create_task(store.put(NAME, spool, STAMP))
        for start in range(0, len(LARGE), 777_777):
            spool.write(LARGE[start : start + 777_777])
            await asyncio.sleep(0)
        await async_wait_until(lambda: sum(is_part(r) and r.status == 200 for r in proxy.requests) == 2)
        assert not any(is_complete(r) or is_sidecar_write(r) for r in proxy.requests)
        spool.seal(sha256(LARGE))
        await task
    assert [int(r.headers["content-length"]) for r in proxy.requests if is_part(r)] == [PART, PART, 1000]
    assert is_sidecar_write(proxy.requests[-2]) and is_complete(proxy.requests[-1])


async def test_four_parts_are_in_flight_across_all_uploads(proxied, proxy, put):
    store, hold = proxied(), proxy.hold(is_part)
    uploads = asyncio.gather(*(put(store, LARGE, f"{prefix}-{NAME}") for prefix in "ab"))
    await async_wait_until(lambda: hold.hits >= 4)
    assert await store.list() == []  # Other requests still pass.
    assert sum(map(is_part, proxy.requests)) == 4
    hold.release()
    assert len(await uploads) == 2


@both_sizes
async def test_bodies_are_plain_and_signed(proxied, proxy, put, content):
    await put(proxied(), content)
    writes = [r.headers for r in proxy.requests if r.method == "PUT"]
    assert sha256(content[:PART]) in [headers["x-amz-content-sha256"] for headers in writes]
    assert all("content-length" in headers for headers in writes)
    names = {name for r in proxy.requests for name in r.headers}
    assert not names & {"transfer-encoding", "content-encoding", "x-amz-trailer", "expect"}
    assert not [name for name in names if "checksum" in name]


async def test_bytes_that_change_on_the_way_are_refused(make_s3, minio, bucket, put, monkeypatch):
    monkeypatch.setattr(transport.Body, "compute_sha256", lambda _: sha256(b"what was hashed"))
    with pytest.raises(TransientError, match="XAmzContentSHA256Mismatch"):
        await put(make_s3(minio, bucket), LARGE)
    assert minio.keys(bucket) == []


async def test_a_store_that_demands_md5_gets_it(proxied, proxy, put):
    proxy.answer(400, "MissingContentMD5", lambda r: r.method == "PUT" and "content-md5" not in r.headers)
    await put(proxied())
    assert base64.b64decode(proxy.requests[-1].headers["content-md5"]) == hashlib.md5(SMALL).digest()


@pytest.mark.endurance
async def test_a_slow_link_outlasts_the_timeout(proxied, proxy, put):
    """A part of the real size needs four times the timeout, and megabytes wait in socket buffers."""
    size = 16 << 20
    proxy.slow(when=is_part, bytes_per_second=size / 8)
    copy = await put(proxied(timeout=2, tuning={"part_size": size}), bytes(size))
    assert copy.size == size and sum(map(is_part, proxy.requests)) == 1


@pytest.mark.parametrize("fault", ["stall", "reset", "slow-down"])
async def test_only_the_failed_part_is_sent_again(proxied, proxy, put, fault):
    second = {"when": lambda r: r.query.get("partNumber") == "2", "times": 1 if fault == "stall" else 2}
    proxy.answer(503, "SlowDown", **second) if fault == "slow-down" else getattr(proxy, fault)(**second)
    store = proxied(timeout=4)
    await put(store, LARGE)
    sent = sorted(r.query["partNumber"] for r in proxy.requests if is_part(r))
    assert sent == ["1", *"2" * (second["times"] + 1), "3"]
    assert await read(store) == LARGE


async def test_a_failing_part_gets_three_attempts_and_the_upload_is_aborted(
    proxied, proxy, put, minio, bucket
):
    fault = proxy.reset(lambda r: r.query.get("partNumber") == "3")
    with pytest.raises(TransientError, match=f"UploadPart of s3://{bucket}/{KEY}.*reset"):
        await put(proxied(), LARGE)
    assert (fault.hits, minio.unfinished_uploads(bucket), minio.keys(bucket)) == (3, [], [])


@pytest.mark.parametrize("ending", [DamagedError, asyncio.CancelledError])
async def test_an_upload_that_ends_early_is_aborted(proxied, proxy, open_spool, minio, bucket, ending):
    stall = proxy.stall(is_part)
    async with open_spool() as spool:
        spool.write(LARGE)
        task = asyncio.create_task(proxied().put(NAME, spool, STAMP))
        await async_wait_until(lambda: stall.hits)
        assert minio.unfinished_uploads(bucket)
        task.cancel() if ending is asyncio.CancelledError else spool.fail(DamagedError("bad trailer"))
        with pytest.raises(ending):
            await task
    assert (minio.unfinished_uploads(bucket), minio.keys(bucket)) == ([], [])


async def test_an_upload_cancelled_before_it_has_an_id_is_aborted(proxied, proxy, put, minio, bucket):
    hold = proxy.hold(lambda r: "uploads" in r.query, response=True)
    task = asyncio.create_task(put(proxied(), LARGE))
    await async_wait_until(lambda: hold.hits)
    task.cancel()
    hold.release()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert minio.unfinished_uploads(bucket) == []


@both_sizes
@pytest.mark.parametrize("step", [is_sidecar_write, makes_copy_appear])
async def test_a_lost_answer_is_not_taken_for_a_rival(proxied, proxy, put, content, step):
    fault = proxy.reset(step, times=1, response=True)
    copy = await put(proxied(), content)
    assert fault.hits == 1 and await proxied().list() == [copy]


@both_sizes
async def test_a_k3s_copy_that_wins_the_race_keeps_no_sidecar_of_ours(
    proxied, proxy, put, minio, bucket, content
):
    hold = proxy.hold(makes_copy_appear)
    task = asyncio.create_task(put(proxied(), content))
    await async_wait_until(lambda: hold.hits)
    minio.client.put_object(Bucket=bucket, Key=KEY, Body=other_bytes(content))
    hold.release()
    with pytest.raises(NameTakenError):
        await task
    assert (minio.keys(bucket), minio.unfinished_uploads(bucket)) == ([KEY], [])
    assert minio.read(bucket, KEY) == other_bytes(content)


@both_sizes
async def test_a_store_without_conditional_writes_still_overwrites_nothing(proxied, proxy, put, content):
    refusals = proxy.answer(501, "NotImplemented", is_conditional)
    store = proxied()
    await put(store, content)
    with pytest.raises(NameTakenError):
        await put(store, other_bytes(content))
    assert refusals.hits == 1 and await read(store) == content


@both_sizes
async def test_put_rights_are_enough_to_upload(proxied, proxy, put, minio, bucket, content):
    proxy.answer(403, "AccessDenied", lambda r: r.method not in ("PUT", "POST"))
    store = proxied()
    await put(store, content)
    assert all(r.path.endswith(NAME) for r in proxy.requests)  # Nothing probed the bucket.
    with pytest.raises(NameTakenError):
        await put(store, other_bytes(content))
    assert minio.read(bucket, KEY) == content
    with pytest.raises(PermanentError, match=r"GetObject.*403.*s3:GetObject"):
        await store.stat(NAME)
    with pytest.raises(PermanentError, match=r"ListObjectsV2.*AccessDenied.*s3:ListBucket"):
        await store.list()


async def test_new_options_do_not_break_an_upload_in_flight(proxied, proxy, put, minio, bucket):
    store = proxied(secret_key="the-old-secret")
    with pytest.raises(PermanentError, match="SignatureDoesNotMatch"):
        await store.list()
    options = options_for(minio, bucket, endpoint=proxy.endpoint)
    await store.configure(options)
    hold = proxy.hold(is_part)
    task = asyncio.create_task(put(store, LARGE))
    await async_wait_until(lambda: hold.hits)
    await store.configure(replace(options, timeout=200))
    await store.configure(replace(options, place=replace(options.place, folder="moved")))
    hold.release()

    assert (await task).location == f"s3://{bucket}/{KEY}"
    assert minio.read(bucket, KEY) == LARGE
    assert await store.list() == [] and store.location(NAME) == f"s3://{bucket}/moved/{NAME}"


def begin(server, bucket, keys):
    for key in keys:
        server.client.create_multipart_upload(Bucket=bucket, Key=key)


def unfinished(server, bucket):
    listed = server.client.list_multipart_uploads(Bucket=bucket).get("Uploads", [])
    return {upload["Key"]: upload["Initiated"] for upload in listed}


@pytest.mark.parametrize("kind", ["moto", "minio"])
async def test_an_interrupted_save_loses_its_own_upload_only(request, make_s3, kind):
    server = request.getfixturevalue(kind)
    bucket = server.create_bucket()
    store = make_s3(server, bucket)
    begin(server, bucket, keys := [f"prod/{NAME}", f"prod/{NAME}.zip"])
    await store.clear_remains(NAME)  # After a delete, which begins none.
    assert server.unfinished_uploads(bucket) == keys
    await store.clear_remains(NAME, "round-1")
    assert server.unfinished_uploads(bucket) == keys[1:]


async def test_the_sweep_aborts_old_uploads_of_snapshots_in_its_folder(moto, make_s3):
    """On moto, since MinIO lists no uploads by folder, and expires them by itself."""
    bucket, name = moto.create_bucket(), "on-demand-n1-1200000000"
    store = make_s3(moto, bucket)
    foreign = {f"other/{name}", f"prod/below/{name}", f"prod2/{name}", "prod/video.mp4"}
    begin(moto, bucket, [f"prod/{name}", *foreign])
    began = unfinished(moto, bucket)[f"prod/{name}"]
    await store.sweep(began - timedelta(minutes=1))
    assert f"prod/{name}" in unfinished(moto, bucket)
    await store.sweep(began + timedelta(minutes=1))
    assert unfinished(moto, bucket).keys() == foreign


async def test_a_clock_that_is_far_ahead_is_corrected_even_by_a_refusal(proxied):
    """Or the sweep would take live uploads for old ones."""
    ahead = Clock(lambda: now() + timedelta(days=365), asyncio.sleep)
    store = proxied(secret_key="not the right one", tuning={"clock": ahead})
    with pytest.raises(CoordinatorError):
        await store.list()
    assert abs(store.now() - now()) < timedelta(minutes=1)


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


@both_sizes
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

    def only_the_first(_):
        times.append(time.monotonic())
        return len(times) == 1

    proxy.answer(429, "TooManyRequests", only_the_first, headers={"Retry-After": "1"})
    assert await store.list() == [] and times[1] - times[0] >= 1
    fault = proxy.answer(429, "TooManyRequests", headers={"Retry-After": "3600"})
    with pytest.raises(TransientError, match="wait 3600 s"):
        await store.list()
    assert fault.hits == 1
