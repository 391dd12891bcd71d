"""Turns the user's etcd-arg values into settings that are safe for a temporary etcd. No I/O."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from coordinator.core.durations import parse_duration
from coordinator.core.errors import UsageError

QUOTA = "quota-backend-bytes"
_DEFAULT_QUOTA = 2 << 30

# Settings that would lead the temporary etcd to live data, files, ports, certificates or peers.
_WITHHELD = re.compile(
    r"^(name|config-file|force-new-cluster|auth-token|cipher-suites|enable-log-rotation)$"
    r"|^(listen-|advertise-|initial-advertise-|initial-cluster|discovery|proxy|peer-|client-|log-output|log-rotation)"
    r"|-(dir|file|urls?)$|cert|tls|transport-security|tracing|v2v3"
)
# The cluster's timing suits its network, and k3s completes it with defaults that etcd does not have.
# A member that is alone need not wait, so it always gets these.
TIMING = {"heartbeat-interval": 20, "election-timeout": 200}
# Data that has outgrown etcd's defaults needs these. Any other setting can be left out.
_LIMITS = (QUOTA, "max-learners")
_TIMED = ("time", "duration", "interval")


@dataclass(frozen=True)
class Arguments:
    """The settings for a temporary etcd's configuration file, and the etcd-arg values that were left out."""

    settings: dict[str, Any]
    withheld: list[str]  # Names alone, since values can be secrets.

    @property
    def limits(self) -> dict[str, Any]:
        """The settings without which etcd may refuse the data: the size quota and the number of learners."""
        return {key: value for key, value in self.settings.items() if key in _LIMITS}


def translate(items: Sequence[str], database_size: int) -> Arguments:
    """Convert etcd-arg values to typed settings, with a quota that fits the database unless one is given.

    They go into a configuration file, as in k3s: etcd ignores an unknown key there, but exits on an unknown
    flag.
    """
    settings: dict[str, Any] = {QUOTA: 0}
    withheld = []
    for item in items:
        key, has_value, value = item.strip().lstrip("-").partition("=")
        key = key.strip()
        # k3s drops those without a value too.
        if not has_value or key.lower() in TIMING or _WITHHELD.search(key.lower()):
            withheld.append(key.partition(" ")[0])
        else:
            settings[key] = _typed(key, value.strip())
    if settings[QUOTA] == 0:  # To etcd, 0 means its default.
        settings[QUOTA] = max(_DEFAULT_QUOTA, 2 * database_size)
    return Arguments(settings, withheld)


def _typed(key: str, value: str) -> Any:
    """Convert a flag's text to the type that etcd expects in its configuration file."""
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
        value = value[1:-1]
    if "retention" in key:  # Text to etcd, be it a number or a duration.
        return value
    if re.fullmatch(r"[-+]?[0-9]{1,19}", value):
        return int(value)
    if any(word in key for word in _TIMED):
        try:
            return round(parse_duration(value).total_seconds() * 10**9)
        except UsageError:
            pass
    if value.startswith("[") and value.endswith("]"):
        return [part.strip(" '\"") for part in value[1:-1].split(",") if part.strip()]
    return {"true": True, "t": True, "false": False, "f": False}.get(value.lower(), value)
