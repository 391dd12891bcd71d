"""The types of the API server's answers. Importing them loads no HTTP or Kubernetes library."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Document = dict[str, Any]

CONFIGMAPS = "/api/v1/namespaces/kube-system/configmaps"


@dataclass(frozen=True)
class Reply:
    """An HTTP answer, read in full."""

    status: int
    headers: Mapping[str, str]
    content: bytes
