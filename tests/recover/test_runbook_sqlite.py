"""Runs the steps that `restore` prints where the snapshot or the server is on SQLite."""

import hashlib
import json

import pytest

from tests.support import snapshots
from tests.support.k3s_server_double import (
    VERSIONS,
    RefusedError,
    Server,
    fingerprint,
    follow,
    numbered,
    read,
    write,
)
from tests.support.k3s_sqlite import end_abruptly
from tests.support.restores import TOKEN, invoke
from tests.support.sqlite import KineTable, live_keys


@pytest.fixture
def desk(tmp_path):
    """The operator's directory, whose name needs quoting, with a snapshot of each kind and the token."""
    directory = tmp_path / "the admin's $HOME"
    write(directory / "token", f"{TOKEN}\n")
    (directory / "s-n1-1700000000").write_bytes(snapshots.good(token_hash=fingerprint(TOKEN)))
    files = dict.fromkeys(("tls/server-ca.crt", "cred/passwd"), "of the snapshot")
    bootstrap = {"token": fingerprint(TOKEN), "version": VERSIONS["k3s"], "files": files}
    table = KineTable(directory / "s-n1-1700000000.sqlite")
    table.put(f"/bootstrap/{fingerprint(TOKEN)}", json.dumps(bootstrap).encode())
    table.put("/data/saved", b"1")
    table.close()
    return directory


def printed(desk, server, suffix, *flags, to=None):
    place = ("--data-dir", server.data.parent, "--cluster-config", server.config)
    target = ("--to", to or desk / "restored.db", "--no-hold")
    done = invoke("restore", desk / f"s-n1-1700000000{suffix}", *target, *place, *flags)
    assert TOKEN not in done.output
    return done.stdout.partition("\n\n")[2]


def server_on(datastore, tmp_path):
    """Return a server and its SQLite file. If it has run, its token and keys are newer than the snapshot."""
    server, config = Server(tmp_path, "10.0.0.1"), {"node-name": "n1"}
    if datastore == "its own file":
        config["datastore-endpoint"] = f"sqlite://{tmp_path}/my disk/kine?_journal=WAL"
    database = server.install(config=config).sqlite_file(server.service_settings())
    if datastore != "nothing":
        server.was_running("rotated")
    if datastore == "etcd":
        write(server.data / "db/etcd/member/wal/0.wal", "")
    elif datastore != "nothing":
        (server.data / "db/etcd/cluster").unlink()
        (server.data / "db/etcd").rmdir()
        table = KineTable(database)
        table.put("/data/later", b"2")
        end_abruptly(table)
    return server, database


def saved_in(database):
    return {key: value for key, value in live_keys(database).items() if key.startswith(b"/data/")}


@pytest.mark.parametrize("datastore", ["state.db", "its own file", "etcd", "nothing"])
def test_the_steps_for_a_copy_of_sqlite_work_whatever_the_server_is_on(desk, tmp_path, datastore):
    server, database = server_on(datastore, tmp_path)
    text = printed(desk, server, ".sqlite", "--token-file", desk / "token")
    assert "cluster-reset" not in text
    server.shell(text)
    assert server.runs("service") and server.runs("coordinator") and not server.runs("etcd")
    assert (
        saved_in(database) == {b"/data/saved": b"1"}
        and read(server.data / "cred/passwd") == "of the snapshot"
    )
    if datastore in ("state.db", "its own file"):
        (old,) = database.parent.glob(f"*.before-restore-*/{database.name}")
        assert saved_in(old) == {b"/data/later": b"2"}  # It was only in the write-ahead log.


def test_the_steps_wait_for_the_token_and_take_a_file_that_is_in_place_already(desk, tmp_path):
    server, database = server_on("nothing", tmp_path)
    database.parent.mkdir(parents=True)
    text = printed(desk, server, ".sqlite", "--token", TOKEN, to=database)
    with pytest.raises(RefusedError, match="write the token first"):
        server.shell(f"set +e\n{numbered(text)[3]}")
    assert list(database.parent.iterdir()) == [database] and "Remove /" not in text.replace("\n#", "")
    write(server.data / "token", TOKEN)
    server.shell(text)
    assert server.runs("service") and saved_in(database) == {b"/data/saved": b"1"}


@pytest.mark.parametrize("datastore", ["state.db", "its own file"])
def test_the_steps_for_a_snapshot_of_etcd_take_a_server_off_sqlite(desk, tmp_path, datastore):
    server, database = server_on(datastore, tmp_path)
    follow(printed(desk, server, "", "--token-file", desk / "token"), server)
    assert server.cluster == hashlib.sha256((desk / "restored.db").read_bytes()).hexdigest()
    (old,) = database.parent.glob(f"*.before-restore-*/{database.name}")
    assert saved_in(old) == {b"/data/later": b"2"}
