"""Wipes, restores and the journal cost no backup."""

import json
import re
import time

import pytest

from coordinator.repository.sidecars import Origin, Stamp
from coordinator.rig.etcd import LoopbackEtcd
from tests.support.machines import give_uid
from tests.support.metrics import metric
from tests.support.services import YEARLY, ask, coordinator_on, problems, run, run_ticks, sidecars
from tests.support.waiting import wait_until

DAY = 86400


@pytest.fixture
def instance(lone_etcd, minio, tmp_path):
    s3 = minio.settings(minio.create_bucket(), "f")
    made = coordinator_on(lone_etcd, tmp_path, s3, etcd_snapshot_retention=3)
    yield made
    made.kill()


def put(etcd, key, value="1"):
    return json.loads(etcd.etcdctl("put", key, value, "--write-out=json"))["header"]["revision"]


def wipe(etcd):
    etcd.replace_data(lambda member: None)


def plant(instance, minio, store, days_ago, **origin):
    """A scheduled copy from that long ago. Gives its store and name."""
    unix = int(time.time() - days_ago * DAY)
    name = f"auto-n1-{unix}"
    made = Origin("auto", "n1", f"scheduled-{unix}", "scheduled", members=("n1",), **origin)
    sidecar = json.dumps(Stamp(made, {}).metadata())
    if store == "s3":
        for key, body in ((f"f/.metadata/{name}", sidecar), (f"f/{name}", "data")):
            minio.client.put_object(Bucket=instance.settings["etcd-s3-bucket"], Key=key, Body=body)
    else:
        directory = instance.settings["etcd-snapshot-dir"]
        for path, body in ((directory.with_name(".metadata") / name, sidecar), (directory / name, "data")):
            path.parent.mkdir(exist_ok=True)
            path.write_text(body)
    return store, name


@pytest.mark.endurance
def test_turning_the_journal_on_and_restarting_past_compactions_removes_no_scheduled_backup(
    lone_etcd, instance
):
    put(lone_etcd, "/a")
    run_ticks(instance, 3)
    scheduled = sidecars(instance).keys()
    assert len(scheduled) == 6

    instance.settings |= {"journal": True, "journal-interval": "200ms", "etcd-snapshot-schedule-cron": YEARLY}
    for starts in range(1, 4):
        instance.start()
        wait_until(lambda starts=starts: len(ask_windows(instance)) == starts, "a new window of the journal")
        instance.stop()
        put(lone_etcd, "/a")
        lone_etcd.etcdctl("compact", str(put(lone_etcd, "/a")))
    ask(instance, "prune", "--scheduled")

    stored = sidecars(instance)
    assert scheduled <= stored.keys()
    bases = [store for (store, _), sidecar in stored.items() if sidecar["trigger"] == "journal"]
    assert bases.count("s3") == 3 and len(stored) == len(scheduled) + len(bases)
    [finding] = (f for f in ask(instance, "check")["findings"] if f["check"] == "s3 history")
    assert "3 rounds" in finding["detail"] and "the journal's bases displace none" in finding["detail"]

    # Once the journal no longer needs them, the bases go, and they alone.
    instance.settings |= {"journal": False, "journal-retention": "1s", "journal-interval": "100ms"}
    instance.settings["etcd-snapshot-retention"] = 100
    run_ticks(instance, 2)
    stored = sidecars(instance)
    assert scheduled <= stored.keys()
    assert {sidecar["trigger"] for sidecar in stored.values()} == {"scheduled"}


def ask_windows(instance):
    return (instance.get("/v1/status").json()["journal"] or {}).get("windows", [])


@pytest.mark.endurance
def test_a_wiped_etcd_with_the_api_server_down_costs_no_copy_and_is_not_protected(make_rig, tmp_path):
    rig = make_rig(size=1)
    put(rig.etcd, "/precious")
    instance = rig.instance(etcd_snapshot_retention=3)
    run_ticks(instance, 3)
    before = sidecars(instance)
    _, last = max(before)

    rig.kube.kill()
    wipe(rig.etcd)
    instance.settings["catalog"] = "off"  # Or each round would wait for its records.
    run_ticks(instance, 5)
    after = sidecars(instance)
    assert before.keys() <= after.keys() and len(after) == 12
    assert len({sidecar["etcd-cluster-id"] for sidecar in after.values()}) == 1

    instance.start()
    status = ask(instance, "status", code=3)
    assert "looks emptied" in problems(status) and before["s3", last]["round"] in problems(status)
    assert status["emptied_after"] == last
    wait_until(lambda: metric(instance, "cluster_looks_emptied") == 1, "the metric")
    refused = run(instance, "restore", "latest", "--to", tmp_path / "guess.db", code=2)
    assert last in refused.stderr

    ask(instance, "restore", last, "--to", tmp_path / "restored.db")
    rig.etcd.restore(tmp_path / "restored.db")
    assert instance.post().status == 201
    assert ask(instance, "status")["emptied_after"] is None
    ask(instance, "restore", "latest", "--to", tmp_path / "again.db")
    assert LoopbackEtcd.restored_keys(tmp_path / "again.db", "/precious")
    assert before.keys() <= sidecars(instance).keys()


@pytest.mark.endurance
@pytest.mark.parametrize("new_uid", ["fresh", None], ids=["a new kube-system", "no Kubernetes at all"])
def test_a_wipe_stays_known_after_the_revision_has_caught_up_until_the_former_copies_are_pruned(
    lone_etcd, instance, new_uid
):
    if new_uid:
        give_uid(lone_etcd, "first")
    for _ in range(3):
        revision = put(lone_etcd, "/a")
    run_ticks(instance, 3)
    before = sidecars(instance).keys()
    wipe(lone_etcd)
    if new_uid:
        give_uid(lone_etcd, new_uid)
    assert "looks emptied" in problems(ask(instance, "status", code=1))  # Before any new round.

    run_ticks(instance, 1)
    while put(lone_etcd, "/b") <= revision:
        pass
    run_ticks(instance, 4)
    assert before <= sidecars(instance).keys() and len(sidecars(instance)) == 12
    assert "looks emptied" in problems(ask(instance, "status", code=3))

    _, held = min(before)
    ask(instance, "hold", held)
    planned = ask(instance, "prune", "--former", "--dry-run")["copies"]
    assert sorted(copy["action"] for copy in planned) == 2 * ["kept"] + 4 * ["would-remove"]
    assert ask(instance, "status", code=3)["emptied_after"]
    ask(instance, "prune", "--former")
    assert {name for _, name in before & sidecars(instance).keys()} == {held}
    assert len(sidecars(instance)) == 8
    assert ask(instance, "status")["verdict"] == "protected"


@pytest.mark.endurance
def test_after_a_wipe_the_status_gives_the_command_that_brings_back_the_journals_changes_too(
    lone_etcd, instance, tmp_path
):
    give_uid(lone_etcd, "first")
    instance.settings |= {"journal": True, "journal-interval": "200ms"}
    instance.start()
    wait_until(lambda: ask_windows(instance), "the journal's first base")
    revision = put(lone_etcd, "/after-the-last-snapshot")
    wait_until(
        lambda: (w := ask_windows(instance)[0])["last_revision"] >= revision and w["end"] > w["start"],
        "the change",
    )
    instance.stop()
    wipe(lone_etcd)
    give_uid(lone_etcd, "second")
    instance.start()
    wait_until(lambda: len(ask_windows(instance)) == 2, "the emptied cluster's base")

    run(instance, "restore", "--at-time", "now", "--to", tmp_path / "empty.db", code=2)
    remedy = ask(instance, "status", code=3)["reasons"][0]["remedy"]
    [time_before] = re.findall(r"'coordinator restore --at-time (\S+) --to restored.db'", remedy)
    ask(instance, "restore", "--at-time", time_before, "--to", tmp_path / "restored.db")
    assert LoopbackEtcd.restored_keys(tmp_path / "restored.db", "/after-the-last-snapshot")


@pytest.mark.endurance
@pytest.mark.parametrize("flags", [[], ["--no-bump"]], ids=["with a bump", "without"])
def test_the_rounds_after_a_rollback_displace_none_from_before_it(lone_etcd, instance, tmp_path, flags):
    give_uid(lone_etcd, "uid")
    early = ask(instance, "save")["snapshots"][0]["name"]
    ask(instance, "restore", early, "--to", tmp_path / "early.db", *flags)
    put(lone_etcd, "/rolled-back")
    run_ticks(instance, 3)
    before = sidecars(instance).keys()

    lone_etcd.restore(tmp_path / "early.db")
    run_ticks(instance, 4)
    assert before <= sidecars(instance).keys() and len(sidecars(instance)) == len(before) + 6
    assert ask(instance, "status")["verdict"] == "protected"


@pytest.mark.endurance
@pytest.mark.parametrize(
    ("old_uid", "restored_days_ago", "local_goes"),
    [("uid", 31, True), ("uid", 29, False), ("other", 31, False)],
)
def test_only_local_copies_from_before_a_restore_go_by_themselves_and_only_after_30_days(
    lone_etcd, instance, minio, old_uid, restored_days_ago, local_goes
):
    give_uid(lone_etcd, "uid")
    ask(instance, "save")
    ids = {"etcd_cluster_id": next(iter(sidecars(instance).values()))["etcd-cluster-id"]}
    for store in ("local", "s3"):
        _, old = plant(instance, minio, store, 90, cluster_uid=old_uid, revision_at_least=500, **ids)
        plant(instance, minio, store, restored_days_ago, cluster_uid="uid", revision_at_least=1, **ids)
    ask(instance, "prune", "--scheduled")
    stores = {store for store, name in sidecars(instance) if abs(int(name[-10:]) - int(old[-10:])) < DAY}
    assert stores == ({"s3"} if local_goes else {"local", "s3"})


@pytest.mark.endurance
def test_pruning_former_histories_spares_a_cluster_that_is_still_saving_and_needs_etcd(
    lone_etcd, instance, minio
):
    ask(instance, "save")
    ours = sidecars(instance).keys()
    saving = {plant(instance, minio, "s3", days, etcd_cluster_id="b", cluster_uid="b") for days in (40, 20)}
    ended = {plant(instance, minio, "s3", days, etcd_cluster_id="c", cluster_uid="c") for days in (31, 30)}

    lone_etcd.stop()
    assert ask(instance, "prune", "--former", code=1)["errors"]
    assert sidecars(instance).keys() == ours | saving | ended
    lone_etcd.start()
    ask(instance, "prune", "--former")
    assert sidecars(instance).keys() == ours | saving
