"""Works out whether a k3s server runs on SQLite, and where its file is, by the rules of k3s and kine."""

import contextlib
import os
import re
import socket
from pathlib import Path
from urllib.parse import unquote

from coordinator.config.files import read_small_file
from coordinator.config.layers import Layer, RawValue, Unreadable
from coordinator.config.server.discovery import DataDirectory, Installation
from coordinator.core.names import Distribution

_ENDPOINT = re.compile(r"(?:sqlite|litestream)://(.*)", re.IGNORECASE | re.DOTALL)
_FILE_URI = re.compile(r"file:(?://[^/?#]*)?(?P<path>[^?#]*)\??(?P<options>[^#]*)")


def database_file(kind: Distribution, server: Layer, data: DataDirectory) -> RawValue | None:
    """Return the path of the server's SQLite database, or None if it is not known to use one. Blocking.

    k3s never removes a `state.db` that it has stopped using, so that file alone proves nothing.
    """
    if data.has_etcd:  # The server then ignores datastore-endpoint.
        return None
    endpoint = server.get("datastore-endpoint")
    if endpoint and str(endpoint.value).strip():
        if not (isinstance(endpoint.value, str) and _ENDPOINT.fullmatch(endpoint.value.strip())):
            return None
        path = sqlite_file_in(endpoint.value, data)
        origin = f"{endpoint.origin} (as datastore-endpoint)"
        return RawValue(str(path) if path else Unreadable("it names no lasting file"), origin)
    # A server that joins others uses their etcd, even if it runs none.
    joins = "server" in server and bool(str(server["server"].value).strip())
    if joins or not data.has_only_sqlite or predates_etcd_restore(data.sqlite, data):
        return None
    return RawValue(str(data.sqlite), f"{kind}'s layout")


def last_written(database: Path) -> float:
    """Return when the database was last written, as a Unix time. 0 if it is missing. Blocking."""
    times = [0.0]
    for file in (database, Path(f"{database}-wal")):
        with contextlib.suppress(OSError):
            if (status := file.stat()).st_size:  # A mere reader leaves an empty log.
                times.append(status.st_mtime)
    return max(times)


def predates_etcd_restore(database: Path, data: DataDirectory) -> bool:
    """Whether k3s has begun to restore etcd since the database was last written. Blocking.

    It begins by renaming db/etcd to db/etcd-old-<Unix time>.
    """
    with contextlib.suppress(OSError):
        stamps = (re.fullmatch(r"etcd-old-([0-9]+)", name) for name in os.listdir(data.etcd.parent))
        return any(int(stamp[1]) > last_written(database) for stamp in stamps if stamp)
    return False


def sqlite_file_in(endpoint: str, data: DataDirectory) -> Path | None:
    """Return the file that a datastore-endpoint names. None for another database, or for one in memory."""
    if not (named := _ENDPOINT.fullmatch(endpoint.strip())):
        return None
    if not named[1]:
        return data.sqlite
    return data.server / path if (path := _path_in(named[1])) else None  # The server works in that directory.


def node_name(found: Installation, server: Layer, *, with_id: bool) -> RawValue | None:
    """Return the name of the server's Node, or None if it is the host's. Blocking.

    With etcd the member's name leads to the Node. On SQLite that name may be left from long ago.
    """
    name = server.get("node-name")
    if with_id and (name is None or isinstance(name.value, str)):
        file = found.root / "etc/rancher/node/id"
        with contextlib.suppress(OSError, UnicodeError):
            base = name.value.strip() if name else socket.gethostname()
            return RawValue(f"{base}-{read_small_file(file).decode().strip()}", f"with-node-id and {file}")
    return name


def _path_in(source: str) -> str:
    """Return the file that kine's driver opens for a data source name. Empty for a database in memory."""
    if uri := _FILE_URI.match(source):  # Only in this form does SQLite itself read escapes and options.
        if {"mode=memory", "vfs=memdb"} & set(uri["options"].split("&")):
            return ""
        path = unquote(uri["path"], errors="surrogateescape")
    else:
        path = source[0] + source[1:].partition("?")[0]  # A question mark that comes first is in the name.
    return "" if path == ":memory:" else path
