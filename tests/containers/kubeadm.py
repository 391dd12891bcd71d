"""A cluster of three control-plane nodes, made by kubeadm, with a workstation that runs MinIO beside it.

Its Secrets are encrypted at rest. It has no kube-proxy and no cluster DNS. Its network has no route out.
"""

import base64
import ipaddress
import json
import secrets

import yaml

from coordinator.rig.process import Started
from tests.containers.hosts import Container, Host, on_each
from tests.support import wait_until

NODES = ("cp1", "cp2", "cp3")
REGISTRY = "images.invalid"
ETCD_TAG = "3.6.5-0"  # kubeadm picks etcd's flags by the tag.
PAUSE = f"{REGISTRY}/pause:test"
BUCKET = "backups"
ENCRYPTION = "/etc/kubernetes/enc"
API_SERVER = {
    "extraArgs": [{"name": "encryption-provider-config", "value": f"{ENCRYPTION}/enc.yaml"}],
    "extraVolumes": [{"name": "enc", "hostPath": ENCRYPTION, "mountPath": ENCRYPTION, "readOnly": True}],
}
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "cgroupDriver": "cgroupfs",
    "failSwapOn": False,
    "imageGCHighThresholdPercent": 100,  # No image could be pulled again.
    "evictionHard": {"nodefs.available": "0%", "imagefs.available": "0%"},
}
# Gives a node its own copy of containerd's databases, and links to the layers. An import takes far longer.
LINK_IMAGES = """
cd /images
mkdir -p /var/lib/containerd
tar -c --exclude='*/snapshots/*' --exclude='*/sha256/*' . | tar -x -C /var/lib/containerd
for layers in *.overlayfs/snapshots *.content/blobs/sha256; do
    ln -s -t "/var/lib/containerd/$layers" "/images/$layers"/*
done
systemctl start containerd
"""


def document(kind, **fields):
    return {"apiVersion": "kubeadm.k8s.io/v1beta4", "kind": kind, **fields}


class KubeadmCluster(Started):
    """The three nodes and the workstation, as containers."""

    def __init__(self, images, pod_images):
        """`pod_images` gives the engine's image for each name under which pods may ask for one."""
        self.docker, self.images, self.pod_images = images.docker, images, pod_images
        self.network = f"{self.docker.prefix}-cluster"
        self.access_key, self.secret_key = secrets.token_hex(8), secrets.token_hex(16)
        self.join_token = f"{secrets.token_hex(3)}.{secrets.token_hex(8)}"
        self.at_rest_key = base64.b64encode(secrets.token_bytes(32)).decode()
        self.workstation = Container(self.docker, "workstation")
        self.nodes, self.addresses = [], {}

    def start(self):
        self._create_network()
        self._start_workstation()
        self._unpack_images()
        self.add_empty_hosts({name: self.address(number) for number, name in enumerate(NODES, 11)})
        self._run_kubeadm()
        self.kubectl("wait --for=condition=Ready nodes --all --timeout=240s")
        return self

    def close(self):
        self.destroy(*self.nodes)
        self.workstation.remove()

    def address(self, number):
        return str(self.subnet[number])

    def add_empty_hosts(self, addresses):
        """Boot a host for each name and address, with the pods' images but no part of a cluster."""

        def boot(name):
            # In place of a load balancer, one name leads to every node that runs.
            network = (
                f"--network={self.network}",
                f"--ip={addresses[name]}",
                "--network-alias=control-plane",
            )
            image = self.images.hosts["node"]
            host = Host(self.docker, image, name, *network, f"--volume={self.network}:/images:ro")
            self.nodes.append(host)
            host.start().sh(LINK_IMAGES)
            return host

        self.addresses |= addresses
        hosts = on_each(addresses, boot)
        self.nodes.sort(key=lambda node: node.name)
        return hosts

    def destroy(self, *nodes):
        """Remove the nodes and their disks, with no shutdown."""
        if nodes:
            self.docker("rm", "--force", "--volumes", *(node.container for node in nodes))
        self.nodes = [node for node in self.nodes if node not in nodes]
        self.addresses = {node.name: self.addresses[node.name] for node in self.nodes}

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
        return set(self.workstation.sh(f"ls /data/{BUCKET}/{folder}").split())

    def _create_network(self):
        # Only a network with a named subnet allows fixed addresses. The engine picks one that is free.
        self.docker("network", "create", "--internal", self.network)
        subnet = self.docker("network", "inspect", "--format={{(index .IPAM.Config 0).Subnet}}", self.network)
        self.docker("network", "rm", self.network)
        self.docker("network", "create", "--internal", f"--subnet={subnet}", self.network)
        self.subnet = ipaddress.ip_network(subnet)

    def _start_workstation(self):
        self.docker(
            *("run", "--detach", "--init", f"--name={self.workstation.container}"),
            *(f"--network={self.network}", "--network-alias=s3"),
            *("--env=MINIO_ROOT_USER", "--env=MINIO_ROOT_PASSWORD", "--env=MINIO_UPDATE=off"),
            *("--volume=/data", self.images.hosts["workstation"]),
            *("sh", "-c", f"mkdir /data/{BUCKET} && exec minio server /data"),
            env={"MINIO_ROOT_USER": self.access_key, "MINIO_ROOT_PASSWORD": self.secret_key},
        )

    def _unpack_images(self):
        """Fill one containerd's store with the pods' images, on the volume that all nodes read."""
        stages = self.images.hosts
        host = Host(
            self.docker, stages["node"], "images", "--network=none", f"--volume={self.network}:/images"
        )
        host.start()
        self.version = host.sh("kubeadm version --output=short").partition("-")[0].partition("+")[0]
        names = {
            f"{REGISTRY}/kube-{part}:{self.version}"
            for part in ("apiserver", "controller-manager", "scheduler")
        }
        sources = dict.fromkeys([*names, f"{REGISTRY}/etcd:{ETCD_TAG}"], stages["control-plane"])
        sources |= {PAUSE: stages["pause"], **self.pod_images}
        archive = self.images.directory / "images.tar"
        self.docker("save", "--output", archive, *set(sources.values()))
        host.copy_in(archive, "/var/")
        archive.unlink()
        script = ["mkdir -p /var/lib/containerd", "mount --bind /images /var/lib/containerd"]
        script += ["systemctl start containerd", "ctr -n k8s.io images import /var/images.tar"]
        script += [
            f"ctr -n k8s.io images tag docker.io/library/{old}:latest {new}" for new, old in sources.items()
        ]
        host.sh("\n".join([*script, "systemctl stop containerd"]))
        host.remove()

    def _encryption_configuration(self):
        provider = {"aescbc": {"keys": [{"name": "key1", "secret": self.at_rest_key}]}}
        return {
            "apiVersion": "apiserver.config.k8s.io/v1",
            "kind": "EncryptionConfiguration",
            "resources": [{"resources": ["secrets"], "providers": [provider, {"identity": {}}]}],
        }

    def _run_kubeadm(self):
        token, certificate_key = self.join_token, secrets.token_hex(32)

        def own(node):
            address = self.addresses[node.name]
            flags = [{"name": "node-ip", "value": address}, {"name": "oom-score-adj", "value": "0"}]
            return {"kubeletExtraArgs": flags}, {"localAPIEndpoint": {"advertiseAddress": address}}

        def kubeadm(node, command, *documents):
            node.write(f"{ENCRYPTION}/enc.yaml", yaml.safe_dump(self._encryption_configuration()))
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
                apiServer=API_SERVER,
                etcd={"local": {"imageTag": ETCD_TAG}},
            ),
            KUBELET,
        )
        self.workstation.write("kubeconfig", first.sh("cat /etc/kubernetes/admin.conf"))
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
