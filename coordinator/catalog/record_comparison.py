"""Comparing a record, whoever wrote it, with what it should say."""

from coordinator.catalog.snapshot_file import ANNOTATION_PREFIX, Record
from coordinator.config.s3 import S3Place


def agrees(record: Record, wanted: Record) -> bool:
    """Whether a record says what it should. Spelling, and what others added to it, do not count."""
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
    """`wanted`, to replace this version of `record`, keeping finalizers and others' labels."""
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


def is_at(record: Record, place: S3Place, *, by_location: bool) -> bool:
    """Whether a record is about this place. `by_location`: bucket and folder are known to match."""
    endpoint = str((record.spec.get("s3") or {}).get("endpoint", ""))
    if endpoint and _host(endpoint) != _host(place.endpoint):
        return False
    return by_location or _bucket_and_folder(record) == (place.bucket, place.folder)


def _bucket_and_folder(record: Record) -> tuple[str, str]:
    s3 = record.spec.get("s3") or {}
    return s3.get("bucket", ""), "/".join(part for part in s3.get("prefix", "").split("/") if part.strip("."))


def _host(endpoint: str) -> str:
    return endpoint.rpartition("://")[2].strip("/").lower().removesuffix(":443").removesuffix(":80")
