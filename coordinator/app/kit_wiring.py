"""Puts together the parts that write, replicate and prune recovery kits."""

import asyncio

from coordinator.backup.kits.collector import KitCollector
from coordinator.backup.kits.service import KitService
from coordinator.backup.members.roster import Rosters
from coordinator.backup.versions import KnownVersions
from coordinator.catalog.writer import Catalog, with_records
from coordinator.config.settings import Settings
from coordinator.core.timeouts import Timeouts
from coordinator.core.times import from_milliseconds
from coordinator.datastores.live import Datastore
from coordinator.journal.segment_store import SegmentStore
from coordinator.journal.segments import Segment, runs
from coordinator.recover.records import is_under_way
from coordinator.repository.kit_needs import Need
from coordinator.repository.ownership import Cluster
from coordinator.repository.repository import Repository
from coordinator.repository.storage import Storage
from coordinator.retention.kits import KitPruner


def build_kits(
    settings: Settings,
    storage: Storage,
    datastore: Datastore,
    rosters: Rosters,
    versions: KnownVersions,
    catalog: Catalog | None,
    timeouts: Timeouts,
) -> tuple[KitService, KitPruner | None]:
    """Build the service and the pruner. Without `recovery-kit-to` there is no pruner, so all kits stay."""

    async def confirmed_cluster() -> Cluster:
        return await rosters.confirmed((await rosters.current()).cluster)

    collector = KitCollector(settings, datastore, rosters, versions, is_under_way)
    service = KitService(collector, storage, needs_in, timeouts)
    pruner = KitPruner(storage, with_records(catalog), rosters.per_node, confirmed_cluster, needs_in)
    return service, pruner if service.enabled else None


async def needs_in(store: Repository) -> list[Need]:
    """List what each copy in a store and each run of its journal needs of the kits."""
    copies, segments = await store.list(), await SegmentStore(store).recent_listing()

    def needs() -> list[Need]:
        return [
            *map(Need.of_copy, reversed(copies)),
            *(_need_of(Segment.spanning(r)) for r in runs(segments)),
        ]

    return await asyncio.to_thread(needs)


def _need_of(run: Segment) -> Need:
    since, until, timeline = from_milliseconds(run.since), from_milliseconds(run.until), run.stretch
    uid = "" if timeline.uid == "0" else timeline.uid
    return Need("the journal may need it", since, until, uid, timeline.etcd_id)
