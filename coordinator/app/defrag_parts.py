"""Builds the defrag service, and gives it what it needs from rounds, retention and the journal."""

import asyncio
from collections.abc import Sequence
from functools import partial

from coordinator.app.peer_client import PeerClient
from coordinator.app.unsupported import require_etcd
from coordinator.backup.members.roster import Rosters
from coordinator.backup.models import Round, SaveRequest
from coordinator.backup.round_manager import RoundManager
from coordinator.config.settings import Settings
from coordinator.core.errors import CoordinatorError, TransientError
from coordinator.datastores.etcd.cluster import EtcdCluster
from coordinator.datastores.etcd.locks import MemberLocks
from coordinator.datastores.etcd.upkeep import MemberUpkeep
from coordinator.defrag.members import Members
from coordinator.defrag.models import SNAPSHOT_PREFIX, Defrag
from coordinator.defrag.run import Journal, Runner
from coordinator.defrag.service import DefragService
from coordinator.journal.segment_store import SegmentStore
from coordinator.repository.repository import Repository
from coordinator.repository.storage import Storage
from coordinator.retention.models import PruneRequest
from coordinator.retention.service import RetentionService
from coordinator.status.metrics import Metrics

_STORE_SECONDS = 30.0  # No store that hangs may keep a full etcd waiting for longer.


def build_defrag(
    settings: Settings,
    storage: Storage,
    etcd: EtcdCluster,
    rosters: Rosters,
    rounds: RoundManager,
    retention: RetentionService,
    peers: PeerClient,
    metrics: Metrics,
) -> DefragService:
    """Put the defrag service together. It does nothing until it is asked."""
    upkeep, locks = MemberUpkeep(settings, etcd), MemberLocks(settings.state_directory)
    members = Members(rosters, upkeep, locks, peers, rounds.members.surveyor.defragmenting)
    journal = None
    if settings.journal:
        stored = partial(_stored_revisions, storage.journal_stores)
        journal = Journal(settings.journal_interval.total_seconds(), stored)
    runner = Runner(members, settings.defrag_threshold, partial(_save_first, rounds, retention), journal)
    return DefragService(runner, peers, metrics, partial(require_etcd, "defrag", settings.datastore))


async def _save_first(rounds: RoundManager, retention: RetentionService, run: Defrag) -> None:
    """Save a round under defrag's own prefix, and apply retention to that prefix. Raise unless it is good."""
    run.round = (await rounds.start(SaveRequest(name=SNAPSHOT_PREFIX))).id
    round_ = await rounds.get(run.round, None)
    run.snapshots = sorted({copy.name for copy in round_.snapshots if copy.good})
    if run.snapshots:  # Also for a run that ends here, or each of its ticks would leave a round behind.
        try:
            async with asyncio.timeout(_STORE_SECONDS):
                errors = (await retention.prune(PruneRequest(name=SNAPSHOT_PREFIX))).errors
        except (CoordinatorError, TimeoutError) as error:
            errors = [str(error) or "a store does not answer"]
        run.warnings += [f"older {SNAPSHOT_PREFIX} snapshots were not pruned: {error}" for error in errors]
    is_doubted = round_.comparison == "disagreed" or any(copy.suspect for copy in round_.snapshots)
    # At NOSPACE the cluster is down already, and must not stay so because one store is.
    if is_doubted or not (run.snapshots if run.nospace else round_.protects):
        cause = f"there is no good snapshot, so nothing was defragmented: {_flaw(round_)}"
        raise TransientError(cause, "get 'coordinator save' to succeed first")
    if round_.status != "ok":
        run.warnings.append(f"the snapshot lacks a copy: {_flaw(round_)}")


def _flaw(round_: Round) -> str:
    for copy in round_.counted:
        if not copy.good:
            why = copy.error or copy.suspect or "it was saved without quorum"
            return f"the {copy.store} copy of {copy.node}: {why}"
    return round_.comparison_detail


async def _stored_revisions(stores: Sequence[Repository], etcd_id: str) -> dict[str, int]:
    """Return the last revision of this etcd's newest journal in each store, or 0 if that cannot be read."""

    async def last_in(store: Repository) -> int:
        try:
            async with asyncio.timeout(_STORE_SECONDS):
                segments = await SegmentStore(store).recent_listing()
        except (CoordinatorError, TimeoutError):
            return 0
        ours = [(one.until, one.last) for one in segments if one.stretch.etcd_id == etcd_id]
        return max(ours, default=(0, 0))[1]

    found = await asyncio.gather(*map(last_in, stores))
    return {store.name: last for store, last in zip(stores, found, strict=True)}
