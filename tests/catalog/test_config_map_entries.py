"""The ConfigMap's entries match k3s's, and the oldest are left out when it is full."""

import json
from datetime import UTC, datetime, timedelta

from coordinator.catalog.config_map_entries import (
    DROPPED_COUNT,
    DROPPED_UNTIL,
    SIZE_LIMIT,
    plan_patch,
    record_behind,
)
from coordinator.catalog.snapshot_file import Record
from tests.support.k3s_double import entry_for, record_for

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
    assert patched({"data": {"theirs": "x" * (room + 1)}}, records)["data"].keys() == {
        "theirs",
        records[1].key,
    }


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
