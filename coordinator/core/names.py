"""Builds and parses the names of snapshots and their records. They must match k3s's names exactly.

A snapshot is named `<prefix>-<node>-<unix time>[.sqlite][.zip][.age]`.
"""

import hashlib
import re
from datetime import UTC, datetime
from typing import Literal

from coordinator.core.errors import UsageError

Distribution = Literal["k3s", "rke2"]
ClusterKind = Literal["k3s", "rke2", "kubeadm"]  # The kinds of cluster that can be recovered.
DatastoreKind = Literal["etcd", "sqlite"]  # Where a cluster keeps its data.

SQLITE_SUFFIX = ".sqlite"
ZIP_SUFFIX = ".zip"
AGE_SUFFIX = ".age"
ON_DEMAND_PREFIX = "on-demand"
NOTE_PREFIX = "coordinator."  # In the sidecars' directory, a name with this prefix is a note.
METADATA_DIRECTORY = ".metadata"  # Where k3s keeps the sidecars.
# k3s takes every object below its S3 folder for an etcd snapshot, unless it lies directly in a `.metadata`.
UNLISTED_FOLDER = "coordinator-sqlite"
UNLISTED_DIRECTORY = f"{UNLISTED_FOLDER}/{METADATA_DIRECTORY}"
MARKER = "coordinator-format"  # The label that tells the objects of this program from those of k3s.

MAX_KEY_LENGTH = 253
MAX_FILE_NAME_BYTES = 255
_MAX_RECORD_BASE = 240  # Leaves room for the store before it and the digest after it.

_SNAPSHOT = re.compile(r"[^./\0][^/\0]*-([0-9]{9,11})(\.sqlite)?(\.zip)?(\.age)?")
_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_SUBDOMAIN = re.compile(rf"{_LABEL}(\.{_LABEL})*")
_K3S_MEMBER = re.compile(r"(.+)-[0-9a-f]{8}")


def snapshot_name(
    prefix: str, node: str, unix: int, *, compressed: bool, datastore: DatastoreKind = "etcd"
) -> str:
    kind = SQLITE_SUFFIX if datastore == "sqlite" else ""
    return f"{prefix}-{node}-{unix}{kind}{ZIP_SUFFIX if compressed else ''}"


def datastore_of(name: str) -> DatastoreKind:
    """Return the kind of datastore that the snapshot with this name was taken from."""
    return "sqlite" if snapshot_of(name).removesuffix(ZIP_SUFFIX).endswith(SQLITE_SUFFIX) else "etcd"


def folder_of(url: str) -> str:
    """Return the URL of the remote store's folder to which the copy at `url` belongs, with no last slash."""
    return url.rpartition("/")[0].removesuffix(f"/{UNLISTED_DIRECTORY}")


def is_snapshot_name(name: str) -> bool:
    return _SNAPSHOT.fullmatch(name) is not None


def time_in_name(name: str) -> datetime | None:
    """Return the time in a snapshot's name, or None if it is not a snapshot's name."""
    match = _SNAPSHOT.fullmatch(name)
    return datetime.fromtimestamp(int(match[1]), UTC) if match else None


def check_snapshot_name(name: str) -> str:
    """Return `name` if it is a snapshot's name, else raise `UsageError`.

    Refusing all other names keeps a store from touching anything outside its own directory or folder.
    """
    if not is_snapshot_name(name) or len(name.encode(errors="replace")) > MAX_FILE_NAME_BYTES:
        raise UsageError(
            f"{name[:80]!r} is not the name of a snapshot (<prefix>-<node>-<unix time>[.sqlite][.zip])",
            "use a name that 'coordinator ls' shows",
        )
    return name


def snapshot_of(name: str) -> str:
    """Return the name without `.age`, which is the same for a snapshot's plain and encrypted copies."""
    return name.removesuffix(AGE_SUFFIX)


def without_time(name: str) -> str:
    """Return the `<prefix>-<node>` part of a snapshot's name."""
    return name.rpartition("-")[0]


def with_time(name: str, unix: int) -> str:
    """Return a snapshot's name with another Unix time in it."""
    head, _, tail = name.rpartition("-")
    return f"{head}-{unix}{tail.lstrip('0123456789')}"


def is_compressed(name: str) -> bool:
    return name.removesuffix(AGE_SUFFIX).endswith(ZIP_SUFFIX)


def with_zip_suffix(name: str) -> str:
    """Return the name of the compressed form, for users who leave out `.zip`.

    A compressed name is unchanged.
    """
    return name if is_compressed(name) else snapshot_of(name) + ZIP_SUFFIX


def is_subdomain(name: str) -> bool:
    """Return whether Kubernetes accepts `name` as the name of an object (DNS-1123)."""
    return len(name) <= MAX_KEY_LENGTH and _SUBDOMAIN.fullmatch(name) is not None


def record_name(store: str, name: str, node: str, location: str, unix: int) -> str:
    """Return the name of a copy's ETCDSnapshotFile. k3s deletes records that are named any other way.

    `store` is "local" or "s3", `name` the snapshot's name, and `location` the copy's URL. `unix` is the
    snapshot's time, from which a substitute is built if `name` is not valid in a Kubernetes name.
    """
    base = name.lower()
    if len(base) > _MAX_RECORD_BASE or not is_subdomain(base):
        base = snapshot_name(
            "etcd-snapshot", node.partition(".")[0], unix, compressed=name.endswith(ZIP_SUFFIX)
        )
    digest = hashlib.sha256((node + location).encode(errors="surrogateescape")).hexdigest()[:6]
    return f"{store}-{base}-{digest}"


def configmap_key(store: str, name: str) -> str:
    """Return the key of a copy's entry in the snapshot ConfigMap."""
    return f"{store}-{re.sub(r'[^-._a-zA-Z0-9]', '_', name)}"


def check_prefix(prefix: str, node: str = "n", datastore: DatastoreKind = "etcd") -> str:
    """Validate the prefix of a snapshot's name and return it, or raise `UsageError`.

    The full name must be usable as a file name and in a ConfigMap key. `node` is the node name that will
    follow the prefix, and counts towards their length limits.
    """
    shown = repr(prefix if len(prefix) <= 40 else prefix[:40] + "…")
    subject, example = f"snapshot name {shown}", "use a name like 'pre-upgrade'"
    if not prefix or prefix != prefix.strip() or prefix.startswith("."):
        raise UsageError(f"{subject} is empty, starts with a dot or has a space at one end", example)
    if "/" in prefix or "\\" in prefix or not prefix.isprintable():
        raise UsageError(f"{subject} holds a slash or a control character", example)
    if prefix.startswith(NOTE_PREFIX):
        raise UsageError(f"{subject} starts with {NOTE_PREFIX!r}, which is reserved", "use a hyphen")
    longest = snapshot_name(prefix, node, 10**9, compressed=True, datastore=datastore) + AGE_SUFFIX
    key = configmap_key("local", longest)  # The longer of k3s's two forms.
    excess = max(len(key) - MAX_KEY_LENGTH, len(longest.encode()) - MAX_FILE_NAME_BYTES)
    if excess > 0:
        raise UsageError(
            f"{subject} is too long: with node and time it must fit a ConfigMap key "
            f"({MAX_KEY_LENGTH} characters) and a file name ({MAX_FILE_NAME_BYTES} bytes)",
            f"shorten it by at least {excess}",
        )
    return prefix


def node_of_member(member_name: str) -> str:
    """Derive a node name from an etcd member's name, for a member that no Node's annotation names.

    k3s appends eight hex digits to the node's name. Other distributions append nothing.
    """
    match = _K3S_MEMBER.fullmatch(member_name)
    node = (match[1] if match else member_name).lower()
    return node if is_subdomain(node) else re.sub(r"[^a-z0-9]+", "-", node).strip("-")[:63] or "member"


def token_hash(token: str) -> str:
    """Return k3s's fingerprint of a cluster token. It covers only the token's password part."""
    token = token.strip()
    full = re.fullmatch(r"K10[^:]*::[^:]*:(.*)", token, re.DOTALL)
    return hashlib.sha256((full[1] if full else token).encode()).hexdigest()[:12]
