"""What the k3s and RKE2 procedure makes of a host's files, without starting a server."""

import asyncio
import re
import sys
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
import yaml

from coordinator.config.settings import load
from coordinator.core.errors import CoordinatorError, PermanentError, TransientError
from coordinator.core.names import token_hash
from coordinator.host.machine import Machine
from coordinator.recover.k3s import inspection, instructions, overrides, reset
from coordinator.recover.k3s.peers import Peers
from coordinator.recover.k3s.procedure import ServerProcedure
from coordinator.recover.k3s.server import Server
from coordinator.recover.plan import Plan, PlannedHost, Point
from coordinator.recover.procedure import Job
from coordinator.recover.progress import Progress, Record
from tests.support import kits
from tests.support.hosts import TOKEN, install, write, write_script

OLD, NEW = "10.0.0.1", "10.0.0.7"


def plan_of(kind="k3s", address=OLD, **fields):
    now = datetime.now(UTC)
    point = {"snapshot": "s-n1-1700000000", "location": "here", "revision": 5, "from_journal": False}
    point |= {"time": now, "chosen": True, "keys": 1, "size": 1, "digest": "0" * 64}
    hosts = [
        PlannedHost(node=node, address=at, old_address=old, member=node, peer_url=f"https://{at}:2380")
        for node, at, old in (("n1", address, OLD), ("n2", "10.0.0.2", "10.0.0.2"))
    ]
    usual = {"distribution_version": f"v1.34.3+{kind}r1", "token_hashes": [token_hash(TOKEN)]}
    return Plan(
        id="p",
        created=now,
        kind=kind,
        cluster_uid=kits.CLUSTER_UID,
        hosts=hosts,
        **{"point": Point(**point), "start_revision": 9} | usual | fields,
    )


@pytest.fixture
def host(root, tmp_path_factory, monkeypatch):
    """Gives the `Server` of n1 on a host below `root`. Nothing runs there, and no other host is asked."""
    programs = tmp_path_factory.mktemp("bin")
    write_script(programs / "systemctl", 'case "$1" in is-*) exit 1; esac')
    monkeypatch.setenv("PATH", str(programs))

    async def silent(*_):
        return None

    monkeypatch.setattr(Peers, "ask", silent)
    monkeypatch.setattr(inspection, "api_is_ready", silent)

    def make(kind="k3s", *, kit=None, version="v1.34.3", settings=(), **plan):
        write_script(root / "usr/local/bin" / kind, f"echo {kind} version {version}+{kind}r1")
        write_script(root / "usr/local/bin/rke2-killall.sh", ":")
        made = plan_of(kind, **plan)
        progress = Progress(programs / "record.json", Record(plan=made, node="n1"))
        own = load({"cluster-config": "off", **dict(settings)}, {}).settings
        unused = SimpleNamespace()
        return Server(Job(made, made.hosts[0], kit, own, Machine(), progress, unused, unused, print, "apply"))

    return make


def problems(server):
    try:
        return " / ".join(map(str, asyncio.run(inspection.inspect(server)).problems))
    except CoordinatorError as error:
        return str(error)


def take_steps(server, *names):
    assert not problems(server)
    for step in ServerProcedure(server.job).apply_steps():
        if step.name in names:
            asyncio.run(step.run())


@pytest.mark.parametrize(
    ("kind", "config", "problem"),
    [
        ("k3s", {"datastore-endpoint": "mysql://u:pw-1234@db/k3s"}, "only its embedded etcd"),
        ("k3s", {"disable-etcd": True}, "disable-etcd is on"),
        ("rke2", {"profile": "cis"}, "useradd -r"),
    ],
)
def test_settings_that_cannot_be_recovered_are_refused(root, host, kind, config, problem):
    kits.server_host(root, kind)
    assert not problems(host(kind))
    kits.server_host(root, kind, config=config)
    assert problem in (said := problems(host(kind))) and "pw-1234" not in said


@pytest.mark.parametrize(
    ("path", "content", "problem"),
    [
        ("etc/rancher/k3s/config.yaml.d/zzzz.yaml", "server: x", "would override the recovery's settings"),
        ("etc/rancher/k3s/config.yaml.d/a.yaml", "node-ip: 10.0.0.5", "node-ip would be 10.0.0.5"),
        ("etc/rancher/k3s/config.yaml.d/a.yaml", "token: [pw-1234", "not valid YAML"),
        ("etc/systemd/system/k3s.service.env", "K3S_CONFIG_FILE=https://u:pw-1234@h/c", "from a URL"),
        ("etc/systemd/system/k3s.service", "[Service]\nExecStart=/opt/start.sh", "does not run 'k3s server'"),
        (
            "etc/systemd/system/k3s.service",
            "[Service]\nExecStart=/bin/k3s server --node-name %H",
            "only when",
        ),
        ("etc/systemd/system/k3s.service", "[Service]\nExecStart=/opt/k3s server", "/opt/k3s, which is not"),
    ],
)
def test_a_unit_or_file_that_the_reset_cannot_follow_is_refused(root, host, path, content, problem):
    write(kits.server_host(root) / path, content)
    assert problem in (said := problems(host())) and "pw-1234" not in said


def test_openrc_is_refused_and_so_is_a_directory_that_would_be_moved(root, host):
    kits.server_host(root)
    inside = {"etcd-snapshot-dir": "/var/lib/rancher/k3s/server/db/etcd/snapshots"}
    assert "must be moved aside" in problems(host(settings=inside))
    (root / "etc/systemd/system/k3s.service").unlink()
    write(root / "etc/init.d/k3s", 'command_args="server --cluster-init"')
    assert "OpenRC starts k3s" in (said := problems(host())) and "restore by hand" in said


@pytest.mark.parametrize(
    ("kind", "installed", "cluster", "etcd"),
    [
        ("k3s", "v1.33.7", "v1.33.13", "3.5"),
        ("k3s", "v1.33.7", "", "3.5"),
        ("k3s", "v1.33.12", "v1.33.12", ""),
        ("rke2", "v1.33.5", "v1.33.12", "3.5"),
        ("rke2", "v1.33.11", "v1.33.12", ""),
    ],
)
def test_an_older_release_of_the_same_minor_version_gives_a_warning_and_its_etcd(
    root, host, kind, installed, cluster, etcd
):
    kits.server_host(root, kind)
    state = asyncio.run(inspection.inspect(host(kind, version=installed, distribution_version=cluster)))
    assert state.etcd_version == etcd
    assert ("is older" in " ".join(state.warnings)) == (cluster not in ("", installed))


@pytest.mark.parametrize(
    ("kind", "config"), [("k3s", {"protect-kernel-defaults": True}), ("rke2", {"profile": "cis"})]
)
def test_a_hardened_server_needs_its_kernel_settings(root, host, kind, config):
    write(root / "etc/passwd", "etcd:x:999:999::/:/sbin/nologin\n")
    write(root / "proc/sys/kernel/panic", "0\n")
    write(root / "proc/sys/vm/overcommit_memory", "1\n")
    kits.server_host(root, kind)
    assert not problems(host(kind))
    kits.server_host(root, kind, config=config)
    assert "'sysctl -w kernel.panic=10'" in problems(host(kind))
    write(root / "proc/sys/kernel/panic", "10\n")
    assert not problems(host(kind))


@pytest.mark.parametrize("flags", [(), ("--node-ip", f"{OLD},fd00::1")])
def test_a_dual_stack_server_at_a_new_address_must_be_given_its_other_one(root, host, monkeypatch, flags):
    monkeypatch.setattr(Machine, "has_address", lambda _, address: address == "fd00::7")
    kits.server_host(root, config={"cluster-cidr": "10.42.0.0/16,fd00:42::/56"})
    write(
        root / "etc/systemd/system/k3s.service",
        f"[Service]\nExecStart=/usr/local/bin/k3s server {' '.join(flags)}",
    )
    assert not problems(host())
    file = re.search(r"into /(\S+)", problems(host(address=NEW)))[1]
    write(root / file, f"node-ip: {NEW},fd00::7")
    take_steps(server := host(address=NEW), "settings")
    assert server.read_setup().value("node-ip") == f"{NEW},fd00::7"


def test_an_empty_host_gets_the_agents_token_if_its_settings_name_the_file(root, host, tmp_path_factory):
    path = "/var/lib/rancher/k3s/server/agent-token"
    old = kits.server_host(tmp_path_factory.mktemp("old"), config={"agent-token-file": path})
    (old / path[1:]).unlink()  # A link to the server's token, unless the agents have their own.
    kits.put(old, path, "the-agents-token")
    install(root)
    take_steps(host(kit=kits.collect(old, "n1")), "kit", "settings", "aside")
    assert (root / path[1:]).read_text() == "the-agents-token"


def test_the_given_token_is_used_if_the_hosts_was_rotated(root, host):
    kits.server_host(root, token="rotated")
    assert asyncio.run(inspection.inspect(host())).token_hash == token_hash("rotated")
    take_steps(server := host(settings={"token": TOKEN}), "settings", "aside", "tidy")
    assert server.read_setup().value("token") == server.path("token").read_text().strip() == TOKEN


def test_the_commands_flags_survive_an_override_and_its_secrets_move_to_a_private_file(root, host):
    label = r"--node-label=a=\"b\" \\ 100%% $$HOME é"
    secrets = ("--etcd-s3-secret-key", "-pw-1234", "--kube-apiserver-arg", "--oidc-client-secret=pw-5678")
    config = {"kube-apiserver-arg": ["a=b"], "tls-san": "lb.example"}
    kits.server_host(root, arguments=(label, *secrets, f"--bind-address={OLD}"), config=config)
    take_steps(server := host(address=NEW))
    before = server.read_setup()

    take_steps(server, "settings", "tidy")

    after = server.read_setup()
    assert [flag.words for flag in after.flags] == [
        ("--cluster-init",),
        ('--node-label=a="b" \\ 100% $HOME é',),
    ]
    moved = {"node-ip": [NEW], "bind-address": [NEW], "tls-san": ["lb.example", NEW]}
    assert after.settings == before.settings | moved
    private, unit = (
        root / path[1:] for path in overrides.drop_in_paths(after.config, "k3s", overrides.LASTING)
    )
    assert private.stat().st_mode & 0o777 == 0o600 and "pw-" not in unit.read_text()


def test_an_empty_host_gets_the_flags_and_data_dir_of_a_kit_that_has_no_unit(root, host, tmp_path_factory):
    old = kits.server_host(
        tmp_path_factory.mktemp("old"), data_dir="/data", config={"data-dir": "", "disable": ["servicelb"]}
    )
    (old / "etc/systemd/system/k3s.service").unlink()
    flags = ["server", "--data-dir", "/data", "--data-dir", "/data", "--node-ip", OLD]
    flags += ["--disable", "servicelb", "--disable", "traefik"]
    kit = kits.collect(old, "n1", settings={"data-dir": str(old / "data")}, node_arguments=flags)
    install(root)
    write(root / "data/server/manifests/of-another-cluster.yaml", "kind: Pod")

    assert root / "data/server/manifests" in asyncio.run(inspection.inspect(host(kit=kit))).moves
    take_steps(server := host(kit=kit), "kit", "settings", "aside", "tidy")

    setup = server.read_setup()
    assert (setup.data_directory, setup.value("node-ip")) == ("/data", OLD)
    assert setup.settings["disable"] == ["servicelb", "traefik"]
    assert (root / "data/server/token").read_text().strip() == TOKEN
    assert not list(root.glob("data/server/manifests/**/of-another-cluster.yaml"))
    assert not (root / "data/server/tls").exists() and (root / "etc/rancher/node/password").exists()


@pytest.mark.parametrize("path", ["/etc/enc.yaml", "/var/lib/rancher/k3s/server/cred/own.yaml"])
def test_an_at_rest_key_that_was_dropped_comes_back_from_the_kit(root, host, path):
    kits.server_host(root, config={"kube-apiserver-arg": f"encryption-provider-config={path}"})
    file = kits.put(root, path, kits.encryption_config(("old", kits.AT_REST_KEY)))
    kit = kits.collect(root, "n1")
    kits.put(root, path, kits.encryption_config(("new", kits.AT_REST_KEY)))
    assert "aescbc:old" in problems(host(at_rest_keys=["aescbc:old"]))

    take_steps(server := host(kit=kit, at_rest_keys=["aescbc:old"]), "aside")

    assert re.findall(r"name: (\w+)", file.read_text()) == ["new", "old"]
    server.job.progress.undo()
    assert re.findall(r"name: (\w+)", file.read_text()) == ["new"]


def test_a_second_recovery_keeps_the_lasting_settings_of_the_first(root, host):
    earlier = write(root / "etc/rancher/k3s/config.yaml.d/zzz-recovered.yaml", {"node-label": ["a=1", "b=2"]})
    kits.server_host(root, token="rotated")
    take_steps(host(settings={"token": TOKEN}), "settings")
    assert yaml.safe_load(earlier.read_text()) == {
        "node-label": ["a=1", "b=2"],
        "token": TOKEN,
        "token-file": "",
    }


def test_a_reset_that_hangs_is_ended_and_counts_by_its_log(tmp_path, monkeypatch):
    def run(line):
        command = [sys.executable, "-IS", "-c", f"import time; print({line!r}, flush=True); time.sleep(600)"]
        asyncio.run(reset.run_reset(command, {}, tmp_path / "lock", ['pw"1234']))

    monkeypatch.setattr(reset, "EXIT_SECONDS", 0)
    run("Managed etcd cluster membership has been reset, restart")
    monkeypatch.setattr(reset, "RESET_SECONDS", 0)
    with pytest.raises(TransientError, match="did not end"):
        run("waiting")
    assert reset.end_earlier_reset(tmp_path / "lock")
    with pytest.raises(PermanentError, match="ends with: nothing"):
        monkeypatch.setattr(reset, "RESET_SECONDS", 60)
        asyncio.run(reset.run_reset([sys.executable, "-IS", "-c", ""], {}, tmp_path / "lock", []))


def test_a_servers_log_is_shown_without_secrets():
    key = "-----BEGIN EC PRIVATE KEY-----\nMHcC\n-----END EC PRIVATE KEY-----"
    text = reset.redacted(f'a pw"1234 b "pw\\"1234" c K10ab::server:other d {key}\ne', ['pw"1234', ""])
    assert text == 'a ******** b "********" c ******** d ********\ne'


def test_the_instructions_name_the_version_and_a_server_that_still_runs():
    short = plan_of("rke2", distribution_version="", kubernetes_version="v1.33.4")
    assert instructions.install_command(short).endswith("get.rke2.io | INSTALL_RKE2_CHANNEL=v1.33 sh -")
    assert "is not known" in ServerProcedure.describe(plan_of(distribution_version=""), "apply")[0]
    text = " ".join(ServerProcedure.replacing_steps(short, short.hosts[:1]))
    assert "kubectl delete node n1" in text and "https://10.0.0.2:9345" in text
