"""Finding copies: pages of plain ListObjectsV2, then requests only for what the cache lacks."""

import contextlib
from collections.abc import Callable
from xml.parsers import expat

from coordinator.backends.s3.bucket import Answer, Bucket
from coordinator.backends.s3.errors import DeniedError
from coordinator.backends.s3.listing_page import Children, parse_page
from coordinator.core.errors import PermanentError
from coordinator.core.names import is_snapshot_name
from coordinator.core.tasks import task_group
from coordinator.core.threads import in_thread
from coordinator.repository.cache import Cache
from coordinator.repository.copies import Copy
from coordinator.repository.layout import oldest_first
from coordinator.repository.objects import Objects

_LOOKUPS_IN_FLIGHT = 8


async def list_copies(objects: Objects, cache: Cache) -> list[Copy]:
    bucket = objects.bucket
    await cache.load()
    known_before = set(cache.entries)
    # In this order, because our sidecars come before their copies: no new copy is seen without its own.
    try:
        listed = await children(bucket, bucket.key(""))
    except DeniedError:
        cache.listing_denied()
        raise
    cache.listing_allowed()
    sidecars = await children(bucket, bucket.sidecar_key("")) if listed else {}
    copies, unknown = [], []
    for name, (etag, size) in listed.items():
        entry = cache.entries.get(name)
        sidecar_etag = sidecars[name][0] if name in sidecars else None
        if entry and entry.matches(etag, size) and entry.sidecar_etag == sidecar_etag != "":
            copies.append(entry.copy)
        elif size:
            unknown.append(name)

    async def look_up() -> None:
        while unknown:
            name = unknown.pop()
            head = await objects.head(name)
            if head and head.size:
                sidecar = await objects.sidecar(name) if name in sidecars else None
                copies.append(cache.remember(name, head, sidecar))

    async with task_group() as group:
        for _ in range(_LOOKUPS_IN_FLIGHT):
            group.create_task(look_up())
    cache.forget(known_before - listed.keys())
    await cache.save()
    return oldest_first(copies)


async def stat_copy(objects: Objects, cache: Cache, name: str) -> Copy | None:
    await cache.load()
    if (head := await objects.head(name)) is None:
        # Only a GET's answer tells an absent key from an absent bucket or a proxy's 404.
        with contextlib.suppress(DeniedError):
            await objects.small(name)
    if not (head and head.size):
        cache.forget([name])
        return None
    entry = cache.entries.get(name)
    # k3s writes its sidecar after the copy, so a known absence does not last.
    if entry and head.etag and entry.head == head and entry.sidecar_etag:
        return entry.copy
    return cache.remember(name, head, await objects.sidecar(name))


async def children(bucket: Bucket, prefix: str, accept: Callable[[str], bool] = is_snapshot_name) -> Children:
    found: Children = {}
    tokens: set[str] = set()
    position: Answer = {}
    while True:
        answer = await bucket.call("ListObjectsV2", Prefix=prefix, Delimiter="/", **position)
        try:
            page, token = await in_thread(parse_page, answer.get("Document", b""), prefix, accept)
            if token in tokens or token == "":
                raise ValueError("its pages do not advance")
        except (expat.ExpatError, ValueError) as error:
            raise PermanentError(
                f"S3 ListObjectsV2 of {bucket.location(prefix)} at {bucket.place.endpoint} gave no usable "
                f"listing: {error}",
                "check that etcd-s3-endpoint names the S3 API, not a web console",
            ) from None
        found |= page
        if token is None:
            return found
        tokens.add(token)
        position = {"ContinuationToken": token}
