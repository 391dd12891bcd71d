"""TLS contexts that accept the same certificates as kubectl, etcdctl and k3s."""

import ssl
from pathlib import Path


def client_context(ca: Path | str | None = None) -> ssl.SSLContext:
    """Return a context that trusts the CAs in this file, or else the system's. Blocking."""
    return verify_like_go(ssl.create_default_context(cafile=ca))


def verify_like_go(context: ssl.SSLContext) -> ssl.SSLContext:
    """Trust every given CA, also an issuing CA that comes without its root."""
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # The CAs of older clusters fail Python 3.13's rules.
    return context
