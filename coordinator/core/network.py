"""TLS contexts that accept the same certificates as kubectl, etcdctl and k3s."""

import re
import ssl
from collections.abc import Collection
from pathlib import Path


def client_context(ca: Path | str | None = None) -> ssl.SSLContext:
    """Return a context that trusts the CAs in this file, or else the system's. Blocking."""
    return verify_like_go(ssl.create_default_context(cafile=ca))


def verify_like_go(context: ssl.SSLContext) -> ssl.SSLContext:
    """Trust every given CA, also an issuing CA that comes without its root."""
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # The CAs of older clusters fail Python 3.13's rules.
    return context


_URL = re.compile(r"(https?://)(127\.0\.0\.1|\[::1\]):([0-9]+)(/.*)?")


def either_loopback(url: str, ports: Collection[int]) -> list[str]:
    """Return the URL and, if it names a loopback address with one of these ports, that of the other one.

    Any other port may be a tunnel, and the same port on the other address something unrelated.
    """
    match = _URL.fullmatch(url)
    if not match or int(match[3]) not in ports:
        return [url]
    other = "[::1]" if match[2] == "127.0.0.1" else "127.0.0.1"
    return [url, f"{match[1]}{other}:{match[3]}{match[4] or ''}"]
