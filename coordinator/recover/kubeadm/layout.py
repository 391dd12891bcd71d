"""What the steps must know of a kubeadm host. It is kept in the progress record, since `undo` has no kit."""

from collections.abc import Mapping
from typing import Literal

from pydantic import BaseModel, Field

from coordinator.core.errors import PermanentError
from coordinator.recover.kubeadm.addresses import as_address, host_of
from coordinator.recover.kubeadm.pods import API_SERVER, ETCD, StaticPod, manifest_path
from coordinator.recover.plan import https_url

ADMIN_KUBECONFIG = "/etc/kubernetes/admin.conf"
PKI = "/etc/kubernetes/pki"
KUBELET_KUBECONFIG = "/etc/kubernetes/kubelet.conf"
KUBECONFIGS = (
    ADMIN_KUBECONFIG,
    KUBELET_KUBECONFIG,
    *(f"/etc/kubernetes/{name}.conf" for name in ("super-admin", "controller-manager", "scheduler")),
)
_PROCESS_FLAGS = {ETCD: ("--data-dir", "--cert-file"), API_SERVER: ("--tls-cert-file", "--etcd-certfile")}


class Layout(BaseModel):
    """Where one set of manifests has its files and its listeners. Paths are the host's."""

    data_directory: str
    etcd_owner: tuple[int, int] = Field(description="The user and the group as which etcd runs.")
    client_url: str
    peer_url: str
    api_url: str
    etcd_ca: str
    client_certificate: tuple[str, str] = Field(description="The API server's for etcd, and its key.")
    peer_certificate: tuple[str, str]
    shares_etcd: bool = Field(description="Whether the API server also calls other hosts' etcd members.")
    process_flags: dict[str, dict[str, str]] = Field(
        description="By component, flags that tell its process from another of the same name."
    )


def layout_of(pods: Mapping[str, StaticPod]) -> Layout:
    """Read the layout from the four manifests. Raises `PermanentError` if etcd's lacks its URLs."""
    etcd, api = pods[ETCD], pods[API_SERVER]
    peer_url = etcd.flags.get("--initial-advertise-peer-urls", "").partition(",")[0]
    client_url = etcd.flags.get("--advertise-client-urls", "").partition(",")[0]
    if not (host_of(peer_url) and host_of(client_url)):
        raise PermanentError(
            f"{manifest_path(ETCD)} does not give etcd's URLs",
            "set --initial-advertise-peer-urls and --advertise-client-urls there, as kubeadm does",
        )
    port = api.flags.get("--secure-port", "")
    api_host = as_address(api.flags.get("--advertise-address", "")) or host_of(peer_url)
    local = {"", "localhost", "127.0.0.1", "::1", host_of(peer_url), host_of(client_url)}
    return Layout(
        data_directory=etcd.host_path("--data-dir", "/var/lib/etcd"),
        etcd_owner=etcd.owner,
        client_url=client_url,
        peer_url=peer_url,
        api_url=https_url(api_host, int(port) if port.isdecimal() else 6443),
        etcd_ca=etcd.host_path("--trusted-ca-file", f"{PKI}/etcd/ca.crt"),
        client_certificate=(
            api.host_path("--etcd-certfile", f"{PKI}/apiserver-etcd-client.crt"),
            api.host_path("--etcd-keyfile", f"{PKI}/apiserver-etcd-client.key"),
        ),
        peer_certificate=(
            etcd.host_path("--peer-cert-file", f"{PKI}/etcd/peer.crt"),
            etcd.host_path("--peer-key-file", f"{PKI}/etcd/peer.key"),
        ),
        shares_etcd=not {host_of(url) for url in api.flags.get("--etcd-servers", "").split(",")} <= local,
        process_flags={
            name: {flag: pod.flags.get(flag, "") for flag in _PROCESS_FLAGS.get(name, ("--kubeconfig",))}
            for name, pod in pods.items()
        },
    )


class Findings(BaseModel):
    """What `apply` found on the host before its first step, version 1."""

    version: Literal[1] = 1
    before: Layout | None = Field(description="None if the host had no control plane.")
    after: Layout
    had_data: bool
    ran: list[str] = Field(description="The components that had a process.")
    kubelet_active: bool
    kubelet_restarting: bool = Field(False, description="Whether systemd kept starting it, as it failed.")
    kubelet_enabled: bool
    host_name: str
    endpoint: str = Field(description="The URL of the API server in the old admin.conf.")
    new_endpoint: str
    left_out: dict[str, str] = Field(description="The peer URLs of old members that the plan lacks, by name.")
