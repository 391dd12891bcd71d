"""The names of snapshots and records, checked against names that k3s gives."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coordinator.core import names
from coordinator.core.errors import UsageError

VECTORS = json.loads((Path(__file__).parents[1] / "data" / "name-vectors.json").read_text())


@pytest.mark.parametrize(
    "vector", VECTORS["verified"] + VECTORS["computed"], ids=lambda v: v.get("case") or v["source"]
)
def test_records_are_named_as_k3s_names_them(vector):
    store, name = vector["storage"], vector["snapshot_name"]
    record = names.record_name(store, name, vector["node_name"], vector["location"], vector["created_unix"])
    key = names.configmap_key(store, name)

    assert (record, key) == (vector["cr_name"], vector["configmap_key"])
    assert names.is_subdomain(record) == vector["cr_name_valid"]
    assert (len(key) <= names.MAX_KEY_LENGTH) == vector["configmap_key_valid"]
    assert names.time_in_name(name).timestamp() == vector["created_unix"]


@pytest.mark.parametrize("vector", VECTORS["token_hash"], ids=lambda v: v["token"][-12:])
def test_token_hash_covers_the_password_alone(vector):
    assert names.token_hash(vector["token"] + "\n") == vector["hash"]


@pytest.mark.parametrize(
    "prefix", ["", " a", "../x", "a/b", "a\\b", ".hidden", "a\nb", "a\0", "a" * 231, "é" * 120]
)
def test_a_prefix_that_makes_no_valid_name_is_refused(prefix):
    with pytest.raises(UsageError, match="snapshot name"):
        names.check_prefix(prefix, "node1")


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.text(max_size=12), st.integers(0, 240), st.sampled_from(["n1", "ip-10-0-0-1.eu.internal"]))
def test_every_accepted_prefix_makes_valid_names(text, padding, node):
    try:
        prefix = names.check_prefix(text + "a" * padding, node)
    except UsageError:
        return
    name = names.snapshot_name(prefix, node, 1729886403, compressed=True)

    assert names.is_snapshot_name(name)
    assert len(name.encode()) <= 255
    assert len(names.configmap_key("local", name)) <= 253
    assert names.is_subdomain(names.record_name("local", name, node, f"file:///{name}", 1729886403))


@pytest.mark.parametrize(
    "name", ["a-n1-1729886403.part", ".a-n1-1729886403", "notes.txt", "backup-1", "d/a-1729886403"]
)
def test_other_files_are_not_snapshots(name):
    assert not names.is_snapshot_name(name)


@pytest.mark.parametrize(
    ("member", "node"),
    [
        ("server-1-0a1b2c3d", "server-1"),
        ("control-plane-1", "control-plane-1"),
        ("My_Etcd", "my-etcd"),
        ("../", "member"),
    ],
)
def test_only_k3ss_suffix_is_cut_from_a_member_name(member, node):
    assert names.node_of_member(member) == node
