"""Puts together the parts that run a round."""

import asyncio
import contextlib
from functools import partial
from typing import TYPE_CHECKING

import structlog

from coordinator.backup.compared_rounds import ComparedRounds
from coordinator.backup.members.monitor import MemberMonitor
from coordinator.backup.members.survey import MemberSurveyor
from coordinator.backup.members.suspect_notes import SuspectNotes
from coordinator.backup.models import Round
from coordinator.backup.outcomes import Outcomes
from coordinator.backup.round_log import RoundLog
from coordinator.backup.rounds import RoundRunner
from coordinator.backup.save import Saver
from coordinator.config.settings import Settings
from coordinator.core import names
from coordinator.core.errors import UsageError
from coordinator.status.metrics import MemberMetrics

if TYPE_CHECKING:
    from coordinator.app.coordinator import Coordinator

log = structlog.get_logger()

_TICK_REFRESH_SECONDS = 3.0  # As long as a round waits for Kubernetes anyway.


def build_rounds(
    coordinator: "Coordinator", saver: Saver, outcomes: Outcomes, history: RoundLog, *, serving: bool
) -> ComparedRounds:
    settings = coordinator.settings

    async def refresh_settings(round_: Round) -> None:
        with contextlib.suppress(TimeoutError):  # A tick goes on with the S3 settings as last seen.
            async with asyncio.timeout(_TICK_REFRESH_SECONDS if round_.trigger == "scheduled" else None):
                await coordinator.rotation.refresh()

    members = MemberMonitor(
        coordinator.etcd,
        coordinator.rosters,
        MemberSurveyor(settings, coordinator.etcd, coordinator.peers),
        settings.state_directory,
        MemberMetrics(coordinator.metrics),
        lambda: runner.streams > 0,
        serving=serving,
        timeouts=coordinator.timeouts,
    )
    runner: RoundRunner = RoundRunner(
        coordinator.rosters,
        saver,
        outcomes,
        ask_peer=coordinator.peers.save,
        token_hash=partial(_token_hash, settings),
        refresh_settings=refresh_settings,
        known_suspects=members.known_suspects,
    )
    notes = SuspectNotes(coordinator.storage.stores, settings.state_directory)
    return ComparedRounds(
        runner,
        members,
        notes,
        outcomes,
        saver.interrupter,
        history,
        on_end=coordinator.metrics.observe_round,
        on_compared=coordinator.heartbeat.after,
    )


async def _token_hash(settings: Settings) -> str:
    try:
        token = await asyncio.to_thread(settings.secret, "token")
    except UsageError as error:  # It is only advisory, so no reason to go without a backup.
        log.warning("saving without the token's fingerprint", error=str(error))
        return ""
    return names.token_hash(token) if token else ""
