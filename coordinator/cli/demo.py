"""`coordinator demo`."""

import signal
from importlib.util import find_spec

import click

from coordinator.core.errors import UsageError


@click.command()
@click.option("--once", is_flag=True, help="Exit after the tour.")
@click.option(
    "--scope",
    type=click.Choice(["cluster", "node"]),
    default="cluster",
    show_default=True,
    help="One coordinator for all members, or one for each.",
)
def demo(once: bool, scope: str) -> None:
    """Start real servers on loopback and give a short tour.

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
