"""Lets a round prove and hold its copies before it ends, for `save --verify --hold`.

`backup/gate.py` has the rule by which the round then passes.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass, replace
from datetime import timedelta

import structlog

from coordinator.app.coordinator import Coordinator
from coordinator.backup.gate import HoldName
from coordinator.backup.models import CopyDrill, CopyResult, Gate, Round
from coordinator.config.repositories import StoreName
from coordinator.core.durations import parse_duration
from coordinator.core.errors import CoordinatorError, NotFoundError, describe
from coordinator.core.times import now
from coordinator.drills.choice import possible_depth
from coordinator.retention.holds import HoldWriter
from coordinator.retention.models import HoldRequest

log = structlog.get_logger()

# For a hold that the gate does not depend on: one ahead of its copy, or one in an optional store.
BRIEF_SECONDS = 10.0


def attach_gate(coordinator: Coordinator) -> None:
    """Let the coordinator's rounds ask for a drill and a hold."""
    coordinator.rounds.gatekeeper = _Gatekeeper(coordinator)


@dataclass(frozen=True)
class _Gatekeeper:
    """The `Gatekeeper` that uses the scheduled drills' checks, and retention's holds."""

    coordinator: Coordinator

    @contextlib.asynccontextmanager
    async def holding_ahead(self, store: StoreName, duration: timedelta) -> AsyncIterator[HoldName]:
        writer = HoldWriter(self.coordinator.storage.stores[store])
        names: list[str] = []

        async def hold(name: str) -> None:
            names.append(name)
            try:
                async with asyncio.timeout(BRIEF_SECONDS):
                    # The name may turn out to be another cluster's, whose hold must not get shorter.
                    await writer.write(name, duration, keep_longer=True)
            except (CoordinatorError, TimeoutError) as error:  # No reason to go without the copy.
                log.warning("a copy cannot be held ahead of its save", store=store, error=describe(error))

        try:
            yield hold
        except Exception:
            await writer.undo()
            raise
        await writer.undo(but=names[-1:])

    async def run(self, round_: Round, made_here: Collection[str], *, fan_out: bool) -> None:
        gate, stores = round_.gate, self.coordinator.storage.stores
        assert gate
        good = [copy for copy in round_.snapshots if copy.good]
        reachable = [
            copy
            for copy in good
            if copy.store in stores and (stores[copy.store].shared or copy.node in made_here)
        ]
        if gate.verify and round_.protects and not any(copy.drill for copy in good):  # A peer may have.
            await self._prove([copy for copy in reachable if copy.required], gate)
        # The holds come last, so that each copy is known to exist when the gate passes.
        if gate.hold:
            await asyncio.gather(*(self._hold(copy, gate.hold, gate) for copy in reachable))
            for copy in good:
                if fan_out and copy not in reachable and not (copy.held_until and copy.held_until > now()):
                    await self._hold_on_peer(copy, gate.hold, gate)
        append_only = [store.name for store in stores.values() if store.config.append_only]
        gate.warnings = list(dict.fromkeys(gate.warnings + _warnings(good, gate, append_only)))

    async def _prove(self, copies: list[CopyResult], gate: Gate) -> None:
        """Drill one copy in each remote store, and a local one if none of those could be proven."""
        from coordinator.app.background_jobs import build_drills  # Slow to import, and seldom needed.

        drills = replace(
            build_drills(self.coordinator),
            on_ended=lambda ended: self.coordinator.drill_ended(replace(ended, trigger="gate")),
        )
        stores, depth = self.coordinator.storage.stores, self.coordinator.settings.drill_depth
        first = {copy.store: copy for copy in reversed(copies)}
        for result in sorted(first.values(), key=lambda copy: not stores[copy.store].shared):
            store = stores[result.store]
            if not store.shared and any(copy.drill and copy.drill.proves for copy in copies):
                return
            try:
                copy = await store.stat(result.name)
                if not (outcome := copy and await drills.drill_copy(copy, possible_depth(copy, depth))):
                    raise NotFoundError("it was removed before it could be checked", "save with --hold")
                result.drill = CopyDrill(result=outcome.result, depth=outcome.depth, detail=outcome.detail)
                if outcome.stopped_by and result.drill.proves:
                    gate.warnings.append(f"{result.location} was not booted: {outcome.detail}")
            except CoordinatorError as error:
                result.drill = CopyDrill(result="inconclusive", depth="checksum", detail=str(error))

    async def _hold(self, result: CopyResult, duration: str, gate: Gate) -> None:
        """Hold a copy on this disk or in a remote store, and make sure that no removal has taken it."""
        store = self.coordinator.storage.stores[result.store]
        writer, result.held_until = HoldWriter(store), None
        try:
            async with asyncio.timeout(None if result.required else BRIEF_SECONDS):
                note = await writer.write(result.name, parse_duration(duration), keep_longer=True)
                if not ((copy := await store.stat(result.name)) and await writer.confirm([copy])):
                    raise NotFoundError("it has been removed")
            # Somebody may have held it until it is released, which is at least as long.
            result.held_until = note.until or now().replace(microsecond=0) + parse_duration(duration)
        except (CoordinatorError, TimeoutError) as error:
            _note_not_held(gate, result, describe(error))

    async def _hold_on_peer(self, result: CopyResult, duration: str, gate: Gate) -> None:
        """Hold a copy that its peer has not held by itself, as one of the released version does not."""
        until = now().replace(microsecond=0) + parse_duration(duration)
        try:
            report = await self.coordinator.retention.hold(result.name, HoldRequest(duration=duration))
        except CoordinatorError as error:
            reasons = [str(error)]
        else:
            its = [
                one for one in report.copies if (one.store, one.location) == (result.store, result.location)
            ]
            if any(one.action == "held" for one in its):
                result.held_until = until
                return
            reasons = [one.reason for one in its] or report.errors or ["its node does not have it"]
        _note_not_held(gate, result, "; ".join(reasons))


def _note_not_held(gate: Gate, result: CopyResult, reason: str) -> None:
    """Fail the gate for a copy in a required store, and warn of any other."""
    problems = gate.errors if result.required else gate.warnings
    problems.append(f"cannot hold {result.location}: {reason}")


def _warnings(good: list[CopyResult], gate: Gate, append_only: Collection[StoreName]) -> list[str]:
    """Say where the copies are less proven or less safe than a passed gate suggests."""
    found = [
        f"only the checksum of {copy.location} was checked: {copy.drill.detail}"
        for copy in good
        if copy.drill and copy.drill.result == "good" and not copy.drill.proves
    ]
    return found + [
        f"the {store} store is append-only, and no hold stops its lifecycle rules from removing a copy"
        for store in append_only
        if gate.hold and any(copy.store == store for copy in good)
    ]
