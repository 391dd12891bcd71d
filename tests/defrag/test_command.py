"""`coordinator defrag` and its schedule, as an operator uses them on real etcd."""

import json
from contextlib import ExitStack

import pytest
from aetcd import rpc

from coordinator.rig import process
from tests.defrag import clusters
from tests.defrag.clusters import QUOTA, SMALL, Traffic, fill, fragment, leader, sizes, takes_writes
from tests.support.corruption import raise_alarm
from tests.support.machines import QUICK
from tests.support.metrics import metric, scheduled_rounds
from tests.support.services import (
    EVERY_SECOND,
    ask,
    coordinator_on,
    local_copies,
    node_on,
    run,
    start_together,
)
from tests.support.waiting import wait_until


def answering(instance, answer):
    line = [*instance.program, "defrag", "--config", instance.config_file]
    return process.run(line, env=instance.env, input=answer, check=False)


def notes(instance):
    return " ".join(f"{one['text']} {one['remedy']}" for one in instance.get("/v1/status").json()["reasons"])


def test_it_shows_its_plan_and_changes_nothing_without_a_yes(lone_etcd, tmp_path):
    fragment(lone_etcd)
    instance, before = coordinator_on(lone_etcd, tmp_path), sizes(lone_etcd)
    planned = run(instance, "defrag", "--dry-run")
    assert planned.stdout.splitlines()[1].split()[:2] == ["n1", "leader"]
    assert "single member, which stops answering" in planned.stderr
    assert answering(instance, "n\n").returncode == 1
    assert (sizes(lone_etcd), local_copies(instance)) == (before, [])

    done = answering(instance, "y\n")
    assert (done.returncode, "Defragment etcd on n1? [y/N]" in done.stderr) == (0, True)
    assert sizes(lone_etcd)["n1"] < before["n1"] / 10
    [saved] = local_copies(instance, "pre-defrag")
    assert f"Saved {saved}." in done.stdout


@pytest.mark.endurance
def test_a_run_with_nothing_to_do_ends_the_failure_of_the_last_and_each_is_recorded(lone_etcd, tmp_path):
    fragment(lone_etcd)
    with coordinator_on(lone_etcd, tmp_path) as service:
        assert answering(service, "").returncode == 2
        assert ask(service, "defrag", "--yes")["status"] == "ok"
        saved, lock = local_copies(service), next(tmp_path.rglob("locks/defrag"))
        lock.unlink()
        lock.mkdir()
        service.post("/v1/defrag", {})
        wait_until(lambda: metric(service, "defrag_failing"), "a failed run")
        lock.rmdir()
        said = run(service, "defrag").stdout
        assert "Nothing to do." in said and "confirmed plan" not in said
        assert (metric(service, "defrag_failing"), local_copies(service)) == (0, saved)
    recorded = {event["result"]: event["detail"] for event in ask(service, "report", code=None)["other"]}
    assert recorded["ok"].startswith("defragmented n1, which freed ") and "cannot lock" in recorded["failed"]


@pytest.mark.etcd_versions
def test_an_etcd_that_is_full_of_history_takes_writes_again_after_compact(make_etcd, tmp_path):
    etcd = make_etcd(size=1, tls=False, extra_args=[*QUICK, *SMALL])
    instance = coordinator_on(etcd, tmp_path)
    fill(etcd)
    keys = etcd.keys()
    refusal = run(instance, "defrag", "--yes", code=1).stderr
    assert "would free too little" in refusal and "coordinator defrag --compact" in refusal
    assert local_copies(instance) == []

    result = ask(instance, "defrag", "--yes", "--compact")
    assert (result["status"], result["alarm_cleared"], etcd.keys() == keys) == ("ok", True, True)
    assert takes_writes(etcd) and sizes(etcd)["n1"] < QUOTA / 4


@pytest.mark.endurance
@pytest.mark.etcd_versions
def test_three_members_at_nospace_take_writes_again_through_api_url(make_etcd, tmp_path):
    etcd = make_etcd(extra_args=SMALL)
    fill(etcd)
    with coordinator_on(etcd, tmp_path, journal=True, journal_interval="200ms") as service:
        [window] = wait_until(lambda: service.get("/v1/snapshots").json().get("journal", {}).get("windows"))
        assert "coordinator defrag" in notes(service)
        url = ["--api-url", service.url]
        result = ask(service, "defrag", *url, "--yes", "--compact")
        assert [step["action"] for step in result["members"]] == ["defragmented"] * 3
        assert max(sizes(etcd).values()) < QUOTA / 4
        revision = clusters.put(etcd)
        assert result["compacted_to"] == revision - 2  # The journal's last revision is spared.
        assert metric(service, "defrag_runs_total", status="ok") == 1
        assert metric(service, "defrag_freed_bytes_total") > 2 * QUOTA

        def windows():
            found = service.get("/v1/snapshots").json()["journal"]["windows"]
            return found if found[-1]["last_revision"] >= revision else None

        assert [one["first_revision"] for one in wait_until(windows)] == [window["first_revision"]]


@pytest.mark.endurance
def test_the_alarm_stays_while_live_keys_fill_etcd_and_goes_once_they_are_deleted(make_etcd, tmp_path):
    etcd = make_etcd(size=1, tls=False, extra_args=[*QUICK, *SMALL])
    instance = coordinator_on(etcd, tmp_path)
    fill(etcd, live=True)
    assert "the NOSPACE alarm stays" in run(instance, "defrag", "--yes", "--compact", code=1).stderr
    assert not takes_writes(etcd)
    etcd.etcdctl("del", "--prefix", "/filler/")
    assert ask(instance, "defrag", "--yes", "--compact")["alarm_cleared"]
    assert takes_writes(etcd)


@pytest.mark.endurance
def test_plain_defrag_ends_nospace_where_there_is_free_space(lone_etcd, tmp_path):
    fragment(lone_etcd)
    raise_alarm(lone_etcd, "NOSPACE", "n1")
    result = ask(coordinator_on(lone_etcd, tmp_path), "defrag", "--yes")
    assert (result["compacted_to"], result["members"][0]["action"]) == (None, "defragmented")
    assert takes_writes(lone_etcd)


@pytest.mark.endurance
def test_the_schedule_reports_a_failure_leaves_a_corrupt_alarm_and_heals(lone_etcd, tmp_path):
    for alarm in ("NOSPACE", "CORRUPT"):
        raise_alarm(lone_etcd, alarm, "n1")
    with coordinator_on(lone_etcd, tmp_path, defrag_schedule_cron=EVERY_SECOND) as service:
        wait_until(lambda: metric(service, "defrag_failing"), "a failed run")
        assert "The scheduled defrag of" in notes(service) and "defrag failed" in service.log
        assert len(clusters.status(lone_etcd).errors) == 2
        member = clusters.status(lone_etcd).header.member_id
        with lone_etcd.channel() as channel:
            request = rpc.AlarmRequest(action=rpc.AlarmRequest.DEACTIVATE, memberID=member, alarm="CORRUPT")
            rpc.MaintenanceStub(channel).Alarm(request, timeout=60)
        wait_until(lambda: metric(service, "defrag_runs_total", status="nothing-to-do"), "an idle run")
        assert (metric(service, "defrag_failing"), "defrag of" in notes(service)) == (0, False)
        assert takes_writes(lone_etcd) and local_copies(service) == []


@pytest.mark.endurance
@pytest.mark.parametrize("scope", ["cluster", "node"])
def test_under_traffic_with_saves_due_no_write_is_lost_and_quorum_holds(scope, make_etcd, minio, tmp_path):
    etcd = make_etcd(extra_args=["--election-timeout=5000"])  # So that a loaded machine causes no election.
    fragment(etcd, 4)
    busy = {"etcd_snapshot_schedule_cron": EVERY_SECOND, "journal": True, "journal_interval": "500ms"}
    busy["s3"], port = minio.settings(minio.create_bucket()), etcd.subnet.port()
    services = [coordinator_on(etcd, tmp_path, **busy)]
    if scope == "node":
        services = [
            node_on(etcd, tmp_path, m.node, port, etcd_endpoints=m.client_url, **busy) for m in etcd.members
        ]
    with ExitStack() as stack:
        for service in services:
            stack.callback(service.kill)
        start_together(services)
        asked = services[-1]
        wait_until(lambda: asked.get("/v1/snapshots").json().get("journal", {}).get("windows"), "the journal")
        before, term, last = sizes(etcd), clusters.status(etcd).raftTerm, leader(etcd)
        with Traffic(etcd) as traffic:
            result = ask(asked, "defrag", "--yes")
            rounds = scheduled_rounds(asked, "ok")
            wait_until(lambda: scheduled_rounds(asked, "ok") > rounds, "a later round")
        revision = clusters.put(etcd)

        def windows():
            found = asked.get("/v1/snapshots").json()["journal"]["windows"]
            return [one for one in found if one["last_revision"] >= revision]

        assert wait_until(windows, "the journal to catch up")[0]["first_revision"] < revision - 3
        assert [metric(service, "snapshot_failures_total") for service in services] == [0] * len(services)
    assert [step["action"] for step in result["members"]] == ["defragmented"] * 3
    assert result["members"][-1]["node"] == last
    assert (traffic.errors, clusters.status(etcd).raftTerm) == ([], term)
    for member in etcd.members:
        assert etcd.keys("/traffic/", node=member.node) == traffic.acknowledged
        assert sizes(etcd)[member.node] < before[member.node] / 4
    pauses = {node or "any": round(traffic.longest_pause(node), 3) for node in [None, *before]}
    print(json.dumps({"before": before, "after": sizes(etcd), "writes": len(traffic.acknowledged)} | pauses))


@pytest.mark.endurance
def test_under_scope_node_the_schedule_runs_once_and_needs_every_peer(make_etcd, tmp_path):
    etcd = make_etcd()
    fragment(etcd)
    port = etcd.subnet.port()
    trio = [
        node_on(etcd, tmp_path, m.node, port, etcd_endpoints=m.client_url, defrag_schedule_cron=EVERY_SECOND)
        for m in etcd.members
    ]
    with ExitStack() as stack:
        for service in trio:
            stack.callback(service.kill)
        start_together(trio[:2])
        wait_until(lambda: all(metric(service, "defrag_failing") for service in trio[:2]), "failed runs")
        assert min(sizes(etcd).values()) > 2 << 20
        trio[2].start()
        wait_until(lambda: sum(metric(s, "defrag_runs_total", status="nothing-to-do") for s in trio) > 1)
        assert sorted(metric(service, "defrag_runs_total", status="ok") for service in trio) == [0, 0, 1]
        for service in trio:
            assert (service.log.count("defragmented a member"), len(local_copies(service))) == (1, 1)
        assert max(sizes(etcd).values()) < 1 << 20
        assert trio[0].post("/v1/member/defrag", {"id": "ffff"}).status == 404
        assert trio[0].post("/v1/defrag", {"allow_journal_gap": True}).status == 400
        assert trio[0].get("/v1/defrag/none").status == 404


@pytest.mark.endurance
def test_a_service_uses_the_threshold_of_the_command_for_that_run(lone_etcd, tmp_path):
    with coordinator_on(lone_etcd, tmp_path) as service:
        assert ask(service, "defrag", "--yes", "--defrag-threshold", "0%")["status"] == "ok"
        assert ask(service, "defrag", "--dry-run")["status"] == "nothing-to-do"
        refused = run(service, "defrag", "--dry-run", "--disk-reserve", "33", code=2).stderr
    assert "would ignore --disk-reserve" in refused and "state-dir" not in refused
