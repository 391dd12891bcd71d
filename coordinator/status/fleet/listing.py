"""Lists one folder of the bucket in a bounded number of requests."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Protocol

from coordinator.backends.backend import Children, ListingPage, ObjectInfo, SmallObject
from coordinator.core import names
from coordinator.core.errors import PermanentError
from coordinator.journal.segments import SEGMENT_PREFIX

MOST_PAGES = 50  # Of one listing in a cluster's folder.
MOST_PAGES_ELSEWHERE = 5  # Of a folder that shows no sign of a cluster.
PAST_ALL = "~"  # Sorts after every character in a segment's label.


class Bucket(Protocol):
    """The calls that the fleet's status makes. None writes. `S3Backend` describes them."""

    def location(self, key: str) -> str: ...

    def now(self) -> datetime: ...

    async def page(self, prefix: str, *, after: str = "", token: str = "") -> ListingPage: ...

    async def stat(self, key: str) -> ObjectInfo | None: ...

    async def get(self, key: str, max_size: int) -> SmallObject | None: ...


@dataclass
class Folder:
    """What the listings of one folder showed."""

    prefix: str  # Empty, or ends with a slash.
    time: datetime  # When the listing began.
    copies: Children = field(default_factory=dict)  # Those of etcd and those of SQLite.
    metadata: Children = field(default_factory=dict)
    subfolders: list[str] = field(default_factory=list)
    is_cut: bool = False  # The folder itself has more entries than were listed.
    lacks_segments: bool = False  # `metadata` has only the first of the journal's segments.

    @property
    def name(self) -> str:
        return self.prefix.removesuffix("/")

    @property
    def metadata_prefix(self) -> str:
        return f"{self.prefix}{names.METADATA_DIRECTORY}/"

    @property
    def below(self) -> list[str]:
        """The prefixes of the subfolders in which other clusters may save."""
        own = names.METADATA_DIRECTORY, names.UNLISTED_FOLDER
        return [f"{self.prefix}{name}/" for name in dict.fromkeys(self.subfolders) if name not in own]


async def list_entries(bucket: Bucket, folder: Folder) -> None:
    """Fill in the folder's subfolders and its copies of etcd."""
    token = ""
    for count in range(1, MOST_PAGES + 1):
        page = await bucket.page(folder.prefix, token=token)
        folder.copies |= _copies(page.objects, "etcd")
        folder.subfolders += page.folders
        if not (token := page.token or ""):
            return
        if count >= MOST_PAGES_ELSEWHERE and not folder.copies:
            break
    folder.is_cut = True


async def list_areas(bucket: Bucket, folder: Folder) -> None:
    """Fill in the copies of SQLite, and then the sidecars and notes, which are written before their copy."""
    if folder.is_cut and folder.copies:
        raise _too_many(bucket, folder.prefix)
    if names.UNLISTED_FOLDER in folder.subfolders:
        listed, _ = await _list_around_journal(bucket, f"{folder.prefix}{names.UNLISTED_DIRECTORY}/")
        folder.copies |= _copies(listed, "sqlite")
    if names.METADATA_DIRECTORY in folder.subfolders:
        folder.metadata, folder.lacks_segments = await _list_around_journal(bucket, folder.metadata_prefix)


async def _list_around_journal(bucket: Bucket, prefix: str) -> tuple[Children, bool]:
    """List an area, but skip the segments that follow a page which ends in one. Tell whether any may have."""
    found: Children = {}
    after = token = ""
    for _ in range(MOST_PAGES):
        page = await bucket.page(prefix, after=after, token=token)
        found |= page.objects
        if not (token := page.token or ""):
            return found, bool(after)
        if not after and max(page.objects, default="").startswith(SEGMENT_PREFIX):
            after, token = SEGMENT_PREFIX + PAST_ALL, ""
    raise _too_many(bucket, prefix)


def _copies(objects: Children, datastore: names.DatastoreKind) -> Children:
    return {
        name: (etag, size)
        for name, (etag, size) in objects.items()
        if size
        and names.is_snapshot_name(name)
        and names.datastore_of(name) == datastore
        and len(name.encode(errors="replace")) <= names.MAX_FILE_NAME_BYTES
    }


def _too_many(bucket: Bucket, prefix: str) -> PermanentError:
    return PermanentError(f"the listing of {bucket.location(prefix)} has more than {MOST_PAGES} pages")
