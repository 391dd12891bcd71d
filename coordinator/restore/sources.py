"""From a name, a path or `latest` to the bytes that it stands for."""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import structlog

from coordinator.config.repositories import StoreName
from coordinator.config.s3 import clean_folder
from coordinator.core import names
from coordinator.core.disks import disk_at
from coordinator.core.errors import CoordinatorError, NotFoundError, PermanentError, UsageError, describe
from coordinator.core.files import absolute
from coordinator.core.threads import in_thread
from coordinator.core.times import now
from coordinator.repository.copies import Copy
from coordinator.repository.history_notes import history_starts
from coordinator.repository.local_store import LocalStore
from coordinator.repository.notes import list_with_notes, with_known_suspicion
from coordinator.repository.repository import Repository
from coordinator.restore.find import Named, describe_namesake, look_up
from coordinator.restore.latest import best_first
from coordinator.restore.readings import Reading

log = structlog.get_logger()

LATEST = "latest"
NAMESAKE_REMEDY = "to use that copy all the same, give its URL"
_CHUNK = 1 << 20


@dataclass(frozen=True)
class Source:
    """A copy in one of our stores, or any file."""

    location: str
    copy: Copy | None = None  # For a file elsewhere, what a sidecar beside it says.
    store: Repository | None = None
    exact: bool = False  # It was given by its path or URL.
    namesakes: tuple[str, ...] = ()  # Says which other copies have its name, and cannot stand in for it.
    reading: Reading | None = None  # Records what each read delivers.
    skip_hash_check: bool = False  # It may lack a trailer. A checksum that it does have must still match.

    @classmethod
    def of(cls, copy: Copy, store: Repository) -> "Source":
        return cls(copy.location, copy, store)

    def read(self) -> AsyncGenerator[bytes, None]:
        if self.store and self.copy:
            chunks = self.store.read(self.copy.name)
        else:
            chunks = _read_file(Path(self.location.removeprefix("file://")))
        return self.reading.follow(chunks) if self.reading else chunks


async def find(
    text: str, stores: Mapping[StoreName, Repository], *, skip_hash_check: bool = False
) -> list[Source]:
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
    named: Named, copies: Iterable[Copy], stores: Mapping[StoreName, Repository]
) -> list[Source]:
    """The sources for copies that were found by name, with any suspicion on them."""
    namesakes = tuple(describe_namesake(named.meant, other) for other in named.namesakes)
    return [replace(await _stored(copy, stores[copy.store]), namesakes=namesakes) for copy in copies]


def no_copy_of(named: Named, where: str = "left") -> NotFoundError:
    namesakes = [describe_namesake(named.meant, other) for other in named.namesakes]
    remedy = NAMESAKE_REMEDY if namesakes else "'coordinator ls' shows the copies"
    return NotFoundError("; ".join([f"there is no copy of {named.meant.name!r} {where}", *namesakes, remedy]))


async def _stored(copy: Copy, store: Repository) -> Source:
    return Source.of(await with_known_suspicion(store, copy), store)


async def _latest(stores: Mapping[StoreName, Repository]) -> list[Source]:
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
    return [Source.of(copy, stores[copy.store]) for copy in ordered]


async def _file(path: Path, local: Repository | None) -> Source:
    if not await in_thread(os.path.isfile, path):
        raise NotFoundError(
            f"{path} is not a file", "give a snapshot's name, a path, an s3:// URL or 'latest'"
        )
    location = f"file://{path}"
    if not names.is_snapshot_name(path.name):
        return Source(location)
    if local and local.location(path.name) == location and (copy := await local.stat(path.name)):
        return await _stored(copy, local)
    elsewhere = LocalStore(path.parent, "")
    with contextlib.suppress(CoordinatorError):
        if copy := await elsewhere.stat(path.name):
            return Source(location, await with_known_suspicion(elsewhere, copy))
    return Source(location)


async def _read_file(path: Path) -> AsyncGenerator[bytes, None]:
    try:
        async with disk_at(path.parent).open(lambda: path.open("rb")) as (reader, file):
            while chunk := await file.run(reader.read, _CHUNK):
                yield chunk
    except OSError as error:
        raise PermanentError(
            f"cannot read {path}: {describe(error)}", "check its permissions and its disk"
        ) from None
