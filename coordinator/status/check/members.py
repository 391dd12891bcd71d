"""Checks that the datastore can be saved. Of etcd's members, also their agreement, alarms and quota."""

import asyncio
from collections.abc import Iterable

from coordinator.backup.members.comparison import dissents
from coordinator.backup.members.database import database_problem
from coordinator.backup.members.monitor import DissentRecord
from coordinator.backup.members.problems import (
    MemberProblem,
    alarm_problems,
    data_problems,
    omission_problems,
    quota_problems,
)
from coordinator.backup.members.roster import Roster
from coordinator.backup.members.server_datastore import missing_datastore
from coordinator.backup.members.survey import MemberSurveyor, PeerMembers
from coordinator.config.settings import Settings
from coordinator.core.errors import CoordinatorError
from coordinator.core.readable import readable_size
from coordinator.datastores.etcd.cluster import SnapshotSource
from coordinator.datastores.etcd.members import Membership
from coordinator.datastores.live import Datastore
from coordinator.status.check.findings import CHECK_TIMEOUT_SECONDS, Finding, Subject

ETCD, SQLITE = Subject("etcd"), Subject("sqlite")


async def check_database(
    settings: Settings, datastore: Datastore, roster: Roster
) -> tuple[list[Finding], list[SnapshotSource]]:
    """Check a datastore that is one file, as `check_members` checks one that has members."""
    if problem := database_problem(settings, roster):
        return [SQLITE.failed("database", problem.text, problem.remedy)], []
    assert isinstance(roster.membership, Membership)
    try:
        source = await datastore.prepare(roster.membership.members[0], roster.membership)
    except CoordinatorError as error:
        return [SQLITE.error("database", error, "check that file and its disk")], []
    detail = f"{source.url} can be read, {readable_size(source.size)}, revision {source.revision}"
    return [SQLITE.ok("database", detail)], [source]


async def check_members(
    settings: Settings, etcd: Datastore, roster: Roster, peers: PeerMembers | None = None
) -> tuple[list[Finding], list[SnapshotSource]]:
    """Check each member that this instance saves. Also return those of them that answered.

    With `peers`, which reaches the members on other nodes, also compare the members and read their alarms
    and quota.
    """
    membership, per_node = roster.membership, settings.scope == "node"
    if per_node and roster.own is None:
        nodes = roster.facts.etcd_nodes
        if roster.learning or isinstance(membership, Membership) or (nodes and settings.node not in nodes):
            detail = f"{settings.node} has no voting member, so this instance saves nothing"
            remedy = "if etcd runs here, set node-name to its node's name"
            return [ETCD.warning("members", detail, remedy)], []
    if roster.error and (missing := await missing_datastore(settings)):
        return [Subject(settings.distribution).failed("datastore", missing.text, missing.remedy)], []
    if not isinstance(membership, Membership):
        return [ETCD.error("members", membership, "check etcd-endpoints")], []
    sources: list[SnapshotSource] = []

    async def check(node: str) -> Finding:
        name = f"member {node}"
        try:
            source = await etcd.prepare(roster.members[node], membership)
        except CoordinatorError as error:
            return ETCD.error(name, error, "check that it runs")
        sources.append(source)
        if not source.quorum:
            detail = f"{source.url} answers, but has no quorum, so its snapshots may lack recent writes"
            remedy = "bring back a majority of the members, and the network between them"
            return ETCD.failed(name, detail, remedy)
        return ETCD.ok(name, f"{source.url}, etcd {source.version}, {readable_size(source.size)}, has quorum")

    # With scope node, each instance reaches only its own member.
    findings, data = await asyncio.gather(
        asyncio.gather(*(check(n) for n in roster.members if not per_node or n == roster.own)),
        _check_data(settings, etcd, peers, roster),
    )
    unsaved = [member for member in membership.members if member not in membership.voters]
    why = "a learner, or not yet started, so it is not saved"
    skipped = (ETCD.skipped(f"member {m.name or f'{m.id:x}'}", why) for m in unsaved)
    return [*findings, *skipped, *data], sources


async def _check_data(
    settings: Settings, datastore: Datastore, peers: PeerMembers | None, roster: Roster
) -> list[Finding]:
    """Compare the members, and read etcd's alarms and quota."""
    if peers is None:
        return []
    surveyor, record = MemberSurveyor(settings, datastore, peers), DissentRecord(settings.state_directory)
    survey, _ = await asyncio.gather(surveyor.survey(roster, CHECK_TIMEOUT_SECONDS), record.load())
    if not survey.answering:
        return [ETCD.skipped(check, "no member answers") for check in ("comparison", "alarms", "quota")]
    comparison = await surveyor.compare(roster, survey)
    disagreements = [
        *data_problems(dissents(survey, comparison, record.dissenting)),
        *omission_problems(comparison),
    ]
    if len(survey.ids) == 1:
        agreed = ETCD.skipped("comparison", "there is only one member")
    else:
        agreed = ETCD.ok("comparison", comparison.summary)
    fullest = max(survey.answering.values(), key=lambda state: state.quota and state.size / state.quota)
    room = (
        f"{readable_size(fullest.size)} of {readable_size(fullest.quota)} used"
        if fullest.quota
        else "none is set"
    )
    return [
        *_findings(disagreements, otherwise=agreed),
        *_findings(alarm_problems(survey), otherwise=ETCD.ok("alarms", "none is raised")),
        *_findings(quota_problems(survey), otherwise=ETCD.ok("quota", room)),
    ]


def _findings(problems: Iterable[MemberProblem], otherwise: Finding) -> list[Finding]:
    """Turn each problem into a warning or a failure. If there are no problems, return only `otherwise`.

    `otherwise` is the check's finding for when all is well, and also gives the others their check name.
    """
    return [
        (ETCD.warning if problem.warning else ETCD.failed)(otherwise.check, problem.text, problem.remedy)
        for problem in problems
    ] or [otherwise]
