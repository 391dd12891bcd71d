"""The stand-in for k3s and RKE2 refuses each violation of the real server's rules for a restore.

The recoveries in the other tests pass on it, which means something only because of these.
"""

import shlex

import pytest

from tests.support import snapshots
from tests.support.k3s_server_double import (
    RANCHER,
    RESET_DONE,
    VERSIONS,
    RefusedError,
    Server,
    fingerprint,
    read,
    write,
)

TOKEN = "the-token"
SNAPSHOT = snapshots.good(token_hash=fingerprint(TOKEN))
RESET = "--cluster-reset --cluster-reset-restore-path=/root/restored.db"
URL = "https://10.0.0.1:6443"


def host(tmp_path, number, *flags, kind="k3s", **options):
    server = Server(tmp_path, f"10.0.0.{number}", kind).install(*flags, **options)
    (server.root / "root").mkdir()
    for name, content in {"restored.db": SNAPSHOT, "restored.zip": SNAPSHOT, "cut": SNAPSHOT[:-1]}.items():
        (server.root / "root" / name).write_bytes(content)
    write(server.root / "root/token", TOKEN)
    return server


def reset(server, flags=RESET, **environment):
    environment = {f"{server.kind.upper()}_TOKEN": TOKEN} | environment
    return server.command(server.kind, "server", *shlex.split(flags), environment=environment)


def restored(tmp_path, kind="k3s"):
    reset(first := host(tmp_path, 1, kind=kind))
    first.start()
    return first


@pytest.mark.parametrize(
    ("flags", "config", "environment", "refusal"),
    [
        (f"{RESET} --server {URL}", {}, {}, "while server URL is set"),
        (RESET, {"server": URL}, {}, "while server URL is set"),
        (RESET, {}, {"K3S_URL": URL}, "while server URL is set"),
        (f"{RESET} -s {URL} --server=", {}, {}, "two forms"),
        (RESET, {}, {"K3S_TOKEN": ""}, "please pass --token"),
        (f"{RESET} --token-file /root/token", {}, {"K3S_TOKEN": ""}, "please pass --token"),
        (RESET, {}, {"K3S_TOKEN": "another"}, "different token"),
        (RESET, {"token": "rotated"}, {}, "different token"),
        (RESET, {"etcd-s3": True}, {}, "from S3"),
        (RESET, {"disable-etcd": True}, {}, "--disable-etcd"),
        (RESET.replace("/root/", ""), {}, {}, "no such file"),
        (RESET.replace(".db", ".zip"), {}, {}, "no such file"),
        (RESET.replace("restored.db", "cut"), {}, {}, "sha256"),
    ],
)
def test_a_reset_with_wrong_settings_is_refused(tmp_path, flags, config, environment, refusal):
    with pytest.raises(RefusedError, match=refusal):
        reset(host(tmp_path, 1, config=config), flags, **environment)


def test_a_reset_is_refused_until_the_coordinator_and_every_server_have_stopped(tmp_path):
    first, second = (host(tmp_path, number, kind="rke2").was_running(TOKEN) for number in (1, 2))
    with pytest.raises(RefusedError, match="must stop first"):
        first.command("systemctl", "stop", "rke2-server")
    first.stop("coordinator")
    second.stop("coordinator")
    second.set(RANCHER)
    for server, command, refusal in (
        (first, "systemctl stop rke2-server", "etcd is still running"),
        (first, "rke2-killall.sh", "10.0.0.2 still runs"),
        (second, "systemctl stop rke2-server", "10.0.0.2 still runs"),
        (second, "rke2-killall.sh", "Rancher manages"),
    ):
        server.command(*command.split())
        with pytest.raises(RefusedError, match=refusal):
            reset(first)
    second.stop(RANCHER)
    first.set("coordinator")
    with pytest.raises(RefusedError, match="the coordinator still runs"):
        reset(first)
    first.stop("coordinator")
    assert reset(first) == RESET_DONE


def test_a_blank_url_in_the_last_drop_in_allows_the_reset(tmp_path):
    server = host(tmp_path, 1, config={"server": URL})
    write(server.config.with_name("config.yaml.d") / "zz.yaml", 'server: ""')
    assert reset(server, K3S_URL=URL) == RESET_DONE


def test_the_token_may_be_a_flag_or_a_setting_or_the_file_of_a_server_that_has_run(tmp_path):
    assert reset(host(tmp_path, 1), f"{RESET} --token {TOKEN}", K3S_TOKEN="") == RESET_DONE
    server = host(tmp_path, 2, config={"token": TOKEN})
    assert reset(server, K3S_TOKEN="") == RESET_DONE
    server.config.unlink()
    assert reset(server, K3S_TOKEN="") == RESET_DONE
    write((new := host(tmp_path, 3)).data / "token", TOKEN)
    with pytest.raises(RefusedError, match="different token"):
        reset(new, K3S_TOKEN="")


def test_a_reset_moves_the_database_before_it_checks_the_file_and_then_rewrites_the_keys(tmp_path):
    server = host(tmp_path, 1).was_running(TOKEN)
    server.stop("service", "etcd", "coordinator")
    write(server.data / "db/etcd/name", "hostname-old")
    with pytest.raises(RefusedError, match="no such file"):
        reset(server, RESET + "-absent")
    assert not (server.data / "db/etcd").exists() and read(server.data / "db/etcd-old-1/cluster") == "newer"
    reset(server)
    assert read(server.data / "tls-1/server-ca.crt") == "newer" != read(server.data / "tls/server-ca.crt")
    assert read(server.data / "db/etcd/name") not in ("", "hostname-old")
    with pytest.raises(RefusedError, match="previously reset"):
        reset(server, "--cluster-reset")


@pytest.mark.parametrize(
    ("flags", "variables"),
    [(("--node-ip", "10.0.0.1"), {}), (("--flannel-iface", "eth1"), {}), ((), {"K3S_NODE_NAME": "cp1"})],
)
def test_a_reset_without_the_units_flags_or_variables_leaves_no_member(tmp_path, flags, variables):
    reset(server := host(tmp_path, 1, *flags, **variables))
    with pytest.raises(RefusedError, match="not a member"):
        server.start()


def test_an_older_minor_version_is_refused_and_a_newer_one_restores(tmp_path):
    with pytest.raises(RefusedError, match="cannot read"):
        reset(host(tmp_path, 1, version="v1.33.9+k3s1"))
    assert reset(host(tmp_path, 2, version="v1.35.0+k3s1")) == RESET_DONE


@pytest.mark.parametrize("kind", ["k3s", "rke2"])
def test_an_older_etcd_in_the_same_minor_version_is_refused(tmp_path, monkeypatch, kind):
    monkeypatch.setitem(VERSIONS, kind, "v1.33.13")
    with pytest.raises(RefusedError, match="cannot read"):
        reset(host(tmp_path, 1, kind=kind, version="v1.33.7"))


def test_a_dual_stack_server_needs_both_its_addresses(tmp_path):
    config = {"cluster-cidr": "10.42.0.0/16,fd00:42::/56"}
    with pytest.raises(RefusedError, match="same IP version"):
        reset(host(tmp_path, 1, config=config | {"node-ip": "10.0.0.1"}))
    assert reset(host(tmp_path, 2, config=config | {"node-ip": "10.0.0.2,fd00::2"})) == RESET_DONE


def test_a_server_does_not_start_with_manifests_in_a_hidden_directory(tmp_path):
    write((server := restored(tmp_path)).data / "manifests/apps/own.yaml", "")
    server.start()
    write(server.data / "manifests/apps/.aside/own.yaml", "")
    with pytest.raises(RefusedError, match="would deploy"):
        server.start()


def test_rke2_needs_its_images_and_when_hardened_the_user_etcd_and_kernel_settings(tmp_path):
    server = host(tmp_path, 1, kind="rke2", config={"profile": "cis"})
    server.set("no-images")
    with pytest.raises(RefusedError, match="image"):
        reset(server)
    server.stop("no-images")
    with pytest.raises(RefusedError, match="unknown user etcd"):
        reset(server)
    write(server.root / "etc/passwd", "etcd:x:999:999::/:/sbin/nologin")
    write(server.root / "proc/sys/kernel/panic", "0")
    with pytest.raises(RefusedError, match="kernel parameter"):
        reset(server)
    write(server.root / "proc/sys/kernel/panic", "10")
    assert reset(server) == RESET_DONE


@pytest.mark.parametrize(
    ("kind", "config", "refusal"),
    [
        ("rke2", {}, "connection refused"),  # That is k3s's port.
        ("k3s", {"server": "https://10.0.0.9:6443"}, "connection refused"),
        ("k3s", {"cluster-init": True}, "cluster-init is set"),
        ("k3s", {"token": ""}, "TOKEN is required"),
        ("k3s", {"token": "rotated"}, "different token"),
        ("k3s", {"disable-etcd": True, "server": ""}, "--server is required"),
    ],
)
def test_a_join_with_wrong_settings_is_refused(tmp_path, kind, config, refusal):
    restored(tmp_path, kind)
    with pytest.raises(RefusedError, match=refusal):
        host(tmp_path, 2, kind=kind, config={"server": URL, "token": TOKEN} | config).start()


@pytest.mark.parametrize("name", ["tls/server-ca.crt", "cred/passwd", "cred/encryption-config.json"])
def test_a_join_with_a_newer_key_is_refused(tmp_path, name):
    restored(tmp_path)
    write((second := host(tmp_path, 2, "--server", URL, "--token", TOKEN)).data / name, "newer")
    with pytest.raises(RefusedError, match=f"{name} newer than datastore"):
        second.start()


def test_servers_join_in_turn(tmp_path):
    first = restored(tmp_path)
    second, third = (host(tmp_path, number, "--server", URL, "--token", TOKEN) for number in (2, 3))
    second.set("learner")
    with pytest.raises(RefusedError, match="too many learner"):
        third.start()
    second.stop("learner")
    third.start()
    assert third.cluster == first.cluster


def test_a_server_without_database_and_url_starts_an_empty_cluster_and_keeps_that_data(tmp_path):
    restored(tmp_path)
    (second := host(tmp_path, 2, "--token", TOKEN)).start()
    assert second.cluster == "empty"
    second.stop("service", "etcd")
    with pytest.raises(RefusedError, match="runs on other data"):
        second.install("--token", TOKEN, "--server", URL).start()


def test_the_units_flags_beat_drop_ins_and_change_only_with_a_reload(tmp_path):
    server = host(tmp_path, 1, "--server", URL)
    write(server.config.with_name("config.yaml.d") / "zz.yaml", 'server: ""')
    override = "[Service]\nExecStart=\nExecStart=/usr/local/bin/k3s server"
    write(server.root / "etc/systemd/system/k3s.service.d/zz.conf", override)
    assert server.service_settings()["server"] == URL
    server.command("systemctl", "daemon-reload")
    assert server.service_settings()["server"] == ""
