import asyncio

from coordinator.cli.settings import command
from coordinator.config.settings import Configuration


@command
def serve(configuration: Configuration) -> None:
    """Save on a schedule and on request, until stopped."""
    from coordinator.api import server

    asyncio.run(server.serve(configuration.settings))
