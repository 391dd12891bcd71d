"""What a round needs from the gate of `save --verify --hold`, and the rule by which it passes. No I/O.

Drills and holds are beyond this package, so `app/gate_wiring.py` does that work.
"""

from collections.abc import Awaitable, Callable, Collection
from contextlib import AbstractAsyncContextManager
from datetime import datetime, timedelta
from typing import Protocol

from coordinator.backup.models import Round
from coordinator.config.repositories import StoreName

HoldName = Callable[[str], Awaitable[None]]


class Gatekeeper(Protocol):
    """Proves and holds the copies of a round that asks for it."""

    def holding_ahead(self, store: StoreName, duration: timedelta) -> AbstractAsyncContextManager[HoldName]:
        """Give a function that holds a name in the store before a copy appears under it, and never raises.

        The last name stays held if the block succeeds. All other holds are taken back.
        """

    async def run(self, round_: Round, made_here: Collection[str], *, fan_out: bool) -> None:
        """Do what `round_.gate` asks, and put the results into the round.

        `made_here` are the nodes whose local copy is on this instance's disk.
        """


def why_closed(round_: Round, now: datetime) -> list[str]:
    """Return why a round whose copies were drilled and held does not pass its gate. Empty if it passes."""
    assert round_.gate
    if not round_.protects:
        lacking = sorted({c.store for c in round_.snapshots if c.required} - round_.protected_stores)
        where = f" in {' or '.join(lacking)}" if lacking else ""
        return [f"no good copy was saved{where}; one that is suspect or lacks quorum does not count"]
    needed = [copy for copy in round_.snapshots if copy.good and copy.required]
    reasons = []
    if round_.gate.verify:
        drills = [(copy, copy.drill) for copy in needed if copy.drill]
        reasons += [
            f"the drill of {copy.location} was {drill.result} at depth {drill.depth}: {drill.detail}"
            for copy, drill in drills
            if drill.result != "good"
        ]
        if not reasons and not any(drill.proves for _, drill in drills):
            details = dict.fromkeys(drill.detail for _, drill in drills if drill.detail)
            reasons.append("; ".join(["no copy was opened and checked, so none is proven", *details]))
    if round_.gate.hold:
        reasons += [
            f"the hold of {copy.location} has ended already; ask for a longer one"
            if copy.held_until
            else f"{copy.location} is not held"
            for copy in needed
            if not (copy.held_until and copy.held_until > now)
        ]
    return reasons
