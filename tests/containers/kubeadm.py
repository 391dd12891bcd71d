"""A cluster of three control-plane nodes, made by kubeadm, with a MinIO beside it.

It has no kube-proxy and no cluster DNS. Its network has no route out.
"""

import ipaddress
import json
import secrets
from concurrent.futures import ThreadPoolExecutor

import yaml

from coordinator.rig.process import Started
from tests.containers.hosts import Host
from tests.support import wait_until

NODES = ("cp1", "cp2", "cp3")
REGISTRY = "images.invalid"
ETCD_TAG = "3.6.5-0"  # kubeadm picks etcd's flags by the tag.
BUCKET = "backups"
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "cgroupDriver": "cgroupfs",
    "failSwapOn": False,
    "imageGCHighThresholdPercent": 100,  # No image could be pulled again.
    "evictionHard": {"nodefs.available": "0%", "imagefs.available": "0%"},
}


def document(kind, **fields):
    return {"apiVersion": "kubeadm.k8s.io/v1beta4", "kind": kind, **fields}


class KubeadmCluster(Started):
    """The three nodes and MinIO, as containers."""

    def __init__(self, images, pod_images):
        """`pod_images` gives the engine's image for each name under which pods may ask for one."""
        self.docker, self.images, self.pod_images = images.docker, images, pod_images
        self.network = f"{self.docker.prefix}-cluster"
        self.access_key, self.secret_key = secrets.token_hex(8), secrets.token_hex(16)
        self.nodes, self.addresses = [], {}

    def start(self):
        self._create_hosts()
        self._load_images()
        self._run_kubeadm()
        self.kubectl("wait --for=condition=Ready nodes --all --timeout=240s")
        return self

    def close(self):
        for node in self.nodes:
            node.remove()
        self.docker.run("rm", "--force", "--volumes", f"{self.network}-s3", check=False)

    def kubectl(self, line):
        return self.nodes[0].sh(f"kubectl --namespace=kube-system {line}")

    def get(self, what):
        return json.loads(self.kubectl(f"get {what} --output=json"))

    def wait_for_api(self):
        """Wait until the first node's API server is ready, which needs etcd to have a leader."""
        line = "kubectl get --raw=/readyz --request-timeout=5s"
        wait_until(lambda: self.nodes[0].run(line).returncode == 0, "the API server", timeout=180, interval=1)

    def keys(self, folder):
        """The names in a folder of the bucket, read from MinIO's disk."""
        return set(self.docker("exec", f"{self.network}-s3", "ls", f"/data/{BUCKET}/{folder}").split())

    def _create_hosts(self):
        image = self.images.hosts["node"]
        # Only a network with a named subnet allows fixed addresses. The engine picks one that is free.
        self.docker("network", "create", "--internal", self.network)
        subnet = self.docker("network", "inspect", "--format={{(index .IPAM.Config 0).Subnet}}", self.network)
        self.docker("network", "rm", self.network)
        self.docker("network", "create", "--internal", f"--subnet={subnet}", self.network)
        for number, name in enumerate(NODES, 11):
            self.addresses[name] = str(ipaddress.ip_network(subnet)[number])
            # In place of a load balancer, one name leads to every node that runs.
            options = (
                f"--network={self.network}",
                f"--ip={self.addresses[name]}",
                "--network-alias=control-plane",
            )
            self.nodes.append(Host(self.docker, image, name, *options, f"--volume={self.network}:/images"))
        self.docker(
            *(
                "run",
                "--detach",
                f"--name={self.network}-s3",
                f"--network={self.network}",
                "--network-alias=s3",
            ),
            *(
                "--env=MINIO_ROOT_USER",
                "--env=MINIO_ROOT_PASSWORD",
                "--env=MINIO_UPDATE=off",
                "--volume=/data",
            ),
            *("--entrypoint=sh", image, "-c", f"mkdir /data/{BUCKET} && exec minio server /data"),
            env={"MINIO_ROOT_USER": self.access_key, "MINIO_ROOT_PASSWORD": self.secret_key},
        )

    def _load_images(self):
        first, stages = self.nodes[0].start(), self.images.hosts
        self.version = first.sh("kubeadm version --output=short").partition("-")[0].partition("+")[0]
        names = {
            f"{REGISTRY}/kube-{part}:{self.version}"
            for part in ("apiserver", "controller-manager", "scheduler")
        }
        sources = dict.fromkeys([*names, f"{REGISTRY}/etcd:{ETCD_TAG}"], stages["control-plane"])
        sources |= {f"{REGISTRY}/pause:test": stages["pause"], **self.pod_images}
        archive = self.images.directory / "images.tar"
        self.docker("save", "--output", archive, *set(sources.values()))
        first.copy_in(archive, "/images/")
        archive.unlink()
        script = ["systemctl start containerd", "ctr -n k8s.io images import /images/images.tar"]
        script += [
            f"ctr -n k8s.io images tag docker.io/library/{old}:latest {new}" for new, old in sources.items()
        ]
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda node: node.start().sh("\n".join(script)), self.nodes))

    def _run_kubeadm(self):
        token, certificate_key = f"{secrets.token_hex(3)}.{secrets.token_hex(8)}", secrets.token_hex(32)

        def own(node):
            address = self.addresses[node.name]
            flags = [{"name": "node-ip", "value": address}, {"name": "oom-score-adj", "value": "0"}]
            return {"kubeletExtraArgs": flags}, {"localAPIEndpoint": {"advertiseAddress": address}}

        def kubeadm(node, command, *documents):
            node.write("kubeadm.yaml", yaml.safe_dump_all(documents))
            node.sh(f"systemctl enable kubelet && kubeadm {command} --config=kubeadm.yaml")

        first, *others = self.nodes
        registration, endpoint = own(first)
        kubeadm(
            first,
            "init --upload-certs --skip-phases=preflight,addon",
            document(
                "InitConfiguration",
                nodeRegistration=registration,
                bootstrapTokens=[{"token": token}],
                certificateKey=certificate_key,
                **endpoint,
            ),
            document(
                "ClusterConfiguration",
                kubernetesVersion=self.version,
                imageRepository=REGISTRY,
                controlPlaneEndpoint="control-plane:6443",
                etcd={"local": {"imageTag": ETCD_TAG}},
            ),
            KUBELET,
        )
        # An API server that is starting denies every request for a second or two. A load balancer would wait
        # until it is ready, but the name that stands in for one does not. So kubectl asks its own node's.
        self.kubectl(f"config set-cluster kubernetes --server=https://{self.addresses[first.name]}:6443")
        discovery = {
            "token": token,
            "apiServerEndpoint": "control-plane:6443",
            "unsafeSkipCAVerification": True,
        }
        for node in others:
            registration, endpoint = own(node)
            kubeadm(
                node,
                "join --skip-phases=preflight",
                document(
                    "JoinConfiguration",
                    nodeRegistration=registration,
                    discovery={"bootstrapToken": discovery},
                    controlPlane={"certificateKey": certificate_key, **endpoint},
                ),
            )
        wait_until(lambda: len(self.get("nodes")["items"]) == len(NODES), "every Node", interval=1)
