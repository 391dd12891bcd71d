"""The steps that stop the coordinator on a host before a recovery, and make backups resume after it."""

import contextlib
import itertools
import json
import os
import posixpath
import shutil
from pathlib import Path

import yaml

from coordinator.config.server.unit import UnitFiles, systemd_services
from coordinator.config.settings import variable_name
from coordinator.config.yamlfile import load_yaml
from coordinator.core.errors import CoordinatorError, NotFoundError
from coordinator.core.threads import in_thread
from coordinator.host.kit import Kit
from coordinator.kube.api import open_api
from coordinator.recover.common import API_TIMEOUTS, OWN_NAME, own_files, put_files
from coordinator.recover.procedure import Job, Step

STOP_STEP, START_STEP = "stop-coordinator", "start-coordinator"
_POD_LABEL = f"app.kubernetes.io/name={OWN_NAME}"
_RESTART_PODS = "kubectl -n kube-system rollout restart daemonset/coordinator"

# The facts in the progress record.
_HAD_UNIT = "coordinator-had-unit"  # Set if a unit that is not the kit's was active or enabled.
_FILES = "coordinator-files"  # The kit's files for it, as a JSON list, once all of them are staged.
_SETTINGS = "coordinator-settings"  # The path of its settings file.


def stop_coordinator(job: Job) -> Step:
    """Return the step that stops the coordinator's unit. It comes before any other that stops something."""

    async def run() -> None:
        record = job.progress.record
        if not await _unit_is_in_use(job):
            return
        if _FILES not in record.facts:
            await in_thread(job.progress.remember, _HAD_UNIT, "yes")
        await job.machine.systemctl("stop", OWN_NAME)
        if record.phase == "undoing" and _FILES in record.facts:
            await job.machine.systemctl("disable", OWN_NAME)

    return Step(STOP_STEP, "Stop the coordinator, if systemd runs it.", run, until=START_STEP)


def start_coordinator(job: Job, kubeconfig: Path | None) -> Step:
    """Return the last step of `apply` and of `undo`. With a kubeconfig, it also restarts this node's pod.

    The cluster is up by then, so a coordinator that does not start gives a warning, and fails nothing.
    """

    async def run() -> None:
        record = job.progress.record
        if record.facts.get(_HAD_UNIT) == "yes":
            await _start(job)
        elif record.phase == "undoing" and _FILES in record.facts:
            for path in reversed(json.loads(record.facts[_FILES])):
                await in_thread(job.progress.undo, job.machine.path(path))
            await job.machine.systemctl("daemon-reload")
        elif record.empty and (needs_no_kit(job.progress.record.facts) or _has_unit(job.kit)):
            await _install(job)
        elif record.phase == "applying" or not record.empty:
            has_pod = await _restart_pod(job, kubeconfig)
            if record.empty and not has_pod:
                job.say(
                    "Neither this host nor its kit has a systemd unit for the coordinator. Unless the Helm "
                    "chart runs it, install it again, so that backups resume."
                )

    return Step(START_STEP, "Start the coordinator, so that backups resume.", run)


def needs_no_kit(facts: dict[str, str]) -> bool:
    """Whether the last step has taken all that it needs from the kit, by a record's facts.

    That step may replace the settings with which `apply` opened the kit, and must be resumable all the same.
    """
    return _FILES in facts


def _has_unit(kit: Kit | None) -> bool:
    return kit is not None and "coordinator-unit" in kit.manifest.paths


async def _unit_is_in_use(job: Job) -> bool:
    # A unit that fails again and again is not active in between.
    with contextlib.suppress(NotFoundError):  # There is no systemd.
        return await job.machine.unit_is("active", OWN_NAME) or await job.machine.unit_is("enabled", OWN_NAME)
    return False


async def _install(job: Job) -> None:
    progress, machine = job.progress, job.machine
    if job.kit and not needs_no_kit(progress.record.facts):
        entries = own_files(job.kit)
        files = [path for path, entry in entries.items() if entry.type != "directory"]
        await put_files(job, {path: entry for path, entry in entries.items() if path not in files})
        for path in files:
            await in_thread(progress.stage, machine.path(path), entries[path])
        progress.record.facts[_SETTINGS] = job.kit.manifest.paths.get("coordinator-config", "")
        await in_thread(progress.remember, _FILES, json.dumps(files))
    for path in json.loads(progress.record.facts[_FILES]):
        await in_thread(progress.place, machine.path(path))
    await machine.systemctl("daemon-reload")
    await machine.systemctl("enable", OWN_NAME)
    if lacking := await in_thread(_lacking, job):
        job.progress.warn(
            f"backups have not resumed: {'; '.join(lacking)}; then run 'systemctl start {OWN_NAME}'"
        )
    else:
        await _start(job)


def _lacking(job: Job) -> list[str]:
    """Return what keeps the unit that came from the kit from working, each with its remedy. Blocking."""
    machine, file = job.machine, job.progress.record.facts[_SETTINGS]
    service = next(
        (s for s in systemd_services(UnitFiles(machine.root), OWN_NAME) if s.name == OWN_NAME), None
    )
    if service is None:
        return []
    found, text, identity = [], b"", None
    program = service.command[0]
    if not shutil.which(machine.path(program) if posixpath.isabs(program) else program):
        found.append(f"its unit runs {program}, which this host lacks, so install the coordinator there")
    with contextlib.suppress(OSError, yaml.YAMLError, AttributeError, ValueError):
        text = machine.path(file).read_bytes()
        identity = load_yaml(text).get("identity-file")
    if variable := service.variables.get(variable_name("identity-file")):
        identity = variable.value
    words = [part for word in service.command for part in word.split("=", 1)]
    identity = dict(itertools.pairwise(words)).get("--identity-file", identity)
    if identity and not os.path.exists(machine.path(posixpath.join("/", str(identity)))):
        found.append(
            f"its settings name the identity-file {identity}, which no kit holds, so copy the age key there "
            "or remove that setting"
        )
    old = job.host.old_address
    if old not in ("", job.host.address) and old.encode() in text:
        job.progress.warn(f"{file} names this host's old address, {old}; change it, and restart {OWN_NAME}")
    return found


async def _start(job: Job) -> None:
    try:
        await job.machine.systemctl("restart", OWN_NAME)
    except CoordinatorError as error:
        job.progress.warn(f"backups have not resumed: {error.cause}; see 'journalctl -u {OWN_NAME}'")


async def _restart_pod(job: Job, kubeconfig: Path | None) -> bool:
    """Delete the chart's pod on this node, and return whether it has one.

    Its mounts may lead to directories that were moved.
    """
    found = False
    with contextlib.suppress(CoordinatorError):
        if kubeconfig:
            async with open_api(kubeconfig, API_TIMEOUTS) as api:
                for pod in await api.list("/api/v1/pods", _POD_LABEL):
                    if pod.get("spec", {}).get("nodeName") == job.host.node:
                        namespace, name = pod["metadata"]["namespace"], pod["metadata"]["name"]
                        with contextlib.suppress(NotFoundError):
                            await api.request("DELETE", f"/api/v1/namespaces/{namespace}/pods/{name}")
                        job.say(f"Deleted the pod {namespace}/{name}, so that it starts anew.")
                        found = True
            return found
    job.say(f"If the Helm chart runs the coordinator, restart it once the cluster is up: {_RESTART_PODS}")
    return found
