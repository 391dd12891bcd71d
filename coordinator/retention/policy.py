"""Decides which copies of one store stay, and why.

To add a retention rule, add it to `_reasons_to_keep`. Its setting goes into `config.repositories.Policy`. A
rule can only keep copies: what no rule keeps is removed. This module does no I/O, so a dry run prints the
very plan that pruning follows.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from coordinator.config.repositories import Policy
from coordinator.core.times import CLOCK_TOLERANCE, format_time
from coordinator.repository.copies import Copy
from coordinator.repository.histories import History, HistoryStart, Lineage, lineage
from coordinator.repository.note_types import DEPTHS
from coordinator.repository.ownership import (
    Cluster,
    node_of,
    non_member_writers,
    same_uid_other_etcd,
    why_not_ours,
)

FORMER_LOCAL_LIFETIME = timedelta(days=30)  # From a restore until the local copies from before it go.
FOREIGN_ROUND_SPAN = timedelta(seconds=60)  # k3s's copies that are this close in time form one round.
_FORMER = "from before a restore or a wipe, so it stays until 'prune --former'"

# The tiers, by their field in `Policy`. Each maps a time to the period that it falls in.
_PERIODS: Mapping[str, Callable[[datetime], Hashable]] = {
    "hourly": lambda time: (time.date(), time.hour),
    "daily": lambda time: time.date(),
    "weekly": lambda time: time.isocalendar()[:2],
    "monthly": lambda time: (time.year, time.month),
}


@dataclass(frozen=True)
class Situation:
    """What a plan depends on, besides the copies and the policy."""

    now: datetime
    cluster: Cluster
    prefix: str | None = None  # None means our scheduled copies, whatever their prefix.
    just_saved: str = ""  # The id of the round that this pruning follows. Its copies stay.
    pinned: Mapping[str, str] = field(default_factory=dict)  # Why a copy must stay, such as a hold, by name.
    starts: Sequence[HistoryStart] = ()  # The notes that mark where histories began.
    elsewhere: Sequence[Copy] = ()  # Another store's copies, which may show where a history ended.


@dataclass(frozen=True)
class Decision:
    """Whether one copy stays, with the reason that users see."""

    copy: Copy
    keep: bool
    reason: str


@dataclass(frozen=True)
class Plan:
    """What pruning will do in one store."""

    decisions: list[Decision]  # One for each copy that has the prefix, oldest first.
    warnings: list[str]
    start: HistoryStart | None = None  # A note to write to the store before any copy is removed.


def plan(copies: Sequence[Copy], policy: Policy, situation: Situation) -> Plan:
    """Decide which of one store's copies retention keeps, with a reason for each decision.

    A good copy (saved with quorum, neither damaged nor suspect) is removed only when later good copies of the
    same history fill its place in the policy. The exception is a local copy from before a restore, which
    expires `FORMER_LOCAL_LIFETIME` after that restore.
    """
    cluster, now = situation.cluster, situation.now
    nodes = {
        copy.name: node for copy in copies if (node := node_of(copy, situation.prefix, cluster)) is not None
    }
    matched = sorted(
        (copy for copy in copies if copy.name in nodes), key=lambda copy: (copy.created, copy.name)
    )

    # Set aside what the policy must not count: copies of other clusters, of clones, and from wrong clocks.
    kept = {copy.name: why for copy in matched if (why := why_not_ours(copy, nodes[copy.name], cluster))}
    ours = [copy for copy in matched if copy.name not in kept]
    # Whatever is being pruned, it is a clone's scheduled copies that show it to be alive.
    scheduled = [
        copy
        for copy in copies
        if (node := node_of(copy, None, cluster)) and not why_not_ours(copy, node, cluster)
    ]
    clones = non_member_writers(ours, cluster, now) | non_member_writers(scheduled, cluster, now)
    horizon = now + CLOCK_TOLERANCE
    future = [copy for copy in ours if copy.created > horizon]
    kept |= {copy.name: "dated in the future, so not counted" for copy in future}
    kept |= {
        copy.name: f"{nodes[copy.name]} is no member and may still be saving"
        for copy in ours
        if nodes[copy.name] in clones
    }
    ours = [copy for copy in ours if copy.name not in kept]

    # Set aside the copies from before a restore or a wipe, so that later ones never displace them.
    histories = lineage([*copies, *situation.elsewhere], now, cluster, situation.starts)
    former = _of_former_histories(ours, histories)
    expired = _expired(ours, former, histories, policy, now, nodes) if situation.prefix is None else set()
    kept |= dict.fromkeys(former.keys() - expired, _FORMER)

    # Apply the rules to the present history.
    current = [copy for copy in ours if copy.name not in former]
    # The journal's bases count toward no policy, so that turning it on shortens nothing.
    rounds = _rounds((copy for copy in current if copy.quorum and not _is_base(copy)), nodes)
    for copy, reason in _reasons_to_keep(current, rounds, policy, nodes):
        kept.setdefault(copy.name, reason)
    for copy in ours:
        if copy.origin and copy.origin.round == situation.just_saved:
            kept.setdefault(copy.name, "just saved")

    def decide(copy: Copy) -> Decision:
        if why := situation.pinned.get(copy.name) or kept.get(copy.name):
            return Decision(copy, True, why)
        if policy.rounds < 1:
            return Decision(copy, True, "retention is off")
        if copy.name in expired:
            return Decision(copy, False, f"from before a restore over {FORMER_LOCAL_LIFETIME.days} days ago")
        if not copy.quorum:
            return Decision(copy, False, "saved without quorum, and its node has a newer such copy")
        if _is_base(copy):
            return Decision(copy, False, "a base that the journal no longer needs")
        return Decision(copy, False, f"older than the newest {_plural(policy.rounds, 'round')}")

    warnings = _warnings(rounds, future, clones | same_uid_other_etcd(matched, ours, cluster, horizon))
    if histories and (lost := histories.lost):
        warnings.append(
            f"the cluster looks emptied; its copies up to {format_time(lost.last_copy.created)} stay until "
            "'coordinator prune --former'"
        )
    return Plan([decide(copy) for copy in matched], warnings, start_to_note(histories, cluster))


def _reasons_to_keep(
    copies: Sequence[Copy], rounds: Sequence[Sequence[Copy]], policy: Policy, nodes: Mapping[str, str]
) -> Iterator[tuple[Copy, str]]:
    """Apply the retention rules: yield each copy that a rule keeps, with the reason that users see.

    `copies` are this cluster's copies of the present history, oldest first. `rounds` groups those that have
    quorum and are no journal bases, newest first. `nodes` gives each copy's node by its name. If several
    rules keep a copy, the first one's reason is shown.
    """
    for index, why in rounds_to_keep(rounds, policy, _counted(rounds)).items():
        for copy in rounds[index]:
            yield copy, _noting_flaw(copy, why)
    for copy in _newest_drilled(rounds):
        yield copy, "in the newest round that passed a drill"
    for copy in _newest_without_quorum(copies, nodes):
        yield copy, "its node's newest copy without quorum"
    for copy in _newest_bases(copies, nodes):
        yield copy, "a base of the journal, and no later round is good"


def rounds_to_keep(
    rounds: Sequence[Sequence[Copy]], policy: Policy, counted: Sequence[bool] | None = None
) -> dict[int, str]:
    """Apply the policy's counts: the newest N rounds, and the hourly, daily, weekly and monthly tiers.

    `rounds` is newest first. Returns the reason for keeping a round by its index in `rounds`, and nothing if
    retention is off. `counted` says of each round whether it uses up a place; by default all do. A round that
    is not counted, such as a damaged one, is kept if it falls within the counts, but pushes no older round
    out.
    """
    if policy.rounds < 1:
        return {}
    counted = [True] * len(rounds) if counted is None else counted
    reasons = _in_tiers(rounds, policy, counted)
    for index, newer in enumerate(itertools.accumulate(counted[:-1], initial=0)):
        if rounds and newer < policy.rounds:
            reasons[index] = f"round {newer + 1} of the newest {policy.rounds}"
    return reasons


def _in_tiers(rounds: Sequence[Sequence[Copy]], policy: Policy, counted: Sequence[bool]) -> dict[int, str]:
    """Return the newest round of each recent hour, day, week and month, as reasons by index."""
    reasons: dict[int, str] = {}
    for tier, period_of in _PERIODS.items():
        # Only periods that have a round count, so neither downtime nor a clock's jump uses a tier up.
        limit, filled = getattr(policy, tier), set[Hashable]()
        for index, round_ in enumerate(rounds):
            if len(filled) >= limit:
                break
            if (period := period_of(round_[-1].created.astimezone(UTC))) not in filled:
                reasons.setdefault(index, f"{tier} {len(filled) + 1} of {limit}")
                if counted[index]:
                    filled.add(period)
    return reasons


def _newest_drilled(rounds: Sequence[Sequence[Copy]]) -> Iterator[Copy]:
    """Yield the copies to keep because their round passed a drill.

    For each depth of drill in `DEPTHS`, that is the newest round with a good copy that passed at that depth
    or a deeper one. Newer rounds that passed too, but whose drilled copy is damaged or suspect, are yielded
    as well. `rounds` is newest first.
    """
    for index in range(len(DEPTHS)):
        depths = set(DEPTHS[index:])
        for round_ in rounds:
            drills = [(copy, copy.drill) for copy in round_ if copy.drill]
            if any(depths & {drill.proven, drill.once_proven} for _, drill in drills):
                yield from round_
            if any(_counts(copy) and drill.proven in depths for copy, drill in drills):
                break


def _newest_without_quorum(copies: Sequence[Copy], nodes: Mapping[str, str]) -> Iterable[Copy]:
    """Return each node's newest copy that was saved without quorum. `copies` is oldest first.

    The newest is chosen separately among the journal's base snapshots, and among damaged or suspect copies,
    so that one of those never causes a usable copy to be removed.
    """
    return {
        (nodes[copy.name], _is_base(copy), copy.damaged or copy.suspicion is not None): copy
        for copy in copies
        if not copy.quorum
    }.values()


def _newest_bases(copies: Sequence[Copy], nodes: Mapping[str, str]) -> Iterator[Copy]:
    """Yield the journal's base snapshots that have quorum, unless a good copy is newer than their round."""
    newest = max((copy.created for copy in copies if copy.trusted), default=None)
    for round_ in _rounds((copy for copy in copies if _is_base(copy) and copy.quorum), nodes):
        if newest is None or round_[-1].created >= newest:
            yield from round_


def _rounds(copies: Iterable[Copy], nodes: Mapping[str, str]) -> list[list[Copy]]:
    """Group copies, given oldest first, into rounds, newest first. `nodes` gives each copy's node by name.

    Our own copies have the round's id in their sidecar. Copies that k3s made have none, so they are grouped
    by time: a new round starts when a node repeats, or `FOREIGN_ROUND_SPAN` after the round's first copy.
    """
    ours: dict[str, list[Copy]] = defaultdict(list)
    theirs: list[list[Copy]] = []
    for copy in copies:
        if copy.origin:
            ours[copy.origin.round].append(copy)
        elif (
            theirs
            and copy.created - theirs[-1][0].created <= FOREIGN_ROUND_SPAN
            and all(nodes[other.name] != nodes[copy.name] for other in theirs[-1])
        ):
            theirs[-1].append(copy)
        else:
            theirs.append([copy])
    # A round is as new as its newest copy, or one node's slow clock would age its peers' copies too.
    return sorted(
        [*ours.values(), *theirs], key=lambda round_: (round_[-1].created, round_[-1].name), reverse=True
    )


def _counts(copy: Copy) -> bool:
    """Whether a copy uses up a place in the retention policy, and so can cause older copies to be removed.

    Only good copies do, and no base snapshot of the journal. Earlier releases saved those bases as scheduled
    rounds, so they can appear among the rounds. They are kept like any round there, but are not counted.
    """
    return copy.trusted and not (copy.origin and copy.origin.is_journal_base)


def _counted(rounds: Sequence[Sequence[Copy]]) -> list[bool]:
    """Say of each round whether it has a copy that counts."""
    return [any(map(_counts, round_)) for round_ in rounds]


def _names_etcd(copy: Copy) -> bool:
    return copy.origin is not None and bool(copy.origin.etcd_cluster_id)


def _is_base(copy: Copy) -> bool:
    return copy.origin is not None and copy.origin.trigger == "journal"


def _noting_flaw(copy: Copy, why: str) -> str:
    """Return `why`, the reason for keeping a copy, prefixed with why the copy is not counted if it is not."""
    if _counts(copy):
        return why
    flaw = "damaged" if copy.damaged else "suspect" if copy.suspicion else "a base of the journal"
    return f"{flaw}, so not counted; it keeps its place as {why}"


def _of_former_histories(ours: Sequence[Copy], histories: Lineage | None) -> dict[str, History | None]:
    """Return the names of the copies outside the present history, each with its history if that is known."""
    if histories is None:
        return {}
    by_copy = {(c.store, c.name): h for h in (*histories.earlier, *histories.others) for c in h.copies}
    return {
        copy.name: by_copy.get((copy.store, copy.name))
        for copy in ours
        # Copies that name no etcd, as k3s's own, go by their time.
        if (copy.store, copy.name) in by_copy
        or (not _names_etcd(copy) and histories.earlier and copy.created < histories.current.began)
    }


def _expired(
    ours: Sequence[Copy],
    former: Mapping[str, History | None],
    histories: Lineage | None,
    policy: Policy,
    now: datetime,
    nodes: Mapping[str, str],
) -> set[str]:
    """Return the names of the local copies that expire because the cluster was restored long ago.

    A copy from before a restore expires `FORMER_LOCAL_LIFETIME` after that restore, unless an hourly, daily,
    weekly or monthly tier would keep it. Nothing expires while the cluster looks emptied, or before the
    present history has a good copy. A move from SQLite to etcd is no restore. `former` is the result of
    `_of_former_histories`.
    """
    if histories is None or histories.lost or not any(_counts(c) for c in ours if c.name not in former):
        return set()
    # The days count from the restore, and not from a wipe before it.
    same = [h for h in (*histories.earlier, histories.current) if h.uid and h.uid == histories.current.uid]
    restores = [(old, new) for old, new in itertools.pairwise(same) if old.datastore == new.datastore]
    over = [old for old, new in restores if now - new.began > FORMER_LOCAL_LIFETIME]
    # A clock that jumps back looks like a restore, and must not cost what the tiers would have kept.
    same_data = [c for c in ours if c.name not in former or former[c.name] in over]
    rounds = _rounds((c for c in same_data if c.quorum and not _is_base(c)), nodes)
    tiers = _in_tiers(rounds, policy, _counted(rounds)) if over else {}
    spared = {copy.name for index in tiers for copy in rounds[index]}
    return {c.name for c in ours if not c.shared and former.get(c.name) in over} - spared


def start_to_note(histories: Lineage | None, cluster: Cluster) -> HistoryStart | None:
    """Return the `HistoryStart` note to write for the present history, or None if none is needed yet.

    The note preserves where the history began after its first copies are pruned. It is needed only if another
    history exists. It is returned only once a member with quorum has confirmed the present history, by
    answering now or through a copy that was saved with quorum.
    """
    shown = histories and (cluster.revision or any(copy.quorum for copy in histories.current.copies))
    if histories and shown and (histories.earlier or histories.others):
        return histories.start
    return None


def _warnings(rounds: Sequence[Sequence[Copy]], future: Sequence[Copy], clones: set[str]) -> list[str]:
    """Describe the setups that keep retention from working: wrong clocks, clones and double instances."""
    warnings = []
    if future:
        warnings.append(
            f"{_plural(len(future), 'snapshot')} dated in the future, such as {future[-1].name}, will "
            "never be pruned before that time; fix that node's clock, then delete them"
        )
    if clones:
        warnings.append(
            f"copies from {', '.join(sorted(clones))} carry an id of this cluster, but come from no "
            "member, and are left alone; if a clone of the cluster saves here, give it its own etcd-s3-folder"
        )
    saves = Counter(
        (copy.origin.round, copy.origin.node) for round_ in rounds[:2] for copy in round_ if copy.origin
    )
    if twice := sorted({node for (_, node), count in saves.items() if count > 1}):
        warnings.append(
            f"two instances save {', '.join(twice)}; run one with scope cluster, "
            "or one per node with scope node"
        )
    return warnings


def _plural(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
