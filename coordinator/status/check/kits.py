"""Checks what this host's recovery kit would lack, and which remote stores would rebuild the cluster."""

import asyncio
from collections.abc import Awaitable, Sequence
from dataclasses import replace

from coordinator.backup.kits.collector import parse_node_arguments
from coordinator.backup.members.roster import Roster
from coordinator.config.repositories import StoreName
from coordinator.config.server import discovery
from coordinator.config.settings import Settings
from coordinator.core.age import AgeKeys
from coordinator.core.disks import disk_at
from coordinator.core.errors import CoordinatorError, describe
from coordinator.core.threads import in_thread
from coordinator.core.times import now
from coordinator.drills.kits import check_kit, usable_keys
from coordinator.host.kit_files import ClusterFacts, collect_kit
from coordinator.repository.kits import list_kits
from coordinator.repository.notes import list_with_notes, starts_in
from coordinator.repository.repository import Repository
from coordinator.repository.storage import open_storage
from coordinator.status import rebuild
from coordinator.status.check.findings import CHECK_TIMEOUT_SECONDS, Finding, FindingStatus, Subject, excused
from coordinator.status.evidence import Evidence, OwnKit, StoreFacts
from coordinator.status.key_proof import key_state
from coordinator.status.kit_reader import read_kits
from coordinator.status.models import KitStatus
from coordinator.status.store_reader import Reading, evidence_from

KIT = Subject("kit")


async def check_kits(settings: Settings, roster: Awaitable[Roster]) -> list[Finding]:
    """Return the findings on the kit. While it is off, none of them is a failure."""
    host, stores = await asyncio.gather(_check_host(settings, roster), _check_stores(settings, roster))
    if settings.recovery_kit_to:
        return [host, *stores]
    return [
        KIT.warning("recovery-kit-to", rebuild.KIT_IS_OFF, rebuild.TURN_KIT_ON),
        *(f.model_copy(update={"status": "warning"}) if f.status == "failed" else f for f in (host, *stores)),
    ]


async def _check_host(settings: Settings, roster: Awaitable[Roster]) -> Finding:
    """Collect this host's kit in memory, and say what it lacks."""
    check = "this host"
    annotation = (await roster).facts.node_arguments.get(settings.node, "")
    facts = ClusterFacts(node_arguments=parse_node_arguments(annotation))
    try:
        async with asyncio.timeout(CHECK_TIMEOUT_SECONDS):
            kit = await disk_at(discovery.ROOT / "etc").run(collect_kit, settings, facts)
    except (CoordinatorError, TimeoutError) as error:
        return KIT.error(check, error, "check this host's disks")
    if kit is None:
        detail = "no files of a k3s, RKE2 or kubeadm control-plane host are seen here"
        remedy = "set recovery-kit-to only where the coordinator runs on such a host"
        return KIT.failed(check, detail, remedy) if settings.recovery_kit_to else KIT.skipped(check, detail)
    if not kit.manifest.missing:
        return KIT.ok(check, f"all that a kit of this {kit.manifest.kind} host needs can be read")
    if "KUBERNETES_SERVICE_HOST" in settings.sources.environment and not settings.recovery_kit_to:
        return KIT.skipped(check, "the chart mounts the host's files only while the kit is on")
    return KIT.failed(check, f"its kit would lack {'; '.join(kit.manifest.missing)}", rebuild.ADD_MISSING)


async def _check_stores(settings: Settings, roster: Awaitable[Roster]) -> list[Finding]:
    keys = await usable_keys(settings.identity_file)
    try:
        async with open_storage(settings, make_state=False) as storage:
            if not (remotes := storage.remotes):
                remedy = "set etcd-s3-bucket, or add to destinations"
                return [KIT.warning("rebuild", rebuild.NO_REMOTE, remedy)] * bool(settings.recovery_kit_to)
            each = await asyncio.gather(*map(_read, storage.stores.values()))
            readings = dict(zip(storage.stores, each, strict=True))
            kit = OwnKit(is_on=bool(settings.recovery_kit_to))
            evidence = evidence_from(readings, now(), settings, (await roster).cluster, kit)
            opened = await asyncio.gather(*(_open(store, evidence, readings, keys) for store in remotes))
    except CoordinatorError as error:
        return [KIT.skipped("rebuild", f"the stores cannot be opened: {describe(error)}")]
    evidence = replace(evidence, serving=False, facts={name: one.facts for name, one in readings.items()})
    return [
        excused(finding, store.config)
        for store, of_opening in zip(remotes, opened, strict=True)
        for finding in (*of_opening, *await in_thread(_judged, evidence, store.name))
    ]


async def _read(store: Repository) -> Reading:
    deadline = asyncio.get_running_loop().time() + CHECK_TIMEOUT_SECONDS
    try:
        async with asyncio.timeout_at(deadline):
            copies, starts = await list_with_notes(store), await starts_in(store)
            encryption, _ = await key_state(store)
    except (CoordinatorError, TimeoutError) as error:
        return Reading(StoreFacts(), error=describe(error))
    return Reading(StoreFacts(encryption=encryption, kits=await read_kits(store, deadline)), copies, starts)


async def _open(
    store: Repository, evidence: Evidence, readings: dict[StoreName, Reading], keys: AgeKeys
) -> list[Finding]:
    """Read the store's present kits, open them if a key fits, and add what that showed to its reading."""
    reading, subject, check = readings[store.name], Subject(store.name), "open kit"
    if not (present := {kit.name for kit in (await in_thread(rebuild.judge, evidence, store.name)).kits}):
        return []
    deadline = asyncio.get_running_loop().time() + CHECK_TIMEOUT_SECONDS
    try:
        async with asyncio.timeout_at(deadline):
            kits = [kit for kit in await list_kits(store) if kit.label in present]
            results = {
                kit.label: found for kit in kits if (found := await check_kit(kit, keys, record=False))
            }
    except (CoordinatorError, TimeoutError) as error:
        return [subject.error(check, error, "check the store")]

    def as_found(kit: KitStatus) -> KitStatus:
        found = results.get(kit.name)
        return kit.model_copy(update={"damage": found.detail}) if found and found.result == "damaged" else kit

    listing = await read_kits(store, deadline) if keys else reading.facts.kits  # With the new proofs.
    reading.facts = replace(reading.facts, kits=replace(listing, listed=list(map(as_found, listing.listed))))
    if unread := [found for found in results.values() if found.result == "inconclusive"]:
        return [subject.failed(check, unread[0].detail, "check the store")]
    if shut := [found.node for found in results.values() if found.result == "good" and not found.opened]:
        if not keys:
            return [subject.skipped(check, "its checksum matches; give --identity-file to open it")]
        detail = f"no key in identity-file opens the recovery kit of {', '.join(shut)}"
        return [subject.warning(check, detail, "add its key, unless that is kept elsewhere on purpose")]
    opened = ", ".join(found.node for found in results.values() if found.opened)
    return [subject.ok(check, f"identity-file opens the recovery kit of {opened}")] if opened else []


def _judged(evidence: Evidence, store: StoreName) -> Sequence[Finding]:
    """Return a finding with the store's answer, and then one for each gap that no other check reports."""
    subject, found = Subject(store), rebuild.judge(evidence, store)
    if found.answer == "yes":
        answer = subject.ok("rebuild", "yes: it and the age key alone would rebuild the cluster")
    else:
        causes = " ".join(gap.text for gap in found.gaps if not gap.level)
        answer = subject.skipped("rebuild", f"{found.answer}: {causes or 'see below'}")

    def status(gap: rebuild.Gap) -> FindingStatus:
        # `check` is also run before the first save, which brings the first kit.
        has_begun = found.kits or evidence.own_in(store)
        return "failed" if gap.level == "problem" and gap.allows == "no" and has_begun else "warning"

    gaps = (subject.finding("kit", status(gap), gap.text, gap.remedy) for gap in found.gaps if gap.level)
    return [answer, *gaps]
