"""The sidecar: a JSON object of strings beside each copy. Our part of it is the copy's origin."""

import json
from collections.abc import Mapping
from dataclasses import astuple, dataclass, fields
from typing import Literal, get_args

from coordinator.core.names import ClusterKind

FORMAT_VERSION = "1"
NAMESPACE = "coordinator."
SHA256_KEY = NAMESPACE + "sha256"
SIZE_KEY = NAMESPACE + "size"
RECIPIENTS_KEY = NAMESPACE + "recipients"
MAX_SIDECAR_BYTES = 2 << 20  # Its source, a ConfigMap, holds 1 MiB; escaping can add to that.

Trigger = Literal["scheduled", "on-demand", "journal"]


@dataclass(frozen=True, slots=True)
class Setup:
    """The settings that a reader of the store needs to judge the cluster. Empty values were not known."""

    cluster_name: str = ""
    schedule: str = ""  # With its time zone, or "off".
    journal_interval: str = ""  # A duration, or "off".
    recovery_kit: str = ""  # "on" or "off".
    scope: str = ""


_SETUP_KEYS = tuple(field.name.replace("_", "-") for field in fields(Setup))


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a snapshot came from: its cluster, member, round and trigger. Empty values were not known."""

    prefix: str
    node: str
    round: str
    trigger: Trigger
    cluster_uid: str = ""
    etcd_cluster_id: str = ""
    etcd_version: str = ""
    revision_at_least: int = 0
    quorum: bool = True
    token_hash: str = ""
    members: tuple[str, ...] = ()  # The nodes of all voting members.
    database_size: int = 0
    uid_absent: bool = False  # etcd was asked, and held no kube-system namespace.
    # The read that gave the revision began and ended at these Unix times, in milliseconds.
    read_began: int = 0
    read_ended: int = 0
    # What was known against the member beforehand. The copy is suspect for it unless a note clears it.
    doubt: str = ""
    kubernetes_version: str = ""  # Such as v1.31.4.
    distribution_version: str = ""  # The release of k3s, RKE2 or kubeadm, such as v1.31.4+k3s1.
    cluster_kind: ClusterKind | None = None
    setup: Setup = Setup()

    @property
    def is_journal_base(self) -> bool:
        """Whether the snapshot was taken as a base for the journal, from which its changes are replayed.

        Older sidecars have the trigger "scheduled" for these, and "-journal-" in the round's id.
        """
        return self.trigger == "journal" or (self.trigger == "scheduled" and "-journal-" in self.round)

    def to_metadata(self) -> dict[str, str]:
        """Return the origin as keys of a sidecar. Values that are not known are left out."""
        values = {
            "format": FORMAT_VERSION,
            "prefix": self.prefix,
            "node": self.node,
            "round": self.round,
            "trigger": self.trigger,
            "cluster-uid": self.cluster_uid,
            "etcd-cluster-id": self.etcd_cluster_id,
            "etcd-version": self.etcd_version,
            "revision-at-least": str(self.revision_at_least or ""),
            "quorum": "true" if self.quorum else "false",
            "token-hash": self.token_hash,
            "members": ",".join(self.members),
            "database-size": str(self.database_size or ""),
            "cluster-uid-absent": "true" if self.uid_absent else "",
            "read-began": str(self.read_began or ""),
            "read-ended": str(self.read_ended or ""),
            "doubt": self.doubt,
            "kubernetes-version": self.kubernetes_version,
            "distribution-version": self.distribution_version,
            "cluster-kind": self.cluster_kind or "",
            **dict(zip(_SETUP_KEYS, astuple(self.setup), strict=True)),
        }
        return {NAMESPACE + key: value for key, value in values.items() if value}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> "Origin | None":
        """Read the origin from a sidecar, or return None for a copy that is not ours.

        Later formats only add keys, so any version is read.
        """

        def value(key: str) -> str:
            return metadata.get(NAMESPACE + key, "")

        def number(key: str) -> int:
            return int(value(key)) if value(key).isdecimal() and len(value(key)) < 20 else 0

        if not is_ours(metadata):
            return None
        triggers: dict[str, Trigger] = {"scheduled": "scheduled", "journal": "journal"}
        return cls(
            prefix=value("prefix"),
            node=value("node"),
            round=value("round"),
            trigger=triggers.get(value("trigger"), "on-demand"),
            cluster_uid=value("cluster-uid"),
            etcd_cluster_id=value("etcd-cluster-id"),
            etcd_version=value("etcd-version"),
            revision_at_least=number("revision-at-least"),
            database_size=number("database-size"),
            quorum=value("quorum") != "false",
            token_hash=value("token-hash"),
            members=tuple(filter(None, value("members").split(","))),
            uid_absent=value("cluster-uid-absent") == "true",
            read_began=number("read-began"),
            read_ended=number("read-ended"),
            doubt=value("doubt"),
            kubernetes_version=value("kubernetes-version"),
            distribution_version=value("distribution-version"),
            cluster_kind=next((k for k in get_args(ClusterKind) if k == value("cluster-kind")), None),
            setup=Setup(*map(value, _SETUP_KEYS)),
        )


@dataclass(frozen=True, slots=True)
class Stamp:
    """The content of a new copy's sidecar, except for its hash and size, which are known last."""

    origin: Origin
    extra: Mapping[str, str]  # The data of the cluster's extra-metadata ConfigMap.
    recipients: tuple[str, ...] = ()  # The public keys to which this store's copy is encrypted.

    def metadata(self, sha256: str = "", size: int = 0) -> dict[str, str]:
        """Return the whole sidecar. Extra keys in our own namespace are dropped."""
        extra = {key: value for key, value in self.extra.items() if not key.startswith(NAMESPACE)}
        content = {SHA256_KEY: sha256, SIZE_KEY: str(size or ""), RECIPIENTS_KEY: ",".join(self.recipients)}
        return extra | self.origin.to_metadata() | {key: value for key, value in content.items() if value}


def is_ours(metadata: Mapping[str, str]) -> bool:
    """Whether a sidecar was written by this program, and so holds an `Origin`."""
    return all(metadata.get(NAMESPACE + key) for key in ("format", "round", "node"))


def encode_sidecar(metadata: Mapping[str, str]) -> bytes:
    """Encode a sidecar to the same bytes as k3s would: compact JSON with sorted keys, escaped as in Go."""
    text = json.dumps(dict(metadata), sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    for character in "<>&\u2028\u2029":
        text = text.replace(character, f"\\u{ord(character):04x}")
    return text.encode(errors="replace")


def decode_sidecar(content: bytes) -> dict[str, str]:
    """Parse a sidecar. A damaged one reads as empty: its copy is then listed, and never taken for ours."""
    try:
        document = json.loads(content)
    except (ValueError, RecursionError):
        return {}
    if not isinstance(document, dict):
        return {}
    return {key: value for key, value in document.items() if isinstance(value, str)}
