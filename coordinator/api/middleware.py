"""What every request passes on the way to its handler: limits, and the turning of errors into replies.

The limits bound a request's body, the number of requests at once, and how long a connection is reused. Errors
are sent as application/problem+json. The check of the token is in `access.py`.
"""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence

import structlog
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from coordinator.api import routes
from coordinator.api.connections import REUSE_BYTES, Connection, ConnectionPool
from coordinator.app.service_lock import StartingOverError
from coordinator.core.errors import BusyError, CoordinatorError, NotFoundError, UnavailableError, UsageError

log = structlog.get_logger()

_STATUS = {UsageError: 400, NotFoundError: 404, BusyError: 429, UnavailableError: 503}

_DETAIL = {
    404: "no such route",
    405: "this route does not take that method; the Allow header lists those it takes",
    413: f"the body is larger than {routes.MAX_BODY_BYTES >> 10} KiB; send only the options, as JSON",
}
_PROBES = (routes.HEALTH.path, routes.READINESS.path)
_OPEN_REQUESTS = 2  # At once, to the other routes that need no token.
_QUEUE_SECONDS = 1  # A burst of quick requests passes in this time, and so gets no 429.


class RequestLimits:
    """Limits the requests that run at once, and closes connections that are not worth keeping."""

    def __init__(self, pools: Sequence[ConnectionPool]) -> None:
        self._pools = pools
        self._open_requests = asyncio.Semaphore(_OPEN_REQUESTS)

    def around(self, report_problems: Middleware, require_token: Middleware) -> list[Middleware]:
        """Return all the middlewares, outermost first: the limits, with the two given ones in their places.

        A body that is too large is refused before the token is checked.
        """
        return [self._track, report_problems, _refuse_large_body, require_token, self._admit]

    def _connection_of(self, request: web.Request) -> Connection | None:
        return next(filter(None, (pool.connection_of(request) for pool in self._pools)), None)

    @web.middleware
    async def _track(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Mark the connection as in use while the handler runs, and decide whether it may be reused.

        It is closed after the reply if the request's body was not read to its end, if it has received more
        than `REUSE_BYTES`, or if the pool is nearly full.
        """
        if not (connection := self._connection_of(request)):
            return problem(503, "the connection is closed; send the request again")
        with connection.running_request():
            response = await handler(request)
        more_may_come = not request.content.is_eof() or connection.received > REUSE_BYTES
        if more_may_come or len(connection.pool) > connection.pool.busy_limit:
            response.force_close()
        if more_may_come:
            with contextlib.suppress(ConnectionError):
                await response.prepare(request)
                await response.write_eof()
                await connection.discard_until_closed()
        return response

    @web.middleware
    async def _admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Limit the requests that run at once, so that the health and readiness probes always get through.

        The probes are exempt. A request with a token waits briefly for its turn, and then gets `BusyError`.
        """
        if request.path in _PROBES:
            return await handler(request)
        if (
            request.path in routes.OPEN_PATHS
        ):  # These need no token, and work in the threads that saves use too.
            async with self._open_requests:
                return await handler(request)
        connection = self._connection_of(request)
        assert connection, "a connection stays in its pool while a request runs"
        connection.authorised, pool = True, connection.pool
        try:
            async with asyncio.timeout(_QUEUE_SECONDS):
                await pool.authorised_requests.acquire()
        except TimeoutError:
            raise BusyError(f"{pool.busy_limit} requests are running already", "try again shortly") from None
        try:
            return await handler(request)
        finally:
            pool.authorised_requests.release()


@web.middleware
async def _refuse_large_body(request: web.Request, handler: Handler) -> web.StreamResponse:
    if (size := request.content_length or 0) > routes.MAX_BODY_BYTES:
        raise web.HTTPRequestEntityTooLarge(routes.MAX_BODY_BYTES, size)
    return await handler(request)


def problem(
    status: int, detail: str, headers: Mapping[str, str] | None = None, kind: str = "about:blank"
) -> web.Response:
    """Return an error reply. `detail` gives the cause and the remedy, and `kind` is its `type`."""
    return web.json_response(
        routes.problem_document(status, detail, kind),
        status=status,
        headers=headers,
        content_type=routes.PROBLEM_TYPE,
    )


@web.middleware
async def report_problems(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Turn any error into an error reply, with the HTTP status that fits the error's class."""
    try:
        return await handler(request)
    except web.HTTPError as error:
        allow = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else None
        return problem(error.status, _DETAIL.get(error.status, error.reason), allow)
    except StartingOverError as error:
        return problem(503, str(error), {"Retry-After": "5"}, routes.STARTING_OVER)
    except CoordinatorError as error:
        status = next((status for kind, status in _STATUS.items() if isinstance(error, kind)), 500)
        return problem(status, str(error), {"Retry-After": "5"} if status in (429, 503) else None)
    except Exception:
        log.exception("unexpected error in a request", method=request.method)
        return problem(500, "unexpected error; the service's log has the details")
