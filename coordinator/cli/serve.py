"""`coordinator serve`: runs the service."""

import asyncio

from coordinator.cli.settings import command
from coordinator.config.settings import Configuration


@command
def serve(configuration: Configuration) -> None:
    """Run the service: scheduled snapshots and the HTTP API.

    It also applies retention and, if they are turned on, runs restore drills and records the journal. It
    stops on SIGTERM or SIGINT.
    """
    from coordinator.api import server

    asyncio.run(server.serve(configuration.settings))
