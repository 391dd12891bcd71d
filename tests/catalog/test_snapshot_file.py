"""Records and ConfigMap entries have k3s's format, and are compared by meaning and not by spelling.

The oldest entries are left out when the ConfigMap is full.
"""

import base64
import json
from datetime import UTC, datetime, timedelta

import pytest

from coordinator.catalog.config_map_entries import (
    DROPPED_COUNT,
    DROPPED_UNTIL,
    SIZE_LIMIT,
    entry_of,
    plan_patch,
    record_behind,
)
from coordinator.catalog.snapshot_file import (
    Record,
    agrees,
    corrected,
    parse_quantity,
    record_of,
    record_of_failure,
)
from coordinator.config.s3 import S3Place
from coordinator.repository.copies import Copy, Failure
from coordinator.repository.sidecars import Origin, Stamp, decode_sidecar, encode_sidecar
from tests.support.k3s_double import entry_for, record_for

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
    assert (entry["status"], entry["message"]) == ("failed", "ZGVuaWVk")
    assert entry["createdAt"] == "2024-10-25T21:00:03Z"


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


T = 1700000000

NOW = datetime.fromtimestamp(T, UTC) + timedelta(days=1)


def record(second, padding=1):
    name = f"a-n1-{T + second}"
    return Record(record_for(name, "n1", f"file:///s/{name}", 2000, {"spec": "x" * padding}))


def patched(configmap, records, keys=None):
    patch = plan_patch(configmap, records, keys, lambda _: True, NOW)

    def merge(old, changes):
        return {key: value for key, value in (old | changes).items() if value is not None}

    annotations = merge(configmap.get("metadata", {}).get("annotations", {}), patch.annotations)
    return {"metadata": {"annotations": annotations}, "data": merge(configmap.get("data", {}), patch.data)}


def test_an_entry_is_the_one_k3s_writes_and_another_spelling_is_no_change():
    one = record(0)
    assert patched({}, [one])["data"] == {one.key: entry_for(one.document)}
    respelled = json.dumps(json.loads(entry_for(one.document)) | {"new": 1}, indent=1, sort_keys=True)
    assert not plan_patch({"data": {one.key: respelled}}, [one], None, lambda _: True, NOW)


def test_keys_that_are_no_snapshots_entries_stay():
    data = {"theirs": "x", "s3-notes": "[]", "local-a": '{"name": 1}', "s3-b": entry_for(record(0).document)}
    assert [record_behind(*item) for item in data.items()] == [None] * 4
    assert patched({"data": data}, [])["data"] == data


def test_the_limit_is_met_to_the_byte():
    records = [record(0), record(1)]
    room = SIZE_LIMIT - sum(len(entry_for(each.document)) for each in records)
    assert len(patched({"data": {"theirs": "x" * room}}, records)["data"]) == 3
    overfull = patched({"data": {"theirs": "x" * (room + 1)}}, records)
    assert overfull["data"].keys() == {"theirs", records[1].key}


def test_key_by_key_and_all_at_once_drop_and_count_alike():
    records, configmap = [record(second, 150_000) for second in range(9)], {}
    for each in records:
        configmap = patched(configmap, [each], [each.key])
    assert configmap == patched({}, records) == patched(configmap, records)
    assert configmap["metadata"]["annotations"] == {DROPPED_COUNT: "4", DROPPED_UNTIL: "2023-11-14T22:13:23Z"}
    assert patched(configmap, records[:5])["data"].keys() == {records[4].key}
    assert patched(configmap, records[4:])["metadata"]["annotations"] == {}


def test_dropped_entries_from_a_wrong_clock_keep_no_new_entry_out():
    ahead = [record(10**8 + second, 150_000) for second in range(6)]
    fresh = record(86_400 + 1, 150_000)
    configmap = patched(patched({}, ahead), [*ahead, fresh])
    assert fresh.key in configmap["data"]
    assert configmap["metadata"]["annotations"] == {DROPPED_COUNT: "2"}
    assert patched(configmap, [*ahead, fresh]) == configmap
