"""What these credentials may do. Any authenticated user may ask that."""

from coordinator.kube.api import KubeApi
from coordinator.kube.permissions import Permission

_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"


async def is_allowed(api: KubeApi, permission: Permission) -> bool:
    attributes = {key: getattr(permission, key) for key in ("verb", "group", "resource", "namespace", "name")}
    answer = await api.request("POST", _REVIEWS, {"spec": {"resourceAttributes": attributes}})
    return bool(answer.get("status", {}).get("allowed"))
