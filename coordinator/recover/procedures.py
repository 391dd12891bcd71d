"""Picks the procedure that recovers a kind of cluster."""

from importlib import import_module

from coordinator.core.names import ClusterKind
from coordinator.recover.procedure import Procedure


def procedure_for(kind: ClusterKind) -> type[Procedure]:
    """Return the class whose instances recover one host of this kind of cluster."""
    package, name = ("kubeadm", "KubeadmProcedure") if kind == "kubeadm" else ("k3s", "ServerProcedure")
    found: type[Procedure] = getattr(import_module(f"coordinator.recover.{package}.procedure"), name)
    return found
