"""The entries of k3s's snapshot ConfigMap, and the patch that makes them match the records.

The ConfigMap repeats what the records say. It holds 1 MiB at most, so the oldest entries are left out when
it is full. Two annotations say how many, and up to what time, so that no writer adds them again.
"""

import base64
import contextlib
import json
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta

from coordinator.catalog.snapshot_file import Record
from coordinator.core import names
from coordinator.core.times import format_time, parse_time
from coordinator.kube.documents import Document
from coordinator.repository.sidecars import decode_sidecar, encode_sidecar

SIZE_LIMIT = 1 << 20
DROPPED_COUNT = "coordinator.etcd/dropped-entries"
DROPPED_UNTIL = "coordinator.etcd/dropped-until"

_CLOCK_SLACK = timedelta(minutes=5)

# Newer k3s may add fields to s3Config, so it is left out when entries are compared.
_COMPARED = ("name", "location", "metadata", "message", "nodeName", "size", "status")


def entry_of(record: Record) -> Document:
    """Build a record's ConfigMap entry, with k3s's fields in k3s's order."""
    s3 = record.spec.get("s3")
    fields = {
        "name": record.snapshot_name,
        "location": record.location,
        "metadata": base64.b64encode(encode_sidecar(record.metadata)).decode(),
        "message": base64.b64encode(record.error.encode(errors="replace")).decode(),
        "nodeName": "s3" if record.store == "s3" else record.node,
        "createdAt": format_time(time) if (time := record.time) else "",
        "size": record.size,
        "status": "successful" if record.ready else "failed",
        "s3Config": None if s3 is None else _s3_config(s3),
    }
    present = {key: value for key, value in fields.items() if value or key == "name"}
    return present | {"compressed": record.snapshot_name.endswith(names.ZIP_SUFFIX)}


def _s3_config(s3: Document) -> Document:
    order = ("bucket", "endpoint", "endpointCA", "prefix", "region", "insecure", "skipSSLVerify")
    return {"folder" if key == "prefix" else key: s3[key] for key in order if s3.get(key)} | {"timeout": "0s"}


def record_behind(key: str, value: str) -> Record | None:
    """Rebuild a partial record from the ConfigMap entry with this `key` and JSON `value`.

    Returns None if the entry does not describe a snapshot, or if its key does not match its content.
    """
    entry = _parse(value)
    store = key.partition("-")[0]
    if store not in ("local", "s3") or not isinstance(entry.get("name"), str):
        return None
    spec = {
        "snapshotName": entry["name"],
        "nodeName": entry.get("nodeName"),
        "location": entry.get("location", ""),
    }
    with contextlib.suppress(ValueError):
        spec["metadata"] = decode_sidecar(base64.b64decode(str(entry.get("metadata", ""))))
    if store == "s3":
        config = entry["s3Config"] if isinstance(entry.get("s3Config"), dict) else {}
        spec["s3"] = config | {"prefix": str(config.get("folder", ""))}
    status: Document = {"creationTime": entry.get("createdAt"), "readyToUse": entry.get("status") != "failed"}
    record = Record({"spec": spec, "status": status | ({} if status["readyToUse"] else {"error": {}})})
    return record if record.key == key else None


def _parse(value: str) -> Document:
    try:
        entry = json.loads(value)
    except (ValueError, RecursionError):
        return {}
    return entry if isinstance(entry, dict) else {}


def _same(value: str, entry: Document) -> bool:
    old = _parse(value)
    same_time = parse_time(old.get("createdAt")) == parse_time(entry.get("createdAt"))
    return same_time and all(old.get(field) == entry.get(field) for field in _COMPARED)


@dataclass(frozen=True)
class Patch:
    """Changes to single keys of the ConfigMap. A value of None removes its key."""

    data: Mapping[str, str | None]
    annotations: Mapping[str, str | None]
    drops: bool = False  # It leaves entries out, so it is right only for the version that was read.

    def __bool__(self) -> bool:
        return bool(self.data or self.annotations)


def plan_patch(
    configmap: Document,
    records: Iterable[Record],
    keys: Collection[str] | None,
    is_ours: Callable[[Record], bool],
    now: datetime,
) -> Patch:
    """Compute the patch that makes the ConfigMap's entries at `keys` match `records`.

    `records` must include every record that has one of those keys, since an entry without a record is
    removed. If `keys` is None, all entries are covered. An entry is added, corrected or removed only if
    `is_ours` returns true for its record. The exception is a full ConfigMap, whose oldest entries are dropped
    whoever wrote them.
    """
    data: dict[str, str] = configmap.get("data") or {}
    annotations: dict[str, str] = configmap.get("metadata", {}).get("annotations") or {}
    dropped_until = parse_time(annotations.get(DROPPED_UNTIL))
    shown = _shown_by_key(records)

    changes: dict[str, str | None] = {}
    for key in data.keys() | shown.keys() if keys is None else keys:
        record = shown.get(key)
        if record is None:
            if key in data and (former := record_behind(key, data[key])) and is_ours(former):
                changes[key] = None
        elif is_ours(record) and (key in data or not _is_before(record, dropped_until)):
            entry = entry_of(record)
            if key not in data or not _same(data[key], entry):
                changes[key] = json.dumps(entry, separators=(",", ":"), ensure_ascii=False)

    after = {key: value for key, value in (data | changes).items() if value is not None}
    horizon = now + _CLOCK_SLACK
    dropped = _oldest_to_drop(after, configmap.get("binaryData") or {}, horizon)
    for key, time in dropped.items():
        del after[key]
        if time <= horizon:
            dropped_until = max(time, dropped_until or time)
    changes = {
        key: after.get(key) for key in changes.keys() | dropped.keys() if after.get(key) != data.get(key)
    }

    if keys is None:
        count = sum(
            key not in after and (key in dropped or _is_before(record, dropped_until))
            for key, record in shown.items()
        )
    else:
        before = annotations.get(DROPPED_COUNT, "")
        count = int(before) if before.isdecimal() else 0
        count += sum(time <= horizon or key in data for key, time in dropped.items())
    wanted = {
        DROPPED_COUNT: str(count) if count else None,
        DROPPED_UNTIL: format_time(dropped_until) if count and dropped_until else None,
    }
    return Patch(
        changes, {key: text for key, text in wanted.items() if annotations.get(key) != text}, bool(dropped)
    )


def _shown_by_key(records: Iterable[Record]) -> dict[str, Record]:
    """Return, for each ConfigMap key, the record from which its entry is built.

    Several records can share a key, and every writer must pick the same one: a ready record if there is one,
    and among equals the last by name. Records that have no metadata, are being deleted, or whose key is too
    long get no entry.
    """
    showable = (
        record
        for record in records
        if record.metadata and not record.terminating and len(record.key) <= names.MAX_KEY_LENGTH
    )
    return {record.key: record for record in sorted(showable, key=lambda record: (record.ready, record.name))}


def _is_before(record: Record, limit: datetime | None) -> bool:
    return limit is not None and (record.time or limit) <= limit


def _oldest_to_drop(
    data: Mapping[str, str], binary: Mapping[str, str], horizon: datetime
) -> dict[str, datetime]:
    """Choose the entries to drop so that the ConfigMap fits its size limit. Return their times by key.

    `data` and `binary` are its `data` and `binaryData`. The oldest entries go first, except that those dated
    after `horizon`, and so in the future, go before them. Otherwise entries from a node whose clock is ahead
    could keep all new ones out.
    """
    size = sum(len(value.encode()) for value in data.values())
    excess = size + sum(len(base64.b64decode(value)) for value in binary.values()) - SIZE_LIMIT
    if excess <= 0:
        return {}
    dropped = {}
    behind = ((key, record_behind(key, value)) for key, value in data.items())
    dated = ((time <= horizon, time, key) for key, record in behind if record and (time := record.time))
    for _, time, key in sorted(dated):
        dropped[key] = time
        excess -= len(data[key].encode())
        if excess <= 0:
            break
    return dropped
