"""Only damage in the stored bytes marks a copy, and a wrong mark does not last."""

import base64
import hashlib
import random

import pytest

from coordinator.rig.etcd import LoopbackEtcd
from tests.support.fault_proxy import reads_snapshot
from tests.support.machines import QUICK, give_uid, save_everywhere
from tests.support.restores import flipped, with_broken_pages
from tests.support.services import ask, run
from tests.support.waiting import wait_until

pytestmark = pytest.mark.endurance

DRILLING = {"drill_schedule_cron": "@every 1s", "etcd_binary": "/nonexistent"}
OLD_MARK = {"result": "damaged", "depth": "pages", "time": "2020-01-01T00:00:00Z", "detail": "misread"}


@pytest.fixture(scope="module")
def member(tmp_path_factory):
    with LoopbackEtcd(tmp_path_factory.mktemp("etcd"), size=1, extra_args=QUICK) as cluster:
        give_uid(cluster, "uid-a")
        yield cluster


def wait_for_drills(condition, what):
    return wait_until(condition, what, 200, interval=0.5)


def verified(machine, *args, code):
    [outcome] = ask(machine, "verify", *args, code=code)["copies"]
    return outcome["result"], outcome["detail"]


def test_a_link_that_flips_a_bit_gets_nothing_marked_or_deleted(member, folder, s3_proxy, tmp_path):
    node = folder.node(member, etcd_snapshot_retention=1, keep_monthly=12)
    name = save_everywhere(node)
    monthlies = [folder.as_scheduled(name, days) for days in (125, 93, 62, 31, 1)]
    surplus = folder.as_scheduled(name, 125.0001)
    folder.remove(name)
    fault, laptop = s3_proxy.flip(), folder.laptop(etcd_s3_endpoint=s3_proxy.url)

    run(laptop, "restore", "latest", "--to", tmp_path / "bad.db", code=1)
    assert (fault.hits, folder.verdicts()) == (len(monthlies) + 1, {})
    found, detail = verified(laptop, "latest", code=1)
    assert found == "inconclusive" and "ETag" in detail and "nothing is marked" in detail
    assert folder.verdicts() == {monthlies[-1]: "inconclusive"}

    run(node, "prune", "--scheduled")
    assert surplus not in folder.names()
    assert folder.names() >= {*monthlies[:3], monthlies[-1]}  # The last two may be of one month.
    restored = ask(folder.laptop("healthy"), "restore", "latest", "--to", tmp_path / "good.db")
    assert (restored["source"], restored["passed_over"]) == (folder.url(monthlies[-1]), [])


def test_each_way_to_misread_a_copy_is_inconclusive(member, folder, s3_proxy):
    name = save_everywhere(folder.node(member))
    laptop = folder.laptop(etcd_s3_endpoint=s3_proxy.url)
    sidecar = folder.read(f".metadata/{name}")
    in_hash = sidecar.index(b'sha256":"') + 12
    faults = [
        ("different bytes", {"times": 1}),
        ("different bytes", {"in_transit": True}),
        ("sidecar", {"when": lambda r: r.path.endswith(f".metadata/{name}"), "offset": in_hash}),
    ]
    for words, fault in faults:
        s3_proxy.flip(**fault)
        found, detail = verified(laptop, name, "--depth", "checksum", code=1)
        assert found == "inconclusive" and words in detail, fault
        s3_proxy.clear()


def test_a_copy_of_several_parts_is_compared_with_its_etag(make_etcd, folder, s3_proxy):
    etcd = make_etcd(size=1, extra_args=QUICK)
    for index in range(13):
        value = base64.b64encode(random.Random(index).randbytes(10**6)).decode()
        etcd.etcdctl("put", f"k{index}", input=value)
    name, laptop = save_everywhere(folder.node(etcd)), folder.laptop(etcd_s3_endpoint=s3_proxy.url)
    client, place = folder.minio.client, {"Bucket": folder.bucket, "Key": f"f/{name}"}
    head = client.head_object(**place)
    assert head["ETag"].endswith('-2"')
    s3_proxy.flip(offset=(16 << 20) + 5)
    found, detail = verified(laptop, name, "--depth", "checksum", code=1)
    assert found == "inconclusive" and "ETag" in detail
    s3_proxy.clear()

    content = flipped(folder.read(name))
    upload = place | {
        "UploadId": client.create_multipart_upload(**place, Metadata=head["Metadata"])["UploadId"]
    }
    parts = [
        {"PartNumber": n, "ETag": client.upload_part(**upload, PartNumber=n, Body=part)["ETag"]}
        for n, part in enumerate((content[: 16 << 20], content[16 << 20 :]), 1)
    ]
    client.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts})
    assert verified(laptop, name, "--depth", "checksum", code=1)[0] == "damaged"


def test_a_verdict_lapses_when_the_bytes_are_put_right(member, folder):
    node = folder.node(member)
    name = save_everywhere(node)
    path = node.settings["etcd-snapshot-dir"] / name
    content = path.read_bytes()

    def shown():
        items = ask(node, "ls")["items"]
        results = (
            item["metadata"].get("annotations", {}).get("coordinator.etcd/drill-result") for item in items
        )
        return list(zip(results, (item["status"]["readyToUse"] for item in items), strict=True))

    path.write_bytes(flipped(content))
    folder.write(name, flipped(content))
    run(node, "verify", name, code=1)
    assert shown() == [("damaged", False)] * 2
    path.write_bytes(content)
    folder.write(name, content)
    assert shown() == [(None, True)] * 2


def test_copies_that_an_older_release_marked_are_restored_and_cleared(member, folder, tmp_path):
    node = folder.node(member, **DRILLING)
    laptop = folder.laptop()
    names = [save_everywhere(node) for _ in range(2)]
    for name in names:
        folder.write_note("drill", name, **OLD_MARK)
    assert not any(item["status"]["readyToUse"] for item in ask(laptop, "ls")["items"])
    assert ask(laptop, "fetch", "latest", "--to", tmp_path / "out")["source"] == folder.url(names[-1])
    assert verified(laptop, "latest", "--depth", "pages", code=0)[0] == "good"
    assert folder.verdicts() == {names[0]: "damaged", names[1]: "good"}
    with node:
        wait_for_drills(lambda: set(folder.verdicts().values()) == {"good"}, "drills to clear the marks")


def test_verify_latest_reads_a_marked_copy_again_before_it_passes_over_it(member, folder):
    node, laptop = folder.node(member), folder.laptop()
    good, bad = save_everywhere(node), save_everywhere(node)
    broken = with_broken_pages(folder.read(bad))
    folder.duplicate(bad, bad, sha256=hashlib.sha256(broken).hexdigest())
    folder.write(bad, broken)
    assert verified(laptop, "latest", "--depth", "pages", code=1)[0] == "damaged"
    assert verified(laptop, "latest", "--depth", "pages", code=0)[0] == "good"
    assert folder.verdicts() == {good: "good", bad: "damaged"}


def test_drills_through_a_bad_link_mark_nothing_and_show_in_the_status(member, folder, s3_proxy):
    node = folder.node(member, etcd_s3_endpoint=s3_proxy.url, **DRILLING)
    name = save_everywhere(node)

    def complaints():
        return [r["text"] for r in node.get("/v1/status").json()["reasons"] if "'drills'" in r["text"]]

    s3_proxy.flip(reads_snapshot)
    with node:
        [complaint] = wait_for_drills(complaints, "the status to report the drills")
        assert "on the way from the store" in complaint
        assert folder.verdicts() == {name: "inconclusive"}
        s3_proxy.clear()
        wait_for_drills(lambda: not complaints(), "a drill to work again")


def test_a_misread_journal_is_not_damaged(member, folder, s3_proxy):
    node = folder.node(member, etcd_s3_endpoint=s3_proxy.url, journal=True, journal_interval="1s", **DRILLING)

    def drill_that_read_a_change():
        member.etcdctl("put", "/changed", "1")
        drill = folder.notes("journal-drill").get("last")
        return drill if drill and drill["result"] != "good" else None

    s3_proxy.flip(lambda r: r.method == "GET" and "/coordinator.journal." in r.path, offset=100)
    with node:
        drill = wait_for_drills(drill_that_read_a_change, "the journal's drill")
    assert drill["result"] == "inconclusive" and "ETag" in drill["detail"]
