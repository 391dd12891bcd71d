"""The pure plan for one folder: what holds for any folder, then case by case."""

import random
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from coordinator.config.repositories import Policy
from coordinator.repository.copies import Copy
from coordinator.repository.note_types import Drill
from coordinator.repository.ownership import Cluster
from coordinator.repository.sidecars import Origin
from coordinator.retention.policy import Situation, plan

NOW = datetime(2027, 1, 4, 6, tzinfo=UTC)  # Just after a new year whose first days are in week 53.
NODES = ("n1", "n2", "n3")
US = Cluster("etcd-id", "uid", frozenset(NODES))
SECOND, HOUR, DAY, YEAR = (timedelta(seconds=n) for n in (1, 3600, 86400, 365 * 86400))
SEEDS = range(150)


def ours(age, node="n1", *, store="s3", prefix="auto", round=None, **origin):
    made = Origin(prefix, node, round or f"r{age}", "scheduled", "uid", "etcd-id", members=NODES)
    made = replace(made, **origin)
    uid = made.cluster_uid if store == "s3" else ""
    return replace(k3s(age, node, store=store, prefix=prefix, uid=uid), metadata=made.to_metadata())


def k3s(age, node="n1", *, store="s3", prefix="on-demand", uid="uid"):
    name = f"{prefix}-{node}-{int((NOW - age).timestamp())}"
    return Copy(store, name, name, 1, NOW - age, node, cluster_uid=uid)


def rounds(hours, nodes=NODES, **options):
    return [ours(hour * HOUR, node, **options) for hour in hours for node in nodes]


def planned(copies, policy, cluster=US, now=NOW, **situation):
    return plan(
        copies, policy if isinstance(policy, Policy) else Policy(policy), Situation(now, cluster, **situation)
    )


def removed(*arguments, **options):
    return {decision.copy.name for decision in planned(*arguments, **options).decisions if not decision.keep}


def names(copies):
    return {copy.name for copy in copies}


class History:
    """A random folder. Each copy is filed by its kind as it is made."""

    def __init__(self, seed):
        self.random = dice = random.Random(seed)
        self.policy = Policy(dice.randint(1, 5), *(dice.choice((0, 0, 1, 3, 6)) for _ in range(4)))
        self.good, self.unquorate, self.untouchable = [], [], []  # Newest first.
        self.damaged, self.passed = [], {}  # By round: 1 for checksum, 2 for pages, 3 for boot.
        age = timedelta(0)
        for index in range(dice.randint(1, 40)):
            age += timedelta(minutes=dice.choice((1, 20, 60, 600, 1440, 5000, 30000)))
            members = enumerate(dice.sample(NODES, dice.randint(1, 3)), 1)
            prefix, quorum = dice.choice(("auto", "old-name")), dice.random() > 0.15
            copies = [
                ours(age - late * SECOND, node, round=f"r{index}", prefix=prefix, quorum=quorum)
                for late, node in members
            ]
            rot = dice.choice((0, 0, 0, 0.4, 1))
            broken = [copy for copy in copies if dice.random() < rot]
            self.damaged += [replace(copy, drill=Drill(result="damaged")) for copy in broken]
            copies = [copy for copy in copies if copy not in broken]
            if copies and dice.random() < 0.25:
                level = self.passed[f"r{index}"] = dice.randint(0, 3)
                proven = (None, "checksum", "pages", "boot")[level]
                result = dice.choice(("good", "inconclusive")) if proven else "inconclusive"
                copies[0] = replace(copies[0], drill=Drill(result=result, proven=proven))
            if quorum and copies:
                self.good.append(copies)
            else:
                self.unquorate += copies
            other = age + 30 * SECOND
            self.untouchable.append(
                dice.choice(
                    [
                        ours(other, trigger="on-demand"),
                        ours(other, cluster_uid="other"),
                        replace(ours(other, cluster_uid="other"), cluster_uid=""),
                        ours(other, etcd_cluster_id="other"),
                        ours(other, etcd_cluster_id=""),
                        ours(-YEAR - other),
                        ours(index * SECOND, "clone", members=("clone",)),
                        k3s(other, prefix="auto"),
                    ]
                )
            )
        self.copies = [*(copy for round_ in self.good for copy in round_), *self.unquorate, *self.untouchable]
        self.copies += self.damaged
        self.held = {copy.name: "held" for copy in self.copies if dice.random() < 0.05}
        self.just_saved = f"r{dice.randint(0, 10)}"

    def plan(self, copies):
        return planned(copies, self.policy, pinned=self.held, just_saved=self.just_saved)

    def removed(self, copies):
        return {decision.copy.name for decision in self.plan(copies).decisions if not decision.keep}


@pytest.fixture(scope="module")
def histories():
    return {seed: History(seed) for seed in SEEDS}


def test_copies_that_are_not_counted_neither_go_nor_push_others_out(histories):
    for seed, history in histories.items():
        alone = [copy for copy in history.copies if copy not in history.untouchable]
        assert history.removed(history.copies) == history.removed(alone), seed
    assert sum(bool(history.removed(history.copies)) for history in histories.values()) > len(SEEDS) / 2


def test_a_damaged_copy_displaces_no_good_one(histories):
    for seed, history in histories.items():
        sound = [copy for copy in history.copies if copy not in history.damaged]
        assert history.removed(history.copies) - names(history.damaged) == history.removed(sound), seed


def test_the_newest_round_that_booted_outlasts_newer_ones_that_only_passed_a_checksum():
    booted, read = rounds([9]), rounds([5])
    booted[1] = replace(booted[1], drill=Drill(result="good", proven="boot"))
    read[2] = replace(read[2], drill=Drill(result="good", proven="checksum"))
    assert removed(booted + read + rounds((1, 3, 7)), 1) == names(rounds((3, 7)))


def test_a_second_run_removes_nothing_and_an_interrupted_one_only_the_rest(histories):
    for seed, history in histories.items():
        doomed = history.removed(history.copies)
        for gone in (doomed, {name for name in sorted(doomed) if history.random.random() < 0.5}):
            left = [copy for copy in history.copies if copy.name not in gone]
            assert history.removed(left) == doomed - gone, seed


def test_the_order_of_the_listing_changes_no_decision_or_reason(histories):
    for seed, history in histories.items():
        shuffled = history.random.sample(history.copies, len(history.copies))
        assert history.plan(shuffled) == history.plan(history.copies), seed


def test_retention_0_keeps_everything_whatever_the_tiers(histories):
    for seed, history in histories.items():
        assert not removed(history.copies, replace(history.policy, rounds=0)), seed


def test_k3s_copies_form_rounds_by_time():
    for seed in SEEDS:
        dice, made, age = random.Random(seed), [], 30 * DAY
        for _ in range(dice.randint(1, 12)):
            # Soon after a round, only a node that repeats can start the next.
            soon = bool(made) and dice.random() < 0.5
            age -= (45 if soon else dice.choice((61, 4000))) * SECOND
            first = dice.choice(made[-1]).node if soon else dice.choice(NODES)
            nodes = [first, *(node for node in NODES if node != first and dice.random() < 0.7)]
            made.append([k3s(age - 20 * index * SECOND, node) for index, node in enumerate(nodes)])
        keep = dice.randint(1, 5)
        copies = [copy for round_ in made for copy in round_]
        expected = names(copy for round_ in made[:-keep] for copy in round_)
        assert removed(dice.sample(copies, len(copies)), keep, prefix="on-demand") == expected, seed


@pytest.mark.parametrize("size", [1, 2, 3])
def test_retention_counts_points_in_time_whatever_the_number_of_nodes(size):
    assert removed(rounds(range(8), NODES[:size]), 5) == names(rounds(range(5, 8), NODES[:size]))


def test_copies_of_a_renamed_node_age_out_at_once_on_disk_and_after_a_week_in_s3():
    """In S3 the old name could as well be the original that we are a clone of."""
    renamed = replace(US, nodes=frozenset({"n2"}))
    for store, waits in (("local", False), ("s3", True)):
        old = rounds((3, 4), ["n1"], store=store, members=("n1",))
        copies = old + rounds((1, 2), ["n2"], store=store, members=("n2",))
        assert removed(copies, 2, renamed) == (set() if waits else names(old))
        assert removed(copies, 2, renamed, NOW + 7 * DAY) == names(old)


def test_a_member_that_left_is_no_clone_even_if_the_tiers_kept_its_old_copies():
    left = rounds((5, 6, 7, 700, 1400), ["n4"], members=(*NODES, "n4"))
    copies = left + rounds((0, 1))
    assert (removed(copies, 2), planned(copies, 2).warnings) == (names(left), [])


@pytest.mark.parametrize(
    ("copy", "cluster", "reason"),
    [
        (k3s(DAY, uid="other"), US, "UID differs"),
        (k3s(DAY), replace(US, uid=""), "without the API server"),
        (k3s(DAY, "n9", uid=""), US, "n9 is not a member"),
        (k3s(DAY, "n9", uid="", store="local"), US, "n9 is not a member"),
        (ours(DAY, prefix="on-demand", etcd_cluster_id="other"), US, "cluster id differs"),
        (ours(DAY, prefix="on-demand", etcd_cluster_id=""), replace(US, etcd_id=""), "does not answer"),
    ],
)
def test_prune_keeps_what_it_cannot_show_to_be_this_clusters(copy, cluster, reason):
    decision = planned([copy, k3s(HOUR, uid="")], 1, cluster, prefix="on-demand").decisions[0]
    assert decision.keep
    assert reason in decision.reason


def test_a_prefix_does_not_match_a_longer_one():
    copies = [k3s(DAY), k3s(HOUR), *rounds((2, 3), prefix="on-demand")]
    assert planned(copies, 1, prefix="on").decisions == []


def test_copies_from_a_clock_a_year_ahead_are_kept_reported_and_not_counted():
    copies = rounds((0, 1, 2), ["n1", "n2"]) + rounds((-8760, -8761, -8762), ["n3"])
    assert removed(copies, 2) == names(rounds([2], ["n1", "n2"]))
    [warning] = planned(copies, 2).warnings
    assert "3 snapshots dated in the future" in warning


def test_a_clock_a_year_behind_does_not_age_the_round_that_it_took_part_in():
    newest = [ours(HOUR, "n1", round="new"), ours(YEAR, "n2", round="new")]
    assert removed(newest + rounds([2]), 1) == names(rounds([2]))


def test_a_clone_that_saves_on_schedule_keeps_its_old_on_demand_copies_too():
    by_hand = {"prefix": "on-demand", "trigger": "on-demand"}
    copies = [ours(30 * DAY, "c1", members=("c1",), **by_hand), ours(DAY, **by_hand)]
    assert removed(copies, 1, prefix="on-demand") == {copies[0].name}
    assert not removed([*copies, ours(HOUR, "c1", members=("c1",))], 1, prefix="on-demand")


def test_a_clone_with_its_own_etcd_id_is_reported_but_our_past_before_a_restore_is_not():
    for hour, warnings in ((1, 1), (3, 0)):
        copies = rounds((0, 2)) + rounds([hour], etcd_cluster_id="other")
        assert (removed(copies, 2), len(planned(copies, 2).warnings)) == (set(), warnings)
