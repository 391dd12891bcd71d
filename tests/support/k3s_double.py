"""What a live k3s server does to the catalog, one step at a time.

It follows k3s's behaviour and imports none of the coordinator's model, so that the two can disagree.
`writes` lists every change that it made. How a server restores and joins is in `k3s_server_double`.
"""

import base64
import hashlib
import json
import re
from datetime import UTC, datetime, timedelta

from coordinator.rig.kube import CONFIG_MAPS, RECORDS

FINALIZER = "wrangler.cattle.io/managed-etcd-snapshots-controller"
STORAGE_LABEL = "etcd.k3s.cattle.io/snapshot-storage-node"
CONFIGMAP = f"{CONFIG_MAPS}/k3s-etcd-snapshots"
_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"


def stamp(time):
    return time.strftime("%Y-%m-%dT%H:%M:%SZ")


def key_of(record):
    storage = "s3" if "s3" in record["spec"] else "local"
    return f"{storage}-{re.sub('[^-._a-zA-Z0-9]', '_', record['spec']['snapshotName'])}"


def record_for(name, node, location, size, metadata=None, s3=None):
    last = name.removesuffix(".zip").rpartition("-")[2]
    unix = int(last) if last.isdigit() else int(datetime.now(UTC).timestamp())  # k3s takes the file's time.
    base = name.lower()
    if len(base) > 240 or not re.fullmatch(rf"{_LABEL}(\.{_LABEL})*", base):
        base = f"etcd-snapshot-{node.split('.')[0]}-{unix}{'.zip' if name.endswith('.zip') else ''}"
    digest = hashlib.sha256(f"{node}{location}".encode()).hexdigest()[:6]
    spec = {"snapshotName": name, "nodeName": node, "location": location, "metadata": metadata, "s3": s3}
    return {
        "apiVersion": "k3s.cattle.io/v1",
        "kind": "ETCDSnapshotFile",
        "metadata": {
            "name": f"{'s3' if s3 else 'local'}-{base}-{digest}",
            "labels": {STORAGE_LABEL: "s3" if s3 else node},
        },
        "spec": {key: value for key, value in spec.items() if value},
        "status": {
            "size": f"{size // 1000}k" if size and size % 1000 == 0 else str(size),
            "creationTime": stamp(datetime.fromtimestamp(unix, UTC)),
            "readyToUse": True,
        },
    }


def entry_for(record):
    spec, status = record["spec"], record["status"]
    error, s3 = status.get("error", {}), spec.get("s3")
    metadata = json.dumps(spec["metadata"], sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    metadata = re.sub("[<>&]", lambda match: f"\\u{ord(match[0]):04x}", metadata)
    entry = {
        "name": spec["snapshotName"],
        "location": spec["location"],
        "metadata": base64.b64encode(metadata.encode()).decode(),
        "message": base64.b64encode(error.get("message", "").encode()).decode(),
        "nodeName": "s3" if s3 else spec["nodeName"],
        "createdAt": error.get("time", status["creationTime"]),
        "size": int(status["size"].replace("k", "000")),
        "status": "successful" if status["readyToUse"] else "failed",
    }
    if s3:
        config = s3 | {"folder": s3.get("prefix")}
        order = ("bucket", "endpoint", "endpointCA", "folder", "region", "insecure", "skipSSLVerify")
        entry["s3Config"] = {key: config[key] for key in order if config.get(key)} | {"timeout": "0s"}
    entry = {key: value for key, value in entry.items() if value}
    entry["compressed"] = spec["snapshotName"].endswith(".zip")
    return json.dumps(entry, separators=(",", ":"), ensure_ascii=False)


class K3s:
    """Acts on the rig's catalog as k3s would, one step at a time."""

    def __init__(self, rig, s3_grace=timedelta(seconds=60)):
        self.rig = rig
        self.s3_grace = s3_grace
        self.writes = []
        self._seen = {}

    def s3_spec(self, **changes):
        rig = self.rig
        return {"endpoint": rig.minio.endpoint, "bucket": rig.bucket, "prefix": rig.folder} | changes

    def write_file(self, node, name, metadata=None, size=2048):
        directory = self.rig.snapshot_dir(node)
        directory.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(bytes(size))
        if metadata:
            (directory.parent / ".metadata").mkdir(exist_ok=True)
            (directory.parent / ".metadata" / name).write_text(json.dumps(metadata))
        return record_for(name, node, f"file://{directory / name}", size, metadata)

    def upload(self, node, name, metadata=None, size=2048):
        """Like `write_file`, gives the record that the copy should have. `node` may be empty."""
        rig, labels = self.rig, {"k3s-node-name": node} if node else {}
        put = rig.minio.client.put_object
        put(Bucket=rig.bucket, Key=f"{rig.folder}/{name}", Body=bytes(size), Metadata=labels)
        if metadata:
            put(Bucket=rig.bucket, Key=f"{rig.folder}/.metadata/{name}", Body=json.dumps(metadata))
        location = f"s3://{rig.bucket}/{rig.folder}/{name}"
        return record_for(name, node or "s3", location, size, metadata, self.s3_spec())

    def create(self, record):
        return self._write("POST", RECORDS, record)

    def reconcile(self, node):
        """One server's pass over the records, with the orphan sweep."""
        files = {key_of(record): record for record in [*self._files(node), *self._objects()]}
        now = datetime.now(UTC)
        for record in self.rig.kube.records():
            meta, storage = record["metadata"], record["metadata"].get("labels", {}).get(STORAGE_LABEL)
            if storage not in (node, "s3"):
                continue
            if key_of(record) in files and files[key_of(record)]["metadata"]["name"] == meta["name"]:
                del files[key_of(record)]
                continue
            error = record["status"].get("error")
            if error and now - datetime.fromisoformat(error["time"]) < timedelta(hours=24):
                continue
            if storage == "s3" and now - datetime.fromisoformat(meta["creationTimestamp"]) < self.s3_grace:
                continue
            self._write("DELETE", f"{RECORDS}/{meta['name']}")
        entries = self.rig.kube.config_map()
        for key, record in files.items():
            if "metadata" not in record["spec"] and key in entries:
                record["spec"]["metadata"] = json.loads(
                    base64.b64decode(json.loads(entries[key])["metadata"])
                )
            self.create(record)

        nodes = self.rig.kube.call("GET", "/api/v1/nodes?labelSelector=node-role.kubernetes.io/etcd%3Dtrue")
        valid = {"s3", *(item["metadata"]["name"] for item in nodes["items"])}
        for record in self.rig.kube.records():
            if record["metadata"].get("labels", {}).get(STORAGE_LABEL) not in valid:
                self._write("DELETE", f"{RECORDS}/{record['metadata']['name']}")

    def control(self):
        """The ConfigMap controller, for each record that changed since it last looked."""
        for record in self.rig.kube.records():
            meta = record["metadata"]
            path, finalizers = f"{RECORDS}/{meta['name']}", meta.get("finalizers", [])
            if self._seen.get(meta["uid"]) == meta["resourceVersion"]:
                continue
            if "deletionTimestamp" in meta:
                self._set_entries({key_of(record): None})
                others = [name for name in finalizers if name != FINALIZER]
                self._write("PATCH", path, {"metadata": {"finalizers": others}})
                continue
            if FINALIZER not in finalizers:
                record = self._write("PATCH", path, {"metadata": {"finalizers": [*finalizers, FINALIZER]}})
            if record["spec"].get("metadata"):
                self._set_entries({key_of(record): entry_for(record)})
            self._seen[meta["uid"]] = record["metadata"]["resourceVersion"]

    def full_pass(self):
        """The controller's periodic pass, as when every Node has its reconcile annotations."""
        gone = {key: None for key in self.rig.kube.config_map() if key.startswith(("local-", "s3-"))}
        records = [record for record in self.rig.kube.records() if record["spec"].get("metadata")]
        self._set_entries(gone | {key_of(record): entry_for(record) for record in records})

    def _files(self, node):
        directory = self.rig.snapshot_dir(node)
        for path in filter(lambda path: path.is_file(), directory.rglob("*")):
            sidecar = directory.parent / ".metadata" / path.name
            metadata = json.loads(sidecar.read_text()) if sidecar.exists() else None
            yield record_for(path.name, node, f"file://{path}", path.stat().st_size, metadata)

    def _objects(self):
        client, bucket = self.rig.minio.client, self.rig.bucket
        listed = client.list_objects_v2(Bucket=bucket, Prefix=self.rig.folder).get("Contents", [])
        sizes = {item["Key"]: item["Size"] for item in listed if item["Size"]}
        for key, size in sizes.items():
            folder, _, name = key.rpartition("/")
            if folder.endswith(".metadata"):
                continue
            node = client.head_object(Bucket=bucket, Key=key)["Metadata"].get("k3s-node-name") or "s3"
            metadata = None
            if (sidecar := f"{folder}/.metadata/{name}") in sizes:
                metadata = json.load(client.get_object(Bucket=bucket, Key=sidecar)["Body"])
            yield record_for(name, node, f"s3://{bucket}/{key}", size, metadata, self.s3_spec())

    def _set_entries(self, changes):
        empty = {"metadata": {"name": "k3s-etcd-snapshots"}}
        configmap = self.rig.kube.call("GET", CONFIGMAP) or self._write("POST", CONFIG_MAPS, empty)
        before = configmap.get("data", {})
        data = {key: value for key, value in (before | changes).items() if value is not None}
        if data != before:
            self._write("PUT", CONFIGMAP, configmap | {"data": data})

    def _write(self, method, path, body=None):
        self.writes.append((method, path))
        return self.rig.kube.call(method, path, body)
