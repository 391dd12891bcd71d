"""The report: its gaps, its clusters, what it cannot read, and its page."""

import gzip
import re
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from coordinator.app.ledger_wiring import round_entry
from coordinator.backup.models import CopyResult, Gate, Round
from coordinator.core.errors import TransientError
from coordinator.repository.ledger_entries import Entry, LedgerCopy
from coordinator.status.report import wording
from coordinator.status.report.html import render
from tests.support.ledger import in_memory, report_on, writer

START = datetime(2026, 3, 1, tzinfo=UTC)
DAY = 86400


def day(number):
    return START + timedelta(days=number)


def round_(number, problem="", *, node="n1", uid="a", etcd="1"):
    copies = [LedgerCopy(store="far", name=f"s-{node}-{number}", node=node, problem=problem)]
    fields = {"cluster_uid": uid, "etcd_cluster_id": etcd, "result": "failed" if problem else "ok"}
    return Entry(kind="round", round=f"r{number}", time=day(number), copies=copies, **fields)


def about(number, kind, problem="", **fields):
    copies = [LedgerCopy(store="far", name=f"s-n1-{number}.age", problem=problem)]
    return Entry(kind=kind, time=day(number + 0.5), copies=copies, cluster_uid="a", **fields)


@pytest.fixture
def far():
    return in_memory()


@pytest.fixture
def write(tmp_path, far):
    async def write(*entries, node="n1"):
        ledger = writer(tmp_path / node, far, node=node)
        for entry in entries:
            ledger.add(entry)
        await ledger.flush()

    return write


async def test_an_empty_ledger_claims_nothing(far):
    report = await report_on(far, until=day(0))
    assert (report.longest_gap, report.unknown_until) == (None, day(0))
    assert b"are unknown" in render(report)
    assert f"there is no ledger in {far.location('')}" in report.problems[0]


async def test_rounds_on_time_show_no_gap_but_the_longest_interval(far, write):
    await write(*map(round_, range(4)))
    report = await report_on(far, until=day(3))
    assert (report.gaps, report.longest_gap.seconds) == ([], DAY)
    assert b">s-n1-2<" in render(report)


async def test_the_gap_up_to_now_counts_and_the_time_before_the_ledger_is_unknown(far, write):
    await write(round_(0), round_(1), round_(2, "failed: no etcd"))
    report = await report_on(far, until=day(5))
    gap = report.longest_gap
    assert (gap.start, gap.seconds, gap.ongoing, gap.bad_rounds) == (day(1), 4 * DAY, True, 1)
    assert report.unknown_until == day(0) and "is unknown" in wording.facts(report, report)[0]


async def test_a_gap_that_began_months_before_the_period_has_its_whole_length(far, write):
    await write(round_(0), round_(100), round_(101))
    report = await report_on(far, days=5, until=day(101))
    assert (report.longest_gap.seconds, report.unknown_until, len(report.rounds)) == (100 * DAY, None, 2)


@pytest.mark.parametrize(
    "finding", [about(2, "drill", result="damaged"), about(2, "deletion", "suspect, because it differs")]
)
async def test_a_copy_that_was_later_found_bad_is_no_good_backup(far, write, finding):
    await write(*map(round_, range(5)), finding, about(3, "drill", result="inconclusive"))
    report = await report_on(far, until=day(4))
    assert [one.good for one in report.rounds] == [True, True, False, True, True]
    assert [(gap.start, gap.end) for gap in report.gaps] == [(day(1), day(3))]


async def test_the_parts_of_several_nodes_are_one_round(far, write):
    await write(round_(0), round_(1, "failed: disk"))
    await write(round_(0, node="n2"), round_(1, node="n2"), node="n2")
    report = await report_on(far, until=day(1))
    assert [(r.result, r.good, len(r.copies)) for r in report.rounds] == [
        ("ok", True, 2),
        ("partial", True, 2),
    ]


@pytest.mark.parametrize("ids", [{"uid": "b"}, {"etcd": "2"}], ids=["same etcd id", "clone"])
async def test_another_clusters_backups_close_no_gap(far, write, ids):
    await write(round_(0), round_(3, "failed: no etcd", uid="", etcd=""), round_(6))
    await write(*(round_(number, **ids) for number in range(1, 6)), node="other")
    report = await report_on(far, until=day(6))
    [other] = report.other_clusters
    assert (len(report.rounds), report.longest_gap.seconds) == (3, 6 * DAY)
    assert (len(other.rounds), other.longest_gap.seconds) == (5, DAY)


async def test_a_restored_cluster_stays_one_cluster(far, write):
    await write(round_(0), about(1, "restore"), round_(2, etcd="2"), round_(3, uid="", etcd="2"))
    report = await report_on(far, until=day(3))
    assert (len(report.rounds), len(report.restores), report.other_clusters) == (3, 1, [])


async def test_what_cannot_be_read_is_named_and_the_rest_reported(far, write):
    await write(round_(0), round_(31), round_(400))
    march, april, _ = sorted(far.backend.objects)
    more = b'{"version":1,"kind":"new","id":"x","time":"2026-03-02T00:00:00Z","colour":1}\n'
    more += b'{"version":2,"kind":"round","id":"y","time":"2026-03-02T00:00:00Z"}\nnonsense\n'
    stored = far.backend.objects[march]
    far.backend.objects[march] = replace(stored, content=stored.content + gzip.compress(more))
    far.backend.objects[april] = replace(stored, content=b"rot")

    async def fail(*_):
        raise TransientError("no route")

    (dead := in_memory("dead")).backend.intercept = fail
    report = await report_on(far, dead, until=day(32))
    assert (len(report.rounds), [event.kind for event in report.other]) == (1, ["new"])
    expected = [
        "dead could not be read: no route",
        "later version are left out: 2",
        f"{april}: damaged",
        "future",
    ]
    assert all(text in problem for text, problem in zip(expected, report.problems, strict=True))
    with pytest.raises(TransientError):
        await report_on(dead)


async def test_the_page_escapes_text_fetches_nothing_and_shows_old_failures(far, write):
    await write(round_(0, 'failed: <img src="x">'), *map(round_, range(1, 30)))
    report = await report_on(far, until=day(30))
    page = render(report).decode()
    assert "&lt;img" in page and not re.search(r"<img|<script|<link|href=|url\(", page)
    assert "11 of 30 are shown" in page and b"are shown" not in render(report, everything=True)
    assert all(f'<rect class="{style}" x=' in page for style in ("unknown", "gap", "good", "bad"))


async def test_a_round_that_failed_only_at_its_gate_says_why(far, write):
    copy = CopyResult(name="s", node="n1", store="far", location="l", size=1, created=day(0))
    gate = Gate(status="failed", verify=False, hold="1d", errors=["cannot hold l: denied"])
    asked = Round(id="r0", status="partial", started=day(0.001), snapshots=[copy], gate=gate)
    ids = {"cluster_uid": "a", "etcd_cluster_id": "1"}
    await write(round_(0, node="n2"), node="n2")
    await write(round_entry(asked, None).model_copy(update=ids))
    [*_, rounds] = wording.tables(await report_on(far, until=day(1)), everything=True)
    assert rounds.rows[0][0][3:] == ["partial", "2/2", "its gate failed: cannot hold l: denied"]
