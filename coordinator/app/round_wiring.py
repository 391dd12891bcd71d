"""Puts together the parts of `backup`: those that run a round, and those that replicate its copies."""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path

import structlog

from coordinator.app.peer_client import PeerClient
from coordinator.backup.backfill import Backfill
from coordinator.backup.encryption import Encryption
from coordinator.backup.members.monitor import MemberMonitor
from coordinator.backup.members.roster import Rosters
from coordinator.backup.members.survey import MemberSurveyor
from coordinator.backup.members.suspect_notes import SuspectNotes
from coordinator.backup.models import Round, SaveRequest
from coordinator.backup.naming import NameClaims
from coordinator.backup.outcomes import Outcomes
from coordinator.backup.replication import Replicator
from coordinator.backup.replication_plan import Inventory
from coordinator.backup.round_log import RoundLog
from coordinator.backup.round_manager import RoundManager
from coordinator.backup.rounds import RoundRunner
from coordinator.backup.save import Saver
from coordinator.backup.space import SpaceBudget, SpareDirectory
from coordinator.backup.upload_list import UploadList
from coordinator.backup.upload_sources import UploadSources
from coordinator.backup.uploader import Uploader
from coordinator.backup.versions import KnownVersions
from coordinator.catalog.writer import Catalog
from coordinator.config.settings import Settings
from coordinator.core import names
from coordinator.core.errors import UsageError
from coordinator.core.timeouts import Timeouts
from coordinator.datastores.etcd.locks import MemberLocks
from coordinator.datastores.kinds import TRAITS
from coordinator.datastores.live import Datastore
from coordinator.repository.copies import Copy
from coordinator.repository.pending import Intents
from coordinator.repository.storage import Storage
from coordinator.restore.decryption import load_identities
from coordinator.retention.policy import Situation, plan
from coordinator.retention.service import RetentionService
from coordinator.status.fleet.setup import setup_of
from coordinator.status.metrics import MemberMetrics, Metrics, SqliteMetrics

log = structlog.get_logger()

_TICK_REFRESH_SECONDS = 3.0  # As long as a round waits for Kubernetes anyway.


def build_backup(
    settings: Settings,
    storage: Storage,
    datastore: Datastore,
    rosters: Rosters,
    intents: Intents,
    catalog: Catalog | None,
    metrics: Metrics,
    peers: PeerClient,
    retention: RetentionService,
    history: RoundLog,
    timeouts: Timeouts,
    versions: KnownVersions,
    *,
    on_round: Callable[[], None],
    on_ended: Callable[[Round], None],
    reload_settings: Callable[[], Awaitable[object]],
    heartbeat: Callable[[Round, SaveRequest], None],
    serving: bool,
) -> tuple[RoundManager, Replicator]:
    """Build the `RoundManager`, which runs rounds, and the `Replicator`, which uploads missing copies later.

    They are built together since they share the claims on snapshot names, the encryption, and the reporting
    of results. `reload_settings` reads the S3 settings again for a round, and `on_round` is called
    after it. `on_ended` is told of each round that has ended, and `heartbeat` of each that was not cut short.
    `serving` is True in `serve`, and False in a single command.
    """

    async def refresh_settings(round_: Round) -> None:
        with contextlib.suppress(TimeoutError):  # A tick goes on with the S3 settings as last seen.
            async with asyncio.timeout(_TICK_REFRESH_SECONDS if round_.trigger == "scheduled" else None):
                await reload_settings()
        on_round()

    state = settings.state_directory
    claims, encryption = NameClaims(state), Encryption(storage.stores.values())
    outcomes = Outcomes(catalog, metrics.observe_copy, storage.stores)
    notes = SuspectNotes(storage.stores, state)
    space = SpaceBudget(storage.local.directory, retention.make_room)
    spare_paths = dict.fromkeys([state, Path(os.environ.get("TMPDIR") or "/tmp")])
    spares = [SpareDirectory(path, storage.local.disk_reserve) for path in spare_paths]
    locks = MemberLocks(state) if TRAITS[datastore.kind].has_members else None
    saver = Saver(
        datastore, storage, claims, intents, encryption, space, spares, settings.etcd_snapshot_compress, locks
    )
    surveyor = MemberSurveyor(settings, datastore, peers)
    observer = (
        MemberMetrics(metrics)
        if TRAITS[datastore.kind].has_members
        else SqliteMetrics(metrics, rosters.node, is_foreign=lambda: rosters.last_seen().is_not_served)
    )
    members = MemberMonitor(
        datastore, rosters, surveyor, state, observer, saver.is_streaming, serving, timeouts
    )
    token_hash = partial(_token_hash, settings)
    runner = RoundRunner(
        rosters,
        saver,
        members,
        notes,
        outcomes,
        peers.save,
        token_hash,
        refresh_settings,
        timeouts.optional_upload,
        versions,
        setup_of(settings, serving=serving),
    )
    rounds = RoundManager(runner, history, observe=on_ended, heartbeat=heartbeat)
    given_up = UploadList(state / "given-up.json")
    identities = partial(load_identities, settings.identity_file) if settings.identity_file else None
    sources, remove = (
        UploadSources(storage, encryption, space, identities),
        retention.remover.remove_unless_held,
    )
    uploader = Uploader(
        storage.stores, claims, sources, outcomes, remove, given_up, metrics.given_up_uploads.inc
    )
    interval = settings.etcd_snapshot_reconcile_interval
    backfill = Backfill(storage, intents, uploader, rosters, rounds, kept_by_retention, interval)
    return rounds, Replicator(storage, intents, uploader, backfill)


def kept_by_retention(copies: Sequence[Copy], state: Inventory) -> dict[str, str]:
    """Return those of the copies that a remote store's retention policy would keep, as {name: reason}.

    `state` gives that store's policy, and the facts that the policy needs. The replicator uses this to avoid
    uploading a copy that the next prune would delete.
    """
    situation = Situation(state.now, state.cluster, starts=state.starts, elsewhere=state.local)
    decisions = plan(copies, state.config.retention, situation).decisions
    return {decision.copy.name: decision.reason for decision in decisions if decision.keep}


async def _token_hash(settings: Settings) -> str:
    try:
        token = await asyncio.to_thread(settings.secret, "token")
    except UsageError as error:  # It is only advisory, so no reason to go without a backup.
        log.warning("saving without the token's fingerprint", error=str(error))
        return ""
    return names.token_hash(token) if token else ""
