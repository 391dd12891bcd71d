"""Walks every page of a snapshot, to check it for damage and to summarise what it holds. Blocking."""

import contextlib
import json
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from google.protobuf.message import DecodeError

from coordinator.core.errors import PermanentError
from coordinator.datastores.bbolt import mvcc, pages
from coordinator.datastores.bbolt.pages import Item, damaged
from coordinator.datastores.bbolt.reader import MAX_DEPTH, BoltBucket, Database
from coordinator.datastores.bbolt.summary import MemberSummary, Summary
from coordinator.datastores.stored_objects import KUBE_SYSTEM_KEYS, decode

_BOOTSTRAP = b"/bootstrap/"  # Under it, k3s keeps its CAs, encrypted with the token whose hash is the key.

Visit = Callable[[int, bytes, bytes, Any], None]  # A change's revision, key, value and decoded KeyValue.


def check_database(
    database: Database, stop: threading.Event | None = None, visit: Visit | None = None
) -> Summary:
    """Check the whole database and return its summary, or raise `DamagedError`.

    `visit` is called for each change in etcd's history, in order. Setting `stop` raises `InterruptedError`.
    """
    if len(database.metas) < 2:
        raise damaged("one of its two headers is not valid")
    used: set[int] = set()
    history = None
    stack = [(b"", database.root, 0)]
    while stack:
        name, bucket, depth = stack.pop()
        items = database.items(bucket, used)
        if (name, depth) == (b"key", 1):
            history = _read_history(items, stop or threading.Event(), visit)
        elif depth > MAX_DEPTH:
            raise damaged("its buckets are nested too deeply")
        else:
            stack += [
                (key, BoltBucket.decode(value), depth + 1)
                for key, value, flags in items
                if flags & pages.IS_BUCKET
            ]
    database.check_freelist(used)
    if history is None or database.bucket(b"meta") is None:
        raise damaged("it lacks etcd's buckets")
    last_revision, keys, token_hashes, cluster_uid = history
    return Summary(
        revision=max(1, last_revision, mvcc.compacted_revision(database)),
        keys=keys,
        size=database.size,
        etcd_version=etcd_version(database),
        members=[_member(key, value) for key, value in database.values(b"members").items()],
        token_hashes=token_hashes,
        leases=len(database.values(b"lease")),
        cluster_uid=cluster_uid,
    )


def etcd_version(database: Database) -> str:
    """Return the major and minor version, like 3.5. Empty if the cluster had not agreed on one yet."""
    stored = database.values(b"meta").get(b"storageVersion")
    parts = (stored or database.values(b"cluster").get(b"clusterVersion", b"")).split(b".")[:2]
    valid = len(parts) == 2 and all(part.isdigit() and len(part) < 5 for part in parts)
    return b".".join(parts).decode() if valid else ""


def _read_history(
    items: Iterable[Item], stop: threading.Event, visit: Visit | None
) -> tuple[int, int, list[str], str]:
    """Check the `items` of the bbolt bucket `key`, which holds etcd's MVCC history.

    Return the last revision, and then what `tally_keys` does. `stop` and `visit` are as for `check_database`.
    """
    revision = 0

    def checked() -> Iterator[tuple[Any, bool]]:
        nonlocal revision
        for key, value, flags in items:
            if stop.is_set():
                raise InterruptedError
            revision = mvcc.main_revision(key)
            try:
                entry = mvcc.decode(value)
            except DecodeError:
                raise damaged(f"revision {revision} cannot be decoded") from None
            is_deletion = mvcc.is_deletion(key)
            if flags or (value and not (entry.key and (is_deletion or entry.mod_revision == revision))):
                raise damaged(f"revision {revision} holds the entry of another")
            if value:  # An empty one is the mark of a revision bump.
                if visit:
                    visit(revision, key, value, entry)
                yield entry, is_deletion

    tally = tally_keys(checked())
    return revision, *tally


def tally_keys(changes: Iterable[tuple[Any, bool]]) -> tuple[int, list[str], str]:
    """Follow a history of changes, each a KeyValue and whether it is a deletion.

    Return the number of live keys, the hashes of the k3s server tokens that the bootstrap keys are named
    after, and the UID of kube-system.
    """
    live: set[int] = set()  # Hashes, since the keys themselves could take gigabytes.
    bootstrap: set[bytes] = set()
    namespaces: dict[bytes, bytes] = {}
    for entry, is_deletion in changes:
        name = entry.key
        if is_deletion:
            live.discard(hash(name))
            bootstrap.discard(name)
            namespaces.pop(name, None)
        else:
            live.add(hash(name))
            if name.startswith(_BOOTSTRAP):
                bootstrap.add(name)
            elif name in KUBE_SYSTEM_KEYS:
                namespaces[name] = entry.value
    token_hashes = sorted(name.removeprefix(_BOOTSTRAP).decode(errors="replace") for name in bootstrap)
    uid = next((_uid(namespaces[key]) for key in KUBE_SYSTEM_KEYS if key in namespaces), "")
    return len(live), token_hashes, uid


def _uid(namespace: bytes) -> str:
    with contextlib.suppress(PermanentError):  # It may be encrypted at rest.
        return decode(namespace).uid[:64]
    return ""


def _member(key: bytes, value: bytes) -> MemberSummary:
    try:
        member = json.loads(value)
        return MemberSummary(
            id=key.decode(),
            name=member.get("name", ""),
            peer_urls=member.get("peerURLs") or [],
            learner=member.get("isLearner", False),
            client_urls=member.get("clientURLs") or [],
        )
    except (ValueError, AttributeError, RecursionError):
        raise damaged("a member's entry cannot be decoded") from None
