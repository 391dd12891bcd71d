"""Faults in the background jobs of a real `serve` stay in their own job, and show."""

import re

import pytest

from tests.support.fault_proxy import FaultProxy
from tests.support.hanging import Mount
from tests.support.restores import QUICK
from tests.support.services import coordinator_on, local_copies, s3_behind
from tests.support.waiting import wait_until

pytestmark = pytest.mark.endurance


def metric(instance, name, job):
    found = re.search(
        rf'^coordinator_{name}{{name="{job}"}} (\S+)', instance.get("/metrics").text, re.MULTILINE
    )
    return float(found[1]) if found else None


def levels(instance, job):
    reasons = instance.get("/v1/status").json()["reasons"]
    return [reason["level"] for reason in reasons if f"background job '{job}'" in reason["text"]]


def test_an_unexpected_error_in_the_journal_stops_neither_the_service_nor_the_schedule(make_etcd, tmp_path):
    etcd, mount = (
        make_etcd(size=1, tls=False, extra_args=QUICK),
        Mount(tmp_path / "data", tmp_path / "control"),
    )
    instance = coordinator_on(
        etcd,
        tmp_path,
        etcd_snapshot_dir=tmp_path / "data" / "snapshots",
        journal=True,
        journal_interval="1s",
        etcd_snapshot_schedule_cron="@every 2s",
    )
    instance.env |= mount.env

    def segments():
        return set((tmp_path / "data" / ".metadata").glob("coordinator.journal.*"))

    with instance:
        wait_until(segments, "the journal to start")
        assert (levels(instance, "journal"), metric(instance, "background_errors_total", "journal")) == (
            [],
            0,
        )
        mount.crash(only=["replace"], naming="coordinator.journal.")
        wait_until(lambda: levels(instance, "journal") == ["problem"], "the crashes to show", timeout=60)
        assert instance.get("/v1/status").json()["verdict"] != "protected"
        assert metric(instance, "background_job_failing", "journal") == 1
        assert metric(instance, "background_errors_total", "journal") >= 2
        assert "a planted bug" in instance.log
        copies = set(local_copies(instance))
        wait_until(lambda: set(local_copies(instance)) - copies, "a scheduled copy")

        mount.heal()
        before = segments()
        wait_until(lambda: segments() - before, "the journal to go on", timeout=60)
        wait_until(lambda: not levels(instance, "journal"), "the report to clear", timeout=90)
        assert metric(instance, "background_job_failing", "journal") == 0

        mount.crash(only=["replace"], naming="coordinator.journal.")  # Its last write crashes too.
        assert instance.stop() == 0


def test_a_listing_that_is_denied_again_and_again_is_a_note_and_a_metric(make_etcd, minio, tmp_path):
    etcd = make_etcd(size=1, tls=False, extra_args=QUICK)
    with FaultProxy(minio.url) as proxy:
        instance = coordinator_on(
            etcd, tmp_path, s3_behind(proxy, minio), etcd_snapshot_reconcile_interval="1s"
        )
        proxy.answer(403, "AccessDenied", when=lambda request: request.method == "GET")
        with instance:
            wait_until(lambda: levels(instance, "measure-s3") == ["note"], "the errors to show")
            assert metric(instance, "background_job_failing", "measure-s3") == 1
            # The hourly sweep has failed only once.
            assert metric(instance, "background_errors_total", "sweep-s3") == 1
            assert (levels(instance, "sweep-s3"), levels(instance, "measure-local")) == ([], [])
            proxy.clear()
            wait_until(lambda: not levels(instance, "measure-s3"), "the report to clear")
            assert metric(instance, "background_job_failing", "measure-s3") == 0
