"""Errors as application/problem+json."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

import structlog
from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel, Field

from coordinator.core.errors import BusyError, CoordinatorError, NotFoundError, UnavailableError, UsageError

log = structlog.get_logger()

MAX_BODY_BYTES = 64 << 10
PROBLEM_TYPE = "application/problem+json"

_STATUS = {UsageError: 400, NotFoundError: 404, BusyError: 429, UnavailableError: 503}
_DETAIL = {
    404: "no such route",
    405: "this route does not take that method; the Allow header lists those it takes",
    413: f"the body is larger than {MAX_BODY_BYTES >> 10} KiB; send only the options, as JSON",
}


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str = Field(description="The cause and the remedy.")


def problem_document(status: int, detail: str) -> dict[str, Any]:
    return Problem(title=HTTPStatus(status).phrase, status=status, detail=detail).model_dump()


def problem(status: int, detail: str, headers: Mapping[str, str] | None = None) -> web.Response:
    return web.json_response(
        problem_document(status, detail), status=status, headers=headers, content_type=PROBLEM_TYPE
    )


@web.middleware
async def report_problems(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPError as error:
        allow = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else None
        return problem(error.status, _DETAIL.get(error.status, error.reason), allow)
    except CoordinatorError as error:
        status = next((status for kind, status in _STATUS.items() if isinstance(error, kind)), 500)
        return problem(status, str(error), {"Retry-After": "5"} if status in (429, 503) else None)
    except Exception:
        log.exception("unexpected error in a request", method=request.method)
        return problem(500, "unexpected error; the service's log has the details")
