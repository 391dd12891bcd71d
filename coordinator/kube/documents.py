"""The type of the API server's JSON."""

from typing import Any

Document = dict[str, Any]

CONFIGMAPS = "/api/v1/namespaces/kube-system/configmaps"
