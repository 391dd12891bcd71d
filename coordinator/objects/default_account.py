"""Restoring the ServiceAccount `default` of a namespace that `undelete` has just created.

Kubernetes makes an empty one within milliseconds, so ours cannot be created. With the empty one, the
restored Pods would lose their image pull secrets, and get an API token that had been turned off.
"""

import json
from collections.abc import Callable
from urllib.parse import quote

from coordinator.kube.api import KubeApi
from coordinator.kube.documents import Document
from coordinator.kube.errors import ConflictError
from coordinator.objects.selection import Ref

_SET_BY_KUBERNETES = {"name", "namespace", "uid", "resourceVersion", "creationTimestamp", "managedFields"}


def is_default_account(ref: Ref) -> bool:
    return (ref.resource, ref.name) == ("serviceaccounts", "default")


async def fill_in(api: KubeApi, namespace: str, body_for: Callable[[str], bytes], content_type: str) -> str:
    """Give the empty account its old contents, and return its UID.

    `body_for` gives those contents for a resource version. Raises ConflictError if the account is not empty.
    """
    path = f"/api/v1/namespaces/{quote(namespace, safe='')}/serviceaccounts/default"
    live = await api.request("GET", path)
    if not _is_empty(live):
        raise ConflictError(f"{path} has been changed since Kubernetes made it")
    body = body_for(live["metadata"]["resourceVersion"])
    content = json.loads(body) if content_type == "application/json" else body
    await api.request("PUT", path, content, content_type=content_type)
    return str(live["metadata"]["uid"])


def _is_empty(account: Document) -> bool:
    return account.keys() <= {"apiVersion", "kind", "metadata"} and (
        account["metadata"].keys() <= _SET_BY_KUBERNETES
    )
