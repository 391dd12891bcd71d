"""The command line. Commands import what they need when they run, so that help comes at once."""

import click

from coordinator.cli.check import check
from coordinator.cli.config import config
from coordinator.cli.delete import delete
from coordinator.cli.demo import demo
from coordinator.cli.diff import diff
from coordinator.cli.fetch import fetch
from coordinator.cli.history import history
from coordinator.cli.hold import hold
from coordinator.cli.ls import ls
from coordinator.cli.objects import objects
from coordinator.cli.prune import prune
from coordinator.cli.release import release
from coordinator.cli.rescue import rescue
from coordinator.cli.restore import restore
from coordinator.cli.save import save
from coordinator.cli.serve import serve
from coordinator.cli.shell import Program
from coordinator.cli.status import status
from coordinator.cli.undelete import undelete
from coordinator.cli.verify import verify


@click.group(
    cls=Program,
    commands=[
        serve,
        save,
        status,
        ls,
        prune,
        delete,
        hold,
        release,
        verify,
        restore,
        fetch,
        rescue,
        objects,
        diff,
        history,
        undelete,
        check,
        config,
        demo,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="Exit codes: 0 done, 1 failed, 2 bad usage or settings, 3 partly done.",
)
@click.version_option(package_name="etcd-snapshot-coordinator")
def main() -> None:
    """Back up the etcd of a k3s, RKE2 or other Kubernetes cluster.

    Each setting is a flag after the command, a COORDINATOR_* variable, or a key in the --config file.
    """
