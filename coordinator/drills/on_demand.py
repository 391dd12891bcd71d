"""The `verify` command's work: examine a snapshot's copies, and record each result where a drill would."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence

import structlog

from coordinator.config.repositories import StoreName
from coordinator.config.settings import Settings
from coordinator.core.errors import CoordinatorError, UsageError
from coordinator.drills.verify import VerifyResult, examine
from coordinator.repository.copies import Copy, of_different_clusters, same_snapshot
from coordinator.repository.drill_results import Depth
from coordinator.repository.notes import record_drill
from coordinator.repository.repository import Repository
from coordinator.repository.storage import open_storage
from coordinator.restore.config import RestoreConfig
from coordinator.restore.find import describe_namesake, find, is_name, look_up, no_copy_of, sources_of
from coordinator.restore.loading import OnProgress, suspect_reason, warn_if_suspect, wrong_name_reason
from coordinator.restore.sources import RestoreSource

log = structlog.get_logger()


async def verify_snapshot(
    settings: Settings,
    snapshot: str,
    depth: Depth | None,
    only: StoreName | None,
    on_progress: OnProgress | None,
) -> list[VerifyResult]:
    toolkit = await asyncio.to_thread(RestoreConfig.of, settings)
    recorded: list[Copy] = []

    async def check(source: RestoreSource, group: Sequence[RestoreSource]) -> VerifyResult:
        finding = await examine(
            source,
            depth or "boot",
            toolkit,
            insist=depth is not None,
            on_progress=on_progress,
            s3=storage.s3_options,
        )
        finding.suspicion = suspect_reason(source, group)
        warn_if_suspect(source, finding.suspicion)
        if source.store and source.copy:
            try:
                await record_drill(source.store, source.copy.name, finding.as_drill())
                recorded.append(source.copy)
            except CoordinatorError as error:
                log.warning("the result could not be recorded", location=source.location, error=str(error))
        return finding

    findings: list[VerifyResult] = []
    async with open_storage(settings, make_state=False) as storage:
        if only and only not in storage.stores:
            raise UsageError("there is no S3 store", "set etcd-s3-bucket")
        async for group in _snapshots(snapshot, storage.stores, only):
            for passed_over in findings:
                log.warning("passing over a copy that is still damaged", location=passed_over.location)
            findings = [await check(source, group) for source in group]
            marked = all(source.copy and source.copy.damaged for source in group)
            if not (marked and all(finding.result == "damaged" for finding in findings)):
                break
    if recorded and settings.has_catalog:
        await _publish(settings, recorded)
    return findings


async def _snapshots(
    text: str, stores: Mapping[StoreName, Repository], only: StoreName | None
) -> AsyncIterator[list[RestoreSource]]:
    """The copies to check. For `latest`, those of each snapshot in the order in which a restore would try."""
    chosen = {kind: store for kind, store in stores.items() if only in (None, kind)}
    if await is_name(text):
        # The local copy says which snapshot the name means, even if only the one in S3 is to be checked.
        yield await _named(text, stores if only == "s3" else chosen, only)
        return
    sources = await find(text, chosen)
    while sources:
        first, *others = sources
        twins = [
            other for other in others if first.copy and other.copy and same_snapshot(first.copy, other.copy)
        ]
        yield [first, *twins]
        sources = [other for other in others if other not in twins]


async def _named(
    name: str, stores: Mapping[StoreName, Repository], only: StoreName | None
) -> list[RestoreSource]:
    """The snapshot's copies, and whatever else has its name without being another cluster's own copy."""
    named = await look_up(name, stores)
    copies = list(named.copies)
    for other in named.namesakes:
        log.warning(describe_namesake(named.meant, other))
        if not of_different_clusters(named.meant, other) or await wrong_name_reason(
            RestoreSource.of(other, stores[other.store])
        ):
            copies.append(other)
    if not (copies := [copy for copy in copies if only in (None, copy.store)]):
        raise no_copy_of(named, f"in {stores[only].location('')}" if only else "left")
    return await sources_of(named, copies, stores)


async def _publish(settings: Settings, copies: list[Copy]) -> None:
    from coordinator.api.in_process import open_coordinator

    try:
        async with open_coordinator(settings) as coordinator:
            catalog = coordinator.catalog
            if catalog and not await catalog.published(list(map(catalog.changed, copies))):
                log.warning("Kubernetes does not show the result yet; 'serve' adds it at its next reconcile")
    except CoordinatorError as error:
        log.warning("the result is in the store, but not yet in Kubernetes", error=str(error))
