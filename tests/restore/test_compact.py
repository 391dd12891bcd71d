"""`restore --compact` gives the same data in a smaller file, without history."""

import json

import pytest

from coordinator.core.readable import readable_size
from coordinator.rig.etcd import restored
from tests.support.machines import QUICK
from tests.support.restores import tree
from tests.support.sqlite import KineTable, live_keys, query

OLD = "an old value " * 8000


@pytest.mark.etcd_versions
def test_etcd_serves_the_same_keys_from_a_file_without_history_or_free_pages(site, make_etcd, tmp_path):
    etcd = make_etcd(size=1, tls=False, extra_args=QUICK)
    for number in range(8):
        etcd.etcdctl("put", "/rewritten", input=OLD)
        if number == 3:  # The earlier versions become free pages.
            etcd.etcdctl("compact", "--physical", "4")
    lease = json.loads(etcd.etcdctl("lease", "grant", "3600", "-w", "json"))["ID"]
    etcd.etcdctl("put", "/rewritten", "new", f"--lease={lease:x}")
    etcd.etcdctl("put", "/deleted", input=OLD)
    etcd.etcdctl("del", "/deleted")
    saved = json.loads(etcd.etcdctl("get", "/", "--prefix", "-w", "json"))["kvs"]
    etcd.etcdctl("snapshot", "save", tmp_path / "saved")
    site.plant(0, (tmp_path / "saved").read_bytes())

    result = site.result("restore", "--compact", "--to", small := site.out / "small")

    assert result["size"] == small.stat().st_size < result["snapshot"]["size"] / 5
    assert b"an old value" not in small.read_bytes()
    assert list(site.out.iterdir()) == [small]
    with restored(small) as new:
        served = json.loads(new.etcdctl("get", "/", "--prefix", "-w", "json"))
        assert (served["kvs"], served["header"]["revision"]) == (saved, result["revision"])
        new.etcdctl("lease", "revoke", f"{lease:x}")
        assert new.keys() == {}


def test_sqlite_keeps_its_keys_and_loses_its_old_values(site, tmp_path):
    table = KineTable(saved := tmp_path / "saved" / "state.db")
    for key in ("/rewritten", "/rewritten", "/deleted"):
        table.put(key, OLD.encode())
    table.put("/rewritten", b"new")
    table.put("/deleted", None)
    table.close()

    result = site.result("restore", saved, "--compact", "--to", small := site.out / "state.db")

    assert result["size"] == small.stat().st_size < saved.stat().st_size / 5
    assert b"an old value" not in small.read_bytes()
    assert live_keys(small) == live_keys(saved)
    assert query(small, "SELECT seq FROM sqlite_sequence") == [(result["revision"],)]
    assert list(site.out.iterdir()) == [small]


def test_it_cannot_keep_the_revision(site):
    site.plant(0)
    said = site.run("restore", "--compact", "--no-bump", "--to", site.out / "new", code=2).stderr
    assert "drops the history that --no-bump keeps" in said
    assert (tree(site.out), site.notes("hold")) == ({}, {})


def test_it_says_what_it_saved_and_claims_nothing_for_a_database_without_history(site, make_etcd, tmp_path):
    def restore(name):
        etcd.etcdctl("snapshot", "save", saved := tmp_path / name)
        said = site.run("restore", saved, "--compact", "--to", new := site.out / name).stdout
        return said, new.stat().st_size - saved.stat().st_size

    etcd = make_etcd(size=1, tls=False, extra_args=QUICK)
    etcd.etcdctl("put", "/key", input=OLD)
    etcd.etcdctl("defrag")
    said, growth = restore("lean")
    assert "Compacting saved no space" in said and growth > 0
    for _ in range(6):
        etcd.etcdctl("put", "/key", "new" + OLD)
    said, growth = restore("rewritten")
    assert f"Compacting saved {readable_size(-growth)}: " in said
