"""Finds the copies that a name stands for. Their sidecars decide, since two snapshots can have one name."""

import asyncio
import contextlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import structlog

from coordinator.config.repositories import StoreName
from coordinator.config.s3 import clean_folder
from coordinator.core import names
from coordinator.core.errors import CoordinatorError, NotFoundError, UsageError
from coordinator.core.files import absolute
from coordinator.core.threads import in_thread
from coordinator.core.times import now
from coordinator.repository.copies import Copy, of_different_clusters, same_snapshot
from coordinator.repository.notes import history_starts, list_with_notes, with_known_suspicion
from coordinator.repository.repository import Repository, copies_of
from coordinator.repository.sidecars import decode_sidecar
from coordinator.repository.storage import LocalStore
from coordinator.restore.latest import best_first
from coordinator.restore.sources import RestoreSource

log = structlog.get_logger()


@dataclass(frozen=True)
class NameMatches:
    copies: list[Copy]  # Of the snapshot that is meant, the local one first.
    namesakes: list[Copy]  # They have the name, and are not known to be that snapshot.
    meant: Copy  # What the others were compared with.


async def look_up(name: str, stores: Mapping[StoreName, Repository]) -> NameMatches:
    """A name means this machine's snapshot if it has one of that name, and else the one in S3."""
    found: list[Copy] = []
    errors: dict[StoreName, CoordinatorError] = {}
    for store in stores.values():
        try:
            # Also without its suffix, which is easily left out.
            found += await copies_of(store, name) or await copies_of(store, names.with_zip_suffix(name))
        except CoordinatorError as error:
            errors[store.name] = error
    if errors and not found:
        raise next(iter(errors.values()))
    for problem in errors.values():
        log.warning("a store cannot be read, so its copy is left out", error=str(problem))
    if not found:
        places = " or ".join(store.location("") for store in stores.values())
        raise NotFoundError(f"there is no snapshot {name!r} in {places}", "'coordinator ls' shows the names")
    found.sort(key=lambda copy: (copy.store != "local", copy.name != name))
    meant = found[0]
    local, s3 = (None if kind in errors else stores.get(kind) for kind in ("local", "s3"))
    if local and s3 and meant.store == "s3":
        if lost := await _lost_local_copy(local, meant):
            meant = lost
        else:
            await _require_unambiguous(meant, local, s3)
    copies = [copy for copy in found if copy is meant or same_snapshot(meant, copy)]
    if s3 and meant.origin and not any(copy.store == "s3" for copy in copies):
        # If another writer held the name, the upload took the next free second.
        copies += [copy for copy in await _listed(s3) if same_snapshot(meant, copy)]
    return NameMatches(copies, [copy for copy in found if copy not in copies], meant)


def describe_namesake(meant: Copy, other: Copy) -> str:
    if of_different_clusters(meant, other):
        return f"{other.location} has the same name, but is from another cluster ({_cluster_of(other)})"
    return f"{other.location} has the same name, but its sidecar or size does not show the same snapshot"


async def _lost_local_copy(local: Repository, remote: Copy) -> Copy | None:
    """A local copy that is gone or empty, as the sidecar that it left describes it."""
    name = names.snapshot_of(remote.name)
    try:
        metadata = decode_sidecar(await local.blobs.read(name))
    except CoordinatorError:
        return None
    lost = Copy("local", name, local.location(name), remote.size, remote.created, "", metadata)
    return lost if lost.origin else None


async def _require_unambiguous(remote: Copy, local: Repository, s3: Repository) -> None:
    """Refuse another cluster's copy if this machine's cluster saved the same round of the same node."""
    if (origin := remote.origin) is None:
        return
    own = [copy for copy in await _listed(local) if copy.origin]
    if not own or not all(of_different_clusters(remote, copy) for copy in own):
        return
    for copy in await _listed(s3):
        same_turn = copy.origin and (copy.origin.round, copy.origin.node) == (origin.round, origin.node)
        if same_turn and not of_different_clusters(copy, own[-1]):
            raise UsageError(
                f"{remote.location} is from another cluster ({_cluster_of(remote)}), and this cluster's copy "
                f"of that round is {copy.location}",
                "give the URL of the one that you mean",
            )


async def _listed(store: Repository) -> list[Copy]:
    with contextlib.suppress(CoordinatorError):  # A key that may only read single objects can still restore.
        return await store.list()
    return []


def _cluster_of(copy: Copy) -> str:
    ids = {"etcd id": copy.origin.etcd_cluster_id if copy.origin else "", "UID": copy.stated_uid}
    return ", ".join(f"{kind} {value}" for kind, value in ids.items() if value)


LATEST = "latest"

NAMESAKE_REMEDY = "to use that copy all the same, give its URL"


async def find(
    text: str, stores: Mapping[StoreName, Repository], *, skip_hash_check: bool = False
) -> list[RestoreSource]:
    """What to try, best first.

    An s3:// URL must be in the S3 store, which the caller points at its folder.
    `skip_hash_check` applies only to a path or a URL: a copy found by name that has no trailer was cut short.
    """
    if text == LATEST:
        return await _latest(stores)
    if text.startswith("s3://"):
        folder, _, name = text.rpartition("/")
        s3 = stores.get("s3")
        if s3 is None or clean_folder(s3.location("")) != clean_folder(folder):
            raise UsageError(
                f"{text} is not in the S3 folder in use", "'coordinator fetch' it, and name the file"
            )
        named = await look_up(name, {"s3": s3})
        sources = await sources_of(named, named.copies, stores)
        return [replace(source, exact=True, skip_hash_check=skip_hash_check) for source in sources]
    if not await is_name(text):
        path = await in_thread(absolute, text.removeprefix("file://"))
        return [replace(await _file(path, stores.get("local")), exact=True, skip_hash_check=skip_hash_check)]
    named = await look_up(text, stores)
    if not named.copies:
        raise no_copy_of(named)
    return await sources_of(named, named.copies, stores)


async def is_name(text: str) -> bool:
    """Whether this is a snapshot's name, rather than 'latest', a URL or a file."""
    if "/" in text or not names.is_snapshot_name(text):
        return False
    return not await in_thread(os.path.isfile, await in_thread(absolute, text))


async def sources_of(
    named: NameMatches, copies: Iterable[Copy], stores: Mapping[StoreName, Repository]
) -> list[RestoreSource]:
    """The sources for copies that were found by name, with any suspicion on them."""
    namesakes = tuple(describe_namesake(named.meant, other) for other in named.namesakes)
    return [replace(await _stored(copy, stores[copy.store]), namesakes=namesakes) for copy in copies]


def no_copy_of(named: NameMatches, where: str = "left") -> NotFoundError:
    namesakes = [describe_namesake(named.meant, other) for other in named.namesakes]
    remedy = NAMESAKE_REMEDY if namesakes else "'coordinator ls' shows the copies"
    return NotFoundError("; ".join([f"there is no copy of {named.meant.name!r} {where}", *namesakes, remedy]))


async def _stored(copy: Copy, store: Repository) -> RestoreSource:
    return RestoreSource.of(await with_known_suspicion(store, copy), store)


async def _latest(stores: Mapping[StoreName, Repository]) -> list[RestoreSource]:
    listed = await asyncio.gather(*map(list_with_notes, stores.values()), return_exceptions=True)
    copies = [copy for found in listed if isinstance(found, list) for copy in found]
    for error in listed:
        if isinstance(error, BaseException):
            if not (copies and isinstance(error, CoordinatorError)):
                raise error
            log.warning("a store cannot be listed, and may hold a newer snapshot", error=str(error))
    ordered, warnings = best_first(copies, now(), starts=await history_starts(stores.values()))
    for warning in warnings:
        log.warning(warning)
    return [RestoreSource.of(copy, stores[copy.store]) for copy in ordered]


async def _file(path: Path, local: Repository | None) -> RestoreSource:
    if not await in_thread(os.path.isfile, path):
        raise NotFoundError(
            f"{path} is not a file", "give a snapshot's name, a path, an s3:// URL or 'latest'"
        )
    location = f"file://{path}"
    if not names.is_snapshot_name(path.name):
        return RestoreSource(location)
    if local and local.location(path.name) == location and (copy := await local.stat(path.name)):
        return await _stored(copy, local)
    elsewhere = LocalStore(path.parent, "")
    with contextlib.suppress(CoordinatorError):
        if copy := await elsewhere.stat(path.name):
            return RestoreSource(location, await with_known_suspicion(elsewhere, copy))
    return RestoreSource(location)
