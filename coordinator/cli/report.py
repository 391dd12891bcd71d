"""`coordinator report`."""

from coordinator.cli.settings import command
from coordinator.config.settings import Configuration


@command
def report(configuration: Configuration) -> int:
    """List the rounds, drills, restores, deletions and gaps of a period."""
    raise NotImplementedError
