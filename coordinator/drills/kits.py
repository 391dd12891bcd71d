"""Checks stored recovery kits: their bytes against their notes and, with a key, that they open.

A kit has no bearing on the verdict on a copy. As with a copy, it is marked damaged only if a second read
gives the same wrong bytes.
"""

import contextlib
from collections.abc import Collection, Sequence
from datetime import datetime
from pathlib import Path

import structlog

from coordinator.config.settings import Settings
from coordinator.core.age import AgeKeys
from coordinator.core.errors import CoordinatorError, DamagedError, NotFoundError, TransientError
from coordinator.core.threads import in_thread
from coordinator.drills.choice import kit_is_of_cluster
from coordinator.drills.kit_results import KitReport, KitResult
from coordinator.drills.verify import confirm_blob
from coordinator.repository.copies import Copy
from coordinator.repository.kits import KitDamage, StoredKit, archive_name, list_kits
from coordinator.repository.repository import Repository
from coordinator.restore.decryption import NoKeyError, load_identities
from coordinator.restore.kits import kits_for, open_kit
from coordinator.restore.sources import ReadChecksum

log = structlog.get_logger()

_MAX_TRIES = 3  # For one node, until a kit is intact and complete.
_MAX_DRILLED = 20  # In one store.
_WRONG_BYTES = "its bytes do not match the SHA-256 in its note"


async def usable_keys(identity_file: Path | None) -> AgeKeys:
    """Return the private keys in the file. One that cannot be used gives none, as other checks report it."""
    with contextlib.suppress(CoordinatorError):
        return await in_thread(load_identities, identity_file) if identity_file else []
    return []


async def check_kit(stored: StoredKit, keys: AgeKeys, *, record: bool = True) -> KitResult | None:
    """Check one kit, or return None if it has been deleted meanwhile. Raises no `CoordinatorError`.

    With `record`, wrong bytes are noted in the store, and right ones lift such a note.
    """
    outcome = KitResult(location=stored.location, node=stored.note.node, missing=stored.note.missing)
    try:
        encrypted = await stored.read()
        if not (is_intact := stored.matches(encrypted)):
            await confirm_blob(stored.store, archive_name(stored.label), ReadChecksum.of(encrypted))
            outcome.result, outcome.detail = "damaged", _WRONG_BYTES
        if record and is_intact == bool(stored.damage):
            await _record(stored, is_intact=is_intact)
        if is_intact and keys:
            outcome.missing, outcome.opened = (await open_kit(stored, keys)).manifest.missing, True
    except NotFoundError:
        return None
    except NoKeyError:  # The key may be meant for the snapshots alone.
        outcome.detail = "no key in identity-file opens it"
    except DamagedError as error:
        outcome.result, outcome.detail = "damaged", error.cause
    except CoordinatorError as error:
        outcome.result, outcome.detail = "inconclusive", str(error)
    return outcome


async def _record(stored: StoredKit, *, is_intact: bool) -> None:
    note = KitDamage(detail=_WRONG_BYTES, time=stored.store.now().replace(microsecond=0), repaired=is_intact)
    try:
        await stored.store.notes.put(stored.label, note)
    except CoordinatorError as error:
        log.warning("the result could not be recorded", location=stored.location, error=str(error))


def _of_cluster(kits: Sequence[StoredKit], uid: str, tokens: Collection[str]) -> list[StoredKit]:
    return [
        kit
        for kit in kits
        if kit.has_note and kit_is_of_cluster(kit.note.cluster_uid, kit.note.token_hash, uid, tokens)
    ]


async def drill_kits(store: Repository, settings: Settings, uid: str, skipped_nodes: Collection[str]) -> None:
    """Check the newest kits of the cluster with `uid` in a store. Raise at the end if one gave no verdict."""
    kits = [kit for kit in _of_cluster(await list_kits(store), uid, ()) if kit.note.node not in skipped_nodes]
    keys, unread = await usable_keys(settings.identity_file), ""
    for kit in kits[-_MAX_DRILLED:]:
        if outcome := await check_kit(kit, keys):
            report = log.info if outcome.result == "good" else log.error
            report(
                "kit drill ended", **outcome.model_dump(include={"location", "result", "opened", "detail"})
            )
            unread = outcome.detail if outcome.result == "inconclusive" else unread
    if unread:
        raise TransientError(unread)


async def report_on_kits(
    store: Repository, copy: Copy, uid: str, tokens: Collection[str], keys: AgeKeys, *, record: bool
) -> KitReport:
    """Check the kits in `store` that fit a snapshot, whose cluster has `uid` and whose data has `tokens`.

    Each node's newest kit is read too, even if it does not fit, so that a new recipient's key gets proven.
    """
    ours = _of_cluster(await list_kits(store), uid, tokens)
    with_token = [kit for kit in ours if not tokens or kit.note.token_hash in tokens]
    checked: dict[str, KitResult | None] = {}
    for candidates in kits_for(with_token, uid, copy.created).values():
        for kit in _not_outdated(candidates, copy.created)[:_MAX_TRIES]:
            outcome = checked[kit.label] = await check_kit(kit, keys, record=record)
            if outcome and outcome.is_usable:
                break
    fitting = list(filter(None, checked.values()))
    for kit in {kit.note.node: kit for kit in ours}.values():
        if kit.label not in checked:
            checked[kit.label] = await check_kit(kit, keys, record=record)
    fits, summary = _summarize(fitting, has_others=bool(ours))
    return KitReport(fits=fits, summary=summary, kits=list(filter(None, checked.values())))


def _not_outdated(kits: Sequence[StoredKit], time: datetime) -> list[StoredKit]:
    """Leave out a node's kits that had been replaced by `time`, since they may lack a key of that time."""
    last = max((kit.note.time for kit in kits if kit.note.time <= time), default=time)
    return [kit for kit in kits if kit.note.time >= last]


def _summarize(fitting: Sequence[KitResult], *, has_others: bool) -> tuple[bool | None, str]:
    if usable := [kit for kit in fitting if kit.is_usable]:
        nodes = ", ".join(sorted(kit.node for kit in usable))
        if all(kit.opened for kit in usable):
            return True, f"fits, and was opened (from {nodes})"
        return True, f"fits (from {nodes}). Not opened: give its --identity-file to prove the key."
    if unread := [kit for kit in fitting if kit.result == "inconclusive"]:
        return None, f"not known: {unread[0].detail}"
    if incomplete := [kit for kit in fitting if kit.result == "good"]:
        why = f"that of {incomplete[0].node} lacks {'; '.join(incomplete[0].missing)}"
    elif fitting:
        why = "damaged"
    else:
        why = "none has this snapshot's token" if has_others else "none (see recovery-kit-to)"
    return False, f"{why}, so this store alone would not rebuild the cluster"
