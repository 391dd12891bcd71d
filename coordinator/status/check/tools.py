"""Checks the programs and private keys that drills and restores need. Saving works without them."""

import asyncio
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from coordinator.config.settings import Settings
from coordinator.core.age import decrypt_bytes, encrypt_bytes, parse_recipient
from coordinator.core.disks import disk_at
from coordinator.core.errors import CoordinatorError, describe, fields_of
from coordinator.core.threads import in_thread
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
from coordinator.status.check.findings import CHECK_TIMEOUT_SECONDS, Finding, FindingStatus, Subject
from coordinator.status.key_proof import key_reasons

TOOLS = Subject("tools")

_PAGES_REMARK = " (drill-depth is pages, so only rescue and --to-data-dir need it)"


async def check_tools(settings: Settings, versions: Sequence[str]) -> list[Finding]:
    """Check the etcd program, the restore tool and the age private keys that drills and restores need.

    `versions` are the etcd versions of the members. The programs must suit the newest of them.
    """
    config = await asyncio.to_thread(RestoreConfig.of, settings)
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
    if settings.identity_file:
        findings.append(await _check_identity_file(settings, config))
    if any(store.recipients for store in settings.repositories):
        findings += await _check_key_proofs(settings)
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


async def _check_identity_file(settings: Settings, config: RestoreConfig) -> Finding:
    """Check that `identity-file` opens a test message that is encrypted to `encrypt-to`."""
    path, recipients = settings.identity_file, settings.encrypt_to
    try:
        keys = await config.keys()
    except CoordinatorError as error:
        return TOOLS.error("identity-file", error, "name a file of age private keys")
    if not recipients:
        detail = f"{path} holds keys; without encrypt-to, nothing says which are needed"
        return TOOLS.ok("identity-file", detail)
    opened = await in_thread(lambda: sum(_round_trip(recipient, keys) for recipient in recipients))
    if not opened:
        return TOOLS.failed(
            "identity-file",
            f"{path} opens nothing that is encrypted to encrypt-to",
            "name the right key; if it is lost, set encrypt-to to a key that you have, and save a snapshot",
        )
    detail = f"{path} opens what is encrypted to {opened} of the {len(recipients)} in encrypt-to"
    return TOOLS.ok("identity-file", detail)


def _round_trip(recipient: str, keys: Sequence[Any]) -> bool:
    """Tell whether one of the keys decrypts what is encrypted to the recipient."""
    return bool(decrypt_bytes(encrypt_bytes(b"check", [parse_recipient(recipient)]), keys))


async def _check_key_proofs(settings: Settings) -> list[Finding]:
    """Warn of each encrypted remote store in which no copy was yet decrypted with some recipient's key."""
    timeout = asyncio.timeout(CHECK_TIMEOUT_SECONDS)
    try:
        async with timeout, open_storage(settings, make_state=False) as storage:
            reasons = [reason for store in storage.remotes for reason in await key_reasons(store)]
    except (CoordinatorError, TimeoutError) as error:
        return [TOOLS.skipped("key proof", f"the bucket's notes cannot be read: {describe(error)}")]
    warnings = [TOOLS.warning("key proof", reason.text, reason.remedy) for reason in reasons]
    return warnings or [TOOLS.ok("key proof", "the key of each recipient has opened a stored copy")]
