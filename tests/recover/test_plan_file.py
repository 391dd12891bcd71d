"""The plan file gives the same plan however it was saved on its way to a host, or a clear error."""

import json

import pytest

from coordinator.core.errors import UsageError
from coordinator.recover.plan import Plan
from coordinator.recover.plan_file import read_plan, write_plan
from coordinator.recover.records import Record

TIME = "2026-01-31T14:05:00Z"
PLAN = Plan.model_validate(
    {
        "id": "20260131-140500-abcdef",
        "created": TIME,
        "kind": "kubeadm",
        "cluster_uid": "uid",
        "point": {"snapshot": "s-n1-1769868300", "location": "s3://b/é/s-n1-1769868300", "revision": 7}
        | {"from_journal": False, "time": TIME, "chosen": False, "keys": 2, "size": 4096, "digest": "d"},
        "start_revision": 176986830000000,
        "hosts": [
            {"node": name, "address": at, "old_address": at, "member": name, "peer_url": f"https://{at}:2380"}
            for name, at in (("cp1", "10.0.0.1"), ("cp2", "10.0.0.2"))
        ],
    }
)


@pytest.fixture
def file(tmp_path):
    write_plan(PLAN, tmp_path / "plan.json")
    return tmp_path / "plan.json"


def test_encodings_and_layouts_give_the_same_plan(file):
    text = file.read_text()
    for saved in (
        text.replace("\n", "\r\n").encode("utf-8-sig"),
        text.encode("utf-16"),
        json.dumps(json.loads(text), sort_keys=True, ensure_ascii=False).encode(),
    ):
        file.write_bytes(saved)
        assert read_plan(file) == PLAN


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("176986830000000", "176986830000001", "was changed after it was written"),
        ("176986830000000", "7", "not above the point's revision"),
        ('"version": 1', '"version": 2, "new": 1', "a plan of version 2"),
        ('"version": 1,', "", "it has no version"),
        ('"kind"', '"id": "other", "kind"', "the key 'id' twice"),
        ('"kind"', '"datastore": "sqlite", "kind"', "a plan for SQLite has one k3s server"),
        ('"old_address"', '"old_adress"', "hosts.0.old_address: Field required"),
        ('"cp2"', '"cp2; reboot"', "hosts.1.node: 'cp2; reboot' is not a name"),
        ('"cp2"', '"cp1"', "two hosts have the node cp1"),
        ('"address": "10.0.0.2"', '"address": "10.0.0.9"', "is not on cp2's address"),
        ("10.0.0.2", "10.0.0.222222", "not the IP address"),
        (":2380", ":2380,evil=http://x:1", "is not a URL"),
        ('"kit": ""', '"kit": "../x"', "is not a name"),
        ('"as_of": null', '"as_of": "0001-01-01T00:00:00+14:00"', "the year 1 is out of range"),
        ("]", "", "its JSON breaks off or is wrong in line"),
    ],
)
def test_edits_and_damage_are_refused(file, old, new, message):
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(UsageError, match=message):
        read_plan(file)


def test_a_plan_for_etcd_has_no_key_that_earlier_releases_refuse(file):
    assert "datastore" not in file.read_text() and read_plan(file).datastore == "etcd"
    assert "datastore" not in Record(plan=PLAN, node="cp1").model_dump_json()


def test_deliberate_edit_is_accepted_and_cannot_join_the_unedited_plan(file):
    document = json.loads(file.read_text()) | {"start_revision": PLAN.start_revision + 1}
    del document["checksum"]
    file.write_text(json.dumps(document))
    assert read_plan(file).cluster_token != PLAN.cluster_token


@pytest.mark.parametrize("content", [b"", b"[]", b"\xff\xfe\x00", b"[" * 100_000, bytes(2 << 20)], ids=len)
def test_other_files_are_refused(file, content):
    file.write_bytes(content)
    with pytest.raises(UsageError, match="plan"):
        read_plan(file)
