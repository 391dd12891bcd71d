"""Finds and stops the processes of a host's control plane."""

import contextlib
import os
import signal
import time
from collections.abc import Sequence

from coordinator.core.threads import in_thread
from coordinator.host.machine import Machine
from coordinator.recover.kubeadm.addresses import host_of
from coordinator.recover.kubeadm.layout import Layout
from coordinator.recover.kubeadm.peer_port import is_open
from coordinator.recover.kubeadm.pods import ETCD, flags_of
from coordinator.recover.procedure import Job

KUBELET = "kubelet"
_GRACE_SECONDS = 10  # An API server would wait a minute for its watchers, and a leader for a successor.
_QUIET_SECONDS = 1  # The runtime may still start a container that the kubelet asked for as it stopped.


def processes(machine: Machine, layouts: Sequence[Layout]) -> dict[int, str]:
    """Return the components that run on the host, by process id. Blocking.

    A pod may run an etcd or a whole control plane of its own. So a process counts only if it has the flags
    of the host's manifest, and is not known to be in another network namespace.
    """
    found = {}
    for directory in machine.path("/proc").glob("[0-9]*"):
        try:
            words = (directory / "cmdline").read_bytes().decode(errors="replace").split("\0")
        except OSError:
            continue
        flags = flags_of(words)
        for name, wanted in (pair for layout in layouts for pair in layout.process_flags.items()):
            named = name in map(os.path.basename, words[:2])  # A wrapper or an interpreter may come first.
            if named and all(flags.get(flag, "") == value for flag, value in wanted.items()):
                with contextlib.suppress(OSError):
                    if os.readlink(directory / "ns/net") != os.readlink("/proc/self/ns/net"):
                        continue
                found[int(directory.name)] = name
    return found


async def stop(job: Job, layouts: Sequence[Layout]) -> None:
    """Stop the kubelet, and then end the control plane's processes. Other pods go on running.

    The kubelet is not asked to end them: it may be dead or stuck, and it would not say when it is done.
    """
    # A kubelet that fails again and again is not "active" in between, and its unit may not exist yet.
    if (await job.machine.run(["systemctl", "cat", KUBELET], timeout=60)).code == 0:
        await job.machine.systemctl("stop", KUBELET)
    signalled: dict[int, float] = {}
    last_seen = time.monotonic()

    async def ended() -> bool:
        nonlocal last_seen
        running = await in_thread(processes, job.machine, layouts)
        for pid, name in running.items():
            last_seen = time.monotonic()
            with contextlib.suppress(ProcessLookupError):
                if pid in signalled and last_seen - signalled[pid] > _GRACE_SECONDS:
                    os.kill(pid, signal.SIGKILL)
                # etcd goes last, so that the others can finish their writes and give up their leases.
                elif pid not in signalled and (name != ETCD or set(running.values()) == {ETCD}):
                    os.kill(pid, signal.SIGTERM)
                    signalled[pid] = last_seen
        return (
            not running
            and time.monotonic() - last_seen > _QUIET_SECONDS
            and not await etcd_listens(job.machine, layouts)
        )

    await job.waits.for_host(
        "the control plane's processes to end",
        ended,
        "end this host's etcd and kube-apiserver, and run this command again, outside any container",
    )


async def etcd_listens(machine: Machine, layouts: Sequence[Layout]) -> bool:
    """Whether this host's peer port is open, as it also is if etcd's process is hidden from us."""
    urls = {layout.peer_url for layout in layouts}
    return any([await is_open(url) for url in urls if await in_thread(machine.has_address, host_of(url))])
