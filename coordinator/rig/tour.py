"""The guided tour that `coordinator demo` runs."""

import shlex
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from coordinator.rig import binaries
from coordinator.rig.certificates import write_private
from coordinator.rig.cluster import Rig
from coordinator.rig.instance import COORDINATOR, Instance
from coordinator.rig.process import START_TIMEOUT, RigError
from coordinator.rig.scenario import Scenario
from coordinator.rig.shop import undelete_tour

Say = Callable[[str], object]

# What the coordinators run with once the tour is over.
_AFTER_THE_TOUR = {
    "cluster-name": "demo",
    "etcd-snapshot-schedule-cron": "*/5 * * * *",
    "drill-schedule-cron": "1-59/5 * * * *",
    "journal": True,
}


def tour(say: Say, *, once: bool, scope: str = "cluster") -> None:
    """Start a rig, show its features through `say`, and clean up.

    Unless `once` is set, it keeps running until an exception, such as KeyboardInterrupt.
    """
    binaries.fetch()
    say("Starting three etcd members with mutual TLS, a kube-apiserver and MinIO.")
    with tempfile.TemporaryDirectory(prefix="coordinator-demo-") as directory, Rig(Path(directory)) as rig:
        who = "a coordinator on each of n1, n2 and n3" if scope == "node" else "the coordinator as node n1"
        say(f"Starting {who}, with a first scheduled round in a few seconds.")
        instances = serve_with_one_tick(rig, scope)
        nodes = [member.node for member in rig.etcd.members]
        try:
            Scenario(instances[0], rig.kube, rig.minio, nodes, say, scope).run()
        except RigError as error:
            raise RigError("\n".join([str(error), *map(_log_excerpt, instances)])) from None
        for command in ("get etcdsnapshotfile", "get configmap k3s-etcd-snapshots -n kube-system"):
            say(f"\n$ kubectl {command}\n{rig.kubectl(*command.split()).rstrip()}")
        undelete_tour(rig, say)
        if not once:
            _keep_serving(instances, say)
            _suggest(rig, instances[0], say)
            say("\nRunning until Ctrl-C.")
            while not (ended := [instance for instance in instances if not instance.running]):
                time.sleep(0.5)
            raise RigError(f"a coordinator exited with {ended[0].wait()}\n{_log_excerpt(ended[0])}")


def serve_with_one_tick(rig: Rig, scope: str) -> list[Instance]:
    """Start coordinators whose schedule fires once, in a few seconds.

    `@every` counts from the epoch, so a period of T seconds ticks at Unix time T, then not for decades.
    """
    lead = 10 if scope == "node" else 6
    while True:
        tick = int(time.time()) + lead
        schedule = f"@every {tick}s"
        if scope == "node":
            instances = rig.node_instances(etcd_snapshot_schedule_cron=schedule)
        else:
            instances = [rig.instance("n1", etcd_snapshot_schedule_cron=schedule)]
        for instance in instances:
            instance.start(wait=False)
        try:
            for instance in instances:
                # A slow start is given up before the tick, so that it leaves no part of a round behind.
                instance.wait_ready(tick - 1 - time.time())
            if time.time() < tick:
                return instances
        except RigError:
            if lead > START_TIMEOUT or not all(instance.running for instance in instances):
                raise
        lead *= 2
        rig.reset(rig.directory / f"nodes-{lead}")


def _keep_serving(instances: list[Instance], say: Say) -> None:
    """Restart the coordinators with an ordinary schedule, and say how to open the status page."""
    for instance in instances:
        instance.stop()
    for instance in instances:
        instance.settings |= _AFTER_THE_TOUR
        instance.start(wait=False)
    for instance in instances:
        instance.wait_ready()
    say("\nFrom now on there is a journal, a round every five minutes, and a drill a minute after each.")
    say(f"\nStatus page: {instances[0].url}/\nUser name:   any\nPassword:    {instances[0].token}")


def _log_excerpt(instance: Instance) -> str:
    return f"The log of the coordinator on {instance.settings['node-name']} ends with:\n{instance.log_tail}"


def _suggest(rig: Rig, instance: Instance, say: Say) -> None:
    header = write_private(rig.directory / "authorization", f"Authorization: Bearer {instance.token}\n")
    url = f"{instance.url}/v1/snapshots"
    say("\nTo try while the demo runs:")
    for command in (
        ["curl", "--noproxy", "*", "-X", "POST", "-H", f"@{header}", url],
        [binaries.find("kubectl"), "--kubeconfig", rig.kube.kubeconfig, "get", "etcdsnapshotfile"],
        [*COORDINATOR, "ls", "--config", instance.config_file],
        ["tail", "-f", instance.log_file],
    ):
        say(f"  {shlex.join(map(str, command))}")
