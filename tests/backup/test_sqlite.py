"""The commands on a k3s host on SQLite, with a stand-in for kine. `test_with_kine.py` has the real one."""

import gzip
import hashlib
import io
import json
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pyrage
import pytest

from coordinator.backup import space
from coordinator.datastores.sqlite import online_copy
from tests.support.machines import age_key
from tests.support.services import ask, coordinator_with, run, run_ticks, save
from tests.support.sqlite import UID, KineTable, SqliteHost, listed_by_k3s, live_keys, query
from tests.support.waiting import wait_until


@pytest.fixture
def host(tmp_path):
    host = SqliteHost(tmp_path / "host")
    host.table = KineTable(host.database)
    host.table.put_object("ConfigMap", "configmaps/default/settings", data={"colour": "red"})
    yield host
    host.table.close()


def copies(instance):
    return {item["spec"]["location"]: item["spec"] for item in ask(instance, "ls")["items"]}


def test_every_store_gets_an_ordinary_sqlite_file_that_k3s_does_not_list(host, folder, tmp_path):
    key_file, recipient = age_key(tmp_path / "key")
    (share := tmp_path / "share").mkdir()
    destinations = [{"name": "share", "url": f"file://{share}", "encrypt-to": []}]
    options = {"encrypt_to": recipient, "etcd_snapshot_compress": True, "destinations": destinations}
    instance = host.coordinator(folder.settings, **options)

    saved = {copy["store"]: copy for copy in ask(instance, "save")["snapshots"]}

    name = saved["local"]["name"]
    local = Path(saved["local"]["location"].removeprefix("file://"))
    assert name.endswith(".sqlite.zip")
    assert local == host.snapshots.with_name("snapshots-sqlite") / name
    assert local.stat().st_mode & 0o777 == 0o600
    assert listed_by_k3s(host, folder) == []
    encrypted = folder.read(f"coordinator-sqlite/.metadata/{name}.age")
    identity = pyrage.x25519.Identity.from_str(key_file.read_text().strip())
    zipped = pyrage.decrypt(encrypted, [identity])
    assert zipped == local.read_bytes() == (share / "coordinator-sqlite/.metadata" / name).read_bytes()
    plain = zipfile.ZipFile(io.BytesIO(zipped)).extract(name.removesuffix(".zip"), tmp_path)
    assert live_keys(plain) == live_keys(host.database)
    assert query(plain, "PRAGMA integrity_check") == [(b"ok",)]
    sidecar = json.loads(folder.read(f".metadata/{name}.age"))
    assert sidecar["coordinator.sha256"] == hashlib.sha256(encrypted).hexdigest()
    assert sidecar["coordinator.cluster-uid"] == UID

    laptop = folder.laptop(identity_file=key_file)
    assert ask(laptop, "get", "cm/settings", "-n", "default")["data"] == {"colour": "red"}
    elsewhere = folder.laptop("elsewhere", etcd_s3_folder="wrong")
    assert f"s3://{folder.bucket}/f/ (1, " in run(elsewhere, "objects", code=None).stderr


@pytest.mark.endurance
def test_retention_keeps_held_copies_and_those_from_before_a_wipe(host, folder):
    instance = host.coordinator(folder.settings, etcd_snapshot_retention=1)
    run_ticks(instance, 1)
    [held] = {spec["snapshotName"] for spec in copies(instance).values()}
    ask(instance, "hold", held)
    run_ticks(instance, 2)
    before = copies(instance)
    assert len(before) == 4
    assert held in {spec["snapshotName"] for spec in before.values()}

    host.table.close()
    host.database.unlink()
    host.table = KineTable(host.database, uid="another-cluster")
    run_ticks(instance, 2)

    after = copies(instance)
    assert before.keys() < after.keys()
    assert len(after) == 6
    refusal = run(instance, "fetch", "latest", "--to", host.root / "x", code=2).stderr
    assert "looks emptied" in refusal
    assert "journal" not in refusal
    ask(instance, "release", held)
    ask(instance, "delete", held)
    assert not [key for key in folder.minio.keys(folder.bucket) if key.endswith(f"/{held}")]
    assert not list(host.server.glob(f"db/*/{held}"))


def test_a_name_may_lack_its_suffixes(host, folder):
    instance = host.coordinator(folder.settings, etcd_snapshot_compress=True)
    name = ask(instance, "save")["snapshots"][0]["name"]
    short = name.partition(".")[0]
    assert [copy["name"] for copy in ask(instance, "hold", short)["copies"]] == [name, name]

    (host.server / "db/snapshots-sqlite" / name).unlink()
    assert name in {copy["name"] for copy in ask(instance, "release", short)["copies"]}
    assert ask(instance, "get", "cm/settings", "-n", "default", "--from", short)["data"] == {"colour": "red"}


def test_a_copy_that_was_made_by_cp_gets_a_warning(host, tmp_path):
    instance, warning = host.coordinator(), "lacks the latest writes"
    ask(instance, "save")
    assert warning not in run(instance, "objects").stderr
    host.table.close()
    (by_hand := tmp_path / "by-hand.db.gz").write_bytes(gzip.compress(host.database.read_bytes()))
    assert warning in run(instance, "objects", by_hand).stderr


def test_a_killed_restore_leaves_no_secrets_behind(host, tmp_path):
    host.table.close()
    (output := tmp_path / "output").mkdir()
    script = """
import os, pathlib, signal, sys
from coordinator.restore.output_files import DraftFile
draft = DraftFile(pathlib.Path(sys.argv[1]), named=False)
draft.write(pathlib.Path(sys.argv[2]).read_bytes())
draft.database().check()
os.killpg(0, signal.SIGKILL)
"""
    command = [sys.executable, "-c", script, output, host.database]
    assert subprocess.run(command, start_new_session=True, check=False).returncode == -signal.SIGKILL
    wait_until(lambda: not list(output.iterdir()))


def test_a_key_that_may_not_list_sqlite_copies_fails_only_a_store_that_has_some(host, folder, s3_proxy):
    instance = host.coordinator(folder.settings, etcd_s3_endpoint=s3_proxy.url)
    s3_proxy.answer(
        403, "AccessDenied", lambda request: "coordinator-sqlite" in request.query.get("prefix", "")
    )
    assert copies(instance) == {}
    ask(instance, "save")
    assert "AccessDenied" in run(instance, "ls", code=None).stderr


def test_restore_writes_no_file_beside_stale_side_files(host, tmp_path):
    instance, target = host.coordinator(), tmp_path / "state.db"
    ask(instance, "save")
    (stale := tmp_path / "state.db-wal").write_bytes(b"of another database")

    assert "move state.db-wal aside" in run(instance, "restore", "--to", target, code=2).stderr
    assert not target.exists()

    stale.unlink()
    written = ask(instance, "restore", "--to", target)
    assert live_keys(target) == live_keys(host.database)
    assert query(target, "SELECT max(id) FROM kine") == [(written["revision"],)]
    assert written["revision"] > 10**14
    assert sorted(path.name for path in tmp_path.iterdir()) == ["host", "state.db"]


def test_what_needs_etcd_is_refused_in_one_line(host, tmp_path):
    instance = host.coordinator(etcd_binary=tmp_path / "no-etcd")
    name = ask(instance, "save")["snapshots"][0]["name"]
    (link := tmp_path / "link.db").symlink_to(host.database)
    for arguments, cause in [
        (["objects", link], "latest writes are in state.db-wal"),
        (["history", "cm/settings", "-n", "default"], "k3s on SQLite does not have"),
        (["restore", name, "--at-revision", "2", "--to", tmp_path / "x"], "k3s on SQLite does not have"),
        (["restore", "--to-data-dir", tmp_path / "x"], "gives no etcd data directory"),
        (["objects", host.database], "latest writes are in state.db-wal"),
    ]:
        [line] = run(instance, *arguments, code=2).stderr.splitlines()
        assert cause in line
    assert "--from NAME takes" in run(instance, "get", "cm/absent", code=1).stderr.splitlines()[-1]


def test_a_damaged_copy_is_passed_over(host, tmp_path):
    instance = host.coordinator()
    ask(instance, "save")
    host.table.put_object("ConfigMap", "configmaps/default/settings", data={"colour": "tan"})
    changed = ask(instance, "diff", "latest")["changes"]
    assert [(one["name"], one["change"]) for one in changed] == [("settings", "changed")]
    newest = Path(ask(instance, "save")["snapshots"][0]["location"].removeprefix("file://"))
    intact = newest.read_bytes()
    newest.write_bytes(intact.replace(b"tan", b"ten"))  # SQLite's own check would not see that.

    done = run(instance, "get", "cm/settings", "-n", "default")
    assert "colour: red" in done.stdout
    assert "do not match the SHA-256" in done.stderr
    assert "do not match the SHA-256" in run(instance, "objects", newest, code=1).stderr

    (bare := tmp_path / "bare.db").write_bytes(intact.replace(b"default/settings", b"default/sittings", 1))
    assert "bare.db fails the page check" in run(instance, "objects", bare, code=1).stderr

    (cut := tmp_path / "cut.db").write_bytes(intact[:-4096])
    assert "ends too early" in run(instance, "fetch", cut, "--to", tmp_path / "x", code=1).stderr


async def test_a_save_reserves_room_for_its_temporary_file(host, monkeypatch):
    [[pages]] = query(host.database, "PRAGMA page_count")
    monkeypatch.setattr(space, "spare_bytes", lambda *_: pages * 4096 * 3 // 2)
    async with coordinator_with(host.settings()) as coordinator:
        [copy] = (await save(coordinator)).snapshots
    assert "not enough space" in copy.error


async def test_a_failing_snapshot_disk_stops_no_upload(host, folder, monkeypatch, tmp_path):
    open_draft = online_copy.open_draft

    def failing_in_the_snapshot_directory(directory, schema):
        return open_draft(
            directory, ["PRAGMA max_page_count = 1", *schema] if directory != tmp_path else schema
        )

    monkeypatch.setattr(online_copy, "open_draft", failing_in_the_snapshot_directory)
    async with coordinator_with(host.settings(folder.settings, state_dir=tmp_path)) as coordinator:
        coordinator.rounds.runner.saver.spares = [OnAnotherDisk(tmp_path)]
        local, remote = (await save(coordinator)).snapshots
    assert "disk is full" in local.error
    assert not remote.error


class OnAnotherDisk(space.SpareDirectory):
    def reserve(self, *arguments, not_on, **options):
        return super().reserve(*arguments, not_on=None, **options)
