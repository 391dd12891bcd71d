"""Checks that what is encrypted to `encrypt-to` can be opened again."""

import asyncio
from collections.abc import Sequence
from typing import Any

import pyrage

from coordinator.config.settings import Settings
from coordinator.config.values import parse_recipient
from coordinator.core.errors import CoordinatorError, describe
from coordinator.core.threads import in_thread
from coordinator.repository.storage import open_storage
from coordinator.restore.config import RestoreConfig
from coordinator.status.check.findings import PATIENCE_SECONDS, Finding, Subject
from coordinator.status.key_proof import key_reasons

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
