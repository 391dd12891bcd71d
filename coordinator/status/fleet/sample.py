"""Reads the few sidecars and notes of a folder that decide its clusters' verdicts.

The names in a listing give each copy's time and *series*, which is its `<prefix>-<node>`. That is enough to
choose what to read. The reading itself is the ordinary code of a `Repository`, on a backend that shows only
the chosen objects.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime

from coordinator.backends.backend import Backend, Children, ObjectInfo, SmallObject
from coordinator.config.repositories import S3
from coordinator.core import names
from coordinator.core.times import CLOCK_TOLERANCE, from_milliseconds, to_milliseconds
from coordinator.repository.copies import Copy, checked_time, of_different_clusters
from coordinator.repository.histories import HistoryStart
from coordinator.repository.kit_notes import KitDamage, KitNote
from coordinator.repository.kits import archive_name
from coordinator.repository.note_types import Drill, KeyProof, Note, Suspicion, label_of, note_name
from coordinator.repository.notes import list_with_notes, starts_in
from coordinator.repository.repository import Repository
from coordinator.status.fleet.listing import Bucket, Folder

MOST_SERIES = 24  # Of those with several copies, as a schedule makes them.
MOST_SINGLE = 3  # Of the copies that have a name of their own.
MOST_STEPS = 12  # Of the search for a node's good copy, and of that for the start of a history.
MOST_NOTES = 8  # Of the notes on histories.
MOST_PROOFS = 32
KITS_PER_NODE = 3
MOST_KITS = 24


class _View(Backend):
    """Shows the chosen objects of a listed folder. It makes a request only to read one, and never writes."""

    keeps_labels = False  # So that no copy needs a HEAD. Our sidecars repeat the labels.

    def __init__(self, bucket: Bucket, folder: Folder) -> None:
        self._bucket, self.prefix = bucket, folder.prefix
        self.shown: Children = {}  # By the whole key.

    def location(self, key: str) -> str:
        return self._bucket.location(key)

    async def list(self, prefix: str, accept: Callable[[str], bool] = bool) -> Children:
        below = ((key[len(prefix) :], facts) for key, facts in self.shown.items() if key.startswith(prefix))
        return {name: facts for name, facts in below if "/" not in name and accept(name)}

    async def stat(self, key: str) -> ObjectInfo | None:
        return ObjectInfo(*self.shown[key], {}) if key in self.shown else None

    async def get(self, key: str, max_size: int) -> SmallObject | None:
        return await self._bucket.get(key, max_size) if key in self.shown else None


class Sample:
    """The copies of a folder that have been read so far, with their notes, and the choice of further ones."""

    def __init__(self, bucket: Bucket, folder: Folder) -> None:
        self._folder, self._view = folder, _View(bucket, folder)  # type: ignore[abstract]
        self.store = Repository(self._view, S3)
        self.copies: list[Copy] = []  # The oldest first.
        self.starts: list[HistoryStart] = []
        self.has_all_kits = True
        self._chosen: set[str] = set()
        # A copy without a sidecar is never ours. The oldest are first.
        self._names = sorted(folder.copies.keys() & folder.metadata.keys(), key=_age_order)
        self._series: dict[str, list[str]] = defaultdict(list)
        for name in self._names:
            self._series[names.without_time(name)].append(name)

    async def read(self) -> None:
        """Read the newest copies, and as many older ones as it takes to find good ones and any wipe."""
        self.show(self._labelled(HistoryStart)[-MOST_NOTES:])
        self.show(self._labelled(KeyProof)[:MOST_PROOFS])
        self._show_kits()
        self.starts = await starts_in(self.store)
        await self.add(self._first_choice())
        for choose in (self._behind_flawed, self._between_clusters):
            for _ in range(MOST_STEPS):
                if not await self.add(choose()):
                    break

    async def add(self, chosen: Iterable[str]) -> bool:
        """Read these copies' sidecars and notes. Return False if all had been read before."""
        if not (new := set(chosen) - self._chosen):
            return False
        self._chosen |= new
        for name in new:
            is_sqlite = names.datastore_of(name) == "sqlite"
            key = self._view.unlisted_key(name) if is_sqlite else self._view.key(name)
            self._view.shown[key] = self._folder.copies[name]
            self.show([name, note_name(Drill, label_of(name)), note_name(Suspicion, label_of(name))])
        self.copies = await list_with_notes(self.store)
        return True

    def show(self, wanted: Iterable[str]) -> None:
        """Let `store` see those of these objects of the metadata area that exist."""
        listed = self._folder.metadata
        self._view.shown |= {self._view.metadata_key(name): listed[name] for name in wanted if name in listed}

    def last_before(self, time: datetime) -> list[str]:
        """Return the name of the newest copy from before `time`, if there is one."""
        return [name for name in self._names if checked_time(name) <= time][-1:]

    def _labelled(self, kind: type[Note]) -> list[str]:
        return sorted(name for name in self._folder.metadata if name.startswith(note_name(kind, "")))

    def _show_kits(self) -> None:
        by_node: dict[str, list[tuple[datetime, str]]] = defaultdict(list)
        for name in self._labelled(KitNote):
            label = name.removeprefix(note_name(KitNote, ""))
            if kit := KitNote.from_label(label, 0):
                by_node[kit.node].append((kit.time, label))
        newest = sorted(kit for kits in by_node.values() for kit in sorted(kits)[-KITS_PER_NODE:])[
            -MOST_KITS:
        ]
        self.has_all_kits = len(newest) == sum(map(len, by_node.values()))
        for _, label in newest:
            self.show([archive_name(label), note_name(KitNote, label), note_name(KitDamage, label)])

    def _first_choice(self) -> list[str]:
        """Choose the ends of each series, its last drilled copy, and both sides of each history's start."""
        newest_last = sorted(self._series.values(), key=lambda series: _age_order(series[-1]))
        chosen = [series[0] for series in newest_last if len(series) == 1][-MOST_SINGLE:]
        for series in [series for series in newest_last if len(series) > 1][-MOST_SERIES:]:
            chosen += [series[0], *series[-2:], *self._drilled(series)[-1:]]
        chosen += [*self._names[:1], *self._drilled(self._names)[-1:]]
        for start in self.starts:
            if 0 < start.began <= to_milliseconds(self._folder.time + CLOCK_TOLERANCE):
                began = from_milliseconds(start.began - 1000)  # A name's time is cut to the second.
                chosen += self.last_before(began)
                chosen += [name for name in self._names if checked_time(name) > began][:1]
        return chosen

    def _drilled(self, among: Sequence[str]) -> list[str]:
        return [name for name in among if note_name(Drill, label_of(name)) in self._folder.metadata]

    def _behind_flawed(self) -> list[str]:
        """Choose, for each node whose newest good copy may be unread, the newest copy that is unread."""
        limit = self._folder.time + CLOCK_TOLERANCE
        good = {c.name for c in self.copies if c.origin and c.trusted and c.created <= limit}
        origins = [copy.origin for copy in reversed(self.copies) if copy.origin]
        nodes = dict.fromkeys(node for origin in origins for node in (origin.node, *origin.members))
        groups = [
            [name for name in self._names if names.without_time(name).endswith(f"-{node}")]
            for node in list(nodes)[:MOST_SERIES]
        ]
        chosen = []
        for group in groups or [self._names]:
            newer = itertools.takewhile(lambda name: name not in good, reversed(group))
            chosen += [name for name in newer if name not in self._chosen][:1]
        return chosen

    def _between_clusters(self) -> list[str]:
        """Choose the copy halfway between the last two neighbours in a series that are of different clusters.

        That finds a wipe of which there is no note. It also tells one from two clusters that take turns.
        """
        by_name, chosen = {copy.name: copy for copy in self.copies if copy.origin}, []
        for series in self._series.values():
            read = [(index, by_name[name]) for index, name in enumerate(series) if name in by_name]
            changes = [(i, j) for (i, a), (j, b) in itertools.pairwise(read) if of_different_clusters(a, b)]
            if len(changes) == 1:
                chosen.append(series[sum(changes[0]) // 2])
            if changes:  # Of two clusters that take turns, this is another copy of the newer one.
                chosen += series[-3:]
        return chosen


def _age_order(name: str) -> tuple[datetime, str]:
    return checked_time(name), name
