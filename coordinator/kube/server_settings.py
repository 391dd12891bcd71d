"""The settings that a k3s or RKE2 server keeps in Kubernetes: its flags, and the S3 config Secret."""

import base64
import contextlib
import json
from collections.abc import Mapping

from coordinator.config.server.config_yaml import read_flags
from coordinator.config.server.s3 import CA_NAME, secret_values
from coordinator.config.server.settings import NodeArgs
from coordinator.config.server.unit import flags_in_variables
from coordinator.core import names
from coordinator.core.errors import PermanentError
from coordinator.kube.api import KubeApi

_NAMESPACE = "/api/v1/namespaces/kube-system"


async def read_node_args(api: KubeApi, kind: names.Distribution, node: str, member: str) -> NodeArgs | None:
    """Read the flags of a k3s or RKE2 server from its Node's `node-args` and `node-env` annotations.

    The Node is the one that runs the etcd member named `member`, or else the one named `node`. Returns None
    if no such Node is labelled as an etcd or control-plane node.
    """
    key = f"etcd.{kind}.cattle.io/node-name"
    for role in ("etcd", "control-plane"):  # A server that runs no etcd has only the second label.
        listed = await api.list("/api/v1/nodes", f"node-role.kubernetes.io/{role}=true")
        nodes = {item["metadata"]["name"]: item["metadata"].get("annotations") or {} for item in listed}
        node = next((name for name, notes in nodes.items() if member and notes.get(key) == member), node)
        if node in nodes:
            break
    else:
        return None
    try:
        arguments = json.loads(nodes[node].get(f"{kind}.io/node-args", "[]"))
    except ValueError:
        arguments = None
    if not (isinstance(arguments, list) and all(isinstance(item, str) for item in arguments)):
        raise PermanentError(f"the annotation {kind}.io/node-args of Node {node} is not a list of flags")
    flags = read_flags(arguments)
    with contextlib.suppress(ValueError):  # Few servers have a variable that counts here.
        if isinstance(variables := json.loads(nodes[node].get(f"{kind}.io/node-env", "{}")), dict):
            flags = flags_in_variables(kind, variables) | flags
    if key in nodes[node]:  # A server that runs embedded etcd ignores the flag.
        flags.pop("datastore-endpoint", None)
    return NodeArgs(node, flags)


async def read_s3_secret(api: KubeApi, name: str) -> dict[str, str]:
    """Read the S3 settings from k3s's S3 config Secret, with the CA from the ConfigMap that it names."""
    if (secret := await api.get(f"{_NAMESPACE}/secrets/{name}")) is None:
        raise PermanentError(f"there is no Secret {name} in kube-system", "create it")
    data, bundles = _decoded(secret.get("data") or {}), {}
    if ca_name := data.get(CA_NAME, "").strip():
        found = await api.get(f"{_NAMESPACE}/configmaps/{ca_name}") if names.is_subdomain(ca_name) else None
        if found is None:
            raise PermanentError(f"{CA_NAME} in Secret {name} names no ConfigMap in kube-system", "create it")
        bundles = {**(found.get("data") or {}), **_decoded(found.get("binaryData") or {})}
    return secret_values(data, (bundles[key] for key in sorted(bundles)))


async def s3_ca_configmap(api: KubeApi, name: str) -> str:
    """Return the CA ConfigMap that the S3 config Secret names. Empty if it names none or is unreadable."""
    try:
        secret = await api.get(f"{_NAMESPACE}/secrets/{name}") or {}
    except PermanentError:
        return ""
    return _decoded(secret.get("data") or {}).get(CA_NAME, "").strip()


def _decoded(data: Mapping[str, str]) -> dict[str, str]:
    return {key: base64.b64decode(value or "").decode("utf-8-sig", "replace") for key, value in data.items()}
