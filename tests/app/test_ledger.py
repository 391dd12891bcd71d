"""What the service and the commands put into the ledger, as `report` shows it."""
# ruff: noqa: F811

import asyncio
import json
import shutil
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

from coordinator.app.background_jobs import background_jobs
from coordinator.config.repositories import Policy
from coordinator.core import times
from coordinator.core.errors import TransientError
from coordinator.core.scheduler import Clock
from coordinator.repository.ledger_objects import list_objects
from coordinator.status.report.html import render
from tests.support.drills import drill
from tests.support.ledger import PATIENT, in_memory, report_on
from tests.support.machines import bucket, member, save_everywhere  # noqa: F401
from tests.support.restores import Site, flipped
from tests.support.services import ask, coordinator_with, is_put, local_only, run
from tests.support.waiting import async_wait_until


@pytest.mark.endurance
async def test_the_report_accounts_for_ninety_days(member, tmp_path, monkeypatch):
    start = time = datetime(2026, 1, 1, 23, tzinfo=UTC)

    class Simulated(datetime):
        @classmethod
        def now(cls, tz=None):
            return time

    async def fail(*_):
        raise TransientError("the store is down")

    monkeypatch.setattr(times, "datetime", Simulated)
    far = in_memory(retention=Policy(3))
    settings = local_only(member, tmp_path) | {
        "etcd-snapshot-schedule-cron": "TZ=UTC 0 0 * * *",
        "etcd-snapshot-retention": 2,
        "drill-schedule-cron": "off",
        "drill-depth": "pages",
        "state-dir": tmp_path / "state",
    }
    clock = Clock(times.now, lambda _: asyncio.sleep(0.005))
    rounds, drills, pruned = [], [], asyncio.Queue()

    async def prune(apply, round_, store):
        errors = await apply(round_, store)
        pruned.put_nowait(store)
        return errors

    # The first restart is in an outage. Before the second, the service is down and loses its state directory.
    for days in (range(1, 31), range(31, 60), range(64, 91)):
        options = {"serving": True, "clock": clock, "timeouts": PATIENT, "extra": [far]}
        async with coordinator_with(settings, **options) as service:
            service.after_round.append(rounds.append)
            service.after_drill.append(drills.append)
            service.prune_after_round = partial(prune, service.prune_after_round)
            async with background_jobs(service):
                await async_wait_until(lambda: service.metrics.next_run.collect()[0].samples[0].value)
                for day in days:
                    far.backend.intercept = fail if day in (30, 31) else None
                    time = start + timedelta(days=day - 1, hours=1)
                    for _ in range(1 if far.backend.intercept else 2):
                        await asyncio.wait_for(pruned.get(), 60)
                    await service.rounds.get(f"scheduled-{time.timestamp():.0f}", wait=None)
                    if day % 7 == 0:
                        await drill(service)
        if days[-1] == 59:
            shutil.rmtree(tmp_path / "state")

    report = await report_on(far, until=time)
    assert not (report.problems or report.other_clusters)
    assert len(rounds) == 86 and [(r.id, r.result) for r in report.rounds] == [
        (r.id, r.status) for r in rounds
    ]
    assert len(drills) > 20
    assert [(d.copies[0].store, d.copies[0].name, d.result) for d in report.drills] == [
        (d.store, d.copy.name, d.drill.result) for d in drills
    ]
    made = {(copy.store, copy.name) for one in rounds for copy in one.snapshots if not copy.error}
    left = {(copy.store, copy.name) for store in (far, service.storage.local) for copy in await store.list()}
    deleted = {(copy.store, copy.name) for one in report.deletions for copy in one.copies}
    assert len(left) < 12 and made - left <= deleted and not deleted & left
    assert all(one.detail for one in report.deletions)
    [gap] = report.gaps
    assert gap == report.longest_gap and (gap.start, gap.seconds) == (rounds[58].started, 5 * 86400)
    assert len(await list_objects(far)) == 4
    (tmp_path / "report.html").write_bytes(render(report))


@pytest.mark.endurance
def test_commands_are_recorded_and_a_machine_with_only_the_bucket_reports_them(bucket, s3_proxy, tmp_path):
    node, laptop = bucket.machine("node"), bucket.laptop()
    node.settings["cluster-name"] = "Shop"
    name = save_everywhere(node)
    assert "\nCluster Shop, " in run(laptop, "report").stdout
    run(node, "verify", name, "--depth", "checksum")
    run(laptop, "restore", name, "--to", tmp_path / "restored.db")
    run(node, "release", name)
    run(node, "delete", name)
    s3_proxy.refuse()
    node.settings["etcd-endpoints"] = s3_proxy.url  # A port of this test on which nothing listens.
    run(node, "save", code=1)

    report = ask(laptop, "report", "--since", "1h")
    assert [(one["result"], one["good"]) for one in report["rounds"]] == [("ok", True), ("failed", False)]
    assert sorted(one["copies"][0]["store"] for one in report["drills"]) == ["local", "s3"]
    assert [name in one["detail"] for one in report["restores"]] == [True]
    assert sorted(copy["store"] for one in report["deletions"] for copy in one["copies"]) == ["local", "s3"]
    assert [one["kind"] for one in report["other"]] == ["release"]
    assert report["longest_gap"]["ongoing"] and not report["other_clusters"]
    assert bucket.minio.secret_key not in json.dumps(report)
    text = run(laptop, "report").stdout
    assert "Longest gap between good backups" in text and "(s3://" in text
    assert not list(laptop.settings["data-dir"].rglob(".metadata"))


def test_a_copy_that_verify_found_damaged_stays_bad_after_its_deletion(bucket):
    node = bucket.machine("node")
    name = save_everywhere(node)
    bucket.write(name, flipped(bucket.read(name)))
    run(node, "verify", name, "--depth", "checksum", code=1)
    bucket.remove(name)
    [round_] = ask(node, "report")["rounds"]
    assert {copy["store"]: copy["problem"] for copy in round_["copies"]} == {"local": "", "s3": "damaged"}


@pytest.mark.parametrize("fault", ["read-only", pytest.param("hanging", marks=pytest.mark.endurance)])
def test_a_restore_that_cannot_write_the_ledger_says_nothing(minio, s3_proxy, tmp_path, fault):
    site = Site(minio, tmp_path)
    site.configure(etcd_s3_endpoint=s3_proxy.url)
    name = site.plant(0)

    def writes(request):
        return is_put(request) and ".ledger." in request.path

    s3_proxy.answer(403, "AccessDenied", writes) if fault == "read-only" else s3_proxy.hold(writes)
    assert site.result("restore", name, "--to", site.out / "db")["log"] == ""
    assert s3_proxy.ledger_requests and not site.noted("ledger")


def test_the_command_refuses_a_period_in_the_future_and_warns_of_damage(minio, tmp_path):
    site = Site(minio, tmp_path)
    assert "--since must be before" in site.run("report", "--since", "2200-01-01", code=2).stderr
    site.write(".metadata/coordinator.ledger.2026-01.00000000.00000000.jsonl.gz", b"rot")
    done = site.run("report", "-o", "html", code=3)
    assert "may be incomplete" in done.stdout and "damaged" in done.stderr
