"""TLS contexts and loopback addresses, for the clients of etcd, Kubernetes, S3 and this program's own API.

The contexts accept the same certificates as kubectl, etcdctl and k3s, which are written in Go.
"""

import re
import ssl
from collections.abc import Collection
from pathlib import Path

_URL = re.compile(r"(https?://)(127\.0\.0\.1|\[::1\]):([0-9]+)(/.*)?")


def client_context(ca: Path | str | None = None) -> ssl.SSLContext:
    """Return a TLS context that trusts the CAs in the file `ca`, or else the system's. Blocking."""
    return verify_like_go(ssl.create_default_context(cafile=ca))


def verify_like_go(context: ssl.SSLContext) -> ssl.SSLContext:
    """Make a context trust every CA that it was given, also an intermediate CA without its root."""
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # The CAs of older clusters fail Python 3.13's rules.
    return context


def either_loopback(url: str, ports: Collection[int]) -> list[str]:
    """Return the URL and, if it is a loopback URL with one of `ports`, its form in the other IP version.

    On an IPv6-only node, etcd and the API server listen on [::1] and not on 127.0.0.1. Any other port may be
    a tunnel, and the same port on the other address something unrelated.
    """
    match = _URL.fullmatch(url)
    if not match or int(match[3]) not in ports:
        return [url]
    other = "[::1]" if match[2] == "127.0.0.1" else "127.0.0.1"
    return [url, f"{match[1]}{other}:{match[3]}{match[4] or ''}"]
