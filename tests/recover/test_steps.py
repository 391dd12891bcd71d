"""The steps that `restore` prints, run in bash against a double that refuses what k3s and RKE2 refuse."""

import hashlib
import json
import re
import shlex
from pathlib import Path

import pytest
import yaml

from coordinator.config.server import discovery
from coordinator.core.names import is_snapshot_name, token_hash
from coordinator.host.installation import KubeadmMember, kubeadm_member
from coordinator.recover import steps
from coordinator.restore.data_directory import DataDirectoryLayout
from tests.support import snapshots, units
from tests.support.hosts import write
from tests.support.k3s_server_double import RefusedError, Server, follow, numbered
from tests.support.restores import TOKEN, invoke

SNAPSHOT = snapshots.good(token_hash=token_hash(TOKEN))
NAME = "s-n1-1700000000"
GONE = "https://10.0.0.9:6443"
KEPT = ("db/snapshots/s-n2-1700000000", "db/.metadata/s-n2-1700000000", "db/.coordinator/token")

# What the release printed, as its steps for the first server and for the others.
RELEASED = (
    """systemctl stop {unit}
    {kind} server --cluster-reset --cluster-reset-restore-path={file} --etcd-s3=false --token-file={token}
    systemctl start {unit}""",
    """systemctl stop k3s
    mv /var/lib/rancher/k3s/server/db /var/lib/rancher/k3s/server/db.before-restore-$(date +%s)
    systemctl start k3s""",
)


@pytest.fixture
def desk(tmp_path):
    """The operator's directory, whose name needs quoting, with a snapshot and the token."""
    directory = tmp_path / "the admin's $HOME"
    write(directory / "token", f"{TOKEN}\n")
    (directory / "snapshots").mkdir()
    (directory / "snapshots" / NAME).write_bytes(SNAPSHOT)
    return directory


def printed(desk, *flags, to="restored.db"):
    done = invoke("restore", desk / "snapshots" / NAME, "--to", desk / to, "--no-hold", *flags)
    assert TOKEN not in done.output
    return done.stdout.partition("\n\n")[2]


def restored_cluster(desk):
    return hashlib.sha256((desk / "restored.db").read_bytes()).hexdigest()


@pytest.mark.parametrize("kind", ["k3s", "rke2"])
def test_the_steps_restore_a_cluster_whose_servers_have_flags_variables_and_newer_certificates(
    desk, tmp_path, kind
):
    variables = {f"{kind.upper()}_URL": GONE, f"{kind.upper()}_NODE_NAME": "named-in-the-unit"}
    first, founder = (Server(tmp_path, address, kind) for address in ("10.0.0.1", "10.0.0.2"))
    flags = ("--node-ip", "10.0.0.1", "--server", GONE, "--etcd-snapshot-schedule-cron", "0 * * * *")
    first.install(*flags, config={"server": GONE, "etcd-s3": True}, **variables).was_running("rotated")
    founder.install(config={"cluster-init": kind == "k3s"}).was_running("rotated")
    for name in KEPT:
        write(founder.data / name, "kept")

    follow(printed(desk, "--distribution", kind, "--token-file", desk / "token"), first, founder)

    assert first.cluster == founder.cluster == restored_cluster(desk)
    assert all((founder.data / name).read_text() == "kept" for name in KEPT)
    (old,) = founder.data.glob("before-restore-*")
    assert {path.name for path in old.iterdir()} == {"db", "tls", "cred"} and (old / "db/etcd").is_dir()
    assert (first.data / "token.~1~").read_text() == "rotated\n"


def test_the_steps_work_on_new_empty_hosts(desk, tmp_path):
    first, second = (Server(tmp_path, address).install() for address in ("10.0.0.1", "10.0.0.2"))
    follow(printed(desk, "--token-file", desk / "token"), first, second)
    assert first.cluster == second.cluster == restored_cluster(desk)


def test_a_token_that_was_given_as_a_value_is_asked_for_and_not_printed(desk, tmp_path):
    text = printed(desk, "--token", TOKEN)
    assert "write the token to that file first" in text.replace("\n#", "")
    follow(text, server := Server(tmp_path, "10.0.0.1").install(K3S_TOKEN=TOKEN))
    assert server.cluster == restored_cluster(desk)


def test_a_step_whose_variable_or_token_is_missing_changes_nothing(desk, tmp_path):
    step = numbered(printed(desk, "--token-file", desk / "token"))
    server = Server(tmp_path, "10.0.0.1").install().was_running(TOKEN)
    for number in (3, 5):
        with pytest.raises(RefusedError, match="set it as step"):
            server.shell(f"set +e\n{step[number]}")
    (server.data / "token").unlink()
    with pytest.raises(RefusedError, match="copy the token first"):
        server.shell(f"set +e\n{step[5]}", RESTORED="10.0.0.2")
    assert server.cluster == "newer" and not list(server.config.parent.glob("*.d/*"))


@pytest.mark.parametrize(
    ("kind", "flags", "config", "is_new", "refusal"),
    [
        ("k3s", (), None, True, "please pass --token"),
        ("k3s", ("--node-ip", "10.0.0.1"), None, False, "not a member of the etcd cluster"),
        ("k3s", (), {"server": GONE}, False, "while server URL is set"),
        ("rke2", (), None, False, "etcd is still running"),
    ],
)
def test_the_released_steps_fail_on_the_first_server(desk, tmp_path, kind, flags, config, is_new, refusal):
    server = Server(tmp_path, "10.0.0.1", kind).install(*flags, config=config)
    if not is_new:
        server.was_running(TOKEN)
    file, token = (shlex.quote(str(desk / name)) for name in (f"snapshots/{NAME}", "token"))
    unit = {"k3s": "k3s", "rke2": "rke2-server"}[kind]
    with pytest.raises(RefusedError, match=refusal):
        server.shell(RELEASED[0].format(kind=kind, unit=unit, file=file, token=token))


def test_the_released_steps_fail_on_the_other_servers(desk, tmp_path):
    first, founder, joiner = (Server(tmp_path, f"10.0.0.{number}") for number in (1, 2, 3))
    first.install(config={"token": TOKEN}).start()
    founder.install(config={"cluster-init": True}).was_running(TOKEN)
    write(founder.data / KEPT[0], "kept")
    founder.shell(RELEASED[1])
    assert founder.cluster == "empty" and not (founder.data / KEPT[0]).exists()

    joiner.install(config={"server": "https://10.0.0.1:6443", "token": TOKEN}).was_running(TOKEN)
    with pytest.raises(RefusedError, match="newer than datastore"):
        joiner.shell(RELEASED[1])


def test_the_steps_name_the_directories_of_this_server(desk, tmp_path):
    data, config = tmp_path / "my data", tmp_path / "etc" / "rke2.yaml"
    write(config, {"data-dir": str(data), "etcd-snapshot-dir": "db/mine/snapshots"})
    write(data / "server/token", TOKEN)
    text = printed(desk, "--cluster-config", config, "--distribution", "rke2")
    assert f"RKE2_DATA_DIR='{data}' rke2-killall.sh" in text
    assert f"export RKE2_TOKEN=\"$(cat '{data}/server/token')\"" in text and "install -m" not in text
    assert f"rm {config}.d/zz-restore.yaml" in text
    assert "for name in snapshots .metadata .coordinator mine;" in text


@pytest.mark.parametrize(
    "secret", [(), ("--agent-token", TOKEN), (f"-t={TOKEN}",), (f"--x=http://u:{TOKEN}@h",)]
)
def test_the_units_command_is_filled_in_unless_it_may_hold_a_secret(desk, tmp_path, monkeypatch, secret):
    monkeypatch.setattr(discovery, "ROOT", tmp_path)
    flags = ("--node-ip", "10.0.0.1", "-s", GONE, "--node-label=a b", "--secrets-encryption", *secret)
    units.install(tmp_path, *flags, name="k3s-blue")
    text = printed(desk, "--cluster-config", write(tmp_path / "etc/rancher/k3s/config.yaml", ""))
    command = f"/usr/local/bin/k3s server --node-ip 10.0.0.1 --server {GONE} '--node-label=a b' {flags[5]}"
    assert re.findall(r"^SERVER=\((.*)\)$", text, re.MULTILINE) == ([] if secret else [command])
    assert "systemctl start k3s-blue" in text and "/etc/systemd/system/k3s-blue.service.env" in text


def test_the_reset_reads_each_environment_file_of_the_unit_and_the_others_reload_theirs(
    desk, tmp_path, monkeypatch
):
    monkeypatch.setattr(discovery, "ROOT", tmp_path)
    unit = units.install(tmp_path, "--node-name=%H")
    write(Path(f"{unit}.d/own.conf"), "[Service]\nEnvironmentFile=/etc/k3s *.env")
    write(tmp_path / "etc/k3s 1.env", "K3S_NODE_NAME=n1")
    text = printed(desk, "--cluster-config", write(tmp_path / "etc/rancher/k3s/config.yaml", ""))
    assert "for file in /etc/systemd/system/k3s.service.env '/etc/k3s 1.env'; do" in text
    assert "%H" not in text  # A shell would not expand it.
    assert "systemctl daemon-reload\n  systemctl start k3s" in numbered(text)[5]


def test_a_place_that_the_reset_moves_away_is_refused(desk, tmp_path):
    (etcd := tmp_path / "server/db/etcd").mkdir(parents=True)
    said = invoke("restore", desk / "snapshots" / NAME, "--to", etcd / "new", "--data-dir", tmp_path, code=2)
    assert "moves away" in said.stderr and not list(etcd.iterdir())


@pytest.mark.parametrize("known_from", ["the host", "the sidecar"])
def test_under_rancher_the_steps_lead_to_its_own_restore(desk, tmp_path, known_from):
    server = Server(tmp_path, "10.0.0.1").install()
    flags = ("--data-dir", server.data.parent)
    if known_from == "the host":
        write(Path(f"{server.config}.d/50-rancher.yaml"), {"token": TOKEN})
        flags += ("--cluster-config", server.config)
    else:
        write(desk / ".metadata" / NAME, json.dumps({"provisioning-cluster-spec": "H4sI"}))
    text = printed(desk, *flags)
    commands = [line for line in text.splitlines() if not line.startswith("#")]
    assert "Cluster Management" in text and "--cluster-reset" not in "".join(commands)
    server.shell(numbered(text)[1])
    (copy,) = (server.data / "db/snapshots").iterdir()
    assert is_snapshot_name(copy.name) and copy.name in numbered(text)[2]
    assert copy.read_bytes() == (desk / "restored.db").read_bytes()
    assert "--cluster-reset-restore-path" in printed(desk, *flags, "--without-rancher", to="other.db")


def test_the_kubeadm_steps_follow_the_manifest_and_warn_of_another_member(tmp_path, monkeypatch):
    monkeypatch.setattr(discovery, "ROOT", tmp_path)
    assert kubeadm_member() is None
    manifest = write(tmp_path / "etc/kubernetes/manifests/etcd.yaml", "spec: [")
    assert kubeadm_member() is None
    command = [
        "etcd",
        "--name=cp1",
        "--initial-advertise-peer-urls=https://10.0.0.1:2380",
        "--data-dir=/inside",
    ]
    volumes = [{"name": "etcd-data", "hostPath": {"path": "/mnt/fast disk"}}]
    write(manifest, yaml.safe_dump({"spec": {"containers": [{"command": command}], "volumes": volumes}}))

    def text(name, cluster, directory="/new"):
        layout = DataDirectoryLayout.of(Path(directory), name, "", cluster, "")
        return "\n".join(steps.steps_for_directories(layout, kubeadm_member()))

    right = text("cp1", "cp1=https://10.0.0.1:2380")
    assert "mv /new/member '/mnt/fast disk'" in right and "WARNING" not in right and "Without" not in right
    assert "--name cp1 --initial-cluster cp1=https://10.0.0.1:2380" in text("", "")
    assert '/new/"${NAME:?' in text("", "cp1=https://10.0.0.1:2380,cp2=https://10.0.0.2:2380")
    assert "mktemp" not in text("cp1", "cp1=https://10.0.0.1:2380", "/mnt/fast disk")


def test_the_step_after_a_rescue_fits_where_the_data_came_from():
    def text(source, kubeadm=None):
        return "\n".join(steps.steps_after_rescue(Path("/my files/r.db"), Path(source), 900, kubeadm))

    restore = "coordinator restore '/my files/r.db' --to '/my files/restored.db'"
    assert text("/var/lib/rancher/rke2/server/db/etcd") == f"{restore} --distribution rke2"
    assert text("/data/server/db/etcd-old-1") == f"{restore} --data-dir /data"
    kubeadm = text("/var/lib/etcd", KubeadmMember("cp1"))
    assert "--to-data-dir /var/lib/etcd.new --name cp1" in kubeadm and "--bump-to 900" in kubeadm
    assert restore not in kubeadm and restore in text("/copied")
