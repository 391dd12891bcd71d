"""Replaces the hosts' old IP addresses with their new ones, in text and in manifests. No I/O."""

import ipaddress
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

# A whole address: not a part of a longer one, of a name like 10.0.0.1.nip.io, or of a range like 10.0.0.1/8.
_ADDRESS = re.compile(
    r"(?<![\w.-])(?:\d{1,3}(?:\.\d{1,3}){3}|(?<!:)[0-9a-f]{0,4}(?::[0-9a-f]{0,4}){2,7}(?!:))"
    r"(?![\w-]|\.\w|/\d)",
    re.IGNORECASE,
)
# A path, or a name that tokens carry: they would all be refused if it changed.
_STAYS = re.compile(r"(.*=)?/[^=]*$|--(service-account-issuer|api-audiences|oidc-issuer-url)=")


def as_address(text: str) -> str:
    """Return an IP address in its shortest spelling, or "" if the text is none."""
    try:
        return str(ipaddress.ip_address(text))
    except ValueError:
        return ""


def endpoint_of(url: str) -> tuple[str, int]:
    """Return the host and the port of a URL, or of the first in a list. The host is "" if there is none."""
    try:
        parts = urlsplit(url.partition(",")[0])
        return as_address(parts.hostname or "") or parts.hostname or "", parts.port or 443
    except ValueError:
        return "", 0


def host_of(url: str) -> str:
    """Return the name or address in a URL."""
    return endpoint_of(url)[0]


def replace_in_text(text: str, moves: Mapping[str, str]) -> str:
    """Replace each address that is a key of `moves`. One pass does all, so hosts may swap addresses."""

    def replace(found: re.Match[str]) -> str:
        old = as_address(found[0])
        return found[0] if moves.get(old, old) == old else moves[old]

    return _ADDRESS.sub(replace, text)


def replace_in_document(document: dict[str, Any] | list[Any], moves: Mapping[str, str]) -> None:
    """Replace addresses in all values of a manifest, except in images, paths and the names in tokens."""
    pairs: list[tuple[Any, Any]] = list(
        document.items() if isinstance(document, dict) else enumerate(document)
    )
    for key, value in pairs:
        if isinstance(value, dict | list):
            replace_in_document(value, moves)
        elif isinstance(value, str) and key != "image" and not _STAYS.match(value):
            document[key] = replace_in_text(value, moves)
