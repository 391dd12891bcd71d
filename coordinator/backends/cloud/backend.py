"""The backend for one folder of an Azure Blob container or a Google Cloud Storage bucket, on obstore.

The layout is that of an S3 folder, and a key is the object's whole name.
"""

import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import obstore

from coordinator.backends.backend import (
    Backend,
    Children,
    FolderPage,
    ObjectInfo,
    Publish,
    PutOptions,
    SmallObject,
    T,
)
from coordinator.backends.cloud import upload
from coordinator.backends.cloud.client import Client, Store, etag_of
from coordinator.backends.cloud.errors import ArchivedError
from coordinator.backends.errors import DeniedError, ExistsError
from coordinator.backends.retries import Retries, RetryPolicy
from coordinator.backends.spool import Seal, Spool
from coordinator.config.cloud import CloudOptions
from coordinator.core.errors import NotFoundError, PermanentError, TransientError
from coordinator.core.scheduler import SYSTEM_CLOCK, Clock

if TYPE_CHECKING:
    from obstore import GetOptions

_QUICK_BODY = 256 << 10  # A body of up to this size must be sent within the stall timeout.
_READ_SIZE = 256 << 10
_LIST_CHUNK = 500
_HEADERS = ("Content-", "Cache-Control", "Storage-Class")  # The attributes that are no labels.


class CloudBackend(Backend):
    """Keeps each object in Azure or GCS. It connects at the first request.

    obstore does not pass on the server's time, versions or unfinished uploads. So `now`, `protection` and
    `clear_unfinished` keep their defaults.
    """

    def __init__(
        self,
        options: CloudOptions,
        *,
        part_size: int | None = None,
        retry_policy: RetryPolicy | None = None,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self.prefix = f"{options.folder}/" if options.folder else ""
        self.clock = clock
        self._part_size = part_size or upload.PART_SIZE[options.scheme]
        self._retry_policy = retry_policy or RetryPolicy()
        self._client = Client(options, self._retry_policy)
        self._found_bucket = False

    @property
    def address(self) -> CloudOptions:
        return self._client.options

    def location(self, key: str) -> str:
        return self._client.location(key)

    async def list(self, prefix: str, accept: Callable[[str], bool] = bool) -> Children:
        found = await self._call("list", prefix, lambda store: _list(store, prefix))
        return {name: facts for name, facts in found.items() if accept(name)}

    async def first_page(self, prefix: str) -> FolderPage:
        """List the whole folder, since obstore cannot stop a listing that has subfolders in it."""
        directory = prefix.removesuffix("/") or None
        found = await self._call(
            "list", prefix, lambda store: obstore.list_with_delimiter_async(store, directory)
        )
        objects = [each["path"].removeprefix(prefix) for each in found["objects"]]
        return FolderPage(objects, [each.removeprefix(prefix) for each in found["common_prefixes"]])

    async def stat(self, key: str) -> ObjectInfo | None:
        try:
            found = await self._call(
                "look up", key, lambda s: obstore.get_async(s, key, options={"head": True})
            )
        except PermanentError as error:
            absent = isinstance(error, NotFoundError)
            # The answer to a HEAD has no body that says why it failed, or whether the bucket is missing.
            if not (absent and self._found_bucket):
                await self.get(key, 0)
            if absent:
                return None
            raise
        labels = {
            name.lower().replace("_", "-"): value
            for name, value in found.attributes.items()
            if not name.startswith(_HEADERS)
        }
        return ObjectInfo(etag_of(found.meta), found.meta["size"], labels)

    async def get(self, key: str, max_size: int) -> SmallObject | None:
        async def read(store: Store) -> SmallObject:
            found = await obstore.get_async(store, key)
            meta = found.meta
            content = bytes(await found.bytes_async()) if meta["size"] <= max_size else b""
            return SmallObject(etag_of(meta), content, meta["last_modified"])

        try:
            return await self._call("read", key, read)
        except NotFoundError:
            self._found_bucket = True
            return None
        except ArchivedError:  # One archived object must not make a whole listing fail.
            return SmallObject("", b"")

    async def download(self, key: str) -> AsyncGenerator[bytes, None]:
        """Yield an object's bytes. A broken download resumes where it was, in the same version."""
        offset, size, retries = 0, None, self._retries()
        resume: GetOptions = {}
        while offset != size:
            client = self._client
            try:
                async with client.use("read", key) as stores:
                    found = await obstore.get_async(stores.quick, key, options=resume)
                size, etag = found.meta["size"], found.meta["e_tag"]
                if resume and etag != resume["if_match"]:  # A cache on the way may ignore If-Match.
                    raise ExistsError(f"{self.location(key)} was replaced while it was read", "try again")
                chunks = found.stream(_READ_SIZE)
                while offset != size:
                    async with client.use("read", key):
                        chunk = await anext(chunks, None)
                    if chunk is None:
                        raise TransientError(f"the download of {self.location(key)} ended early", "try again")
                    offset, retries = offset + len(chunk), self._retries()
                    resume = {"range": {"offset": offset}, "if_match": etag}
                    yield bytes(chunk)
            except TransientError as error:
                await retries.pause(error)

    async def put(self, key: str, content: bytes, options: PutOptions) -> str:
        return await self._put(key, content, self._attributes(options), exclusive=options.exclusive)

    async def upload(self, key: str, spool: Spool, options: PutOptions, publish: Publish[T]) -> T:
        attributes = self._attributes(options)
        # Not for the metadata area, whose objects are small and often read.
        if storage_class := self.address.storage_class:
            attributes["Storage-Class"] = storage_class

        async def put_whole() -> str:
            content = await spool.file.run(spool.read, 0, spool.size)
            if len(content) != spool.size:
                raise PermanentError("the file became shorter during its upload", "check its disk")
            return await self._put(key, content, attributes, exclusive=True)

        async def is_taken() -> bool:
            with contextlib.suppress(DeniedError):  # A key may have the right to write alone.
                return await self.stat(key) is not None
            return False

        async def publish_and_report(seal: Seal, commit: Callable[[], Awaitable[str]]) -> T:
            result = await publish(seal, commit)
            if options.on_progress:
                options.on_progress(seal.size)
            return result

        if await spool.grown_to(self._part_size) < self._part_size:
            return await publish_and_report(await spool.sealed(), put_whole)
        await is_taken()  # A server that is down or silent fails this much sooner than it would fail a part.
        parted = upload.PartedUpload(self._client, key, self._part_size, is_taken)
        return await parted.run(spool, attributes, options.on_progress, publish_and_report)

    async def delete(self, key: str) -> None:
        with contextlib.suppress(NotFoundError):
            await self._call("delete", key, lambda store: obstore.delete_async(store, key))

    async def read_again(self, key: str, take: Callable[[bytes], None]) -> bool:
        """Read over a new connection. obstore does not pass on the checksums that the providers keep."""
        await CloudBackend(self.address, retry_policy=self._retry_policy)._download_to(key, take)
        return True

    async def renew(self, options: Any) -> bool:
        if not isinstance(options, CloudOptions) or options.place != self.address.place:
            return False
        self._client = Client(options, self._retry_policy)
        return True

    async def close(self) -> None:
        await self.renew(self.address)  # obstore closes the connections when the last call drops its handle.

    async def _put(self, key: str, content: bytes, attributes: dict[str, str], *, exclusive: bool) -> str:
        def send(store: Store) -> Awaitable[Any]:
            mode: Any = "create" if exclusive else "overwrite"
            return obstore.put_async(
                store, key, content, attributes=attributes, mode=mode, use_multipart=False
            )

        return etag_of(await self._call("write", key, send, bulk=len(content) > _QUICK_BODY))

    async def _call(
        self, operation: str, key: str, request: Callable[[Store], Awaitable[T]], *, bulk: bool = False
    ) -> T:
        async def attempt() -> T:
            async with self._client.use(operation, key) as stores:
                return await request(stores.bulk if bulk else stores.quick)

        result = await self._retries().run(attempt)
        self._found_bucket = True
        return result

    def _retries(self) -> Retries:
        return Retries(self._retry_policy, self._client.stall_timeout)

    def _attributes(self, options: PutOptions) -> dict[str, str]:
        hyphen = "_" if self.address.scheme == "az" else "-"  # Azure allows no hyphen in a label's name.
        labels = {name.replace("-", hyphen): value for name, value in options.labels.items()}
        return labels | {"Content-Type": options.content_type}


async def _list(store: Store, prefix: str) -> Children:
    """List the objects directly below `prefix`.

    obstore takes no prefix that ends inside a name. For those, the listing starts just before the prefix and
    stops after it, so that a search for a few notes does not read the names of a whole journal.
    """
    directory, _, start = prefix.rpartition("/")
    found: Children = {}

    def take(page: Iterable[Mapping[str, Any]]) -> bool:
        """Keep what matches. Returns whether later pages can have more, given that they are sorted."""
        for each in page:
            path = each["path"]
            if path.rpartition("/")[0] != directory:
                continue
            if path.startswith(prefix):
                found[path[len(prefix) :]] = etag_of(each), each["size"]
            elif path > prefix:
                return False
        return True

    if start[:-1].strip("."):  # Else no valid name comes just before it.
        async for page in obstore.list(store, directory or None, offset=prefix[:-1], chunk_size=_LIST_CHUNK):
            if not take(page):
                break
    else:
        take((await obstore.list_with_delimiter_async(store, directory or None))["objects"])
    return found
