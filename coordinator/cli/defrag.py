"""`coordinator defrag`."""

from coordinator.cli.settings import command
from coordinator.config.settings import Configuration


@command
def defrag(configuration: Configuration) -> int:
    """Defragment etcd, one member at a time."""
    raise NotImplementedError
