"""Telling whether a k3s server runs on SQLite, and where its file is."""

import json
import os
import socket

import pytest

from coordinator.config.server.config_yaml import REDACTED, read_flags
from coordinator.config.server.settings import NodeArgs
from coordinator.config.server.unit import flags_in_variables
from coordinator.config.settings import Sources, load
from coordinator.core.errors import UsageError
from tests.support.hosts import install, write
from tests.support.restores import invoke

JOIN = "https://127.9.9.9:6443"


@pytest.fixture
def database(host):
    """The default file, beside the member's name that k3s may write whatever its datastore."""
    write(host.server / "db/etcd/name", "long-ago-0123abcd")
    return write(host.server / "db/state.db", "")


def running_with(*arguments, **variables):
    flags = flags_in_variables("k3s", variables) | read_flags(["server", *arguments])
    return Sources({}, {}, NodeArgs("n1", flags)).resolve().settings


def test_the_default_file_counts_until_the_server_has_an_etcd(host, database):
    write(host.config, "cluster-init: true")  # It takes effect at the next start.
    before = load({}, {})
    assert (before.settings.sqlite_file, before.cluster.snapshots_enabled) == (database, False)
    write(host.server / "db/etcd/member/wal/0.wal", "")
    write(host.config, "datastore-endpoint: sqlite://")
    after = load({}, {})
    assert (after.settings.datastore, after.cluster.snapshots_enabled) == ("etcd", True)
    assert after.settings.etcd_snapshot_name == before.settings.etcd_snapshot_name


@pytest.mark.parametrize(
    ("endpoint", "path"),
    [
        ("sqlite://", "db/state.db"),
        ("litestream://", "db/state.db"),
        ("sqlite:///data/k3s.db", "/data/k3s.db"),
        ("sqlite://./db/other.db?_journal=WAL&cache=shared", "db/other.db"),
        ("litestream://../up.db?_busy_timeout=30000", "../up.db"),
        ("sqlite://~/a.db", "~/a.db"),
        ("sqlite:///data/a%20b#c.db?mode=memory", "/data/a%20b#c.db"),
        ("sqlite://?_journal=WAL", "?_journal=WAL"),
        ("sqlite://file:db/other.db?mode=rwc", "db/other.db"),
        ("sqlite://file:/data/a%20b%3F.db#part", "/data/a b?.db"),
        ("sqlite://file:///data/k3s.db", "/data/k3s.db"),
        ("sqlite://file://localhost/data/k3s.db?cache=shared", "/data/k3s.db"),
    ],
)
def test_an_endpoint_names_the_file_that_kine_opens(host, database, endpoint, path):
    write(host.config, {"datastore-endpoint": endpoint})
    assert load({}, {}).settings.sqlite_file == (host.server / path).resolve()


@pytest.mark.parametrize("source", [":memory:", "file::memory:?cache=shared", "file:a?mode=memory", "file:"])
def test_a_database_in_memory_stops_saves(host, database, source):
    write(host.config, {"datastore-endpoint": f"sqlite://{source}"})
    (problem,) = load({}, {}).settings.problems
    assert (problem.stops, problem.cause) == ("saves", "it names no lasting file")


def test_the_endpoint_comes_from_the_servers_sources_in_their_order(root, host, database):
    def found():
        return load({}, {}).settings.sqlite_file.name

    variable = "K3S_DATASTORE_ENDPOINT='sqlite://variable?_journal=WAL'"
    install(root, variables=variable)
    assert found() == "variable"
    write(host.config, "datastore-endpoint: sqlite://file")
    assert found() == "file"
    host.drop_in("10.yaml", "datastore-endpoint: sqlite://drop-in")
    assert found() == "drop-in"
    install(root, "--datastore-endpoint=sqlite://flag", variables=variable)
    assert found() == "flag"


@pytest.mark.parametrize(
    ("config", "flags", "variables"),
    [
        (f"server: {JOIN}", [], ""),
        ("", ["--server", JOIN], ""),
        ("", ["-s", JOIN], ""),
        ("", [], f"K3S_URL={JOIN}"),
    ],
)
def test_a_file_that_is_left_on_a_server_that_joins_others_does_not_count(
    root, host, database, config, flags, variables
):
    write(host.config, config)
    install(root, *flags, variables=variables)
    assert load({}, {}).settings.datastore == "etcd"


def test_a_file_from_before_a_restore_of_etcd_does_not_count_until_it_is_written(host, database):
    os.utime(write(database, "rows"), (1000, 1000))
    (host.server / "db/etcd-old-2000").mkdir()
    log = write(host.server / "db/state.db-wal", "")  # What a reader leaves.
    assert load({}, {}).settings.datastore == "etcd"
    write(log, "rows")
    assert load({}, {}).settings.datastore == "sqlite"


def test_without_the_unit_the_node_tells_that_the_server_joins_others(database):
    assert running_with(K3S_URL="").sqlite_file == database
    assert running_with("--server", JOIN).datastore == running_with(K3S_URL=JOIN).datastore == "etcd"


def test_a_hidden_endpoint_stops_saves_unless_the_files_show_it(host, database):
    def both_ways():
        return running_with("--datastore-endpoint", REDACTED), running_with(K3S_DATASTORE_ENDPOINT=REDACTED)

    for settings in both_ways():
        (problem,) = (problem for problem in settings.problems if problem.stops == "saves")
        assert (settings.sqlite_file, "sqlite-file" in problem.remedy) == (None, True)
    write(host.config, "datastore-endpoint: sqlite://known.db")
    assert [(s.sqlite_file, s.problems) for s in both_ways()] == [(host.server / "known.db", ())] * 2


@pytest.mark.parametrize(
    ("endpoint", "said"),
    [
        ("mysql://k3s:hunter2@tcp(127.9.9.9:3306)/k3s", "MySQL"),
        ("postgres://127.9.9.9/k3s?password=hunter2", "PostgreSQL"),
        ("nats://hunter2@127.9.9.9:4222", "NATS"),
        ("t4://data?secret-key=hunter2", "no snapshot can be taken"),
    ],
)
def test_another_database_is_refused_in_one_line_despite_a_left_over_file(host, database, endpoint, said):
    write(host.config, {"datastore-endpoint": endpoint})
    # Were the refusal to break, this certificate would still stop the save before any connection.
    (line,) = invoke("save", "--etcd-cacert", host.config, code=2).stderr.splitlines()
    assert said in line
    assert "hunter2" not in line + invoke("config").output + invoke("config", "-o", "json").output


def test_our_own_setting_decides(host, database, tmp_path):
    assert load({"etcd-endpoints": "127.9.9.9:1"}, {}).settings.datastore == "etcd"
    write(host.config, "datastore-endpoint: mysql://127.9.9.9")
    given = {"sqlite-file": str(tmp_path / "mine.db")}
    loaded = load(given, {})
    assert (loaded.settings.sqlite_file, loaded.cluster.no_etcd) == (tmp_path / "mine.db", "")
    with pytest.raises(UsageError, match=r"\(\$COORDINATOR_ETCD_ENDPOINTS\) name two datastores"):
        load(given, {"COORDINATOR_ETCD_ENDPOINTS": "127.9.9.9:1"})


def test_the_node_has_the_name_that_k3s_gives_it(root, host, database, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "Edge")
    write(root / "etc/rancher/node/id", "0a1b2c3d\n")
    for config, node in (
        ("", "edge"),
        ("node-name: shop", "shop"),
        ("with-node-id: true", "edge-0a1b2c3d"),
        ("with-node-id: true\nnode-name: shop", "shop-0a1b2c3d"),
    ):
        write(host.config, config)
        assert load({}, {}).settings.node == node


def test_config_shows_the_file_and_no_etcd(database):
    shown = json.loads(invoke("config", "-o", "json").stdout)
    assert shown["sqlite-file"] == {"value": str(database), "origin": "k3s's layout"}
    assert (shown["etcd-endpoints"]["value"], shown["etcd-cert"]["value"]) == ([], None)


@pytest.mark.parametrize(
    "given",
    [
        {"state-dir": "/db/snapshots-sqlite"},
        {"drill-dir": "/db/snapshots-sqlite/drills"},
        {"destinations": "[{name: d, url: 'file:///db/snapshots-sqlite/d'}]"},
    ],
)
def test_nothing_else_may_lie_among_the_local_copies(given):
    with pytest.raises(UsageError, match="inside /db/snapshots-sqlite, which is for"):
        load({"cluster-config": "off", "etcd-snapshot-dir": "/db/snapshots"} | given, {})
