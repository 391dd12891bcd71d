"""`recover plan` beside a running etcd and its journal, and the data that hosts then get from the plan."""

import asyncio
import contextlib
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pytest

from coordinator.backup.models import SaveRequest
from coordinator.config.settings import load
from coordinator.core.errors import UsageError
from coordinator.core.times import Moment, parse_time
from coordinator.journal import writer
from coordinator.journal.range_holds import JournalHold
from coordinator.journal.segment_store import SegmentStore
from coordinator.recover.plan_file import read_plan
from coordinator.recover.planning.planner import PlanRequest, make_plan
from coordinator.repository.storage import open_storage
from coordinator.rig.process import RigError
from tests.journal.helpers import Site, booted, state_of
from tests.recover.planning import PlanSite, namespace, write_point
from tests.support import kits, snapshots
from tests.support.machines import KUBE_SYSTEM, QUICK, age_key, give_uid
from tests.support.restores import invoke
from tests.support.services import coordinator_with, loaded
from tests.support.waiting import async_wait_until, wait_until

KUBEADM_CONFIG = b"/registry/configmaps/kube-system/kubeadm-config"


@pytest.fixture
def site(make_etcd, minio, root, monkeypatch):
    monkeypatch.setattr(writer, "merges", lambda *_: [])
    site = Site(make_etcd(tls=False, size=1, extra_args=QUICK), minio, root)
    site.live.put(*namespace().popitem())
    site.live.put(KUBEADM_CONFIG, b"{}")
    yield site
    site.live.channel.close()


async def plan(site, revision=None, time=None):
    """Plan on a machine that has the bucket and etcd's address, and return the JSON output."""
    moment = Moment(revision, time) if revision or time else None
    configuration = load({name: str(value) for name, value in site.settings("spare").items()}, {})
    async with open_storage(configuration.settings, make_state=False) as storage:
        report = await make_plan(
            PlanRequest(site.new_file(), None, moment, boot=False), configuration, storage.stores
        )
    return report.model_dump(mode="json")


async def applied(site, report, method="to_file"):
    return await write_point(loaded(site.settings("spare")), report["path"], site.new_file(), method)


def discarded(report):
    kinds = report["discards"]["kinds"]
    changes = ("created", "changed", "deleted")
    return {change: kind[change]["names"] for kind in kinds for change in changes if kind[change]["count"]}


@pytest.mark.endurance
async def test_hosts_get_the_planned_point_after_merges_and_a_second_history(site):
    a, b = b"/registry/secrets/shop/a", b"/registry/secrets/shop/b"
    async with site.journaling() as coordinator:
        store = coordinator.storage.journal_store
        base = site.directory / "base.db"
        site.etcd.etcdctl("snapshot", "save", base)
        wanted = await site.write(coordinator, a, b"wanted")
        expected = site.live.state()
        site.live.delete(a)
        end = await site.write(coordinator, b, b"later")

        rollback = await plan(site, wanted)
        newest = await plan(site)

    assert rollback["discards"]["live"]
    assert discarded(rollback) == {"created": ["shop/b"], "deleted": ["shop/a"]}
    assert (newest["plan"]["point"]["revision"], newest["plan"]["point"]["from_journal"]) == (end, True)
    assert rollback["plan"]["point"]["time"] < newest["plan"]["point"]["time"]
    assert "the cluster has quorum" in " ".join(newest["warnings"])

    # The same cluster id goes through the same revisions again, with other data.
    await SegmentStore(store).merge(await SegmentStore(store).segments())
    await asyncio.sleep(1.1)  # Names have whole seconds.
    site.roll_cluster_back(base)
    async with site.journaling() as coordinator:
        assert await site.write(coordinator, a, b"second history") == wanted
    with pytest.raises(UsageError, match="more than once"):
        await plan(site, wanted)

    with booted(await applied(site, rollback)) as client:
        assert (client.state(), client.revision()) == (expected, rollback["plan"]["start_revision"])
    assert (await applied(site, rollback, "to_directory") / "member/snap/db").is_file()


async def test_newest_point_is_a_later_snapshot_and_never_an_emptied_cluster(site):
    async with site.journaling() as coordinator:
        before = await site.write(coordinator, b"/registry/secrets/shop/a")
        await site.write(coordinator, b"/registry/secrets/shop/b")
        site.live.delete(KUBE_SYSTEM.encode())
        await site.caught_up(coordinator)
    with pytest.raises(UsageError, match="the cluster looks emptied"):
        await plan(site)

    site.live.put(*namespace().popitem())
    last = site.live.put(b"/registry/secrets/shop/after-the-journal")
    async with coordinator_with(site.settings(journal=False)) as coordinator:
        await coordinator.get_round((await coordinator.start_round(SaveRequest())).id, wait=60)
    expected = site.live.state()
    site.etcd.stop()

    newest, rollback = await plan(site), await plan(site, before)

    assert (newest["plan"]["point"]["revision"], newest["plan"]["point"]["from_journal"]) == (last, False)
    assert state_of(await applied(site, newest)) == expected
    assert rollback["discards"]["compared_with"].startswith("the newest snapshot")
    assert discarded(rollback)["created"] == ["shop/after-the-journal", "shop/b"]


async def test_newest_point_is_the_journals_end_if_the_snapshot_after_it_is_damaged(site):
    async with site.journaling() as coordinator:
        end = await site.write(coordinator, b"/only-in-the-journal")
    site.live.put(b"/after-the-journal")
    await asyncio.sleep(1.1)  # Names have whole seconds.
    async with coordinator_with(site.settings(journal=False)) as coordinator:
        done = await coordinator.get_round((await coordinator.start_round(SaveRequest())).id, wait=60)
    site.overwrite(f"f/{done.snapshots[0].name}", b"damaged")

    report = await plan(site)

    assert (report["plan"]["point"]["revision"], report["plan"]["point"]["from_journal"]) == (end, True)
    assert done.snapshots[0].name in report["passed_over"][0]


async def test_journals_end_has_the_members_of_a_later_kit_and_a_warning_of_lost_keys(site):
    for number in range(4):
        site.live.put(b"/many/%d" % number)
    identity, recipient = age_key(site.directory / "age.key")
    site.shared["identity-file"] = identity
    kits.kubeadm_host(host := site.directory / "host", node="n1")
    kit = kits.collect(host, "n1", members=kits.members_at(n1="10.0.0.1", joined="10.0.0.2"))
    async with site.journaling() as coordinator:
        before = await site.write(coordinator, b"/a")
        await asyncio.sleep(1.1)  # A kit's time has whole seconds.
        await kits.store_kit(coordinator.storage.journal_store, kit, recipient)
        site.live.delete(b"/many/", b"/many0")
        site.live.delete(b"/a")
        await site.caught_up(coordinator)
    site.etcd.stop()

    newest, rollback = await plan(site), await plan(site, before)

    assert [host["node"] for host in newest["plan"]["hosts"]] == ["n1", "joined"]
    assert [host["node"] for host in rollback["plan"]["hosts"]] == ["n1"]
    assert "the journal's end has 2 keys" in " ".join(newest["warnings"])
    assert "the journal's end has" not in " ".join(rollback["warnings"])


async def test_without_the_key_no_snapshot_is_offered_in_place_of_the_journal(site):
    async with site.journaling(encrypt_to=age_key(site.directory / "age.key")[1]) as coordinator:
        await site.write(coordinator, b"/a")

    with pytest.raises(UsageError, match=r"--identity-file$"):
        await plan(site)


async def test_after_a_wipe_the_error_gives_the_last_time_before_it(site):
    async with site.journaling() as coordinator:
        last = await site.write(coordinator, b"/a")
    await asyncio.sleep(1.1)  # Names have whole seconds.
    (site.directory / "fresh.db").write_bytes(snapshots.good(namespace("fresh")))
    site.roll_cluster_back(site.directory / "fresh.db")
    async with site.journaling():
        with pytest.raises(UsageError, match="looks emptied") as refusal:
            await plan(site)

    report = await plan(site, time=parse_time(refusal.value.remedy.split()[-1]))

    assert report["plan"]["point"]["revision"] == last
    assert "holds an empty or another cluster (UID fresh)" in " ".join(report["warnings"])


@pytest.mark.endurance
async def test_planned_range_of_the_journal_outlives_its_retention(site):
    async with site.journaling() as coordinator:
        wanted = await site.write(coordinator, b"/a", b"wanted")
        expected = site.live.state()
        await site.write(coordinator, b"/a", b"next")
        unheld = await site.write(coordinator, b"/a", b"later")
    report = await plan(site, wanted)
    site.timeouts = replace(site.timeouts, journal_maintenance=0.1, journal_base_retry=0.1)

    def stored(revision):
        return any(segment.after < revision <= segment.last for segment in site.segments())

    async with site.journaling(journal_retention="1s", etcd_snapshot_retention=1) as coordinator:

        async def moved_on():
            await site.write(coordinator, b"/k")
            return not stored(unheld)

        await async_wait_until(moved_on, "the old segments to expire", 60)
        assert state_of(await applied(site, report)) == expected

        notes = coordinator.storage.journal_store.notes
        [(label, hold)] = (await notes.all(JournalHold)).items()
        await notes.put(label, hold.model_copy(update={"until": hold.until - timedelta(days=8)}))
        await async_wait_until(lambda: not stored(wanted), "the held segments to expire")
        assert await notes.all(JournalHold) == {}


@pytest.mark.endurance
def test_one_lost_member_needs_no_restore_and_lost_quorum_does(make_etcd, minio, root):
    etcd, site = make_etcd(), PlanSite(minio, root)
    give_uid(etcd, kits.CLUSTER_UID)
    site.node(etcd, catalog="off").run("save")
    etcd.etcdctl("put", "/registry/secrets/shop/new", "1")

    def with_client_certificate(host):
        files = {"ca.crt": "cacert", "healthcheck-client.crt": "cert", "healthcheck-client.key": "key"}
        for name, setting in files.items():
            kits.put(
                host,
                f"/etc/kubernetes/pki/etcd/{name}",
                Path(etcd.settings()[f"etcd-{setting}"]).read_bytes(),
            )

    # This machine has no settings for etcd: the snapshot has the addresses, and the kit the certificate.
    site.put_kit("n1", change=with_client_certificate)
    etcd["n3"].kill()

    def has_leader():
        with contextlib.suppress(RigError):
            return etcd.etcdctl("put", "/registry/leases/shop/x", "1", node="n1", timeout=2)

    wait_until(has_leader, "a leader among the members that are left", 60)

    text = site.plan().stdout
    assert "No restore is needed" in text
    assert "kubectl delete node n3" in text
    assert not site.file.exists()
    assert not site.noted("hold")

    named = site.report("latest")
    assert "the cluster has quorum without n3" in " ".join(named["warnings"])
    assert [host.node for host in read_plan(site.file).hosts] == ["n1", "n2", "n3"]

    etcd["n2"].kill()
    report = site.report()
    assert report["restore_needed"]
    assert report["discards"]["live"]
    assert discarded(report) == {"created": ["shop/new"]}
    assert "To keep them, run 'coordinator save'" in " ".join(report["warnings"])


def test_hosts_and_versions_are_read_from_the_nodes_that_an_api_server_stored(rig, root):
    node, address = "/api/v1/nodes/planned", {"type": "InternalIP", "address": "fd00::9"}
    rig.kube.create_node("planned", ["control-plane"], {})
    try:
        status = {"addresses": [address], "nodeInfo": {"kubeletVersion": "v1.99.1+rke2r1"}}
        rig.kube.call("PUT", f"{node}/status", rig.kube.call("GET", node) | {"status": status})
        rig.etcd.etcdctl("snapshot", "save", root / "old.db", node="n1")
    finally:
        rig.kube.call("DELETE", node)

    line = ("recover", "plan", root / "old.db", "--to", root / "plan.json", "--data-dir", root, "--no-boot")
    invoke(*line, "--host=planned", "--host=n3")

    plan = read_plan(root / "plan.json")
    assert (plan.kind, plan.distribution_version, plan.kubernetes_version) == (
        "rke2",
        "v1.99.1+rke2r1",
        "v1.99.1",
    )
    assert [(host.node, host.address, host.member) for host in plan.hosts] == [
        ("n3", rig.etcd["n3"].host, rig.etcd["n3"].name),
        ("planned", "fd00::9", ""),
    ]
