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
    """Make a TLS context verify certificates as Go programs such as kubectl do, and return it.

    It then trusts an intermediate CA that it was given without the root, and skips Python's strict X.509
    checks.
    """
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # The CAs of older clusters fail Python 3.13's rules.
    return context


def either_loopback(url: str, ports: Collection[int]) -> list[str]:
    """Return the URLs to try for a server: `url` and, for a loopback URL, the other loopback address.

    On an IPv6-only node, etcd and the API server listen on [::1] and not on 127.0.0.1. The second URL is
    added only if the port is one of `ports`, the server's usual ones. Any other port may be a tunnel, and an
    unrelated program may listen on that port of the other address.
    """
    match = _URL.fullmatch(url)
    if not match or int(match[3]) not in ports:
        return [url]
    other = "[::1]" if match[2] == "127.0.0.1" else "127.0.0.1"
    return [url, f"{match[1]}{other}:{match[3]}{match[4] or ''}"]
