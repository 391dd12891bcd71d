"""Collects objects from etcd's entries as they pass by, from a database file or from a live member.

A scan assumes a prefix and checks it on the way. So it costs one pass if the guess was right, and two if not.
"""

from collections.abc import AsyncIterator, Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from coordinator.core.threads import in_thread
from coordinator.datastores.bbolt import mvcc
from coordinator.datastores.bbolt.check import Visit
from coordinator.objects.prefixes import KUBE_SYSTEM, USUAL_PREFIXES, PrefixFinder
from coordinator.objects.selection import DEFAULT_PREFIX, OTHER, Ref, Selection
from coordinator.restore.output_files import DraftFile

if TYPE_CHECKING:
    from coordinator.datastores.live import KeyReader

T = TypeVar("T")

_SIZE_BITS = 32  # bbolt stores a value's size in as many.


class Scan:
    """One reading of etcd's entries. A subclass says what is kept of them."""

    def __init__(self) -> None:
        self._prefix = DEFAULT_PREFIX
        self._finder = PrefixFinder()

    def begin(self) -> Visit:
        """Forget what was read, and return the function to call for each change in a database, in order."""
        self._finder = PrefixFinder()
        self._clear()
        return self._visit

    def read_file(self, draft: DraftFile, *, is_visited: bool = False) -> None:
        """Read the database in `draft`. With `is_visited`, `begin`'s result has seen it. Blocking."""
        if not is_visited:
            self._walk(draft)
        if self._corrects_prefix():
            self._walk(draft)

    async def read_member(self, member: "KeyReader", revision: int | None = None) -> None:
        """Read a live member, as its `entries` does."""
        for prefix in USUAL_PREFIXES:
            if await member.has_key(prefix + KUBE_SYSTEM):
                self._prefix = prefix
                break
        await self._follow(member.entries(revision))
        if self._corrects_prefix():
            await self._follow(member.entries(revision))

    def _walk(self, draft: DraftFile) -> None:
        visit = self.begin()
        for key, value in draft.database().changes():
            visit(0, key, value, mvcc.decode(value))

    async def _follow(self, pages: AsyncIterator[Sequence[Any]]) -> None:
        def add(page: Sequence[Any]) -> None:
            for entry in page:
                visit(0, b"", b"", entry)

        visit = self.begin()
        async for page in pages:
            await in_thread(add, page)

    def _corrects_prefix(self) -> bool:
        self._finder.warn_of_others()
        assumed, self._prefix = self._prefix, self._finder.choose()
        return assumed != self._prefix

    def _visit(self, _: int, item_key: bytes, __: bytes, entry: Any) -> None:
        key = entry.key
        self._finder.see(key, entry)
        self._add(key, None if mvcc.is_deletion(item_key) else entry)

    def _clear(self) -> None:
        raise NotImplementedError

    def _add(self, key: bytes, entry: Any | None) -> None:
        """Replace the key's version before with `entry`, which is None for a deletion."""
        raise NotImplementedError


class ObjectScan(Scan, Generic[T]):
    """Keeps what `take` makes of each `wanted` object's newest KeyValue. It is called for older ones too."""

    def __init__(self, wanted: Callable[[Ref], bool], take: Callable[[Any], T]) -> None:
        super().__init__()
        self.found: dict[Ref, T] = {}
        self._wanted = wanted
        self._take = take

    def _clear(self) -> None:
        self.found.clear()

    def _add(self, key: bytes, entry: Any | None) -> None:
        if not self._wanted(ref := Ref.of_key(key, self._prefix)):
            return
        if entry is None:
            self.found.pop(ref, None)
        else:
            self.found[ref] = self._take(entry)


class CountingScan(Scan):
    """Counts objects and their bytes by kind and namespace. It keeps two numbers for each, and no name."""

    def __init__(self, selection: Selection) -> None:
        super().__init__()
        self._selection = selection
        self._directories: dict[bytes, int] = {}  # The group of each whose objects are all selected.
        self._groups: dict[tuple[str, str], int] = {}  # Each one's number.
        self._newest: dict[int, int] = {}  # The group's number and the size, by the hash of the key.

    def totals(self) -> dict[tuple[str, str], tuple[int, int]]:
        """Return the count and the size, by resource and namespace. Blocking."""
        counts, sizes = [0] * len(self._groups), [0] * len(self._groups)
        for packed in self._newest.values():
            group, size = divmod(packed, 1 << _SIZE_BITS)
            counts[group] += 1
            sizes[group] += size
        return {name: (counts[group], sizes[group]) for name, group in self._groups.items() if counts[group]}

    def _clear(self) -> None:
        self._directories.clear()
        self._groups.clear()
        self._newest.clear()

    def _add(self, key: bytes, entry: Any | None) -> None:
        if entry is None:
            self._newest.pop(hash(key), None)
            return
        directory = key.rpartition(b"/")[0]
        if (group := self._directories.get(directory)) is None:
            if not self._selection.includes(ref := Ref.of_key(key, self._prefix)):
                return
            group = self._groups.setdefault((ref.resource, ref.namespace), len(self._groups))
            if ref.resource != OTHER and self._selection.includes(Ref(ref.namespace, ref.resource, "")):
                self._directories[directory] = group
        self._newest[hash(key)] = group << _SIZE_BITS | len(entry.value)


def prefix_of(draft: DraftFile) -> bytes:
    """Return the API server's prefix in the database in `draft`. Blocking."""
    finder = PrefixFinder()
    for _, value in draft.database().changes():
        entry = mvcc.decode(value)
        finder.see(entry.key, entry)
        if finder.is_certain:
            break
    return finder.choose()
