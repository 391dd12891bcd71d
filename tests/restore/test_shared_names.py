"""A name is not an identity: only the sidecars say which copies are of one snapshot."""

import json

import pytest

from coordinator.rig.etcd import LoopbackEtcd
from tests.support.machines import QUICK, give_uid, save_everywhere
from tests.support.restores import flipped
from tests.support.services import ask, run

pytestmark = pytest.mark.endurance


@pytest.fixture(scope="module")
def clusters(tmp_path_factory):
    with (
        LoopbackEtcd(tmp_path_factory.mktemp("a"), size=1, extra_args=QUICK) as a,
        LoopbackEtcd(tmp_path_factory.mktemp("b"), size=1, extra_args=QUICK) as b,
    ):
        give_uid(a, "uid-a")
        give_uid(b, "uid-b")
        yield a, b


def later(name, seconds):
    head, _, unix = name.rpartition("-")
    return f"{head}-{int(unix) + seconds}"


def test_another_clusters_copy_is_never_used_in_place_of_ours(clusters, folder, tmp_path):
    """Both clusters saved one round in the same second. B won the name in S3, and A took the next."""
    a, b = folder.node(clusters[0], "a"), folder.node(clusters[1], "b")
    theirs = save_everywhere(b)
    folder.duplicate(theirs, "spare")
    folder.remove(theirs)
    name = save_everywhere(a)
    own, path = later(name, 1), a.settings["etcd-snapshot-dir"] / name
    content, sidecar = path.read_bytes(), path.parent.with_name(".metadata") / name
    folder.duplicate(name, own)
    folder.duplicate("spare", name, round=json.loads(sidecar.read_text())["coordinator.round"])
    folder.remove("spare")

    path.write_bytes(flipped(content))
    assert ask(a, "restore", name, "--to", tmp_path / "1")["source"] == folder.url(own)
    findings = ask(a, "verify", name, "--depth", "checksum", code=1)["copies"]
    assert [(f["location"], f["result"]) for f in findings] == [
        (f"file://{path}", "damaged"),
        (folder.url(own), "good"),
    ]
    path.write_bytes(b"")
    run(a, "fetch", name, "--to", tmp_path / "2")
    assert (tmp_path / "2").read_bytes() == content

    save_everywhere(a)
    kept = sidecar.rename(tmp_path / "sidecar")
    assert folder.url(own) in run(a, "fetch", name, "--to", tmp_path / "3", code=2).stderr
    kept.rename(sidecar)

    path.write_bytes(flipped(content))
    folder.remove(own)
    for command in (("restore", name, "--to", tmp_path / "3"), ("verify", name, "--store", "s3")):
        said = run(a, *command, code=1).stderr
        assert folder.url(name) in said and "another cluster" in said and "uid-b" in said
    assert not (tmp_path / "3").exists()
    run(a, "fetch", folder.url(name), "--to", tmp_path / "3")
    assert (tmp_path / "3").read_bytes() == folder.read(name)


def test_a_copy_and_its_sidecar_copied_over_another_name_are_caught(clusters, folder, tmp_path):
    node, laptop = folder.node(clusters[0]), folder.laptop()
    first, second = save_everywhere(node), save_everywhere(node)
    folder.duplicate(first, second)
    findings = ask(node, "verify", second, "--depth", "checksum", code=1)["copies"]
    assert [finding["result"] for finding in findings] == ["good", "damaged"]
    assert f"duplicates of {first}" in findings[1]["detail"]
    assert ask(laptop, "fetch", "latest", "--to", tmp_path / "1")["source"] == folder.url(first)
    assert "not the snapshot" in run(laptop, "fetch", second, "--to", tmp_path / "2", code=1).stderr
    assert "not the snapshot" in run(laptop, "fetch", folder.url(second), "--to", tmp_path / "2").stderr


def test_verify_compares_name_size_and_content_with_the_sidecar(clusters, folder):
    name, laptop = save_everywhere(folder.node(clusters[0])), folder.laptop()
    folder.duplicate(name, "original")
    folder.remove(name)
    cases = [
        (name.replace("-n1-", "-n2-"), {}, "named on-demand-n1-"),
        (later(name, -86400), {}, "was taken at"),
        (later(name, 86400), {}, "was taken at"),
        (name, {"size": 1}, "sidecar says 1"),
        (name, {"revision_at_least": 10**6}, "at least 1000000"),
        (name, {"cluster_uid": "uid-b"}, "holds the cluster uid-a"),
    ]
    for new_name, changes, words in cases:
        folder.duplicate("original", new_name, **changes)
        [finding] = ask(laptop, "verify", new_name, "--depth", "pages", code=1)["copies"]
        assert finding["result"] == "damaged" and words in finding["detail"], finding
        folder.remove(new_name)
    # The next free second is no mismatch. Nor is the UID of an older release, which it had from kubeconfig.
    folder.duplicate("original", later(name, 60), cluster_uid="uid-b", read_began="")
    assert "holds the cluster uid-a" in run(laptop, "verify", later(name, 60), "--depth", "pages").stderr


def test_a_suspect_or_cut_copy_shows_in_the_listing_and_is_used_with_a_warning(clusters, folder, tmp_path):
    node = folder.node(clusters[0])
    name, cut = save_everywhere(node), folder.as_scheduled(save_everywhere(node), 1)
    folder.write(cut, folder.read(cut)[:5000])
    folder.write_note("suspect", name, reason="its member was outvoted")
    for command in (("restore", "--to", tmp_path / "1"), ("fetch", "--to", tmp_path / "2"), ("verify",)):
        assert "SUSPECT, because its member was outvoted" in run(node, command[0], name, *command[1:]).stderr
    header, *rows = run(node, "ls", "-o", "wide").stdout.splitlines()
    assert header.split()[-2:] == ["Drill", "Warning"]
    assert next(row for row in rows if folder.url(name) in row).endswith("suspect: its member was outvoted")
    assert next(row for row in rows if cut in row).endswith("damaged: its size contradicts its sidecar")
    items = {item["spec"]["location"]: item for item in ask(node, "ls")["items"]}
    suspect = items[folder.url(name)]
    assert suspect["metadata"]["annotations"]["coordinator.etcd/suspect"] == "its member was outvoted"
    assert (suspect["status"]["readyToUse"], items[folder.url(cut)]["status"]["readyToUse"]) == (True, False)
