"""The ETCDSnapshotFile record: how to read one, what it should say, and when a failure's record expires.

The format is k3s's. It knows two kinds of record, "local" and "s3", which appear in names, keys and labels.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal

from coordinator.config.repositories import RecordKind
from coordinator.config.s3 import S3Place
from coordinator.core import names
from coordinator.core.names import Distribution
from coordinator.core.times import format_time, parse_time
from coordinator.datastores.kinds import TRAITS
from coordinator.kube.documents import Document
from coordinator.repository.copies import Copy, Failure

API_VERSION = "k3s.cattle.io/v1"
KIND = "ETCDSnapshotFile"
MAX_MESSAGE_LENGTH = 900  # An Event's note holds 1 KiB.
FAILURE_LIFETIME = timedelta(hours=24)  # As in k3s.
FAILURES_PER_NODE_AND_STORE = 10

ANNOTATION_PREFIX = "coordinator.etcd/"
NOT_READY = ANNOTATION_PREFIX + "not-ready"
DRILL_RESULT = ANNOTATION_PREFIX + "drill-result"
HELD_UNTIL = ANNOTATION_PREFIX + "held-until"  # Only in listings, never in a stored record.
DRILL_DEPTH = ANNOTATION_PREFIX + "drill-depth"
DRILL_TIME = ANNOTATION_PREFIX + "drill-time"
DRILL_DETAIL = ANNOTATION_PREFIX + "drill-detail"
PROVEN_DEPTH = ANNOTATION_PREFIX + "proven-depth"
SUSPECT = ANNOTATION_PREFIX + "suspect"
WRONG_SIZE = ANNOTATION_PREFIX + "wrong-size"


_WRONG_SIZE_REASON = "its size contradicts its sidecar"
_QUANTITY = re.compile(r"([+-]?[0-9.]+(?:[eE][+-]?[0-9]{1,2})?)([kMGTPE]|[KMGTPE]i)?")


def storage_label(distribution: Distribution) -> str:
    """Return the key of the label that says where a copy is: on a node, or in "s3"."""
    return f"etcd.{distribution}.cattle.io/snapshot-storage-node"


def token_annotation(distribution: Distribution) -> str:
    """Return the key of the annotation that holds the fingerprint of the server token."""
    return f"etcd.{distribution}.cattle.io/snapshot-token-hash"


def parse_quantity(value: object) -> int:
    """Read a Kubernetes quantity, such as "2Ki", as a number. An unreadable one is 0."""
    match = _QUANTITY.fullmatch(str(value))
    if not match or match[1].count(".") > 1 or not match[1].strip("+-."):
        return 0
    unit = match[2] or ""
    power = "KMGTPE".index(unit[0].upper()) + 1 if unit else 0
    return int(Decimal(match[1]) * (1024 if unit.endswith("i") else 1000) ** power)


@dataclass(frozen=True, slots=True)
class Record:
    """A view of one ETCDSnapshotFile, whoever wrote it. The schema lets almost any field be absent."""

    document: Document

    @property
    def meta(self) -> Document:
        """The Kubernetes object's own metadata."""
        return self.document.get("metadata") or {}

    @property
    def annotations(self) -> dict[str, str]:
        return self.meta.get("annotations") or {}

    @property
    def spec(self) -> Document:
        return self.document.get("spec") or {}

    @property
    def status(self) -> Document:
        return self.document.get("status") or {}

    @property
    def name(self) -> str:
        return str(self.meta["name"])

    @property
    def snapshot_name(self) -> str:
        return str(self.spec.get("snapshotName", ""))

    @property
    def node(self) -> str:
        return str(self.spec.get("nodeName", ""))

    @property
    def location(self) -> str:
        return str(self.spec.get("location", ""))

    @property
    def metadata(self) -> dict[str, str]:
        """The content of the copy's sidecar."""
        return self.spec.get("metadata") or {}

    @property
    def store(self) -> RecordKind:
        """The kind of record: "local" or "s3". `RecordScope.store_by_kind` maps it to a store."""
        return "s3" if "s3" in self.spec or self.location.startswith("s3://") else "local"

    @property
    def key(self) -> str:
        """The key of its entry in the ConfigMap."""
        return names.configmap_key(self.store, self.snapshot_name)

    @property
    def size(self) -> int:
        return parse_quantity(self.status.get("size"))

    @property
    def ready(self) -> bool:
        return bool(self.status.get("readyToUse"))

    @property
    def failed(self) -> bool:
        """Whether it records a failed save, and so has no copy."""
        return self.status.get("error") is not None and not self.ready

    @property
    def error(self) -> str:
        return str((self.status.get("error") or {}).get("message", ""))

    @property
    def time(self) -> datetime | None:
        """When the save failed, or else when the snapshot was taken."""
        return parse_time((self.status.get("error") or {}).get("time") or self.status.get("creationTime"))

    @property
    def terminating(self) -> bool:
        """Whether it has been deleted, and only waits for a finalizer."""
        return "deletionTimestamp" in self.meta


def name_of_record(copy: Copy, kind: RecordKind | None = None) -> str:
    """Return the name of a copy's ETCDSnapshotFile.

    `kind` is the `record_kind` of the copy's store, "local" or "s3". It defaults to the store's name.
    """
    unix = int(copy.created.timestamp())
    return names.record_name(kind or copy.store, copy.name, copy.node, copy.location, unix)


def record_of(copy: Copy, distribution: Distribution, kind: RecordKind | None = None) -> Record:
    """Build the record that a copy should have. `kind` is as for `name_of_record`."""
    meta: Document = {
        "name": name_of_record(copy, kind),
        "labels": {storage_label(distribution): (kind or copy.store) if copy.shared else copy.node},
    }
    facts = {token_annotation(distribution): copy.token_hash, NOT_READY: _why_not_ready(copy)}
    if copy.suspicion:
        facts[SUSPECT] = copy.suspicion.reason[:MAX_MESSAGE_LENGTH]
    if copy.wrong_size:
        facts[WRONG_SIZE] = _WRONG_SIZE_REASON
    if drill := copy.drill:
        facts |= {
            DRILL_RESULT: drill.result,
            DRILL_DEPTH: drill.depth,
            DRILL_TIME: format_time(drill.time),
            DRILL_DETAIL: drill.detail[:MAX_MESSAGE_LENGTH],
            PROVEN_DEPTH: drill.proven or "",
        }
    if annotations := {key: value for key, value in facts.items() if value}:
        meta["annotations"] = annotations
    spec: Document = {"snapshotName": copy.name, "nodeName": copy.node, "location": copy.location}
    if copy.metadata:
        spec["metadata"] = dict(copy.metadata)
    if copy.place:
        spec["s3"] = _s3_spec(copy.place)
    status = {
        "size": str(copy.size),
        "creationTime": format_time(copy.created),
        "readyToUse": not facts[NOT_READY],
    }
    return Record({"apiVersion": API_VERSION, "kind": KIND, "metadata": meta, "spec": spec, "status": status})


def _why_not_ready(copy: Copy) -> str:
    """Return why k3s could not restore a copy, or empty if it could.

    The record must say so: Rancher removes the live database before k3s finds that it cannot use the file.
    """
    if copy.damaged:
        drilled = copy.drill and copy.drill.result == "damaged"
        return "a drill found it damaged" if drilled else _WRONG_SIZE_REASON
    if not (traits := TRAITS[copy.datastore]).known_to_k3s:
        return f"it is a copy of {traits.title}, which k3s cannot restore; use 'coordinator restore'"
    if copy.name.endswith(names.AGE_SUFFIX):
        return "it is encrypted, and k3s cannot read that; use 'coordinator restore' with the age key"
    return ""


def record_of_failure(failure: Failure, distribution: Distribution, kind: RecordKind | None = None) -> Record:
    """Build the record of a failed save. It has the name that the copy's record would have had."""
    record = record_of(failure.copy, distribution, kind)
    error = {"message": failure.message[:MAX_MESSAGE_LENGTH], "time": format_time(failure.time)}
    record.meta.pop("annotations", None)
    record.status.update(readyToUse=False, error=error)
    return record


def _s3_spec(place: S3Place) -> Document:
    fields = {
        "endpoint": place.endpoint,
        "endpointCA": place.endpoint_ca,
        "bucket": place.bucket,
        "bucketLookup": place.bucket_lookup,
        "region": place.region,
        "prefix": place.folder,
        "skipSSLVerify": place.skip_ssl_verify,
        "insecure": place.insecure,
    }
    return {key: value for key, value in fields.items() if value}


def agrees(record: Record, wanted: Record) -> bool:
    """Whether the existing `record` matches `wanted` closely enough to need no update.

    Values are compared after parsing, so a size of "2Ki" equals 2048, and extra slashes in the S3 folder do
    not matter. Labels and annotations that other tools added are ignored, and so is `spec.metadata` if
    `wanted` has none. Of `spec.s3`, only the bucket and folder are compared.
    """
    return (
        all(record.spec.get(key) == wanted.spec[key] for key in ("snapshotName", "nodeName", "location"))
        and (not wanted.metadata or record.metadata == wanted.metadata)
        and _bucket_and_folder(record) == _bucket_and_folder(wanted)
        and (record.ready, record.error, record.size) == (wanted.ready, wanted.error, wanted.size)
        and record.time == wanted.time
        and all(key in wanted.annotations for key in record.annotations if key.startswith(ANNOTATION_PREFIX))
        and all(
            wanted.meta.get(part, {}).items() <= (record.meta.get(part) or {}).items()
            for part in ("labels", "annotations")
        )
    )


def corrected(record: Record, wanted: Record) -> Record:
    """Build the update that replaces the existing `record` with `wanted`.

    It keeps the record's resourceVersion, its finalizers, and the labels and annotations that other tools
    added. If `wanted` has no `spec.metadata`, the record's stays too, unless it is a failure record.
    """
    meta = record.meta | {
        part: (record.meta.get(part) or {}) | wanted.meta.get(part, {}) for part in ("labels", "annotations")
    }
    meta["annotations"] = {
        key: value
        for key, value in meta["annotations"].items()
        if key in wanted.annotations or not key.startswith(ANNOTATION_PREFIX)
    }
    # Without a sidecar, k3s may have had the metadata from elsewhere; that stays.
    kept = {"metadata": record.metadata} if record.metadata and not record.failed else {}
    return Record(wanted.document | {"metadata": meta, "spec": kept | wanted.spec})


def new_drill_result(wanted: Record, record: Record | None) -> str:
    """Return the Event message for the drill result in the annotations of `wanted`.

    It is empty if `wanted` has no drill result, or if the existing `record` has the same one already.
    """
    keys, known = (DRILL_RESULT, DRILL_DEPTH, DRILL_TIME), record.annotations if record else {}
    result, depth, time = drill = list(map(wanted.annotations.get, keys))
    if not result or drill == list(map(known.get, keys)):
        return ""
    message = f"Snapshot {wanted.snapshot_name} was {result} at depth {depth} at {time}"
    return f"{message}: {detail}" if (detail := wanted.annotations.get(DRILL_DETAIL)) else message


def is_at(record: Record, place: S3Place, *, by_location: bool) -> bool:
    """Whether a record refers to the S3 endpoint, bucket and folder of `place`.

    A record that names no endpoint matches any. Set `by_location` if the record's URL has already shown that
    the bucket and folder match; then only the endpoint is compared.
    """
    endpoint = str((record.spec.get("s3") or {}).get("endpoint", ""))
    if endpoint and _host(endpoint) != _host(place.endpoint):
        return False
    return by_location or _bucket_and_folder(record) == (place.bucket, place.folder)


def _bucket_and_folder(record: Record) -> tuple[str, str]:
    s3 = record.spec.get("s3") or {}
    return s3.get("bucket", ""), "/".join(part for part in s3.get("prefix", "").split("/") if part.strip("."))


def _host(endpoint: str) -> str:
    return endpoint.rpartition("://")[2].strip("/").lower().removesuffix(":443").removesuffix(":80")


def expired_failures(failures: Iterable[Record], now: datetime) -> list[Record]:
    """Return the failure records that are too old, or too many for their node and store.

    Other records are removed with their copies. A failure has no copy, so its record must expire instead.
    """

    def failed_at(record: Record) -> datetime:
        # The API server's own time too, or the records of a writer whose clock is ahead would not expire.
        times = (record.time, parse_time(record.meta.get("creationTimestamp")))
        return min(filter(None, times), default=now)

    groups: dict[tuple[str, str], list[Record]] = defaultdict(list)
    for record in sorted(failures, key=lambda record: (failed_at(record), record.name), reverse=True):
        groups[record.store, record.node].append(record)
    return [
        record
        for group in groups.values()
        for rank, record in enumerate(group)
        if rank >= FAILURES_PER_NODE_AND_STORE or now - failed_at(record) >= FAILURE_LIFETIME
    ]
