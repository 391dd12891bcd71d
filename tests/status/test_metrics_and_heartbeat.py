"""The metrics that alerts depend on, and the heartbeat."""

import json

import pytest

from coordinator.core.errors import UsageError
from coordinator.core.timeouts import Timeouts
from coordinator.core.times import now
from coordinator.repository.note_types import Drill
from coordinator.repository.notes import record_drill
from coordinator.rig.instance import Instance
from tests.support.http_clients import Answer, stub_server
from tests.support.metrics import samples
from tests.support.services import coordinator_with, local_only, save, serving
from tests.support.waiting import async_wait_until, wait_until


def gauge(instance, name):
    return {tuple(sorted(s.labels.values())): s.value for s in samples(instance, name)}


@pytest.fixture
def settings(etcd, minio, tmp_path):
    return local_only(etcd, tmp_path) | minio.settings(minio.create_bucket())


@pytest.mark.endurance
async def test_last_success_and_last_drill_are_right_after_a_restart(settings, tmp_path):
    """The newest copy is damaged, and n3 has never been saved."""
    async with coordinator_with(settings) as coordinator:
        older = (await save(coordinator, nodes=["n1", "n2"])).snapshots
        newer = (await save(coordinator, nodes=["n1"])).snapshots
        s3, time = coordinator.storage.s3, now().replace(microsecond=0)
        await record_drill(s3, older[0].name, Drill(result="good", depth="boot", time=time))
        await record_drill(s3, newer[0].name, Drill(result="damaged", time=time))

    more = {"log-format": "json", "etcd-snapshot-schedule-cron": "off", "drill-schedule-cron": "off"}
    with Instance(tmp_path / "instance", settings | more) as instance:
        wait_until(lambda: len(gauge(instance, "copies")) == 2, "both stores to be measured")
        n1, n2, n1_newer = (copy.created.timestamp() for copy in (older[0], older[2], newer[0]))
        assert gauge(instance, "last_success_timestamp_seconds") == {
            ("local", "n1"): n1_newer,
            ("n1", "s3"): n1,
            ("local", "n2"): n2,
            ("n2", "s3"): n2,
            ("local", "n3"): 0,
            ("n3", "s3"): 0,
        }
        assert gauge(instance, "last_good_drill_timestamp_seconds") == {
            ("boot", "n1", "s3"): time.timestamp()
        }
        assert gauge(instance, "damaged_copies") == {("local",): 0, ("s3",): 1}
        assert instance.stop() == 0
    lines = [json.loads(line) for line in instance.log.splitlines()]
    assert {"event": "listening", "level": "info", "node": "n1"}.items() <= lines[0].items()


@pytest.mark.parametrize("down", ["s3", "etcd"])
async def test_what_fails_from_the_start_has_series_for_the_alerts(settings, s3_proxy, down):
    timeouts = Timeouts(discovery=0.2 if down == "etcd" else 5)
    settings |= {"etcd-snapshot-reconcile-interval": "1s", "etcd-snapshot-schedule-cron": "off"}
    s3_proxy.answer(403, "AccessDenied")
    settings |= {"etcd-s3-endpoint": s3_proxy.endpoint}
    if down == "etcd":
        settings |= {"etcd-endpoints": s3_proxy.endpoint}
    async with serving(settings, timeouts=timeouts) as coordinator:
        labels = b'{node="n1",store="%s"} 0.0' % (b"s3" if down == "s3" else b"local")
        render = coordinator.metrics.render
        await async_wait_until(lambda: b"snapshot_failures_total" + labels in render())
        assert b"last_success_timestamp_seconds" + labels not in render()
        await save(coordinator)
        await async_wait_until(lambda: b"last_success_timestamp_seconds" + labels in render())


async def test_the_heartbeat_follows_only_fully_good_rounds(settings, s3_proxy):
    async with stub_server() as monitor:
        url = f"http://127.0.0.1:{monitor.port}/secret-path"
        settings |= {"heartbeat-url": url, "etcd-s3-endpoint": s3_proxy.endpoint}
        refusal = s3_proxy.answer(403, "AccessDenied")
        async with coordinator_with(settings) as coordinator:
            assert (await save(coordinator)).status == "partial"
        refusal.release()
        async with coordinator_with(settings) as coordinator:
            assert (await save(coordinator, nodes=["n1"])).status == "ok"
        assert monitor.requests == []
        async with coordinator_with(settings) as coordinator:
            assert (await save(coordinator)).status == "ok"
        assert [head.split()[1] for head in monitor.requests] == ["/secret-path"]

        monitor.answer = Answer(500)
        async with coordinator_with(settings, timeouts=Timeouts(heartbeat_pauses=(0, 0))) as coordinator:
            assert (await save(coordinator)).status == "ok"
            await async_wait_until(lambda: b"heartbeat_failures_total 1" in coordinator.metrics.render())


async def test_a_heartbeat_url_that_is_malformed_stops_the_start_without_being_shown(settings):
    with pytest.raises(UsageError, match="heartbeat-url") as refusal:
        async with coordinator_with(settings | {"heartbeat-url": "monitor/secret-path"}):
            pass
    assert "secret-path" not in str(refusal.value)
