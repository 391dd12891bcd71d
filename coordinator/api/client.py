"""The client of the HTTP API. Commands reach a running service with it, and a service its peers."""

import asyncio
import contextlib
import json
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
from pydantic import BaseModel

from coordinator.api import routes
from coordinator.app.service_lock import StartingOverError, socket_path
from coordinator.backup.models import Round, SaveRequest
from coordinator.config.repositories import StoreName
from coordinator.core.errors import (
    BusyError,
    CoordinatorError,
    NotFoundError,
    UnavailableError,
    UsageError,
    describe,
)
from coordinator.core.http_failures import WRONG_HOST, ConnectionHints, explain_connection, explain_page
from coordinator.core.network import client_context
from coordinator.datastores.etcd.members import MemberHash, MemberSpace, MemberState
from coordinator.defrag.models import Defrag, DefragRequest, MemberRequest, MemberResult
from coordinator.journal.models import JournalReport, Writing
from coordinator.kube.documents import Document
from coordinator.retention.models import HoldRequest, PruneRequest, Report
from coordinator.status.listing import Listing
from coordinator.status.models import Status
from coordinator.status.notifications.models import PeerReport

M = TypeVar("M", bound=BaseModel)

CONNECT_SECONDS = 5.0
ANSWER_SECONDS = 20.0  # For what the service can answer by itself.
PLAN_SECONDS = 60.0  # For the plan of a defrag, which waits for members and peers that hang.
STORE_SECONDS = 600.0  # For what waits on S3, where the service has timeouts of its own.
START_RETRY_SECONDS = 2.0  # Short, since a peer that is down holds up the reply for this long.
STARTING_OVER_SECONDS = 60.0  # For the service's running rounds to end, and for its start.
POLL_RETRY_SECONDS = 10.0
_RETRY_PAUSE = 0.25
# A certificate that is made before the nodes' addresses are known, as the Helm chart's is, holds this name
# instead of them.
SHARED_NAME = "etcd-snapshot-coordinator"
# With aiohttp's default, a service would leave destinations out of its replies. See `released_clients`.
_USER_AGENT = {"User-Agent": "etcd-snapshot-coordinator"}

_HINTS = ConnectionHints(
    server="the coordinator",
    address="api-url (for a peer, api-listen)",
    ca="api-tls-ca",
    proxy="the proxy's settings",
    use_plain="use http:// in api-url, or give every instance an api-tls-cert",
    use_tls="use https:// in api-url, or give every instance an api-tls-cert",
)


class TokenRefusedError(UsageError):
    """The service does not accept this API token."""


_ERRORS: Mapping[int, type[CoordinatorError]] = {
    400: UsageError,
    401: TokenRefusedError,
    403: UsageError,
    404: NotFoundError,
    429: BusyError,
    503: UnavailableError,
}


class NoGateError(UsageError):
    """The service is of a version that can neither verify nor hold as part of a save."""


class UnansweredError(UnavailableError):
    """A request was sent, but no answer came before its timeout."""


class ApiClient:
    """Calls the API of one running service. Get one from `connect_to_url` or `connect_to_state_directory`.

    An error reply is raised as the matching `CoordinatorError`. `name` is how error messages refer to the
    service. `own_ca` says that api-tls-ca is set. The service's certificate may then be for the fixed name
    `SHARED_NAME` instead of for the URL's host.
    """

    def __init__(self, session: aiohttp.ClientSession, url: str, name: str, *, own_ca: bool = False) -> None:
        self.name = name
        self._own_ca = own_ca
        self._session = session
        self._url = url

    @property
    def retention(self) -> "ApiClient":
        """The object with `prune`, `delete`, `hold` and `release`, which here is the client.

        This lets a caller write `x.retention.prune(...)` for both an `ApiClient` and a `Coordinator`.
        """
        return self

    @property
    def defrag(self) -> "ApiClient":
        """The object with `start_defrag` and `get_defrag`, as for `retention`."""
        return self

    async def check_alive(self) -> None:
        """Raise unless the service answers and accepts the token."""
        with contextlib.suppress(NotFoundError):
            await self._request(routes.ROUND, {"id": "none"})

    async def prune(self, request: PruneRequest) -> Report:
        return await self._report(routes.PRUNE, {}, json=request.model_dump(exclude_defaults=True))

    async def delete(self, name: str, store: StoreName | None = None, fan_out: bool = True) -> Report:
        query = _fan_out(fan_out) | ({"store": store} if store else {})
        return await self._report(routes.DELETE, {"name": name}, params=query)

    async def hold(self, name: str, request: HoldRequest) -> Report:
        return await self._report(routes.HOLD, {"name": name}, json=request.model_dump(exclude_defaults=True))

    async def release(self, name: str, fan_out: bool = True) -> Report:
        return await self._report(routes.RELEASE, {"name": name}, params=_fan_out(fan_out))

    async def start_round(self, request: SaveRequest, key: str = "") -> Round:
        """Start a round, and return without waiting for its end. `key` is an idempotency key."""
        body = request.model_dump(exclude_defaults=True) | {"wait": False}

        def start(key: str = key) -> Awaitable[Document]:
            return self._request(routes.SAVE, json=body, headers={routes.KEY_HEADER: key} if key else {})

        # With a key or a round id, asking again gives the same round and starts no second one.
        retry = key or request.round
        try:
            document = await (_retried(start, START_RETRY_SECONDS) if retry else start())
        except StartingOverError:
            document = await _retried(partial(start, key or secrets.token_hex(16)), STARTING_OVER_SECONDS)
        except UsageError:
            if request.has_gate and await self._lacks_gate():
                raise NoGateError(
                    f"{self.name} is too old for --verify and --hold, and has saved nothing",
                    "upgrade it, or run 'save', 'hold' and 'verify' one after the other",
                ) from None
            raise
        return self._parse(Round, document)

    async def _lacks_gate(self) -> bool:
        """Whether the service's OpenAPI document shows that it does not know `verify` in a save."""
        try:
            schemas = (await self._request(routes.OPENAPI))["components"]["schemas"]
            return "verify" not in schemas["SaveRequest"]["properties"]
        except (CoordinatorError, LookupError, TypeError):
            return False

    async def get_round(self, round_id: str, wait: float) -> Round:
        """Return the round once it has ended, or as it stands after `wait` seconds."""
        return await self._follow(Round, routes.ROUND, round_id, wait)

    async def _follow(self, model: type[M], route: routes.ApiRoute, id_: str, wait: float) -> M:
        """Ask for a round or a run, which the service may hold back for `wait` seconds."""
        seconds = wait + ANSWER_SECONDS
        poll = partial(self._request, route, {"id": id_}, params={"wait": wait}, seconds=seconds)
        return self._parse(model, await _retried(poll, POLL_RETRY_SECONDS))

    async def member_state(self) -> MemberState:
        return self._parse(MemberState, await self._request(routes.MEMBER))

    async def member_hash(self, revision: int, seconds: float) -> MemberHash:
        document = await self._request(routes.MEMBER_HASH, params={"revision": revision}, seconds=seconds)
        return self._parse(MemberHash, document)

    async def start_defrag(self, request: DefragRequest) -> Defrag:
        """Start a run and return without waiting for its end. For a dry run, return the plan."""
        body = request.model_dump(exclude_defaults=True)
        try:
            return self._parse(Defrag, await self._request(routes.DEFRAG, json=body, seconds=PLAN_SECONDS))
        except NotFoundError:
            raise UnavailableError(f"{self.name} is too old for defrag", "upgrade it") from None

    async def get_defrag(self, run_id: str, wait: float) -> Defrag:
        """Return the run once it has ended, or as it stands after `wait` seconds."""
        return await self._follow(Defrag, routes.DEFRAG_RUN, run_id, wait)

    async def member_space(self) -> MemberSpace:
        return self._parse(MemberSpace, await self._request(routes.MEMBER_SPACE))

    async def defrag_member(self, request: MemberRequest, seconds: float) -> MemberResult:
        document = await self._request(routes.MEMBER_DEFRAG, json=request.model_dump(), seconds=seconds)
        return self._parse(MemberResult, document)

    async def exchange_notifications(self, own: PeerReport) -> PeerReport:
        document = await self._request(routes.NOTIFICATIONS, json=own.model_dump(mode="json"))
        return self._parse(PeerReport, document)

    async def listing(self) -> Listing:
        """List the copies. A store that cannot be listed is among the listing's errors, and raises none."""
        document = await self._request(routes.LIST, seconds=STORE_SECONDS, accept={502})
        if "items" not in document:
            raise UnavailableError(f"{self.name} did not answer with a list", "check api-url")
        journal = self._parse(JournalReport, document["journal"]) if document.get("journal") else None
        journals = {
            name: self._parse(JournalReport, one) for name, one in document.get("journals", {}).items()
        }
        return Listing(document["items"], document.get("errors", []), journal, journals)

    async def status(self) -> Status:
        return self._parse(Status, await self._request(routes.STATUS))

    async def journal_state(self) -> Writing:
        return self._parse(Writing, await self._request(routes.JOURNAL, seconds=CONNECT_SECONDS))

    async def _report(self, route: routes.ApiRoute, in_path: Mapping[str, str], **options: Any) -> Report:
        """Call the route for a prune, delete, hold or release, and return its `Report`.

        These routes send a report with HTTP 409 and 500 too, so refused or failed work is returned, not
        raised. `in_path` and `options` are as for `_request`.
        """
        document = await self._request(route, in_path, seconds=STORE_SECONDS, accept={409, 500}, **options)
        if "copies" not in document:
            raise CoordinatorError(f"{self.name}: {document.get('detail', 'it gave no report')}")
        return self._parse(Report, document)

    async def _request(
        self,
        route: routes.ApiRoute,
        in_path: Mapping[str, str] | None = None,
        *,
        seconds: float = ANSWER_SECONDS,
        accept: Collection[int] = (),
        **options: Any,
    ) -> Document:
        """Call the route and return the reply's JSON. An HTTP error status raises, unless it is in `accept`.

        `in_path` fills the placeholders in the route's path. `seconds` is the timeout for the whole request.
        `options`, such as `json` and `params`, go to aiohttp.
        """
        url = self._url + route.path_with(**in_path or {})
        options["headers"] = _USER_AGENT | options.get("headers", {})
        options["timeout"] = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, total=seconds)
        try:
            async with await self._send(route.method, url, allow_redirects=False, **options) as response:
                content = await response.read()
        except (aiohttp.ClientError, OSError) as error:
            raise self._unavailable(error) from None  # The original holds the headers, with the token.
        try:
            document = dict(await asyncio.to_thread(json.loads, content))
        except (ValueError, TypeError):
            page = explain_page(response.status, content, _HINTS)
            raise UnavailableError(f"{self.name}: {page.cause}", page.remedy) from None
        if response.status >= 300 and response.status not in accept:
            detail = document.get("detail") or f"HTTP {response.status}"
            if document.get("type") == routes.STARTING_OVER:
                raise StartingOverError(detail)
            raise _ERRORS.get(response.status, CoordinatorError)(detail)
        return document

    def _unavailable(self, error: Exception) -> UnavailableError:
        explanation = explain_connection(error, _HINTS)
        if explanation and isinstance(error, aiohttp.ClientConnectorCertificateError):
            return UnavailableError(f"cannot trust {self.name}: {explanation.cause}", explanation.remedy)
        if explanation and not explanation.transient:
            return UnavailableError(f"cannot reach {self.name}: {explanation.cause}", explanation.remedy)
        remedy = "check that it runs"
        if isinstance(error, aiohttp.ServerDisconnectedError) and self._url.startswith("http://"):
            remedy += f", and if it serves TLS, {_HINTS.use_tls}"
        unanswered = isinstance(error, TimeoutError) and not isinstance(error, aiohttp.ClientError)
        kind = UnansweredError if unanswered else UnavailableError
        return kind(f"cannot reach {self.name}: {describe(error)}", remedy)

    async def _send(self, method: str, url: str, **options: Any) -> aiohttp.ClientResponse:
        """Send the request. If the certificate is from our own CA but for another host, try `SHARED_NAME`."""
        try:
            return await self._session.request(method, url, **options)
        except aiohttp.ClientConnectorCertificateError as error:
            if not (self._own_ca and getattr(error.certificate_error, "verify_code", 0) in WRONG_HOST):
                raise
            # The handshake failed, so nothing was sent. If this fails too, the host's error says more.
            with contextlib.suppress(aiohttp.ClientConnectorCertificateError):
                return await self._session.request(method, url, server_hostname=SHARED_NAME, **options)
            raise

    def _parse(self, model: type[M], document: Document) -> M:
        try:
            return model.model_validate(document)
        except ValueError:
            raise UnavailableError(
                f"{self.name} does not answer like a coordinator", "check the address"
            ) from None


async def _retried(request: Callable[[], Awaitable[Document]], seconds: float) -> Document:
    """Call `request`, and retry it while the service is unavailable, for `seconds` after the first failure.

    A request that was sent and then timed out (`UnansweredError`) is not retried. A `StartingOverError` is
    raised if `seconds` would be too few for that.
    """
    deadline = None
    while True:
        try:
            return await request()
        except UnansweredError:
            raise
        except UnavailableError as error:
            deadline = deadline or time.monotonic() + seconds
            takes_longer = isinstance(error, StartingOverError) and seconds < STARTING_OVER_SECONDS
            if takes_longer or time.monotonic() >= deadline:
                raise
        await asyncio.sleep(_RETRY_PAUSE)


def _fan_out(fan_out: bool) -> dict[str, str]:
    return {} if fan_out else {"fan_out": "false"}


@contextlib.asynccontextmanager
async def connect_to_url(url: str, token: str, ca: Path | None) -> AsyncIterator[ApiClient]:
    """Give a client for the service at the URL. `ca` is a PEM file of the authorities to trust."""
    try:
        context = await asyncio.to_thread(client_context, ca) if url.startswith("https") else None
    except OSError as error:
        raise UsageError(f"api-tls-ca: cannot use {ca}: {describe(error)}", "name a PEM file") from error
    connector = aiohttp.TCPConnector(ssl=context or True)
    async with aiohttp.ClientSession(
        connector=connector, headers={"Authorization": f"Bearer {token}"}
    ) as session:
        yield ApiClient(session, url, f"the coordinator at {url}", own_ca=ca is not None)


@contextlib.asynccontextmanager
async def connect_to_state_directory(directory: Path) -> AsyncIterator[ApiClient]:
    """Give a client for the service that holds the state directory, through its Unix socket."""
    with socket_path(directory) as path:
        async with aiohttp.ClientSession(connector=aiohttp.UnixConnector(path)) as session:
            yield ApiClient(session, "http://localhost", f"the coordinator that holds {directory}")
