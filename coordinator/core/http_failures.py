"""Explains the HTTP failures that look the same for every server: TLS, DNS, proxies and their error pages.

Each client describes its own settings in `ConnectionHints`, so that the remedy names the setting to change.
No explanation holds a URL, since a URL can hold a password.
"""

import contextlib
import html
import math
import os
import re
import socket
import ssl
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

import aiohttp

# OpenSSL's codes for why a certificate was not accepted.
WRONG_HOST = (62, 64)
_NOT_YET_VALID, _EXPIRED = 9, 10

_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE", "PACKET_LENGTH_TOO_LONG", "UNKNOWN_PROTOCOL")
_CLIENT_CERTIFICATE_ALERT = re.compile(r"ALERT_(\w*CERTIFICATE\w*|UNKNOWN_CA)")
# As Go, nginx and Apache put it.
_NEEDS_TLS = re.compile(r"HTTP request to an HTTPS server|sent to HTTPS port|plain HTTP to an SSL-enabled")
_PAGE_BYTES = 16 << 10


@dataclass(frozen=True)
class ConnectionHints:
    """The names of one client's settings, as phrases that are inserted into remedies."""

    server: str  # Such as "S3".
    address: str  # The setting that says where the server is.
    ca: str  # The setting that names its CA.
    proxy: str  # The setting or variable that names the proxy.
    use_plain: str  # How to turn TLS off.
    use_tls: str  # How to turn TLS on.


@dataclass(frozen=True)
class HttpFailure:
    """Why an HTTP request failed, what to do about it, and whether a retry may succeed (`transient`)."""

    cause: str
    remedy: str
    transient: bool = False

    def __str__(self) -> str:
        return f"{self.cause}; {self.remedy}"


def explain_connection(
    error: BaseException, hints: ConnectionHints, *, show_host: bool = True
) -> HttpFailure | None:
    """Explain why connecting to the server failed. Return None if the error is not about connecting."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return _explain_certificate(error.certificate_error, hints)
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return _explain_tunnel(error.status, hints)
    if tls_error := _tls_error_in(error):
        return _explain_handshake(tls_error, hints)
    if not isinstance(error, aiohttp.ClientConnectorError):
        return None
    failure = error.os_error
    host = f"[{error.host}]" if ":" in error.host else error.host
    where = f"{host}:{error.port}" if show_host else "its host"
    cause = _system_reason(failure)
    if isinstance(error, aiohttp.ClientProxyConnectionError):
        remedy = f"check that the proxy is up, and {hints.proxy}"
        return HttpFailure(f"cannot reach the proxy {host}:{error.port}: {cause}", remedy, True)
    if isinstance(failure, socket.gaierror):
        remedy = f"check this machine's DNS, and that name in {hints.address} or {hints.proxy}"
    elif isinstance(failure, ConnectionResetError):
        remedy = f"check any firewall on the way, or if the port serves plain HTTP, {hints.use_plain}"
    else:
        remedy = f"check that {hints.server} is up, and {hints.address}"
    return HttpFailure(f"cannot reach {where}: {cause}", remedy, True)


def explain_page(status: int, content: bytes, hints: ConnectionHints) -> HttpFailure:
    """Explain a reply that is not in the server's format, such as a proxy's error page."""
    text = content[:_PAGE_BYTES].decode(errors="replace")
    if _NEEDS_TLS.search(text):
        return HttpFailure(f"HTTP {status}: the port expects TLS, and got plain HTTP", hints.use_tls)
    if status == 407:
        return _explain_tunnel(status, hints)
    summary = _summary(text)
    cause = f"HTTP {status}" + (f' "{summary}"' if summary else "") + f" is not an answer from {hints.server}"
    between = "the proxy, CDN or load balancer in front of it"
    if status in (401, 403):
        return HttpFailure(cause, f"allow this machine's requests in {between}")
    if status == 413:
        return HttpFailure(cause, f"raise the limit on the size of requests in {between}")
    if status == 429:
        return HttpFailure(cause, f"raise the rate limit in {between}", True)
    if status >= 500 or status == 408:
        return HttpFailure(cause, f"check that {hints.server} is up, and that {between} reaches it", True)
    return HttpFailure(cause, f"check {hints.address}, which must lead to the API and not to a web page")


def retry_after(header: str | None) -> float | None:
    """Return the seconds that a Retry-After header asks for, or None if it is absent or malformed."""
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        if math.isfinite(seconds := float(header or "")):
            return max(seconds, 0)
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        return max((parsedate_to_datetime(header or "") - datetime.now(UTC)).total_seconds(), 0)
    return None


def _explain_certificate(error: Exception, hints: ConnectionHints) -> HttpFailure:
    code = getattr(error, "verify_code", 0)
    if code in WRONG_HOST:
        remedy = f"use a name that the certificate holds in {hints.address}, or reissue the certificate"
        return HttpFailure("the server's certificate is for another host name", remedy)
    if code == _EXPIRED:
        remedy = "renew that certificate, or correct this machine's clock"
        return HttpFailure("the certificate of the server or of its CA has expired", remedy)
    if code == _NOT_YET_VALID:
        remedy = "correct the clock of this machine or of the one that issued the certificate"
        return HttpFailure("the server's certificate is not valid yet", remedy)
    reason = getattr(error, "verify_message", "") or "it cannot be verified"
    remedy = f"put the CA that issued it, or that of a proxy that inspects TLS, in {hints.ca}"
    return HttpFailure(f"the server's certificate is not trusted: {reason}", remedy)


def _explain_handshake(error: ssl.SSLError, hints: ConnectionHints) -> HttpFailure:
    if error.reason in _NOT_TLS:
        return HttpFailure("TLS failed, because the port serves plain HTTP", hints.use_plain)
    cause = f"TLS failed: {error.reason.lower().replace('_', ' ')}"
    if _CLIENT_CERTIFICATE_ALERT.search(error.reason):
        return HttpFailure(cause, "the server demands a valid client certificate, so check which it accepts")
    return HttpFailure(cause, f"check {hints.address}, and the server's TLS versions and cipher suites")


def _explain_tunnel(status: int, hints: ConnectionHints) -> HttpFailure:
    cause = f"the proxy answered HTTP {status}"
    if status == 407:
        return HttpFailure(f"{cause} and demands a login", f"check the user and password in {hints.proxy}")
    if status >= 500:
        remedy = f"check that {hints.server} is up, and that the proxy can resolve and reach it"
        return HttpFailure(f"{cause} and did not reach {hints.server}", remedy, True)
    remedy = f"allow that host and port in the proxy's rules, or change {hints.proxy}"
    return HttpFailure(f"{cause} and refuses to connect to {hints.server}", remedy, status in (408, 429))


def _tls_error_in(error: BaseException | None) -> ssl.SSLError | None:
    """Find a failed handshake. With TLS 1.3, a refused client certificate shows only at the first read."""
    connecting = isinstance(error, aiohttp.ClientConnectorError)
    if isinstance(error, aiohttp.ClientConnectorError):
        error = error.os_error
    while error:
        reason = getattr(error, "reason", None)
        if isinstance(error, ssl.SSLError) and reason:
            return error if connecting or _CLIENT_CERTIFICATE_ALERT.search(reason) else None
        error = error.__cause__
    return None


def _system_reason(error: OSError) -> str:
    if isinstance(error, socket.gaierror):
        return "the name does not resolve"
    if isinstance(error, ConnectionResetError):
        return "the connection was closed during the handshake"
    # asyncio's own text is "Connect call failed" and the address.
    return os.strerror(error.errno).lower() if error.errno else "no address accepts the connection"


def _summary(page: str) -> str:
    title = re.search(r"<title[^<>]*>([^<]*)", page, re.IGNORECASE)
    text = html.unescape(title[1] if title else re.sub(r"<[^<>]*>", " ", page))
    return "".join(filter(str.isprintable, " ".join(text.replace(";", ",").split())))[:120]
