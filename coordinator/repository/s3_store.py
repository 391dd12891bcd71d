"""An S3 folder, laid out as k3s does it."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable
from datetime import datetime
from pathlib import Path

from coordinator.backends.s3.blobs import S3Blobs
from coordinator.backends.s3.bucket import Bucket
from coordinator.backends.s3.listing import list_copies, stat_copy
from coordinator.backends.s3.notes import S3Notes
from coordinator.backends.s3.upload import PARTS_IN_FLIGHT, Upload
from coordinator.backends.spool import Spool
from coordinator.config.repositories import S3, StoreName
from coordinator.config.s3 import S3Options, S3Place
from coordinator.core.names import Distribution
from coordinator.core.times import now
from coordinator.repository import remains
from coordinator.repository.cache import Cache
from coordinator.repository.copies import Copy
from coordinator.repository.layout import checked_time
from coordinator.repository.objects import Objects
from coordinator.repository.sidecars import Stamp


class S3Store:
    config = S3

    def __init__(self, options: S3Options, distribution: Distribution, cache_dir: Path | None = None) -> None:
        self._distribution = distribution
        self._cache_dir = cache_dir
        self._slots = asyncio.Semaphore(PARTS_IN_FLIGHT)
        self._move_to(options)

    @property
    def place(self) -> S3Place:
        return self._bucket.place

    @property
    def cache_error(self) -> str:
        """Why the cache file could not be written the last time, or empty."""
        return self._cache.error

    @property
    def name(self) -> StoreName:
        return self.config.name

    @property
    def shared(self) -> bool:
        return self.config.shared

    def now(self) -> datetime:
        return now() + self._bucket.clock_offset

    def location(self, name: str) -> str:
        return self._bucket.location(self._bucket.key(name))

    async def configure(self, options: S3Options) -> None:
        """Use these options from now on. Calls in flight end in the place where they began."""
        bucket = self._bucket
        if options.place != bucket.place:
            self._move_to(options)
            await bucket.client.retire()
        elif options != bucket.client.options:
            await bucket.renew(options)

    async def list(self) -> list[Copy]:
        return await list_copies(self._objects, self._cache)

    async def stat(self, name: str) -> Copy | None:
        checked_time(name)
        return await stat_copy(self._objects, self._cache, name)

    async def put(
        self, name: str, spool: Spool, stamp: Stamp, on_progress: Callable[[int], None] | None = None
    ) -> Copy:
        checked_time(name)
        cache = self._cache
        head, sidecar = await Upload(self._objects, self._slots, name, spool, stamp, on_progress).run()
        if on_progress:
            on_progress(head.size)
        return cache.remember(name, head, sidecar)

    async def read(self, name: str) -> AsyncGenerator[bytes, None]:
        checked_time(name)
        async with contextlib.aclosing(self._bucket.download(self._bucket.key(name))) as chunks:
            async for chunk in chunks:
                yield chunk

    async def delete(self, name: str) -> None:
        checked_time(name)
        bucket = self._bucket
        self._cache.forget([name])
        for key in (bucket.key(name), bucket.sidecar_key(name)):  # Google's S3 has no batch delete.
            await bucket.delete(key)

    async def clear_remains(self, name: str, round_id: str = "") -> None:
        checked_time(name)
        await remains.clear_remains(self._objects, name, round_id)

    async def sweep(self, before: datetime) -> None:
        await remains.sweep(self._objects, before)

    async def close(self) -> None:
        await self._bucket.client.retire()
        await self._cache.close()

    def _move_to(self, options: S3Options) -> None:
        self._bucket = Bucket(options)
        self._objects = Objects(self._bucket, self._distribution)
        self.blobs = S3Blobs(self._bucket)
        self.notes = S3Notes(self._objects)
        self._cache = Cache(self._objects, self._cache_dir)
