"""Turns the status into an observation, holds back changes that may pass, and says when to look again."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from coordinator.core.cron import Schedule
from coordinator.core.timeouts import Timeouts
from coordinator.status.evidence import GRACE, UNSCHEDULED_LIFETIME
from coordinator.status.models import Status
from coordinator.status.notifications.failures import ALL_STORES, store_topic
from coordinator.status.notifications.models import Failure, Observation
from coordinator.status.verdict import NOTHING_RUNS

_LONGEST_HOLD = timedelta(minutes=5)  # For a running round or upload, which may still undo a change.
_MAX_ITEMS = 10  # Of each list, so that a peer's report stays small.
_MAX_TEXT = 600


def observe(status: Status, failures: Sequence[Failure]) -> Observation:
    """Return what is wrong now. That no service runs is left out, since it is normal for a save from cron."""
    problems = [one for one in status.reasons if one.level == "problem" and one.text != NOTHING_RUNS]
    states = {store.store: store.state for store in status.stores if store.required}
    faulty = {store for store, state in states.items() if state != "ok"}
    expected = [store_topic(store) for store, state in states.items() if state == "unreachable"]
    if len(expected) == len(states) or not status.nodes:
        expected.append(ALL_STORES)
    of_each_topic = list({failure.topic: failure for failure in failures}.values())
    shown = [*of_each_topic, *(one for one in failures if one not in of_each_topic)][:_MAX_ITEMS]
    return Observation(
        verdict="protected" if status.verdict == "at-risk" and not problems else status.verdict,
        problems=[one.model_copy(update={"text": one.text[:_MAX_TEXT]}) for one in problems[:_MAX_ITEMS]],
        failures=[
            one.model_copy(update={"text": one.text[:_MAX_TEXT], "cause": one.cause[: _MAX_TEXT // 2]})
            for one in shown
        ],
        expected=expected,
        explained=bool(faulty) and faulty <= {failure.store for failure in failures},
    )


def overdue_at(schedule: Schedule | None, saved: datetime) -> datetime:
    """Return when a copy from that time becomes overdue."""
    return schedule.next_after(saved) + GRACE if schedule else saved + UNSCHEDULED_LIFETIME


def awaits_first_round(status: Status) -> bool:
    """Tell whether the stores lack only the copies that a new installation has not saved yet."""
    lacking = {"empty", "new", "stale"} if status.verdict == "at-risk" else {"empty", "new"}
    states = {store.state for store in status.stores if store.required} - {"ok"}
    return bool(states) and states <= lacking and not status.emptied_after


class Observer:
    """Holds a service's observation, and changes it only when the change is worth telling.

    A new failure, and full health, count at once. Any other change must last, since the status has problems
    for a moment whenever a service starts, a store is slow, or uploads catch up.
    """

    def __init__(self, schedule: Schedule | None, idle_seconds: float, timeouts: Timeouts) -> None:
        self.current: Observation | None = None
        self._schedule, self._idle_seconds, self._timeouts = schedule, idle_seconds, timeouts
        self._changing_since: datetime | None = None
        self._changed: datetime | None = None

    def update(self, seen: Observation, status: Status, now: datetime, told: frozenset[str]) -> float:
        """Take in a new observation, and return the seconds until the next is due.

        `told` are the topics that were announced, which are not new after a restart.
        """
        current, confirm = self.current, self._timeouts.notify_confirm
        known = current.topics if current else told
        if not current or seen.summary != current.summary:
            if not (seen.healthy or seen.topics - known):
                since = self._changing_since = min(self._changing_since or now, now)
                catching_up = status.running_rounds or (status.pending_uploads and known - seen.topics)
                if (now - since).total_seconds() < confirm or (catching_up and now - since < _LONGEST_HOLD):
                    return confirm / 3
            self._changed = now
        self.current, self._changing_since = seen, None
        pauses = [self._idle_seconds]
        if not seen.healthy:  # Healing is likeliest soon after the fault, so the pauses double.
            pauses.append(max(confirm / 6, (now - (self._changed or now)).total_seconds()))
        saved = [store.newest_good for store in status.stores if store.newest_good]
        pauses += [(overdue_at(self._schedule, time) - now).total_seconds() + 1 for time in saved]
        return min(pause for pause in pauses if pause > 0)
