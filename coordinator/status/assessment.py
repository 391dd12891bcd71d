"""Builds the status document from the evidence, with no I/O. The verdict's rules are in `verdict`."""

from dataclasses import dataclass
from datetime import datetime

from coordinator.config.repositories import StoreName, is_shared
from coordinator.repository.sidecars import Trigger
from coordinator.status import rebuild, restore_commands, store_rules, verdict
from coordinator.status.evidence import Evidence
from coordinator.status.models import CopyStatus, FailureStatus, RoundStatus, SizePoint, Status, StoreStatus

MAX_ROUNDS = 20
MAX_FAILURES = 20
MAX_SIZES = 400
MAX_RESTORE_POINTS = 200


@dataclass(frozen=True)
class RoundRange:
    """Which rounds the status lists: the newest `count` of those that started before `before`."""

    before: datetime | None = None
    count: int = MAX_ROUNDS

    def of(self, rounds: list[RoundStatus]) -> tuple[list[RoundStatus], int]:
        """Return the wanted ones of `rounds`, which has the newest first, and the number of older ones.

        Rounds of one second stay together, so that the range before the last one's time misses none.
        """
        rounds = [round_ for round_ in rounds if self.before is None or round_.started < self.before]
        newest = rounds[: self.count]
        wanted = [round_ for round_ in rounds if round_.started >= newest[-1].started]
        return wanted, len(rounds) - len(wanted)


LATEST_ROUNDS = RoundRange()


def assess(evidence: Evidence, shown: RoundRange = LATEST_ROUNDS) -> Status:
    """Compute the whole status. Its reasons have the problems first."""
    failures = _failures(evidence)
    reasons = [*verdict.reasons(evidence, failures), *evidence.reported]
    reasons.sort(key=lambda reason: reason.level != "problem")
    schedule, drill_schedule = evidence.schedule, evidence.drill_schedule
    proofs = [drill.proven_time for drill in evidence.full_drills if drill.proven_time]
    lost = evidence.lineage.lost if evidence.lineage else None
    stores = [_store(evidence, store, failures) for store in evidence.stores]
    rounds, older_rounds = shown.of(_rounds(evidence, failures))
    return Status(
        verdict=verdict.verdict(evidence, reasons),
        reasons=reasons,
        time=evidence.now,
        node=evidence.node,
        scope=evidence.scope,
        datastore=evidence.datastore,
        serving=evidence.serving,
        emptied_after=lost.last_copy.name if lost else None,
        nodes=sorted(evidence.cluster.nodes),
        newest_good=max(evidence.newest_good.values(), default=None),
        last_good_drill=max(proofs, default=None),
        not_booted=evidence.not_booted,
        schedule=schedule.text if schedule else None,
        next_run=schedule.next_after(evidence.now) if schedule and evidence.serving else None,
        next_drill=drill_schedule.next_after(evidence.now) if drill_schedule and evidence.serving else None,
        running_rounds=evidence.running_rounds,
        pending_uploads=evidence.pending_uploads,
        stores=stores,
        rebuild=rebuild.best_of([store.rebuild for store in stores if store.rebuild]),
        journal=evidence.journal,
        rounds=rounds,
        older_rounds=older_rounds,
        failures=failures[:MAX_FAILURES],
        sizes=_sizes(evidence),
    )


def _store(evidence: Evidence, store: StoreName, failures: list[FailureStatus]) -> StoreStatus:
    copies, facts = evidence.own_in(store), evidence.about(store)
    drills = [own.copy.drill for own in copies if own.copy.drill]
    # While the datastore is down every copy is unchecked, and that is when one is needed.
    restorable = {own.origin.round: own.copy.created for own in copies if own.state in ("good", "unchecked")}
    return StoreStatus(
        store=store,
        error=evidence.unlisted.get(store),
        copies=len(copies),
        size=sum(own.copy.size for own in copies),
        newest_good=max((own.copy.created for own in copies if own.state == "good"), default=None),
        state=store_rules.state(evidence, store, failures),
        required=facts.required,
        location=facts.location,
        append_only=facts.append_only,
        damaged=sum(own.state == "damaged" for own in copies),
        pending_uploads=facts.pending_uploads,
        last_drill=max(drills, key=lambda drill: drill.time, default=None),
        journal=facts.journal,
        encryption=facts.encryption,
        protection=facts.protection,
        older_versions=facts.older_versions,
        rebuild=rebuild.judge(evidence, store).document if is_shared(store) else None,
        restorable_rounds=len(restorable),
        restore_points=_thinned(sorted(restorable.values())),
    )


def _thinned(times: list[datetime]) -> list[datetime]:
    """Keep the first of the sorted times, and the last in each of `MAX_RESTORE_POINTS` equal periods."""
    if len(times) <= MAX_RESTORE_POINTS:
        return times
    period = (times[-1] - times[0]) / MAX_RESTORE_POINTS
    last_in_period = {(time - times[0]) // period if period else 0: time for time in times}
    return sorted({times[0], *last_in_period.values()})


def _failures(evidence: Evidence) -> list[FailureStatus]:
    """List the failed saves in the round log, newest first.

    A failure is marked `resolved` if that node has since got a good copy into that store, or if the missing
    copy was uploaded late.
    """
    # A late upload resolves the failure of its own round.
    stored = {(own.origin.round, own.origin.node, own.copy.store) for own in evidence.own}
    saved_later: set[tuple[str, StoreName]] = set()
    failures = []
    # Times are whole seconds, so within one second the round log gives the order.
    for round_ in sorted(evidence.history, key=lambda round_: round_.started)[::-1]:
        for result in round_.snapshots:
            key = result.node, result.store
            if result.error:
                has_newer = evidence.newest_good.get(key, result.created) > result.created
                failure = FailureStatus(
                    round=round_.id,
                    node=result.node,
                    store=result.store,
                    time=round_.started,
                    cause=result.error,
                    resolved=has_newer or key in saved_later or (round_.id, *key) in stored,
                )
                failures.append(failure)
            elif result.quorum and round_.started <= evidence.now:
                saved_later.add(key)
    return failures


def _rounds(evidence: Evidence, failures: list[FailureStatus]) -> list[RoundStatus]:
    """List all rounds, newest first, with their stored copies and failed saves, but no pruned copies."""
    rounds: dict[str, RoundStatus] = {}

    def copies_of(id_: str, trigger: Trigger, prefix: str, started: datetime) -> list[CopyStatus]:
        if id_ not in rounds:
            rounds[id_] = RoundStatus(id=id_, trigger=trigger, prefix=prefix, started=started, copies=[])
        return rounds[id_].copies

    for own in evidence.own:
        copy, origin = own.copy, own.origin
        stored = CopyStatus(
            name=copy.name,
            node=origin.node,
            store=copy.store,
            state=own.state,
            created=copy.created,
            size=copy.size,
            drill=copy.drill,
            hold=copy.hold,
            flaw=copy.flaw,
            location=copy.location,
            restore_command=restore_commands.for_copy(copy),
        )
        copies_of(origin.round, origin.trigger, origin.prefix, copy.created).append(stored)
    triggers = {round_.id: round_.trigger for round_ in evidence.history}
    for failure in failures:
        node, store, time, cause = failure.node, failure.store, failure.time, failure.cause
        copies = copies_of(failure.round, triggers[failure.round], "", time)
        if not any((copy.node, copy.store) == (node, store) for copy in copies):
            failed = CopyStatus(name="", node=node, store=store, state="failed", created=time, error=cause)
            copies.append(failed)
    return sorted(rounds.values(), key=lambda round_: round_.started, reverse=True)


def _sizes(evidence: Evidence) -> list[SizePoint]:
    """List each round's largest copy by store. The round log adds rounds that have been pruned."""
    seen = [(own.origin.round, own.copy.store, own.copy.created, own.copy.size) for own in evidence.own]
    seen += [
        (round_.id, result.store, result.created, result.size)
        for round_ in evidence.history
        for result in round_.snapshots
        if not result.error
    ]
    largest: dict[tuple[str, StoreName], tuple[int, datetime]] = {}
    for round_id, store, time, size in seen:
        largest[round_id, store] = max((size, time), largest.get((round_id, store), (size, time)))
    points = sorted((time, store, size) for (_, store), (size, time) in largest.items())
    return [SizePoint(time=time, store=store, size=size) for time, store, size in points[-MAX_SIZES:]]
