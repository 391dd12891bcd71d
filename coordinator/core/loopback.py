"""On an IPv6-only node, etcd and the API server listen on [::1] and not on 127.0.0.1."""

import re
from collections.abc import Collection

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
