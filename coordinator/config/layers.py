"""Settings as they were written, before validation, and how one source overrides another.

A `Layer` holds the settings of one source, such as the flags or a file, by name.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from coordinator.core.errors import UsageError

S3_KEYS = ("etcd-s3-access-key", "etcd-s3-secret-key", "etcd-s3-session-token")


@dataclass(frozen=True)
class RawValue:
    """A setting's value as it was written, not yet validated, and where it was written."""

    value: Any = field(repr=False)
    origin: str  # "--flag", "$VARIABLE", a file's path or a Kubernetes object.

    @property
    def is_flag(self) -> bool:
        return self.origin.startswith("--")


@dataclass(frozen=True)
class Unreadable:
    """Stands in for a setting of the k3s or RKE2 server whose value this program cannot find out.

    An example is a flag that the server redacts in its Node's annotation. `reason` explains it to the
    user.
    """

    reason: str


Layer = Mapping[str, RawValue]


def apply_layer(given: dict[str, RawValue], layer: Layer) -> None:
    """Override the settings in `given` with those in `layer`, in place. An empty value removes a setting."""
    for name, item in layer.items():
        # A secret and its `-file` form are one setting, so either replaces both in the lower layers.
        other_form = name.removesuffix("-file") if name.endswith("-file") else f"{name}-file"
        if isinstance(item.value, str) and not item.value.strip():
            given.pop(name, None)
            continue
        if other_form in layer and layer[other_form].value:
            raise UsageError(f"{item.origin}: both {name} and {other_form} are set", "keep one")
        given.pop(other_form, None)
        given[name] = item
