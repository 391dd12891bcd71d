"""What the operator is told before and after the recovery of a k3s or RKE2 cluster. No I/O."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import cast

from coordinator.core.names import Distribution
from coordinator.recover.plan import Plan, PlannedHost, https_url
from coordinator.recover.steps import JOIN_PORTS, UNITS, step, stopping_at_failure

NAMES = {"k3s": "k3s", "rke2": "RKE2"}


def distribution_of(plan: Plan) -> Distribution:
    """Return the distribution of a plan that is not for kubeadm."""
    return cast(Distribution, plan.kind)


def version_in(text: str) -> tuple[int, ...]:
    """Return the major, minor and patch number of the first version in the text, or nothing."""
    found = re.search(r"\bv?(\d{1,4})\.(\d{1,4})\.(\d{1,4})", text)
    return tuple(map(int, found.groups())) if found else ()


def install_command(plan: Plan) -> str:
    """Return the command that installs the cluster's version of the server, and does not start it."""
    kind, variables = distribution_of(plan), {}
    # The API server's version is the distribution's, like v1.34.3+k3s1, unless something has shortened it.
    version = plan.distribution_version or plan.kubernetes_version
    if f"+{kind}" in version:
        variables["VERSION"] = version
    elif numbers := version_in(version):
        variables["CHANNEL"] = f"v{numbers[0]}.{numbers[1]}"
    if kind == "k3s":
        variables |= {"SKIP_START": "true", "SKIP_ENABLE": "true"}
    words = [f"INSTALL_{kind.upper()}_{name}={shlex.quote(value)}" for name, value in variables.items()]
    return " ".join([f"curl -sfL https://get.{kind}.io |", *words, "sh -"])


def not_tried(plan: Plan) -> str:
    """Return the statement that the procedure is unproven on the real program."""
    name, database = NAMES[plan.kind], {"etcd": "etcd", "sqlite": "kine"}[plan.datastore]
    return (
        f"This procedure has not run on a live {name} server. It follows {name}'s source, and is tested "
        f"against stand-in programs with a real {database}."
    )


def describe(plan: Plan, command: str) -> list[str]:
    """Return the whole procedure, for `recover plan`."""
    name, (first, *others) = NAMES[plan.kind], plan.hosts
    known = plan.distribution_version or plan.kubernetes_version
    version = "" if known else " Its version is not known: take the cluster's minor version, or a later one."
    images = " The host must be able to pull RKE2's images, or have their archives." * (plan.kind == "rke2")
    lines = [
        f"1. On each empty host, install {name} without starting it.{version}{images}",
        f"     {install_command(plan)}",
        "2. Copy the plan file to each host, and run this there as root:",
        f"     {command}",
        f"   On {first.node} ({first.address}) it stops {name}, restores the data, and starts it again.",
    ]
    lines += [
        f"   On {host.node} ({host.address}) it stops {name}, moves the old data aside, and joins "
        f"{first.node}{'' if host.member else ' without etcd'}."
        for host in others
    ]
    if others:
        lines.append(
            f"   On running hosts, start it on all at once: {first.node} waits until every server has "
            "stopped. Empty hosts may also go one after another, in this order."
        )
    return [*lines, f"3. Restart {plan.kind}-agent on each agent.", not_tried(plan)]


def replacing_steps(plan: Plan, lost: Sequence[PlannedHost]) -> list[str]:
    """Return the shell lines that replace lost servers of a cluster that still has quorum."""
    kind, gone = distribution_of(plan), {host.node for host in lost}
    alive = next((host for host in plan.hosts if host.member and host.node not in gone), plan.hosts[0])
    server, config = f"/var/lib/rancher/{kind}/server", f"/etc/rancher/{kind}/config.yaml"
    return [
        *step(
            f"1. On {alive.node}, delete the Node. {NAMES[kind]} then removes its etcd member and its node "
            "password. If the lost host still runs, stop the server there first."
        )[1:],
        *(f"kubectl delete node {shlex.quote(host.node)}" for host in lost),
        *step("2. On a new host, install the server without starting it."),
        install_command(plan),
        *step("On the old host, move the old data and certificates aside instead."),
        *stopping_at_failure(
            f"cd {server}",
            "old=$(mktemp -d before-rejoin-XXXXXX)",
            'for name in db/etcd tls cred; do if [ -e "$name" ]; then mv "$name" "$old"; fi; done',
        ),
        *step(
            f"3. Give it the settings of the other servers in {config}, with 'server: "
            f"{https_url(alive.address, JOIN_PORTS[kind])}', without cluster-init, and with 'token:' set to "
            f"the content of {server}/token on {alive.node}. Start it, and wait until its Node is Ready "
            "before you replace another."
        ),
        f"systemctl enable --now {UNITS[kind]}",
    ]


def after_recovery(plan: Plan, left_out: Mapping[str, str], port: int) -> list[str]:
    """Return what is left to do once all servers run. `left_out` has the old servers' nodes by address."""
    kind, planned = distribution_of(plan), {host.node for host in plan.hosts}
    lines = [f"On each agent, run: systemctl restart {kind}-agent"]
    if left_out:
        lines.append(
            f"An agent, load balancer or kubeconfig that names {', '.join(left_out)} must now name "
            f"{plan.hosts[0].address}. Agents join at {https_url(plan.hosts[0].address, port)}."
        )
    if gone := sorted(set(left_out.values()) - planned):
        lines += [
            f"Delete the Nodes of the servers that were left out: kubectl delete node {shlex.join(gone)}",
            "Do not start those servers on their old data. To bring one back, join it as a new server.",
        ]
    return [*lines, "Delete any other Node that no longer exists; 'kubectl get nodes' shows it as NotReady."]
