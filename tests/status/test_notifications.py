"""Notifications from real services and commands, to receivers on loopback."""

import contextlib
import json
import sys
from dataclasses import replace
from datetime import timedelta

import pytest
from structlog.testing import capture_logs

from coordinator.app import notification_wiring
from coordinator.core.errors import UnavailableError
from coordinator.core.scheduler import SYSTEM_CLOCK
from coordinator.core.timeouts import TIMEOUTS
from coordinator.core.times import now
from coordinator.status.notifications.models import PeerReport
from tests.support.metrics import metric
from tests.support.receivers import Receiver, shows_a_secret
from tests.support.services import (
    coordinator_on,
    coordinator_with,
    is_put,
    node_on,
    run,
    s3_behind,
    save,
    serving,
    start_together,
    unscheduled,
)
from tests.support.sqlite import KineTable, SqliteHost
from tests.support.waiting import async_wait_until, wait_until

QUICK = replace(TIMEOUTS, notify_settle=0.02, notify_confirm=1, notify_retry=0.05, notify_at_stop=30)
FAILED, HEALED = "prod: a backup failed, and the cluster is at risk", "prod is protected again"


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
def settings(lone_etcd, tmp_path, minio, s3_proxy, receiver):
    own = {"cluster-name": "prod", "notify-url": receiver.url}
    return unscheduled(lone_etcd, tmp_path) | s3_behind(s3_proxy, minio) | own


def service(settings, **timeouts):
    return coordinator_with(settings, serving=True, timeouts=replace(QUICK, **timeouts))


def refuse_uploads(proxy):
    return proxy.answer(403, "AccessDenied", when=is_put)


def state_of(settings):
    path = settings["etcd-snapshot-dir"].parent / ".coordinator" / "notifications.json"
    return json.loads(path.read_text()) if path.exists() else {}


async def first_look(coordinator):
    """Wait until the service has read the status, and return what it would tell a peer of that."""
    return await async_wait_until(lambda: coordinator.answer_notifying_peer(PeerReport(node="")).observation)


async def notes(coordinator):
    status = await coordinator.status.current()
    found = [reason for reason in status.reasons if reason.text.startswith("Notifications")]
    assert all(reason.level == "note" for reason in found)
    return " ".join(f"{reason.text} {reason.remedy}" for reason in found)


async def test_an_incident_is_one_message_and_its_healing_another_across_restarts(
    settings, s3_proxy, receiver
):
    async def fail_again(coordinator):
        round_ = await save(coordinator)
        await async_wait_until(lambda: round_.id in json.dumps(state_of(settings)))

    async with service(settings) as coordinator:
        await first_look(coordinator)
        await save(coordinator)
        fault = refuse_uploads(s3_proxy)
        await save(coordinator)
        await async_wait_until(lambda: receiver.messages)
        await fail_again(coordinator)
    async with service(settings) as coordinator:
        await fail_again(coordinator)
    fault.release()
    async with serving(settings, serving=True, timeouts=QUICK) as coordinator:  # Late uploads heal it.
        await async_wait_until(lambda: HEALED in receiver.titles)
    assert receiver.titles == [FAILED, HEALED]
    failed, healed = receiver.messages
    assert (failed["type"], healed["type"]) == ("failure", "success")
    assert "Cause: The save of n1 left no copy in S3" in failed["message"]
    assert "s3:PutObject" in failed["message"]
    assert "\nRemedy: " in failed["message"]
    assert "apprise" not in sys.modules


@pytest.mark.endurance
async def test_an_overdue_schedule_is_noticed_by_a_service_that_nobody_asks(settings, s3_proxy, receiver):
    async with coordinator_with(settings) as coordinator:
        saved = (await save(coordinator)).snapshots[0].created
    ahead = saved + timedelta(hours=24, seconds=-2) - now()
    clock = replace(SYSTEM_CLOCK, now=lambda: now() + ahead)
    async with coordinator_with(settings, serving=True, timeouts=QUICK, clock=clock):
        await async_wait_until(lambda: receiver.messages)
    assert receiver.titles == ["prod is unprotected"]
    assert "are overdue" in receiver.messages[0]["message"]


@pytest.mark.endurance
async def test_receivers_that_hang_fail_or_are_invalid_hold_up_no_other(
    settings, s3_proxy, receiver, tmp_path
):
    with Receiver() as hanging, Receiver() as failing, Receiver() as later:
        hanging.hangs, failing.status = True, 401
        file = tmp_path / "urls"
        lines = ["# chat", hanging.url, "", f"{failing.url}  # pager", "t0ken-in-the-path", receiver.url]
        file.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
        settings = settings | {"notify-url-file": file}
        del settings["notify-url"]
        async with service(settings, notify_attempt=600, notify_at_stop=0.1) as coordinator:
            fault = refuse_uploads(s3_proxy)
            await save(coordinator)
            await async_wait_until(lambda: receiver.messages and hanging.attempts and failing.attempts > 1)
            await async_wait_until(lambda: metric(coordinator, "notification_receivers_failing") == 2)
            told = await notes(coordinator)
            assert "URL 2 of notify-url-file did not take the message: HTTP 401" in told
            assert "URL 3 of notify-url-file is not a URL" in told
            assert metric(coordinator, "notifications_total", result="failed") >= 1
            assert not shows_a_secret(told + json.dumps(state_of(settings)))

            failing.status = 200
            await async_wait_until(lambda: failing.messages, timeout=60)
            file.write_text("\n".join([hanging.url, failing.url, later.url]))
            fault.release()
            await save(coordinator)
            await async_wait_until(lambda: later.messages)
            assert await notes(coordinator) == ""
        assert (receiver.titles, failing.titles[:1], later.titles[:1]) == ([FAILED],) * 3
        assert hanging.attempts == 1


@pytest.mark.endurance
async def test_a_scheduled_drill_that_finds_damage_is_told_once(lone_etcd, tmp_path, receiver):
    settings = unscheduled(lone_etcd, tmp_path) | {"cluster-name": "prod", "notify-url": receiver.url}
    async with coordinator_with(settings) as coordinator:
        await save(coordinator)
        name = (await save(coordinator)).snapshots[0].name
    with (settings["etcd-snapshot-dir"] / name).open("r+b") as file:
        file.seek(5000)
        file.write(b"damage")
    drills = {"drill-schedule-cron": "@every 1s", "drill-depth": "pages"}
    async with serving(settings | drills, serving=True, timeouts=QUICK) as coordinator:
        await async_wait_until(lambda: metric(coordinator, "drills_total", result="good"), timeout=90)
        await async_wait_until(lambda: receiver.messages)
        await save(coordinator)
        await async_wait_until(lambda: receiver.messages[-1]["type"] == "success", timeout=60)
    assert [title.split(",")[0] for title in receiver.titles] == ["prod: a drill failed", HEALED]
    assert f"A drill found {name} on disk damaged" in receiver.messages[0]["message"]


@pytest.mark.endurance
def test_saves_from_cron_notify_and_keep_the_url_out_of_their_output(
    lone_etcd, tmp_path, minio, s3_proxy, receiver
):
    s3 = s3_behind(s3_proxy, minio)
    instance = coordinator_on(lone_etcd, tmp_path, s3, cluster_name="prod", log_level="debug")
    instance.env["COORDINATOR_NOTIFY_URL"] = receiver.url
    outputs = [run(instance, "save"), run(instance, "config")]
    assert receiver.attempts == 0
    fault, receiver.status = refuse_uploads(s3_proxy), 500
    outputs.append(run(instance, "save", code=3))
    assert "HTTP 500" in outputs[-1].stderr
    receiver.status = 200
    outputs += [run(instance, "save", code=3), run(instance, "save", code=3)]
    assert receiver.titles == [FAILED]
    fault.release()
    outputs.append(run(instance, "save"))
    assert [title.split(",")[0] for title in receiver.titles[1:]] == ["prod: a backup no longer fails"]
    assert not shows_a_secret("".join(done.stdout + done.stderr for done in outputs))


async def test_a_new_installation_is_quiet_until_its_first_round_is_overdue(settings, receiver):
    timeouts = replace(QUICK, notify_confirm=0)
    async with coordinator_with(settings, serving=True, timeouts=timeouts) as coordinator:
        assert (await first_look(coordinator)).healthy
    assert state_of(settings)["announced"]["sequence"] == 0
    tomorrow = replace(SYSTEM_CLOCK, now=lambda: now() + timedelta(hours=25))
    async with coordinator_with(settings, serving=True, timeouts=timeouts, clock=tomorrow):
        await async_wait_until(lambda: receiver.messages)
    assert receiver.titles == ["prod is unprotected"]


@pytest.mark.endurance
async def test_a_save_that_finds_etcd_down_notifies(settings, lone_etcd, receiver):
    lone_etcd["n1"].kill()
    timeouts = replace(QUICK, discovery=0.2, quorum=0.2, notify_at_exit=60)
    async with coordinator_with(settings, timeouts=timeouts) as coordinator:
        await save(coordinator)
    assert receiver.titles == ["prod: a backup failed, and the cluster is unprotected"]
    assert "Cause: The save of n1 left no copy: " in receiver.messages[0]["message"]


@pytest.mark.endurance
async def test_a_server_on_sqlite_notifies_too(root, receiver):
    host = SqliteHost(root)
    KineTable(host.database).close()
    settings = host.settings(cluster_name="prod", notify_url=receiver.url)
    async with service(settings) as coordinator:
        await save(coordinator)
        away = host.database.rename(root / "away")
        await save(coordinator)
        await async_wait_until(lambda: receiver.messages)
        away.rename(host.database)
        await save(coordinator)
        await async_wait_until(lambda: HEALED in receiver.titles)
    assert [title.split(",")[0] for title in receiver.titles] == ["prod: a backup failed", HEALED]


async def test_a_gate_that_fails_only_at_its_hold_is_told(settings, s3_proxy, receiver):
    s3_proxy.answer(403, "AccessDenied", lambda one: is_put(one) and ".hold." in one.path)
    async with coordinator_with(settings, timeouts=replace(QUICK, notify_at_exit=60)) as coordinator:
        await save(coordinator, hold="7d")
    assert receiver.titles == ["prod: an upgrade gate failed, and the cluster is still protected"]
    assert "did not pass its gate: cannot hold s3://" in receiver.messages[0]["message"]


@pytest.mark.endurance
async def test_a_scheduled_defrag_that_fails_is_told_and_so_is_the_next_good_one(
    settings, receiver, monkeypatch
):
    async def refuse(*_):
        raise UnavailableError("n2 is unhealthy", "start it")

    async with service(settings | {"defrag-schedule-cron": "@every 24h"}) as coordinator:
        await save(coordinator)
        with monkeypatch.context() as patch:
            patch.setattr(type(coordinator.defrag.runner), "run", refuse)
            await coordinator.defrag.tick(now())
        await async_wait_until(lambda: receiver.messages)
        await coordinator.defrag.tick(now() + timedelta(days=1))
        await async_wait_until(lambda: len(receiver.messages) > 1)
    assert [title.split(",")[0] for title in receiver.titles] == [
        "prod: a defrag failed",
        "prod: a defrag no longer fails",
    ]
    assert "defrag failed: n2 is unhealthy.\nRemedy: Start it." in receiver.messages[0]["message"]


async def test_a_command_does_not_wait_for_a_receiver_that_hangs(settings, s3_proxy, receiver):
    receiver.hangs = True
    refuse_uploads(s3_proxy)
    async with coordinator_with(
        settings, timeouts=replace(QUICK, notify_attempt=600, notify_at_exit=0.5)
    ) as one:
        await save(one)
    assert [queued["message"]["title"] for queued in state_of(settings)["outbox"]] == [FAILED]


@pytest.mark.endurance
def test_check_reports_on_each_url_and_sends_only_when_asked(lone_etcd, tmp_path, receiver):
    def findings(*flags, code):
        done = run(instance, "check", "-o", "json", *flags, code=code)
        assert not shows_a_secret(done.stdout + done.stderr)
        return [f["status"] for f in json.loads(done.stdout)["findings"] if f["subject"] == "notifications"]

    urls = f"{receiver.url}, nonesuch://t0ken-in-the-path"
    instance = coordinator_on(lone_etcd, tmp_path, cluster_name="prod", notify_url=urls, log_level="debug")
    assert (findings(code=1), receiver.attempts) == (["ok", "failed"], 0)
    instance.settings["notify-url"] = receiver.url
    assert (findings("--notify", code=0), receiver.titles) == (["ok"], ["prod: test notification"])


@pytest.mark.endurance
def test_with_scope_node_one_instance_sends_and_another_takes_over(etcd, tmp_path, minio, s3_proxy, receiver):
    own = s3_behind(s3_proxy, minio) | {"cluster-name": "prod", "notify-url": receiver.url}
    port = etcd.subnet.port()
    with contextlib.ExitStack() as stack:
        n1, _, n3 = trio = [node_on(etcd, tmp_path, m.node, port, s3=own) for m in etcd.members]
        for instance in trio:
            stack.callback(instance.stop)
        start_together(trio)
        assert n3.post().json()["status"] == "ok"
        n1.kill()
        fault = refuse_uploads(s3_proxy)
        assert n3.post(body={"nodes": ["n3"]}).json()["status"] == "partial"
        wait_until(lambda: receiver.messages, "n2 to tell of n3's failure", timeout=60)
        n1.start()
        wait_until(lambda: "n3" in json.dumps(state_of(n1.settings).get("announced")), "n1 to catch up")
        fault.release()
        assert n3.post(body={"nodes": ["n3"]}).json()["status"] == "ok"
        wait_until(lambda: HEALED in receiver.titles, "the healing", timeout=90)
    assert receiver.titles == [FAILED, HEALED]
    assert [message["message"].split()[-1] for message in receiver.messages] == ["n2.", "n1."]


async def test_a_good_save_warns_of_unusable_urls_and_checks_a_valid_one_only_once(
    lone_etcd, tmp_path, receiver, monkeypatch
):
    async def warnings():
        timeouts = replace(QUICK, notify_at_exit=60)
        with capture_logs() as logs:
            async with coordinator_with(settings, timeouts=timeouts) as coordinator:
                await save(coordinator)
        return str([line for line in logs if line["log_level"] in ("warning", "error")])

    def counted(one, *rest):
        checked.append(one.url)
        return send(one, *rest)

    checked, send, file = [], notification_wiring.send, tmp_path / "urls"
    monkeypatch.setattr(notification_wiring, "send", counted)
    settings = unscheduled(lone_etcd, tmp_path) | {"notify-url-file": file}
    assert "notify-url-file: cannot read" in await warnings()
    file.write_text(f"{receiver.url}\njsno://t0ken-in-the-path")
    for _ in range(2):
        said = await warnings()
        assert "URL 2 of notify-url-file is not a URL" in said and not shows_a_secret(said)
    assert (checked.count(receiver.url), receiver.attempts) == (1, 0)
