"""For tests of retention: planting old copies, and listing those that are left."""

import json
from pathlib import Path

from coordinator.repository.sidecars import Origin
from tests.support.catalog import stored


def plant(rig, prefix, node, unix, origin=None, *, stores=("local", "s3"), uid="", disk="n1"):
    """Store a fake earlier copy. `origin` holds the fields of its `Origin`; without it, the copy is k3s's."""
    name = f"{prefix}-{node}-{int(unix)}"
    sidecar = None
    if origin is not None:
        fields = {"prefix": prefix, "node": node, "round": f"r{int(unix)}", "trigger": "scheduled"} | origin
        sidecar, uid = json.dumps(Origin(**fields).to_metadata()), fields.get("cluster_uid", "")
    if "local" in stores:
        metadata = rig.snapshot_dir(disk).parent / ".metadata"
        for directory in (metadata, rig.snapshot_dir(disk)):
            directory.mkdir(parents=True, exist_ok=True)
        if sidecar:
            (metadata / name).write_text(sidecar)
        (rig.snapshot_dir(disk) / name).write_text("data")
    if "s3" in stores:
        put = rig.minio.client.put_object
        if sidecar:
            put(Bucket=rig.bucket, Key=f"{rig.folder}/.metadata/{name}", Body=sidecar)
        labels = {"k3s-node-name": node} | ({"k3s-cluster-id": uid} if uid else {})
        put(Bucket=rig.bucket, Key=f"{rig.folder}/{name}", Body="data", Metadata=labels)
    return name


def left(rig, store):
    """Return the names of the copies that are in the store."""
    scheme = "s3:" if store == "s3" else "file:"
    return {Path(location).name for location in stored(rig) if location.startswith(scheme)}
