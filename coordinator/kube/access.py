"""What these credentials may do. Any authenticated user may ask that."""

from coordinator.catalog import crd
from coordinator.catalog.snapshot_file import API_VERSION
from coordinator.kube.api import KubeApi
from coordinator.kube.permissions import Permission

_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"


async def is_allowed(api: KubeApi, permission: Permission) -> bool:
    attributes = {key: getattr(permission, key) for key in ("verb", "group", "resource", "namespace", "name")}
    answer = await api.request("POST", _REVIEWS, {"spec": {"resourceAttributes": attributes}})
    return bool(answer.get("status", {}).get("allowed"))


async def has_definition(api: KubeApi) -> bool:
    """By discovery, which needs no permission. k3s has other resources in the group."""
    served = await api.get(f"/apis/{API_VERSION}") or {}
    return any(resource.get("name") == crd.PLURAL for resource in served.get("resources", []))
