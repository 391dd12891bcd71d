"""Finds out which objects exist: one by its key, also where HEAD does not work, or many from a listing.

A CDN may turn a HEAD into a GET, as Cloudflare does for names that end in .zip. The signature covers the
method, so S3 refuses that request. A GET of the first byte tells the same as the HEAD would have.
"""

import time
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import unquote_plus
from xml.parsers import expat

from coordinator.backends.backend import Children
from coordinator.backends.s3.errors import BYPASS_CACHE, RangeError
from coordinator.core.errors import NotFoundError, PermanentError, TransientError, UsageError
from coordinator.core.threads import in_thread

Answer = dict[str, Any]  # An answer from S3, as botocore parses it.

_WITHOUT_HEAD_SECONDS = 300


class Lookup:
    """Describes single objects by HEAD or, for a while after a HEAD was refused, by GET."""

    def __init__(self, call: Callable[..., Awaitable[Answer]]) -> None:
        self._call = call
        self._without_head_until = 0.0

    @property
    def avoids_head(self) -> bool:
        """Whether a HEAD was refused a short while ago, and a GET of the same object was not."""
        return time.monotonic() < self._without_head_until

    async def describe(self, key: str) -> Answer:
        """Return what HeadObject answers. Raises NotFoundError only if the object is known to be absent."""
        if self.avoids_head:
            return await self._describe_by_get(key, head_refused=False)
        try:
            return await self._call("HeadObject", Key=key)
        except (NotFoundError, UsageError):
            raise
        except PermanentError:
            # If the GET is refused too, its answer has a body that says why. That of a HEAD has none.
            return await self._describe_by_get(key, head_refused=True)

    async def confirm_absent(self, key: str) -> None:
        """Behind a CDN, raise unless a listing agrees with a 404, which may have come from the cache."""
        if not self.avoids_head:
            return
        answer = await self._call("ListObjectsV2", Prefix=key, Delimiter="/", MaxKeys=1)
        try:
            listed, _ = await in_thread(parse_page, answer.get("Document", b""), key, lambda rest: not rest)
        except (expat.ExpatError, ValueError):
            raise TransientError(f"S3 gave no usable listing of {key}", BYPASS_CACHE) from None
        if listed:
            raise TransientError(f"S3 lists {key}, but a request for it got HTTP 404", BYPASS_CACHE)

    async def _describe_by_get(self, key: str, *, head_refused: bool) -> Answer:
        def note_that_get_works() -> None:
            if head_refused:
                self._without_head_until = time.monotonic() + _WITHOUT_HEAD_SECONDS

        try:
            try:
                answer = await self._call("GetObject", Key=key, Range="bytes=0-0", finish=_drop_body)
            except RangeError:  # The object is empty.
                answer = await self._call("GetObject", Key=key, finish=_drop_body)
        except NotFoundError:
            note_that_get_works()
            await self.confirm_absent(key)
            raise
        note_that_get_works()
        # A proxy that ignores Range sends the whole object.
        size = str(answer.get("ContentRange") or answer.get("ContentLength")).rpartition("/")[2]
        if not (size.isdecimal() and answer.get("ETag")):
            raise PermanentError(f"the answer to a GET of {key} lacks its size or ETag", BYPASS_CACHE)
        return answer | {"ContentLength": int(size)}


async def _drop_body(answer: Answer) -> None:
    if answer.get("ContentLength") == 1:
        await answer["Body"].read(1)  # So that the connection can be used again.
    answer["Body"].raw_stream.release()


def parse_page(document: bytes, prefix: str, accept: Callable[[str], bool]) -> tuple[Children, str | None]:
    """Parse a page of a ListObjectsV2 answer. Returns the accepted objects, and any next page's token."""
    page = _Page()
    parser = expat.ParserCreate(namespace_separator=" ")
    parser.buffer_text = True
    parser.StartElementHandler, parser.EndElementHandler = page.start, page.end
    parser.CharacterDataHandler = page.text.append
    parser.Parse(document, True)
    if not page.root.startswith(("ListBucket", "ListObjects")):
        raise ValueError("it is another kind of document")
    encoded = page.fields.get("EncodingType") == "url"
    found = {}
    for listed, facts in page.objects.items():
        key = unquote_plus(listed) if encoded else listed
        if key.startswith(prefix) and accept(name := key[len(prefix) :]):
            found[name] = facts
    truncated = page.fields.get("IsTruncated", "").lower() == "true"
    return found, page.fields.get("NextContinuationToken", "") if truncated else None


class _Page:
    """Collects the fields of a listing as the parser meets them.

    It builds no tree: thousands of elements would set off full garbage collections, which stop the loop.
    """

    def __init__(self) -> None:
        self.root = ""
        self.text: list[str] = []
        self.fields: dict[str, str] = {}
        self.objects: Children = {}

    def start(self, tag: str, _attributes: object) -> None:
        self.root = self.root or tag.rpartition(" ")[2]
        self.text.clear()

    def end(self, tag: str) -> None:
        tag = tag.rpartition(" ")[2]
        if tag == "Contents":
            key, etag, size = (self.fields.pop(field, "") for field in ("Key", "ETag", "Size"))
            self.objects[key] = etag.strip('"'), int(size)
        else:
            self.fields[tag] = "".join(self.text)
