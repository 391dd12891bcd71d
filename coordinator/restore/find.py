"""Step 1 of a restore: turn a snapshot's name, a path, a URL or `latest` into the sources to try.

A name is not an identity: two clusters with the same node names and schedule make the same names. So the
sidecars decide which copies are of the same snapshot, and only those can replace each other.
"""

import asyncio
import contextlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import structlog

from coordinator.backends.directory import DirectoryBackend
from coordinator.config.repositories import LOCAL
from coordinator.core import names
from coordinator.core.errors import CoordinatorError, NotFoundError, UsageError
from coordinator.core.files import absolute
from coordinator.core.sqlite_files import write_ahead_log_size
from coordinator.core.threads import in_thread
from coordinator.core.times import now
from coordinator.repository.asking import ask_each, unless_hung
from coordinator.repository.copies import Copy, of_different_clusters, same_snapshot, sqlite_names
from coordinator.repository.histories import HistoryStart
from coordinator.repository.notes import history_starts, list_with_notes, with_known_suspicion
from coordinator.repository.repository import Repository, copies_of
from coordinator.repository.sidecars import decode_sidecar
from coordinator.restore.latest import best_first
from coordinator.restore.sources import RestoreSource, Stores, time_of

log = structlog.get_logger()

LATEST = "latest"
_OBJECT_URL = re.compile(r"(?!file:)[a-z][a-z0-9]*://")
NAME_CLASH_REMEDY = "to use that copy all the same, give its URL"


async def find(text: str, stores: Stores, *, skip_hash_check: bool = False) -> list[RestoreSource]:
    """Return the sources for a snapshot's name, a path, a URL or `latest`, best first.

    A URL other than a file's must lie in the folder of one of the `stores`. `skip_hash_check` applies only to
    a path or a URL: a copy found by name that has no trailer was cut short.
    """
    if text == LATEST:
        return await _find_latest(stores)
    if await is_name(text, stores):
        matches = await look_up(text, stores)
        if not matches.copies:
            raise no_copy_of(matches)
        return await sources_of(matches, matches.copies, stores)
    if _OBJECT_URL.match(text):
        sources = await _find_url(text, stores)
    elif time_of(stores):
        raise UsageError(
            f"--as-of reads only versioned S3 buckets, and {text} would be a file",
            "give a snapshot's name, an s3:// URL or 'latest'",
        )
    else:
        sources = [await _find_file(await in_thread(absolute, text.removeprefix("file://")), stores)]
    return [replace(source, exact=True, skip_hash_check=skip_hash_check) for source in sources]


async def is_name(text: str, stores: Stores | None = None) -> bool:
    """Whether the text is a snapshot's name, rather than `latest`, a URL or an existing file.

    A file of that name does not count if the `stores` are shown at an earlier time.
    """
    if "/" in text or not names.is_snapshot_name(text):
        return False
    return bool(stores and time_of(stores)) or not await in_thread(
        os.path.isfile, await in_thread(absolute, text)
    )


def stores_at(url: str, stores: Stores) -> Stores:
    """Return the shared stores in whose folder the URL lies. Two endpoints can have buckets of one name."""

    def folder(location: str) -> list[str]:
        return [part for part in names.folder_of(location).split("/") if part not in ("", ".")]

    return {
        name: one for name, one in stores.items() if one.shared and folder(one.location("")) == folder(url)
    }


async def _find_latest(stores: Stores) -> list[RestoreSource]:
    """Order all copies, best first. A store that cannot be listed is only a warning if another has copies."""

    async def read(store: Repository) -> tuple[list[Copy], list[HistoryStart]]:
        return await list_with_notes(store), await history_starts([store])

    answers = await ask_each(stores.values(), read, lambda answer: answer[0])
    copies = [copy for found, _ in answers.results.values() for copy in found]
    if answers.errors and not copies:
        raise _one_error(answers.errors.values())
    for name, error in answers.errors.items():
        log.warning("a store cannot be listed, and may hold a newer snapshot", store=name, error=str(error))
    starts = [start for _, found in answers.results.values() for start in found]
    ordered, warnings = best_first(copies, now(), starts, stores)
    for warning in warnings:
        log.warning(warning)
    empty = tuple(name for name, (found, _) in answers.results.items() if not found)
    return [RestoreSource(copy.location, copy, stores[copy.store], empty_stores=empty) for copy in ordered]


def _one_error(errors: Iterable[CoordinatorError]) -> CoordinatorError:
    """Return the first of several stores' errors, and log the others."""
    first, *others = errors
    for error in others:
        log.warning("a store cannot be read", error=str(error))
    return first


async def _find_url(url: str, stores: Stores) -> list[RestoreSource]:
    """Look the URL's last part up in the store whose location is the rest of the URL."""
    if not (holding := stores_at(url, stores)):
        known = ", ".join(store.location("") for store in stores.values() if store.shared) or "none"
        raise UsageError(
            f"{url} is not in the folder of a store in use ({known})",
            "add that folder to destinations, or 'coordinator fetch' the copy and name the file",
        )
    matches = await look_up(url.rpartition("/")[2], holding)
    return await sources_of(matches, matches.copies, stores)


async def _find_file(path: Path, stores: Stores) -> RestoreSource:
    """Return the source for a file, with its sidecar if it has one, and its store if it lies in one."""
    if not await in_thread(os.path.isfile, path):
        raise NotFoundError(f"{path} is not a file", "give a snapshot's name, a path, a URL or 'latest'")
    if await in_thread(write_ahead_log_size, path):
        real = await in_thread(path.resolve)
        raise UsageError(
            f"{path} is a SQLite database whose latest writes are in {real.name}-wal, which is not read",
            "take a snapshot with 'coordinator save', or join the two with sqlite3's VACUUM INTO",
        )
    location = f"file://{path}"
    if names.is_snapshot_name(path.name):
        for store in stores.values():
            if store.location(path.name) == location and (copy := await store.stat(path.name)):
                return RestoreSource.of(await with_known_suspicion(store, copy), store)
        # A directory destination keeps its sidecars inside, and a snapshot directory beside itself.
        root = Path(names.folder_of(str(path)))
        is_inside = await in_thread(os.path.isfile, (inside := root / names.METADATA_DIRECTORY) / path.name)
        backend = DirectoryBackend(root, metadata=inside if is_inside else None)
        backend.unlisted = path.parent
        elsewhere = Repository(backend, LOCAL, node="")
        with contextlib.suppress(CoordinatorError):
            if copy := await elsewhere.stat(path.name):
                return RestoreSource(location, await with_known_suspicion(elsewhere, copy))
    return RestoreSource(location)


@dataclass(frozen=True)
class NameMatches:
    """The copies that were found for a name, split by whether they are of the snapshot that is meant."""

    intended: Copy  # Says which snapshot is meant. It may be a local copy of which only the sidecar is left.
    copies: list[Copy]  # The copies of that snapshot, the local one first.
    clashes: list[Copy]  # Copies that have the name, and are not known to be of that snapshot.

    def describe_clash(self, other: Copy) -> str:
        """Return a message on why `other`, one of the `clashes`, is not used although its name matches."""
        if of_different_clusters(self.intended, other):
            return f"{other.location} has the same name, but is from another cluster ({_cluster_of(other)})"
        return f"{other.location} has the same name, but its sidecar or size does not show the same snapshot"


async def look_up(name: str, stores: Stores) -> NameMatches:
    """Find the copies of the snapshot with this name, in all stores that answer.

    The name means this machine's snapshot if it has one of that name, and else the one in the first shared
    store that has the name and its sidecar.
    """

    async def copies_in(store: Repository) -> list[Copy]:
        # Also with the zip suffix, which is easily left out.
        return await _fresh_copies(store, name) or await _fresh_copies(store, names.with_zip_suffix(name))

    answers = await ask_each(stores.values(), copies_in)
    found = [copy for copies in answers.results.values() for copy in copies]
    readable = [stores[store] for store in answers.results]
    if not found and (fuller := sqlite_names(name)):  # Only now, so that etcd's users ask no more.
        with contextlib.suppress(CoordinatorError):
            return await look_up(fuller[0], {store.name: store for store in readable})
    if answers.errors and not found:
        raise _one_error(answers.errors.values())
    for store, problem in answers.errors.items():
        log.warning("a store cannot be read, so its copy is left out", store=store, error=str(problem))
    if not found:
        places = " or ".join(store.location("") for store in stores.values())
        raise NotFoundError(f"there is no snapshot {name!r} in {places}", "'coordinator ls' shows the names")
    found.sort(key=lambda copy: (copy.shared, copy.name != name))
    intended = found[0]
    if intended.shared and not intended.origin:  # Its sidecar may be lost, and another store's still tell.
        elsewhere = (copy for copy in found if copy.origin and copy.store != found[0].store)
        intended = next((copy for copy in elsewhere if not of_different_clusters(found[0], copy)), intended)
    if intended.shared and (local := next((store for store in readable if not store.shared), None)):
        if lost := await _lost_local_copy(local, intended):
            intended = lost
        else:
            await _require_unambiguous(intended, local, stores[intended.store])
    copies = [copy for copy in found if copy is intended or same_snapshot(intended, copy)]
    if intended.origin:  # If another writer held the name, the upload took the next free second.
        lacking = [
            one for one in readable if one.shared and not any(copy.store == one.name for copy in copies)
        ]
        for listed in await asyncio.gather(*map(_list_if_allowed, lacking)):
            copies += [copy for copy in listed if same_snapshot(intended, copy)]
    return NameMatches(intended, copies, [copy for copy in found if copy not in copies])


async def sources_of(matches: NameMatches, copies: Iterable[Copy], stores: Stores) -> list[RestoreSource]:
    """Return the sources for some of the copies in `matches`, each with its suspect note if it has one."""
    clashes = tuple(map(matches.describe_clash, matches.clashes))
    noted = [await with_known_suspicion(stores[copy.store], copy) for copy in copies]
    return [RestoreSource(copy.location, copy, stores[copy.store], name_clashes=clashes) for copy in noted]


def no_copy_of(matches: NameMatches, where: str = "left") -> NotFoundError:
    """Build the error "there is no copy of <name> <where>", which also lists the name's `clashes`.

    `where` ends that sentence, as "left" does.
    """
    clashes = map(matches.describe_clash, matches.clashes)
    cause = "; ".join([f"there is no copy of {matches.intended.name!r} {where}", *clashes])
    return NotFoundError(cause, NAME_CLASH_REMEDY if matches.clashes else "'coordinator ls' shows the copies")


async def _fresh_copies(store: Repository, name: str) -> list[Copy]:
    """Look a name up past the cache. A good sidecar may have been put back beside an unchanged copy."""
    snapshot = names.snapshot_of(name)
    for form in (snapshot, snapshot + names.AGE_SUFFIX):
        await store.forget(form)
    return await copies_of(store, name)


async def _lost_local_copy(local: Repository, remote: Copy) -> Copy | None:
    """Rebuild a `Copy` from the local sidecar that has `remote`'s name, or return None if there is none.

    The local file is gone or empty, but its sidecar still shows which snapshot the name means on this
    machine.
    """
    name = names.snapshot_of(remote.name)
    try:
        metadata = decode_sidecar(await local.blobs.read(name))
    except CoordinatorError:
        return None
    lost = Copy(local.name, name, local.location(name), remote.size, remote.created, "", metadata)
    return lost if lost.origin else None


async def _require_unambiguous(remote: Copy, local: Repository, store: Repository) -> None:
    """Raise UsageError if the copy `remote`, found by name in `store`, is probably not the one that is meant.

    That is so if it is from another cluster than all local copies, and `store` also has this cluster's copy
    of the same round and node. The two uploads competed for the name, and ours was renamed.
    """
    if (origin := remote.origin) is None:
        return
    own = [copy for copy in await _list_if_allowed(local) if copy.origin]
    if not own or not all(of_different_clusters(remote, copy) for copy in own):
        return
    for copy in await _list_if_allowed(store):
        same_save = copy.origin and (copy.origin.round, copy.origin.node) == (origin.round, origin.node)
        if same_save and not of_different_clusters(copy, own[-1]):
            raise UsageError(
                f"{remote.location} is from another cluster ({_cluster_of(remote)}), and this cluster's copy "
                f"of that round is {copy.location}",
                "give the URL of the one that you mean",
            )


async def _list_if_allowed(store: Repository) -> list[Copy]:
    with contextlib.suppress(CoordinatorError):  # Credentials that may not list can still restore.
        return await unless_hung(store, store.list())
    return []


def _cluster_of(copy: Copy) -> str:
    ids = {"etcd id": copy.origin.etcd_cluster_id if copy.origin else "", "UID": copy.stated_uid}
    return ", ".join(f"{kind} {value}" for kind, value in ids.items() if value)
