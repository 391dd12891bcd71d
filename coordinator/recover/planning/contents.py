"""Reads what a plan needs of a point: its objects, its Nodes, and the keys that encrypt its values."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from coordinator.datastores.stored_nodes import StoredNode, decode_node
from coordinator.datastores.stored_objects import ENCRYPTED
from coordinator.objects.contents import ObjectSummary, read_objects
from coordinator.objects.selection import Ref
from coordinator.restore.output_files import DraftFile

_KUBEADM_CONFIG = Ref("kube-system", "configmaps", "kubeadm-config")


@dataclass(frozen=True)
class EncryptedValue:
    """One stored value that is encrypted at rest, with which a key can be tried."""

    key_name: str  # The provider and the name of its key, such as aescbc:key1.
    etcd_key: bytes
    value: bytes = field(repr=False)


@dataclass(frozen=True)
class Contents:
    """What a point holds."""

    objects: Mapping[Ref, ObjectSummary] = field(default_factory=dict)
    nodes: Mapping[str, StoredNode] = field(default_factory=dict)
    encrypted: tuple[EncryptedValue, ...] = ()  # One for each key and kind of object.

    @property
    def at_rest_keys(self) -> list[str]:
        return sorted({one.key_name for one in self.encrypted})

    @property
    def made_by_kubeadm(self) -> bool:
        return _KUBEADM_CONFIG in self.objects


def read_contents(draft: DraftFile) -> Contents:
    """Read the newest revision of the database in `draft`. Blocking."""
    nodes: dict[str, bytes] = {}
    samples: dict[tuple[str, str], EncryptedValue] = {}

    def take(entry: Any) -> tuple[ObjectSummary, str]:
        name = ""
        if entry.value.startswith(ENCRYPTED):
            provider, _, key = (entry.value[:400].removeprefix(ENCRYPTED) + b"::").split(b":")[:3]
            name = (provider + b":" + key).decode(errors="replace")[:100]
            samples[name, Ref.of_key(entry.key).resource] = EncryptedValue(name, entry.key, entry.value)
        elif entry.key.startswith(b"/registry/minions/"):
            nodes[Ref.of_key(entry.key).name] = entry.value
        return ObjectSummary.at(entry), name

    found = read_objects(draft, lambda _: True, take)
    in_use = {(name, ref.resource) for ref, (_, name) in found.items() if name}
    decoded = {name: decode_node(value) for name, value in nodes.items() if Ref("", "nodes", name) in found}
    return Contents(
        {ref: summary for ref, (summary, _) in found.items()},
        {name: node for name, node in decoded.items() if node},
        tuple(samples[key] for key in sorted(in_use)),
    )
