"""The status, its page and the metrics with several destinations."""

import asyncio
from datetime import timedelta
from types import SimpleNamespace

import pytest

from coordinator.api import page
from coordinator.backends.memory import MemoryBackend
from coordinator.backends.protection import Protection, describe_protection
from coordinator.backup.members.suspect_notes import SuspectNotes
from coordinator.cli.status import _show
from coordinator.config.repositories import RepositoryConfig
from coordinator.core.errors import PermanentError
from coordinator.core.models import Reason
from coordinator.core.scheduler import SYSTEM_CLOCK
from coordinator.core.timeouts import Timeouts
from coordinator.journal.models import JournalReport
from coordinator.repository.note_types import Suspicion
from coordinator.repository.repository import Repository
from coordinator.status.evidence import StoreFacts
from coordinator.status.metrics import Metrics
from coordinator.status.models import Status
from coordinator.status.store_metrics import StoreGauges
from coordinator.status.store_reader import StoreReader
from tests.status.test_status import DAMAGED, HOUR, STORES, TICK, copies, failed, status
from tests.support.metrics import metric, only_value, samples
from tests.support.services import coordinator_with, save, serving, unscheduled
from tests.support.waiting import async_wait_until

FAR = copies(stores=["far"])
JOURNAL_ON = {"journal_interval": HOUR / 3600}
UNPROVEN = [Reason(level="problem", text="If that key is lost, nothing in far can be restored.")]
# What is changed in the evidence and in the facts of "far", its state, and words of the reason.
FAULTS = {
    "unreachable": ({"copies": copies(), "unlisted": {"far": "refused"}}, {}, "unreachable", "refused"),
    "empty": ({"copies": copies()}, {}, "empty", "no good copy in far from n1, n2"),
    "new": ({"copies": copies(), "history": [failed(TICK)]}, {}, "new", "It looks new"),
    "emptied": ({"copies": copies(), "history": [failed(TICK, "n9", "far")]}, {}, "empty", "no good copy"),
    "stale": ({"copies": copies() + copies(TICK - 12 * HOUR, stores=["far"])}, {}, "stale", "overdue"),
    "damaged": ({"copies": copies() + copies(stores=["far"], drill=DAMAGED)}, {}, "damaged", "n2-1012, is"),
    "save failed": ({"history": [failed(TICK + HOUR, store="far")]}, {}, "behind", "access denied"),
    "upload waits": ({"pending_uploads": 2}, {"pending_uploads": 2}, "behind", "sent to far: 2"),
    "journal lags": (JOURNAL_ON, {"journal": JournalReport(lag_seconds=900)}, "behind", "in far is 900 s"),
    "key unproven": ({}, {"key_reasons": UNPROVEN}, "ok", "key is lost"),
}


@pytest.mark.parametrize(("changes", "facts", "state", "words"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_a_problem_only_in_a_required_destination(changes, facts, state, words):
    for required, verdict, level in ((True, "at-risk", "problem"), (False, "protected", "note")):
        evidence = {"stores": [*STORES, "far"], "copies": copies() + FAR} | changes
        result = status(**evidence, facts={"far": StoreFacts(required, **facts)})
        assert (result.verdict, [store.state for store in result.stores]) == (verdict, ["ok", "ok", state])
        [reason] = (reason for reason in result.reasons if words in reason.text)
        assert reason.level == level and "far" in reason.text


@pytest.mark.parametrize(("required", "level"), [(True, "problem"), (False, "note")])
async def test_an_unmarked_suspect_copy_is_a_problem_only_in_a_required_store(tmp_path, required, level):
    far = Repository(MemoryBackend(), RepositoryConfig("far", required=required))
    notes = SuspectNotes({"far": far}, tmp_path)
    notes.add("far", "p-n1-1700000000", Suspicion())
    assert [reason.level for reason in await notes.reasons()] == [level]


def test_an_optional_destination_that_cannot_be_listed_does_not_soften_unprotected():
    evidence = {"stores": [*STORES, "far"], "copies": [], "unlisted": {"far": "refused"}}
    assert status(**evidence).verdict == "unknown"
    assert status(**evidence, facts={"far": StoreFacts(required=False)}).verdict == "unprotected"


def test_the_status_of_a_service_without_destinations_claims_nothing_that_it_did_not_say(capsys):
    document = status().model_dump(mode="json")
    older = ("store", "error", "copies", "size", "newest_good")
    document["stores"] = [{key: store[key] for key in older} for store in document["stores"]]
    _show(Status.model_validate(document))
    [row] = (line for line in capsys.readouterr().out.splitlines() if line.startswith("s3 "))
    assert row.split()[4:] == ["?"] * 4


class Versioned(MemoryBackend):
    asked = 0

    async def protection(self):
        self.asked += 1
        return Protection(versioned=True, locked=False, deletes_versions=False)


@pytest.mark.endurance
async def test_a_hung_destination_is_named_and_holds_up_nothing_else(etcd, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("coordinator.repository.asking.PROBE_INTERVAL", 0.1)
    monkeypatch.setattr("coordinator.repository.asking.PROBE_TIMEOUT", 0.1)
    bucket, hung = Versioned(), MemoryBackend()
    extra = [
        Repository(bucket, RepositoryConfig("vault", append_only=True)),
        Repository(hung, RepositoryConfig("spare", required=False)),
    ]
    async with coordinator_with(unscheduled(etcd, tmp_path), extra=extra) as coordinator:
        await save(coordinator)
        assert [store.state for store in (await coordinator.status.current()).stores] == ["ok"] * 3
        hung.intercept = lambda *_: asyncio.Event().wait()
        results = await asyncio.gather(coordinator.status.current(), coordinator.status.current())
        assert await asyncio.wait_for(coordinator.status.present_lineage(), 60)  # The journal waits for it.
        hung.intercept = None

    assert bucket.asked == 1
    result = results[0]
    assert result.verdict == "protected"
    _, vault, spare = result.stores
    assert (vault.state, vault.copies, vault.protection.versioned) == ("ok", 3, True)
    assert (spare.state, spare.protection.versioned) == ("unreachable", None)
    _show(result)
    for shown in (capsys.readouterr().out, page.render(result).decode()):
        assert "versioned, not locked: a stolen key could hide copies" in shown
        assert "The copies in spare cannot be listed: no answer within 4 s. (spare is not required.)" in shown


@pytest.mark.endurance
async def test_every_destination_has_its_series_before_it_answers(etcd, tmp_path):
    async def refuse(*_):
        raise PermanentError("refused")

    down = MemoryBackend()
    down.intercept = refuse
    extra = [
        Repository(Versioned(), RepositoryConfig("vault", append_only=True)),
        Repository(down, RepositoryConfig("spare", required=False)),
    ]
    settings = unscheduled(etcd, tmp_path) | {"etcd-snapshot-reconcile-interval": "1s"}
    async with serving(settings, extra=extra) as coordinator:

        def values(store, *names):
            return [only_value(coordinator, name, store=store) for name in names]

        flags = ("store_required", "store_append_only", "store_up")
        await async_wait_until(lambda: values("vault", *flags) == [1] * 3)
        await async_wait_until(lambda: metric(coordinator, "store_versioned", store="vault"))
        zeroes = ("copies", "damaged_copies", "delete_failures_total", "store_key_unproven")
        assert values("spare", *flags, *zeroes, "store_pending_uploads") == [0] * 8

        await save(coordinator)
        await async_wait_until(lambda: values("spare", "store_pending_uploads") == [3])
        assert (await coordinator.status.current()).verdict == "protected"
        down.intercept = None
        await async_wait_until(lambda: values("spare", "store_up", "copies") == [1, 3])
        down.intercept = refuse
        await async_wait_until(lambda: values("spare", "store_up") == [0])


async def test_the_metrics_follow_the_status_and_an_outage_shows_unasked(etcd, tmp_path, monkeypatch):
    async def refuse(*_):
        raise PermanentError("refused")

    far = Repository(backend := MemoryBackend(), RepositoryConfig("far"))
    settings = unscheduled(etcd, tmp_path) | {"etcd-snapshot-reconcile-interval": "1h"}

    async def shows(**wanted):
        await async_wait_until(lambda: {n: metric(coordinator, n, store="far") for n in wanted} == wanted)

    monkeypatch.setattr("coordinator.app.background_jobs.PROBE_SECONDS", 3600)
    async with serving(settings, extra=[far]) as coordinator:
        await shows(store_up=1, copies=0)
        await save(coordinator)
        await coordinator.status.current()
        await shows(store_up=1, copies=3)
        backend.intercept = refuse
        await coordinator.status.current()
        assert metric(coordinator, "store_up", store="far") == 0

    monkeypatch.setattr("coordinator.app.background_jobs.PROBE_SECONDS", 0.2)
    far = Repository(backend := MemoryBackend(), RepositoryConfig("far"))
    async with serving(settings, extra=[far]) as coordinator:
        await shows(store_up=1)
        backend.intercept = refuse
        await shows(store_up=0)
        backend.intercept = None
        await shows(store_up=1)


def test_a_directory_is_not_said_to_have_a_key():
    directory = Protection(versioned=False, locked=False, configurable=False)
    assert "key" not in describe_protection(directory, RepositoryConfig("nas"))


async def test_the_protection_metric_starts_when_it_is_known_and_falls_when_it_is_no_longer(monkeypatch):
    """A series that began at 0 after each restart would look like a loss to the alert."""
    for name in ("PROTECTION_LIFETIME", "FAILURE_LIFETIME"):
        monkeypatch.setattr(f"coordinator.status.store_reader.{name}", timedelta(0))
    answers = [Protection(), Protection(versioned=True), PermanentError("refused"), Protection()]

    async def protection():
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    store, metrics, seen = Repository(MemoryBackend(), RepositoryConfig("far")), Metrics(), []
    store.backend.protection = protection
    storage = SimpleNamespace(remotes=[store], stores={"far": store}, journal_stores=[])
    gauges = StoreGauges([store], StoreReader(storage, SYSTEM_CLOCK, journal_is_on=False), metrics, dict)
    while answers:
        await gauges.measure()
        seen.append([sample.value for sample in samples(metrics.render().decode(), "store_versioned")])
    assert seen == [[], [1], [1], [0]]


async def test_an_emptied_bucket_is_said_to_hold_older_versions(etcd, minio, tmp_path):
    bucket = minio.create_bucket(versioned=True)
    settings = unscheduled(etcd, tmp_path) | minio.settings(bucket)
    async with coordinator_with(settings, timeouts=Timeouts(status=60)) as coordinator:

        async def s3():
            return (await coordinator.status.current()).stores[1]

        assert (await s3()).older_versions == ""
        await save(coordinator)
        before, backend = await s3(), coordinator.storage.s3.backend
        for prefix in (backend.key(""), backend.metadata_key("")):
            for name in await backend.list(prefix):
                await backend.delete(prefix + name)
        result = await coordinator.status.current()

    assert (before.state, before.older_versions, before.protection.versioned) == ("ok", "", True)
    assert "a stolen key could destroy every copy" in before.protection.summary
    assert (result.verdict, result.stores[1].state) == ("at-risk", "empty")
    assert any("--as-of" in reason.remedy for reason in result.reasons)
