"""Picks the procedure that carries out a plan."""

from importlib import import_module

from coordinator.recover.plan import Plan
from coordinator.recover.procedure import Procedure

_PROCEDURES = {
    ("kubeadm", "etcd"): ("kubeadm.procedure", "KubeadmProcedure"),
    ("k3s", "etcd"): ("k3s.procedure", "ServerProcedure"),
    ("rke2", "etcd"): ("k3s.procedure", "ServerProcedure"),
    ("k3s", "sqlite"): ("k3s.sqlite", "SqliteProcedure"),
}


def procedure_for(plan: Plan) -> type[Procedure]:
    """Return the class whose instances recover one host of the plan's kind of cluster and datastore."""
    module, name = _PROCEDURES[plan.kind, plan.datastore]
    found: type[Procedure] = getattr(import_module(f"coordinator.recover.{module}"), name)
    return found
