"""The handler of each route in `routes.py`, and the parsing of requests into the route's models.

Handlers translate between HTTP and the parts of the coordinator, and decide nothing. Errors that they raise
become replies in `middleware.py`.
"""

import asyncio
import contextlib
import json
import zlib
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel, ValidationError

from coordinator.api import access, openapi, page, released_clients, routes
from coordinator.api.page_query import PageQuery
from coordinator.backup.models import Round, SaveRequest
from coordinator.backup.round_manager import RoundManager
from coordinator.core.errors import UnavailableError, UsageError
from coordinator.datastores.etcd.members import HashQuery
from coordinator.defrag.models import DefragRequest, MemberRequest
from coordinator.defrag.service import DefragService
from coordinator.journal.service import JournalService
from coordinator.kube.documents import Document
from coordinator.retention.models import DeleteOptions, HoldRequest, PruneRequest, ReleaseOptions, Report
from coordinator.retention.service import RetentionService
from coordinator.status.listing import Listing
from coordinator.status.metrics import METRICS_CONTENT_TYPE, Metrics
from coordinator.status.notifications.models import PeerReport
from coordinator.status.service import StatusService

M = TypeVar("M", bound=BaseModel)

BODY_SECONDS = 10  # For the whole body to arrive.


@dataclass(frozen=True)
class Parts:
    """The attributes of `Coordinator` that the handlers use."""

    rounds: RoundManager
    retention: RetentionService
    status: StatusService
    metrics: Metrics
    listing: Callable[[], Awaitable[Listing]]
    journal: JournalService
    answer_notifying_peer: Callable[[PeerReport], PeerReport]
    defrag: DefragService


PARTS = web.AppKey("coordinator", Parts)
HANDLERS = web.RouteTableDef()


def _register(route: routes.ApiRoute) -> Callable[[Handler], object]:
    """Add the decorated aiohttp handler to `HANDLERS`, for the route."""
    # A snapshot's name may hold braces, which aiohttp's own pattern for a parameter does not match.
    return HANDLERS.route(route.method, route.path.replace("{name}", "{name:[^/]+}"))


def _handles(route: routes.ApiRoute) -> Callable[[Callable[..., Awaitable[web.Response]]], object]:
    """Register the decorated function for the route, with the request parsed as the route declares.

    The function gets the `Parts`. By keyword it also gets each parameter of the path, and the parsed `body`,
    `query` and `headers` if the route declares a model for them. If it replies with a round or a report,
    `released` says whether the caller may be a client that knows no destinations.
    """

    def register(respond: Callable[..., Awaitable[web.Response]]) -> object:
        async def handler(request: web.Request) -> web.Response:
            parsed: dict[str, object] = {**request.match_info, **await _parse(request, route)}
            body = parsed.get("body")
            if (
                isinstance(body, SaveRequest)
                and (refusal := access.hold_refusal(request, body.hold)) is not None
            ):
                return refusal
            if {Round, Report} & set(route.replies.values()):
                parsed["released"] = released_clients.may_be_released(request)
            return await respond(request.app[PARTS], **parsed)

        return _register(route)(handler)

    return register


@_handles(routes.SAVE)
async def save(parts: Parts, body: SaveRequest, headers: routes.SaveHeaders, released: bool) -> web.Response:
    round_ = await parts.rounds.start(body, key=headers.key)
    status = 202
    if body.wait:
        round_ = await parts.rounds.reply(round_.id, wait=None)
        status = 201 if round_.protects and not round_.gate_failed else 500
    elif released:  # That client never waits here, but polls.
        round_ = released_clients.adapt_round(round_)
    return _reply(round_, status, {"Location": routes.ROUND.path_with(id=round_.id)})


@_handles(routes.ROUND)
async def get_round(parts: Parts, id: str, query: routes.RoundQuery, released: bool) -> web.Response:
    round_ = await parts.rounds.reply(id, query.wait)
    return _reply(released_clients.adapt_round(round_) if released else round_)


@_handles(routes.LIST)
async def list_snapshots(parts: Parts) -> web.Response:
    listing = await parts.listing()
    status, media_type, document = 200, "application/json", listing.document()
    if listing.errors:  # Not 200, or a caller would take part of the list for all of it.
        status, media_type = 502, routes.PROBLEM_TYPE
        journals = {"journals": document["journals"]} if listing.journals else {}
        document = routes.problem_document(status, "; ".join(listing.errors)) | journals
        document |= {"errors": listing.errors, "items": listing.items}
    body = await asyncio.to_thread(_encode_list, document)
    return web.Response(body=body, status=status, content_type=media_type)


@_handles(routes.PRUNE)
async def prune(parts: Parts, body: PruneRequest, released: bool) -> web.Response:
    return _report(await parts.retention.prune(body), released)


@_handles(routes.DELETE)
async def delete(parts: Parts, name: str, query: DeleteOptions, released: bool) -> web.Response:
    return _report(await parts.retention.delete(name, query.store, query.fan_out), released)


@_handles(routes.HOLD)
async def hold(parts: Parts, name: str, body: HoldRequest, released: bool) -> web.Response:
    return _report(await parts.retention.hold(name, body), released)


@_handles(routes.RELEASE)
async def release(parts: Parts, name: str, query: ReleaseOptions, released: bool) -> web.Response:
    return _report(await parts.retention.release(name, query.fan_out), released)


@_handles(routes.STATUS)
async def get_status(parts: Parts) -> web.Response:
    return _reply(await parts.status.current(), headers={"Cache-Control": "no-store"})


@_handles(routes.JOURNAL)
async def get_journal(parts: Parts) -> web.Response:
    return _reply(parts.journal.state())


@_handles(routes.MEMBER)
async def get_member(parts: Parts) -> web.Response:
    return _reply(await parts.rounds.members.own_state())


@_handles(routes.MEMBER_HASH)
async def get_member_hash(parts: Parts, query: HashQuery) -> web.Response:
    return _reply(await parts.rounds.members.own_hash(query.revision))


@_handles(routes.DEFRAG)
async def start_defrag(parts: Parts, body: DefragRequest) -> web.Response:
    run = await parts.defrag.start_defrag(body)
    if run.status != "running":
        return _reply(run)
    return _reply(run, 202, {"Location": routes.DEFRAG_RUN.path_with(id=run.id)})


@_handles(routes.DEFRAG_RUN)
async def get_defrag(parts: Parts, id: str, query: routes.RoundQuery) -> web.Response:
    return _reply(await parts.defrag.get_defrag(id, query.wait))


@_handles(routes.MEMBER_SPACE)
async def get_member_space(parts: Parts) -> web.Response:
    return _reply(await parts.defrag.own_space())


@_handles(routes.MEMBER_DEFRAG)
async def defrag_member(parts: Parts, body: MemberRequest) -> web.Response:
    return _reply(await parts.defrag.defragment_own(body))


@_handles(routes.NOTIFICATIONS)
async def exchange_notifications(parts: Parts, body: PeerReport) -> web.Response:
    return _reply(parts.answer_notifying_peer(body))


@_handles(routes.PAGE)
async def status_page(parts: Parts, query: PageQuery) -> web.Response:
    return await page.respond(parts.status, query)


@_register(routes.OPENAPI)
async def describe_api(_: web.Request) -> web.Response:
    return web.json_response(await asyncio.to_thread(openapi.document))


@_register(routes.HEALTH)
async def health(_: web.Request) -> web.Response:
    return web.Response(text="ok\n")


@_handles(routes.READINESS)
async def readiness(parts: Parts) -> web.Response:
    if not parts.rounds.accepting:
        raise UnavailableError("the coordinator is stopping")
    return web.Response(text="ok\n")


@_handles(routes.METRICS)
async def metrics(parts: Parts) -> web.Response:
    parts.rounds.members.refresh_metrics()
    body = await asyncio.to_thread(parts.metrics.render)
    return web.Response(body=body, headers={"Content-Type": METRICS_CONTENT_TYPE})


def _report(report: Report, released: bool) -> web.Response:
    report = released_clients.adapt_report(report) if released else report
    return _reply(report, 200 if report.status == "ok" else 409 if report.refused else 500)


def _reply(model: BaseModel, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    return web.json_response(text=model.model_dump_json() + "\n", status=status, headers=headers)


def _encode_list(document: Document) -> bytes:
    """Encode a list as JSON, item by item. One call for thousands of items would hold the GIL throughout."""
    head = json.dumps({key: value for key, value in document.items() if key != "items"})
    return f'{head[:-1]}, "items": [{", ".join(map(json.dumps, document["items"]))}]}}\n'.encode()


async def _parse(request: web.Request, route: routes.ApiRoute) -> dict[str, BaseModel]:
    """Parse the request's body, query and headers into the route's models, or raise `UsageError`.

    The result has "body", "query" and "headers", as far as the route declares them. If a model forbids
    unknown fields, options in the wrong place are refused too, such as a body sent to a route that takes a
    query. Ignoring a misplaced option could make a delete remove more than was meant.
    """
    parsed = {"body": await read_body(request, route.body)} if route.body else {}
    if model := route.query:
        strict = model.model_config.get("extra") == "forbid"
        parsed["query"] = read_query(request, model) if strict else _read_known(request.query, model)
    if route.headers:
        parsed["headers"] = _read_known(request.headers, route.headers)
    return parsed


async def read_body(request: web.Request, model: type[M]) -> M:
    """Read the body as JSON, whatever its content type, since `curl -d` calls everything a form."""
    if request.query:
        raise UsageError("this route takes its options as a JSON body, not in the query")
    try:
        async with asyncio.timeout(BODY_SECONDS):
            content = await request.read()
    # aiohttp raises RuntimeError if the connection was lost just before the handler started.
    except (TimeoutError, ConnectionError, RuntimeError, web.RequestPayloadError) as error:
        raise UsageError(f"the body did not arrive whole within {BODY_SECONDS} s", "send it again") from error
    if content and request.headers.get("Content-Encoding", "").lower() in ("gzip", "deflate"):
        content = _decompress(content)
    try:
        return model.model_validate_json(content.removeprefix(b"\xef\xbb\xbf").strip() or b"{}")
    except ValidationError as invalid:
        raise _refusal(invalid, model, "the body is a JSON object with") from None


def read_query(request: web.Request, model: type[M]) -> M:
    """Read the query string into the model. A request that also has a body is refused."""
    if request.body_exists:
        raise UsageError("this route takes its options in the query, not as a body")
    try:
        return model.model_validate(dict(request.query))
    except ValidationError as invalid:
        raise _refusal(invalid, model, "the query takes") from None


def _read_known(given: Mapping[str, str], model: type[M]) -> M:
    """Parse headers or query parameters into the model, ignoring those that it has no field for.

    If a validator of the model raised an error, that error is raised as it is. Any other invalid value raises
    `UsageError`.
    """
    try:
        return model.model_validate(given)
    except ValidationError as invalid:
        error = invalid.errors(include_input=False)[0]
        raise error.get("ctx", {}).get("error", UsageError(error["msg"])) from None


def _decompress(content: bytes) -> bytes:
    """Unpack no more than a body may hold. Some clients send deflate without its zlib header."""
    for window_bits in (zlib.MAX_WBITS | 32, -zlib.MAX_WBITS):
        with contextlib.suppress(zlib.error):
            unpacker = zlib.decompressobj(window_bits)
            plain = unpacker.decompress(content, routes.MAX_BODY_BYTES + 1)
            if len(plain) > routes.MAX_BODY_BYTES:
                raise web.HTTPRequestEntityTooLarge(routes.MAX_BODY_BYTES, len(plain))
            if unpacker.eof and not unpacker.unused_data:
                return plain
    raise UsageError("the body is not compressed as its Content-Encoding says", "send it uncompressed")


def _refusal(invalid: ValidationError, model: type[BaseModel], expected: str) -> UsageError:
    """Return a `UsageError` that describes the first validation error, and lists the model's fields.

    `expected` is the words that introduce that list. The input may hold a secret, so the message leaves it
    out, and the caller must not chain the result to `invalid`.
    """
    error = invalid.errors(include_input=False)[0]
    where = ".".join(map(str, error["loc"]))[:60] or "the body"
    cause = error["msg"].removeprefix("Value error, ")
    return UsageError(f"{where}: {cause} ({expected} any of: {', '.join(model.model_fields)})")
