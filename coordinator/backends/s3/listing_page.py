"""Parses one page of a ListObjectsV2 answer."""

from collections.abc import Callable
from urllib.parse import unquote_plus
from xml.parsers import expat

Children = dict[str, tuple[str, int]]  # ETag and size by name.


def parse_page(document: bytes, prefix: str, accept: Callable[[str], bool]) -> tuple[Children, str | None]:
    """The accepted children, and the next page's token if there is one."""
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
    """Builds no tree: thousands of elements would set off full garbage collections, which stop the loop."""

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
