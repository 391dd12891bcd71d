"""The programs and keys that drills and restores need. Saving works without them."""

import asyncio
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyrage

from coordinator.config.settings import Settings
from coordinator.config.values import parse_recipient
from coordinator.core.disks import disk_at
from coordinator.core.errors import CoordinatorError, describe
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
from coordinator.status.check.findings import PATIENCE_SECONDS, Finding, Status, Subject
from coordinator.status.key_proof import key_reasons

TOOLS = Subject("tools")


async def check_tools(settings: Settings, versions: Sequence[str]) -> list[Finding]:
    """`versions` are those of the members."""
    toolkit = await asyncio.to_thread(RestoreConfig.of, settings)
    needed = ".".join(map(str, max(map(minor_version, versions), default=())))
    # Whoever names a program counts on it.
    status: Status = "failed" if settings.etcd_binary else "warning"
    findings = []
    try:
        async with workspace(await disk_at(toolkit.work_directory).run(_existing_place, toolkit)) as space:
            try:
                installed = await installed_etcds(settings.etcd_binary, space)
                findings.append(_judge_etcds(installed, settings.etcd_binary, needed))
            except CoordinatorError as error:
                findings.append(TOOLS.error("etcd", error, "set etcd-binary", status))
            try:
                path = await find_restore_tool(settings.etcd_binary, space, needed)
                findings.append(TOOLS.ok("restore tool", str(path)))
            except CoordinatorError as error:
                findings.append(TOOLS.error("restore tool", error, "set etcd-binary", status))
    except CoordinatorError as error:
        findings.append(TOOLS.error("etcd", error, "set drill-dir to a writable directory", status))
    if settings.drill_depth == "pages":
        note = " (drill-depth is pages, so only rescue and --to-data-dir need it)"
        findings = [
            finding
            if finding.status == "ok"
            else finding.model_copy(update={"detail": finding.detail + note})
            for finding in findings
        ]
    return findings + await check_keys(settings, toolkit)


def _judge_etcds(installed: Sequence[EtcdProgram], setting: str, needed: str) -> Finding:
    """Say which etcd would be used, and which others there are. Raises NoToolError if none fits."""
    chosen = choose_etcd(installed, setting, needed)
    detail = f"{chosen.path}, version {chosen.version}"
    others = ", ".join(f"{p.version or 'no version'} in {p.path.parent}" for p in installed if p != chosen)
    others = others and f" (also found: {others})"
    if not needed:
        return TOOLS.ok("etcd", detail + others)
    if chosen.minor == minor_version(needed):
        return TOOLS.ok("etcd", f"{detail}, fits the cluster's {needed}{others}")
    return TOOLS.warning(
        "etcd",
        f"{detail}, is newer than the cluster's {needed}, so drills can use it but rescue cannot{others}",
        how_to_install(f"etcd {needed}", setting),
    )


def _existing_place(toolkit: RestoreConfig) -> Path:
    """Or the workspace would leave its parents behind."""
    return next(p for p in (toolkit.work_directory, *toolkit.work_directory.parents) if os.path.isdir(p))


_TOOLS = Subject("tools")


async def check_keys(settings: Settings, toolkit: RestoreConfig) -> list[Finding]:
    findings = [await _check_identity_file(settings, toolkit)] if settings.identity_file else []
    if settings.encrypt_to and settings.uses_s3:
        findings.append(await _check_proof(settings))
    return findings


async def _check_identity_file(settings: Settings, toolkit: RestoreConfig) -> Finding:
    path, recipients = settings.identity_file, settings.encrypt_to
    try:
        keys = await toolkit.keys()
    except CoordinatorError as error:
        return _TOOLS.error("identity-file", error, "name a file of age private keys")
    if not recipients:
        return _TOOLS.ok(
            "identity-file", f"{path} holds keys; without encrypt-to, nothing says which are needed"
        )
    opened = await in_thread(lambda: sum(_round_trip(recipient, keys) for recipient in recipients))
    if not opened:
        return _TOOLS.failed(
            "identity-file",
            f"{path} opens nothing that is encrypted to encrypt-to",
            "name the right key; if it is lost, set encrypt-to to a key that you have, and save a snapshot",
        )
    return _TOOLS.ok(
        "identity-file", f"{path} opens what is encrypted to {opened} of the {len(recipients)} in encrypt-to"
    )


def _round_trip(recipient: str, keys: Sequence[Any]) -> bool:
    try:
        return bool(pyrage.decrypt(pyrage.encrypt(b"check", [parse_recipient(recipient)]), list(keys)))
    except pyrage.DecryptError:
        return False


async def _check_proof(settings: Settings) -> Finding:
    try:
        async with asyncio.timeout(PATIENCE_SECONDS), open_storage(settings, make_state=False) as storage:
            reasons = await key_reasons(settings, storage.stores)
    except (CoordinatorError, TimeoutError) as error:
        return _TOOLS.skipped("key proof", f"the bucket's notes cannot be read: {describe(error)}")
    if not reasons:
        return _TOOLS.ok("key proof", "the key of each recipient has opened a stored copy")
    return _TOOLS.warning("key proof", reasons[0].text, reasons[0].remedy)
