"""The type of the API server's JSON."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Document = dict[str, Any]

CONFIGMAPS = "/api/v1/namespaces/kube-system/configmaps"


@dataclass(frozen=True)
class Reply:
    status: int
    headers: Mapping[str, str]
    content: bytes
