"""The `verify` command's work: check a snapshot's copies, and record each result as a drill would."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime

import structlog

from coordinator.config.repositories import StoreName
from coordinator.config.settings import Settings
from coordinator.core.errors import CoordinatorError
from coordinator.drills.kit_results import KitReport
from coordinator.drills.kits import report_on_kits, usable_keys
from coordinator.drills.verify import VerifyResult, verify_copy
from coordinator.repository.asking import unless_hung
from coordinator.repository.copies import Copy, of_different_clusters, same_snapshot
from coordinator.repository.ledger import record_entries
from coordinator.repository.ledger_entries import Entry, drill_entry
from coordinator.repository.note_types import Depth
from coordinator.repository.notes import record_drill
from coordinator.repository.repository import Repository
from coordinator.repository.storage import open_storage
from coordinator.restore.config import RestoreConfig
from coordinator.restore.find import find, is_name, look_up, no_copy_of, sources_of
from coordinator.restore.loading import OnProgress, suspect_reason, warn_if_suspect, wrong_name_reason
from coordinator.restore.older_versions import advice, naming_older_versions
from coordinator.restore.sources import RestoreSource, only_store

log = structlog.get_logger()


async def verify_copies(
    settings: Settings,
    snapshot: str,
    depth: Depth | None,
    only: StoreName | None,
    on_progress: OnProgress | None,
    as_of: datetime | None = None,
    command: str = "",
) -> tuple[list[VerifyResult], list[Copy]]:
    """Check a snapshot's copies. Return the results, and the copies for which a drill note was written.

    `snapshot` is a name, a path, a URL or "latest". `only` limits the check to one store. With a `depth`, a
    missing program or private key is an error. Without one, the check goes as deep as those at hand allow.

    For "latest", if all copies of the newest snapshot were already marked damaged and fail again, the next
    older snapshot is checked, since a restore would use that one.

    With `as_of`, the versions of that time are checked, and nothing is recorded. `command` is the user's
    command line, for the advice to run it again with `--as-of`.
    """
    config = await asyncio.to_thread(RestoreConfig.of, settings)
    recorded: list[Copy] = []
    entries: list[Entry] = []

    async def check(source: RestoreSource, group: Sequence[RestoreSource]) -> VerifyResult:
        own = config  # With a `depth`, the error has to say that the given key does not fit.
        if source.store and not depth:
            own = await config.for_store(source.store, storage.stores.values())
        outcome = await verify_copy(
            source, depth or "boot", own, insist=depth is not None, on_progress=on_progress
        )
        outcome.suspicion = suspect_reason(source, group)
        warn_if_suspect(source, outcome.suspicion)
        if source.store and source.copy and not as_of:
            entries.append(drill_entry(source.store.name, source.copy, outcome.as_drill(), "verify"))
            try:
                await record_drill(source.store, source.copy.name, outcome.as_drill())
                recorded.append(replace(source.copy, drill=outcome.as_drill()))
            except CoordinatorError as error:
                log.warning("the result could not be recorded", location=source.location, error=str(error))
        outcome.recovery_kit = await _kits_beside(source, outcome, config, record=not as_of)
        return outcome

    outcomes: list[VerifyResult] = []
    async with open_storage(settings, make_state=False, as_of=as_of) as storage:
        chosen = only_store(storage.stores, only)
        async with naming_older_versions(snapshot, chosen, command):
            async for group in _snapshots(snapshot, storage.stores, only):
                for passed_over in outcomes:
                    log.warning("passing over a copy that is still damaged", location=passed_over.location)
                outcomes = [await check(source, group) for source in group]
                await _mention_older_versions(group, outcomes, command)
                marked = all(source.copy and source.copy.damaged for source in group)
                if not (marked and all(outcome.result == "damaged" for outcome in outcomes)):
                    break
        await record_entries(settings, chosen, entries)
    return outcomes, recorded


async def _kits_beside(
    source: RestoreSource, outcome: VerifyResult, config: RestoreConfig, *, record: bool
) -> KitReport | None:
    """Check the recovery kits that fit a copy, in its own store. What its data says overrules its sidecar."""
    if not (source.store and source.copy):
        return None
    keys = await usable_keys(config.identity_file)
    copy, origin = source.copy, source.copy.origin
    uid = (outcome.summary and outcome.summary.cluster_uid) or copy.stated_uid
    tokens = outcome.token_hashes or ([origin.token_hash] if origin and origin.token_hash else [])
    work = report_on_kits(source.store, copy, uid, tokens, keys, record=record)
    try:
        return await unless_hung(source.store, work)
    except CoordinatorError as error:
        return KitReport(fits=None, summary=f"not known: {error}")


async def _mention_older_versions(
    sources: Sequence[RestoreSource], outcomes: Sequence[VerifyResult], command: str
) -> None:
    """Add to the result of each damaged copy how to read an intact version of it, if its bucket has one."""
    for source, outcome in zip(sources, outcomes, strict=True):
        store = source.store if outcome.result == "damaged" else None
        if store and (found := await advice(source.location, {store.name: store}, command)):
            outcome.detail += f"; {found}"


async def _snapshots(
    text: str, stores: Mapping[StoreName, Repository], only: StoreName | None
) -> AsyncIterator[list[RestoreSource]]:
    """Yield the copies to check, one snapshot at a time, in the order in which a restore would try them."""
    chosen = {name: store for name, store in stores.items() if only in (None, name)}
    if await is_name(text, stores):
        # The local copy says which snapshot the name means, even if only a shared one is to be checked.
        searched = {name: store for name, store in stores.items() if name in chosen or not store.shared}
        yield await _named(text, searched, only)
        return
    sources = await find(text, chosen)
    while sources:
        first, *others = sources
        same = [
            other for other in others if first.copy and other.copy and same_snapshot(first.copy, other.copy)
        ]
        yield [first, *same]
        sources = [other for other in others if other not in same]


async def _named(
    name: str, stores: Mapping[StoreName, Repository], only: StoreName | None
) -> list[RestoreSource]:
    """Return the copies to check for a snapshot name, from the store `only` or else from all stores.

    Two stores can hold different snapshots under one name. That is logged as a warning, and both are checked.
    The exception is a copy that another cluster rightly stored under that name, which is left out.
    """
    named = await look_up(name, stores)
    copies = list(named.copies)
    for other in named.clashes:
        log.warning(named.describe_clash(other))
        if not of_different_clusters(named.intended, other) or await wrong_name_reason(
            RestoreSource.of(other, stores[other.store])
        ):
            copies.append(other)
    if not (copies := [copy for copy in copies if only in (None, copy.store)]):
        raise no_copy_of(named, f"in {stores[only].location('')}" if only else "left")
    return await sources_of(named, copies, stores)
