"""A value as it was written, and where."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from coordinator.core.errors import UsageError

S3_KEYS = ("etcd-s3-access-key", "etcd-s3-secret-key", "etcd-s3-session-token")


@dataclass(frozen=True)
class RawValue:
    value: Any = field(repr=False)
    origin: str  # "--flag", "$VARIABLE", a file's path or a Kubernetes object.

    @property
    def is_flag(self) -> bool:
        return self.origin.startswith("--")


@dataclass(frozen=True)
class Unreadable:
    """Stands for a value that the server has, but that this program cannot see."""

    reason: str


def apply_layer(given: dict[str, RawValue], layer: Mapping[str, RawValue]) -> None:
    for name, item in layer.items():
        # A secret and its file are one setting, so either replaces both from below.
        twin = name.removesuffix("-file") if name.endswith("-file") else f"{name}-file"
        if isinstance(item.value, str) and not item.value.strip():
            given.pop(name, None)
            continue
        if twin in layer and layer[twin].value:
            raise UsageError(f"{item.origin}: both {name} and {twin} are set", "keep one")
        given.pop(twin, None)
        given[name] = item
