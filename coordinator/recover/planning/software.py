"""Decides which kind of cluster a point is from, and which versions to install for it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from coordinator.core.errors import UsageError
from coordinator.core.names import ClusterKind, Distribution
from coordinator.datastores.bbolt.summary import Summary
from coordinator.host.kit import KitManifest
from coordinator.recover.plan import is_version
from coordinator.recover.planning.contents import Contents
from coordinator.repository.sidecars import Origin

_DISTRIBUTIONS: tuple[Distribution, ...] = ("k3s", "rke2")


@dataclass(frozen=True)
class Software:
    """What the cluster ran. Empty versions are not known."""

    kind: ClusterKind
    kubernetes_version: str
    distribution_version: str
    etcd_version: str  # Major and minor.


def software_of(
    kits: Sequence[KitManifest],
    origin: Origin | None,
    summary: Summary,
    contents: Contents,
    on_host: ClusterKind | None,
) -> Software:
    """Go by the kits, the sidecar, the data and at last this host. Raises `UsageError` if none can tell.

    Of the kits' and the sidecar's versions the highest counts, since a lower one may not read the data.
    """
    servers = [node for node in contents.nodes.values() if node.is_server] or contents.nodes.values()
    on_nodes = _highest(node.version for node in servers)
    recorded: list[KitManifest | Origin] = [*kits, *filter(None, [origin])]
    kubernetes = _highest(one.kubernetes_version for one in recorded) or on_nodes
    distribution = _highest(one.distribution_version for one in recorded)
    named = next(filter(None, map(_distribution_in, (distribution, kubernetes, on_nodes))), None)
    kind = (
        kits[0].kind
        if kits
        else (origin and origin.cluster_kind) or named or _kind_in_data(summary, contents, on_host)
    )
    if kind != "kubeadm":
        distribution = distribution or next(filter(_distribution_in, (kubernetes, on_nodes)), "")
    etcd = summary.etcd_version or ".".join(_highest([origin.etcd_version if origin else ""]).split(".")[:2])
    return Software(kind, kubernetes.partition("+")[0], distribution, etcd)


def _kind_in_data(summary: Summary, contents: Contents, on_host: ClusterKind | None) -> ClusterKind:
    annotations = {key for node in contents.nodes.values() for key, _ in node.annotations}
    if found := next((one for one in _DISTRIBUTIONS if f"{one}.io/node-args" in annotations), None):
        return found
    if contents.made_by_kubeadm and not summary.token_hashes:
        return "kubeadm"
    if on_host and not (on_host == "kubeadm" and summary.token_hashes):
        return on_host
    raise UsageError(
        "neither a kit, the snapshot nor this host shows whether the cluster is k3s, RKE2 or kubeadm",
        "make the plan on one of its hosts, or give --distribution k3s or rke2; "
        "for any other etcd, use 'coordinator restore --to-data-dir'",
    )


def _distribution_in(version: str) -> Distribution | None:
    return next((one for one in _DISTRIBUTIONS if f"+{one}" in version), None)


def _highest(versions: Iterable[str]) -> str:
    valid = filter(is_version, versions)
    return max(valid, key=lambda version: [int(part) for part in re.findall("[0-9]+", version)], default="")
