"""Which copies of one store stay, and why. Pure, so a dry run prints the very plan that pruning follows."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from coordinator.config.repositories import Policy
from coordinator.core.times import CLOCK_TOLERANCE, format_time
from coordinator.repository.copies import Copy
from coordinator.repository.drill_results import DEPTHS
from coordinator.repository.histories import History, HistoryStart, Lineage, lineage
from coordinator.repository.ownership import (
    Cluster,
    node_of,
    non_member_writers,
    same_uid_other_etcd,
    why_not_ours,
)

FORMER_LOCAL_LIFETIME = timedelta(days=30)  # From a restore until the local copies from before it go.
FOREIGN_ROUND_SPAN = timedelta(seconds=60)
_FORMER = "from before a restore or a wipe, so it stays until 'prune --former'"

_PERIODS: Mapping[str, Callable[[datetime], Hashable]] = {
    "hourly": lambda time: (time.date(), time.hour),
    "daily": lambda time: time.date(),
    "weekly": lambda time: time.isocalendar()[:2],
    "monthly": lambda time: (time.year, time.month),
}


@dataclass(frozen=True)
class Situation:
    now: datetime
    cluster: Cluster
    prefix: str | None = None  # None means our scheduled copies, whatever their prefix.
    just_saved: str = ""  # A round's id.
    pinned: Mapping[str, str] = field(default_factory=dict)  # Why a copy must stay, by its name.
    starts: Sequence[HistoryStart] = ()
    elsewhere: Sequence[Copy] = ()  # Another store's copies, which may show where a history ended.


@dataclass(frozen=True)
class Decision:
    copy: Copy
    keep: bool
    reason: str


@dataclass(frozen=True)
class Plan:
    decisions: list[Decision]  # One for each copy that has the prefix, oldest first.
    warnings: list[str]
    start: HistoryStart | None = None  # It must be in the store before any copy is removed.


def plan(copies: Sequence[Copy], policy: Policy, situation: Situation) -> Plan:
    """Say which copies stay and why. A good copy goes only if later good ones of its history displace it."""
    cluster, horizon = situation.cluster, situation.now + CLOCK_TOLERANCE
    nodes = {
        copy.name: node for copy in copies if (node := node_of(copy, situation.prefix, cluster)) is not None
    }
    matched = sorted(
        (copy for copy in copies if copy.name in nodes), key=lambda copy: (copy.created, copy.name)
    )
    kept = {copy.name: why for copy in matched if (why := why_not_ours(copy, nodes[copy.name], cluster))}
    ours = [copy for copy in matched if copy.name not in kept]
    # Whatever is being pruned, it is a clone's scheduled copies that show it to be alive.
    scheduled = [
        copy
        for copy in copies
        if (node := node_of(copy, None, cluster)) and not why_not_ours(copy, node, cluster)
    ]
    clones = non_member_writers(ours, cluster, situation.now) | non_member_writers(
        scheduled, cluster, situation.now
    )
    ahead = [copy for copy in ours if copy.created > horizon]
    kept |= {copy.name: "dated in the future, so not counted" for copy in ahead}
    kept |= {
        copy.name: f"{nodes[copy.name]} is no member and may still be saving"
        for copy in ours
        if nodes[copy.name] in clones
    }
    ours = [copy for copy in ours if copy.name not in kept]

    line = lineage([*copies, *situation.elsewhere], situation.now, cluster, situation.starts)
    former = _former(ours, line)
    current = [copy for copy in ours if copy.name not in former]
    # The journal's bases count toward no policy, so that turning it on shortens nothing.
    bases = [copy for copy in current if _is_base(copy) and copy.quorum]
    rounds = _rounds((copy for copy in current if copy.quorum and not _is_base(copy)), nodes)
    counted = [any(map(_counts, round_)) for round_ in rounds]
    for index, why in _rounds_to_keep(rounds, policy, counted).items():
        kept |= {copy.name: _place_of(copy, why) for copy in rounds[index]}
    for copy in _newest_drilled(rounds):
        kept.setdefault(copy.name, "in the newest round that passed a drill")
    for copy in _newest_without_quorum(current, nodes):
        kept[copy.name] = "its node's newest copy without quorum"
    for copy in _newest_bases(bases, current, nodes):
        kept[copy.name] = "a base of the journal, and no later round is good"
    expired = (
        _expired(ours, former, line, policy, situation.now, nodes) if situation.prefix is None else set()
    )
    kept |= dict.fromkeys(former.keys() - expired, _FORMER)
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
        return Decision(copy, False, f"older than the newest {_count(policy.rounds, 'round')}")

    warnings = _warnings(rounds, ahead, clones | same_uid_other_etcd(matched, ours, cluster, horizon))
    if line and (lost := line.lost):
        warnings.append(
            f"the cluster looks emptied; its copies up to {format_time(lost.last_copy.created)} stay until "
            "'coordinator prune --former'"
        )
    return Plan([decide(copy) for copy in matched], warnings, start_to_note(line, cluster))


def start_to_note(line: Lineage | None, cluster: Cluster) -> HistoryStart | None:
    """The present history's start, if there is another history, and a member with quorum has shown it."""
    shown = line and (cluster.revision or any(copy.quorum for copy in line.current.copies))
    if line and shown and (line.earlier or line.others):
        return line.start
    return None


def _names_etcd(copy: Copy) -> bool:
    return copy.origin is not None and bool(copy.origin.etcd_cluster_id)


def _is_base(copy: Copy) -> bool:
    return copy.origin is not None and copy.origin.trigger == "journal"


def _counts(copy: Copy) -> bool:
    """A base that an earlier release saved as a scheduled round keeps its place, but displaces nothing."""
    return copy.trusted and not (copy.origin and copy.origin.is_journal_base)


def _place_of(copy: Copy, why: str) -> str:
    if _counts(copy):
        return why
    flaw = "damaged" if copy.damaged else "suspect" if copy.suspicion else "a base of the journal"
    return f"{flaw}, so not counted; it keeps its place as {why}"


def _former(ours: Sequence[Copy], line: Lineage | None) -> dict[str, History | None]:
    """The names of those that are not of the present history, each with its own if that is known."""
    if line is None:
        return {}
    histories = {(c.store, c.name): h for h in (*line.earlier, *line.others) for c in h.copies}
    return {
        copy.name: histories.get((copy.store, copy.name))
        for copy in ours
        # Copies that name no etcd, as k3s's own, go by their time.
        if (copy.store, copy.name) in histories
        or (not _names_etcd(copy) and line.earlier and copy.created < line.current.began)
    }


def _expired(
    ours: Sequence[Copy],
    former: Mapping[str, History | None],
    line: Lineage | None,
    policy: Policy,
    now: datetime,
    nodes: Mapping[str, str],
) -> set[str]:
    """The local copies from before a restore that is long past."""
    if line is None or line.lost or not any(_counts(copy) for copy in ours if copy.name not in former):
        return set()
    # The days count from the restore, and not from a wipe before it.
    same = [h for h in (*line.earlier, line.current) if h.uid and h.uid == line.current.uid]
    over = [old for old, new in itertools.pairwise(same) if now - new.began > FORMER_LOCAL_LIFETIME]
    # A clock that jumps back looks like a restore, and must not cost what the tiers would have kept.
    mine = (
        c
        for c in ours
        if c.quorum and not _is_base(c) and former.get(c.name, line.current) in (*over, line.current)
    )
    rounds = _rounds(mine, nodes)
    tiers = _in_tiers(rounds, policy, [any(map(_counts, round_)) for round_ in rounds]) if over else {}
    spared = {copy.name for index in tiers for copy in rounds[index]}
    return {c.name for c in ours if c.store == "local" and former.get(c.name) in over} - spared


def _newest_without_quorum(copies: Sequence[Copy], nodes: Mapping[str, str]) -> Iterable[Copy]:
    """Neither a base nor a copy with a verdict against it takes the place of another."""
    return {
        (nodes[copy.name], _is_base(copy), copy.damaged or copy.suspicion is not None): copy
        for copy in copies
        if not copy.quorum
    }.values()


def _newest_bases(bases: Sequence[Copy], current: Sequence[Copy], nodes: Mapping[str, str]) -> Iterator[Copy]:
    """The bases that no good round or base follows."""
    newest = max((copy.created for copy in current if copy.trusted), default=None)
    for round_ in _rounds(bases, nodes):
        if newest is None or round_[-1].created >= newest:
            yield from round_


def _rounds(copies: Iterable[Copy], nodes: Mapping[str, str]) -> list[list[Copy]]:
    """Newest first. k3s's copies name no round, so theirs end when a node repeats or a minute has passed."""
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


def _newest_drilled(rounds: Sequence[Sequence[Copy]]) -> Iterator[Copy]:
    """For each depth, the newest good round that passed it, and later ones that passed but are not good."""
    for index in range(len(DEPTHS)):
        depths = set(DEPTHS[index:])
        for round_ in rounds:
            drills = [(copy, copy.drill) for copy in round_ if copy.drill]
            if any(depths & {drill.proven, drill.once_proven} for _, drill in drills):
                yield from round_
            if any(_counts(copy) and drill.proven in depths for copy, drill in drills):
                break


def _rounds_to_keep(
    rounds: Sequence[Sequence[Copy]], policy: Policy, counted: Sequence[bool] | None = None
) -> dict[int, str]:
    """A round that is not `counted` stays where it would have, and displaces no other."""
    if policy.rounds < 1:
        return {}
    counted = [True] * len(rounds) if counted is None else counted
    reasons = _in_tiers(rounds, policy, counted)
    for index, newer in enumerate(itertools.accumulate(counted[:-1], initial=0)):
        if rounds and newer < policy.rounds:
            reasons[index] = f"round {newer + 1} of the newest {policy.rounds}"
    return reasons


def _in_tiers(rounds: Sequence[Sequence[Copy]], policy: Policy, counted: Sequence[bool]) -> dict[int, str]:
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


def _warnings(rounds: Sequence[Sequence[Copy]], ahead: Sequence[Copy], clones: set[str]) -> list[str]:
    warnings = []
    if ahead:
        warnings.append(
            f"{_count(len(ahead), 'snapshot')} dated in the future, such as {ahead[-1].name}, will never be "
            "pruned before that time; fix that node's clock, then delete them"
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


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
