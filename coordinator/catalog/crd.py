"""The ETCDSnapshotFile definition, for clusters that lack k3s's."""

from coordinator.catalog.snapshot_file import KIND
from coordinator.kube.documents import Document

GROUP = "k3s.cattle.io"
PLURAL = "etcdsnapshotfiles"
NAME = f"{PLURAL}.{GROUP}"

_STRING = {"type": "string"}
_BOOLEAN = {"type": "boolean"}
_TIME = {"type": "string", "format": "date-time"}


def _object(**properties: Document) -> Document:
    return {"type": "object", "properties": properties}


_S3 = _object(
    **dict.fromkeys(("bucket", "bucketLookup", "endpoint", "endpointCA", "prefix", "region"), _STRING),
    insecure=_BOOLEAN,
    skipSSLVerify=_BOOLEAN,
)
_SPEC = _object(
    snapshotName=_STRING,
    nodeName=_STRING,
    location=_STRING,
    metadata={"type": "object", "additionalProperties": _STRING},
    s3=_S3,
) | {"required": ["location", "nodeName", "snapshotName"]}
_STATUS = _object(
    size={"anyOf": [{"type": "integer"}, _STRING], "x-kubernetes-int-or-string": True},
    creationTime=_TIME,
    readyToUse=_BOOLEAN,
    error=_object(message=_STRING, time=_TIME),
)
_COLUMNS = [
    {"name": "SnapshotName", "type": "string", "jsonPath": ".spec.snapshotName"},
    {"name": "Node", "type": "string", "jsonPath": ".spec.nodeName"},
    {"name": "Location", "type": "string", "jsonPath": ".spec.location"},
    {"name": "Size", "type": "string", "jsonPath": ".status.size"},
    {"name": "CreationTime", "type": "date", "jsonPath": ".status.creationTime"},
]

DEFINITION: Document = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": NAME},
    "spec": {
        "group": GROUP,
        "scope": "Cluster",
        "names": {"kind": KIND, "listKind": f"{KIND}List", "plural": PLURAL, "singular": KIND.lower()},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {"openAPIV3Schema": _object(spec=_SPEC, status=_STATUS)},
                "additionalPrinterColumns": _COLUMNS,
            }
        ],
    },
}
