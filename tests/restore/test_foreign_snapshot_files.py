"""Files from other tools: a bare copy of member/snap/db, and a snapshot in a gzip file or a larger zip."""

import gzip
import json

import pyrage
import pytest

from coordinator.rig.etcd import restored
from coordinator.rig.instance import write_config
from tests.support import snapshots
from tests.support.restores import QUICK, Site, flipped, invoke, samples, tree

FLAG = "--skip-hash-check"
SETTINGS = b"/registry/configmaps/shop/settings"
GOOD = snapshots.good({SETTINGS: b"value"})
BARE = snapshots.without_trailer(GOOD)


@pytest.fixture
def site(minio, tmp_path):
    return Site(minio, tmp_path)


@pytest.mark.etcd_versions
def test_a_bare_copy_of_a_members_database_restores_with_the_flag(site, make_etcd, tmp_path):
    etcd = make_etcd(size=1, tls=False, extra_args=QUICK)
    etcd.etcdctl("put", "/a", "1")
    etcd.etcdctl("snapshot", "save", tmp_path / "unused")  # Makes etcd commit the write to its database.
    etcd.stop()
    (bare := tmp_path / "db").write_bytes((etcd["n1"].data_dir / "member/snap/db").read_bytes())

    for command in (("restore", "--to", site.out / "new"), ("verify",), ("objects",)):
        assert FLAG in site.run(*command, bare, code=1).stderr
    assert tree(site.out) == {}

    assert "has no checksum" in site.run("restore", bare, FLAG, "--to", site.out / "new").stderr
    with restored(site.out / "new") as new:
        assert new.keys() == {b"/a": b"1"}
    site.run("restore", bare, FLAG, "--to-data-dir", site.out / "data")
    assert (site.out / "data/member/snap/db").is_file()


@pytest.mark.parametrize("pack", [bytes, gzip.compress, snapshots.zipped])
def test_fetch_turns_a_bare_database_into_an_ordinary_snapshot(tmp_path, pack):
    (tmp_path / "db").write_bytes(pack(BARE))
    invoke("fetch", tmp_path / "db", FLAG, "--to", tmp_path / "new", "--data-dir", tmp_path)
    assert (tmp_path / "new").read_bytes() == GOOD


def test_objects_and_diff_look_into_a_bare_database(tmp_path):
    (tmp_path / "db").write_bytes(BARE)
    (tmp_path / "empty").write_bytes(snapshots.good({b"/other": b"1"}))
    flags = (FLAG, "-n", "shop", "-o", "json", "--data-dir", tmp_path, "--drill-dir", tmp_path)
    found = json.loads(invoke("objects", tmp_path / "db", *flags).stdout)["objects"]
    assert [row["name"] for row in found] == ["settings"]
    changes = json.loads(invoke("diff", tmp_path / "db", tmp_path / "empty", *flags).stdout)["changes"]
    assert [(row["change"], row["name"]) for row in changes] == [("removed", "settings")]


def test_undelete_takes_objects_from_a_bare_database(rig, tmp_path):
    gone = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "gone", "namespace": "default"}}
    content = snapshots.good({b"/registry/configmaps/default/gone": json.dumps(gone).encode()})
    (bare := tmp_path / "db").write_bytes(snapshots.without_trailer(content))
    flags = (
        "--from",
        bare,
        "--dry-run",
        "-c",
        write_config(tmp_path / "config.yaml", rig.settings(s3=False)),
    )
    assert "create" in invoke("undelete", "configmap/gone", "-n", "default", FLAG, *flags).stdout.split()


@pytest.mark.parametrize("command", ["restore", "fetch"])
@pytest.mark.parametrize(
    ("content", "words"),
    [
        (snapshots.with_broken_pages(GOOD)[:-32], "fails the page check"),
        (BARE[:-4096], "fails the page check"),
        (BARE[:-100], "without a SHA-256 trailer"),
        (snapshots.flipped(GOOD, -1), "does not match its SHA-256 trailer"),
    ],
    ids=["broken pages", "cut at a page", "cut inside a page", "wrong trailer"],
)
def test_the_flag_lets_no_damage_pass_that_can_be_seen(tmp_path, command, content, words):
    (tmp_path / "db").write_bytes(content)
    done = invoke(command, tmp_path / "db", FLAG, "--to", tmp_path / "new", "--data-dir", tmp_path, code=1)
    assert words in done.stderr and not (tmp_path / "new").exists()


def test_the_flag_does_not_excuse_a_stored_copy_that_lost_its_trailer(site):
    older, name = site.plant(0, store="local"), site.plant(1, store="local")
    (path := site.snapshots / name).write_bytes(samples()[0][:-32])
    said = site.run("restore", path, FLAG, "--to", site.out / "new", code=1).stderr
    assert "do not match the SHA-256 in its sidecar" in said

    (site.snapshots.with_name(".metadata") / name).unlink()  # As k3s's own copies have no sidecar.
    site.run("restore", name, FLAG, "--to", site.out / "new", code=1)
    assert site.result("restore", "latest", FLAG, "--to", site.out / "new")["source"].endswith(older)


def test_the_flag_does_not_excuse_an_object_with_a_wrong_trailer(site):
    url = site.url(site.plant(0, flipped(samples()[0])))
    assert "does not match" in site.run("restore", url, FLAG, "--to", site.out / "new", code=1).stderr


@pytest.mark.parametrize("encrypted", [False, True])
@pytest.mark.parametrize(
    "pack",
    [gzip.compress, lambda data: snapshots.zipped_together({"c.rkestate": b"{}", "backup/etcd": data})],
    ids=["gzip", "zip with a state file"],
)
def test_a_packed_snapshot_opens_as_the_plain_one_does(tmp_path, pack, encrypted):
    key = pyrage.x25519.Identity.generate()
    (tmp_path / "key").write_text(f"{key}\n")
    (plain := tmp_path / "plain").write_bytes(GOOD)
    content = pyrage.encrypt(pack(GOOD), [key.to_public()]) if encrypted else pack(GOOD)
    (packed := tmp_path / "packed").write_bytes(content)
    flags = ("--identity-file", tmp_path / "key", "--data-dir", tmp_path, "--drill-dir", tmp_path)

    for file in (plain, packed):
        invoke("restore", file, "--to", f"{file}.restored", "--bump-to", 1000, *flags)
    assert (tmp_path / "packed.restored").read_bytes() == (tmp_path / "plain.restored").read_bytes()
    assert "good" in invoke("verify", packed, "--depth", "pages", *flags).stdout.split()
    assert "configmaps" in invoke("objects", packed, *flags).stdout
