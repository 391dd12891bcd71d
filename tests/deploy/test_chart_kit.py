"""What the chart mounts for the recovery kit."""

import shutil

import pytest

from tests.deploy.chart import CHART, helm, mounts
from tests.support import kits

KIT = {"recovery-kit-to": "age1recipient"}
UNITS = {"/etc/systemd/system": "DirectoryOrCreate", "/etc/default": "DirectoryOrCreate"}


def test_the_kit_adds_read_only_mounts_of_kubeadms_files_and_none_of_live_data():
    extra = [{"directory": "/etc/enc/"}, {"file": "/etc/sysconfig/kubelet"}, {"file": "/etc/default/a"}]
    values = {"preset": "kubeadm", "host": {"kitMounts": extra}}
    assert mounts(**values, settings=KIT) == mounts(**values) | {
        "/etc/kubernetes": "Directory",
        "/var/lib/kubelet/config.yaml": "FileOrCreate",
        "/var/lib/kubelet/kubeadm-flags.env": "FileOrCreate",
        "/var/lib/kubelet/pki": "DirectoryOrCreate",
        **UNITS,
        "/etc/enc": "DirectoryOrCreate",
        "/etc/sysconfig/kubelet": "File",
    }


@pytest.mark.parametrize(
    "values",
    [
        {"preset": "k3s", "settings": KIT},
        {"preset": "rke2", "env": [{"name": "COORDINATOR_RECOVERY_KIT_TO", "value": "age1recipient"}]},
    ],
)
def test_a_servers_token_is_seen_through_its_directory_in_which_the_live_data_is_hidden(values):
    of_k3s = {"/data/server/db/snapshots-sqlite": "DirectoryOrCreate, writable"}
    assert mounts(**values, host={"dataDir": "/data"}) == {
        **(of_k3s if values["preset"] == "k3s" else {}),
        "/data/server": "Directory",
        "/data/server/db": "hidden",
        "/data/server/db/snapshots": "DirectoryOrCreate, writable",
        "/data/server/db/.metadata": "DirectoryOrCreate, writable",
        "/data/server/db/.coordinator": "DirectoryOrCreate, writable",
        "/data/server/tls/etcd": "Directory",
        f"/etc/rancher/{values['preset']}": "DirectoryOrCreate",
        "/etc/rancher/node": "DirectoryOrCreate",
        **UNITS,
    }


@pytest.mark.parametrize("preset", ["k3s", "rke2", "kubeadm"])
def test_a_pod_that_sees_only_its_mounts_makes_a_complete_kit(preset, tmp_path):
    node = tmp_path / "node"
    kits.kubeadm_host(node) if preset == "kubeadm" else kits.server_host(node, preset)

    def kit_in_pod(name, **host):
        for path, kind in mounts(preset=preset, settings=KIT, host=host).items():
            source, target = node / path[1:], tmp_path / name / path[1:]
            target.parent.mkdir(parents=True, exist_ok=True)
            if kind == "hidden":
                shutil.rmtree(target)
            elif kind.startswith("File"):
                shutil.copy(source, target)
            elif source.exists() or kind == "Directory":
                shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
        settings = {"distribution": "k3s", "cluster-config": "off"} if preset == "kubeadm" else {}
        return kits.collect(tmp_path / name, settings=settings, in_pod=True, node_arguments=["server"])

    if preset == "kubeadm":
        [lacking] = kit_in_pod("plain").manifest.missing
        assert lacking.startswith("/etc/enc/enc.yaml (not mounted in this pod")
    kit = kit_in_pod("pod", kitMounts=[{"directory": "/etc/enc"}])
    assert (kit.manifest.kind, kit.manifest.missing) == (preset, [])
    assert kit.read_role("encryption-config") == kits.collect(node).read_role("encryption-config")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"host": {"kitMounts": [{"directory": "/var/lib/kubelet"}]}}, "overlaps /var/lib/kubelet/pods"),
        ({"host": {"kitMounts": [{"directory": "/var/lib/rancher/k3s/server/db/etcd"}]}}, "holds live data"),
        ({"host": {"kitMounts": [{"directory": "/etc"}]}}, "would hide the pod's own /etc/coordinator"),
        ({"host": {"kitMounts": ["/etc/enc"]}}, "kitMounts"),
        ({"settings": {"recovery-kit-to": ["AGE-SECRET-KEY-1HUNTER2"]}}, "give its public half"),
    ],
)
def test_bad_values_for_the_kit_are_refused(values, message):
    done = helm("template", CHART, values={"settings": KIT} | values, check=False)
    assert (done.returncode, message in done.stderr, "HUNTER2" in done.stderr) == (1, True, False)


def test_the_notes_say_how_to_turn_the_kit_on_and_then_how_to_prove_its_key():
    def notes(**values):
        return helm("install", "a", CHART, "--dry-run=client", values=values).stdout.partition("NOTES:")[2]

    assert "Set settings.recovery-kit-to" in notes()
    said = notes(settings=KIT, scope="cluster")
    assert "--identity-file KEY" in said and "only the pod's own node" in said and "is off" not in said
