"""`recover apply` finds what stands in the way before it stops or changes anything, and says what to do."""

import asyncio
import os
from datetime import UTC, datetime

import pytest

from coordinator.core import mounts
from coordinator.datastores.etcd.channels import Credentials
from coordinator.datastores.etcd.members import Member, MemberProbe
from coordinator.datastores.etcd.probe import probe_member
from coordinator.host.kit import KitEntry
from coordinator.host.machine import Machine
from coordinator.recover import checks, live
from coordinator.recover.plan import PlannedHost, address_in
from coordinator.recover.records import RECORDS, only_recovery
from coordinator.rig.etcd import LoopbackEtcd
from tests.recover import toy
from tests.recover.toy import ADDRESSES, DATABASE, START, TOKEN, TOKEN_FILE, ToyHost, database, toy_kit
from tests.support import kits, snapshots
from tests.support.machines import KUBE_SYSTEM, QUICK, age_key, give_uid
from tests.support.recovery import tree
from tests.support.waiting import wait_until

pytestmark = pytest.mark.server  # Each starts several programs, which is too slow for `make test-fast`.


@pytest.fixture
def host(tmp_path, monkeypatch):
    return ToyHost(tmp_path, monkeypatch)


def refusal(host, plan, *args, code=1):
    """Run apply, assert that it touches neither the host nor the store, and return its output."""
    before, calls = (host.tree(), tree(host.store.parent)), host.changing_calls()
    output = host.here("apply", plan, "--yes", *args, code=code)
    assert (host.tree(), tree(host.store.parent)) == before and host.changing_calls() == calls
    assert TOKEN not in output
    return output


def answer(node, revision=50, *, quorum=True, uid=kits.CLUSTER_UID, cluster="old"):
    members = tuple(
        Member(number, name, (f"http://{at}:2379",), peer_urls=(f"http://{at}:2380",))
        for number, (name, at) in enumerate(ADDRESSES.items(), 1)
    )
    url = f"http://{ADDRESSES[node]}:2379"
    return MemberProbe(url, cluster, int(node[2]), "3.6.4", revision, quorum, uid, members)


def test_all_problems_are_reported_together(host, monkeypatch):
    host.fill(database("another-uid"), token="another-token")
    kits.put(host.root, "/version", "3.5.21")
    monkeypatch.setattr(checks, "spare_bytes", lambda _: 100 << 20)
    host.address = "127.9.9.77"
    output = refusal(host, host.plan(under_rancher=True, distribution_version="v1.34.1+k3s1"))
    errors = [line for line in output.splitlines() if line.startswith("error: ")]
    expected = [
        ("not an address of this host", "--host cp1=ADDRESS"),
        ("Rancher manages", "--without-rancher"),
        ("another-uid", "--replace-other-cluster"),
        ("this host's token does not open", "--token-file"),
        ("etcd 3.5.21", "install k3s v1.34.1+k3s1"),
        ("100 MiB free", "free some space"),
    ]
    for line, (cause, remedy) in zip(errors, expected, strict=True):
        assert cause in line and remedy in line
    assert "another-token" not in output and "Nothing was stopped or changed." in output


def test_a_given_token_must_fit_too(host):
    output = refusal(host.fill(), host.plan(), "--token", "a-mistyped-one")
    assert "the given token does not open" in output and "mistyped" not in output


def test_rancher_is_noticed_in_the_kit_and_on_the_host_unless_the_plan_does_without(host, monkeypatch):
    assert "as the recovery kit shows" in refusal(host, host.plan(toy_kit(under_rancher=True)))
    host.fill().settings["cluster-config"] = kits.put(host.root, "/etc/rancher/k3s/config.yaml", {})
    monkeypatch.delenv("COORDINATOR_CLUSTER_CONFIG")
    kits.put(host.root, "/etc/rancher/k3s/config.yaml.d/50-rancher.yaml", {})
    assert "as this host's configuration shows" in refusal(host, host.plan())
    assert "All checks passed" in refusal(host, host.plan(without_rancher=True), "--dry-run", code=0)


def test_an_empty_host_needs_its_kit_and_the_key_to_it_but_a_running_one_does_not(host):
    assert "has no recovery kit for cp1" in refusal(host, host.plan())
    plan = host.plan(toy_kit())
    host.settings["identity-file"] = age_key(host.directory / "other.key")[0]
    assert "identity-file" in refusal(host, plan)
    assert "warning: going on without the recovery kit" in refusal(host.fill(), plan, "--dry-run", code=0)
    host.path(DATABASE).unlink()  # It still has its keys.
    assert "warning: going on without the recovery kit" in refusal(host, plan, "--dry-run", code=0)


@pytest.mark.parametrize(
    ("kit", "text"),
    [
        (toy_kit(cluster_uid="another"), "of another cluster than the plan"),
        (toy_kit(more={"/dev": KitEntry("file", 0o600)}), "holds the path '/dev'"),
    ],
)
def test_a_kit_that_does_not_fit_is_refused(host, kit, text):
    assert text in refusal(host, host.plan(kit))


def test_a_store_must_have_the_point_and_a_dry_run_reads_it(host):
    plan = host.fill().plan()
    host.snapshot.write_bytes(database("another-uid"))
    assert "other data than the plan" in refusal(host, plan, "--dry-run")
    host.snapshot.unlink()
    assert "the plan was made; the present ones name no remote store" in refusal(host, plan)


def test_a_host_that_is_past_the_start_revision_needs_a_new_plan(host):
    host.fill(database(a="1", b="2", c="3"))
    assert "is at revision 5, and the plan would start it at 5" in refusal(host, host.plan(start_revision=5))


def test_a_host_is_found_by_its_address_if_its_name_is_new(host):
    plan, host.settings["node-name"] = host.fill().plan(), "new-name"
    assert "This host is cp1 at" in refusal(host, plan, "--dry-run", code=0)
    host.address = "127.9.9.77"
    assert "say with --node-name" in refusal(host, plan, code=2)


def test_it_needs_root_a_writable_disk_and_the_host_to_itself(host, monkeypatch):
    plan = host.fill().plan()
    with only_recovery(Machine()):
        assert "is running on this host" in refusal(host, plan)
        assert "is running on this host" in host.here("undo", "--yes", code=1)
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: host.root.stat().st_uid + 1)
        assert "as root" in refusal(host, plan)
    kits.put(host.root, RECORDS.parent, "a file")
    assert "cannot write in" in refusal(host, plan)


def test_a_mount_point_or_a_bind_mounted_file_is_refused(host, monkeypatch):
    points = (host.path(toy.MEMBER), host.path(TOKEN_FILE), host.path("/etc/toy"))
    table = "".join(f"{n} 1 8:1 / {point} rw - ext4 /dev/sda1 rw\n" for n, point in enumerate(points, 2))
    monkeypatch.setattr(mounts, "MOUNTINFO", kits.put(host.directory, "mountinfo", table))
    output = refusal(host.fill(database("another-uid")), host.plan(toy_kit()), "--replace-other-cluster")
    assert [f"{point} is a mount point" in output for point in points] == [True, True, False]


def test_a_damaged_database_is_judged_by_what_can_be_read(host):
    foreign = bytearray(database("another-uid", **{f"key-{n:03}": "x" * 200 for n in range(100)}))
    last = foreign.index(b"key-099") // 4096 * 4096
    foreign[last : last + 4096] = bytes(4096)
    assert "another-uid" in refusal(host.fill(bytes(foreign)), host.plan())
    host.fill(b"no database at all")
    assert "warning: this host's etcd database is damaged" in host.here("apply", host.plan(), "--yes")
    assert host.revision() == START


def test_another_cluster_is_moved_aside_on_request_and_comes_back_with_undo(host):
    before = host.fill(database("newly-installed"), token="its-own-token").state()
    host.here("apply", host.plan(toy_kit()), "--yes", "--replace-other-cluster")
    assert host.revision() == START and host.path(TOKEN_FILE).read_text() == TOKEN
    host.here("undo", "--yes")
    assert host.state() == before


def test_the_flag_does_not_make_the_kit_replace_the_clusters_own_files(host):
    host.fill().here("apply", host.plan(toy_kit()), "--yes", "--replace-other-cluster")
    assert not host.path("/etc/toy/link").exists()


def test_one_lost_member_of_a_real_cluster_needs_no_restore(host, monkeypatch):
    monkeypatch.setattr(live, "probe_member", probe_member)
    with LoopbackEtcd(host.directory / "etcd", tls=False, extra_args=QUICK) as etcd:
        give_uid(etcd, kits.CLUSTER_UID)
        etcd.etcdctl("put", "/later", "1")
        hosts = [
            PlannedHost(
                node=node,
                address=address_in(member.peer_url),
                old_address="",
                member=member.name,
                peer_url=member.peer_url,
                client_url=member.client_url,
            )
            for node, member in zip(ADDRESSES, etcd.members, strict=True)
        ]
        plan, host.address = host.plan(hosts=hosts, point={"chosen": False}), hosts[0].address
        output = refusal(host, plan)
        assert "no restore is needed" in output and "toy replace" not in output
        etcd.members[0].kill()
        survivor = hosts[1].client_url
        wait_until(lambda: (state := asyncio.run(probe_member(survivor, Credentials()))) and state.quorum)
        output = refusal(host, plan)
        assert "no restore is needed" in output and "toy replace cp1\n" in output


def test_a_chosen_rollback_goes_on_at_running_hosts_and_an_empty_one_waits_for_them(host):
    host.answers += [answer("cp2"), answer("cp3")]
    plan = host.plan(toy_kit())
    assert f"first run 'coordinator recover apply {plan.name}' on cp2 and cp3" in refusal(host, plan, code=3)
    host.fill().here("apply", plan, "--yes")
    assert host.revision() == START


@pytest.mark.parametrize(
    "others",
    [{"quorum": False}, {"uid": "wiped"}, {"revision": 2}],
    ids=["without quorum", "wiped", "behind the backup"],
)
def test_the_newest_point_is_restored_if_the_peers_cannot_do_without(host, others):
    host.answers += [answer("cp2", **others), answer("cp3", **others)]
    assert "All checks" in refusal(host, host.plan(toy_kit(), point={"chosen": False}), "--dry-run", code=0)


def test_a_host_joins_recovered_peers_even_while_old_ones_have_quorum(tmp_path, monkeypatch):
    host = ToyHost(tmp_path, monkeypatch, "cp2")
    host.answers += [answer("cp1", START, cluster="new"), answer("cp3")]
    host.here("apply", host.plan(toy_kit(), point={"chosen": False}), "--yes")
    assert host.revision() == START


def test_a_late_first_host_does_not_start_a_second_cluster(host):
    plan = host.plan(toy_kit(), created=datetime(2020, 1, 1, tzinfo=UTC))
    assert "there may be newer backups" in refusal(host, plan, "--dry-run", code=0)
    host.answers += [answer("cp2", START + 9), answer("cp3", START + 9)]
    output = refusal(host, plan)
    assert "has been recovered since" in output and "toy replace cp1" in output
    host.answers[:] = [answer("cp2", START + 9, quorum=False)]
    assert "start its other members" in refusal(host, plan)


def test_a_resumed_run_that_has_stopped_nothing_notices_that_quorum_is_back(host):
    plan = host.fill().plan(point={"chosen": False})
    host.apply(plan, at_step=1, code=-9)
    host.answers += [answer("cp2"), answer("cp3")]
    assert "no restore is needed" in refusal(host, plan)
    assert host.path(DATABASE).read_bytes() == database(state="restored", later="present")


def test_a_run_that_has_stopped_nothing_checks_the_host_again(host):
    plan, good = host.plan(toy_kit()), host.snapshot.read_bytes()
    host.snapshot.write_bytes(snapshots.flipped(good))
    assert "No service was stopped" in host.here("apply", plan, "--yes", code=1)
    host.snapshot.write_bytes(good)

    host.fill(database("installed-meanwhile"))
    assert "another cluster's data" in refusal(host, plan)
    before = host.fill().state()
    assert "Its present data is moved aside" in host.here("apply", plan, "--yes")
    assert not host.path("/etc/toy/link").exists(), "a running host takes nothing from the kit"
    host.here("undo", "--yes")
    assert host.state() == before


def test_a_plan_without_a_uid_refuses_a_host_with_one_and_warns_of_any_other(host):
    plan = host.fill().plan(cluster_uid="")
    assert "none that can be read in the plan" in refusal(host, plan)
    host.fill(snapshots.good({KUBE_SYSTEM.encode(): b"k8s:enc:aescbc:v1:key1:sealed"}))
    assert "not known whose data" in refusal(host, plan, "--dry-run", code=0)


@pytest.mark.parametrize(
    "told", [[(None, "e1"), (None, "e1")], [(None, "new"), (kits.CLUSTER_UID, "new")]], ids=["none", "one"]
)
def test_quorum_counts_although_members_do_not_tell_their_uid(host, told):
    for node, (uid, cluster) in zip(("cp2", "cp3"), told, strict=True):
        host.answers.append(answer(node, uid=uid, cluster=cluster))
    plan = host.fill().plan(point={"chosen": False, "etcd_cluster_id": "e1"})
    assert "toy replace cp1" in refusal(host, plan)
