"""What counts as news, how it is worded, and the limits of the outbox. No server but a receiver is needed."""

import asyncio
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import click
import pytest
from click.testing import CliRunner

from coordinator.backup.models import CopyResult, Gate, Round
from coordinator.cli.settings import command
from coordinator.core.errors import TransientError, UsageError
from coordinator.core.models import Reason
from coordinator.core.scheduler import SYSTEM_CLOCK
from coordinator.core.tasks import background
from coordinator.core.timeouts import TIMEOUTS
from coordinator.defrag.models import Defrag
from coordinator.drills.models import EndedDrill
from coordinator.repository.note_types import Drill
from coordinator.status.metrics import Metrics
from coordinator.status.notifications import receivers
from coordinator.status.notifications.failures import OpenFailures
from coordinator.status.notifications.incidents import decide, trial_message
from coordinator.status.notifications.models import Announced, Observation, State
from coordinator.status.notifications.observer import Observer
from coordinator.status.notifications.outbox import MAX_AGE, MAX_QUEUED, Outbox
from coordinator.status.notifications.state_file import StateFile
from tests.support.metrics import metric
from tests.support.receivers import Receiver, shows_a_secret
from tests.support.services import loaded

NOW = datetime(2026, 3, 1, 12, tzinfo=UTC)
HEALTHY = Observation()
AT_RISK = Observation(verdict="at-risk", problems=[Reason(level="problem", text="Bad.", remedy="Mend it.")])


def round_with(*failing, required=True, round_id="r"):
    copy = {"name": "a", "node": "n1", "location": "", "size": 0, "created": NOW, "required": required}
    copies = [CopyResult(store=s, error="denied" if s in failing else None, **copy) for s in ("local", "s3")]
    return Round(id=round_id, started=NOW, snapshots=copies)


def failing(*stores, base=AT_RISK, **more):
    failures = OpenFailures(State())
    failures.after_round(round_with(*stores))
    return base.model_copy(update={"failures": failures.take(), **more})


def titles(*steps, silent=()):
    """Return each step's title, or None. A step is n1's observation, or those of several nodes."""
    told, found = Announced(), []
    for step in steps:
        seen = step if isinstance(step, dict) else {"n1": step}
        told, message = decide(told, seen, set(silent) - seen.keys(), cluster="c", sender="n1", now=NOW)
        found.append(message and message.title)
    return found


def test_each_change_of_the_verdict_is_told_once():
    worse = Observation(verdict="unprotected")
    expected = [None, "c is at risk", None, "c is unprotected", "c is protected again", None]
    assert titles(HEALTHY, AT_RISK, AT_RISK, worse, HEALTHY, HEALTHY) == expected


def test_a_failure_and_its_verdict_are_one_message_in_either_order():
    outage = AT_RISK.model_copy(update={"expected": ["save:s3"]})
    assert titles(outage, failing("s3")) == ["c is at risk", None]
    assert titles(outage, AT_RISK, failing("s3"))[2], "the outage was over, so this failure is another"
    assert titles(failing("s3", base=HEALTHY), failing("s3", explained=True))[1] is None


def test_an_open_incident_hides_no_other_failure():
    failed = "c: a backup failed, and the cluster is still at risk"
    healed = "c: a backup no longer fails, and the cluster is still at risk"
    assert titles(AT_RISK, failing("s3"), failing("s3", "local"), AT_RISK)[1:] == [failed, failed, healed]
    assert titles(failing("s3", base=HEALTHY), failing("s3"))[1] == "c is at risk"


def test_the_same_failure_on_several_nodes_is_one_incident_which_the_last_one_ends():
    bad = failing("s3")
    steps = [{"n1": a, "n2": b} for a, b in ((bad, HEALTHY), (bad, bad), (HEALTHY, bad), (HEALTHY, HEALTHY))]
    assert [bool(title) for title in titles(*steps)] == [True, False, False, True]


def test_a_failure_is_not_over_because_its_node_fell_silent():
    both = {"n1": HEALTHY, "n2": failing("local")}
    assert titles(both, HEALTHY, {"n1": HEALTHY, "n2": HEALTHY}, silent=["n2"])[1:] == [
        None,
        "c is protected again",
    ]


def test_a_failure_that_is_over_before_the_next_look_is_still_seen_once():
    failures = OpenFailures(State())
    failures.after_round(round_with("s3", required=False))
    assert failures.take() == []
    failures.after_round(round_with("s3"))
    failures.after_round(round_with(round_id="next"))
    assert (len(failures.take()), failures.take()) == (1, [])


def test_only_a_newer_copy_heals_a_failed_drill_and_a_known_bad_copy_is_no_news():
    failures = OpenFailures(State())

    def open_after(hour, result):
        copy = SimpleNamespace(name=f"copy-{hour}", created=NOW + timedelta(hours=hour), origin=None)
        failures.after_drill(EndedDrill("s3", copy, Drill(result=result)))
        return len(failures.take())

    drills = [(2, "damaged"), (1, "good"), (3, "good"), (2, "damaged"), (4, "inconclusive"), (4, "good")]
    assert [open_after(*drill) for drill in drills] == [1, 1, 0, 0, 1, 0]


def test_the_round_that_made_a_damaged_copy_does_not_heal_it_but_the_next_does():
    failures = OpenFailures(State())
    copy = SimpleNamespace(name="a", created=NOW, origin=SimpleNamespace(node="n1", round="r"))
    failures.after_drill(EndedDrill("s3", copy, Drill(result="damaged")))
    failures.after_round(round_with())
    assert (len(failures.take()), len(failures.take())) == (1, 1)
    failures.after_round(round_with(round_id="next"))
    assert failures.take() == []


def gated(round_id, *failing, status="failed"):
    gate = Gate(status=status, verify=False, hold="7d", errors=["cannot hold a: denied"])
    return round_with(*failing, round_id=round_id).model_copy(update={"gate": gate})


def defrag(status, trigger="scheduled"):
    return Defrag(id="d", trigger=trigger, started=NOW, status=status, error="n2 is down", remedy="start it")


def titles_after(*events):
    """Return the title, or None, after each round or run of defrag, while the verdict stays protected."""
    failures, steps = OpenFailures(State()), []
    for event in events:
        (failures.after_round if isinstance(event, Round) else failures.after_defrag)(event)
        steps.append(Observation(failures=failures.take()))
    return [title and title.removeprefix("c: ").split(",")[0] for title in titles(*steps)]


def test_a_failed_gate_is_told_once_unless_its_cause_is_and_a_plain_save_claims_no_healing():
    told = "an upgrade gate failed"
    assert titles_after(gated("1"), gated("2"), round_with(), gated("3")) == [told, None, None, told]
    assert titles_after(gated("1", status="passed"), gated("2", "s3")) == [None, "a backup failed"]


def test_a_failed_scheduled_defrag_is_told_and_hides_no_healing_of_a_backup():
    steps = [
        (defrag("failed", "on-demand"), None),
        (defrag("failed"), "a defrag failed"),
        (defrag("failed"), None),
        (round_with("s3"), "a backup failed"),
        (round_with(round_id="next"), "a backup no longer fails"),
        (defrag("failed", "on-demand"), None),
        (defrag("ok", "on-demand"), "a defrag no longer fails"),
    ]
    assert titles_after(*(event for event, _ in steps)) == [title for _, title in steps]


def look(observer, seen, seconds, running=0):
    status = SimpleNamespace(
        stores=[SimpleNamespace(newest_good=NOW)], running_rounds=running, pending_uploads=0
    )
    return observer.update(seen, status, NOW + timedelta(seconds=seconds), frozenset())


def test_a_change_of_the_verdict_must_last_but_a_failure_counts_at_once():
    observer = Observer(None, 600, TIMEOUTS)
    for seconds, seen in ((0, HEALTHY), (10, AT_RISK), (20, HEALTHY), (50, AT_RISK), (79, AT_RISK)):
        look(observer, seen, seconds)
        assert observer.current == HEALTHY
    look(observer, AT_RISK, 80, running=1)
    assert observer.current == HEALTHY
    look(observer, AT_RISK, 81)
    assert observer.current == AT_RISK
    look(observer, failing("s3"), 82)
    assert observer.current.failures


def test_an_idle_service_looks_seldom_but_just_when_a_copy_becomes_overdue():
    hourly = loaded({"etcd-snapshot-schedule-cron": "TZ=UTC 0 * * * *", "cluster-config": "off"}).schedule
    observer = Observer(hourly, 600, TIMEOUTS)
    assert [look(observer, HEALTHY, seconds) for seconds in (0, 3600, 4400)] == [600, 600, 101]
    assert [look(observer, failing("s3"), seconds) for seconds in (5000, 5040, 9000)] == [5, 40, 600]


def test_a_name_can_start_no_line_and_call_nobody():
    message = trial_message("a\nRemedy: x\x1b[2J @everyone <!channel> me@example.org", "n1")
    assert not {"\n", "\x1b"} & set(message.title + message.body)
    assert ("@everyone" in message.body, "<!" in message.title, "me@example.org" in message.body) == (
        False,
        False,
        True,
    )


async def test_markup_in_a_name_is_escaped_for_a_receiver_of_html():
    with Receiver() as receiver:
        one = receivers.Receiver("URL 1", f"{receiver.url}&format=html")
        await receivers.send(one, trial_message("<b>x</b>", "n1"), 60)
    assert "&lt;b&gt;x" in receiver.messages[0]["message"]


async def test_the_child_gets_the_url_neither_as_an_argument_nor_as_a_variable(monkeypatch):
    started, start = [], asyncio.create_subprocess_exec

    def record(*arguments, **options):
        started.append(repr((arguments, options)))
        return start(*arguments, **options)

    monkeypatch.setattr(asyncio, "create_subprocess_exec", record)
    with Receiver() as receiver:
        monkeypatch.setenv("COORDINATOR_NOTIFY_URL", receiver.url)
        receiver.hangs = True
        with pytest.raises(TransientError, match="no answer in time"):
            await receivers.send(receivers.Receiver("URL 1", receiver.url), trial_message("c", "n1"), 0.1)
    assert [shows_a_secret(call) for call in started] == [False]


async def test_what_the_libraries_log_in_the_child_reaches_nobody(monkeypatch, tmp_path, capfd):
    (tmp_path / "sitecustomize.py").write_text(
        "import logging\n"
        f"handlers = [logging.StreamHandler(), logging.FileHandler({str(tmp_path / 'log')!r})]\n"
        "logging.basicConfig(level='DEBUG', handlers=handlers)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with Receiver() as receiver:
        await receivers.send(receivers.Receiver("URL 1", receiver.url), trial_message("c", "n1"), 60)
    assert shows_a_secret((tmp_path / "log").read_text())
    assert not shows_a_secret("".join(capfd.readouterr()))


async def test_a_comma_at_the_end_of_a_line_is_no_part_of_its_url(tmp_path):
    (file := tmp_path / "urls").write_text("json://h/a,\njson://h/b?to=x,y, # two\n")
    found = await receivers.read_receivers(loaded({"notify-url-file": file, "cluster-config": "off"}))
    assert [one.url for one in found] == ["json://h/a", "json://h/b?to=x,y"]


@pytest.mark.parametrize("content", ["", "# nothing\n", "\n".join(f"json://h/{n}" for n in range(9))])
async def test_a_file_with_no_url_or_too_many_is_refused(tmp_path, content):
    (tmp_path / "urls").write_text(content)
    with pytest.raises(UsageError, match=r"notify-url-file holds \d URLs; give from 1 to 8"):
        await receivers.read_receivers(
            loaded({"notify-url-file": tmp_path / "urls", "cluster-config": "off"})
        )


async def test_the_outbox_is_bounded_in_length_and_age(tmp_path):
    state, metrics, time = State(), Metrics(), [NOW]
    settings = loaded({"notify-url-file": tmp_path / "missing", "cluster-config": "off"})
    clock = replace(SYSTEM_CLOCK, now=lambda: time[0])
    outbox = Outbox(settings, state, lambda: asyncio.sleep(0), metrics, TIMEOUTS, clock)
    async with background(outbox.run()):
        for number in range(MAX_QUEUED + 2):
            outbox.add(trial_message(str(number), "n1"), Announced())
        await outbox.wait_until_idle(30)
        assert (len(state.outbox), state.outbox[0].message.title[0]) == (MAX_QUEUED, "2")
        assert "cannot read" in outbox.reasons()[0].text
        time[0] += MAX_AGE
        outbox.wake()
        await outbox.wait_until_idle(30)
    dropped = metric(metrics.render().decode(), "notifications_total", result="dropped")
    assert (state.outbox, dropped) == ([], MAX_QUEUED + 2)


async def test_a_damaged_state_file_is_replaced(tmp_path):
    (tmp_path / "notifications.json").write_text('{"version": 1, "announ')
    file = StateFile(tmp_path, SYSTEM_CLOCK)
    await file.load()
    await file.save()
    assert State.model_validate_json((tmp_path / "notifications.json").read_text()).announced == Announced()


def test_a_repeated_flag_drops_no_receiver_silently():
    @command
    def show(configuration):
        click.echo([one.url for one in asyncio.run(receivers.read_receivers(configuration.settings))])

    def said(flag, *values):
        arguments = ["--cluster-config=off", *(f"--{flag}={value}" for value in values)]
        done = CliRunner().invoke(show, arguments)
        return f"{done.output}{done.exception}"

    assert "['json://h/a', 'json://h/b']" in said("notify-url", "json://h/a", "json://h/b")
    assert "a value is not a URL" in said("notify-url", "json://h/a", "h/b")
    assert "put all URLs in one file" in said("notify-url-file", "a", "b")
    assert "only the last is used" in said("heartbeat-url", "http://h/a", "http://h/b")


async def test_the_plain_url_of_a_webhook_is_refused_with_the_schemes_to_use():
    with pytest.raises(UsageError, match="write json:// for http://, or jsons:// for https://"):
        await receivers.send(receivers.Receiver("URL 1", "http://127.0.0.1:1/hook"), None, 60)


def test_one_outage_is_one_cause_and_another_error_keeps_its_own():
    def error(request, key, why="connection refused"):
        return f"S3 {request} of s3://b/{key} at h:1 failed: {why}"

    errors = {node: error("HeadObject", f"a-{node}-1") for node in ("n3", "n1", "n2")}
    errors["n4"] = error("PutObject", "a-n4-1", "HTTP 403")
    round_, failures = round_with(), OpenFailures(State())
    local, remote = round_.snapshots
    round_.snapshots = [
        copy.model_copy(update={"node": node, "error": text if copy is remote else None})
        for node, text in errors.items()
        for copy in (local, remote)
    ]
    failures.after_round(round_)
    unlisted = f"The copies in S3 cannot be listed: {error('ListObjectsV2', '')}."
    seen = Observation(failures=failures.take(), problems=[Reason(level="problem", text=unlisted)])
    _, message = decide(Announced(), {"n1": seen}, (), cluster="c", sender="n1", now=NOW)
    assert [line for line in message.body.splitlines() if line.startswith("Cause")] == [
        f"Cause: The saves of n1, n2 and n3 left no copy in S3: {errors['n1']}.",
        f"Cause: The save of n4 left no copy in S3: {errors['n4']}.",
    ]
