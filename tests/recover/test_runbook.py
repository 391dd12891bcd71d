"""Runs the commands of docs/restore-by-hand.md as they are written, and the steps that `restore` prints.

The steps run in bash, against a double that refuses what k3s and RKE2 refuse.
"""

import hashlib
import json
import os
import re
import shlex
import sys
from pathlib import Path

import pytest
import yaml

from coordinator.core.names import is_snapshot_name, token_hash
from coordinator.host.installation import KubeadmMember, kubeadm_member
from coordinator.recover import steps
from coordinator.restore.data_directory import DataDirectoryLayout
from coordinator.rig import binaries, process
from coordinator.rig.instance import COORDINATOR, write_config
from coordinator.rig.member import initial_cluster
from tests.support import snapshots
from tests.support.hosts import install, write
from tests.support.k3s_server_double import RefusedError, Server, follow, numbered
from tests.support.machines import QUICK
from tests.support.restores import TOKEN, Site, invoke

PAGE = (Path(__file__).parents[2] / "docs" / "restore-by-hand.md").read_text()
UNZIP = """
import sys, zipfile
assert sys.argv[1] == "-p"
archive = zipfile.ZipFile(sys.argv[2])
sys.stdout.buffer.writelines(map(archive.read, archive.namelist()))
"""
CURL = "import sys, urllib.request; urllib.request.urlopen(sys.argv[-1], timeout=5)"
STAND_INS = f"""crictl() {{ :; }}; systemctl() {{ :; }}
curl() {{ {shlex.join([sys.executable, "-c", CURL])} "$@"; }}
"""


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


class Operator:
    """A shell whose variables last from block to block."""

    def __init__(self, directory, **variables):
        programs = {
            "coordinator": COORDINATOR,
            "age": [binaries.find("age")],
            "etcdutl": [binaries.restore_tool()],
            "unzip": [sys.executable, "-c", UNZIP],
        }
        self.prelude = f"set -eua; cd {shlex.quote(str(directory))}\n" + "".join(
            f'{name}() {{ {shlex.join(map(str, command))} "$@"; }}\n' for name, command in programs.items()
        )
        self.variables = variables
        self.unused = set(blocks("sh"))

    def run(self, words, **variables):
        """The one block that holds these words."""
        (block,) = [block for block in blocks("sh") if words in block]
        self.unused.discard(block)
        env = {name: str(value) for name, value in (self.variables | variables).items()}
        done = process.run(["bash", "-c", f"{self.prelude}{block}printf '\\0'; env -0"], env=env)
        output, *pairs, _ = done.stdout.split("\0")
        self.variables = dict(pair.split("=", 1) for pair in pairs)
        return output


def build_directories(operator, etcd):
    """Gives the steps that were printed for each member."""
    operator.run("REVISION=$((", CLUSTER=initial_cluster(etcd.members))
    return [operator.run("--to-data-dir", NAME=m.name, DATA_DIR=m.data_dir) for m in etcd.members]


def restore_static_pods(operator, etcd, directory):
    """Follow the printed steps for kubeadm. The test is the kubelet, and stops and starts etcd."""
    pods = [f"{pod}.yaml" for pod in ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler")]
    hosts = list(zip(etcd.members, map(numbered, build_directories(operator, etcd)), strict=True))

    def run(number, expected):
        for member, step in hosts:
            root = directory / member.name
            script = (
                step[number]
                .replace("/etc/kubernetes", str(root))
                .replace("http://127.0.0.1:2381", member.client_url)
            )
            script = script.replace("/var/lib/etcd", str(member.data_dir))
            process.run(["bash", "-ec", STAND_INS + script])
            assert sorted(os.listdir(root / "manifests")) == expected

    for member in etcd.members:
        for pod in pods:
            write(directory / member.name / "manifests" / pod, "")
    run(1, [])
    etcd.stop()
    run(2, [])
    run(3, ["etcd.yaml"])
    etcd.start(wait=False)
    run(4, pods)
    return etcd.keys("/data/")


def restore_members(operator, etcd):
    build_directories(operator, etcd)
    etcd.stop()
    for member in etcd.members:
        operator.run("mv -T", DATA_DIR=member.data_dir)
    return etcd.start().keys("/data/")


@pytest.mark.etcd_versions
@pytest.mark.endurance
def test_every_command_of_the_runbook_does_what_it_says(minio, make_etcd, tmp_path):
    site, etcd = Site(minio, tmp_path), make_etcd(size=2, tls=False)
    desk = site.out
    process.run([binaries.find("age-keygen"), "-o", desk / "age.key"])
    recipient = process.run([binaries.find("age-keygen"), "-y", desk / "age.key"]).stdout.strip()
    for key in ("/data/saved", f"/bootstrap/{token_hash(TOKEN)}"):
        etcd.etcdctl("put", key, "1")
    flags = ("--etcd-endpoints", etcd.endpoints[0], "--etcd-snapshot-dir", tmp_path / "lost" / "snapshots")
    site.run("save", *flags, "--etcd-snapshot-compress", "--encrypt-to", recipient)
    etcd.etcdctl("put", "/data/later", "2")
    saved = {b"/data/saved": b"1"}

    for name, secret in (
        ("access-key", minio.access_key),
        ("secret-key", minio.secret_key),
        ("token", TOKEN),
    ):
        (desk / name).write_text(secret + "\n")
    ours = {"etcd-s3-endpoint": minio.url, "etcd-s3-bucket": site.bucket, "etcd-s3-folder": "f"}
    write_config(desk / "recovery.yaml", yaml.safe_load(*blocks("yaml")) | ours)
    path = f"{binaries.find('etcd').parent}{os.pathsep}{os.environ['PATH']}"
    operator = Operator(desk, PATH=path, COORDINATOR_DATA_DIR=site.home, TMPDIR=tmp_path)

    name = operator.run("coordinator ls").splitlines()[-1].split()[0]
    report = operator.run("coordinator verify", SNAPSHOT=name).split()
    assert {"good", "boot", token_hash(TOKEN)} <= set(report)

    printed = operator.run("--token-file", DISTRIBUTION="k3s").replace(str(site.home), "/var/lib/rancher/k3s")
    follow(printed, new_host := Server(tmp_path, "10.0.0.1").install("--node-ip", "10.0.0.1"))
    assert new_host.cluster == hashlib.sha256((desk / "restored.db").read_bytes()).hexdigest()

    assert restore_static_pods(operator, etcd, tmp_path / "kubernetes") == saved

    # Taken back, into a cluster of one on a new host.
    operator.run("coordinator hold")
    assert name.removesuffix(".age") in site.notes("hold")
    etcd.stop()
    (old,) = (data := etcd["n1"].data_dir).parent.glob(f"{data.name}.before-*")
    operator.run("--skip-hash-check", DB=old / "member/snap/db")
    assert "good" in operator.run("coordinator verify").split()
    operator.run("coordinator rescue", OLD_DATA=old)
    single = make_etcd(size=1, tls=False, extra_args=QUICK)
    assert restore_members(operator, single) == saved | {b"/data/later": b"2"}

    (desk / name).write_bytes(minio.read(site.bucket, f"f/{name}"))
    operator.run("age --decrypt", FILE=name)
    operator.run("etcdutl snapshot restore", PEER_URL=single["n1"].peer_url)
    single.stop()
    operator.run("mv -T", REVISION=0)
    assert single.start().keys("/data/") == saved
    assert not operator.unused


def test_the_page_shows_the_steps_that_are_printed():
    server, token = Path("/var/lib/rancher/k3s/server"), Path("/root/token")
    layout = DataDirectoryLayout.of(Path("/var/lib/etcd.new"), "cp1", "", "", "")
    assert blocks("text") == [
        "\n".join([*steps.steps_for_file(Path("/root/restored.db"), "k3s", server, token), ""]),
        "\n".join([*steps.steps_for_sqlite(Path("/root/restored.db"), "k3s", server, token), ""]),
        "\n".join([*steps.steps_for_directories(layout, KubeadmMember()), ""]),
    ]


SNAPSHOT = snapshots.good(token_hash=token_hash(TOKEN))
NAME = "s-n1-1700000000"
GONE = "https://10.0.0.9:6443"
KEPT = (
    *("db/snapshots/s-n2-1700000000", "db/snapshots-sqlite/s-n2-1600000000.sqlite"),
    *("db/.metadata/s-n2-1700000000", "db/.coordinator/token"),
)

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


@pytest.mark.parametrize("in_unit", [True, False])
def test_a_token_that_was_given_as_a_value_is_asked_for_and_not_printed(desk, tmp_path, in_unit):
    text = printed(desk, "--token", TOKEN)
    assert "write the token to that file first" in text.replace("\n#", "")
    server = Server(tmp_path, "10.0.0.1").install(**{"K3S_TOKEN": TOKEN} if in_unit else {})
    write(server.data / "token", "an old one\n" if in_unit else f"{TOKEN}\n")
    follow(text, server)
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
        server.was_running(TOKEN).stop("coordinator")
    file, token = (shlex.quote(str(desk / name)) for name in (f"snapshots/{NAME}", "token"))
    unit = {"k3s": "k3s", "rke2": "rke2-server"}[kind]
    with pytest.raises(RefusedError, match=refusal):
        server.shell(RELEASED[0].format(kind=kind, unit=unit, file=file, token=token))


def test_the_released_steps_fail_on_the_other_servers(desk, tmp_path):
    first, founder, joiner = (Server(tmp_path, f"10.0.0.{number}") for number in (1, 2, 3))
    first.install(config={"token": TOKEN}).start()
    founder.install(config={"cluster-init": True}).was_running(TOKEN).stop("coordinator")
    write(founder.data / KEPT[0], "kept")
    founder.shell(RELEASED[1])
    assert founder.cluster == "empty" and not (founder.data / KEPT[0]).exists()

    joiner.install(config={"server": "https://10.0.0.1:6443", "token": TOKEN}).was_running(TOKEN)
    joiner.stop("coordinator")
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
    assert "for name in snapshots snapshots-sqlite .metadata .coordinator mine;" in text


@pytest.mark.parametrize(
    "secret", [(), ("--agent-token", TOKEN), (f"-t={TOKEN}",), (f"--x=http://u:{TOKEN}@h",)]
)
def test_the_units_command_is_filled_in_unless_it_may_hold_a_secret(desk, root, secret):
    flags = ("--node-ip", "10.0.0.1", "-s", GONE, "--node-label=a b", "--secrets-encryption", *secret)
    install(root, *flags, name="k3s-blue")
    text = printed(desk, "--cluster-config", write(root / "etc/rancher/k3s/config.yaml", ""))
    command = f"/usr/local/bin/k3s server --node-ip 10.0.0.1 --server {GONE} '--node-label=a b' {flags[5]}"
    assert re.findall(r"^SERVER=\((.*)\)$", text, re.MULTILINE) == ([] if secret else [command])
    assert "systemctl start k3s-blue" in text and "/etc/systemd/system/k3s-blue.service.env" in text


def test_the_reset_reads_each_environment_file_of_the_unit_and_the_others_reload_theirs(desk, root):
    unit = install(root, "--node-name=%H")
    write(Path(f"{unit}.d/own.conf"), "[Service]\nEnvironmentFile=/etc/k3s *.env")
    write(root / "etc/k3s 1.env", "K3S_NODE_NAME=n1")
    text = printed(desk, "--cluster-config", write(root / "etc/rancher/k3s/config.yaml", ""))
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


def test_the_kubeadm_steps_follow_the_manifest_and_warn_of_another_member(root):
    assert kubeadm_member() is None
    manifest = write(root / "etc/kubernetes/manifests/etcd.yaml", "spec: [")
    assert kubeadm_member() is None
    peer = "--initial-advertise-peer-urls=https://10.0.0.1:2380"
    command = ["etcd", "--name=cp1", peer, "--data-dir=/inside"]
    volumes = [{"name": "etcd-data", "hostPath": {"path": "/mnt/fast disk"}}]
    write(manifest, {"spec": {"containers": [{"command": command}], "volumes": volumes}})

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
