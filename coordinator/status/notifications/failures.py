"""Keeps the list of the failed saves, drills, gates and defrags that nothing has made up for yet."""

from collections.abc import Callable

from coordinator.backup.models import CopyResult, Round
from coordinator.config.repositories import where
from coordinator.defrag.models import Defrag
from coordinator.drills.models import EndedDrill
from coordinator.status.models import Status
from coordinator.status.notifications.models import Failure, State

ALL_STORES = "save"  # The topic of a save that left no copy anywhere, as when its member is down.
DRILL = "drill"
GATE = "gate"
DEFRAG = "defrag"

_DOUBTFUL = "save-doubtful"
_REMEMBERED_COPIES = 200
_CHECK = "Run 'coordinator check', fix the cause, then run 'coordinator save'."


def store_topic(store: str) -> str:
    """Return the topic of the saves that fail in this store alone."""
    return f"save:{store}"


class OpenFailures:
    """Maintains `state.failures`, which has at most one entry for each source, node and store."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._unseen: dict[tuple[str, str, str], Failure] = {}

    def take(self) -> list[Failure]:
        """Return the open failures, and once also those that came and went since the last call."""
        unseen, self._unseen = self._unseen, {}
        return list((unseen | {_key(failure): failure for failure in self._state.failures}).values())

    def after_round(self, round_: Round) -> None:
        saved = {copy.node for copy in round_.snapshots if not copy.error}
        for copy in round_.counted:
            if not copy.good:
                self._open(_failed_save(round_, copy, anywhere=copy.node not in saved))
        good = {(copy.node, copy.store) for copy in round_.snapshots if copy.good}
        self._close(
            lambda one: (
                one.source in ("save", "damage")
                and (one.node, one.store) in good
                and one.round != round_.id  # `save --verify` drills before its round ends.
                and one.created <= max(copy.created for copy in round_.snapshots)
            )
        )

        self._close(lambda one: one.source == "gate")
        if round_.gate_failed and not self._explains_gate(round_):
            self._open(_failed_gate(round_))

    def after_defrag(self, run: Defrag, *, led: bool = True) -> None:
        """Whoever starts a run sees it fail, so only a scheduled one is news, from the instance that led."""
        if run.status != "failed":
            self._close(lambda one: one.source == "defrag")
        elif led and run.trigger == "scheduled":
            self._open(_failed_defrag(run))

    def after_drill(self, ended: EndedDrill) -> None:
        copy, known = ended.copy, self._state.bad_copies
        label = f"{ended.store}/{copy.name}/" if copy else ""
        if ended.drill.result != "good":
            if copy:  # Drills come back to a bad copy, which is no news then.
                if label + ended.drill.result in known:
                    return
                known[:] = [*known, label + ended.drill.result][-_REMEMBERED_COPIES:]
            self._open(_failed_drill(ended))
        elif copy:
            known[:] = [one for one in known if not one.startswith(label)]
            # After a bad copy, a drill goes on to older ones. That those pass heals nothing.
            self._close(
                lambda one: (
                    one.source in ("damage", "drill")
                    and one.store == ended.store
                    and (one.created < copy.created or f" {copy.name} " in one.text)
                )
            )
        else:
            self._close(lambda one: one.source == "journal" and one.store == ended.store)

    def after_status(
        self, status: Status, *, drills_are_on: bool, journal_is_on: bool, defrag_is_on: bool
    ) -> None:
        """Close the failures that a late upload has made up for, and those that nothing ever could."""
        resolved = {(one.round, one.node, one.store) for one in status.failures if one.resolved}
        stores = {store.store: store.newest_good for store in status.stores}

        def is_over(one: Failure) -> bool:
            if one.source in ("gate", "defrag"):
                return one.source == "defrag" and not defrag_is_on
            if one.store not in stores:
                return True
            if one.source == "save":
                has_left = bool(status.nodes) and one.node not in status.nodes
                # A round that found no member at all fails under this node's own name.
                has_left = has_left and status.verdict == "protected"
                return has_left or (one.round, one.node, one.store) in resolved
            if one.source == "journal":
                return not (drills_are_on and journal_is_on)
            return not drills_are_on and (stores[one.store] or one.created) > one.created

        self._close(is_over)

    def leave_to(self, peers: set[str]) -> None:
        """Forget the failed saves of these peers' members, since each of them follows its own."""

        def is_theirs(one: Failure) -> bool:
            return one.source == "save" and one.node in peers

        self._close(is_theirs)
        self._unseen = {key: one for key, one in self._unseen.items() if not is_theirs(one)}

    def _explains_gate(self, round_: Round) -> bool:
        """Whether the gate failed for a save or a drill, here or on a peer, that is told by itself."""
        return (
            not round_.protects
            or any(copy.drill and copy.drill.result == "damaged" for copy in round_.snapshots)
            or any(one.topic == DRILL and one.round == round_.id for one in self._state.failures)
        )

    def _open(self, failure: Failure) -> None:
        self._close(lambda one: _key(one) == _key(failure))
        self._state.failures.append(failure)
        self._unseen[_key(failure)] = failure

    def _close(self, is_over: Callable[[Failure], bool]) -> None:
        self._state.failures = [one for one in self._state.failures if not is_over(one)]


def _key(failure: Failure) -> tuple[str, str, str]:
    return failure.source, failure.node, failure.store


def _failed_save(round_: Round, copy: CopyResult, *, anywhere: bool) -> Failure:
    if copy.error:
        topic, cause = ALL_STORES if anywhere else store_topic(copy.store), copy.error
        text = f"The save of {copy.node} left no copy{'' if anywhere else ' ' + where(copy.store)}: {cause}."
    else:
        topic, cause = _DOUBTFUL, copy.suspect or "its member had no quorum"
        text = f"The snapshot of {copy.node} does not count as a backup: {cause}."
    return Failure(
        topic=topic,
        source="save",
        node=copy.node,
        store=copy.store,
        round=round_.id,
        created=round_.started,
        cause=cause,
        text=text,
        remedy=_CHECK,
    )


def _failed_gate(round_: Round) -> Failure:
    cause = round_.gate.errors[0] if round_.gate and round_.gate.errors else ""
    return Failure(
        topic=GATE,
        source="gate",
        round=round_.id,
        created=round_.started,
        cause=cause,
        text=f"Round {round_.id} was saved, but did not pass its gate: {cause.rstrip('.')}.",
        remedy="Do not upgrade yet. Fix the cause, then repeat that 'coordinator save'.",
    )


def _failed_defrag(run: Defrag) -> Failure:
    remedy = run.remedy or "run 'coordinator defrag'"
    return Failure(
        topic=DEFRAG,
        source="defrag",
        created=run.started,
        cause=run.error,
        text=f"The scheduled defrag failed: {run.error}.",
        remedy=f"{remedy[0].upper()}{remedy[1:]}.",
    )


def _failed_drill(ended: EndedDrill) -> Failure:
    copy, drill, place = ended.copy, ended.drill, where(ended.store)
    subject, damaged = copy.name if copy else "the journal", drill.result == "damaged"
    text = (
        f"A drill found {subject} {place} damaged"
        if damaged
        else f"A drill could not check {subject} {place}"
    )
    if not copy:
        remedy = "Run 'coordinator save', then 'coordinator check', and read the service's log."
    elif damaged:
        remedy = "Run 'coordinator save', and check that store's hardware."
    else:
        remedy = f"Fix the cause, then run 'coordinator verify {copy.name} --store {ended.store}'."
    return Failure(
        topic=DRILL,
        source="journal" if not copy else "damage" if damaged else "drill",
        node=copy.origin.node if copy and copy.origin else "",
        store=ended.store,
        round=copy.origin.round if copy and copy.origin else "",
        created=copy.created if copy else drill.time,
        cause=drill.detail,
        text=f"{text}: {drill.detail.rstrip('.')}.",
        remedy=remedy,
    )
