"""Records and ConfigMap entries have k3s's format, and are compared by meaning and not by spelling."""

import base64
import json
from datetime import UTC, datetime

import pytest

from coordinator.catalog.config_map_entries import entry_of
from coordinator.catalog.snapshot_file import agrees, corrected, parse_quantity, record_of, record_of_failure
from coordinator.config.s3 import S3Place
from coordinator.repository.copies import Copy, Failure
from coordinator.repository.sidecars import Origin, Stamp, decode_sidecar, encode_sidecar

TIME = datetime(2024, 10, 25, 20, 0, 3, tzinfo=UTC)
COPY = Copy(
    "s3",
    "etcd-snapshot-node1-1729886403.zip",
    "s3://bucket/folder/etcd-snapshot-node1-1729886403.zip",
    13140000,
    TIME,
    "node1",
    {"b": "<&>", "a": "é"},
    token_hash="2bb80d537b1d",
    place=S3Place("minio:9000", "bucket", "folder", "us-east-1", insecure=True),
)


def test_an_entry_has_k3ss_fields_in_k3ss_order():
    metadata = base64.b64encode('{"a":"é","b":"\\u003c\\u0026\\u003e"}'.encode()).decode()
    assert json.dumps(entry_of(record_of(COPY, "k3s")), separators=(",", ":")) == (
        f'{{"name":"{COPY.name}","location":"{COPY.location}","metadata":"{metadata}","nodeName":"s3",'
        '"createdAt":"2024-10-25T20:00:03Z","size":13140000,"status":"successful","s3Config":{"bucket":"bucket",'
        '"endpoint":"minio:9000","folder":"folder","region":"us-east-1","insecure":true,"timeout":"0s"},'
        '"compressed":true}'
    )


def test_a_failures_entry_has_the_error_and_its_time():
    entry = entry_of(record_of_failure(Failure(COPY, "denied", TIME.replace(hour=21)), "k3s"))
    assert (entry["status"], entry["message"], entry["createdAt"]) == (
        "failed",
        "ZGVuaWVk",
        "2024-10-25T21:00:03Z",
    )


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("13140k", 13140000),
        (5, 5),
        ("1Ki", 1024),
        ("1.5M", 1500000),
        ("2e3", 2000),
        ("1E", 10**18),
        (None, 0),
        (".", 0),
    ],
)
def test_sizes_are_read_as_quantities(text, size):
    assert parse_quantity(text) == size


def test_k3ss_spelling_and_additions_need_no_repair():
    theirs = record_of(COPY, "k3s")
    theirs.status["size"] = "13140k"
    theirs.meta["labels"]["other"] = "x"
    theirs.spec["s3"] |= {"prefix": "/folder/", "region": "eu"}
    assert agrees(theirs, record_of(COPY, "k3s"))


def test_a_correction_clears_the_error_and_keeps_what_others_added():
    failed = record_of_failure(Failure(COPY, "denied", TIME), "k3s")
    failed.meta.update(finalizers=["theirs"], resourceVersion="7", labels={"other": "x"})
    wanted = record_of(COPY, "k3s")
    fixed = corrected(failed, wanted)

    assert not agrees(failed, wanted)
    assert agrees(fixed, wanted)
    assert (fixed.meta["finalizers"], fixed.meta["resourceVersion"]) == (["theirs"], "7")
    assert fixed.meta["labels"]["other"] == "x"


def test_extra_metadata_cannot_pose_as_ours():
    origin = Origin("on-demand", "n1", "r1", "on-demand", revision_at_least=7, quorum=False)
    sidecar = encode_sidecar(Stamp(origin, {"coordinator.cluster-uid": "x", "theirs": "y"}).metadata("abc"))

    assert Origin.from_metadata(decode_sidecar(sidecar)) == origin
    assert decode_sidecar(sidecar)["theirs"] == "y"


@pytest.mark.parametrize(
    "content", [b"", b"[]", b"\xff", b"[" * 100_000, b'{"coordinator.format": 1}'], ids=range(5)
)
def test_a_damaged_sidecar_is_nobodys(content):
    assert decode_sidecar(content) == {}
