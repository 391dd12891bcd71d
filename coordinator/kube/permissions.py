"""Every Kubernetes permission that the service uses. `check` asks for these, and the chart grants them."""

from dataclasses import dataclass

from coordinator.core.names import Distribution
from coordinator.kube.api import KubeApi

SYSTEM = "kube-system"
_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"


@dataclass(frozen=True)
class Permission:
    """One RBAC rule, with the `purpose` that `check` shows if it is missing."""

    verb: str
    resource: str
    purpose: str
    group: str = ""
    namespace: str = ""  # Empty for what needs a ClusterRole.
    name: str = ""  # Empty for any. RBAC cannot limit create to a name.

    def __str__(self) -> str:
        resource = f"{self.resource}.{self.group}" if self.group else self.resource
        named = f"{resource}/{self.name}" if self.name else resource
        return f"{self.verb} {named}" + (f" in {self.namespace}" if self.namespace else "")


LIST_NODES = Permission("list", "nodes", "match etcd's members to nodes, and read the server's flags")


def permissions(
    distribution: Distribution,
    *,
    crd_missing: bool = False,
    s3_secret: str = "",
    s3_ca_configmap: str = "",
    with_records: bool = True,
) -> list[Permission]:
    """List the permissions that the service needs with the catalog on.

    `s3_secret` is etcd-s3-config-secret; `s3_ca_configmap` is the etcd-s3-endpoint-ca-name in it. Without
    `with_records`, as on SQLite, those for the records, their CRD and their ConfigMap are left out.
    """

    def records(verb: str, purpose: str) -> Permission:
        return Permission(verb, "etcdsnapshotfiles", purpose, group="k3s.cattle.io")

    def configmap(verb: str, purpose: str, name: str = "") -> Permission:
        return Permission(verb, "configmaps", purpose, namespace=SYSTEM, name=name)

    snapshots, extra = f"{distribution}-etcd-snapshots", f"{distribution}-etcd-snapshot-extra-metadata"
    for_records = [
        records("get", "read a copy's record"),
        records("list", "compare the records with the stores"),
        records("create", "record a copy"),
        records("update", "correct a record"),
        records("delete", "remove the record of a copy that is gone"),
        configmap("get", "read the snapshot ConfigMap", snapshots),
        configmap("patch", "change entries of the snapshot ConfigMap", snapshots),
        configmap("create", "make the snapshot ConfigMap when it is missing"),
    ]
    needed = [
        *(for_records if with_records else ()),
        configmap("get", "read the metadata that goes with each snapshot", extra),
        Permission("create", "events", "report saves and failures as Events", namespace="default"),
        Permission("get", "namespaces", "read the cluster's id", name=SYSTEM),
        LIST_NODES,
    ]
    if crd_missing and with_records:
        group = "apiextensions.k8s.io"
        needed.append(Permission("create", "customresourcedefinitions", "install the missing CRD", group))
    return needed + secret_permissions(s3_secret, s3_ca_configmap)


def secret_permissions(s3_secret: str, s3_ca_configmap: str) -> list[Permission]:
    """List the permissions for reading the S3 settings, which are needed even with the catalog off."""
    both = (
        Permission("get", "secrets", "read the S3 settings", namespace=SYSTEM, name=s3_secret),
        Permission("get", "configmaps", "read the S3 endpoint's CA", namespace=SYSTEM, name=s3_ca_configmap),
    )
    return [permission for permission in both if permission.name]


async def is_allowed(api: KubeApi, permission: Permission) -> bool:
    """Ask the API server whether our credentials have a permission. Any authenticated user may ask."""
    attributes = {key: getattr(permission, key) for key in ("verb", "group", "resource", "namespace", "name")}
    answer = await api.request("POST", _REVIEWS, {"spec": {"resourceAttributes": attributes}})
    return bool(answer.get("status", {}).get("allowed"))
