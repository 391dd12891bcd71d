"""Each fault is reported, and heals with no restart and no command once it ends.

Also the job that sets the metrics from the stores, when it runs during a round or as the service stops.
"""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from coordinator.app.maintenance import StoreMeter
from coordinator.backup import save as saving
from coordinator.core.errors import PermanentError, TransientError
from coordinator.core.tasks import repeat
from coordinator.core.timeouts import TIMEOUTS, Timeouts
from tests.support.catalog import assert_agreement, failure_records, stored
from tests.support.corruption import raise_alarm
from tests.support.faults import contents, healed, uploads
from tests.support.hosts import write
from tests.support.interleaving import Gate
from tests.support.metrics import metric
from tests.support.services import coordinator_on, coordinator_with, local_only, save, serving
from tests.support.tcp_proxy import TcpProxy
from tests.support.waiting import async_wait_until

pytestmark = pytest.mark.usefixtures("small_parts")


def is_copy_write(request):
    return request.method == "PUT" and "/.metadata/" not in request.path


S3_FAULTS = {
    "down": (lambda proxy: proxy.refuse(), "connect"),
    "stalled": (lambda proxy: proxy.stall(), "no progress"),
    "resetting": (lambda proxy: proxy.reset(), "reset"),
    "503": (lambda proxy: proxy.answer(503, "SlowDown", is_copy_write), "SlowDown"),
    "403": (lambda proxy: proxy.answer(403, "AccessDenied"), "AccessDenied"),
}


@pytest.mark.parametrize("fault", S3_FAULTS)
@pytest.mark.endurance
async def test_an_s3_fault_is_reported_and_the_copy_is_sent_when_it_ends(rig, proxy, fault):
    begin, cause = S3_FAULTS[fault]
    timeout = "500ms" if fault == "stalled" else None
    async with serving(rig.settings(etcd_s3_endpoint=proxy.endpoint, etcd_s3_timeout=timeout)) as coordinator:
        begin(proxy)
        round_ = await save(coordinator, nodes=["n1"])

        local, s3 = round_.snapshots
        assert (round_.protects, local.error) == (False, None)
        assert cause in s3.error
        (record,) = await async_wait_until(lambda: failure_records(rig))
        assert cause in record["status"]["error"]["message"]
        await async_wait_until(lambda: "ETCDSnapshotFailed" in [e["reason"] for e in rig.kube.events()])
        assert metric(coordinator, "snapshot_failures_total") == 1
        await async_wait_until(lambda: metric(coordinator, "pending_uploads") == 1)

        proxy.clear()
        await healed(rig, 2)
        await async_wait_until(lambda: metric(coordinator, "pending_uploads") == 0)
    on_disk, in_s3 = contents(rig)
    assert on_disk == in_s3


async def test_an_upload_whose_answers_are_lost_is_stored_once(rig, proxy):
    async with serving(rig.settings(etcd_s3_endpoint=proxy.endpoint)) as coordinator:
        proxy.reset(is_copy_write, response=True)
        assert (await save(coordinator, nodes=["n1"])).status == "partial"
        await healed(rig, 2)


@pytest.mark.endurance
async def test_a_multipart_upload_that_could_not_be_aborted_goes_when_s3_returns(rig, proxy, large_etcd):
    settings = rig.settings("n1", large_etcd.settings(), etcd_s3_endpoint=proxy.endpoint)
    async with serving(settings) as coordinator:
        proxy.reset(lambda request: "uploadId" in request.query)
        assert (await save(coordinator)).status == "partial"
        assert uploads(rig)
        proxy.clear()
        await healed(rig, 2)


@pytest.mark.endurance
async def test_what_happened_while_the_api_server_was_down_is_recorded_afterwards(rig, tmp_path):
    with TcpProxy(rig.kube.url) as api:
        settings = rig.settings(kubeconfig=rig.kube.write_kubeconfig(tmp_path / "config", url=api.url))
        async with serving(settings) as coordinator:
            old = await save(coordinator, nodes=["n1"])
            api.cut()
            new = await save(coordinator, nodes=["n1"])
            deleted = await coordinator.retention.delete(old.snapshots[0].name)
            assert (new.status, new.catalog, deleted.catalog) == ("ok", "pending", "pending")
            assert metric(coordinator, "catalog_errors_total") > 0
            api.restore()
            await healed(rig, 2)
    assert stored(rig).keys() == {copy.location for copy in new.snapshots}


@pytest.mark.parametrize("frozen", [["n3"], ["n2", "n3"]], ids=["one-member", "quorum"])
@pytest.mark.endurance
async def test_members_that_thaw_are_saved_again(etcd, tmp_path, frozen):
    async with coordinator_with(local_only(etcd, tmp_path), timeouts=Timeouts(quorum=2)) as coordinator:
        for node in frozen:
            etcd[node].freeze()
        round_ = await save(coordinator, nodes=frozen if len(frozen) == 1 else [])
        assert [copy.node for copy in round_.snapshots if copy.error] == frozen
        assert not round_.protects
        assert metric(coordinator, "snapshot_failures_total") == len(frozen)
        assert metric(coordinator, "last_success_timestamp_seconds") == 0  # Not even for n1's stale copy.

        for node in frozen:
            etcd[node].thaw()
        coordinator.etcd.timeouts = TIMEOUTS  # An election may take longer.
        round_ = await save(coordinator)
    assert (round_.status, [copy.quorum for copy in round_.snapshots]) == ("ok", [True] * 3)


@pytest.mark.endurance
async def test_ticks_during_a_slow_stream_are_counted_and_a_manual_save_leaves_nothing(
    rig, large_etcd, monkeypatch
):
    settings = rig.settings("n1", large_etcd.settings(), etcd_snapshot_schedule_cron="@every 1s")
    capture, streaming, release = saving.capture, asyncio.Event(), asyncio.Event()

    async def slow_capture(*arguments):
        streaming.set()
        await release.wait()
        await capture(*arguments)

    monkeypatch.setattr(saving, "capture", slow_capture)
    async with serving(settings) as coordinator:
        await streaming.wait()
        manual = asyncio.create_task(save(coordinator))
        await async_wait_until(lambda: metric(coordinator, "skipped_ticks_total") >= 2)
        assert coordinator.rounds.running == 2
        coordinator.rounds.accepting = False
        release.set()
        assert (await manual).status == "ok"
        await healed(rig, 4)
    assert_agreement(rig, 4)


@pytest.mark.parametrize(
    ("status", "body"), [(503, '"no healthy upstream"'), (200, "[]"), (200, '{"ok": true}')]
)
async def test_a_proxy_that_answers_for_the_api_server_stops_no_save(etcd, tmp_path, status, body):
    async def answer(_):
        return web.json_response(text=body, status=status)

    async with RawTestServer(answer, host="127.0.0.1") as proxy:
        kubeconfig = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{proxy.port}"}}],
            "users": [{"name": "u", "user": {"token": "t"}}],
        }
        instance = coordinator_on(etcd, tmp_path, kubeconfig=write(tmp_path / "kubeconfig", kubeconfig))
        async with coordinator_with(instance.settings) as coordinator:
            round_ = await save(coordinator, nodes=["n1"])
    assert (round_.status, round_.catalog) == ("ok", "pending")


async def test_a_periodic_job_outlives_its_own_bug():
    calls = []

    async def job():
        calls.append(1)
        raise KeyError

    task = asyncio.create_task(repeat(job, 3600, timeouts=Timeouts(first_retry=0.01)))
    await async_wait_until(lambda: len(calls) > 1)
    task.cancel()
    await asyncio.wait([task])


@pytest.mark.parametrize("scope", ["cluster", "node"])
async def test_without_quorum_the_journal_piles_up_no_copies(etcd, tmp_path, scope):
    settings = local_only(etcd, tmp_path) | {"scope": scope, "api-token": "a-shared-token"}
    async with coordinator_with(settings, timeouts=Timeouts(discovery=1, quorum=1)) as coordinator:
        for node in ("n2", "n3"):
            etcd[node].freeze()
        with pytest.raises(TransientError, match="quorum"):
            await coordinator.journal.save_base()
        assert await coordinator.storage.local.list() == []


@pytest.mark.parametrize("code", ["", "NoSuchBucket"], ids=["a proxy's", "no bucket"])
async def test_a_404_that_is_not_about_the_object_does_not_pass_for_its_absence(rig, proxy, code):
    async with coordinator_with(rig.settings(etcd_s3_endpoint=proxy.endpoint)) as coordinator:
        _, copy = (await save(coordinator, nodes=["n1"])).snapshots
        proxy.answer(404, code)
        with pytest.raises(PermanentError, match="HTTP 404"):
            await coordinator.storage.s3.stat(copy.name)
        assert (await coordinator.retention.release(copy.name)).status != "ok"
        assert (await coordinator.retention.delete(copy.name)).status != "ok"


async def measured_success(coordinator):
    meter = StoreMeter(
        coordinator.rosters, coordinator.rounds.doubts, coordinator.metrics, coordinator.supervisor
    )
    assert await meter.measure(coordinator.storage.local)
    assert metric(coordinator, "copies") == 1
    return metric(coordinator, "last_success_timestamp_seconds")


@pytest.mark.parametrize("corrupt", [True, False], ids=["corrupt", "healthy"])
async def test_a_listed_copy_is_a_success_only_once_its_comparison_has_cleared_it(
    make_etcd, tmp_path, corrupt
):
    etcd = make_etcd(size=1)
    if corrupt:
        raise_alarm(etcd, "CORRUPT", "n1")
    async with coordinator_with(coordinator_on(etcd, tmp_path).settings) as coordinator:
        comparing = Gate(coordinator.rounds.members, "judge")
        marking = Gate(coordinator.rounds.notes, "flush")
        saving = asyncio.create_task(save(coordinator))
        await comparing.reached()
        seen = [await measured_success(coordinator)]
        comparing.open()
        await marking.reached()
        seen.append(await measured_success(coordinator))
        marking.open()
        [copy] = (await saving).snapshots
        seen.append(await measured_success(coordinator))
    cleared = 0 if corrupt else copy.created.timestamp()
    assert seen == [0, cleared, cleared]


async def test_a_suspect_copy_whose_note_is_refused_is_no_success(tmp_path, monkeypatch, alarmed):
    async def refuse(*_):
        raise TransientError("refused")

    async with coordinator_with(coordinator_on(alarmed, tmp_path).settings) as coordinator:
        monkeypatch.setattr(coordinator.rounds.notes, "flush", refuse)
        await save(coordinator)
        assert await measured_success(coordinator) == 0


async def test_a_periodic_job_that_is_woken_as_it_is_cancelled_ends():
    class Wake(asyncio.Event):
        async def wait(self):
            waiting.set()
            return await super().wait()

    async def job():
        return True

    for turns in range(4):  # Of the event loop, between the two.
        wake, waiting = Wake(), asyncio.Event()
        repeating = asyncio.create_task(repeat(job, 3600, wake, Timeouts(first_retry=0)))
        await waiting.wait()
        wake.set()
        for _ in range(turns):
            await asyncio.sleep(0)
        repeating.cancel()
        await asyncio.wait([repeating], timeout=5)
        assert repeating.cancelled(), f"still running, after {turns} turns"
