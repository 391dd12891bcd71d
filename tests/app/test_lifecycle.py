"""`serve` from start to stop."""

import signal
import time
from datetime import UTC, datetime, timedelta

import pytest

from coordinator.rig.fill import fill
from tests.support import wait_until
from tests.support.services import coordinator_on, is_put, local_copies, s3_behind

CRON = "etcd-snapshot-schedule-cron"


def test_an_invalid_cron_stops_the_start(etcd, tmp_path):
    done = coordinator_on(etcd, tmp_path).run("serve", f"--{CRON}", "61 * * * *", timeout=30)
    assert done.returncode == 2
    (line,) = done.stderr.splitlines()
    assert CRON in line
    assert "61" in line


@pytest.mark.endurance
def test_ticks_save_and_downtime_is_caught_up_once_if_they_ever_did(etcd, tmp_path):
    def daily_at(moment):
        return f"TZ=UTC {moment.minute} {moment.hour} * * *"

    def rounds():
        return service.log.count("round ended")

    missed = daily_at(datetime.now(UTC) - timedelta(minutes=2))
    with coordinator_on(etcd, tmp_path, etcd_snapshot_schedule_cron=missed) as service:
        assert service.post().status == 201
        service.restart()
        assert service.post().status == 201  # Outlasts the look for earlier copies.
        service.stop()
        assert local_copies(service, "etcd-snapshot-") == []

        service.settings[CRON] = "@every 2s"
        service.start()
        wait_until(lambda: rounds() >= 3)
        service.stop()
        scheduled = local_copies(service, "etcd-snapshot-")
        assert len(scheduled) == 3 * (rounds() - 2)

        # `@every` counts from the epoch, so a period as long as the present makes one tick, for decades.
        tick = max(int(name.rpartition("-")[2]) for name in scheduled) + 1
        wait_until(lambda: time.time() > tick)
        service.settings[CRON] = f"@every {tick}s"
        service.start()
        wait_until(lambda: service.get(f"/v1/rounds/scheduled-{tick}").json()["status"] == "ok")
        service.restart()
        assert service.post().status == 201
        assert service.log.count("catching up") == 1
        assert len(local_copies(service, "etcd-snapshot-")) == len(scheduled) + 3


def test_sigterm_finishes_a_running_round_and_its_records(rig, pool, proxy):
    service = rig.serve(etcd_s3_endpoint=proxy.url)
    hold = proxy.hold(is_put)
    reply = pool.submit(service.post)
    wait_until(lambda: hold.hits)
    service.signal(signal.SIGTERM)
    wait_until(lambda: service.get("/readyz").status == 503)
    assert service.post().status == 503
    hold.release()
    assert service.wait() == 0
    assert (reply.result().status, reply.result().json()["catalog"]) == (201, "published")
    assert len(rig.kube.records()) == len(rig.kube.config_map()) == 6


@pytest.mark.endurance
def test_an_abandoned_upload_leaves_a_failure_record_even_if_s3_never_answers(rig, pool, proxy):
    service = rig.serve(etcd_s3_endpoint=proxy.url, shutdown_grace="1h")
    proxy.stall()
    reply = pool.submit(service.post, body={"nodes": ["n1"]})
    wait_until(rig.kube.records)
    service.signal(signal.SIGTERM)
    wait_until(lambda: "stopping" in service.log)
    assert service.stop() == 0  # A second signal ends the grace.
    assert reply.result().status == 500
    ready = {r["metadata"]["name"].partition("-")[0]: r["status"]["readyToUse"] for r in rig.kube.records()}
    assert ready == {"local": True, "s3": False}


@pytest.mark.parametrize("stalled", ["parts", "everything"])
@pytest.mark.endurance
def test_after_the_grace_a_stalled_upload_is_abandoned_and_reported(
    make_etcd, minio, tmp_path, pool, stalled, s3_proxy
):
    etcd = make_etcd(size=1)
    fill(etcd, 18)
    settings = s3_behind(s3_proxy, minio)
    bucket = settings["etcd-s3-bucket"]
    with coordinator_on(etcd, tmp_path, settings, shutdown_grace="200ms") as service:
        stall = s3_proxy.stall(is_put if stalled == "parts" else None)
        reply = pool.submit(service.post)
        wait_until(lambda: stall.hits and local_copies(service))
        assert stalled != "parts" or minio.unfinished_uploads(bucket)
        assert service.stop() == 0
    assert reply.result().status == 500
    local, remote = reply.result().json()["snapshots"]
    assert local_copies(service) == [local["name"]]
    assert "abandoned" in remote["error"]
    assert "Traceback" not in service.log
    assert minio.keys(bucket) == []
    assert not minio.unfinished_uploads(bucket)
