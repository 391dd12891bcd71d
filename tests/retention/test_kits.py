"""Old recovery kits stay as long as anything needs them, and no longer."""

import random
from datetime import UTC, datetime, timedelta

import pytest

from coordinator.backends.backend import PutOptions
from coordinator.config.repositories import Policy
from coordinator.core.errors import TransientError
from coordinator.core.times import now, to_milliseconds
from coordinator.journal.segments import SEGMENT_PREFIX, Segment, Timeline
from coordinator.repository.kit_needs import Need
from coordinator.repository.kits import KitNote, StoredKit, list_kits
from coordinator.repository.ownership import Cluster
from coordinator.repository.storage import S3Store
from coordinator.restore.kits import kits_for
from coordinator.retention.kit_policy import kits_to_keep
from coordinator.retention.models import PruneRequest
from coordinator.retention.sweep import sweep
from tests.support import kits
from tests.support.k3s_double import K3s
from tests.support.kit_site import archive_key, labels, plant_kit
from tests.support.services import ask, loaded, run, save
from tests.support.stores import offsite_store
from tests.support.waiting import async_wait_until

START = datetime(2030, 1, 1, tzinfo=UTC)


def day(number):
    return START + timedelta(days=number)


def kit(node, when, members=("n1",), damage="", **facts):
    known = {"cluster_uid": "uid", "etcd_cluster_id": "e1", "sha256": "0" * 64, "members": list(members)}
    note = KitNote(node=node, time=day(when), **known | facts)
    return StoredKit(None, note.label, note, damage)


def snapshot(when, members=("n1",), **facts):
    return Need("needed", day(when), day(when), **{"cluster_uid": "uid"} | facts, members=frozenset(members))


def kept(all_kits, needs, nodes=("n1",)):
    """Return the node and day of each kit that stays on day 100."""
    reasons = kits_to_keep(all_kits, needs, Cluster("e1", "uid", frozenset(nodes)), day(100))
    return [f"{one.note.node}@{(one.note.time - START).days}" for one in all_kits if one.label in reasons]


FIVE = [kit("n1", when) for when in (10, 20, 30, 40, 50)]
BOTH = ("n1", "n2")
LEFT = [kit("n2", 10, BOTH), kit("n1", 10, BOTH), kit("n1", 30)]


@pytest.mark.parametrize(
    ("all_kits", "needs", "expected"),
    [
        pytest.param(FIVE, [], "n1@50", id="the newest"),
        pytest.param(FIVE, [snapshot(25)], "n1@20 n1@30 n1@50", id="the kits around a snapshot"),
        pytest.param(FIVE, [snapshot(5)], "n1@10 n1@50", id="a snapshot from before the first kit"),
        pytest.param(
            FIVE, [Need("", day(15), day(35), "ui")], "n1@10 n1@20 n1@30 n1@40 n1@50", id="a window"
        ),
        pytest.param(FIVE, [snapshot(25, cluster_uid="other")], "n1@50", id="another cluster's snapshot"),
        pytest.param([*FIVE, kit("n1", 99.99)], [], "n1@50 n1@99", id="replaced a moment ago"),
        pytest.param([*FIVE, kit("n1", 60, missing=["a CA"])], [], "n1@50 n1@60", id="an incomplete one"),
        pytest.param([*FIVE, kit("n1", 60, damage="cut")], [], "n1@50 n1@60", id="a damaged one"),
        pytest.param(
            [kit("n1", 1, cluster_uid="other"), *FIVE], [], "n1@1 n1@50", id="another cluster's kit"
        ),
        pytest.param([kit("n1", 1, sha256=""), *FIVE], [], "n1@1 n1@50", id="a kit without its note"),
        pytest.param(LEFT, [snapshot(40)], "n1@30", id="a node that has left"),
        pytest.param(LEFT, [snapshot(20, ())], "n2@10 n1@10 n1@30", id="k3s's snapshot from its time"),
        pytest.param(LEFT[:1], [snapshot(40)], "n2@10", id="it has left, and had the only kit"),
        pytest.param([kit("cp1", 10), *FIVE], [snapshot(60)], "cp1@10 n1@50", id="a host without etcd"),
    ],
)
def test_which_kits_stay(all_kits, needs, expected):
    assert kept(all_kits, needs) == expected.split()


def test_no_pruning_changes_what_a_restore_finds_and_few_kits_are_left():
    """For each snapshot that is left, and each member of its time, the reader gets the same kit first as if
    none was ever removed. It still finds a complete kit, and the keys of that time, if it ever could.
    """
    removed = 0
    for seed in range(25):
        chance = random.Random(seed)
        members, token, keys = {"n1", "n2"}, 0, 0
        ever, stored, snapshots = [], [], []
        for today in range(30):
            if chance.random() < 0.1:
                members = members ^ {chance.choice([*sorted(members - {"n1"}), f"new{today}"])}
            if chance.random() < 0.3:
                keys += 1
                token += chance.random() < 0.5
            if chance.random() < 0.5:  # Before the kits, which lag behind the change.
                ours = chance.random() < 0.7
                stated = {"token_hash": f"t{token}"} if ours else {"cluster_uid": ""}
                snapshots.append((snapshot(today, members if ours else (), **stated), members, str(keys)))
            for node in sorted(members):
                if chance.random() < 0.5:
                    facts = {"token_hash": f"t{token}", "content_digest": str(keys)}
                    facts["missing"] = chance.sample(["a", "b"], chance.choice([0, 0, 0, 1, 2]))
                    new = kit(node, today + 0.5, members, "cut" * (chance.random() < 0.1), **facts)
                    ever.append(new)
                    stored.append(new)
            snapshots = [one for one in snapshots if chance.random() < 0.85]
            cluster, needs = Cluster("e1", "uid", frozenset(members)), [need for need, _, _ in snapshots]
            reasons = kits_to_keep(stored, needs, cluster, day(today + 0.9))
            stored = [one for one in stored if one.label in reasons]

            for need, its_members, its_keys in snapshots:
                tokens = filter(None, [need.token_hash])
                query = need.cluster_uid, need.since, list(tokens)
                could, can = (
                    kits_for([k for k in found if not k.damage], *query) for found in (ever, stored)
                )
                for node in could.keys() & its_members:
                    where = f"seed {seed}, day {today}, {node} at {need.since}"
                    assert can.get(node, [])[:1] == could[node][:1], where
                    for is_wanted in (
                        lambda note: not note.missing,
                        lambda note, wanted=its_keys: note.content_digest == wanted,
                    ):
                        ever_had = any(is_wanted(one.note) for one in could[node])
                        assert any(is_wanted(one.note) for one in can[node]) == ever_had, where
        removed += len(ever) - len(stored)
    assert removed > 25 * 15


def days_ago(days):
    return now() - timedelta(days=days)


async def test_a_copy_or_journal_in_any_store_keeps_its_kits_and_a_store_that_is_down_keeps_all(kit_site):
    site = kit_site
    far = site.add_store("far", retention=Policy(1))
    vault = site.add_store("vault", append_only=True)
    old = {days: await plant_kit(far, "n1", days) for days in (90, 80, 70, 60, 50, 40, 30, 20)}
    stays = await plant_kit(vault, "n1", 90)
    await vault.backend.put(f"by-k3s-n1-{int(days_ago(76).timestamp())}", b"data", PutOptions())
    since, until = (to_milliseconds(days_ago(days)) for days in (46, 45))
    segment = Segment(Timeline(since, "e1", kits.CLUSTER_UID[:8], "0"), 1, 2, since, until)
    await far.blobs.write(SEGMENT_PREFIX + segment.label, b"changes")

    async def fail(*_):
        raise TransientError("it is down")

    async def pruned(coordinator, action, **request):
        report = await coordinator.retention.prune(PruneRequest(**request))
        return [
            days
            for days in old
            if (old[days], "far", action) in {(k.name, k.store, k.action) for k in report.kits}
        ]

    async with site.open() as coordinator:
        vault.backend.intercept = fail
        assert await pruned(coordinator, "kept") == list(old)
        vault.backend.intercept = None
        assert await pruned(coordinator, "would-remove", dry_run=True) == [90, 60, 30]
        assert await labels(far) == list(old.values())
    async with site.open(recovery_kit_to="") as coordinator:
        assert await pruned(coordinator, "removed") == []

    async with site.open(serve=True) as coordinator:
        expected = [old[days] for days in (80, 70, 50, 40, 20)]

        async def is_pruned():
            return (await labels(far))[:-1] == expected

        await async_wait_until(is_pruned)
        del vault.backend.objects[next(key for key in vault.backend.objects if key.startswith("by-k3s"))]
        await coordinator.prune_after_round(await save(coordinator, tick=now()))
        expected = expected[2:]
        await async_wait_until(is_pruned)
    assert stays in await labels(vault)


async def test_the_sweep_removes_only_the_notes_of_kits_that_are_gone():
    store = offsite_store()
    gone, there = [await plant_kit(store, "n1", days) for days in (2, 1)]
    del store.backend.objects[archive_key(store, gone)]
    await sweep(store)
    assert list(await store.notes.all(KitNote)) == [there] and (await list_kits(store))[0].has_note


async def test_prune_spares_the_kits_of_a_snapshot_on_another_node_and_its_dry_run_looks_ahead(rig):
    recipient = "age1ql3z7hjy54pw3hyww5ayyfg7zqgvc7w3j2elw8zmrj2kg5sfn9aqmcac8p"
    instance = rig.instance("n1", recovery_kit_to=recipient, etcd_snapshot_retention=1)
    uid = rig.kube.call("GET", "/api/v1/namespaces/kube-system")["metadata"]["uid"]
    store, k3s = S3Store(loaded(instance.settings).s3_options(), "k3s"), K3s(rig)
    old = {days: await plant_kit(store, "n1", days, cluster_uid=uid) for days in (60, 50, 40, 30, 20, 10)}
    for days in (36, 5):
        k3s.write_file("n1", f"on-demand-n1-{int(days_ago(days).timestamp())}")

    rows = [line.split() for line in run(instance, "prune", "--dry-run").stdout.splitlines()]
    going = [row[0] for row in rows if row[1:4] == ["s3", "n1", "would-remove"]]
    assert going == [old[days] for days in (60, 50, 40, 30, 20)]
    assert {one["action"] for one in ask(instance, "prune", "--catalog=off")["kits"]} == {"kept"}
    assert k3s.create(k3s.write_file("n2", f"etcd-snapshot-n2-{int(days_ago(56).timestamp())}"))
    ask(instance, "prune")
    assert await labels(store) == [old[60], old[50], old[10]]
    await store.close()
