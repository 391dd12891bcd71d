"""The verdict and its reasons: from made-up evidence, with etcd frozen, and from `coordinator status`."""

import os
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pyrage
import pytest

from coordinator.api import page
from coordinator.backends.memory import MemoryBackend
from coordinator.backup.models import CopyResult, Round
from coordinator.config.repositories import RepositoryConfig
from coordinator.core.cron import parse_schedule
from coordinator.core.timeouts import Timeouts
from coordinator.repository.copies import Copy
from coordinator.repository.note_types import Drill, Hold, KeyProof, NotBooted, fingerprint
from coordinator.repository.ownership import Cluster
from coordinator.repository.repository import Repository
from coordinator.repository.sidecars import Origin
from coordinator.status.assessment import assess
from coordinator.status.evidence import Evidence
from tests.support.services import YEARLY, ask, coordinator_on, coordinator_with, local_copies, problems, save

TICK = datetime(2025, 3, 10, 12, tzinfo=UTC)
HOUR = timedelta(hours=1)
NODES, STORES = ("n1", "n2"), ("local", "s3")
DAMAGED = Drill(result="damaged", detail="bad trailer")
UNREADABLE = Drill(result="inconclusive", detail="wrong key", time=TICK)
PASSED_LATER = Drill(result="good", depth="boot", time=TICK + HOUR)


def copies(time=TICK, nodes=NODES, stores=STORES, drill=None, **origin):
    values = {"prefix": "p", "round": f"r{time:%d%H}", "cluster_uid": "uid", "etcd_cluster_id": "id"} | origin
    return [
        Copy(
            store,
            f"p-{node}-{time:%d%H}",
            "",
            100,
            time,
            "n1",
            Origin(node=node, trigger="scheduled", **values).to_metadata(),
            drill=drill,
        )
        for node in nodes
        for store in stores
    ]


def failed(time, node="n2", store="s3", error="access denied"):
    result = CopyResult(name="", node=node, store=store, location="", size=0, created=time, error=error)
    return Round(id=f"r{time:%d%H}", status="failed", started=time, snapshots=[result])


def status(**changes):
    evidence = Evidence(
        now=TICK + 2 * HOUR,
        node="n1",
        cluster=Cluster("id", "uid", frozenset(NODES)),
        stores=STORES,
        copies=copies(),
        schedule=parse_schedule("0 */12 * * *", UTC),
    )
    return assess(replace(evidence, **changes))


LOCAL, OLD = copies(stores=["local"]), copies(TICK - 12 * HOUR)
CASES = {
    "all well": ({}, "protected", "No stored copy has been restored"),
    "no S3": ({"stores": ["local"], "copies": LOCAL}, "protected", "local disk only"),
    "nothing yet": ({"copies": []}, "unprotected", "no good copy in S3 from n1, n2"),
    "damaged": ({"copies": copies(drill=DAMAGED)}, "unprotected", "is damaged"),
    "only the local copy opens": (
        {"copies": copies(stores=["s3"], drill=UNREADABLE) + copies(stores=["local"], drill=PASSED_LATER)},
        "protected",
        "inconclusive in S3: wrong key",
    ),
    "no quorum": ({"copies": copies(quorum=False)}, "unprotected", "without quorum"),
    "future": ({"copies": copies(TICK + 9 * HOUR)}, "unprotected", "in the future"),
    "overdue": ({"copies": OLD}, "unprotected", "overdue"),
    "overdue behind damaged": ({"copies": OLD + copies(drill=DAMAGED)}, "unprotected", "overdue"),
    "round under way": ({"copies": OLD, "now": TICK + HOUR / 6}, "protected", ""),
    "other etcd": ({"copies": copies(etcd_cluster_id="x")}, "unprotected", "another cluster"),
    "other uid": ({"copies": copies(cluster_uid="x")}, "unprotected", "another cluster"),
    "no sidecar": ({"copies": [replace(c, metadata={}) for c in copies()]}, "unprotected", "not made by"),
    "unscheduled": ({"schedule": None, "copies": OLD}, "protected", "schedule is off"),
    "unscheduled, old": ({"schedule": None, "now": TICK + 25 * HOUR}, "unprotected", "overdue"),
    "node missing": ({"copies": copies(nodes=["n1"])}, "at-risk", "on disk from n2"),
    "store missing": ({"copies": LOCAL}, "at-risk", "no good copy in S3"),
    "newest damaged": ({"copies": copies() + copies(TICK + HOUR, drill=DAMAGED)}, "at-risk", "is damaged"),
    "S3 unlisted": ({"copies": LOCAL, "unlisted": {"s3": "refused"}}, "at-risk", "listed: refused"),
    "only S3 could tell": ({"copies": [], "unlisted": {"s3": "refused"}}, "unknown", "listed: refused"),
    "etcd never seen": ({"cluster": Cluster()}, "unknown", "etcd does not answer"),
    "upload waits": ({"pending_uploads": 2}, "at-risk", "sent to S3: 2"),
    "last save failed": ({"history": [failed(TICK + HOUR)]}, "at-risk", "access denied"),
    "saved since": ({"history": [failed(TICK - HOUR)]}, "protected", ""),
    "uploaded late": ({"history": [failed(TICK)]}, "protected", ""),
    "failed node left": ({"history": [failed(TICK + HOUR, "n9")]}, "protected", ""),
    "a third store lacks copies": ({"stores": [*STORES, "offsite"]}, "at-risk", "no good copy in offsite"),
    "only a third store is shared": (
        {"stores": ["local", "offsite"], "copies": copies(stores=["local", "offsite"]), "pending_uploads": 1},
        "at-risk",
        "sent to offsite: 1",
    ),
    "peer's disk": (
        {"scope": "node", "own_member": "n1", "copies": copies(stores=["s3"]) + LOCAL[:1]},
        "protected",
        "not seen from here",
    ),
}


@pytest.mark.parametrize(("changes", "verdict", "reason"), CASES.values(), ids=CASES)
def test_the_verdict_comes_with_its_reasons(changes, verdict, reason):
    result = status(**changes)
    assert result.verdict == verdict
    assert reason in " ".join(reason.text for reason in result.reasons)
    assert any(reason.level == "problem" for reason in result.reasons) == (verdict != "protected")
    assert f'class="verdict {verdict}"'.encode() in page.render(result)


def test_an_unusable_schedule_is_not_said_to_be_off():
    assert "schedule is off" not in str(status(schedule=None, schedule_is_unusable=True).reasons)


def test_rounds_show_drills_holds_and_failures_newest_first():
    drill = Drill(result="good", depth="boot", time=TICK + HOUR).after(None)
    held = [replace(copy, hold=Hold()) for copy in copies(drill=drill)]
    result = status(copies=OLD + held, history=[failed(TICK + HOUR)])
    assert [[copy.state for copy in round_.copies] for round_ in result.rounds] == [
        ["failed"],
        ["good"] * 4,
        ["good"] * 4,
    ]
    assert (result.last_good_drill, result.next_run) == (TICK + HOUR, TICK + 12 * HOUR)
    assert [(point.time, point.store) for point in result.sizes] == [
        (time, store) for time in (TICK - 12 * HOUR, TICK) for store in STORES
    ]
    html = page.render(result).decode()
    assert (html.count(">drill passed<"), html.count(">held<"), html.count("<circle")) == (4, 4, 4)
    assert ">restored<" not in html  # That would read as if the cluster had been.


def test_markup_from_a_store_or_an_error_stays_text():
    markup = '"><img src=x>'
    marked = copies(nodes=[markup], drill=Drill(result="damaged", detail=markup))
    html = page.render(status(copies=marked, history=[failed(TICK, error=markup)], unlisted={"s3": markup}))
    assert b"<img" not in html and b"&lt;img" in html


async def test_with_etcd_frozen_the_cluster_is_as_last_seen(etcd, tmp_path):
    settings = coordinator_on(etcd, tmp_path).settings
    async with coordinator_with(settings, timeouts=Timeouts(status=1)) as coordinator:
        await save(coordinator)
        for member in etcd.members:
            member.freeze()
        result = await coordinator.status.current()
    assert result.nodes == ["n1", "n2", "n3"]
    assert not any("etcd does not answer" in reason.text for reason in result.reasons)


async def test_with_etcd_frozen_a_misnamed_node_still_knows_its_member(etcd, tmp_path, monkeypatch):
    monkeypatch.setattr("coordinator.datastores.etcd.cluster.THIS_HOST", {etcd["n1"].host})
    options = {"scope": "node", "node_name": "host", "etcd_endpoints": etcd.endpoints[0]}
    settings = coordinator_on(etcd, tmp_path, **options).settings
    async with coordinator_with(settings, timeouts=Timeouts(member_status=1.5)) as coordinator:
        before = await coordinator.status.current()
        for member in etcd.members:
            member.freeze()
        frozen = await replace(coordinator.status, timeouts=Timeouts(status=2)).current()
    assert (frozen.verdict, frozen.reasons[0]) == ("unprotected", before.reasons[0])
    assert frozen.reasons[1].text.startswith("The etcd member on n1 does not answer now")


async def test_a_third_store_has_its_own_row_and_its_own_key_proof(etcd, tmp_path):
    recipient = str(pyrage.x25519.Identity.generate().to_public())
    offsite = Repository(MemoryBackend(), RepositoryConfig("offsite", recipients=(recipient,)))
    async with coordinator_with(coordinator_on(etcd, tmp_path).settings, extra=[offsite]) as coordinator:
        unproven = await coordinator.status.current()
        await offsite.notes.put(fingerprint(recipient), KeyProof(recipient=recipient))
        proven = await coordinator.status.current()
    assert [store.store for store in unproven.stores] == ["local", "offsite"]
    [reason] = (reason for reason in unproven.reasons if reason not in proven.reasons)
    assert "nothing in offsite can be restored" in reason.text and "--store offsite" in reason.remedy


def test_the_status_is_the_same_whichever_store_answers_first():
    assert status(copies=copies()) == status(copies=copies()[::-1])


def test_a_drill_that_could_not_boot_is_cleared_only_by_its_own_instance():
    stopped = NotBooted(time=TICK, node="n1", cause="program", detail="no etcd")
    shallow = Drill(result="good", depth="pages", time=TICK, not_booted=stopped)
    facts = {
        "copies": copies(nodes=["n1"], drill=shallow) + copies(nodes=["n2"], drill=PASSED_LATER),
        "drill_schedule": parse_schedule("@daily", UTC),
    }
    assert status(**facts).not_booted == []  # One instance drills the copies of all nodes.
    facts |= {"scope": "node", "own_member": "n2"}
    assert (status(**facts).verdict, status(**facts).not_booted) == ("protected", [stopped])
    assert status(**facts | {"drill_schedule": None}).not_booted == []
    assert status(**facts | {"cluster": Cluster("id", "uid", frozenset(["n2"]))}).not_booted == []


@pytest.fixture
def instance(etcd, minio, tmp_path):
    made = coordinator_on(etcd, tmp_path, minio.settings(minio.create_bucket()))
    yield made
    made.kill()


def running(instance):
    [finding] = (f for f in ask(instance, "check")["findings"] if f["check"] == "running")
    return finding


@pytest.mark.endurance
def test_the_exit_code_is_the_verdict_and_a_schedule_that_nothing_runs_is_a_risk(instance, tmp_path):
    instance.settings["etcd-snapshot-schedule-cron"] = YEARLY
    assert ask(instance, "status", code=1)["verdict"] == "unprotected"
    assert not (tmp_path / ".coordinator").exists()

    ask(instance, "save")
    alone = ask(instance, "status", code=3)
    assert (alone["verdict"], alone["serving"], alone["next_run"]) == ("at-risk", False, None)
    assert "Nothing is running the schedule" in instance.run("status").stdout
    assert running(instance)["status"] == "warning"
    assert "nothing is running the schedule" in running(instance)["detail"]

    instance.start()
    served = ask(instance, "status")
    assert (served["verdict"], served["serving"]) == ("protected", True)
    assert served["stores"] == alone["stores"] == instance.get("/v1/status").json()["stores"]
    assert running(instance)["status"] == "ok"
    assert ask(instance, "status", "--api-url", instance.url)["serving"]

    instance.stop()
    unreachable = instance.run("status", "--api-url", instance.url)
    assert unreachable.returncode == 1 and "cannot reach" in unreachable.stderr


@pytest.mark.endurance
@pytest.mark.parametrize("compress", [False, True], ids=["plain", "zipped"])
def test_a_newest_copy_that_was_cut_short_is_named(instance, compress):
    instance.settings["etcd-snapshot-compress"] = compress
    instance.start()
    instance.post()
    instance.post()
    assert ask(instance, "status")["verdict"] == "protected"

    newest = instance.settings["etcd-snapshot-dir"] / local_copies(instance)[-1]
    os.truncate(newest, newest.stat().st_size // 20)
    said = problems(ask(instance, "status", code=3))
    assert newest.name in said and "not the size that its sidecar states" in said
    assert b"not the size" in instance.get("/").body
