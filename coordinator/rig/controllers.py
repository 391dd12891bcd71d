"""A kube-controller-manager, and the API server's settings that a cluster with controllers has."""

import base64
import json
import secrets
import ssl
from pathlib import Path

from coordinator.rig import binaries, network
from coordinator.rig.certificates import write_private
from coordinator.rig.kube import ApiServer
from coordinator.rig.process import Command, Server


class ControllerManager(Server):
    """A kube-controller-manager that runs the default controllers as the admin.

    No scheduler or kubelet runs, so Pods stay pending.
    """

    def __init__(self, kube: ApiServer, port: int) -> None:
        super().__init__("kube-controller-manager", kube.directory / "kube-controller-manager.log")
        self.kube = kube
        self.port = port

    def command(self) -> Command:
        kube = self.kube
        return [
            binaries.find("kube-controller-manager"),
            f"--kubeconfig={kube.kubeconfig}",
            f"--bind-address={kube.host}",
            f"--secure-port={self.port}",
            f"--tls-cert-file={kube.identity.cert}",
            f"--tls-private-key-file={kube.identity.key}",
            f"--root-ca-file={kube.identity.ca}",
            f"--service-account-private-key-file={kube.signing_key}",
            f"--flex-volume-plugin-dir={kube.directory / 'volume-plugins'}",  # It would create one in /usr.
            "--leader-elect=false",
            "--kube-api-qps=200",  # At the default of 20, emptying a namespace takes several seconds more.
            "--kube-api-burst=400",
        ]

    def ready(self) -> bool:
        """Return whether it has made the default ServiceAccount, without which no Pod is admitted."""
        tls = ssl.create_default_context(cafile=self.kube.identity.ca)
        return network.answers(f"https://{self.kube.host}:{self.port}/healthz", tls) and bool(
            self.kube.call("GET", "/api/v1/namespaces/default/serviceaccounts/default")
        )


def write_encryption_config(path: Path) -> Path:
    """Write the configuration of `k3s server --secrets-encryption`, with a new key."""
    key = {"name": "aescbckey", "secret": base64.b64encode(secrets.token_bytes(32)).decode()}
    config = {
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "EncryptionConfiguration",
        "resources": [
            {"resources": ["secrets"], "providers": [{"aescbc": {"keys": [key]}}, {"identity": {}}]}
        ],
    }
    return write_private(path, json.dumps(config))
