"""Where histories begin and end, what a full disk may remove, and what `latest` makes of both."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from coordinator.config.repositories import Policy
from coordinator.core.errors import UsageError
from coordinator.repository.copies import Copy
from coordinator.repository.histories import lineage
from coordinator.repository.note_types import Suspicion
from coordinator.repository.ownership import Cluster
from coordinator.repository.sidecars import Origin
from coordinator.restore.latest import best_first
from coordinator.retention.former_histories import plan_former
from coordinator.retention.full_disk import plan_room
from coordinator.retention.policy import Situation, plan

NOW = datetime(2027, 3, 1, tzinfo=UTC)
NODES = ("n1", "n3")
US = Cluster("etcd", "uid", frozenset(NODES), revision=5000)
SIZE = 100


def copy(
    hours_ago, revision, node="n1", *, store="local", uid="uid", etcd="etcd", late=0, suspect=False, **more
):
    time = NOW - timedelta(hours=hours_ago)
    read = int(time.timestamp() * 1000) + late
    origin = Origin("auto", node, f"r{hours_ago}", "scheduled", uid, etcd, "", revision, members=NODES)
    origin = replace(origin, uid_absent=not uid, read_began=read, read_ended=read + 1, **more)
    name = f"auto-{node}-{int(time.timestamp())}"
    suspicion = Suspicion() if suspect else None
    return Copy(store, name, f"{store}/{name}", SIZE, time, node, origin.to_metadata(), suspicion=suspicion)


def removed(planned):
    return [decision.copy for decision in planned.decisions if not decision.keep]


def test_a_member_that_still_saves_the_old_data_without_quorum_hides_no_wipe():
    before, emptied = copy(3, 900), copy(1, 11, uid="")
    copies = [before, emptied, copy(1, 950, "n3", late=40, quorum=False)]
    assert lineage(copies, NOW, Cluster("etcd", "", uid_absent=True)).lost.last_copy == before
    with pytest.raises(UsageError, match="looks emptied"):
        best_first(copies, NOW)


def saved_in_turn(*states):
    """One copy an hour in the bucket, for each etcd id and revision. An id in capitals had no quorum."""
    return [
        copy(len(states) - i, revision, store="s3", etcd=etcd.lower(), quorum=etcd.islower())
        for i, (etcd, revision) in enumerate(states)
    ]


BUMPED = 10**14


@pytest.mark.parametrize(
    "states",
    [
        pytest.param([("a", 5), ("b", BUMPED), ("b", BUMPED + 1), ("a", 6)], id="undone"),
        pytest.param([("a", 5), ("b", BUMPED), ("a", 6), ("c", 2 * BUMPED)], id="undone, then another plan"),
        pytest.param([("a", 5), ("b", BUMPED), ("c", 2 * BUMPED), ("b", BUMPED), ("a", 6)], id="two undone"),
        pytest.param([("a", 5), ("B", BUMPED), ("a", 6), ("b", BUMPED)], id="one host was restored early"),
        pytest.param([("a", 5), ("b", BUMPED), ("A", 6), ("b", BUMPED)], id="one host was restored late"),
    ],
)
def test_latest_is_the_newest_copy_after_recoveries_of_one_cluster(states):
    copies = saved_in_turn(*states)
    assert best_first(copies, NOW)[0][0] == copies[-1]


@pytest.mark.parametrize(
    "states",
    [
        pytest.param([("a", 5), ("b", BUMPED), ("a", 6), ("b", BUMPED + 1)], id="in turns"),
        pytest.param([("b", BUMPED), ("a", 6), ("b", BUMPED + 1)], id="the clone saves more often"),
        pytest.param([("b", 5), ("a", 900), ("b", 6)], id="the clone kept its revision"),
    ],
)
def test_latest_is_refused_while_a_clone_saves_beside_the_original(states):
    with pytest.raises(UsageError, match="2 clusters"):
        best_first(saved_in_turn(*states), NOW)


def test_a_node_that_rejoins_late_after_a_restore_begins_no_further_history():
    on_its_disk = [copy(9, 900, "n3"), copy(1, 530, "n3")]
    note = plan(on_its_disk, Policy(5), Situation(NOW, US)).start
    assert note.round == "r1"
    before = copy(9, 900, store="s3")
    in_s3 = [before, *(copy(hours, 540 - 10 * hours, store="s3") for hours in (3, 2, 1))]
    assert removed(plan_former(in_s3, Situation(NOW + timedelta(minutes=1), US, starts=[note]))) == [before]


@pytest.mark.parametrize(("restored_days_ago", "goes"), [(1, False), (31, True)])
def test_the_30_days_count_from_the_restore_and_not_from_the_wipe(restored_days_ago, goes):
    before = copy(24 * 70, 900)
    copies = [before, copy(24 * 69, 1, uid=""), copy(24 * restored_days_ago, 900)]
    assert removed(plan(copies, Policy(5), Situation(NOW, US))) == [before] * goes


def of_sqlite(days_ago, revision):
    saved = copy(24 * days_ago, revision, etcd="sqlite")
    return replace(saved, name=f"{saved.name}.sqlite")


def test_latest_is_the_newest_copy_after_a_move_to_etcd_and_back():
    copies = [of_sqlite(3, 900), copy(24 * 2, 300), of_sqlite(1, BUMPED)]
    assert best_first(copies, NOW)[0][0] == copies[-1]


def test_local_copies_from_before_a_move_to_etcd_do_not_expire():
    before_a_restore, before_the_move = of_sqlite(90, 900), of_sqlite(80, BUMPED)
    copies = [before_a_restore, before_the_move, copy(24 * 70, 300)]
    assert removed(plan(copies, Policy(5), Situation(NOW, US))) == [before_a_restore]
    assert removed(plan_former(copies, Situation(NOW, US))) == [before_a_restore, before_the_move]


def test_two_clusters_that_share_a_directory_are_neighbours():
    ours = [copy(hours, 1000 - hours) for hours in (6, 4, 2)]
    theirs = [copy(hours, 50 - hours, uid="b", etcd="b") for hours in (5, 3, 1)]
    assert removed(plan_former(ours + theirs, Situation(NOW, US))) == []
    assert removed(plan(ours + theirs, Policy(2), Situation(NOW, US))) == ours[:1]


def test_a_slower_neighbour_with_our_node_names_never_comes_to_look_like_our_past():
    theirs = copy(5, 7, store="s3", uid="b", etcd="b")
    ours = [copy(hours, 1000 - hours, store="s3") for hours in (6, 2, 1)]
    planned = plan([theirs, *ours], Policy(2), Situation(NOW, US))
    assert removed(planned) == ours[:1]
    assert lineage([theirs, *ours[1:]], NOW, US, [planned.start]).lost is None


def test_latest_passes_over_every_copy_of_a_snapshot_that_one_store_calls_suspect():
    good = copy(1, 900, "n3", store="s3")
    ordered, _ = best_first([copy(1, 900, suspect=True), copy(1, 900, store="s3"), good], NOW)
    assert ordered[0] == good


def room_for_one(copies, rounds):
    coming = replace(copy(0, 5000).origin, database_size=SIZE)
    return removed(
        plan_room(copies, Policy(rounds), Situation(NOW, US, just_saved=coming.round), coming, SIZE)
    )


def test_on_a_full_disk_old_suspect_copies_go_before_any_good_one():
    good = [copy(hours, 1000 - hours) for hours in (6, 5, 4)]
    suspect = [copy(hours, 1000 - hours, suspect=True) for hours in (3, 2, 1)]
    assert room_for_one(good + suspect, 3) == suspect[:1]
    assert room_for_one(good[1:] + suspect[1:], 3) == []  # Those would stay if they were good.


def test_a_full_disk_keeps_a_wiped_clusters_copies():
    assert room_for_one([copy(hours, 1000 - hours, uid="lost") for hours in (6, 5, 4)], 1) == []
