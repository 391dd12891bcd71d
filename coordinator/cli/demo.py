"""`coordinator demo`: a tour on real servers, with no cluster needed."""

import signal
from importlib.util import find_spec

import click

from coordinator.core.errors import UsageError


@click.command()
@click.option("--once", is_flag=True, help="Exit after the tour. Default: keep running until Ctrl-C.")
@click.option(
    "--scope",
    type=click.Choice(["cluster", "node"]),
    default="cluster",
    show_default=True,
    help="cluster: one coordinator saves all etcd members. node: each member has its own.",
)
def demo(once: bool, scope: str) -> None:
    """Try the coordinator on this machine, with no cluster.

    It starts a throwaway etcd, API server and S3 on loopback, and gives a short tour.
    The first run downloads etcd, kube-apiserver, kubectl and MinIO from conda-forge.
    """
    if not (find_spec("trustme") and find_spec("rattler")):
        raise UsageError("the demo needs the rig extra: pip install 'etcd-snapshot-coordinator[rig]'")
    from coordinator.rig.tour import tour

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        tour(click.echo, once=once, scope=scope)
    except KeyboardInterrupt:
        if once:  # Its exit code says that the tour passed.
            raise
        click.echo("\nStopped the servers and removed their files.", err=True)
