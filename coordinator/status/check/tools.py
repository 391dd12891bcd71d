"""Checks the programs and private keys that drills and restores need. Saving works without them."""

import asyncio
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from coordinator.config.repositories import LOCAL, RepositoryConfig, where
from coordinator.config.settings import Settings
from coordinator.core.age import decrypt_bytes, encrypt_bytes, parse_recipient
from coordinator.core.disks import disk_at
from coordinator.core.errors import CoordinatorError, describe, fields_of
from coordinator.core.threads import in_thread
from coordinator.datastores.kinds import TRAITS
from coordinator.repository.repository import Repository
from coordinator.repository.storage import open_storage
from coordinator.restore.config import RestoreConfig
from coordinator.restore.temporary_etcd.programs import (
    EtcdProgram,
    choose_etcd,
    find_restore_tool,
    how_to_install,
    installed_etcds,
    minor_version,
)
from coordinator.restore.temporary_etcd.workspace import workspace
from coordinator.status.check.findings import CHECK_TIMEOUT_SECONDS, Finding, FindingStatus, Subject, excused
from coordinator.status.key_proof import key_state

TOOLS = Subject("tools")

_PAGES_REMARK = " (drill-depth is pages, so only rescue and --to-data-dir need it)"


async def check_tools(settings: Settings, versions: Sequence[str]) -> list[Finding]:
    """Check the etcd program, the restore tool and the age private keys that drills and restores need.

    `versions` are the etcd versions of the members. The programs must suit the newest of them.
    """
    config = await asyncio.to_thread(RestoreConfig.of, settings)
    needs_programs = TRAITS[settings.datastore].full_depth == "boot"
    findings = await _check_programs(settings, config, versions) if needs_programs else []
    if settings.identity_file:
        findings += await _check_identity_file(settings, config)
    if any(store.recipients for store in settings.repositories):
        findings += await _check_key_proofs(settings)
    return findings


async def _check_programs(
    settings: Settings, config: RestoreConfig, versions: Sequence[str]
) -> list[Finding]:
    needed = ".".join(map(str, max(map(minor_version, versions), default=())))
    # A user who sets etcd-binary counts on that program.
    status: FindingStatus = "failed" if settings.etcd_binary else "warning"
    remark = _PAGES_REMARK if settings.drill_depth == "pages" else ""

    def missing(check: str, error: CoordinatorError, remedy: str) -> Finding:
        cause, own_remedy = fields_of(error)
        return TOOLS.finding(check, status, cause + remark, own_remedy or remedy)

    findings = []
    try:
        async with workspace(await disk_at(config.work_directory).run(_existing_parent, config)) as space:
            try:
                installed = await installed_etcds(settings.etcd_binary, space)
                findings.append(_judge_etcds(installed, settings.etcd_binary, needed, remark))
            except CoordinatorError as error:
                findings.append(missing("etcd", error, "set etcd-binary"))
            try:
                path = await find_restore_tool(settings.etcd_binary, space, needed)
                findings.append(TOOLS.ok("restore tool", str(path)))
            except CoordinatorError as error:
                findings.append(missing("restore tool", error, "set etcd-binary"))
    except CoordinatorError as error:
        findings.append(missing("etcd", error, "set drill-dir to a writable directory"))
    return findings


def _judge_etcds(installed: Sequence[EtcdProgram], setting: str, needed: str, remark: str) -> Finding:
    """Say which etcd would be used, and which others there are. Raises NoToolError if none fits."""
    chosen = choose_etcd(installed, setting, needed)
    detail = f"{chosen.path}, version {chosen.version}"
    others = ", ".join(f"{p.version or 'no version'} in {p.path.parent}" for p in installed if p != chosen)
    others = others and f" (also found: {others})"
    if not needed:
        return TOOLS.ok("etcd", detail + others)
    if chosen.minor == minor_version(needed):
        return TOOLS.ok("etcd", f"{detail}, fits the cluster's {needed}{others}")
    detail += f", is newer than the cluster's {needed}, so drills can use it but rescue cannot"
    return TOOLS.warning("etcd", detail + others + remark, how_to_install(f"etcd {needed}", setting))


def _existing_parent(config: RestoreConfig) -> Path:
    """Return the work directory or, if that does not exist, its nearest ancestor that does.

    `check` makes its temporary workspace there, so that it leaves no new directories behind.
    """
    return next(p for p in (config.work_directory, *config.work_directory.parents) if os.path.isdir(p))


async def _check_identity_file(settings: Settings, config: RestoreConfig) -> list[Finding]:
    """Check that `identity-file` opens a test message that is encrypted to each store's `encrypt-to`."""
    path, check = settings.identity_file, "identity-file"
    try:
        keys = await config.keys()
    except CoordinatorError as error:
        return [TOOLS.error(check, error, "name a file of age private keys")]

    def count(recipients: Sequence[str]) -> int:
        return sum(_round_trip(recipient, keys) for recipient in recipients)

    stores = [store for store in settings.repositories if store.recipients]
    wanted = [(_subject(store), store, store.recipients) for store in stores]
    if settings.encrypt_to and not stores:
        wanted = [(TOOLS, LOCAL, settings.encrypt_to)]
    opened = [await in_thread(count, recipients) for _, _, recipients in wanted]
    findings = []
    for (subject, store, recipients), number in zip(wanted, opened, strict=True):
        cause = f"{path} opens nothing that is encrypted to encrypt-to"
        if number:
            detail = f"{path} opens what is encrypted to {number} of the {len(recipients)} in encrypt-to"
            findings.append(subject.ok(check, detail))
        elif any(opened):  # The key of one store may be kept offline on purpose.
            remedy = f"add its key to the file, or run 'coordinator verify latest --store {store.name}' "
            detail = f"{cause}, so drills here cannot open the copies {where(store.name)}"
            findings.append(subject.warning(check, detail, remedy + "regularly where that key is"))
        else:
            remedy = "name the right key; if it is lost, set encrypt-to to a key that you have, "
            findings.append(excused(subject.failed(check, cause, remedy + "and save a snapshot"), store))
    unneeded = f"{path} holds keys; without encrypt-to, nothing says which are needed"
    return findings or [TOOLS.ok(check, unneeded)]


def _subject(store: RepositoryConfig) -> Subject:
    """Return the subject of the findings on a store's keys. A destination's are under its own name."""
    return TOOLS if store.record_kind else Subject(store.name)


def _round_trip(recipient: str, keys: Sequence[Any]) -> bool:
    """Tell whether one of the keys decrypts what is encrypted to the recipient."""
    return bool(decrypt_bytes(encrypt_bytes(b"check", [parse_recipient(recipient)]), keys))


async def _check_key_proofs(settings: Settings) -> list[Finding]:
    """Warn of each encrypted remote store in which no copy was yet decrypted with some recipient's key."""
    try:
        async with open_storage(settings, make_state=False) as storage:
            encrypted = [store for store in storage.remotes if store.config.recipients]
            return await asyncio.gather(*map(_check_key_proof, encrypted))
    except CoordinatorError as error:
        return [TOOLS.skipped("key proof", f"the stores cannot be opened: {describe(error)}")]


async def _check_key_proof(store: Repository) -> Finding:
    subject = _subject(store.config)
    try:
        async with asyncio.timeout(CHECK_TIMEOUT_SECONDS):
            _, reasons = await key_state(store)
    except (CoordinatorError, TimeoutError) as error:
        return subject.skipped("key proof", f"the store's notes cannot be read: {describe(error)}")
    if reasons:
        return subject.warning("key proof", reasons[0].text, reasons[0].remedy)
    return subject.ok("key proof", "the key of each recipient has opened a stored copy")
