"""Who may call what."""

import base64
import socket

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from coordinator.api.credentials import Tokens
from coordinator.api.problems import problem

OPEN_PATHS = frozenset({"/healthz", "/readyz", "/metrics", "/openapi.json"})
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
