"""What the status page says, without a browser: its commands, timeline, axes, pages of rounds and errors."""

import html
import os
import re
import shlex
import subprocess
from dataclasses import replace
from datetime import timedelta

import pyrage
import pytest

from coordinator.api import page
from coordinator.api.page_plots import TimeAxis, lay_out
from coordinator.api.page_query import PageQuery
from coordinator.journal.models import JournalReport
from coordinator.journal.windows import WindowReport
from coordinator.repository.note_types import Drill, Suspicion
from coordinator.repository.ownership import Cluster
from coordinator.rig.instance import COORDINATOR
from coordinator.status import restore_commands
from coordinator.status.assessment import MAX_RESTORE_POINTS, RoundRange
from coordinator.status.evidence import StoreFacts
from coordinator.status.models import MemberQuota, SizePoint
from tests.status.test_status import DAMAGED, HOUR, TICK, copies, status
from tests.support.services import coordinator_on, destination
from tests.support.sqlite import KineTable, SqliteHost, live_keys

BROWSER = {"Accept": "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8"}
AWKWARD = "-it's $(here)"


def shown(result):
    return page.render(result).decode().partition("<script>")[0]


def commands_in(text):
    found = re.findall(r"<code>(coordinator restore [^<]*)</code>", re.sub("</?span>", "", text))
    return list(map(html.unescape, found))


def paste(command, service, directory):
    """Run a command of the page in a shell that has the service's settings, and return what it prints."""
    script = f'coordinator() {{ {shlex.join(COORDINATOR)} "$@"; }}; {command}'
    env = os.environ | service.env | {"COORDINATOR_CONFIG": str(service.config_file)}
    done = subprocess.run(
        ["sh", "-c", script], cwd=directory, env=env, capture_output=True, text=True, timeout=180
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def key():
    return pyrage.x25519.Identity.generate()


@pytest.fixture(scope="module")
def service(etcd, minio, key, tmp_path_factory):
    vault = destination("vault", minio, encrypt_to=[str(key.to_public())])
    with coordinator_on(etcd, tmp_path_factory.mktemp("page"), destinations=[vault]) as instance:
        yield instance


def test_the_command_of_an_encrypted_copy_restores_that_very_copy(service, key, tmp_path):
    saved = service.post(body={"name": AWKWARD, "nodes": ["n2"]}).json()["snapshots"]
    [location] = (copy["location"] for copy in saved if copy["store"] == "vault")
    local, remote = commands_in(service.get("/").text)
    assert "--store local" in local and "--identity-file" not in local
    (tmp_path / restore_commands.KEY_FILE).write_text(str(key))
    assert f"from {location}." in paste(remote, service, tmp_path)
    assert (tmp_path / "restored.db").stat().st_size


def test_the_command_of_a_sqlite_copy_restores_it(tmp_path):
    host = SqliteHost(tmp_path / "host")
    KineTable(host.database).close()
    with host.coordinator() as service:
        assert service.post().status == 201
        [command] = commands_in(service.get("/").text)
        paste(command, service, tmp_path)
    assert live_keys(tmp_path / "restored.db") == live_keys(host.database)


def test_a_kubeadm_copy_is_restored_to_a_data_directory():
    assert "--to-data-dir" in restore_commands.for_copy(copies(cluster_kind="kubeadm")[0])


@pytest.mark.parametrize("path", ["/", "/v1/status"])
def test_a_browser_without_the_password_gets_a_page_and_the_challenge(service, path):
    reply = service.get(path, headers=BROWSER | {"Authorization": ""})
    assert (reply.status, reply.headers.get_content_type()) == (401, "text/html")
    assert "Password needed" in reply.text and reply.headers["WWW-Authenticate"].startswith("Basic")
    assert "default-src 'none'" in reply.headers["Content-Security-Policy"]


@pytest.mark.parametrize(
    ("path", "accept"), [("/", "*/*"), ("/v1/status", "text/html, image/gif, */*; q=.2")]
)
def test_other_clients_still_get_json(service, path, accept):
    reply = service.get(path, headers={"Accept": accept, "Authorization": ""})
    assert reply.json()["status"] == 401 and reply.headers["WWW-Authenticate"]


@pytest.mark.parametrize("before", ["%3Cimg%3E", "2026-01-01T00:00:00", "0001-01-01T00:00:00%2B10:00"])
def test_a_bad_time_in_the_address_is_explained(service, before):
    reply = service.get(f"/?before={before}", headers=BROWSER)
    assert reply.status == 400 and "<p>Before is " in reply.text and "<img" not in reply.text


def test_damaged_and_suspect_copies_are_not_offered_or_drawn():
    suspect = [replace(copy, suspicion=Suspicion()) for copy in copies(TICK - HOUR)]
    result = status(copies=copies(TICK - 2 * HOUR) + suspect + copies(drill=DAMAGED))
    assert [store.restore_points for store in result.stores] == [[TICK - 2 * HOUR]] * 2
    text = shown(result)
    assert (len(commands_in(text)), text.count("Use another copy"), text.count("<ellipse")) == (4, 8, 2)


@pytest.mark.parametrize(
    ("trigger", "drill", "word"),
    [("journal", None, "not needed"), ("journal", DAMAGED, "none"), ("scheduled", None, "none")],
)
def test_a_round_of_the_journal_needs_only_one_good_copy_in_a_store(trigger, drill, word):
    facts = {"s3": StoreFacts(journal=JournalReport(windows=[]))}
    result = status(copies=copies(nodes=["n1"], stores=["s3"], drill=drill), facts=facts)
    result.rounds[0].trigger = trigger
    absent = dict(re.findall(r"n2 · (\w+)</small>\s*<span>(.*?)</span>", shown(result)))
    assert absent == {"S3": word, "Disk": "not needed" if trigger == "journal" else "none"}


def test_copies_are_offered_while_etcd_is_down():
    text = shown(status(cluster=Cluster()))
    assert (len(commands_in(text)), text.count("<ellipse")) == (4, 2) and "not confirmed" in text


@pytest.mark.parametrize(("drill", "count"), [(None, 1), (Drill(result="damaged"), 0)])
def test_a_journal_window_is_drawn_and_offered_unless_it_is_damaged(drill, count):
    span = {"start": TICK, "end": TICK + HOUR, "first_revision": 2, "last_revision": 9}
    window = WindowReport(**span, etcd_cluster_id="id", base="p-n1-1", segments=1, size=1)
    text = shown(status(facts={"s3": StoreFacts(journal=JournalReport(windows=[window], drill=drill))}))
    assert text.count('class="window" x="0%" width="50%"') == count
    assert str(commands_in(text)).count("--at-time 2025-03-10T13:00:00.000Z --store s3") == count


def test_the_timeline_of_many_rounds_is_bounded_and_keeps_both_ends():
    times = [TICK - index * HOUR for index in range(600)]
    many = [copy for time in times for copy in copies(time, ["n1"], ["s3"], round=str(time))]
    store = status(copies=many).stores[1]
    assert store.restorable_rounds == 600 and len(store.restore_points) <= MAX_RESTORE_POINTS + 2
    assert (store.restore_points[0], store.restore_points[-1]) == (times[-1], TICK)


def test_paging_misses_no_round_of_a_shared_second():
    times = [TICK - index // 3 * HOUR for index in range(8)]
    rounds = status(copies=[c for n, time in enumerate(times) for c in copies(time, round=str(n))]).rounds
    first, older = RoundRange(count=4).of(rounds)
    second, oldest = RoundRange(first[-1].started, 4).of(rounds)
    assert (first + second, older, oldest) == (rounds, 2, 0)
    assert "Newest rounds" in page.render(status(copies=[]), PageQuery(before=TICK)).decode()


def test_every_time_has_seconds_and_a_zone():
    times = re.findall(r"\d{4}-\d\d-\d\d \d\d:\d\d.{0,7}", shown(status()))
    assert times and all(re.search(r":\d\d:\d\d UTC$", time) for time in times)


def test_the_quota_shows_an_alarm_and_a_member_that_is_silent():
    result = status()
    result.quotas = [MemberQuota(node="n1", size=3 << 29, quota=2 << 30, assumed=True, alarm=True)]
    text = shown(result)
    assert "1.5 GiB of 2 GiB (assumed) · 75%" in text and "NOSPACE" in text
    assert "<b>n2</b> <small>no answer" in text


@pytest.mark.parametrize(
    ("largest", "labels"),
    [
        (0, "1 B, 2 B, 3 B, 4 B, 5 B"),
        (5500 << 10, "2 MiB, 4 MiB, 6 MiB"),
        (1100 << 10, "0.5 MiB, 1 MiB, 1.5 MiB"),
        (1000 << 20, "200 MiB, 400 MiB, 600 MiB, 800 MiB, 1000 MiB"),
        (2300 << 20, "0.5 GiB, 1 GiB, 1.5 GiB, 2 GiB, 2.5 GiB"),
    ],
)
def test_the_axis_of_sizes_has_round_steps_in_one_unit(largest, labels):
    plot = lay_out([SizePoint(time=TICK, store="s3", size=largest)])
    assert ", ".join(plot.label(size) for _, size in plot.sizes) == f"0, {labels}"


@pytest.mark.parametrize(
    ("span", "labels"),
    [
        (timedelta(0), ["12:07:13"]),
        (timedelta(seconds=50), ["12:07:15", "12:07:30", "12:07:45", "12:08:00"]),
        (timedelta(hours=19), ["18:00", "Mar 11", "06:00"]),
        (timedelta(days=3), ["Mar 11", "Mar 12", "Mar 13"]),
        (timedelta(days=365), ["Apr 2025", "Jul 2025", "Oct 2025", "Jan 2026"]),
    ],
)
def test_an_axis_of_time_has_round_steps(span, labels):
    start = TICK + timedelta(minutes=7, seconds=13)
    assert [label for _, label in TimeAxis(start, start + span).ticks()] == labels
