"""One engine and one set of images for all of these tests, which run one after another."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from coordinator.rig import process
from tests.containers import ingredients
from tests.containers.chart import IMAGE
from tests.containers.engine import Docker, PrivateEngine
from tests.containers.images import Images
from tests.containers.kubeadm import KubeadmCluster
from tests.released.versions import ROOT

ENGINE_VARIABLE = "COORDINATOR_RIG_ENGINE"
# Settings that dockerd, a kubelet or systemd would change if they could.
KERNEL_SETTINGS = (
    *(
        "vm/overcommit_memory",
        "vm/panic_on_oom",
        "kernel/panic",
        "kernel/panic_on_oops",
        "kernel/core_pattern",
    ),
    *("kernel/keys/root_maxkeys", "kernel/keys/root_maxbytes", "kernel/pid_max", "fs/file-max", "fs/nr_open"),
    *("net/ipv4/ip_forward", "net/unix/max_dgram_qlen"),
)


def machine_state():
    rules = process.run(["/usr/sbin/iptables-save"]).stdout.splitlines()
    return {
        "settings": {name: Path("/proc/sys", name).read_text() for name in KERNEL_SETTINGS},
        "firewall": [rule for rule in rules if rule.startswith(("*", "-"))],
        "interfaces": sorted(os.listdir("/sys/class/net")),
    }


@pytest.fixture(scope="session")
def docker(tmp_path_factory):
    directory = tmp_path_factory.mktemp("engine")
    if host := os.environ.get(ENGINE_VARIABLE):
        program = shutil.which("docker")
        assert program, "an engine is named, but docker is not on PATH"
        client = Docker(host, program, directory / "client")
        yield client
        client.remove_all()
        return
    engine = PrivateEngine(ingredients.engine_programs(), directory)
    before = machine_state()
    with engine:
        assert (
            "default" not in process.run(["nsenter", "--net", f"--target={engine.pid}", "ip", "route"]).stdout
        )
        yield Docker(engine.host, engine.client, directory / "client")
    assert machine_state() == before


@pytest.fixture(scope="session")
def images(docker, tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    yield Images(docker, directory)
    shutil.rmtree(directory)


@pytest.fixture(scope="session")
def bundle(tmp_path_factory):
    """The path of the archive that `make bundle` builds."""
    directory = tmp_path_factory.mktemp("bundle")
    yield Path(ingredients.download(sys.executable, ROOT / "packaging" / "bundle.py", "--to", directory))
    shutil.rmtree(directory)


@pytest.fixture(scope="session")
def cluster(images):
    """One cluster, since it takes minutes to make. The recovery tests come last, and replace its nodes."""
    pod_images = {f"{IMAGE}:0.1.0": images.coordinator, f"{IMAGE}:released": images.hosts["released"]}
    with KubeadmCluster(images, pod_images) as cluster:
        yield cluster
