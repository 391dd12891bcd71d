"""Helm, and a fake kubelet that runs the chart's pod as a process."""

import base64
import ipaddress
import json
import re
import secrets
import ssl
from pathlib import Path, PurePath

import yaml

from coordinator.api.client import SHARED_NAME
from coordinator.config.values import split_address
from coordinator.rig import binaries, network
from coordinator.rig.instance import COORDINATOR
from coordinator.rig.process import Server, run

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy" / "helm" / "etcd-snapshot-coordinator"
NAME = "coordinator"


def helm(*args, values, kubeconfig="/dev/null", check=True):
    command = [binaries.find("helm"), *args, "--values=-", f"--kubeconfig={kubeconfig}"]
    return run(command, input=json.dumps(values), check=check)


def render(namespace="backup", **values):
    text = helm("template", NAME, CHART, f"--namespace={namespace}", values=values).stdout
    return list(filter(None, yaml.safe_load_all(text)))


def mounts(**values):
    """Return the source of each of the pod's mounts that shows or hides a part of the node, by path."""
    (pod,) = [o["spec"]["template"]["spec"] for o in render(**values) if o["kind"] == "DaemonSet"]
    volumes, found = {volume["name"]: volume for volume in pod["volumes"]}, {}
    for mount in pod["containers"][0]["volumeMounts"]:
        path, source = mount["mountPath"], volumes.pop(mount["name"])
        assert not [earlier for earlier in found if PurePath(earlier).is_relative_to(path)]
        if "hostPath" in source:
            assert source["hostPath"]["path"] == path
            found[path] = source["hostPath"]["type"] + ("" if mount["readOnly"] else ", writable")
        elif "emptyDir" in source and path != "/tmp":
            found[path] = "hidden"
    assert volumes == {}
    return found


class Release:
    """The chart as a Helm release on the rig's API server."""

    def __init__(self, rig):
        self.rig, self.kube = rig, rig.kube
        self.namespace = f"backup-{secrets.token_hex(3)}"
        self.kube.call("POST", "/api/v1/namespaces", {"metadata": {"name": self.namespace}})

    def install(self, **values):
        """Install the chart, or upgrade it if it is installed."""
        args = ("upgrade", "--install", NAME, CHART, f"--namespace={self.namespace}")
        helm(*args, values=values, kubeconfig=self.kube.kubeconfig)

    def get(self, kind, name=NAME):
        group = "apis/apps" if kind in ("daemonsets", "deployments") else "api"
        return self.kube.call("GET", f"/{group}/v1/namespaces/{self.namespace}/{kind}/{name}")

    def secret(self, name):
        return {
            key: base64.b64decode(text).decode() for key, text in self.get("secrets", name)["data"].items()
        }

    def create_secret(self, name, data):
        body = {"metadata": {"name": name}, "stringData": data}
        self.kube.call("POST", f"/api/v1/namespaces/{self.namespace}/secrets", body)

    def account_token(self, account):
        path = f"/api/v1/namespaces/{self.namespace}/serviceaccounts/{account}/token"
        return self.kube.call("POST", path, {"spec": {}})["status"]["token"]


class Pod(Server):
    """The installed pod on a member's node.

    Its file system is the directory `root`, which holds the mounts and nothing else; `host_files` are the
    node's. The account's token comes in a kubeconfig.
    """

    def __init__(self, release, member, host_files):
        self.root = release.rig.scratch / member.node
        super().__init__(f"pod on {member.node}", self.root.with_suffix(".log"))
        self.release, self.member, self.host_files = release, member, host_files
        release.rig.instances.append(self)
        self.schedule()

    def schedule(self):
        """Set the pod up from the release as it is now."""
        release = self.release
        spec = (release.get("daemonsets") or release.get("deployments"))["spec"]["template"]["spec"]
        (self.container,) = spec["containers"]
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        self.read_only, self.writable = {}, []
        for mount in self.container["volumeMounts"]:
            target = self.inside(mount["mountPath"])
            files = {target / name: text for name, text in self._files(volumes[mount["name"]]).items()}
            for path, text in files.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text)
            self.read_only |= files
            if not mount.get("readOnly"):
                target.mkdir(parents=True, exist_ok=True)
                self.writable.append(target)

        fields = {"spec.nodeName": self.member.node, "status.hostIP": self.member.host}
        self.env = {"COORDINATOR_CLUSTER_CONFIG": ""}  # Or the rig would turn it off.
        for variable in self.container["env"]:
            value = variable.get("value") or fields[variable["valueFrom"]["fieldRef"]["fieldPath"]]
            value = re.sub(r"\$\((\w+)\)", lambda match: self.env[match[1]], value)
            self.env[variable["name"]] = self._rooted(value)
        kubeconfig = release.kube.write_kubeconfig(
            self.root.with_suffix(".kubeconfig"), token=release.account_token(spec["serviceAccountName"])
        )
        self.env |= {"COORDINATOR_KUBECONFIG": str(kubeconfig), "TMPDIR": str(self.inside("/tmp"))}
        self.env["PATH"] = f"{binaries.find('etcd').parent}:/usr/bin:/bin"
        self.host, self.port = split_address(self.env["COORDINATOR_API_LISTEN"])
        assert ipaddress.ip_address(self.host).is_loopback

    def _files(self, volume):
        if "configMap" in volume:
            data = self.release.get("configmaps", volume["configMap"]["name"])["data"]
            return {
                name: yaml.safe_dump(
                    {key: self._rooted(value) for key, value in yaml.safe_load(text).items()}
                )
                for name, text in data.items()
            }
        if "projected" in volume:
            sources = [source["secret"] for source in volume["projected"]["sources"]]
            return {i["path"]: self.release.secret(s["name"])[i["key"]] for s in sources for i in s["items"]}
        if "hostPath" in volume:
            path = volume["hostPath"]["path"]
            found = {
                Path(name).relative_to(path): text
                for name, text in self.host_files.items()
                if Path(name).is_relative_to(path)
            }
            assert found or volume["hostPath"]["type"] == "DirectoryOrCreate", f"the node has no {path}"
            return found
        return {}

    def inside(self, path):
        return self.root / path.lstrip("/")

    def _rooted(self, value):
        return str(self.inside(value)) if isinstance(value, str) and value.startswith("/") else value

    def assert_wrote_only_to_writable_mounts(self):
        outside = [p for p in self.root.rglob("*") if not any(map(p.is_relative_to, self.writable))]
        files = [path for path in (*outside, *self.read_only) if path.is_file()]  # Mounts can be nested.
        assert {path: path.read_text() for path in files} == self.read_only
        mounted = [*self.read_only, *self.writable]
        assert [path for path in outside if not any(mount.is_relative_to(path) for mount in mounted)] == []

    def command(self):
        return [*COORDINATOR, *self.container["args"]]

    def exec(self, *args):
        return run([*COORDINATOR, *args], env=self.env, check=False)

    def request(self, method, path, token=""):
        tls = ssl.create_default_context(cadata=self.release.secret(f"{NAME}-tls")["ca.crt"])
        wrap = tls.wrap_socket
        tls.wrap_socket = lambda sock, server_hostname: wrap(sock, server_hostname=SHARED_NAME)
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return network.request(
            method, f"https://{self.host}:{self.port}{path}", headers=headers, tls=tls, timeout=120
        )

    def ready(self):
        probes = [self.container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "liveness", "readiness")]
        ports = {port["name"]: port["containerPort"] for port in self.container["ports"]}
        assert {(probe["scheme"], ports[probe["port"]]) for probe in probes} == {("HTTPS", self.port)}
        try:
            return all(self.request("GET", probe["path"]).status == 200 for probe in probes)
        except ConnectionError:
            return False
