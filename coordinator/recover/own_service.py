"""The steps that stop the coordinator on a host before a recovery, and make backups resume after it."""

import contextlib
from pathlib import Path

from coordinator.core.errors import CoordinatorError
from coordinator.kube.api import open_api
from coordinator.recover.common import API_TIMEOUTS
from coordinator.recover.procedure import Job, Step

UNIT = "etcd-snapshot-coordinator.service"


def stop_coordinator(job: Job) -> Step:
    """Return the step that stops the coordinator's unit. It comes before any other that stops something."""

    async def run() -> None:
        if await job.machine.unit_is("active", UNIT):
            job.progress.remember("coordinator-active", "yes")
            await job.machine.systemctl("stop", UNIT)

    return Step("stop-coordinator", "Stop the coordinator, if systemd runs it.", run)


def start_coordinator(job: Job, kubeconfig: Path | None) -> Step:
    """Return the last step of `apply` and of `undo`. With a kubeconfig, it also restarts this node's pod."""

    async def run() -> None:
        if job.progress.record.facts.get("coordinator-active"):
            await job.machine.systemctl("restart", UNIT)
        elif kubeconfig:
            with contextlib.suppress(CoordinatorError):
                async with open_api(kubeconfig, API_TIMEOUTS) as api:
                    await api.is_ready()

    return Step("start-coordinator", "Start the coordinator again.", run)
