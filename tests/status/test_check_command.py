"""`coordinator check` as a whole, and its checks of members, peers, disk, tools and the schedule."""

import json
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from aiohttp import web

from coordinator.api.access import Tokens, require_token
from coordinator.api.middleware import problem
from coordinator.config.repositories import Policy
from coordinator.core.cron import parse_schedule
from coordinator.core.timeouts import Timeouts
from coordinator.retention.policy import rounds_to_keep
from coordinator.rig.instance import write_config
from coordinator.status.check import disk
from coordinator.status.check.schedule import check_schedules, shortest_history
from coordinator.status.check.tools import check_tools
from tests.support.checks import checked, having
from tests.support.hosts import write_script
from tests.support.machines import QUICK
from tests.support.restores import invoke
from tests.support.services import hyphenated, loaded

MIB = 1 << 20


def test_a_correct_setup_passes_and_nothing_is_left_behind(rig, tmp_path):
    settings = rig.settings(etcd_snapshot_schedule_cron="* */5 * * *", api_url="http://127.0.0.1:1")
    done = invoke("check", "-o", "json", "-c", write_config(tmp_path / "config.yaml", settings))
    report = json.loads(done.stdout)
    assert report["status"] == "ok"
    by_status = {(f["status"], f["check"]) for f in report["findings"]}
    warned = {check for status, check in by_status if status not in ("ok", "skipped")}
    assert warned == {"snapshots cron", "running", "recovery-kit-to"}
    of_s3 = ["multipart", "abort", "absent key"]
    tried = ["member n1", "member n3", *of_s3, "list nodes", "space", "restore tool"]
    assert {("ok", check) for check in tried} <= by_status
    assert not rig.minio.keys(rig.bucket) and not rig.scratch.exists()


@pytest.mark.parametrize(
    ("settings", "check"),
    [
        ({"api-listen": "0.0.0.0:9579"}, "certificate"),
        ({"api-tls-cert": "/absent.crt", "api-tls-key": "/absent.key"}, "certificate"),
        ({"api-token": "a-secret-used-twice", "api-save-token": "a-secret-used-twice"}, "save token"),
        ({"heartbeat-url": "monitor/a-secret"}, "heartbeat"),
    ],
)
async def test_what_would_stop_serve_fails_the_check(etcd, tmp_path, settings, check):
    findings = await checked(etcd.settings() | {"etcd-snapshot-dir": tmp_path / "s"} | settings)
    assert having(findings, "failed").keys() == {f"serve: {check}"}
    assert "a-secret" not in str(findings)


def test_what_passed_is_folded_into_one_line_and_the_rest_is_not(etcd, tmp_path):
    config = write_config(tmp_path / "config.yaml", etcd.settings() | {"etcd-snapshot-dir": tmp_path / "s"})
    findings = json.loads(invoke("check", "-o", "json", "-c", config).stdout)["findings"]
    of_etcd = sum((f["subject"], f["status"]) == ("etcd", "ok") for f in findings)
    lines = invoke("check", "-c", config).stdout.splitlines()
    statuses = [word for line in lines if (word := line.partition(" ")[0]) in ("ok", "warning", "skipped")]
    assert statuses == [f["status"] for f in findings if f["status"] != "ok"] != []
    (passed,) = [line for line in lines if line.startswith("Passed: ")]
    assert of_etcd >= 3 and f"etcd ({of_etcd})" in passed


def test_dead_servers_fail_only_their_own_findings(rig, tmp_path):
    dead = f"{rig.subnet.host(1)}:{rig.subnet.port()}"
    kubeconfig = rig.kube.write_kubeconfig(tmp_path / "kubeconfig", url=f"https://{dead}")
    settings = rig.settings(etcd_s3_endpoint=dead, kubeconfig=str(kubeconfig))
    lines = invoke(
        "check", "--all", "-c", write_config(tmp_path / "config.yaml", settings), code=1
    ).stdout.splitlines()
    failed = [index for index, line in enumerate(lines) if line.startswith("failed ")]
    assert [lines[index].split()[1:3] for index in failed] == [
        ["s3", "connection"],
        ["kubernetes", "connection"],
    ]
    assert all(lines[index + 1].split()[0] == "remedy:" for index in failed)
    assert sum("has quorum" in line for line in lines) == 3


@pytest.mark.endurance
async def test_a_dead_member_and_a_lost_quorum_are_told_apart(make_etcd, tmp_path):
    etcd = make_etcd(size=2, tls=False, extra_args=QUICK)
    etcd["n2"].kill()
    settings = etcd.settings() | {"etcd-snapshot-dir": tmp_path / "s"}
    failed = having(await checked(settings, timeouts=Timeouts(quorum=1)), "failed")
    assert failed.keys() == {"etcd: member n1", "etcd: member n2"}
    assert "no quorum" in failed["etcd: member n1"].detail
    assert "reach etcd member" in failed["etcd: member n2"].detail


async def test_each_peer_and_its_token_are_tried(rig):
    """n2 has the API's guard and no rounds; n3 has no instance."""
    port, theirs = rig.subnet.port(), "the-token-of-n2"

    async def no_such_round(_):
        return problem(404, "no such round")

    app = web.Application(middlewares=[require_token(Tokens(loaded({"api-token": theirs})))])
    app.router.add_get("/v1/rounds/{id}", no_such_round)
    runner = web.AppRunner(app)
    await runner.setup()
    try:
        await web.TCPSite(runner, rig.etcd["n2"].host, port).start()
        settings = rig.settings(
            s3=False, kube=False, scope="node", api_listen=f"{rig.etcd['n1'].host}:{port}"
        )
        right, wrong = [await checked(settings | {"api-token": token}) for token in (theirs, "another-token")]
    finally:
        await runner.cleanup()
    assert having(right, "failed").keys() == {"peers: peer n3"}
    assert {"etcd: member n1", "peers: peer n2"} <= having(right, "ok").keys()
    assert "same api-token" in having(wrong, "failed")["peers: peer n2"].remedy


@pytest.mark.parametrize(
    ("spare", "stored", "kept", "status"),
    [
        (29, 0, 5, "failed"),
        (179, 0, 5, "warning"),
        (180, 0, 5, "ok"),
        (30, 150, 5, "ok"),
        (999, 0, None, "warning"),
    ],
)
def test_space_must_hold_a_round_and_should_hold_what_retention_keeps(
    tmp_path, monkeypatch, spare, stored, kept, status
):
    monkeypatch.setattr(disk, "spare_bytes", lambda *_: spare * MIB)
    with (tmp_path / "etcd-snapshot-n1-1700000000").open("wb") as file:
        file.truncate(stored * MIB)
    settings = loaded({"etcd-snapshot-dir": tmp_path})
    assert disk.check_space(settings, [10 * MIB] * 3, kept).status == status


def test_a_directory_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    settings = loaded({"etcd-snapshot-dir": tmp_path / "file/below", "state-dir": tmp_path / "new"})
    assert having(disk.check_directories(settings), "failed").keys() == {"disk: etcd-snapshot-dir"}


async def test_missing_tools_warn_unless_one_was_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    flags = {"drill-dir": tmp_path}
    unnamed = await check_tools(loaded(flags), ["3.5.9"])
    assert having(unnamed, "warning").keys() == {"tools: etcd", "tools: restore tool"}
    old = write_script(tmp_path / "etcd", "echo etcd Version: 3.5.1")
    named = await check_tools(loaded(flags | {"etcd-binary": old}), ["3.5.9", "3.6.0"])
    assert "too old for data of etcd 3.6" in having(named, "failed")["tools: etcd"].detail


NOW = datetime(2025, 3, 10, 13, 30, tzinfo=UTC)


def findings_for(cron, **more):
    flags = {"etcd-snapshot-schedule-cron": cron} | hyphenated(more)
    findings, kept = check_schedules(loaded(flags), NOW)
    return having(findings, "ok", "warning"), kept


def test_a_cron_meant_as_every_five_hours_is_shown_for_what_it_is():
    found, _ = findings_for("TZ=Europe/Berlin * */5 * * *")
    assert (
        "Europe/Berlin runs next at 2025-03-10 15:00:00+01:00, 2025-03-10 15:01:00+01:00"
        in found["schedule: snapshots"].detail
    )
    warning = found["schedule: snapshots cron"]
    assert warning.status == "warning" and "'TZ=Europe/Berlin 0 */5 * * *'" in warning.remedy
    assert found["schedule: local history"].detail.endswith("5 rounds that span 4m")


def test_each_store_has_its_own_history():
    found, kept = findings_for("TZ=UTC 0 */12 * * *", etcd_s3_bucket="b", etcd_s3_retention=15)
    assert found["schedule: local history"].detail.endswith("5 rounds that span 2d") and kept == 5
    assert found["schedule: s3 history"].detail.endswith("15 rounds that span 7d")
    assert {finding.status for finding in found.values()} == {"ok"}


def test_no_schedule_and_no_retention_are_said():
    assert findings_for("off")[0]["schedule: snapshots"].status == "warning"
    assert findings_for("@daily", etcd_snapshot_retention=0)[1] is None


@pytest.mark.parametrize("cron", ["@every 1s", "@yearly"])
def test_a_huge_count_is_not_walked_to_its_end(cron):
    found, _ = findings_for(cron, etcd_snapshot_retention=10**9)
    assert "more than" in found["schedule: local history"].detail


@pytest.mark.parametrize("cron", ["0 */12 * * *", "30 2 * * 1-5", "@every 7h"])
@pytest.mark.parametrize("policy", [Policy(3, daily=7), Policy(2, 6, 3, 4), Policy(1, weekly=2, monthly=3)])
def test_the_history_is_what_retention_would_keep(cron, policy):
    schedule = parse_schedule(cron, UTC)
    ticks = [NOW - timedelta(days=100)]
    while len([tick for tick in ticks[-6:] if tick > NOW]) < 6:
        ticks.append(schedule.next_after(ticks[-1]))
    outcomes = []
    for end in range(len(ticks) - 6, len(ticks)):
        newest_first = ticks[end:0:-1]
        kept = rounds_to_keep([[SimpleNamespace(created=tick)] for tick in newest_first], policy)
        outcomes.append((ticks[end] - newest_first[max(kept)], len(kept)))
    history = shortest_history(schedule, policy, NOW)
    assert (history.span, history.rounds) == min(outcomes, key=lambda outcome: outcome[0])
