"""Describes what is wrong with etcd's members, with a remedy each, for the status and `check`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from coordinator.backup.members.comparison import Comparison, Dissent, listed
from coordinator.core.models import Reason
from coordinator.datastores.etcd.members import Survey

QUOTA_WARNING = 0.8


@dataclass(frozen=True)
class MemberProblem:
    """One thing that is wrong with the members, and its remedy. Both are clauses, not sentences."""

    text: str
    remedy: str
    warning: bool = False  # It does not yet stand in the way of a backup or a restore.

    @property
    def reason(self) -> Reason:
        level = "note" if self.warning else "problem"
        return Reason(level=level, text=sentence(self.text), remedy=sentence(self.remedy))


def availability_problems(survey: Survey) -> Iterator[MemberProblem]:
    """Report the members that do not answer, cannot be asked, or have no quorum."""
    states = {node: state for node, state in survey.states.items() if not state.paused}
    for node in survey.states.keys() - states.keys():
        yield MemberProblem(
            f"the etcd member on {node} is being defragmented, and answers no request meanwhile",
            "wait for that to end",
            warning=True,
        )
    silent = {node: state.error for node, state in states.items() if state.error is not None}
    if len(silent) == len(survey.ids) > 1:
        yield MemberProblem(
            f"no etcd member answers now, so nothing can be saved ({'; '.join(silent.values())})",
            f"check that etcd runs on {listed(silent)}, then run 'coordinator check'",
        )
    else:
        for node, error in silent.items():
            yield MemberProblem(
                f"the etcd member on {node} does not answer now ({error})",
                f"check that etcd runs on {node}, then run 'coordinator check'",
            )
    for node, why in survey.unasked.items():
        if node in survey.unreachable:
            yield MemberProblem(
                f"the member on {node} cannot be saved or watched from here now ({why})",
                f"check that {node} is up and that its coordinator runs, then run 'coordinator check'",
            )
        else:
            yield MemberProblem(
                f"the member on {node} is not watched or compared from here ({why})",
                f"check that this version of the coordinator runs on {node}",
                warning=True,
            )
    if cut_off := [node for node, state in states.items() if node not in silent and not state.quorum]:
        yield MemberProblem(
            f"etcd has no quorum on {listed(cut_off)}, so a snapshot from there may lack recent writes",
            f"bring back at least {len(survey.ids) // 2 + 1} of the {len(survey.ids)} members, "
            "and the network between them",
        )


def data_problems(dissenting: Mapping[str, Dissent]) -> Iterator[MemberProblem]:
    """Report the members whose data differs from the others'."""
    for reason, remedy in dict.fromkeys((d.reason, d.remedy) for d in dissenting.values()):
        yield MemberProblem(f"copies are suspect, because {reason}", remedy)


def omission_problems(comparison: Comparison) -> Iterator[MemberProblem]:
    """Warn if a comparison left members out."""
    if comparison.left_out:
        yield MemberProblem(
            f"not every member's data was checked ({comparison.omissions})",
            "run 'coordinator check' to compare them again",
            warning=True,
        )


def alarm_problems(survey: Survey) -> Iterator[MemberProblem]:
    """Report etcd's CORRUPT and NOSPACE alarms."""
    if named := survey.alarmed("CORRUPT"):
        unknown = named - {*survey.ids.values(), *survey.learner_ids}
        whom = (
            "no known member, so unless one is outvoted, every member's"
            if unknown
            else f"{_named(survey, named)}, whose"
        )
        yield MemberProblem(
            f"etcd's CORRUPT alarm is raised and names {whom} copies are suspect",
            f"replace the corrupt member if '{_etcdctl(survey)} endpoint hashkv' still shows one, "
            f"run '{_etcdctl(survey)} alarm disarm', then run 'coordinator save'",
        )
    if named := survey.alarmed("NOSPACE"):
        yield MemberProblem(
            f"etcd's NOSPACE alarm is raised for {_named(survey, named)}, so the cluster refuses writes",
            "run 'coordinator defrag', which clears the alarm once there is room; or raise etcd's "
            f"quota-backend-bytes, then run '{_etcdctl(survey)} alarm disarm'",
        )


def quota_problems(survey: Survey) -> Iterator[MemberProblem]:
    """Warn of databases that are close to etcd's size quota."""
    for node, state in survey.answering.items():
        if state.quota and state.size >= QUOTA_WARNING * state.quota:
            assumed = " (assumed, since etcd does not report it; set it in etcd-arg)"
            yield MemberProblem(
                f"the database on {node} takes {state.size / state.quota:.0%} of etcd's quota "
                f"of {state.quota} bytes{assumed if state.quota_assumed else ''}",
                "run 'coordinator defrag', or raise etcd's quota-backend-bytes",
                warning=True,
            )


def _named(survey: Survey, ids: set[str]) -> str:
    nodes = survey.nodes_of(ids)
    return f"the member on {listed(nodes)}" if nodes else f"member {listed(sorted(ids))}"


def _etcdctl(survey: Survey) -> str:
    return f"etcdctl --endpoints={','.join(state.url for state in survey.answering.values())}"


def sentence(clause: str) -> str:
    """Return a clause as a sentence. A name that is written in lower case stays so."""
    return f"{clause if clause.startswith(('etcd', 'k3s', 'rke2')) else clause[0].upper() + clause[1:]}."
