"""Reads an object a second time, to tell corruption in storage from corruption in transit.

It shares as little as possible with an ordinary download. It uses a new connection, and range requests, so
that the bytes arrive at other offsets of the responses. It compares them with the MD5 that the store computed
when the object was written.
"""

import contextlib
import hashlib
import re
from collections.abc import Callable

from coordinator.backends.s3.bucket import Answer, Bucket, etag_of, read_at_most
from coordinator.core.errors import PermanentError
from coordinator.core.names import MARKER
from coordinator.core.threads import in_thread

_FIRST_RANGE_BYTES = 4099  # A prime, so that no later range starts on a page or block boundary.
_RANGE_BYTES = 8 << 20
_MD5_ETAG = re.compile(r"[0-9a-f]{32}(?:-([0-9]{1,5}))?")


async def read_in_ranges(bucket: Bucket, key: str, take: Callable[[bytes], None], part_size: int) -> bool:
    """Download an object in range requests, and call `take` with each range's bytes, in a thread.

    Returns False if the object's ETag is made of MD5s and the bytes do not match it. `part_size` is the part
    size of this program's multipart uploads, which is needed to recompute their ETags.
    """
    head = await bucket.lookup.describe(key)
    size, etag = head.get("ContentLength", 0), await _md5_etag(bucket, key, head, part_size)
    start = 0
    while start < size:
        end = min(size, start + _RANGE_BYTES if start else min(_FIRST_RANGE_BYTES, size // 2 + 1))
        data = await _read_range(bucket, key, start, end)
        await in_thread(take, data)
        if etag:
            await in_thread(etag.update, data)
        start = end
    return etag is None or etag.matches()


class _Md5Etag:
    """Computes an ETag as S3 does: the MD5 of the bytes or, after an upload in parts, of the parts' MD5s."""

    def __init__(self, stated: str, part_size: int | None) -> None:
        self._stated = stated
        self._part_size = part_size
        self._parts = [hashlib.md5(usedforsecurity=False)]
        self._filled = 0

    def update(self, data: bytes) -> None:
        while self._part_size and self._filled + len(data) > self._part_size:
            room = self._part_size - self._filled
            self._parts[-1].update(data[:room])
            self._parts.append(hashlib.md5(usedforsecurity=False))
            data, self._filled = data[room:], 0
        self._parts[-1].update(data)
        self._filled += len(data)

    def matches(self) -> bool:
        if self._part_size is None:
            return self._parts[0].hexdigest() == self._stated
        whole = hashlib.md5(b"".join(part.digest() for part in self._parts), usedforsecurity=False)
        return f"{whole.hexdigest()}-{len(self._parts)}" == self._stated


async def _md5_etag(bucket: Bucket, key: str, head: Answer, part_size: int) -> _Md5Etag | None:
    """Return a check of the ETag, or None if the ETag is not known to be made of MD5s, as under a KMS key."""
    stated = etag_of(head).lower()
    form = _MD5_ETAG.fullmatch(stated)
    if not form or head.get("ServerSideEncryption", "AES256") != "AES256":
        return None
    if not form[1]:
        return _Md5Etag(stated, None)
    # Not every store tells the size of a part. That of our own uploads is known.
    sizes = [part_size] if MARKER in map(str.lower, head.get("Metadata", {})) else []
    with contextlib.suppress(PermanentError):
        sizes.insert(0, (await bucket.call("HeadObject", Key=key, PartNumber=1)).get("ContentLength", 0))
    fitting = (size for size in sizes if size and -(-head.get("ContentLength", 0) // size) == int(form[1]))
    return next((_Md5Etag(stated, size) for size in fitting), None)


async def _read_range(bucket: Bucket, key: str, start: int, end: int) -> bytes:
    answer = await bucket.call(
        "GetObject", Key=key, Range=f"bytes={start}-{end - 1}", finish=read_at_most(end - start)
    )
    content: bytes = answer["Content"]
    if len(content) != end - start:
        raise PermanentError(
            f"S3 answered a request for {end - start} bytes of {bucket.location(key)} with another number",
            "check any proxy between this machine and the store",
        )
    return content
