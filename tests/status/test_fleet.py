"""The verdicts of `status --fleet` on simulated buckets, and what they cost in requests."""

import asyncio
from dataclasses import replace
from datetime import timedelta

import pytest

from coordinator.backends.errors import DeniedError
from coordinator.cli.fleet import show_fleet
from coordinator.core.times import to_milliseconds
from coordinator.journal.models import JournalDrill
from coordinator.repository.histories import HistoryStart
from coordinator.repository.ledger_entries import ObjectName, month_of, tag
from coordinator.repository.note_types import Drill, KeyProof, Suspicion
from coordinator.repository.sidecars import Setup
from coordinator.status.fleet import survey
from coordinator.status.fleet.survey import Survey
from tests.status.simulated_bucket import HOUR, HOURLY, NOW, SimulatedBucket, SimulatedCluster

TICK = NOW.replace(minute=0)
JOURNALED = replace(HOURLY, journal_interval="5s")


@pytest.fixture
def bucket():
    return SimulatedBucket()


async def only_row(bucket, **options):
    [row] = (await Survey(bucket, **options).run()).clusters
    return row


def problems(row):
    return " ".join(reason.text for reason in row.reasons if reason.level == "problem")


async def test_requests_grow_with_the_clusters_and_not_with_their_copies():
    async def requests(clusters, rounds):
        bucket = SimulatedBucket()
        for number in range(clusters):
            setup = replace(JOURNALED, recovery_kit="on")
            cluster = SimulatedCluster(bucket, f"c{number}", f"{number:08x}-1", nodes=("n1",), setup=setup)
            cluster.rounds(rounds).kit()
            cluster.journal(TICK - 4 * HOUR, seconds=900)
            for name in cluster.names:
                cluster.drill(name)
        fleet = await Survey(bucket).run()
        rows = [(row.verdict, row.newest_good, row.kit, row.journal_lag_seconds) for row in fleet.clusters]
        assert rows == [("protected", TICK, "yes", 0)] * clusters
        return len(bucket.requests)

    assert await requests(40, 5) == await requests(40, 200) == 1 + 40 * 10
    assert await requests(20, 5) == 1 + 20 * 10


async def test_a_further_thousand_copies_cost_two_pages(bucket):
    SimulatedCluster(bucket, "a").rounds(5)
    few = SimulatedBucket()
    few.objects = dict(bucket.objects)
    SimulatedCluster(bucket, "a").rounds(400)
    assert (await only_row(few)).verdict == (await only_row(bucket)).verdict == "protected"
    assert len(bucket.requests) == len(few.requests) + 2


async def test_a_row_has_the_clusters_facts(bucket):
    cluster = SimulatedCluster(bucket, "eu/prod", setup=replace(HOURLY, cluster_name="Shop")).rounds(30)
    cluster.drill(cluster.names[40])
    row = await only_row(bucket)
    assert (row.folder, row.name, row.verdict, row.overdue) == ("eu/prod", "Shop", "protected", False)
    assert (row.kubernetes_version, row.etcd_version, row.nodes) == ("v1.31.4", "3.5.21", ["n1", "n2", "n3"])
    assert (row.last_drill.result, row.kit, row.journal, row.reasons) == ("good", "off", "off", [])


@pytest.mark.parametrize(
    ("result", "hours_later", "shown"),
    [("good", 0.1, "boot"), ("good", 3, "checksum"), ("inconclusive", 0.1, "checksum")],
)
async def test_the_checksum_of_an_older_copy_does_not_hide_the_boot_of_the_same_run(
    bucket, result, hours_later, shown
):
    cluster = SimulatedCluster(bucket, "a").rounds(2)
    booted = TICK - 4 * HOUR
    cluster.note(cluster.names[-1], Drill(result="good", depth="boot", time=booted))
    cluster.note(cluster.names[0], Drill(result=result, depth="checksum", time=booted + hours_later * HOUR))
    assert (await only_row(bucket)).last_drill.depth == shown


@pytest.mark.parametrize(
    ("schedule", "ago", "max_age", "due_by", "overdue"),
    [
        ("TZ=UTC 0 * * * *", 1, None, "schedule", True),
        ("TZ=UTC 0 * * * *", 1, 99, "schedule", True),
        ("TZ=Asia/Tokyo 0 9 * * *", 12, None, "schedule", False),
        ("TZ=Asia/Tokyo 0 21 * * *", 12, None, "schedule", True),
        ("TZ=UTC @daily", 12, 2, "max-age", True),
        ("TZ=Mars/Olympus @daily", 2, None, "gaps", True),
        ("off", 23, None, "default", False),
        ("off", 24, None, "default", True),
        ("", 0, None, "gaps", False),
        ("", 1, None, "gaps", True),
        ("", 30, 31, "max-age", False),
    ],
)
async def test_a_cluster_that_has_stopped_saving_is_overdue(bucket, schedule, ago, max_age, due_by, overdue):
    cluster = SimulatedCluster(bucket, "a", setup=Setup(schedule=schedule))
    cluster.rounds(3, ago + 500).rounds(4, ago)  # An outage does not pass for the schedule's period.
    row = await only_row(bucket, max_age=max_age and max_age * HOUR)
    assert (row.due_by, row.overdue, "overdue" in problems(row)) == (due_by, overdue, overdue)
    assert row.verdict == ("unprotected" if overdue else "protected")


async def test_one_member_that_has_stopped_is_a_risk(bucket):
    cluster = SimulatedCluster(bucket, "a").rounds(3, ago=50)
    for hours in range(50):
        cluster.save(TICK - hours * HOUR, nodes=["n1", "n2"])
    row = await only_row(bucket)
    assert (row.verdict, row.overdue) == ("at-risk", True)
    assert "from n3 are overdue" in problems(row)


@pytest.mark.parametrize("flaw", ["damaged", "size", "suspect", "doubt", "quorum", "future"])
async def test_a_flawed_copy_is_not_the_newest_good_one(bucket, flaw):
    cluster = SimulatedCluster(bucket, "a", nodes=("n1",)).rounds(20, ago=5)
    changes = {"doubt": {"doubt": "it disagreed"}, "quorum": {"quorum": False}}.get(flaw, {})
    for hours in range(5):
        name = cluster.save(TICK - (hours - 9 * (flaw == "future")) * HOUR, **changes).names[-1]
        if flaw == "damaged":
            cluster.drill(name, "damaged")
        elif flaw == "size":
            cluster.put(name, b"cut")
        elif flaw == "suspect":
            cluster.note(name, Suspicion())
    row = await only_row(bucket)
    assert (row.verdict, row.newest_good) == ("unprotected", TICK - 5 * HOUR)
    assert "The newest copy in S3 from n1" in problems(row)


async def test_many_named_copies_hide_no_schedule_and_cost_nothing(bucket):
    cluster = SimulatedCluster(bucket, "a", nodes=("n1",)).rounds(5)
    cluster.setup = Setup()
    for number in range(200):
        cluster.save(TICK + timedelta(seconds=number + 1), prefix=f"job-{number}")
    row = await only_row(bucket)
    assert (row.verdict, row.due_by) == ("protected", "schedule")
    assert len(bucket.requests) == 9


@pytest.mark.parametrize("same", ["nothing", "ids"])
async def test_a_wipe_long_ago_is_a_risk_until_it_is_accepted(bucket, same):
    before = SimulatedCluster(bucket, "a").rounds(60, ago=40)
    after = (
        replace(before, uid="bbbbbbbb-2", etcd_id="e2", names=[]) if same == "nothing" else replace(before)
    )
    began = TICK - 39 * HOUR
    start = HistoryStart(
        etcd_cluster_id=after.etcd_id, uid=after.uid, began=to_milliseconds(began), revision=1
    )
    last = before.names[-1]
    if same == "ids":  # A bare etcd has no UID, so only the note tells that its revision fell.
        bucket.objects.clear()
        before = SimulatedCluster(bucket, "a", uid="").rounds(60, ago=40)
        after, start = replace(before), start.model_copy(update={"uid": None})
        after.note(start.label, start)
    after.rounds(40)
    row = await only_row(bucket)
    assert row.verdict == "at-risk"
    assert "looks emptied" in problems(row) and last in problems(row)
    after.note(start.label, start.model_copy(update={"accepted": True}))
    assert (await only_row(bucket)).verdict == "protected"


async def test_a_wipe_that_is_noted_before_any_new_copy_leaves_the_cluster_unprotected(bucket):
    cluster = SimulatedCluster(bucket, "a").rounds(3)
    times = {"after": to_milliseconds(TICK), "began": to_milliseconds(NOW - HOUR / 6)}
    start = HistoryStart(etcd_cluster_id="e1", uid="bbbbbbbb-2", **times)
    cluster.note(start.label, start)
    row = await only_row(bucket)
    assert (row.verdict, "looks emptied" in problems(row)) == ("unprotected", True)


async def test_a_restored_cluster_is_one_protected_cluster(bucket):
    replace(SimulatedCluster(bucket, "a").rounds(20, ago=9), etcd_id="e2").rounds(9)
    assert (await only_row(bucket)).verdict == "protected"


async def test_a_cluster_that_stopped_is_not_hidden_by_another_in_its_folder(bucket):
    SimulatedCluster(bucket, "a", setup=JOURNALED).rounds(100).journal(TICK - HOUR, seconds=60)
    SimulatedCluster(bucket, "a", "bbbbbbbb-2", "e2", ("m1",), Setup()).rounds(9, ago=60)
    rows = (await Survey(bucket).run()).clusters
    assert [(row.folder, row.verdict, row.journal) for row in rows] == [
        ("a", "protected", "on"),
        ("a", "unprotected", "off"),
    ]
    assert "2 clusters" in rows[0].reasons[0].text


async def test_the_ledger_tells_of_a_stopped_cluster_among_the_copies_of_another(bucket):
    def ledger(uid, month=TICK):
        running.put(f".metadata/{ObjectName(month_of(month), tag('n1'), tag(uid))}", b"x")

    running = SimulatedCluster(bucket, "a").rounds(50)
    ledger(running.uid), ledger(""), ledger("gone long ago", TICK - 2000 * HOUR)
    assert (await only_row(bucket)).reasons == []
    stopped = SimulatedCluster(bucket, "a", "bbbbbbbb-2", "e2")
    stopped.save(TICK - 20 * HOUR + timedelta(seconds=1))
    ledger(stopped.uid)
    [reason] = (await only_row(bucket)).reasons
    assert reason.level == "note" and "no row" in reason.text


async def test_two_clusters_with_the_same_node_names_are_told_apart(bucket):
    SimulatedCluster(bucket, "a").rounds(50)
    other = SimulatedCluster(bucket, "a", "bbbbbbbb-2", "e2")
    for hours in range(20):
        other.save(TICK - hours * HOUR + timedelta(seconds=1))
    assert [row.verdict for row in (await Survey(bucket).run()).clusters] == ["protected", "protected"]


@pytest.mark.parametrize("seconds", [60, 5], ids=["merged", "append-only"])
@pytest.mark.parametrize(
    ("fault", "lag"),
    [
        ({}, 0),
        ({"until": NOW - HOUR / 4}, 900),
        ({"without": NOW - HOUR / 6}, 660),
        ({"until": NOW - HOUR}, 3600),
    ],
    ids=["current", "stopped", "gap", "stopped-before-the-copy"],
)
async def test_the_journals_lag_is_that_of_its_last_restorable_point(bucket, seconds, fault, lag):
    cluster = SimulatedCluster(bucket, "a", setup=JOURNALED).rounds(9)
    cluster.journal(TICK - 3 * HOUR, seconds=seconds, **fault)
    row = await only_row(bucket)
    assert row.journal_lag_seconds == lag - (60 - seconds) * ("without" in fault)
    assert row.verdict == ("at-risk" if lag else "protected")


async def test_an_unmerged_journal_costs_the_same_at_any_length():
    async def requests(hours):
        bucket = SimulatedBucket()
        cluster = SimulatedCluster(bucket, "a", setup=JOURNALED).rounds(30)
        cluster.journal(TICK - hours * HOUR)
        cluster.note(cluster.names[-1], Suspicion())  # Its name sorts after the segments.
        row = await only_row(bucket)
        assert (row.journal_lag_seconds, "is suspect" in problems(row)) == (0, True)
        return len(bucket.requests)

    assert await requests(3) == await requests(24) < 20


async def test_a_long_journal_that_stopped_rounds_ago_is_a_risk(bucket):
    SimulatedCluster(bucket, "a", setup=JOURNALED).rounds(9).journal(TICK - 8 * HOUR, TICK - 5 * HOUR)
    row = await only_row(bucket)
    assert (row.verdict, row.journal_lag_seconds) == ("at-risk", None)
    assert problems(row) == "The journal's lag is not known: it does not reach the last two rounds."


async def test_a_long_merged_journal_has_no_false_gap_after_the_newest_copy(bucket):
    cluster = SimulatedCluster(bucket, "a", setup=JOURNALED).rounds(9)
    cluster.journal(NOW - 270 * HOUR - timedelta(seconds=30), seconds=900)
    cluster.save(TICK + timedelta(minutes=1))
    assert (await only_row(bucket)).journal_lag_seconds == 30


async def test_a_journal_counts_only_while_it_is_on(bucket):
    cluster = SimulatedCluster(bucket, "a", setup=JOURNALED).rounds(3, ago=1)
    assert "no point in it can be restored" in problems(await only_row(bucket))
    cluster.journal(TICK - 2 * HOUR, seconds=60)
    cluster.note("last", JournalDrill(result="damaged", detail="keys differ"))
    assert "last drill failed: keys differ" in problems(await only_row(bucket))
    replace(cluster, setup=HOURLY).rounds(1)
    assert (await only_row(bucket)).verdict == "protected"


@pytest.mark.parametrize(
    ("kit", "answer", "problem"),
    [
        (None, "no", "no recovery kit"),
        ({"proven": False}, "unproven", "age1kit"),
        ({"missing": ["its CA"]}, "no", "its CA"),
    ],
)
async def test_a_kit_that_would_not_rebuild_the_cluster_is_a_risk(bucket, kit, answer, problem):
    cluster = SimulatedCluster(bucket, "a", setup=replace(HOURLY, recovery_kit="on")).rounds(2)
    if kit:
        cluster.kit(**kit)
    row = await only_row(bucket)
    assert (row.verdict, row.kit, problem in problems(row)) == ("at-risk", answer, True)


async def test_encrypted_copies_count_once_their_present_key_is_proven(bucket):
    cluster = SimulatedCluster(bucket, "a", suffix=".age").rounds(2, ago=1).rounds(1)
    assert "private key" in problems(await only_row(bucket))
    cluster.note("old", KeyProof(recipient="age1old"))
    assert (await only_row(bucket)).verdict == "protected"
    replace(cluster, recipients=("age1new",)).rounds(1)
    assert "private key of age1new" in problems(await only_row(bucket))


async def test_every_kind_of_folder_has_its_row_and_other_objects_have_none(bucket, capsys):
    for folder in ("", "a", "a/b/c", "ü +%&<\x1b[2J"):
        SimulatedCluster(bucket, folder).rounds(2).put(".metadata/coordinator.unknown.1", b"\xff")
    SimulatedCluster(bucket, "edge", nodes=("n1",), suffix=".sqlite.zip").rounds(2)
    now = int(NOW.timestamp())
    bucket.objects |= dict.fromkeys(
        [
            *(
                f"k3s/etcd-snapshot-n1-{now}",
                f"k3s-stopped/etcd-snapshot-n1-{now - 10**6}",
                f"k3s-named/db-n1-{now}",
            ),
            *(
                f"logs/app-log-{now}.zip",
                "photos/2026/cat.jpg",
                "README",
                "emptied/.metadata/coordinator.fill.e1",
            ),
        ],
        b"data",
    )
    bucket.labels[f"k3s-named/db-n1-{now}"] = {"k3s-node-name": "n1"}
    fleet = await Survey(bucket).run()
    assert {row.folder: row.verdict for row in fleet.clusters} == {
        **dict.fromkeys(("", "a", "a/b/c", "ü +%&<\x1b[2J", "edge"), "protected"),
        **dict.fromkeys(("k3s", "k3s-named"), "unknown"),
        **dict.fromkeys(("k3s-stopped", "emptied"), "unprotected"),
    }
    assert fleet.verdict == "unprotected"
    assert [row.folder for row in (await Survey(bucket, "a/").run()).clusters] == ["a", "a/b/c"]
    show_fleet(fleet)
    shown = capsys.readouterr().out
    rows = {line.split()[0]: line.split()[1:] for line in shown.partition("\n\n")[0].splitlines()}
    assert rows["/"] == ["protected", "30min", "none", "off", "off", "v1.31.4", "3.5.21"]
    assert (rows["edge"][-1], rows["k3s-stopped"][1]) == ("sqlite", "?,overdue")
    assert "\x1b" not in shown and "5 protected, 2 unknown, 2 unprotected" in shown


async def test_a_folder_that_fails_or_hangs_stops_no_other(bucket, monkeypatch):
    for folder in ("denied", "denied/below", "hung", *map(str, range(20))):
        SimulatedCluster(bucket, folder, nodes=("n1",)).rounds(1)
    timeout, deadlines, busy, most = asyncio.timeout, {}, set(), 0

    def remember(seconds):
        return deadlines.setdefault(asyncio.current_task(), timeout(seconds))

    async def intercept(key):
        nonlocal most
        if key.startswith("denied/.metadata/"):
            raise DeniedError("access denied")
        if key.startswith("hung/"):  # Its deadline passes at once.
            deadlines[asyncio.current_task()].reschedule(0)
            await asyncio.Event().wait()
        busy.add(folder := key.partition("/")[0])
        most = max(most, len(busy))
        await asyncio.sleep(0)
        busy.discard(folder)

    monkeypatch.setattr(survey.asyncio, "timeout", remember)
    bucket.intercept = intercept
    fleet = await Survey(bucket).run()
    assert {row.folder: row.error for row in fleet.clusters if row.verdict != "protected"} == {
        "denied": "access denied",
        "hung": "s3://fleet/hung/ gave no answer within 60 s",
    }
    assert (len(fleet.clusters), fleet.verdict, most) == (23, "unknown", survey.FOLDERS_AT_ONCE)


async def test_a_search_that_reaches_a_limit_says_so(bucket, monkeypatch):
    assert (await Survey(bucket).run()).verdict == "unknown"
    SimulatedCluster(bucket, "a").rounds(1)
    bucket.objects |= {f"logs/{number}": b"x" for number in range(5001)}
    bucket.objects |= {f"photos/{number}/cat": b"x" for number in range(20)}
    monkeypatch.setattr(survey, "MOST_FOLDERS", 10)
    fleet = await Survey(bucket).run()
    assert (fleet.verdict, fleet.unsearched, len(fleet.clusters)) == ("at-risk", ["logs", "photos"], 1)
