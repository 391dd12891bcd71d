"""`coordinator serve`: runs the service."""

import asyncio

from coordinator.cli.settings import command, reloaded
from coordinator.config.settings import Configuration


@command
def serve(configuration: Configuration) -> None:
    """Run the service: scheduled snapshots and the HTTP API.

    It also applies retention and, if they are turned on, runs restore drills and records the journal. It
    stops on SIGTERM or SIGINT. If k3s changes its datastore, as from SQLite to etcd, it follows by itself.
    """
    from coordinator.api import server

    changed = asyncio.run(server.serve(configuration.settings))
    while changed:
        configuration = reloaded(configuration, "serve")
        changed = asyncio.run(server.serve_again(configuration.settings))
