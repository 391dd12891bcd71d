"""Comparing the stores with the catalog, as an outside observer."""

import json

from tests.support.waiting import wait_until


def stored(rig, nodes=("n1", "n2", "n3")):
    """Return the size of every copy by its location, read without the product's help."""
    copies = {}
    for directory in map(rig.snapshot_dir, nodes):
        for path in directory.iterdir() if directory.exists() else ():
            try:
                copies[f"file://{path}"] = path.stat().st_size
            except FileNotFoundError:
                continue
    pages = rig.minio.client.get_paginator("list_objects_v2").paginate(
        Bucket=rig.bucket, Prefix=f"{rig.folder}/", Delimiter="/"
    )
    for page in pages:
        copies |= {f"s3://{rig.bucket}/{item['Key']}": item["Size"] for item in page.get("Contents", [])}
    return copies


def ready_records(rig):
    return [record for record in rig.kube.records() if record["status"].get("readyToUse")]


def failure_records(rig):
    return [record for record in rig.kube.records() if "error" in record["status"]]


def recorded_rounds(rig):
    """Return the round that each record names, by the record's location."""
    return {r["spec"]["location"]: r["spec"]["metadata"]["coordinator.round"] for r in rig.kube.records()}


def entries(rig):
    """Return the parsed entries of the snapshot ConfigMap, by key."""
    data = rig.kube.config_map(rig.distribution)
    return {key: json.loads(value) for key, value in data.items() if key.startswith(("local-", "s3-"))}


def views(rig):
    """Return three (location, size) lists: of the stores, the ready records and the successful entries."""
    return (
        sorted(stored(rig).items()),
        sorted((record["spec"]["location"], int(record["status"]["size"])) for record in ready_records(rig)),
        sorted((e["location"], e["size"]) for e in entries(rig).values() if e["status"] == "successful"),
    )


def assert_agreement(rig, copies=None):
    """Assert that the stores, the records and the ConfigMap list the same copies."""
    in_stores, in_records, in_configmap = views(rig)
    assert in_records == in_stores
    assert in_configmap == in_stores
    assert copies is None or len(in_stores) == copies


def in_agreement(rig, copies=None):
    in_stores, in_records, in_configmap = views(rig)
    return in_stores == in_records == in_configmap and copies in (None, len(in_stores))


def wait_for_agreement(rig, copies=None, timeout=60):
    """Wait until the stores, the records and the ConfigMap agree, on `copies` copies if given."""
    try:
        wait_until(lambda: in_agreement(rig, copies), "stores, records and ConfigMap to agree", timeout)
    except Exception:
        assert_agreement(rig, copies)  # Shows the difference.
        raise


def complaints(instance):
    """Return the warnings and errors in an instance's log."""
    return [line for line in instance.log.splitlines() if "[warning" in line or "[error" in line]
