"""The API requests for the objects that make up the catalog: ETCDSnapshotFiles, the ConfigMap and Events."""

import asyncio
import contextlib
import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

import structlog

from coordinator.catalog import crd
from coordinator.catalog.config_map_entries import Patch
from coordinator.catalog.snapshot_file import API_VERSION, KIND, Record
from coordinator.core.errors import NotFoundError, TransientError
from coordinator.core.names import Distribution
from coordinator.core.times import format_time, now
from coordinator.kube.api import JSON, MERGE_PATCH, KubeApi
from coordinator.kube.documents import CONFIGMAPS, Document
from coordinator.kube.errors import ConflictError

log = structlog.get_logger()
T = TypeVar("T")

RECORDS = f"/apis/{API_VERSION}/{crd.PLURAL}"
EVENTS = "/api/v1/namespaces/default/events"  # Where Events about cluster-scoped objects must go.
DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


@dataclass(frozen=True)
class Event:
    """A Kubernetes Event about a record. `record_uid` is empty if the sender does not know it.

    A copy in a destination, or of SQLite, has no record. Its Event has `kind` "Node", and the node's name as
    name and UID, which is how `kubectl describe node` looks Events up.
    """

    record_name: str
    record_uid: str
    reason: str
    message: str
    warning: bool = False
    kind: str = KIND

    @property
    def name(self) -> str:
        """The Event's name, made from its content so that a retry cannot create it twice."""
        digest = hashlib.sha256(repr(self).encode(errors="replace")).hexdigest()[:16]
        return f"{self.record_name[:200].rstrip('.-')}.{digest}"


class CatalogApi:
    """Reads and writes records, the snapshot ConfigMap and Events. It installs the CRD if that is missing."""

    def __init__(self, api: KubeApi, distribution: Distribution, node: str) -> None:
        self.distribution = distribution
        self.configmap_name = f"{distribution}-etcd-snapshots"
        self._api = api
        self.node = node

    async def list_records(self) -> list[Record]:
        return [Record(item) for item in await self._with_definition(lambda: self._api.list(RECORDS))]

    async def get_record(self, name: str) -> Record | None:
        document = await self._api.get(f"{RECORDS}/{name}")
        return Record(document) if document else None

    async def create_record(self, record: Record) -> Record:
        return Record(
            await self._with_definition(lambda: self._api.request("POST", RECORDS, record.document))
        )

    async def replace_record(self, record: Record) -> Record:
        """Replace a record. Raises `ConflictError` if it has changed or gone since it was read."""
        return Record(await self._update("PUT", f"{RECORDS}/{record.name}", record.document, JSON))

    async def delete_record(self, record: Record) -> bool:
        """Delete a record, and return whether it still existed. Raises `ConflictError` if it has changed."""
        unchanged = {key: record.meta[key] for key in ("uid", "resourceVersion")}
        try:
            await self._api.request("DELETE", f"{RECORDS}/{record.name}", {"preconditions": unchanged})
        except NotFoundError:
            return False
        return True

    async def read_configmap(self) -> Document:
        """Return the snapshot ConfigMap, or an empty document if there is none."""
        return await self._api.get(f"{CONFIGMAPS}/{self.configmap_name}") or {}

    async def patch_configmap(self, configmap: Document, patch: Patch) -> None:
        """Apply a patch to the ConfigMap that was read, or create the ConfigMap if there was none.

        It is a merge patch of single keys, which cannot undo what others wrote meanwhile.
        """
        meta: Document = {"annotations": dict(patch.annotations)} if patch.annotations else {}
        if not configmap:
            body = {"metadata": meta | {"name": self.configmap_name}, "data": dict(patch.data)}
            await self._api.request("POST", CONFIGMAPS, body)
            return
        if patch.drops or patch.annotations:
            meta["resourceVersion"] = configmap["metadata"]["resourceVersion"]
        body = {"metadata": meta, "data": dict(patch.data)}
        await self._update("PATCH", f"{CONFIGMAPS}/{self.configmap_name}", body, MERGE_PATCH)

    async def emit(self, event: Event) -> None:
        """Create an Event, unless it exists already."""
        time, component = format_time(now()), "etcd-snapshot-coordinator"
        version = API_VERSION if event.kind == KIND else "v1"
        about = {
            "apiVersion": version,
            "kind": event.kind,
            "name": event.record_name,
            "uid": event.record_uid,
        }
        body = {
            "metadata": {"name": event.name},
            "involvedObject": about,
            "reason": event.reason,
            "message": event.message[:1000],
            "type": "Warning" if event.warning else "Normal",
            "source": {"component": component, "host": self.node},
            "reportingComponent": component,
            "reportingInstance": self.node,
            "firstTimestamp": time,
            "lastTimestamp": time,
            "count": 1,
        }
        with contextlib.suppress(ConflictError):
            await self._api.request("POST", EVENTS, body)

    async def _update(self, method: str, path: str, body: Document, content_type: str) -> Document:
        """Change an object that was read before. If it has gone since, that is a conflict too."""
        try:
            return await self._api.request(method, path, body, content_type=content_type)
        except NotFoundError as error:
            raise ConflictError(error.cause, error.remedy) from error

    async def _with_definition(self, request: Callable[[], Awaitable[T]]) -> T:
        """Make a request, and install the CRD if the request finds none. An existing one is never changed."""
        with contextlib.suppress(NotFoundError):
            return await request()
        with contextlib.suppress(ConflictError):
            await self._api.request("POST", DEFINITIONS, crd.DEFINITION)
            log.info("installed the missing CRD", name=crd.NAME)
        for _ in range(100):
            with contextlib.suppress(NotFoundError):
                return await request()
            await asyncio.sleep(0.1)
        raise TransientError(f"the CRD {crd.NAME} is not being served", "check its status with kubectl")


async def has_definition(api: KubeApi) -> bool:
    """Whether the ETCDSnapshotFile CRD is installed.

    This uses API discovery, which needs no permission. It looks for the resource and not just for its API
    group, since k3s has other CRDs in that group.
    """
    served = await api.get(f"/apis/{API_VERSION}") or {}
    return any(resource.get("name") == crd.PLURAL for resource in served.get("resources", []))
