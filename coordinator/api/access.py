"""Who may call what."""

import asyncio
import base64
import contextlib
import hmac
import socket
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import structlog
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from coordinator.api.middleware import problem
from coordinator.api.routes import OPEN_PATHS
from coordinator.app.service_lock import api_token
from coordinator.config.certificates import check_certificate_file
from coordinator.config.files import read_small_file, require_small_file
from coordinator.config.settings import Settings
from coordinator.core.errors import UsageError, describe

SCRIPT_HEADER = "X-Requested-With"
_READING = ("GET", "HEAD")


def save_token_may(method: str, path: str) -> bool:
    return method in _READING or (method, path) == ("POST", "/v1/snapshots")


def require_token(tokens: Tokens) -> Middleware:
    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path in OPEN_PATHS or _on_private_socket(request):
            return await handler(request)
        offered = _offered_token(request.headers.get("Authorization", ""))
        if not (rights := await tokens.rights_of(offered)):
            cause = "the token is wrong" if offered else "no token was sent"
            detail = f"{cause}; send api-token (by default in <state-dir>/token) as 'Authorization: Bearer …'"
            return problem(401, detail, {"WWW-Authenticate": 'Basic realm="coordinator", charset="UTF-8"'})
        if request.method not in _READING and (refusal := _browser_refusal(request)):
            return problem(403, refusal)
        if rights == "save" and not save_token_may(request.method, request.path):
            return problem(
                403,
                "this is api-save-token, which may only save and read; "
                "to delete, prune, hold or release, send api-token, which must differ from it",
            )
        return await handler(request)

    return check


def _browser_refusal(request: web.Request) -> str | None:
    """A browser adds a remembered password to requests that another site starts."""
    site, origin = request.headers.get("Sec-Fetch-Site"), request.headers.get("Origin")
    if site is None and origin is None and "Referer" not in request.headers:
        return None  # Not a browser.
    if site is not None:  # Right even behind a proxy that changes Host, but not sent over plain HTTP.
        foreign = site not in ("same-origin", "none")
    else:
        foreign = origin is not None and origin.partition("://")[2].lower() != request.host.lower()
    if foreign:
        return "requests from other sites are refused; use the status page, or a client that is no browser"
    # No form can send this, and another site's script could only after a preflight, which is never granted.
    if SCRIPT_HEADER not in request.headers:
        return f"a browser must send an {SCRIPT_HEADER} header, to show that this is no other site's form"
    return None


def _on_private_socket(request: web.Request) -> bool:
    """Whoever can open the socket in the state directory could read the token there too."""
    connection = request.get_extra_info("socket")
    return connection is not None and connection.family == socket.AF_UNIX


def _offered_token(header: str) -> bytes:
    scheme, _, value = header.partition(" ")
    if scheme.lower() == "bearer":
        return value.strip().encode(errors="replace")
    try:
        return base64.b64decode(value).partition(b":")[2] if scheme.lower() == "basic" else b""
    except ValueError:
        return b""


log = structlog.get_logger()

Rights = Literal["all", "save"]

CERTIFICATE_POLL_SECONDS = 1.0

_REREAD_SECONDS = 2.0


def save_token(settings: Settings, full: str) -> str:
    """Blocking."""
    if (token := settings.secret("api-save-token")) and token == full:
        raise UsageError("api-save-token equals api-token, so it would limit nobody", "give it another value")
    return token


class Tokens:
    def __init__(self, settings: Settings) -> None:
        """Blocking."""
        self._settings = settings
        self._full = api_token(settings, create=True)
        self._save = save_token(settings, self._full)
        self._rereading: asyncio.Future[None] | None = None

    async def rights_of(self, offered: bytes) -> Rights | None:
        if self._settings.api_token_file or self._settings.api_save_token_file:
            # Callers share one read, so that they cannot use up the threads before their token is checked.
            # If the file does not answer, the tokens that were last read count.
            if self._rereading is None or self._rereading.done():
                self._rereading = asyncio.get_running_loop().run_in_executor(None, self._reread)
            await asyncio.wait([self._rereading], timeout=_REREAD_SECONDS)
        # The lesser first: if a rotation makes the two equal, nobody gains the right to delete.
        if self._save and hmac.compare_digest(offered, self._save.encode()):
            return "save"
        return "all" if hmac.compare_digest(offered, self._full.encode()) else None

    def _reread(self) -> None:
        """A file that is being replaced locks nobody out."""
        with contextlib.suppress(UsageError):
            self._full = self._settings.secret("api-token") or self._full
        with contextlib.suppress(UsageError):
            self._save = self._settings.secret("api-save-token")


class Certificate:
    """Listen with `context`. Each handshake switches to the newest pair of files that could be loaded."""

    def __init__(self, cert: Path, key: Path) -> None:
        """Blocking."""
        self._files = cert, key
        self._content = self._read()
        self.context = self._newest = self._load()
        self.context.sni_callback = lambda connection, *_: setattr(connection, "context", self._newest)

    async def follow(self, on_success: Callable[[], object] = lambda: None) -> None:
        while True:
            await asyncio.sleep(CERTIFICATE_POLL_SECONDS)
            await asyncio.to_thread(self.refresh)
            on_success()

    def refresh(self) -> None:
        if (content := self._read()) == self._content:
            return
        self._content = content
        try:
            self._newest = self._load()
        except UsageError as error:
            log.warning("the API keeps its earlier certificate", error=str(error))
        else:
            log.info("the API uses its renewed certificate")

    def _read(self) -> list[bytes]:
        try:
            for path in self._files:
                require_small_file(path)
            return [read_small_file(path) for path in self._files]
        except OSError:
            return []

    def _load(self) -> ssl.SSLContext:
        cert, key = self._files
        check_certificate_file("api-tls-cert", cert)
        check_certificate_file("api-tls-key", key)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(cert, key, password="")
        except OSError as error:
            raise UsageError(
                f"api-tls-cert and api-tls-key: cannot use {cert} and {key}: {describe(error)}",
                "name a PEM certificate and its unencrypted key",
            ) from None
        return context


def certificate_of(settings: Settings) -> Certificate | None:
    """Blocking."""
    if settings.api_tls_cert is None or settings.api_tls_key is None:
        if not (settings.listens_on_loopback or settings.api_insecure):
            raise UsageError(
                f"api-listen {settings.api_listen} is not on loopback, so the token would travel in "
                "the clear",
                "set api-tls-cert and api-tls-key, or api-insecure",
            )
        return None
    return Certificate(settings.api_tls_cert, settings.api_tls_key)
