"""Decides from the members' hashes and etcd's alarms whose data is suspect."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from pydantic import BaseModel

from coordinator.datastores.etcd.members import MemberHash, Survey

ComparisonResult = Literal["agreed", "disagreed", "not-compared"]

_COMPACTED = "etcd compacted its history during the comparison"


@dataclass(frozen=True)
class Comparison:
    """The result of comparing the members' hashes at one revision."""

    revision: int = 0
    groups: tuple[tuple[str, ...], ...] = ()  # Nodes whose members hold the same data, the largest first.
    left_out: Mapping[str, str] = field(default_factory=dict)  # Why a node is in no group.
    retry: bool = False  # Whether a compaction left a node out, so that another try may include it.

    @property
    def compared(self) -> list[str]:
        return sorted(node for group in self.groups for node in group)

    @property
    def result(self) -> ComparisonResult:
        if len(self.groups) > 1:
            return "disagreed"
        return "agreed" if self.groups else "not-compared"

    @property
    def majority(self) -> tuple[str, ...]:
        """The group that holds more than half of the members that were compared, if there is one."""
        return self.groups[0] if self.groups and 2 * len(self.groups[0]) > len(self.compared) else ()

    @property
    def omissions(self) -> str:
        """A clause that says which nodes were not compared, and why."""
        nodes = defaultdict(list)
        for node, why in sorted(self.left_out.items()):
            nodes[why].append(node)
        return "; ".join(f"{listed(group)} not compared: {why}" for why, group in nodes.items())

    @property
    def summary(self) -> str:
        """One line that says who agreed with whom, and who was left out."""
        if self.result == "disagreed":
            found = f"{' against '.join(map(listed, self.groups))} at revision {self.revision}"
        else:
            found = f"{listed(self.compared)} agree at revision {self.revision}" if self.groups else ""
        return "; ".join(filter(None, [found, self.omissions]))


class Dissent(BaseModel):
    """Why a member's data is not trusted, and what to do. It applies until a later comparison clears it."""

    reason: str
    remedy: str


def listed(nodes: Iterable[str]) -> str:
    """Join names as in a sentence: "a, b and c"."""
    *others, last = nodes
    return f"{', '.join(others)} and {last}" if others else last


def compare(hashes: Mapping[str, MemberHash], survey: Survey, left_out: Mapping[str, str]) -> Comparison:
    """Group the members by the hash of their data at one revision. `hashes` is by node.

    Members with equal hashes always agree. A different hash counts as a disagreement only if the member has
    the compact revision and etcd minor version that most others have, since the hash depends on both.
    Otherwise the member is not compared. `left_out` says, by node, why members were not hashed at all, and is
    carried into the result.
    """
    hashed = {node: answer for node, answer in sorted(hashes.items()) if answer.result == "hashed"}
    minor = {node: ".".join(survey.states[node].version.split(".")[:2]) for node in hashes}
    basis = {node: (minor[node], answer.compact_revision) for node, answer in hashed.items()}
    common = Counter(basis.values()).most_common(1)[0][0] if basis else ("", 0)
    values = {answer.hash for node, answer in hashed.items() if basis[node] == common}
    groups = [tuple(node for node in hashed if hashed[node].hash == value) for value in values]
    if behind := tuple(sorted(node for node, answer in hashes.items() if answer.result == "behind")):
        groups.append(behind)
    grouped = {node for group in groups for node in group}
    omitted = {
        node: f"etcd {minor[node]} may hash differently from {common[0]}"
        if node in hashed and minor[node] != common[0]
        else _COMPACTED
        for node in hashes.keys() - grouped
    }
    retry = _COMPACTED in omitted.values()
    if len(grouped) < 2:
        groups, omitted = [], omitted | dict.fromkeys(grouped, "no other member could be compared with it")
    return Comparison(
        revision=max((answer.revision for answer in hashed.values()), default=0),
        groups=tuple(sorted(groups, key=lambda group: (-len(group), group))),
        left_out={**left_out, **omitted},
        retry=retry,
    )


def dissents(survey: Survey, comparison: Comparison, earlier: Mapping[str, Dissent]) -> dict[str, Dissent]:
    """Return the members whose data is not trusted after this comparison, by member id in hex.

    These are the compared members outside the majority, or all compared ones if there is no majority. Members
    in `earlier`, the previous result, stay in it until they are part of a majority again or leave the
    cluster. A cluster with a single member has none.
    """
    if len(survey.ids) == 1:  # The operator has chosen this member by removing the others.
        return {}
    majority = [survey.ids[node] for node in comparison.majority]
    # Members that were outvoted together cannot clear each other.
    cleared = majority if 2 * len(majority) > len(survey.ids) or set(majority) - earlier.keys() else []
    uncleared = {key: earlier[key] for key in survey.ids.values() if key in earlier and key not in cleared}
    if (
        not majority
        and sum(all(survey.ids[n] not in earlier for n in group) for group in comparison.groups) == 1
    ):
        return uncleared  # The others were outvoted before, so they cannot accuse that group now.
    return uncleared | {
        survey.ids[node]: _outvoted(node, survey, comparison) if majority else _split(survey, comparison)
        for node in comparison.compared
        if node not in comparison.majority
    }


def suspects(survey: Survey, comparison: Comparison, dissenting: Mapping[str, Dissent]) -> dict[str, str]:
    """Return the nodes whose copies are suspect, each with a reason that can follow "because".

    A node is suspect if its member is in `dissenting`, the result of `dissents`, or if etcd's CORRUPT alarm
    casts doubt on it.
    """
    reasons = {}
    named = survey.alarmed("CORRUPT")
    for node, member_id in survey.ids.items():
        if member_id in dissenting:
            reasons[node] = dissenting[member_id].reason
        elif member_id in named:
            reasons[node] = f"etcd's CORRUPT alarm names the member on {node}"
        elif comparison.result == "disagreed" and node in comparison.majority:
            continue  # The comparison has found the member that the alarm is about.
        elif named - {*survey.ids.values(), *survey.learner_ids}:
            reasons[node] = "etcd's CORRUPT alarm is raised and names no known member, so it concerns all"
        elif named and node not in comparison.majority:  # A corrupt leader names a healthy follower.
            reasons[node] = f"etcd's CORRUPT alarm is raised, and no other member confirms the data on {node}"
    return reasons


def _outvoted(node: str, survey: Survey, comparison: Comparison) -> Dissent:
    healthy = survey.states[comparison.majority[0]].url
    return Dissent(
        reason=f"the member on {node} disagrees with those on {listed(comparison.majority)} "
        f"about the data at revision {comparison.revision}",
        remedy=f"replace the member on {node}: run 'etcdctl --endpoints={healthy} member remove "
        f"{survey.ids[node]}', delete its data directory and let it join again, then run 'coordinator save'",
    )


def _split(survey: Survey, comparison: Comparison) -> Dissent:
    nodes = comparison.compared
    ids = ", ".join(f"{node} is {survey.ids[node]}" for node in nodes)
    endpoints = ",".join(survey.states[node].url for node in nodes)
    return Dissent(
        reason=f"the members on {listed(nodes)} disagree about the data at revision {comparison.revision} "
        f"with no majority, so {'neither' if len(nodes) == 2 else 'none'} is trusted over the other",
        remedy="first bring back any member that is down, since it may settle which is right; or else find "
        "that out with 'coordinator diff' on their copies; replace the other with "
        f"'etcdctl --endpoints={endpoints} member remove ID' ({ids}), then run 'coordinator save'",
    )
