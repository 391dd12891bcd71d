"""Reading a request's options into a model.

Nothing unknown is passed over, so a typo cannot widen a delete.
"""

import asyncio
import contextlib
import zlib
from typing import TypeVar

from aiohttp import web
from pydantic import BaseModel, ValidationError

from coordinator.api.problems import MAX_BODY_BYTES
from coordinator.core.errors import UsageError

M = TypeVar("M", bound=BaseModel)

BODY_SECONDS = 10
MAX_KEY_LENGTH = 255
MAX_WAIT_SECONDS = 60


async def read_body(request: web.Request, model: type[M]) -> M:
    """Read as JSON whatever the content type, since `curl -d` calls everything a form."""
    if request.query:
        raise UsageError("this route takes its options as a JSON body, not in the query")
    try:
        async with asyncio.timeout(BODY_SECONDS):
            content = await request.read()
    except (TimeoutError, ConnectionError, web.RequestPayloadError):
        raise UsageError(f"the body did not arrive whole within {BODY_SECONDS} s", "send it again") from None
    if content and request.headers.get("Content-Encoding", "").lower() in ("gzip", "deflate"):
        content = _decompress(content)
    try:
        return model.model_validate_json(content.removeprefix(b"\xef\xbb\xbf").strip() or b"{}")
    except ValidationError as invalid:
        raise _refusal(invalid, model, "the body is a JSON object with") from None


def read_query(request: web.Request, model: type[M]) -> M:
    if request.body_exists:
        raise UsageError("this route takes its options in the query, not as a body")
    try:
        return model.model_validate(dict(request.query))
    except ValidationError as invalid:
        raise _refusal(invalid, model, "the query takes") from None


def _decompress(content: bytes) -> bytes:
    """Unpack no more than a body may hold. Some clients send deflate without its zlib header."""
    for window_bits in (zlib.MAX_WBITS | 32, -zlib.MAX_WBITS):
        with contextlib.suppress(zlib.error):
            unpacker = zlib.decompressobj(window_bits)
            plain = unpacker.decompress(content, MAX_BODY_BYTES + 1)
            if len(plain) > MAX_BODY_BYTES:
                raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, len(plain))
            if unpacker.eof and not unpacker.unused_data:
                return plain
    raise UsageError("the body is not compressed as its Content-Encoding says", "send it uncompressed")


def _refusal(invalid: ValidationError, model: type[BaseModel], expected: str) -> UsageError:
    error = invalid.errors(include_input=False)[0]
    where = ".".join(map(str, error["loc"]))[:60] or "the body"
    cause = error["msg"].removeprefix("Value error, ")
    return UsageError(f"{where}: {cause} ({expected} any of: {', '.join(model.model_fields)})")
