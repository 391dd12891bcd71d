"""Decides which files a host needs for its part in a plan. It reads the host, and changes nothing."""

import re
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from coordinator.core.errors import PermanentError
from coordinator.host.kit import KitEntry
from coordinator.recover.kubeadm import addresses, certificates, encryption
from coordinator.recover.kubeadm.addresses import endpoint_of, host_of
from coordinator.recover.kubeadm.host_files import STOPPED_MANIFESTS, HostFiles
from coordinator.recover.kubeadm.layout import (
    ADMIN_KUBECONFIG,
    KUBECONFIGS,
    KUBELET_KUBECONFIG,
    PKI,
    Layout,
    layout_of,
)
from coordinator.recover.kubeadm.pods import API_SERVER, COMPONENTS, ETCD, StaticPod, manifest_path
from coordinator.recover.kubeadm.renewal import renew_certificates
from coordinator.recover.plan import https_url, with_address
from coordinator.recover.procedure import Job

_KUBELET_FLAGS, _KUBELET_CONFIG = "/var/lib/kubelet/kubeadm-flags.env", "/var/lib/kubelet/config.yaml"
_KUBELET_SETTINGS = (_KUBELET_FLAGS, _KUBELET_CONFIG, "/etc/default/kubelet", "/etc/sysconfig/kubelet")
_KUBELET_DROP_INS = "/etc/systemd/system/kubelet.service.d"
_NAMES_A_FILE = re.compile(r"--.*(certfile|keyfile|cafile|(cert|key|ca)-file|-certificate|-key|kubeconfig)")
_ENCRYPTION = "--encryption-provider-config"
_Pods = dict[str, StaticPod]


@dataclass
class Changes:
    """What a recovery does to a host's files, apart from etcd's data."""

    files: HostFiles
    pods: _Pods  # As they will be.
    before: Layout | None
    after: Layout
    database: Path | None  # etcd's, if the host has one.
    is_complete: bool  # Whether the host had all the files that its control plane needs.
    entries: dict[str, KitEntry] = field(
        default_factory=dict
    )  # To put in place, all four manifests included.
    from_kit: set[str] = field(default_factory=set)  # The paths among them that only the kit asks for.
    endpoint: str = ""
    new_endpoint: str = ""
    old_members: dict[str, str] = field(default_factory=dict)  # Peer URLs by name.
    warnings: list[str] = field(default_factory=list)


def plan_changes(job: Job, host_name: str, kubelet_active: bool, now: datetime) -> Changes:
    """Work out the host's new files. Raises `PermanentError` if it cannot take part. Blocking.

    A host that has the cluster's CA keeps its own files, and gets from the kit only what it lacks. Any other
    host gets the kit's.
    """
    own = HostFiles(job.machine, job.progress, None, kit_first=False)
    own_pods = _read_pods(own)
    files = HostFiles(job.machine, job.progress, job.kit, kit_first=False)
    pods = _require_pods(job, files)
    ca = pods[API_SERVER].host_path("--client-ca-file", f"{PKI}/ca.crt")
    if kit_first := job.replaces_cluster or not files.host_has(ca):
        files = HostFiles(job.machine, job.progress, job.kit, kit_first=True)
        pods = _require_pods(job, files)
    old = layout_of(pods)
    needed = _needed_files(pods)
    if job.replaces_cluster and not job.kit:
        raise _lacks(job, ["the cluster's keys"])
    if lacking := [path for path in needed if not files.read(path)]:
        raise _lacks(job, lacking)
    member = files.before(f"{old.data_directory}/member")
    changes = Changes(
        files,
        pods,
        before=layout_of(pods | own_pods) if own_pods or member else None,
        after=old,
        database=member / "snap/db" if member and (member / "snap/db").exists() else None,
        is_complete=not kit_first and own_pods.keys() == pods.keys() and all(map(files.host_has, needed)),
    )
    if job.kit and not kit_first and job.kit.read(ca):
        _compare_authority(changes, ca, own.read(ca), job.kit.read(ca))
    changes.old_members = _old_members(job)
    moves = _moves(job, old)
    _edit_pods(job, changes, moves)
    _edit_kubeconfigs(job, changes, moves)
    # A kubelet that runs on the host's own files has found its Node, whatever the host is called.
    _edit_kubelet(job, changes, moves, job.host.node if kubelet_active and changes.is_complete else host_name)
    renew_certificates(job, files, pods, ca, host_of(old.peer_url) != job.host.address, now)
    _add_at_rest_keys(job, changes)
    changes.after = layout_of(pods)
    if not changes.is_complete:
        for path, entry in files.kit_entries.items():
            if (had := files.own(path)) is None or (kit_first and _differs(had, entry)):
                changes.entries[path] = entry
    changes.from_kit = set(changes.entries)
    changes.entries |= files.edits
    for name, pod in pods.items():
        changes.entries[manifest_path(name)] = KitEntry("file", 0o600, content=pod.content())
    return changes


def _differs(had: KitEntry, entry: KitEntry) -> bool:
    """Whether the kit's entry should replace the host's. A directory, or a link in its place, stays."""
    return "directory" not in (had.type, entry.type) and (had.content, had.target) != (
        entry.content,
        entry.target,
    )


def _read_pods(files: HostFiles) -> _Pods:
    pods = {}
    for name in COMPONENTS:
        path, stopped = manifest_path(name), f"{STOPPED_MANIFESTS}/{name}.yaml"
        by_hand = not files.kit_first and not files.before(path) and files.before(stopped)
        content = files.read(stopped if by_hand else path)
        if content is not None:
            pods[name] = StaticPod(name, content)
    return pods


def _require_pods(job: Job, files: HostFiles) -> _Pods:
    pods = _read_pods(files)
    servers = pods[API_SERVER].flags.get("--etcd-servers", "") if API_SERVER in pods else ""
    local = ("", "localhost", "::1", job.host.address, job.host.old_address)
    hosts = [host_of(url) for url in servers.split(",")]
    if ETCD not in pods and not any(host in local or host == "127.0.0.1" for host in hosts):
        raise PermanentError(
            f"this cluster's etcd is external: there is no {manifest_path(ETCD)}, and the API server uses "
            f"{servers}",
            "'recover' handles only etcd that kubeadm runs as a static pod. Restore each member with "
            "'coordinator restore --to-data-dir', and a lost host's files with 'coordinator kit extract'",
        )
    if lacking := [manifest_path(name) for name in COMPONENTS if name not in pods]:
        raise _lacks(job, lacking)
    if "--config-file" in pods[ETCD].flags:
        raise PermanentError(
            f"etcd takes its settings from --config-file, and not from {manifest_path(ETCD)}",
            "restore it with 'coordinator restore --to-data-dir'",
        )
    return pods


def _lacks(job: Job, paths: list[str]) -> PermanentError:
    if job.host.kit and not job.kit:
        return PermanentError(f"this host lacks {', '.join(paths)}, and its recovery kit could not be opened")
    kit = "and so does its recovery kit" if job.kit else "and the plan has no recovery kit for it"
    remedy = "put the files back, or make a plan whose --host flags leave this host out"
    if manifest_path(ETCD) in paths:
        remedy += ". If etcd does not run as a static pod, use 'coordinator restore --to-data-dir'"
    return PermanentError(f"this host lacks {', '.join(paths)}, {kit}", remedy)


def _needed_files(pods: _Pods) -> list[str]:
    named = [
        pod.host_path(flag) for pod in pods.values() for flag in pod.flags if _NAMES_A_FILE.fullmatch(flag)
    ]
    named += [pods[API_SERVER].host_path(_ENCRYPTION), ADMIN_KUBECONFIG, KUBELET_KUBECONFIG, _KUBELET_CONFIG]
    return sorted(set(named) - {""})


def _compare_authority(changes: Changes, path: str, own: bytes | None, kits: bytes | None) -> None:
    if certificates.same_authority(own, kits):
        return
    if not (changes.is_complete and changes.database):
        raise PermanentError(
            f"{path} is not the CA in the recovery kit, and this host lacks etcd's data or some of its files",
            "move /etc/kubernetes away, so that the kit's files are used. If the CA was rotated and "
            "other hosts have the new one, leave this host out of the plan, and join it afterwards",
        )
    changes.warnings.append(
        f"the cluster's CA was rotated after the point, and this host keeps its present {path}. Afterwards, "
        "put that CA into the ConfigMap kube-public/cluster-info, and make token Secrets anew"
    )


def _old_members(job: Job) -> dict[str, str]:
    """Return the peer URLs of the hosts that the plan leaves out, and of the members that the kit knew."""
    in_kit = job.kit.manifest.members if job.kit else ()
    members = {m.node or m.name: m.peer_urls[0] for m in in_kit if m.peer_urls}
    return members | {node: with_address(job.host.peer_url, at) for at, node in job.plan.left_out.items()}


def _moves(job: Job, old: Layout) -> dict[str, str]:
    """Return the new address for each old one, those that stay included."""
    pairs = [(host.old_address, host.address) for host in job.plan.hosts]
    # The host's own files may be newer than the kit. If they have its new address, that one must not move.
    pairs.append((host_of(old.peer_url), job.host.address))
    moves = {addresses.as_address(a): addresses.as_address(b) for a, b in pairs}
    moves = {before: after for before, after in moves.items() if before and after}
    for before, after in moves.items():
        if (":" in before) != (":" in after):
            raise PermanentError(
                f"a host cannot move from {before} to {after}, between IPv4 and IPv6",
                "give --host an address of the same family",
            )
    return moves


def _edit_pods(job: Job, changes: Changes, moves: dict[str, str]) -> None:
    etcd, api = changes.pods[ETCD], changes.pods[API_SERVER]
    gone = {host_of(url) for name, url in changes.old_members.items() if not is_planned(job, name)}
    if servers := api.flags.get("--etcd-servers"):
        kept = [url for url in servers.split(",") if host_of(url) not in gone - moves.keys()]
        api.set_flag("--etcd-servers", ",".join(kept) or changes.after.client_url)
    for pod in changes.pods.values():
        addresses.replace_in_document(pod.document, moves)
    etcd.set_flag("--name", job.host.member)
    etcd.set_flag("--initial-advertise-peer-urls", job.host.peer_url)
    etcd.set_flag("--initial-cluster", job.plan.initial_cluster)
    # etcd reads these only if it has no data. It must then fail, and not start an empty cluster.
    etcd.set_flag("--initial-cluster-state", "existing")
    etcd.set_flag("--initial-cluster-token", None)
    for flag, why in (
        ("--force-new-cluster", "it would drop the other members"),
        ("--wal-dir", "that directory holds the log of the old data"),
    ):
        if flag in etcd.flags:
            etcd.set_flag(flag, None)
            changes.warnings.append(f"{flag} is taken out of {manifest_path(ETCD)}, since {why}")


def is_planned(job: Job, name: str) -> bool:
    """Whether the plan has a host with this node name or member name."""
    return any(name in (host.node, host.member) for host in job.plan.hosts)


def _edit_kubeconfigs(job: Job, changes: Changes, moves: dict[str, str]) -> None:
    """Follow the hosts that move. What pointed to a host that is left out points to the plan's first host."""
    gone = [host_of(url) for name, url in changes.old_members.items() if not is_planned(job, name)]
    moves = dict.fromkeys(gone, job.plan.hosts[0].address) | moves
    server = re.compile(r"""(?<=server)["']?: *["']?(https://[^\s"',]+)""")
    for path in KUBECONFIGS:
        if text := changes.files.read_text(path):
            new = server.sub(lambda found: addresses.replace_in_text(found[0], moves), text)
            changes.files.write_text(path, new)
            if path == ADMIN_KUBECONFIG and (found := server.search(text)):
                changes.endpoint = https_url(*endpoint_of(found[1]))
                changes.new_endpoint = addresses.replace_in_text(changes.endpoint, moves)
    # If an earlier recovery has moved the endpoint, the data names the old one again, as its kit does.
    in_kit = changes.files.kit_entries.get(ADMIN_KUBECONFIG)
    if in_kit and (found := server.search(in_kit.content.decode(errors="replace"))):
        then = https_url(*endpoint_of(found[1]))
        if changes.endpoint == changes.new_endpoint == addresses.replace_in_text(then, moves):
            changes.endpoint = then


def _edit_kubelet(job: Job, changes: Changes, moves: dict[str, str], host_name: str) -> None:
    files = changes.files
    texts = {path: files.read_text(path) for path in (*_KUBELET_SETTINGS, *files.paths_in(_KUBELET_DROP_INS))}
    own = {old: new for old, new in moves.items() if new == addresses.as_address(job.host.address)}
    # Only the kubelet's own listeners: the address may also be a registry's, whose images keep their names.
    setting = re.compile(
        r"(--(node-ip|address|healthz-bind-address)[= ]|^(address|healthzBindAddress): *)\S+", re.M
    )
    for path, text in texts.items():
        if text:
            files.write_text(path, setting.sub(lambda found: addresses.replace_in_text(found[0], own), text))
    if host_name == job.host.node:
        return
    changes.warnings.append(
        f"this host is named {host_name}, and runs the Node {job.host.node} with --hostname-override. Set "
        f"the coordinator's node-name to {job.host.node} too, or rename the host"
    )
    if not any(re.search("^[^#]*--hostname-override", text, re.M) for text in texts.values()):
        flag = f"--hostname-override={job.host.node}"
        text = files.read_text(_KUBELET_FLAGS)
        text, found = re.subn(
            r'^KUBELET_KUBEADM_ARGS="?(.*?)"?$', rf'KUBELET_KUBEADM_ARGS="\1 {flag}"', text, flags=re.M
        )
        files.write_text(_KUBELET_FLAGS, text if found else f'KUBELET_KUBEADM_ARGS="{flag}"\n{text}')


def _add_at_rest_keys(job: Job, changes: Changes) -> None:
    path = changes.pods[API_SERVER].host_path(_ENCRYPTION)
    old = (job.kit.read_role("encryption-config") or job.kit.read(path)) if job.kit else None
    content, added = encryption.with_keys(
        path, changes.files.read(path), old, job.plan.at_rest_keys, has_kit=job.kit is not None
    )
    if content and added:
        changes.files.write(path, content)
        changes.warnings.append(
            f"{path} gets {', '.join(added)} back, for reading only. To drop that again, first write the "
            "values anew, as with: kubectl get secrets --all-namespaces -o json | kubectl replace -f -"
        )
