"""Finds a kubeadm host's certificates, in files and in kubeconfigs, and renews those that would not work."""

import base64
import posixpath
from collections.abc import Mapping
from datetime import datetime

import yaml

from coordinator.core.errors import PermanentError
from coordinator.host.kit import KitEntry
from coordinator.recover.kubeadm import addresses, certificates
from coordinator.recover.kubeadm.addresses import host_of
from coordinator.recover.kubeadm.host_files import HostFiles
from coordinator.recover.kubeadm.layout import KUBECONFIGS, KUBELET_KUBECONFIG, layout_of
from coordinator.recover.kubeadm.pods import API_SERVER, ETCD, StaticPod
from coordinator.recover.procedure import Job


def renew_certificates(
    job: Job, files: HostFiles, pods: Mapping[str, StaticPod], ca: str, moved: bool, now: datetime
) -> None:
    """Note new certificates in `files`, for those that expire and, if the host has `moved`, for its servers.

    `pods` have the new address already, and `ca` is the path of the cluster's CA. Blocking.
    """
    etcd, api = pods[ETCD], pods[API_SERVER]
    new = layout_of(pods)
    authorities = [
        certificates.Authority(path, files.read(path) or b"", files.read(path.removesuffix(".crt") + ".key"))
        for path in (ca, new.etcd_ca, api.host_path("--requestheader-client-ca-file", ca))
    ]

    def renewed(path: str, pem: bytes, url: str = "") -> bytes:
        address = addresses.as_address(host_of(url)) if moved else ""
        return certificates.renewed(path, pem, authorities, now, address)

    clients = ("--etcd-certfile", "--kubelet-client-certificate", "--proxy-client-cert-file")
    for path, url in (
        (api.host_path("--tls-cert-file"), new.api_url),
        (etcd.host_path("--cert-file"), new.client_url),
        (etcd.host_path("--peer-cert-file"), new.peer_url),
        (f"{posixpath.dirname(new.etcd_ca)}/healthcheck-client.crt", ""),
        *((api.host_path(flag), "") for flag in clients),
    ):
        if pem := files.read(path):
            files.write(path, renewed(path, pem, url))
    for path in KUBECONFIGS:
        text = files.read_text(path)
        user = _user_of(path, text) if text else {}
        if embedded := user.get("client-certificate-data"):
            if (pem := renewed(path, old := base64.b64decode(embedded))) != old:
                files.write_text(path, text.replace(embedded, base64.b64encode(pem).decode()))
        elif named := user.get("client-certificate"):
            named = posixpath.join(posixpath.dirname(path), named)
            pem = files.read(named) or b""
            # A host that was another cluster's may have a certificate of that one.
            if pem and (not files.kit_first or certificates.has_signed(authorities[0], pem)):
                files.write(named, renewed(named, pem))
            elif path == KUBELET_KUBECONFIG and user.get("client-key") == named:
                # The kubelet rotates this file, and insists that it is a link.
                dated = f"{posixpath.dirname(named)}/kubelet-client-{job.plan.id}.pem"
                files.write(dated, certificates.kubelet_client(job.host.node, authorities[0], now))
                files.edits[named] = KitEntry("link", 0o777, target=dated)


def _user_of(path: str, kubeconfig: str) -> dict[str, str]:
    try:
        user = {key: str(value) for key, value in yaml.safe_load(kubeconfig)["users"][0]["user"].items()}
        base64.b64decode(user.get("client-certificate-data", ""))
    except (yaml.YAMLError, LookupError, TypeError, AttributeError, ValueError):
        raise PermanentError(
            f"{path} is not a kubeconfig", "repair it, or move it away so that the kit's is used"
        ) from None
    return user
