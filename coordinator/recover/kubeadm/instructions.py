"""What the operator of a kubeadm cluster is told to run, and where, as lines for a shell. No I/O."""

import re
import shlex
from collections.abc import Mapping, Sequence

from coordinator.recover.common import OWN_NAME
from coordinator.recover.kubeadm.addresses import endpoint_of, host_of
from coordinator.recover.kubeadm.layout import ADMIN_KUBECONFIG, Findings
from coordinator.recover.kubeadm.pods import MANIFESTS
from coordinator.recover.plan import Plan, PlannedHost, https_url, with_port
from coordinator.recover.procedure import ETCD_PORT
from coordinator.recover.steps import comment

_ETCD_PKI = "/etc/kubernetes/pki/etcd"
STOP_CONTROL_PLANE = f"mv {MANIFESTS} {MANIFESTS}.left-out"
# The key is given to no program here, so that it shows in no list of processes.
_JOIN = (
    f'"$(kubeadm token create --kubeconfig={ADMIN_KUBECONFIG} --print-join-command)" --control-plane \\',
    '  --certificate-key "$(kubeadm init phase upload-certs --upload-certs | tail -n 1)"',
)
_BEFORE_JOINING = (
    "The host needs kubeadm, the kubelet and a container runtime, and no files of an earlier cluster. If the "
    "API server mounts files of your own, such as an encryption configuration, copy those there first."
)
_BACKOFF = (
    "A host that has waited for quorum may take five minutes to start its etcd or API server again. "
    "'systemctl restart kubelet' there ends that wait."
)


def describe(plan: Plan, command: str) -> list[str]:
    """Return the whole procedure."""
    version = plan.kubernetes_version or "the cluster's version of Kubernetes"
    lines = comment(
        f"1. A new host needs a container runtime, and the kubelet, kubeadm and kubectl of {version}. It "
        "must have the control plane's images or be able to pull them. Do not run kubeadm there."
    )
    places = ", ".join(f"{host.node} ({host.address})" for host in plan.hosts)
    order = ", one after another or on all at once" if len(plan.hosts) > 1 else ""
    lines += comment(
        f"2. Copy the plan to {places}, and run this there as root{order}. It stops the control plane, "
        "moves etcd's data aside, and starts it on the restored data. An empty host gets its kit's files."
    )
    lines.append(command)
    if (needed := len(plan.hosts) // 2 + 1) > 1:
        lines += comment(f"The recovered cluster answers once {needed} hosts have run it.")
    return lines + comment(
        "3. The last host prints what is left to do, such as restarting the workers' kubelets. To take the "
        f"recovery back, run '{undo_command(command)}' on each host."
    )


def undo_command(command: str) -> str:
    """Return the command that takes back what the `apply` in `command` did."""
    return f"{command.partition(' recover ')[0]} recover undo"


def replacing_steps(plan: Plan, lost: Sequence[PlannedHost]) -> list[str]:
    """Return the steps that remove lost members from a cluster with quorum, and join new hosts."""
    healthy = next((host for host in plan.hosts if host.node not in {h.node for h in lost}), plan.hosts[0])
    names = ", ".join(host.node for host in lost)
    endpoint = shlex.quote(https_url(healthy.address, ETCD_PORT))
    lines = [
        *comment(
            f"1. On {healthy.node}, as root, remove {names} from etcd and from Kubernetes. If the cluster's "
            f"endpoint leads to {names}, first make it lead to a host that runs."
        ),
        f"PATH=$PATH:/opt/{OWN_NAME}/bin  # The bundle has etcdctl.",
        f"export KUBECONFIG={ADMIN_KUBECONFIG}",
        f"ETCDCTL=(etcdctl --endpoints={endpoint} --cacert={_ETCD_PKI}/ca.crt",
        f"  --cert={_ETCD_PKI}/healthcheck-client.crt --key={_ETCD_PKI}/healthcheck-client.key)",
    ]
    for host in lost:
        listed = f'"${{ETCDCTL[@]}}" member list | grep -F {shlex.quote(f", {host.member}, ")} | cut -d, -f1'
        lines.append(f'for id in $({listed}); do "${{ETCDCTL[@]}}" member remove "$id"; done')
        lines.append(shlex.join(["kubectl", "delete", "node", host.node, "--ignore-not-found"]))
    lines += [
        "",
        *comment(f"2. On {healthy.node}, print the command that joins a host. It works for two hours."),
        f"JOIN=$(echo {_JOIN[0]}",
        f"{_JOIN[1]})",
        *(f'echo "$JOIN" --node-name={h.node} --apiserver-advertise-address={h.address}' for h in lost),
    ]
    return [
        *lines,
        "",
        *comment(
            f"3. Run the printed command on the host that replaces {names}, with another address if it has "
            f"one. {_BEFORE_JOINING}"
        ),
    ]


def left_out_warning(name: str, peer_url: str) -> str:
    """Return the warning about a host that the plan leaves out, and that still runs etcd."""
    return (
        f"{name} ({host_of(peer_url)}) is not in the plan, and still runs etcd. Its API server would go on "
        f"serving the old data. Stop its control plane there: {STOP_CONTROL_PLANE}"
    )


def on_other_hosts(pending: Sequence[str], command: str, *, has_quorum: bool) -> list[str]:
    """Return what to run on the hosts that have not done their part."""
    first, *rest = pending
    state = "" if has_quorum else "This host is done, but etcd has no quorum yet. "
    return [
        *comment(f"{state}Next, run this on {first}{' and then on ' if rest else ''}{', '.join(rest)}:"),
        command,
    ]


def if_done_already(host: PlannedHost) -> list[str]:
    """Return what to check if a host has done its part, and its etcd does not answer."""
    return comment(
        f"If it has run on {host.node} already, restart the kubelet there, and see that this host can reach "
        f"{host.peer_url}. If it has applied another plan, undo that there, and apply this one."
    )


def after_apply(plan: Plan, found: Findings, still_running: Mapping[str, str]) -> list[str]:
    """Return what is left once every host has done its part. `still_running` are left-out hosts with etcd."""
    kubectl = shlex.join(["kubectl", f"--kubeconfig={ADMIN_KUBECONFIG}", f"--server={found.after.api_url}"])
    lines = comment(
        f"Every host of the plan runs the recovered cluster. {_BACKOFF if plan.hosts[1:] else ''}"
    )
    for name, url in still_running.items():
        lines += comment(f"WARNING: {left_out_warning(name, url)}")
    if found.new_endpoint != found.endpoint:
        lines += _new_endpoint(found, kubectl)
    if found.left_out or any(host.address != host.old_address for host in plan.hosts):
        addresses = ", ".join(host.address for host in plan.hosts)
        named = "" if host_of(found.new_endpoint) in addresses.split(", ") else f", {found.endpoint},"
        lines += comment(
            f"If the cluster's endpoint{named} is a DNS name, a load balancer or a virtual IP address, make "
            f"it lead to {addresses} only. No kubelet that uses it can reach the cluster before that."
        )
    if found.left_out:
        lines += comment("Delete the Nodes of the control-plane hosts that are gone:")
        lines.append(f"{kubectl} delete node --ignore-not-found {shlex.join(found.left_out)}")
        lines += comment(
            "To add a control-plane host, run the command that this prints on it. The cluster needs a "
            f"controlPlaneEndpoint in the ConfigMap kube-system/kubeadm-config for that. {_BEFORE_JOINING}"
        )
        lines += [f"echo {_JOIN[0]}", _JOIN[1]]
    return [
        *lines,
        *comment("On each worker, restart the kubelet:"),
        "systemctl restart kubelet",
        *comment(
            "Look for Nodes that no longer exist, and delete them. One that joined after the point returns."
        ),
        f"{kubectl} get nodes",
    ]


def _new_endpoint(found: Findings, kubectl: str) -> list[str]:
    old, new = (with_port(*endpoint_of(url)) for url in (found.endpoint, found.new_endpoint))
    pattern = re.sub(r"[.\[\]]", r"\\\g<0>", old)
    script = shlex.quote(rf"s/(^|[^0-9.]){pattern}\b/\1{new}/g")
    lines = comment(f"The cluster's endpoint has moved from {old} to {new}. Here, tell the cluster:")
    for namespace, names in (("kube-public", "cluster-info"), ("kube-system", "kubeadm-config kube-proxy")):
        lines.append(f"{kubectl} -n {namespace} get configmap {names} --ignore-not-found -o yaml |")
        lines.append(f"  sed -E {script} | {kubectl} replace -f -")
    return [
        *lines,
        f"{kubectl} -n kube-system delete pod --selector=k8s-app=kube-proxy --wait=false",
        *comment(
            "On each worker, run this. Change the server in your own kubeconfigs likewise, and in a network "
            "plugin that names it. Their certificates stay valid."
        ),
        f"sed -E -i {script} /etc/kubernetes/kubelet.conf",
    ]


def after_undo(found: Findings, pending: Sequence[str], command: str) -> list[str]:
    """Return what follows `undo` on one host. `pending` are hosts that still run the recovered cluster."""
    if found.before is None:
        lines = comment(
            "This host is empty again, and its kubelet is stopped. A reboot ends any remaining pods."
        )
    else:
        lines = comment("This host has its earlier data and files again.")
    if pending:
        return lines + on_other_hosts(pending, undo_command(command), has_quorum=True)
    if found.before is None:
        return lines
    if found.left_out:
        lines += comment(f"If you stopped the control plane on {', '.join(found.left_out)}, start it there:")
        lines.append(f"mv -T {MANIFESTS}.left-out {MANIFESTS}")
    return [
        *lines,
        *comment(f"No host of the plan answers with the recovered data. {_BACKOFF} On each worker, run:"),
        "systemctl restart kubelet",
    ]
