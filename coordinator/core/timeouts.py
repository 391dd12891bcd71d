"""The timeouts and intervals that are not settings, but that a caller may shorten, as tests do."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Timeouts:
    """Durations in seconds. `open_coordinator` takes one of these and hands it to the parts that need it."""

    # etcd
    discovery: float = 5.0  # For the member list.

    # Kubernetes and the catalog

    # Stores

    # Saves and replication

    # The journal and drills

    # The status and notifications

    # Background jobs


TIMEOUTS = Timeouts()
