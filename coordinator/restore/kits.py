"""Finds the recovery kits that belong to a point in time, and opens them."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from datetime import datetime

import structlog

from coordinator.core import age, names
from coordinator.core.errors import (
    CoordinatorError,
    DamagedError,
    NotFoundError,
    PermanentError,
    UnsupportedFormatError,
)
from coordinator.core.threads import in_thread
from coordinator.host.kit import Kit, unpack
from coordinator.repository.asking import Answers, ask_each, unless_hung
from coordinator.repository.copies import Copy
from coordinator.repository.kits import StoredKit, list_kits
from coordinator.repository.repository import Repository
from coordinator.restore.decryption import NoKeyError, record_proof
from coordinator.restore.sources import RestoreSource, Stores

log = structlog.get_logger()


async def ask_for_kits(stores: Stores) -> Answers[list[StoredKit]]:
    """Return each store's kits, or its error. A kit whose note is lost gets that of another store."""
    answers = await ask_each(stores.values(), list_kits)
    notes = {kit.label: kit.note for kits in answers.results.values() for kit in kits if kit.has_note}
    for kits in answers.results.values():
        kits[:] = [kit if kit.has_note else replace(kit, note=notes.get(kit.label, kit.note)) for kit in kits]
    return answers


async def all_kits(stores: Stores) -> list[StoredKit]:
    """List the kits of all stores. A kit appears once for each store that holds it.

    A store that cannot be listed is a warning if another has kits. Otherwise its error is raised, since it
    may have the only ones.
    """
    answers = await ask_for_kits(stores)
    found = [kit for kits in answers.results.values() for kit in kits]
    if answers.errors and not found:
        raise next(iter(answers.errors.values()))
    for name, error in answers.errors.items():
        log.warning(
            "a store cannot be listed, and may hold other recovery kits", store=name, error=str(error)
        )
    return found


def named(kits: Iterable[StoredKit], label: str) -> list[StoredKit]:
    """Return the kit with this name, once for each store that holds it."""
    return [kit for kit in kits if kit.label == label]


def kits_for(
    kits: Iterable[StoredKit], cluster_uid: str, time: datetime, token_hashes: Iterable[str] = ()
) -> dict[str, list[StoredKit]]:
    """Return, for each node, its kits that may fit a cluster's state at `time`, the likeliest first.

    That is the last kit from before `time`, then the later ones, then the earlier ones. But if the next kit
    has something that this one lacks, and lacks nothing else, it comes first. The copies of one kit in
    several stores follow each other, the damaged ones last.
    """
    tokens, by_node = set(token_hashes), dict[str, dict[str, list[StoredKit]]]()
    for kit in sorted(kits, key=lambda kit: (kit.note.time, bool(kit.damage))):
        if _fits(kit.note.cluster_uid, kit.note.token_hash, cluster_uid, tokens):
            by_node.setdefault(kit.note.node, {}).setdefault(kit.label, []).append(kit)

    def ranked(own: list[list[StoredKit]]) -> list[StoredKit]:
        earlier = [copies for copies in reversed(own) if copies[0].note.time <= time]
        order = [*earlier[:1], *own[len(earlier) :]]
        best = 0
        while best + 1 < len(order) and _lacks_less(order[best + 1][0], order[best][0]):
            best += 1
        order.insert(0, order.pop(best))
        return [kit for copies in (*order, *earlier[1:]) for kit in copies]

    return {node: ranked(list(own.values())) for node, own in by_node.items()}


def _fits(own_uid: str, own_token: str, cluster_uid: str, token_hashes: Collection[str]) -> bool:
    """Whether a kit may be of this cluster and have one of these tokens. Empty values are not known."""
    return len({cluster_uid, own_uid} - {""}) <= 1 and (not token_hashes or own_token in {*token_hashes, ""})


def _lacks_less(kit: StoredKit, other: StoredKit) -> bool:
    return kit.has_note and not kit.damage and set(kit.note.missing) < set(other.note.missing)


async def open_kit(
    stored: StoredKit, keys: age.AgeKeys, sha256: str = "", *, proof_in: Repository | None = None
) -> Kit:
    """Download, check, decrypt and parse a kit, and note in its store which keys have opened it.

    `sha256` is the hash that the encrypted archive must have, if the caller knows one. Raises `NoKeyError`
    if no key opens it, `DamagedError` if it is not what was stored, and `UnsupportedFormatError` if a later
    release wrote it. `proof_in` is another store to take that note.
    """
    location, note = stored.location, stored.note
    recipients = f" of {' or '.join(one[:80] for one in note.recipients[:5])}" if note.recipients else ""
    if not keys:
        raise NoKeyError(
            f"the recovery kit {stored.label} is encrypted",
            f"give the private key{recipients} with --identity-file",
        )
    encrypted = await stored.read()
    is_expected = stored.matches(encrypted) and sha256 in ("", hashlib.sha256(encrypted).hexdigest())
    if not (is_expected and encrypted.startswith(age.AGE_MAGICS)):
        raise DamagedError(
            f"the recovery kit {location} is damaged or was replaced: its checksum does not match",
            "use another kit from 'coordinator kit ls', or an older version of the bucket with --as-of",
        )
    archive = await in_thread(age.decrypt_bytes, encrypted, keys)
    if archive is None:
        raise NoKeyError(
            f"no key in identity-file opens the recovery kit {location}",
            f"add the private key{recipients} to that file",
        )
    try:
        kit = await in_thread(unpack, archive)
    except (DamagedError, UnsupportedFormatError) as error:
        raise type(error)(f"cannot use {location}: {error.cause}", error.remedy) from None
    opened_by = await in_thread(age.recipients_that_open, encrypted[: age.AGE_HEAD_BYTES], keys)
    as_copy = Copy(stored.store.name, stored.label, location, len(encrypted), note.time, note.node)
    await record_proof(RestoreSource.of(as_copy, proof_in or stored.store), opened_by)
    return kit


def _log_warning(text: str) -> None:
    log.warning(text)


async def open_first(
    candidates: Sequence[StoredKit],
    keys: age.AgeKeys,
    warn: Callable[[str], None] = _log_warning,
    *,
    cluster_uid: str = "",
    token_hashes: Collection[str] = (),
) -> tuple[StoredKit, Kit]:
    """Open the first of `candidates` that opens, and is of this cluster and has one of these tokens.

    `warn` is told of each one that was passed over. If none is left, the first one's error is raised.
    """
    failures: list[tuple[StoredKit, CoordinatorError]] = []
    for index, stored in enumerate(candidates):
        has_other = any(other.store is not stored.store for other in candidates[index + 1 :])
        # Only a shared store keeps proofs, and the local copy comes first.
        shared = (one.store for one in named(candidates[index:], stored.label) if one.store.shared)
        try:
            opening = open_kit(stored, keys, proof_in=next(shared, None))
            kit = await (unless_hung(stored.store, opening) if has_other else opening)
            # The note may be lost, and then told neither.
            token = (kit.read_role("token") or b"").decode(errors="replace")
            if not _fits(
                kit.manifest.cluster_uid, token and names.token_hash(token), cluster_uid, token_hashes
            ):
                raise PermanentError(f"the recovery kit {stored.location} is of another cluster or token")
        except CoordinatorError as error:
            failures.append((stored, error))
            continue
        for failed, cause in failures:
            instead = f"its copy in {stored.store.name}" if failed.label == stored.label else "another kit"
            if failed.note.time != stored.note.time:
                instead = f"{'an older' if stored.note.time < failed.note.time else 'a later'} kit"
            warn(f"{cause.cause}; using {instead} instead: {stored.label}")
        return stored, kit
    if not failures:
        raise NotFoundError("there is no such recovery kit", "'coordinator kit ls' lists them")
    raise failures[0][1]
