"""The rules that turn the evidence into the verdict on "am I protected?", and into its reasons.

A reason is a problem, which rules out the verdict "protected", or a note, which does not. Each rule is a
generator of the text and the remedy of its reasons. To add one, write such a rule and list it in `reasons`.
The rules that judge one store are in `store_rules`.
"""

from collections.abc import Iterator, Sequence
from typing import Literal

from coordinator.backup.members.problems import sentence
from coordinator.config.repositories import title, where
from coordinator.core.models import Reason
from coordinator.core.times import format_time, format_time_ms
from coordinator.datastores.kinds import TRAITS
from coordinator.repository.histories import History
from coordinator.status import rebuild, store_rules
from coordinator.status.evidence import Evidence
from coordinator.status.models import FailureStatus, Protection

NOTHING_RUNS = "Nothing is running the schedule: no service holds state-dir, and api-url is not set."
START_SERVICE = "Start 'coordinator serve'. If it runs elsewhere, set api-url."

_BOOT_REMEDIES = {
    "program": "Install the programs that are named, then run 'coordinator verify latest' there.",
    "resources": "Give the coordinator more memory, or a drill-dir with more room, then run "
    "'coordinator verify latest' there.",
}

_Reasons = Iterator[tuple[str, str]]  # The text and the remedy of each.


def verdict(evidence: Evidence, reasons: Sequence[Reason]) -> Protection:
    """Return the answer to "am I protected?".

    If some good copy is not overdue, it is "protected", or "at-risk" if any of the `reasons` is a problem.
    Otherwise it is "unprotected", or "unknown" if such a copy may exist where this instance could not see or
    check it.
    """
    if evidence.is_foreign_datastore:
        return "unprotected"
    if any(time >= evidence.due for time in evidence.newest_good.values()):
        return "at-risk" if any(reason.level == "problem" for reason in reasons) else "protected"
    unchecked = any(own.state == "unchecked" and own.copy.created >= evidence.due for own in evidence.own)
    # With scope node and no member here, a peer's disk may hold what this instance cannot see.
    may_be_on_a_peer = evidence.scope == "node" and not evidence.own_member and not evidence.shared_stores
    unlisted = any(evidence.about(store).required for store in evidence.unlisted)
    return "unknown" if unlisted or unchecked or may_be_on_a_peer else "unprotected"


def reasons(evidence: Evidence, failures: Sequence[FailureStatus]) -> list[Reason]:
    """Return the problems and the notes that the evidence shows. `failures` has the newest first."""

    def at(level: Literal["problem", "note"], *rules: _Reasons) -> list[Reason]:
        return [Reason(level=level, text=text, remedy=remedy) for rule in rules for text, remedy in rule]

    return [
        *at("problem", _emptied(evidence), _no_service(evidence), _no_etcd(evidence)),
        *store_rules.reasons(evidence, failures),
        *at("problem", _other_uploads(evidence)),
        *at("note", _notes(evidence)),
    ]


def _emptied(evidence: Evidence) -> _Reasons:
    if evidence.lineage and (lost := evidence.lineage.lost):
        last = lost.last_copy
        assert last.origin
        yield (
            f"The cluster looks emptied: {evidence.traits.noun} no longer holds the data of the earlier "
            f"snapshots. The last round from before is {last.origin.round}, of {format_time(last.created)}, "
            f"with {last.name}.",
            f"To get the data back, run {_restore_command(evidence, lost)}. If the cluster "
            "was emptied on purpose, 'coordinator prune --former' removes the earlier snapshots.",
        )


def _restore_command(evidence: Evidence, lost: History) -> str:
    """Return the advice, with its `restore` command, for getting back the data of a cluster that was emptied.

    `lost` is the history from before the wipe. The command restores its last snapshot. If the journal has
    later changes, and they end before the wipe, a point-in-time restore is offered first.
    """
    assert evidence.lineage
    last, names = lost.last_copy, {copy.name for copy in lost.copies}
    plain = f"'coordinator restore {last.name} --to restored.db'"
    histories = *evidence.lineage.earlier, evidence.lineage.current
    emptied = min(history.began for history in histories if history.began > lost.began)
    for window in reversed(evidence.journal.windows if evidence.journal else []):
        if window.base in names and last.created < window.end < emptied:
            return (
                f"'coordinator restore --at-time {format_time_ms(window.end)} --to restored.db', which "
                f"includes the journal's later changes, or {plain} for that snapshot alone"
            )
    return plain


def _no_service(evidence: Evidence) -> _Reasons:
    if evidence.schedule and not evidence.serving:
        yield NOTHING_RUNS, START_SERVICE


def _no_etcd(evidence: Evidence) -> _Reasons:
    if not evidence.cluster.etcd_id:
        text = sentence(f"{evidence.traits.silent}, so no copy can be matched to this cluster")
        remedy = (
            f"Run 'coordinator check'. 'coordinator ls' and 'restore' work without {evidence.traits.noun}."
        )
        yield text, remedy


def _other_uploads(evidence: Evidence) -> _Reasons:
    """Yield the waiting uploads that no store accounts for, such as those to one that was turned off."""
    others = evidence.pending_uploads - sum(facts.pending_uploads for facts in evidence.facts.values())
    if others > 0:
        yield store_rules.waiting_uploads(" or ".join(map(title, evidence.shared_stores)) or "S3", others)


def _notes(evidence: Evidence) -> _Reasons:
    """Yield what is worth knowing but does not stand in the way of a restore."""
    for last in evidence.not_booted:
        text = f"The drill on {last.node} at {format_time(last.time)} could not boot a copy: {last.detail}."
        opt_out = "To accept drills that do not boot, set drill-depth to pages."
        yield text, f"{_BOOT_REMEDIES[last.cause]} {opt_out}"
    if not evidence.shared_stores:
        yield (
            "The copies are on local disk only, and would be lost with it.",
            "Set etcd-s3-bucket, or add to destinations.",
        )
    if not (evidence.schedule or evidence.serving):
        yield NOTHING_RUNS, START_SERVICE
    if not (evidence.schedule or evidence.schedule_is_unusable):  # An unusable one has its own reason.
        yield "The schedule is off. A copy counts for 24 hours.", "Set etcd-snapshot-schedule-cron."
    copies = [own.copy for own in evidence.own]
    # By store, since a local copy that passes says nothing of a remote copy that cannot be read.
    newest = {copy.store: copy.drill for copy in copies if copy.drill}
    inconclusive = {store: drill for store, drill in newest.items() if drill.result == "inconclusive"}
    for store, drill in inconclusive.items():
        text = f"The last drill was inconclusive {where(store)}: {drill.detail}"
        yield text, f"Run 'coordinator verify latest --store {store}'."
    depth = evidence.traits.full_depth
    if copies and (kind := copies[-1].datastore) != evidence.datastore:  # As after the loss of the host.
        text = f"The newest copy is of {TRAITS[kind].title}, which this machine is not seen to run."
        yield text, "'coordinator verify', 'restore' and 'recover' read it all the same."
    elif evidence.drill_schedule and not evidence.drills_boot and depth == "boot":
        text = "Drills check a copy's pages, but do not boot it, because drill-depth is pages."
        yield text, "Run 'coordinator verify latest --depth boot' now and then on a machine that has etcd."
    elif copies and not (evidence.full_drills or inconclusive or evidence.not_booted):
        text = f"No stored copy has been {'restored' if depth == 'boot' else 'fully checked'} in a drill yet."
        if sum(bool(copy.drill) for copy in evidence.copies) > sum(bool(copy.drill) for copy in copies):
            text += " Copies from before a restore, or of another cluster, do not count."
        yield text, f"Run 'coordinator verify latest --depth {depth}'."
    if others := len(evidence.copies) - len(evidence.own):
        moved = ", a change of datastore" * any(c.datastore != evidence.datastore for c in evidence.copies)
        yield (
            f"Copies that do not count, being from another cluster, from before a restore{moved} or a wipe, "
            f"or not made by the coordinator: {others}.",
            "'coordinator ls' shows them, and 'coordinator prune --former --dry-run' those that may go.",
        )
    if not evidence.kit.is_on:
        yield rebuild.KIT_IS_OFF, rebuild.TURN_KIT_ON
    if evidence.scope == "node" and evidence.traits.has_members:
        yield "With scope node, the other nodes' disks are not seen from here.", "Ask each instance."
