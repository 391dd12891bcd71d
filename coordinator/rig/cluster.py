"""The whole rig: etcd, an API server on it, MinIO, and coordinators that use them."""

import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from coordinator.rig import binaries
from coordinator.rig.certificates import Authority
from coordinator.rig.controllers import ControllerManager, write_encryption_config
from coordinator.rig.etcd import LoopbackEtcd
from coordinator.rig.instance import Instance
from coordinator.rig.kube import ApiServer
from coordinator.rig.process import Started
from coordinator.rig.s3 import Minio

FOLDER = "cluster"


class Rig(Started):
    """An etcd cluster, an API server and MinIO, with the coordinator instances that use them.

    As a context manager it starts the servers, and at the end kills them and every instance.
    """

    def __init__(
        self,
        directory: Path,
        *,
        distribution: str = "k3s",
        s3_tls: bool = False,
        controllers: bool = False,
        **etcd_options: Any,
    ) -> None:
        """Describe the servers without starting them.

        `etcd_options` are the cluster's `size`, `tls` and `extra_args`. `controllers` adds the controller
        manager, ServiceAccount admission and Secrets encrypted at rest.
        """
        self.directory = directory
        self.distribution = distribution
        self.etcd = LoopbackEtcd(directory / "etcd", **etcd_options)
        self.subnet = self.etcd.subnet
        authority = Authority(directory / "kube" / "tls")
        self.kube = ApiServer(
            directory / "kube",
            authority.directory,
            self.subnet.host(100),
            self.subnet.port(),
            self.etcd.endpoints,
            self.etcd.client,
        )
        self.kube.issue_credentials(authority)
        self.controllers = ControllerManager(self.kube, self.subnet.port()) if controllers else None
        if controllers:
            self.kube.service_account_admission = True
            self.kube.encryption_config = write_encryption_config(authority.directory / "encryption.json")
        self.minio = Minio.on_loopback(directory / "minio", tls=s3_tls)
        self.kubectl = self.kube.kubectl
        self.etcdctl = self.etcd.etcdctl
        self.scratch = directory / "nodes"
        self.bucket = ""
        self.folder = FOLDER
        self.instances: list[Instance] = []

    def start(self) -> Self:
        self.heal()
        self.kube.create_nodes(self.etcd.members, self.distribution)
        self.bucket = self.minio.create_bucket()
        return self

    def heal(self) -> None:
        """Bring up every server, whether new, dead or frozen."""
        self.etcd.start(wait=False)
        for server in (self.kube, self.minio):
            server.thaw()
            server.start(wait=False)
        for started in (*self.etcd.members, self.minio, self.kube):
            started.wait_ready()
        if self.controllers:
            self.controllers.heal()

    def reset(self, scratch: Path) -> None:
        """Prepare for the next test: kill the instances, heal the servers and empty the catalog.

        The rig gets a new bucket, and new node directories below `scratch`.
        """
        self.kill_instances()
        self.heal()
        self.kube.wipe_catalog()
        self.kube.wipe_events()
        self.etcd.shrink()
        self.bucket = self.minio.create_bucket()
        self.scratch = scratch

    def kill_instances(self) -> None:
        while self.instances:
            self.instances.pop().kill()

    def close(self) -> None:
        self.kill_instances()
        if self.controllers:
            self.controllers.kill()
        self.kube.kill()
        self.minio.close()
        self.etcd.close()

    def snapshot_dir(self, node: str = "n1") -> Path:
        return self.scratch / node / "snapshots"

    def settings(
        self,
        node: str = "n1",
        extra: Mapping[str, Any] | None = None,
        *,
        s3: bool = True,
        kube: bool = True,
        **overrides: Any,
    ) -> dict[str, Any]:
        """Return the settings for a coordinator on `node` that uses this rig, with the schedules off.

        They are keyed as in a settings file, like "state-dir". `s3=False` leaves out MinIO, and `kube=False`
        the API server. To add or replace settings, give them in `extra`, keyed the same way, or as keywords
        like `state_dir=`. A value of None removes a setting.
        """
        settings: dict[str, Any] = {
            **self.etcd.settings(),
            **(self.minio.settings(self.bucket, self.folder) if s3 else {}),
            **({"kubeconfig": str(self.kube.kubeconfig)} if kube else {"catalog": "off"}),
            "cluster-config": "off",
            "distribution": self.distribution,
            "node-name": node,
            "etcd-snapshot-dir": str(self.snapshot_dir(node)),
            "state-dir": str(self.scratch / node / "state"),
            "etcd-snapshot-schedule-cron": "off",
            "drill-schedule-cron": "off",
            "etcd-binary": str(binaries.find("etcd")),
            "api-listen": f"{self.subnet.host(101)}:{self.subnet.port()}",
            **(extra or {}),
            **{name.replace("_", "-"): value for name, value in overrides.items()},
        }
        return {name: value for name, value in settings.items() if value is not None}

    def instance(self, node: str = "n1", extra: Mapping[str, Any] | None = None, **options: Any) -> Instance:
        """Return a coordinator that is not yet started: call `start` or `run` on it.

        The arguments are those of `Rig.settings`.
        """
        directory = self.scratch / node / f"instance-{len(self.instances)}"
        self.instances.append(Instance(directory, self.settings(node, extra, **options)))
        return self.instances[-1]

    def node_instances(self, **options: Any) -> list[Instance]:
        """Return a coordinator with scope node for each member, at the address that its peers call.

        They are not yet started.
        """
        port = self.subnet.port()
        shared = {"scope": "node", "api_token": secrets.token_hex(16), **options}
        return [
            self.instance(member.node, api_listen=f"{member.host}:{port}", **shared)
            for member in self.etcd.members
        ]

    def serve(self, node: str = "n1", extra: Mapping[str, Any] | None = None, **options: Any) -> Instance:
        """Start a coordinator, and return it once it is ready. The arguments are those of `Rig.settings`."""
        return self.instance(node, extra, **options).start()
