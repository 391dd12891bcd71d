"""Late uploads of pending saves, as they meet holds, deletes, other writers and damaged copies."""

import asyncio
import shutil

import pytest

from coordinator.core.times import now
from coordinator.repository.note_types import Hold
from coordinator.repository.notes import list_with_notes
from coordinator.retention.models import HoldRequest
from tests.support.catalog import failure_records, stored
from tests.support.faults import contents, healed, pending, uploads
from tests.support.interleaving import Gate, settle
from tests.support.metrics import metric
from tests.support.restores import flipped
from tests.support.services import ask, coordinator_with, save, serving
from tests.support.stores import makes_copy_appear
from tests.support.waiting import async_wait_until

pytestmark = pytest.mark.usefixtures("small_parts")


@pytest.fixture
async def here(rig, proxy, request):
    """A coordinator that replicates only when the test calls `catch_up`."""
    etcd = request.getfixturevalue("large_etcd").settings() if getattr(request, "param", False) else {}
    async with coordinator_with(rig.settings("n1", etcd, etcd_s3_endpoint=proxy.endpoint)) as coordinator:
        yield coordinator


@pytest.fixture
async def elsewhere(rig, proxy):
    async with coordinator_with(rig.settings("n2", etcd_s3_endpoint=proxy.endpoint)) as coordinator:
        yield coordinator


@pytest.fixture
async def waiting(here, proxy):
    """The name of a snapshot whose upload has failed. S3 is back."""
    proxy.answer(403, "AccessDenied", lambda request: request.method in ("PUT", "POST"))
    local, s3 = (await save(here, nodes=["n1"])).snapshots
    assert (local.error, bool(s3.error)) == (None, True)
    assert not await here.replicator.catch_up()
    proxy.clear()
    return local.name


async def lose_the_answer_to_the_upload(proxy, here):
    proxy.answer(403, "AccessDenied", makes_copy_appear, response=True)
    assert not await here.replicator.catch_up()
    proxy.clear()


@pytest.mark.endurance
async def test_what_a_command_could_not_upload_is_sent_by_the_next_service(rig, proxy):
    proxy.answer(403, "AccessDenied")
    saved = ask(rig.instance(etcd_s3_endpoint=proxy.endpoint), "save", code=3)
    assert sum(bool(copy["error"]) for copy in saved["snapshots"]) == 3
    async with serving(rig.settings(etcd_s3_endpoint=proxy.endpoint)) as coordinator:
        await async_wait_until(lambda: metric(coordinator, "pending_uploads") == 3)
    assert len(failure_records(rig)) == 3

    proxy.clear()
    async with serving(rig.settings(etcd_s3_endpoint=proxy.endpoint)):
        await healed(rig, 6)
    on_disk, in_s3 = contents(rig)
    assert on_disk == in_s3


async def test_all_uploads_count_as_waiting_from_the_start_of_the_first_pass(here, proxy):
    proxy.answer(403, "AccessDenied", lambda request: request.method in ("PUT", "POST"))
    await save(here)
    proxy.clear()
    hold = proxy.hold(makes_copy_appear)
    late = asyncio.create_task(here.replicator.catch_up())
    await async_wait_until(lambda: hold.hits)
    assert metric(here, "pending_uploads") == 3
    hold.release()
    assert await late
    assert metric(here, "pending_uploads") == 0


async def test_a_key_that_may_only_put_uploads_late_too(rig, proxy, here, waiting):
    proxy.answer(403, "AccessDenied", lambda request: request.method != "PUT")
    assert await here.replicator.catch_up()
    await healed(rig, 2)


async def test_a_hold_follows_the_copy(here, waiting):
    await here.retention.hold(waiting, HoldRequest())
    assert await here.replicator.catch_up()
    assert await here.storage.s3.notes.get(Hold, waiting)


@pytest.mark.parametrize("history", ["answer lost", "name taken"])
async def test_a_hold_that_s3_missed_reaches_the_copy_however_it_got_there(
    rig, proxy, here, waiting, history
):
    if history == "answer lost":
        await lose_the_answer_to_the_upload(proxy, here)
    else:
        rig.minio.client.put_object(Bucket=rig.bucket, Key=f"{rig.folder}/{waiting}", Body=b"theirs")
    await here.storage.local.notes.put(waiting, Hold())
    assert await here.replicator.catch_up()
    [ours] = [copy for copy in await list_with_notes(here.storage.s3) if copy.origin]
    assert ours.hold


async def test_a_local_hold_does_not_shorten_one_in_s3(here, waiting):
    await here.storage.local.notes.put(waiting, Hold(until=now()))
    await here.storage.s3.notes.put(waiting, Hold())
    assert await here.replicator.catch_up()
    assert await here.storage.s3.notes.get(Hold, waiting) == Hold()


async def test_an_upload_that_always_fails_takes_turns_with_one_that_failed_more_often(proxy, here, waiting):
    proxy.answer(403, "AccessDenied", lambda request: request.method in ("PUT", "POST"))
    for _ in range(3):
        assert not await here.replicator.catch_up()
    hopeless, _ = (await save(here, nodes=["n2"])).snapshots
    proxy.clear()
    proxy.answer(403, "AccessDenied", lambda request: hopeless.name in request.path)
    for _ in range(2):
        assert not await here.replicator.catch_up()
    assert await here.storage.s3.stat(waiting)


async def test_an_old_upload_that_lands_after_its_delete_does_not_stay(rig, proxy, here, waiting):
    await lose_the_answer_to_the_upload(proxy, here)
    [intent] = pending(rig)
    intent.rename(intent.with_name("1700000000000000000-long-ago.json"))
    assert await here.intents.withdraw(waiting)
    assert await here.replicator.catch_up()
    assert not await here.storage.s3.stat(waiting)


async def test_a_delete_that_fails_halfway_leaves_no_record_of_the_copy_that_went(rig, proxy, here):
    _, copy = (await save(here, nodes=["n1"])).snapshots
    proxy.answer(
        403, "AccessDenied", lambda request: request.method == "DELETE" and "/.metadata/" in request.path
    )
    assert (await here.retention.delete(copy.name, "s3")).status != "ok"
    assert not await here.storage.s3.stat(copy.name)
    await async_wait_until(lambda: copy.location not in {r["spec"]["location"] for r in rig.kube.records()})


async def test_a_name_taken_meanwhile_is_left_to_its_owner(rig, here, waiting):
    rig.minio.client.put_object(Bucket=rig.bucket, Key=f"{rig.folder}/{waiting}", Body=b"theirs")
    assert await here.replicator.catch_up()
    (local, _), (s3, _) = contents(rig)
    assert s3.pop(waiting) == b"theirs"
    assert list(s3.values()) == [local[waiting]]
    await async_wait_until(lambda: not failure_records(rig))


async def test_a_delete_while_s3_is_down_calls_the_upload_off(rig, proxy, here, waiting):
    proxy.answer(403, "AccessDenied")
    await here.retention.delete(waiting, "s3")
    proxy.clear()
    assert await here.replicator.catch_up()
    await healed(rig, 1)


async def test_what_another_instance_deleted_is_not_sent(rig, proxy, here, elsewhere, waiting):
    await elsewhere.retention.delete(waiting)
    proxy.requests.clear()
    assert await here.replicator.catch_up()
    assert not any(map(makes_copy_appear, proxy.requests))
    await healed(rig, 1)


@pytest.mark.parametrize("deleter", ["here", "elsewhere"])
async def test_what_is_deleted_during_its_late_upload_does_not_stay(
    rig, proxy, here, elsewhere, waiting, deleter
):
    in_flight = proxy.hold(makes_copy_appear)
    late = asyncio.create_task(here.replicator.catch_up())
    await async_wait_until(lambda: in_flight.hits)
    await (here if deleter == "here" else elsewhere).retention.delete(waiting, "s3")
    in_flight.release()
    assert await late
    await healed(rig, 1)


@pytest.mark.endurance
async def test_what_is_deleted_during_its_first_upload_does_not_stay(rig, proxy):
    async with serving(rig.settings(etcd_s3_endpoint=proxy.endpoint)) as coordinator:
        in_flight = proxy.hold(makes_copy_appear)
        saving = asyncio.create_task(save(coordinator, nodes=["n1"]))
        await async_wait_until(lambda: in_flight.hits and stored(rig))
        (path,) = rig.snapshot_dir().iterdir()
        await coordinator.retention.delete(path.name)
        in_flight.release()
        await saving
        await healed(rig, 0)


async def test_a_running_upload_is_not_taken_for_an_abandoned_one(rig, proxy, large_etcd):
    settings = rig.settings("n1", large_etcd.settings(), etcd_s3_endpoint=proxy.endpoint)
    async with coordinator_with(settings) as one, coordinator_with(settings) as other:
        in_flight = proxy.hold(makes_copy_appear)
        saving = asyncio.create_task(save(one))
        await async_wait_until(lambda: in_flight.hits)
        assert await other.replicator.catch_up()
        assert uploads(rig) and pending(rig)
        in_flight.release()
        assert (await saving).status == "ok"
        await healed(rig, 2)


@pytest.mark.parametrize("here", [False, True], ids=["small", "multipart"], indirect=True)
async def test_a_copy_that_rots_between_two_tries_is_not_sent(rig, here, waiting):
    with (rig.snapshot_dir() / waiting).open("r+b") as file:
        file.seek(5000)
        file.write(b"rot")
    assert await here.replicator.catch_up()

    assert (rig.minio.keys(rig.bucket), uploads(rig), pending(rig)) == ([], [], [])
    assert metric(here, "snapshot_failures_total") == 2
    await async_wait_until(lambda: "has changed since it was saved" in str(failure_records(rig)))


async def test_losing_the_state_directory_loses_no_copy(rig, here, waiting):
    shutil.rmtree(rig.scratch / "n1" / "state")
    assert await here.replicator.catch_up()
    assert (await save(here, nodes=["n1"])).status == "ok"
    assert len(stored(rig)) == 3


async def test_a_hold_that_is_seen_too_late_fails_the_delete_and_keeps_the_copy(rig, proxy, here, waiting):
    """The first look for a hold meets an outage. The upload got through, but its answer did not."""
    await lose_the_answer_to_the_upload(proxy, here)
    await here.storage.s3.notes.put(waiting, Hold())
    outage = proxy.answer(403, "AccessDenied", times=1)
    report = await here.retention.delete(waiting, "s3")
    assert outage.hits and report.refused and report.status != "ok"
    assert "'coordinator release'" in report.copies[-1].reason
    assert await here.replicator.catch_up()
    assert await here.storage.s3.stat(waiting)


async def test_a_local_hold_keeps_the_s3_copy_from_a_late_upload_that_finds_it_deleted(proxy, here, waiting):
    await lose_the_answer_to_the_upload(proxy, here)
    await here.storage.local.notes.put(waiting, Hold())
    assert await here.intents.withdraw(waiting)
    assert await here.replicator.catch_up()
    assert await here.storage.s3.stat(waiting)


@pytest.mark.parametrize("step", ["status", "record"])
async def test_giving_up_is_finished_after_a_stop_and_counted_once(rig, here, waiting, step):
    local = here.storage.local.directory / waiting
    local.write_bytes(flipped(local.read_bytes()))
    gate = (
        Gate(here.replicator.uploader.given_up, "add") if step == "status" else Gate(here.catalog, "forget")
    )
    stopped = asyncio.create_task(here.replicator.catch_up())
    await gate.reached()
    stopped.cancel()
    await asyncio.wait([stopped])

    assert await here.replicator.catch_up()
    await settle(here)
    [record] = failure_records(rig)
    assert "the upload is given up" in record["status"]["error"]["message"]
    assert metric(here, "given_up_uploads_total") == 1
