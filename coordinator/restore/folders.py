"""Looks for the folders that do hold snapshots, when the one that the settings name has none.

After a disaster, the bucket's name is often known and the folder's is not. A bucket can hold anything else
too, so the search is bounded, and what the keys may not list is passed over.
"""

import asyncio
import contextlib
import re
from dataclasses import dataclass, field

from coordinator.backends.backend import Backend, FolderPage
from coordinator.config.repositories import place_settings
from coordinator.core import names
from coordinator.core.errors import CoordinatorError
from coordinator.core.times import format_time
from coordinator.repository.repository import Repository
from coordinator.restore.sources import Stores, time_of

MOST_LISTED = 64  # Folders of one store. In S3, each is one request.
MOST_NAMED = 10
_AT_ONCE = 8
_SECONDS = 10
_LIKELY = re.compile("etcd|snap|backup|k3s|rke2|k8s|kube|cluster", re.IGNORECASE)


async def other_folders(stores: Stores) -> str:
    """Return a clause that names the folders with snapshots around each remote store that has none.

    It is empty if there are no such folders. It raises nothing, and takes at most `_SECONDS`.
    """
    remotes = [] if time_of(stores) else [store for store in stores.values() if store.shared]
    return "; ".join(filter(None, await asyncio.gather(*map(_describe, remotes))))


async def _describe(store: Repository) -> str:
    search = _Search(store.backend)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_SECONDS):
            await search.run()
    if not search.found:
        return ""
    newest_first = sorted(search.found, key=lambda prefix: (search.found[prefix], prefix), reverse=True)
    listed = [f"{store.backend.location(one)} ({search.shown[one]})" for one in newest_first[:MOST_NAMED]]
    if more := newest_first[MOST_NAMED:]:
        listed.append(f"and {len(more)} more")
    partly = "; not every folder was searched" if search.is_unfinished else ""
    return (
        f"{store.location('')} has no snapshots, but these folders do: {', '.join(listed)}{partly} "
        f"(give one in {place_settings(store.name)})"
    )


@dataclass
class _Search:
    """Lists a backend's own folder, those above it, and then their subfolders, the likeliest first."""

    backend: Backend
    found: dict[str, float] = field(default_factory=dict)  # The time of the newest snapshot, by prefix.
    shown: dict[str, str] = field(default_factory=dict)
    is_unfinished: bool = True

    async def run(self) -> None:
        own = self.backend.prefix
        page = await self._list(own)
        if page is None or any(map(names.is_snapshot_name, page.objects)):
            return
        # Above a directory lies the rest of the machine, and above a folder only its bucket.
        above = [own[: end.end()] for end in re.finditer("^|/", own)] if self.backend.remote else []
        seen, waiting, is_cut = {own}, [*reversed(above), *_below(own, page)], page.has_more
        while (waiting := [one for one in dict.fromkeys(waiting) if one not in seen]) and len(
            seen
        ) < MOST_LISTED:
            waiting.sort(key=lambda one: (one not in above, not _LIKELY.search(one), one.count("/")))
            batch = waiting[: min(_AT_ONCE, MOST_LISTED - len(seen))]
            seen.update(batch)
            for prefix, listed in zip(batch, await asyncio.gather(*map(self._list, batch)), strict=True):
                if listed:
                    self._note(prefix, listed)
                    waiting += _below(prefix, listed)
                    is_cut |= listed.has_more and prefix not in self.found
        self.is_unfinished = bool(waiting) or is_cut

    async def _list(self, prefix: str) -> FolderPage | None:
        """List a folder. The copies of SQLite, which lie further down, count as its own objects."""
        with contextlib.suppress(CoordinatorError):
            page = await self.backend.first_page(prefix)
            if names.UNLISTED_FOLDER not in page.folders:
                return page
            unlisted = await self.backend.first_page(f"{prefix}{names.UNLISTED_DIRECTORY}/")
            folders = [name for name in page.folders if name != names.UNLISTED_FOLDER]
            return FolderPage([*page.objects, *unlisted.objects], folders, page.has_more or unlisted.has_more)
        return None

    def _note(self, prefix: str, page: FolderPage) -> None:
        if times := list(filter(None, map(names.time_in_name, page.objects))):
            self.found[prefix] = max(times).timestamp()
            whole = f"{len(times)}, the newest of {format_time(max(times))}"
            self.shown[prefix] = f"at least {len(times)}" if page.has_more else whole


def _below(prefix: str, page: FolderPage) -> list[str]:
    return [f"{prefix}{name}/" for name in page.folders if name and not name.startswith(".")]
