"""The routes. They translate between HTTP and the coordinator, and decide nothing."""

import asyncio
import json

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BaseModel

from coordinator.api import openapi, page
from coordinator.api.parsing import MAX_KEY_LENGTH, MAX_WAIT_SECONDS, read_body, read_query
from coordinator.api.problems import PROBLEM_TYPE, problem_document
from coordinator.app.coordinator import Coordinator
from coordinator.backup.models import SaveRequest
from coordinator.core.errors import UnavailableError, UsageError
from coordinator.datastores.etcd.member_state import HashQuery
from coordinator.kube.documents import Document
from coordinator.retention.models import DeleteOptions, HoldRequest, PruneRequest, ReleaseOptions, Report

COORDINATOR = web.AppKey("coordinator", Coordinator)

routes = web.RouteTableDef()


@routes.post("/v1/snapshots")
async def save(request: web.Request) -> web.Response:
    rounds, asked = request.app[COORDINATOR].rounds, await read_body(request, SaveRequest)
    key = request.headers.get("Idempotency-Key", "")
    if len(key) > MAX_KEY_LENGTH:
        raise UsageError(f"the Idempotency-Key is longer than {MAX_KEY_LENGTH} characters", "use a UUID")
    round_ = await rounds.start(asked, key=key)
    status = 202
    if asked.wait:
        round_ = await rounds.reply(round_.id, wait=None)
        status = 201 if round_.protects else 500
    return _reply(round_, status, Location=f"/v1/rounds/{round_.id}")


@routes.get("/v1/rounds/{id}")
async def get_round(request: web.Request) -> web.Response:
    try:
        wait = float(request.query.get("wait", "0"))
    except ValueError:
        wait = -1
    if not 0 <= wait <= MAX_WAIT_SECONDS:
        raise UsageError(f"wait must be a number of seconds from 0 to {MAX_WAIT_SECONDS}")
    return _reply(await request.app[COORDINATOR].rounds.reply(request.match_info["id"], wait))


@routes.get("/v1/snapshots")
async def list_snapshots(request: web.Request) -> web.Response:
    listing = await request.app[COORDINATOR].listing()
    if not listing.errors:
        return web.Response(
            body=await asyncio.to_thread(_encode, listing.document()), content_type="application/json"
        )
    # Not 200, or a caller would take part of the list for all of it.
    document = problem_document(502, "; ".join(listing.errors)) | {
        "errors": listing.errors,
        "items": listing.items,
    }
    return web.Response(
        body=await asyncio.to_thread(_encode, document), status=502, content_type=PROBLEM_TYPE
    )


@routes.post("/v1/prune")
async def prune(request: web.Request) -> web.Response:
    return _report(await request.app[COORDINATOR].keeper.prune(await read_body(request, PruneRequest)))


@routes.delete("/v1/snapshots/{name:[^/]+}")
async def delete(request: web.Request) -> web.Response:
    options = read_query(request, DeleteOptions)
    keeper = request.app[COORDINATOR].keeper
    return _report(await keeper.delete(request.match_info["name"], options.store, options.fan_out))


@routes.put("/v1/snapshots/{name:[^/]+}/hold")
async def hold(request: web.Request) -> web.Response:
    asked = await read_body(request, HoldRequest)
    return _report(await request.app[COORDINATOR].keeper.hold(request.match_info["name"], asked))


@routes.delete("/v1/snapshots/{name:[^/]+}/hold")
async def release(request: web.Request) -> web.Response:
    options = read_query(request, ReleaseOptions)
    return _report(await request.app[COORDINATOR].keeper.release(request.match_info["name"], options.fan_out))


@routes.get("/v1/status")
async def get_status(request: web.Request) -> web.Response:
    response = _reply(await request.app[COORDINATOR].status.current())
    response.headers["Cache-Control"] = "no-store"
    return response


@routes.get("/v1/journal")
async def get_journal(request: web.Request) -> web.Response:
    return _reply(request.app[COORDINATOR].journal.state())


@routes.get("/v1/member")
async def get_member(request: web.Request) -> web.Response:
    return _reply(await request.app[COORDINATOR].rounds.members.own_state())


@routes.get("/v1/member/hash")
async def get_member_hash(request: web.Request) -> web.Response:
    revision = read_query(request, HashQuery).revision
    return _reply(await request.app[COORDINATOR].rounds.members.own_hash(revision))


@routes.get("/")
async def status_page(request: web.Request) -> web.Response:
    body = await asyncio.to_thread(page.render, await request.app[COORDINATOR].status.current())
    return web.Response(body=body, headers=page.HEADERS)


@routes.get("/openapi.json")
async def describe_api(_: web.Request) -> web.Response:
    return web.json_response(await asyncio.to_thread(openapi.document))


@routes.get("/healthz")
async def health(_: web.Request) -> web.Response:
    return web.Response(text="ok\n")


@routes.get("/readyz")
async def readiness(request: web.Request) -> web.Response:
    if not request.app[COORDINATOR].rounds.accepting:
        raise UnavailableError("the coordinator is stopping")
    return web.Response(text="ok\n")


@routes.get("/metrics")
async def metrics(request: web.Request) -> web.Response:
    request.app[COORDINATOR].rounds.members.refresh_metrics()
    body = await asyncio.to_thread(request.app[COORDINATOR].metrics.render)
    return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


def _report(report: Report) -> web.Response:
    return _reply(report, 200 if report.status == "ok" else 409 if report.refused else 500)


def _reply(model: BaseModel, status: int = 200, **headers: str) -> web.Response:
    return web.json_response(text=model.model_dump_json() + "\n", status=status, headers=headers)


def _encode(document: Document) -> bytes:
    """Item by item: one call for thousands of them would hold the interpreter's lock throughout."""
    head = json.dumps({key: value for key, value in document.items() if key != "items"})
    return f'{head[:-1]}, "items": [{", ".join(map(json.dumps, document["items"]))}]}}\n'.encode()
