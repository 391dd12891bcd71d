"""A backend that keeps its objects in a dictionary, for tests. It behaves like an object store."""

import hashlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from dataclasses import replace

from coordinator.backends.backend import Backend, Children, ObjectInfo, Publish, PutOptions, SmallObject, T
from coordinator.backends.errors import ExistsError
from coordinator.backends.spool import Spool
from coordinator.core.errors import NotFoundError
from coordinator.core.scheduler import SYSTEM_CLOCK, Clock


class MemoryBackend(Backend):
    """Holds objects in this process. A test may read and change `objects` directly.

    To make calls fail or hang, set `intercept`. It is awaited before each call takes effect, with the
    operation ("list", "stat", "get", "download", "put", "upload" or "delete") and the key.
    """

    def __init__(self, clock: Clock = SYSTEM_CLOCK) -> None:
        self.clock = clock
        self.objects: dict[str, SmallObject] = {}
        self.intercept: Callable[[str, str], Awaitable[object]] | None = None
        self._labels: dict[str, Mapping[str, str]] = {}

    def location(self, key: str) -> str:
        return f"memory://{id(self):x}/{key}"

    async def list(self, prefix: str, accept: Callable[[str], bool] = bool) -> Children:
        await self._find("list", prefix)
        below = ((key[len(prefix) :], o) for key, o in self.objects.items() if key.startswith(prefix))
        return {rest: (o.etag, len(o.content)) for rest, o in below if "/" not in rest and accept(rest)}

    async def stat(self, key: str) -> ObjectInfo | None:
        found = await self._find("stat", key)
        return ObjectInfo(found.etag, len(found.content), self._labels.get(key, {})) if found else None

    async def get(self, key: str, max_size: int) -> SmallObject | None:
        found = await self._find("get", key)
        return replace(found, content=b"") if found and len(found.content) > max_size else found

    async def download(self, key: str) -> AsyncGenerator[bytes, None]:
        if not (found := await self._find("download", key)):
            raise NotFoundError(f"{self.location(key)} does not exist", "'coordinator ls' shows what does")
        yield found.content

    async def put(self, key: str, content: bytes, options: PutOptions) -> str:
        if await self._find("put", key) and options.exclusive:
            raise ExistsError(f"{self.location(key)} exists already", "save again")
        self.objects[key] = SmallObject(hashlib.sha256(content).hexdigest(), content, self.now())
        self._labels[key] = options.labels
        return self.objects[key].etag

    async def upload(self, key: str, spool: Spool, options: PutOptions, publish: Publish[T]) -> T:
        await self._find("upload", key)
        seal = await spool.sealed()
        content = await spool.file.run(spool.read, 0, seal.size)
        return await publish(seal, lambda: self.put(key, content, replace(options, exclusive=True)))

    async def delete(self, key: str) -> None:
        if await self._find("delete", key):
            del self.objects[key]

    async def _find(self, operation: str, key: str) -> SmallObject | None:
        if self.intercept:
            await self.intercept(operation, key)
        return self.objects.get(key)
