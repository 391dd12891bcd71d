"""The names that k3s gives to snapshots and their records. Ours must match to the letter."""

import hashlib
import re
from datetime import UTC, datetime
from typing import Literal

from coordinator.core.errors import UsageError

Distribution = Literal["k3s", "rke2"]

ZIP_SUFFIX = ".zip"
AGE_SUFFIX = ".age"
NOTE_PREFIX = "coordinator."  # Among the sidecars, names that start so are notes.

MAX_KEY_LENGTH = 253
MAX_FILE_NAME_BYTES = 255
_MAX_RECORD_BASE = 240  # Leaves room for the store before it and the digest after it.

_SNAPSHOT = re.compile(r"[^./\0][^/\0]*-([0-9]{9,11})(\.zip)?(\.age)?")
_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_SUBDOMAIN = re.compile(rf"{_LABEL}(\.{_LABEL})*")
_K3S_MEMBER = re.compile(r"(.+)-[0-9a-f]{8}")


def snapshot_name(prefix: str, node: str, unix: int, *, compressed: bool) -> str:
    return f"{prefix}-{node}-{unix}{ZIP_SUFFIX if compressed else ''}"


def is_snapshot_name(name: str) -> bool:
    return _SNAPSHOT.fullmatch(name) is not None


def time_in_name(name: str) -> datetime | None:
    match = _SNAPSHOT.fullmatch(name)
    return datetime.fromtimestamp(int(match[1]), UTC) if match else None


def check_snapshot_name(name: str) -> str:
    """Refusing all other names keeps a store inside its own directory or folder."""
    if not is_snapshot_name(name) or len(name.encode(errors="replace")) > MAX_FILE_NAME_BYTES:
        raise UsageError(
            f"{name[:80]!r} is not the name of a snapshot (<prefix>-<node>-<unix time>[.zip])",
            "use a name that 'coordinator ls' shows",
        )
    return name


def snapshot_of(name: str) -> str:
    """The name that a snapshot's copies share, encrypted or not."""
    return name.removesuffix(AGE_SUFFIX)


def without_time(name: str) -> str:
    return name.rpartition("-")[0]


def with_time(name: str, unix: int) -> str:
    head, _, tail = name.rpartition("-")
    return f"{head}-{unix}{tail.lstrip('0123456789')}"


def is_compressed(name: str) -> bool:
    return name.removesuffix(AGE_SUFFIX).endswith(ZIP_SUFFIX)


def with_zip_suffix(name: str) -> str:
    """What a name may stand for when its `.zip` was left out."""
    return name if is_compressed(name) else snapshot_of(name) + ZIP_SUFFIX


def is_subdomain(name: str) -> bool:
    """Whether Kubernetes accepts this as the name of an object (DNS-1123)."""
    return len(name) <= MAX_KEY_LENGTH and _SUBDOMAIN.fullmatch(name) is not None


def record_name(store: str, name: str, node: str, location: str, unix: int) -> str:
    """The name of a copy's ETCDSnapshotFile. k3s deletes records that are named any other way."""
    base = name.lower()
    if len(base) > _MAX_RECORD_BASE or not is_subdomain(base):
        base = snapshot_name(
            "etcd-snapshot", node.partition(".")[0], unix, compressed=name.endswith(ZIP_SUFFIX)
        )
    digest = hashlib.sha256((node + location).encode(errors="surrogateescape")).hexdigest()[:6]
    return f"{store}-{base}-{digest}"


def configmap_key(store: str, name: str) -> str:
    return f"{store}-{re.sub(r'[^-._a-zA-Z0-9]', '_', name)}"


def check_prefix(prefix: str, node: str = "n") -> str:
    """Refuse a prefix that could not make a valid file name, record name and ConfigMap key."""
    shown = repr(prefix if len(prefix) <= 40 else prefix[:40] + "…")
    if not prefix or prefix != prefix.strip() or prefix.startswith("."):
        raise UsageError(
            f"snapshot name {shown} is empty, starts with a dot or has a space at one end",
            "use a name like 'pre-upgrade'",
        )
    if "/" in prefix or "\\" in prefix or not prefix.isprintable():
        raise UsageError(
            f"snapshot name {shown} holds a slash or a control character", "use a name like 'pre-upgrade'"
        )
    if prefix.startswith(NOTE_PREFIX):
        raise UsageError(
            f"snapshot name {shown} starts with {NOTE_PREFIX!r}, which is reserved", "use a hyphen"
        )
    longest = snapshot_name(prefix, node, 10**9, compressed=True) + AGE_SUFFIX
    excess = max(
        len(configmap_key("local", longest)) - MAX_KEY_LENGTH, len(longest.encode()) - MAX_FILE_NAME_BYTES
    )
    if excess > 0:
        raise UsageError(
            f"snapshot name {shown} is too long: with node and time it must fit a ConfigMap key "
            f"({MAX_KEY_LENGTH} characters) and a file name ({MAX_FILE_NAME_BYTES} bytes)",
            f"shorten it by at least {excess}",
        )
    return prefix


def node_of_member(member_name: str) -> str:
    """The node behind a member that no Node claims: k3s appends eight hex digits, others nothing."""
    match = _K3S_MEMBER.fullmatch(member_name)
    node = (match[1] if match else member_name).lower()
    return node if is_subdomain(node) else re.sub(r"[^a-z0-9]+", "-", node).strip("-")[:63] or "member"


def token_hash(token: str) -> str:
    """k3s's fingerprint of a cluster token, taken over its password alone."""
    token = token.strip()
    full = re.fullmatch(r"K10[^:]*::[^:]*:(.*)", token, re.DOTALL)
    return hashlib.sha256((full[1] if full else token).encode()).hexdigest()[:12]


ON_DEMAND_PREFIX = "on-demand"
