"""Reads the cluster's UID, version, etcd nodes and extra snapshot metadata, and remembers them."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace

import structlog

from coordinator.core.errors import CoordinatorError, describe
from coordinator.core.names import Distribution
from coordinator.kube.api import KubeApi
from coordinator.kube.documents import CONFIGMAPS

log = structlog.get_logger()

FACTS_TIMEOUT_SECONDS = 3.0
_KUBEADM_ANNOTATION = "kubeadm.alpha.kubernetes.io/cri-socket"


@dataclass(frozen=True)
class Facts:
    """The cluster's UID, its etcd nodes and its extra snapshot metadata, as read from the API server."""

    uid: str = ""  # Of the kube-system namespace.
    extra_metadata: Mapping[str, str] = field(default_factory=dict)  # Goes into each copy's sidecar.
    node_by_member: Mapping[str, str] = field(default_factory=dict)  # By the etcd member's name.
    etcd_nodes: frozenset[str] | None = None  # None until they could be listed.
    uid_is_current: bool = False  # Whether the API server gave the UID when it was last asked.
    server_version: str = ""  # The API server's, such as v1.31.4+k3s1.
    node_versions: frozenset[str] = frozenset()  # Those of the etcd nodes' kubelets.
    kubeadm_nodes: bool = False  # Whether kubeadm has left its annotation on an etcd node.
    # The node-args annotation of each etcd node that has one, as JSON. It may hold secrets.
    node_arguments: Mapping[str, str] = field(default_factory=dict, repr=False)


class ClusterFacts:
    """Reads the `Facts`, and keeps the last ones in `known`, so that saves go on without the API server."""

    def __init__(self, api: KubeApi, distribution: Distribution) -> None:
        self.known = Facts()
        self._api = api
        self._distribution = distribution

    async def current(self) -> Facts:
        """Read the facts again, and keep the old value of any that fails. Never raises or waits long."""

        async def learn(read: Callable[[], Awaitable[object]]) -> None:
            try:
                async with asyncio.timeout(FACTS_TIMEOUT_SECONDS):
                    await read()
            except (CoordinatorError, TimeoutError) as error:
                problems.append(describe(error))

        problems: list[str] = []
        reads = (self._read_uid, self._read_extra_metadata, self.etcd_nodes, self._read_version)
        await asyncio.gather(*map(learn, reads))
        if problems:
            log.warning("going on with what was last known about the cluster", error=problems[0])
        return self.known

    async def etcd_nodes(self) -> frozenset[str]:
        """List the nodes that run etcd, and remember them. Raises if the API server does not answer."""
        nodes = await self._api.list("/api/v1/nodes", "node-role.kubernetes.io/etcd=true")
        # kubeadm has no etcd role; its members run on the control-plane nodes.
        nodes = nodes or await self._api.list("/api/v1/nodes", "node-role.kubernetes.io/control-plane")
        annotation = f"etcd.{self._distribution}.cattle.io/node-name"
        notes = {node["metadata"]["name"]: node["metadata"].get("annotations", {}) for node in nodes}
        members = {node: own.get(annotation) for node, own in notes.items()}
        arguments = f"{self._distribution}.io/node-args"
        by_member = {member: node for node, member in members.items() if member}
        versions = (node.get("status", {}).get("nodeInfo", {}).get("kubeletVersion") for node in nodes)
        self.known = replace(
            self.known,
            node_by_member=by_member,
            etcd_nodes=frozenset(members),
            node_versions=frozenset(filter(None, versions)),
            kubeadm_nodes=any(_KUBEADM_ANNOTATION in own for own in notes.values()),
            node_arguments={node: own[arguments] for node, own in notes.items() if arguments in own},
        )
        return frozenset(members)

    async def revision(self) -> int:
        """Return a revision that the API server's datastore has reached, or 0 if it does not tell in time."""
        with contextlib.suppress(CoordinatorError, TimeoutError, KeyError, ValueError):
            async with asyncio.timeout(FACTS_TIMEOUT_SECONDS):
                page = await self._api.request("GET", "/api/v1/nodes", query={"limit": "1"})
            return int(page["metadata"]["resourceVersion"])
        return 0

    async def _read_version(self) -> None:
        # By default everybody may read it. Where that was changed, the Nodes give the version.
        with contextlib.suppress(CoordinatorError):
            answer = await self._api.request("GET", "/version", expected_key="gitVersion")
            self.known = replace(self.known, server_version=str(answer["gitVersion"]))

    async def _read_uid(self) -> None:
        namespace = None
        try:
            namespace = await self._api.get("/api/v1/namespaces/kube-system")
        finally:
            uid = namespace["metadata"]["uid"] if namespace else self.known.uid
            self.known = replace(self.known, uid=uid, uid_is_current=bool(namespace))

    async def _read_extra_metadata(self) -> None:
        configmap = await self._api.get(f"{CONFIGMAPS}/{self._distribution}-etcd-snapshot-extra-metadata")
        self.known = replace(self.known, extra_metadata=(configmap or {}).get("data") or {})
