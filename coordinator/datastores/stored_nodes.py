"""Decodes what a recovery needs to know of a Node, as etcd holds it. No I/O."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from coordinator.core.errors import PermanentError
from coordinator.datastores.protobuf import Message
from coordinator.datastores.stored_objects import ProtobufObject, decode

# Field numbers in Kubernetes' protobuf schemas.
_META, _STATUS = 1, 3
_LABELS, _ANNOTATIONS = 11, 12
_ADDRESSES, _NODE_INFO, _KUBELET_VERSION = 5, 7, 7
_ROLE = "node-role.kubernetes.io/"


@dataclass(frozen=True)
class StoredNode:
    """A Node's roles, annotations, first internal address and version. Empty values are not known."""

    roles: frozenset[str] = frozenset()
    annotations: tuple[tuple[str, str], ...] = ()
    address: str = ""
    version: str = ""  # The kubelet's, such as v1.33.4+k3s1.

    @property
    def is_server(self) -> bool:
        """Whether it runs the control plane or etcd."""
        return not self.roles.isdisjoint({"control-plane", "master", "etcd"})

    @property
    def member(self) -> str:
        """The name of its etcd member, as k3s and RKE2 note it."""
        keys = ("etcd.k3s.cattle.io/node-name", "etcd.rke2.cattle.io/node-name")
        return next((value for key, value in self.annotations if key in keys), "")


def decode_node(value: bytes) -> StoredNode | None:
    """Decode a stored Node. Returns None if that fails, as when Nodes are encrypted at rest."""
    try:
        stored = decode(value)
        return _from_protobuf(stored.body) if isinstance(stored, ProtobufObject) else _from_json(value)
    except (PermanentError, LookupError, TypeError, AttributeError):
        return None


def _from_protobuf(body: Message) -> StoredNode:
    def pairs(message: Message, number: int) -> list[tuple[str, str]]:
        return [(pair.text(1), pair.text(2)) for pair in map(Message, message.all(number))]

    meta, status = body.child(_META), body.child(_STATUS)
    version = status.child(_NODE_INFO).text(_KUBELET_VERSION)
    return _node(
        dict(pairs(meta, _LABELS)), dict(pairs(meta, _ANNOTATIONS)), pairs(status, _ADDRESSES), version
    )


def _from_json(value: bytes) -> StoredNode:
    document = json.loads(value)
    meta, status = document["metadata"], document.get("status", {})
    addresses = [(one["type"], str(one["address"])) for one in status.get("addresses", [])]
    version = str(status.get("nodeInfo", {}).get("kubeletVersion", ""))
    return _node(meta.get("labels", {}), meta.get("annotations", {}), addresses, version)


def _node(
    labels: Mapping[str, str], annotations: Mapping[str, str], addresses: list[tuple[str, str]], version: str
) -> StoredNode:
    return StoredNode(
        frozenset(label.removeprefix(_ROLE) for label in labels if label.startswith(_ROLE)),
        tuple(annotations.items()),
        next((address for kind, address in addresses if kind == "InternalIP"), ""),
        version,
    )
