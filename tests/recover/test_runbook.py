"""Runs the commands of docs/runbook.md, as they are written there."""

import hashlib
import os
import re
import shlex
import sys
from pathlib import Path

import pytest
import yaml

from coordinator.core.names import token_hash
from coordinator.host.installation import KubeadmMember
from coordinator.recover import steps
from coordinator.restore.data_directory import DataDirectoryLayout
from coordinator.rig import binaries, process
from coordinator.rig.instance import COORDINATOR, write_config
from coordinator.rig.member import initial_cluster
from tests.support.hosts import write
from tests.support.k3s_server_double import Server, follow, numbered
from tests.support.restores import QUICK, TOKEN, Site

PAGE = (Path(__file__).parents[2] / "docs" / "runbook.md").read_text()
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
        "\n".join([*steps.steps_for_directories(layout, KubeadmMember()), ""]),
    ]
