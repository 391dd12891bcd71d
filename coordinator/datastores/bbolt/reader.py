"""Reads a bbolt database a page at a time, and never writes. Blocking.

Nothing in the file is trusted: whatever is inconsistent raises `DamagedError`.
"""

import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from coordinator.datastores.bbolt import pages
from coordinator.datastores.bbolt.pages import HEADER, Item, Meta, damaged

MAX_DEPTH = 40
MAX_NODE_BYTES = 256 << 20  # A page with its overflow. etcd's values are a hundred times smaller.


@dataclass(frozen=True)
class BoltBucket:
    """One tree of keys in a database: the id of its root page or, for a small one, that page inline."""

    root: int
    sequence: int = 0
    inline: bytes = b""

    @classmethod
    def decode(cls, value: bytes) -> "BoltBucket":
        if len(value) < pages.BUCKET.size:
            raise damaged("a bucket has no header")
        root, sequence = pages.BUCKET.unpack_from(value)
        inline = b"" if root else value[pages.BUCKET.size :]
        if not root and (len(inline) < HEADER.size or HEADER.unpack_from(inline)[1] != pages.LEAF):
            raise damaged("an inline bucket holds no leaf")
        return cls(root, sequence, inline)


class Database:
    """A bbolt database that is read through a file descriptor, which the caller owns."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.metas = self._read_metas()
        self.meta = max(self.metas, key=lambda meta: meta.transaction)
        self.size = self.meta.pages * self.meta.page_size
        if (actual := os.fstat(descriptor).st_size) < self.size or self.meta.pages < 3:
            raise damaged(f"it has {actual} bytes, and its header says {self.size}")
        self.root = BoltBucket(self.meta.root, self.meta.sequence)

    def bucket(self, name: bytes) -> BoltBucket | None:
        """Return the top-level bucket of this name, if there is one."""
        found = (
            value for key, value, flags in self.items(self.root) if key == name and flags & pages.IS_BUCKET
        )
        return next(map(BoltBucket.decode, found), None)

    def values(self, name: bytes) -> dict[bytes, bytes]:
        """Read a small bucket whole. Empty if there is no such bucket."""
        bucket = self.bucket(name)
        return {key: value for key, value, _ in self.items(bucket)} if bucket else {}

    def items(self, bucket: BoltBucket, used: set[int] | None = None) -> Iterator[Item]:
        """Yield a bucket's items in order, checking its tree on the way.

        The ids of its pages are added to `used`. One that is in there already means damage.
        """
        used = set() if used is None else used
        previous = b""
        # Each page with the bounds that its parents set for its keys.
        stack: list[tuple[int, bytes, bytes | None, int]] = [(bucket.root, b"", None, 0)]
        while stack:
            page_id, low, high, depth = stack.pop()
            page = bucket.inline or self.page(page_id, used)
            kind = HEADER.unpack_from(page)[1]
            if kind == pages.LEAF:
                for item in pages.leaf_items(page):
                    if item[0] <= previous or item[0] < low or (high is not None and item[0] >= high):
                        raise damaged(f"the keys in page {page_id} are out of order")
                    previous = item[0]
                    yield item
            elif kind == pages.BRANCH and depth < MAX_DEPTH:
                for key, child in reversed(pages.branch_children(page)):
                    if high is not None and key >= high:
                        raise damaged(f"the keys in page {page_id} are out of order")
                    stack.append((child, max(low, key), high, depth + 1))
                    high = key
            else:
                raise damaged(f"page {page_id} is neither a branch nor a leaf, or lies too deep")

    def page(self, page_id: int, used: set[int]) -> bytes:
        """Read a page with its overflow pages, and add their ids to `used`."""
        size = self.meta.page_size
        if not 2 <= page_id < self.meta.pages:
            raise damaged(f"it refers to page {page_id}, and has {self.meta.pages}")
        page = self._read(page_id * size, size)
        stated_id, _, _, overflow = HEADER.unpack_from(page)
        if stated_id != page_id or page_id + overflow >= self.meta.pages or overflow * size > MAX_NODE_BYTES:
            raise damaged(f"page {page_id} has a wrong header")
        span = range(page_id, page_id + overflow + 1)
        if not used.isdisjoint(span):
            raise damaged(f"page {page_id} is used twice")
        used.update(span)
        return page + self._read((page_id + 1) * size, overflow * size) if overflow else page

    def check_freelist(self, used: set[int]) -> None:
        """Check that no page in `used` is listed as free, since etcd would write over it."""
        if self.meta.freelist == pages.NO_FREELIST:
            return
        page = self.page(self.meta.freelist, used)
        _, kind, count, _ = HEADER.unpack_from(page)
        start = HEADER.size
        if count == 0xFFFF:  # The real count then takes the first slot.
            count, start = int.from_bytes(page[start : start + 8], "little"), start + 8
        if kind != pages.FREELIST or start + count * 8 > len(page):
            raise damaged("its list of free pages is not one")
        for (free,) in struct.iter_unpack("<Q", page[start : start + count * 8]):
            if free in used or not 2 <= free < self.meta.pages:
                raise damaged(f"page {free} is listed as free, but is not")
            used.add(free)

    def _read(self, offset: int, size: int) -> bytes:
        data = os.pread(self.descriptor, size, offset)
        if len(data) < size:
            raise damaged("it ends too early")
        return data

    def _read_metas(self) -> list[Meta]:
        first = Meta.decode(os.pread(self.descriptor, pages.META_BYTES, 0))
        metas = [first] if first else []
        for size in [first.page_size] if first else pages.PAGE_SIZES:
            second = Meta.decode(os.pread(self.descriptor, pages.META_BYTES, size))
            if second and second.page_size == size:
                metas.append(second)
        if not metas:
            raise damaged("it has no valid header")
        return metas
