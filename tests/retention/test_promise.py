"""A backup is only ever displaced by later, good backups of the same history.

A cluster lives through a random story, and both of its stores are pruned after every round. The story knows
which history each copy really belongs to. The plan sees only what the stores would hold.
"""

import functools
import itertools
import random
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

import pytest

from coordinator.config.repositories import Policy
from coordinator.repository.copies import Copy
from coordinator.repository.note_types import DEPTHS, Drill, Suspicion
from coordinator.repository.ownership import Cluster
from coordinator.repository.sidecars import Origin
from coordinator.retention.policy import Situation, plan

SEEDS = range(40)
NODES, STORES = ("n1", "n2"), ("local", "s3")
FEATURES = frozenset({"journal", "drills", "verdicts", "holds", "neighbour"})
MINUTE, DAY = timedelta(minutes=1), timedelta(days=1)
PERIODS = {"hourly": "%F %H", "daily": "%F", "weekly": "%G %V", "monthly": "%Y %m"}
EVENTS = {"tick": 30, "base": 8, "drill": 5, "verdict": 8, "hold": 2, "restore": 2, "wipe": 1, "jump": 1}


@dataclass
class Removal:
    copy: Copy
    history: int  # The copy's.
    present: int  # The cluster's, when the copy was removed.
    time: datetime
    left: list  # The copies that stayed in that store.
    was_held: bool


class Story:
    """The same seed gives the same events, whichever features are on."""

    def __init__(self, seed, features):
        dice = self.dice = random.Random(seed)
        self.features = features
        self.policy = Policy(dice.randint(1, 4), *(dice.choice((0, 0, 2, 4)) for _ in range(4)))
        self.clock = datetime(2027, 1, 1, tzinfo=UTC)
        self.kubernetes = dice.random() < 0.7
        self.etcd_id, self.uid, self.revision = "e0", "u0" if self.kubernetes else "", 10**6
        self.history, self.clock_went_back = 0, False
        self.saved = []  # What a restore can go back to.
        self.history_of, self.held, self.removals = {}, {}, []
        self.copies = {store: {} for store in STORES}
        self.starts = {store: {} for store in STORES}
        self.names = []  # Of the scheduled copies, in order.
        self.trail = []  # The scheduled copies that were stored after each event.
        self.step = 0
        self.tick(random.Random(0), whole=True)
        for self.step in range(1, 45):
            self.clock += dice.choice((2, 30, 600, 1440, 12000)) * MINUTE + timedelta(seconds=1)
            self.revision += dice.randint(0, 50)
            [event] = dice.choices(list(EVENTS), EVENTS.values())
            getattr(self, event)(random.Random(dice.random()))
            stored = (copy for copies in self.copies.values() for copy in copies.values())
            promised = (copy for copy in stored if self.is_promised(copy, self.clock, self.history))
            self.trail.append({(copy.store, copy.name) for copy in promised})

    def tick(self, dice, whole=False):
        quorum = whole or dice.random() > 0.1
        stores = STORES if whole else dice.choice((STORES, STORES, STORES, ("local",), ("s3",)))
        names = self.save(
            "scheduled", stores, NODES if whole else dice.sample(NODES, dice.randint(1, 2)), quorum
        )
        self.names += names
        if quorum and "local" in stores:  # The disk is pruned without asking S3.
            self.saved.append((self.uid, self.revision))
        if dice.random() < 0.1 and "verdicts" in self.features:  # The members disagree.
            for store, name in itertools.product(stores, names):
                self.copies[store][name] = replace(self.copies[store][name], suspicion=Suspicion())
        if "neighbour" in self.features:  # Another cluster in the folder, with our node names.
            theirs = Origin(
                "auto", "n1", f"r{self.step}", "scheduled", "other", "other", "", 7, members=NODES
            )
            self.put("s3", f"theirs-n1-{self.step}", theirs, history=-1)
        self.prune(stores if quorum else ())

    def base(self, dice):
        if "journal" in self.features:
            self.save("journal", STORES, NODES, True)
        self.prune(STORES)

    def drill(self, dice):
        self.judge(dice, "drills", "good")

    def verdict(self, dice):
        self.judge(dice, "verdicts", "damaged")

    def hold(self, dice):
        if "holds" in self.features:
            self.held[dice.choice(self.names[-6:])] = "held"

    def restore(self, dice):
        """With a bump, or to below the last round. One that has caught up by the next round cannot show."""
        last, (self.uid, revision) = self.saved[-1][1], dice.choice(self.saved)
        self.revision = (
            min(revision, last - 1) if last > 1 and dice.random() < 0.5 else self.revision + 10**14
        )
        self.begin_again(dice)

    def wipe(self, dice):
        if self.saved[-1][1] == 1:  # The last backup is of an empty etcd, so nothing would differ.
            return
        self.uid = dice.choice(("", f"u{self.step}")) if self.kubernetes else ""
        self.revision = 1
        self.begin_again(dice)

    def jump(self, dice):
        jump = dice.choice((-400 * DAY, -3 * DAY, -20 * MINUTE, 3 * DAY, 400 * DAY))
        self.clock += jump
        self.clock_went_back |= jump < timedelta(0)

    def begin_again(self, dice):
        if dice.random() < 0.3:
            self.etcd_id = f"e{self.step}"
        self.history += 1
        self.tick(dice, whole=True)

    def judge(self, dice, feature, result):
        drill = Drill(result=result, depth=dice.choice(DEPTHS), time=self.clock)
        for store, name in itertools.product(STORES, dice.sample(self.names[-6:], 2)):
            if (copy := self.copies[store].get(name)) and feature in self.features:
                self.copies[store][name] = replace(copy, drill=drill.after(copy.drill))

    def save(self, trigger, stores, nodes, quorum):
        read = int(self.clock.timestamp() * 1000)
        origin = Origin(
            "auto", "", f"r{self.step}", trigger, self.uid, self.etcd_id, "", self.revision, quorum
        )
        origin = replace(origin, members=NODES, uid_absent=not self.uid, read_began=read, read_ended=read + 5)
        for store, node in itertools.product(stores, nodes):
            self.put(store, f"auto-{node}-{self.step}", replace(origin, node=node), self.history)
        return [f"auto-{node}-{self.step}" for node in nodes]

    def put(self, store, name, origin, history):
        self.history_of[name] = history
        self.copies[store][name] = Copy(store, name, name, 1, self.clock, origin.node, origin.to_metadata())

    def prune(self, stores):
        cluster = Cluster(self.etcd_id, self.uid, frozenset(NODES), not self.uid, self.revision)
        for store in reversed(stores):
            copies = self.copies[store]
            starts = [start for holder in {store, "local"} for start in self.starts[holder].values()]
            local = list(self.copies["local"].values()) if store == "s3" else []
            situation = Situation(self.clock, cluster, None, f"r{self.step}", self.held, starts, local)
            planned = plan(list(copies.values()), self.policy, situation)
            if planned.start:
                self.starts[store][planned.start.label] = planned.start
            gone = [copies.pop(d.copy.name) for d in planned.decisions if not d.keep]
            left = list(copies.values())
            self.removals += [
                Removal(c, self.history_of[c.name], self.history, self.clock, left, c.name in self.held)
                for c in gone
            ]

    def is_promised(self, copy, time, present):
        """Scheduled copies are, but on the local disk only for 30 days after a restore.

        A clock that goes back looks like a restore.
        """
        ended = self.history_of[copy.name] != present or self.clock_went_back
        aged = copy.store == "local" and copy.stated_uid and ended and time - copy.created > 30 * DAY
        return copy.name in self.names and not aged

    def lost_backups(self):
        return [r for r in self.removals if r.copy.quorum and self.is_promised(r.copy, r.time, r.present)]


@functools.cache
def story(seed, features=FEATURES):
    return Story(seed, features)


def is_good(copy):
    return copy.quorum and not (copy.suspicion or (copy.drill and copy.drill.result == "damaged"))


def later_good_copies(told, removal):
    return [
        copy
        for copy in removal.left
        if told.history_of[copy.name] == removal.history
        and copy.created > removal.copy.created
        and copy.origin.trigger == "scheduled"
        and is_good(copy)
    ]


def test_a_backup_goes_only_when_enough_later_good_ones_of_its_own_history_stay():
    for seed in SEEDS:
        told = story(seed)
        for removal in told.lost_backups():
            rounds = {copy.origin.round for copy in later_good_copies(told, removal)}
            assert len(rounds) >= told.policy.rounds, (seed, removal.copy.name)


@pytest.mark.parametrize(("tier", "period"), PERIODS.items())
def test_a_periods_last_good_backup_goes_only_when_enough_later_periods_have_one(tier, period):
    for seed in SEEDS:
        told = story(seed)
        for removal in told.lost_backups():
            covered = {format(copy.created, period) for copy in later_good_copies(told, removal)}
            if is_good(removal.copy) and format(removal.copy.created, period) not in covered:
                assert len(covered) >= getattr(told.policy, tier), (seed, removal.copy.name)


def test_no_held_copy_is_removed():
    assert sum(len(story(seed).held) for seed in SEEDS) > len(SEEDS)
    assert [r.copy.name for seed in SEEDS for r in story(seed).removals if r.was_held] == []


def test_no_copy_is_displaced_by_another_historys():
    for seed in SEEDS:
        for removal in story(seed).lost_backups():
            assert removal.history == removal.present, (seed, removal.copy.name)
        assert all(removal.history >= 0 for removal in story(seed).removals), seed


def assert_no_less_is_kept(fewer_features, more_features):
    for seed in SEEDS:
        trails = story(seed, fewer_features).trail, story(seed, more_features).trail
        for step, (off, on) in enumerate(zip(*trails, strict=True)):
            assert off <= on, (seed, step)


@pytest.mark.parametrize("feature", sorted(FEATURES))
@pytest.mark.endurance
def test_turning_a_feature_on_never_shortens_what_is_kept(feature):
    assert_no_less_is_kept(frozenset(), frozenset({feature}))


def test_no_verdict_removes_a_copy_with_every_other_feature_on():
    assert_no_less_is_kept(FEATURES - {"verdicts"}, FEATURES)


def test_the_stories_have_what_the_promise_is_about():
    stories = [story(seed) for seed in SEEDS]
    assert sum(len(told.lost_backups()) for told in stories) > 10 * len(SEEDS)
    assert sum(told.history > 1 for told in stories) > len(SEEDS) / 2
    removed = [removal.copy for told in stories for removal in told.removals]
    assert any(copy.damaged for copy in removed) and any(copy.origin.trigger == "journal" for copy in removed)
