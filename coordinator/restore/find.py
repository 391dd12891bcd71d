"""Finds the copies that a name stands for. Their sidecars decide, since two snapshots can have one name."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass

import structlog

from coordinator.config.repositories import StoreName
from coordinator.core import names
from coordinator.core.errors import CoordinatorError, NotFoundError, UsageError
from coordinator.repository.copies import Copy
from coordinator.repository.identity import of_different_clusters, same_snapshot
from coordinator.repository.repository import Repository, copies_of
from coordinator.repository.sidecars import decode_sidecar

log = structlog.get_logger()


@dataclass(frozen=True)
class Named:
    copies: list[Copy]  # Of the snapshot that is meant, the local one first.
    namesakes: list[Copy]  # They have the name, and are not known to be that snapshot.
    meant: Copy  # What the others were compared with.


async def look_up(name: str, stores: Mapping[StoreName, Repository]) -> Named:
    """A name means this machine's snapshot if it has one of that name, and else the one in S3."""
    found: list[Copy] = []
    errors: dict[StoreName, CoordinatorError] = {}
    for store in stores.values():
        try:
            # Also without its suffix, which is easily left out.
            found += await copies_of(store, name) or await copies_of(store, names.other_form(name))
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
    return Named(copies, [copy for copy in found if copy not in copies], meant)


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
