"""What a recovery kit takes from each kind of host, and what it says that it lacks."""

import itertools
import os
import shutil

import pyrage
import pytest
import yaml

from coordinator.backup.kits.changes import note_for
from coordinator.core.errors import TransientError
from coordinator.core.times import now
from coordinator.host import kit_reader
from coordinator.host.kit import pack, unpack
from tests.support.hosts import TOKEN
from tests.support.kits import (
    KUBELET_CLIENT,
    collect,
    encryption_config,
    install_coordinator,
    kubeadm_host,
    link,
    members_at,
    put,
    server_host,
    static_pod,
)

K3S, RKE2 = "/var/lib/rancher/k3s/server", "/var/lib/rancher/rke2/server"
MANIFESTS, PKI = "/etc/kubernetes/manifests", "/etc/kubernetes/pki"
OFF = {"cluster-config": "off"}


def files(kit):
    return {path for path, entry in kit.entries.items() if entry.type != "directory"}


def names(sentences):
    return [sentence.partition(" (")[0] for sentence in sentences]


def mounted(host, *paths):
    """Return a root directory that has only these paths of the host, as a pod has."""
    pod = host.with_name("pod")
    for path in paths:
        source, target = host / path[1:], pod / path[1:]
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copytree(source, target, symlinks=True) if source.is_dir() else shutil.copy(source, target)
    return pod


def add_flags(host, pod, *flags):
    manifest = yaml.safe_load((host / f"{MANIFESTS[1:]}/{pod}.yaml").read_text())
    manifest["spec"]["containers"][0]["command"] += flags
    put(host, f"{MANIFESTS}/{pod}.yaml", manifest)


@pytest.fixture(scope="module")
def kubeadm_template(tmp_path_factory):
    return kubeadm_host(tmp_path_factory.mktemp("kubeadm"))


@pytest.fixture
def kubeadm(kubeadm_template, tmp_path):
    return shutil.copytree(kubeadm_template, tmp_path / "host", symlinks=True)


def test_a_k3s_kit_has_the_keys_the_settings_and_the_files_that_they_name(tmp_path):
    home, secret = "/data/k3s/server", "/starts/with+a/slash"
    config = {
        "kube-apiserver-arg": [
            "audit-policy-file=audit.yaml",
            "audit-log-path=/srv/audit",
            "runtime-config=a/b",
        ],
        "etcd-s3-endpoint-ca": "/srv/s3-ca.pem",
        "etcd-s3-secret-key": secret,
        "write-kubeconfig": "/srv/kubeconfig",
    }
    arguments = (
        "--agent-token-file",
        "/srv/agent",
        "--kube-apiserver-arg=admission-control-config-file=/srv/adm",
    )
    server_host(tmp_path, data_dir="/data/k3s", config=config, arguments=arguments)
    wanted = {
        "/srv/agent": "an agent's token",
        "/srv/s3-ca.pem": "-----BEGIN CERTIFICATE-----",
        "/srv/adm": {"plugins": [{"configuration": {"kubeConfigFile": "/srv/webhook"}}]},
        "/srv/webhook": {"users": [{"user": {"client-key": "/srv/webhook.key"}}]},
        "/srv/webhook.key": "a key",
        "/etc/rancher/k3s/registries.yaml": {"configs": {"mirror": {"tls": {"ca_file": "/srv/mirror.crt"}}}},
        "/srv/mirror.crt": "a CA",
        "/etc/rancher/k3s/config.yaml.d/50-rancher.yaml": {"tls-san": "example"},
        "/etc/systemd/system/k3s.service.d/limits.conf": "[Service]\nEnvironmentFile=/srv/proxy.env\n",
        "/srv/proxy.env": "NO_PROXY=*\n",
        f"{home}/audit.yaml": {"kind": "Policy"},
        f"{home}/manifests/mine.yaml": {"kind": "ConfigMap"},
    }
    unwanted = (
        *("/srv/audit", "/srv/kubeconfig", "/etc/rancher/k3s/config.yaml.d/zz-restore.yaml"),
        *(
            f"{home}/tls/temporary-certs/a.crt",
            f"{home}/cred/.before-recovery-1/passwd",
            f"{home}/db/snapshots/s",
        ),
    )
    for path, content in (wanted | dict.fromkeys(unwanted, "a: b")).items():
        put(tmp_path, path, content)
    (tmp_path / "srv/agent").chmod(0o440)

    kit = collect(tmp_path, members=members_at(n2="10.0.0.2", n1="10.0.0.9"), etcd_version="3.6.5")
    manifest = kit.manifest
    assert (manifest.missing, manifest.left_out) == ([], [])
    usual = {
        "/etc/rancher/node/password",
        "/etc/systemd/system/k3s.service.env",
        f"{home}/tls/etcd/peer-ca.key",
    }
    assert files(kit) >= {
        *wanted,
        *usual,
        *(manifest.paths[role] for role in ("server-config", "server-unit")),
    }
    assert not kit.entries.keys() & {*unwanted, f"{home}/manifests/coredns.yaml", f"{home}/db"}
    assert (manifest.kind, manifest.node, manifest.address) == ("k3s", "n1", "10.0.0.9")
    assert ([member.node for member in manifest.members], manifest.etcd_version) == (["n1", "n2"], "3.6.5")
    assert manifest.server_arguments == ["--cluster-init", "--node-ip", "10.0.0.1", *arguments]
    assert (manifest.paths["server-data"], manifest.under_rancher) == ("/data/k3s", True)
    assert kit.read_role("token") == kit.read(f"{home}/agent-token") == f"{TOKEN}\n".encode()
    assert kit.entries[f"{home}/agent-token"].target == f"{home}/token"
    assert b"aescbckey" in kit.read_role("encryption-config")
    assert [kit.entries[path].mode for path in ("/srv/agent", f"{home}/cred")] == [0o440, 0o700]
    assert kit.entries["/srv/agent"].uid == os.geteuid()
    assert unpack(pack(kit)) == kit


def test_flags_that_no_manifest_can_hold_leave_a_kit_that_opens(tmp_path):
    server_host(tmp_path, config={"kube-apiserver-arg": ["encryption-provider-config=/"]})
    unit = tmp_path / "etc/systemd/system/k3s.service"
    unit.write_bytes(unit.read_bytes().replace(b"10.0.0.1", b"\xff"))
    assert names(unpack(pack(collect(tmp_path))).manifest.missing) == ["/"]


def test_only_a_change_that_matters_changes_the_kit(tmp_path):
    before = pack(collect(server_host(tmp_path)))
    for path in (
        "tls/dynamic-cert.json",
        "tls/dynamic-cert-regenerate",
        "manifests/coredns.yaml",
        "manifests/metrics-server/a.yaml",
        "db/etcd/db",
    ):
        put(tmp_path, f"{K3S}/{path}", "written at a start")
    put(tmp_path, "/etc/rancher/k3s/k3s.yaml", "written at a start")
    os.utime(tmp_path / K3S[1:] / "token", (1, 1))
    assert (
        pack(collect(tmp_path, node_arguments=["server", "--other"], settings=OFF | {"node-name": "n1"}))
        == before
    )
    put(tmp_path, f"{K3S}/token", "rotated")
    assert pack(collect(tmp_path)) != before
    put(tmp_path, "/etc/rancher/k3s/config.yaml.d/zzz-recovery-in-progress.yaml", {"server": ""})
    with pytest.raises(TransientError, match="during a recovery"):
        collect(tmp_path)


def test_an_openrc_host_gives_its_script_and_its_flags(tmp_path):
    shutil.rmtree(server_host(tmp_path) / "etc/systemd")
    put(
        tmp_path,
        "/etc/init.d/k3s",
        'command_args="server --node-ip 10.0.0.5 >>/var/log/k3s.log 2>&1"\n',
        0o755,
    )
    put(tmp_path, "/etc/rancher/k3s/k3s.env", "export K3S_AGENT_TOKEN_FILE=/srv/gone\n")
    kit = collect(tmp_path)
    assert (kit.manifest.paths["server-unit"], kit.manifest.address) == ("/etc/init.d/k3s", "10.0.0.5")
    assert kit.manifest.server_arguments == ["--node-ip", "10.0.0.5"]
    assert kit.read("/etc/rancher/k3s/k3s.env") and kit.manifest.missing == ["/srv/gone (it does not exist)"]


def test_a_pod_on_rke2_takes_the_flags_from_the_annotation_and_nothing_of_its_own(tmp_path):
    host = server_host(tmp_path / "host", "rke2", config={"token": TOKEN, "tls-san": ["a", "b"]})
    put(host, f"{RKE2}/manifests/rke2-canal-config.yaml", {"kind": "HelmChartConfig"})
    put(host, f"{RKE2}/cred/passwd", "for-agents,node,node,rke2:agent\n")
    install_coordinator(host, {"scope": "node"})
    pod = mounted(host, "/etc/rancher", RKE2, "/etc/systemd/system", "/etc/etcd-snapshot-coordinator")
    from_files = "server --node-name n1 --tls-san a --tls-san b --token ******** --node-ip 10.0.0.1"
    typed = (
        "--tls-san c --secrets-encryption true --debug --agent-token ******** --etcd-s3-secret-key ********"
    )

    kit = collect(pod, in_pod=True, node_arguments=f"{from_files} {typed}".split())
    flags = ["--tls-san=c", "--secrets-encryption=true", "--debug", "--agent-token=for-agents"]
    assert (kit.manifest.kind, kit.manifest.arguments_from, kit.manifest.server_arguments) == (
        "rke2",
        "node",
        flags,
    )
    assert (kit.manifest.missing, names(kit.manifest.left_out)) == ([], ["the value of --etcd-s3-secret-key"])
    assert [path for path in files(kit) if "manifests" in path] == [
        f"{RKE2}/manifests/rke2-canal-config.yaml"
    ]
    assert not [path for path in kit.entries if "coordinator" in path]

    masked = ["server", "--datastore-endpoint", "********", "--audit-policy-file", "/srv/audit.yaml"]
    assert collect(pod, in_pod=True, node_arguments=masked).manifest.missing[1:] == [
        "/srv/audit.yaml (not mounted in this pod, or absent)"
    ]
    shutil.rmtree(pod / "etc/rancher/node")
    missing = collect(pod, in_pod=True).manifest.missing
    assert names(missing) == ["the flags of rke2", "/etc/rancher/node/password"]


def test_a_kubeadm_kit_has_what_the_static_pods_and_the_kubelet_need(kubeadm):
    mounts = {"config": ("/etc/haproxy/haproxy.cfg", "/cfg"), "hosts": ("/etc/hosts", "/etc/hosts")}
    wanted = {
        f"{MANIFESTS}/haproxy.yaml": static_pod("haproxy", {"config": "/in/the/image"}, mounts),
        "/etc/haproxy/haproxy.cfg": "frontend",
        "/etc/enc/audit.yaml": {"kind": "Policy"},
        "/etc/default/kubelet": "KUBELET_EXTRA_ARGS=--image-credential-provider-config=/srv/providers.yaml\n",
        "/srv/providers.yaml": {"kind": "CredentialProviderConfig"},
        "/etc/kubernetes/kubeadm-config.yaml": {"kind": "ClusterConfiguration"},
    }
    unwanted = (
        *(
            "/etc/hosts",
            "/etc/kubernetes/tmp/kubeadm-backup-etcd-1/db",
            "/etc/kubernetes/.recovery-1/pki/ca.key",
        ),
        *(f"{PKI}/audit.json", f"{PKI}/../audit-2026-01-01.log", "/var/lib/kubelet/cpu_manager_state"),
    )
    for path, content in (wanted | dict.fromkeys(unwanted, "a: b")).items():
        put(kubeadm, path, content)
    flags = ("--audit-policy-file=/etc/kubernetes/enc/audit.yaml", f"--audit-log-path={PKI}/audit.json")
    add_flags(kubeadm, "kube-apiserver", *flags)

    kit = collect(kubeadm, "cp1")
    assert (kit.manifest.kind, kit.manifest.address) == ("kubeadm", "10.0.0.1")
    assert (kit.manifest.missing, kit.manifest.left_out) == ([], [])
    assert kit.manifest.paths["encryption-config"] == "/etc/enc/enc.yaml"
    drop_in = "/usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf"
    usual = {
        f"{PKI}/etcd/ca.key",
        "/etc/kubernetes/super-admin.conf",
        "/var/lib/kubelet/kubeadm-flags.env",
        drop_in,
    }
    assert files(kit) >= {*wanted, *usual, "/etc/enc/enc.yaml", "/var/lib/kubelet/config.yaml"}
    assert not files(kit) & set(map(os.path.normpath, unwanted))
    assert kit.entries[KUBELET_CLIENT].type == "link" and b"PRIVATE KEY" in kit.read(KUBELET_CLIENT)


def test_a_pod_on_kubeadm_names_what_is_not_mounted(kubeadm):
    pod = mounted(kubeadm, "/etc/kubernetes", "/var/lib/kubelet")
    missing = collect(pod, settings=OFF, in_pod=True).manifest.missing
    assert missing == ["/etc/enc/enc.yaml (not mounted in this pod, or absent)"]
    balancer = static_pod(
        "balancer", {}, {"a": ("/etc/a.conf", "/a"), "b": ("/etc/b.cfg", "/b"), "c": ("/srv/c", "/c")}
    )
    for volume in balancer["spec"]["volumes"][1:]:
        del volume["hostPath"]["type"]
    put(pod, f"{MANIFESTS}/balancer.yaml", balancer)
    assert names(collect(pod, settings=OFF, in_pod=True).manifest.missing[1:]) == [
        "/etc/a.conf",
        "/etc/b.cfg",
    ]
    shutil.rmtree(pod)
    missing = collect(mounted(kubeadm, f"{PKI}/etcd"), settings=OFF, in_pod=True).manifest.missing
    assert {f"{MANIFESTS}/etcd.yaml", "/etc/kubernetes/admin.conf", "/var/lib/kubelet/pki"} <= set(
        names(missing)
    )


def test_a_worker_or_an_agent_has_no_kit(tmp_path):
    assert collect(tmp_path) is None
    for path in (
        f"{PKI}/ca.crt",
        "/etc/kubernetes/kubelet.conf",
        "/etc/rancher/k3s/config.yaml",
        f"{K3S}/db/snapshots/s",
    ):
        put(tmp_path, path, "a: b")
    assert collect(tmp_path) is None and collect(tmp_path, settings=OFF) is None


def test_a_kms_provider_is_named_in_the_note_and_leaves_the_kit_complete(kubeadm):
    config = encryption_config()
    config["resources"][0]["providers"].insert(0, {"kms": {"name": "vault", "endpoint": "unix:///run/kms"}})
    put(kubeadm, "/etc/enc/enc.yaml", config)
    note = note_for(collect(kubeadm), b"", "", [], now())
    assert (note.kms_providers, note.missing) == (["vault"], [])


def test_a_host_in_the_middle_of_a_restore_gives_no_complete_kit(kubeadm):
    top = kubeadm / "etc/kubernetes"
    place = top / "manifests/etcd.yaml"
    for aside in ("manifests.stopped", ".before-recovery-1/manifests", "manifests/.before-recovery-1"):
        (top / aside).mkdir(parents=True)
        place = place.rename(top / aside / "etcd.yaml")
        with pytest.raises(TransientError, match="during a restore"):
            collect(kubeadm)
    place.unlink()
    assert collect(kubeadm).manifest.missing == [f"{MANIFESTS}/etcd.yaml (it does not exist)"]


def test_the_coordinators_own_files_are_taken_but_never_an_identity(tmp_path):
    own, ssh_key = "/etc/etcd-snapshot-coordinator", "-----BEGIN OPENSSH PRIVATE KEY-----\nabc\n"
    settings = {
        "identity-file": f"{own}/ssh",
        "destinations": [{"secret-key-file": "/srv/s3"}],
        "api-tls-key": "/gone",
    }
    install_coordinator(server_host(tmp_path), settings)
    for path in (f"{own}/ssh", f"{own}/ssh.bak"):
        put(tmp_path, path, ssh_key)
    put(tmp_path, "/etc/rancher/k3s/age.key", f"# a key\n{pyrage.x25519.Identity.generate()}\n")
    for path in (f"{own}/token", "/srv/s3"):
        put(tmp_path, path, "a secret")

    kit = collect(tmp_path)
    unit = "/etc/systemd/system/etcd-snapshot-coordinator.service"
    assert kit.manifest.coordinator_files == [f"{own}/config.yaml", f"{own}/token", unit, "/srv/s3"]
    assert (kit.manifest.paths["coordinator-unit"], kit.manifest.missing) == (unit, [])
    assert b"OPENSSH" not in pack(kit) and b"AGE-SECRET-KEY" not in pack(kit)


def test_odd_files_are_passed_over_and_links_that_leave_the_kit_become_files(kubeadm):
    os.mkfifo(kubeadm / PKI[1:] / "fifo")
    links = {"loop": "loop", "up": "..", "root": "/", "nowhere": "/gone", "outside.crt": "/srv/outside.crt"}
    for name, target in links.items():
        link(kubeadm, f"{PKI}/{name}", target)
    put(kubeadm, "/srv/outside.crt", "outside")
    os.truncate(put(kubeadm, f"{PKI}/dump", ""), 8 << 30)
    put(kubeadm, "/etc/kubernetes/two\nlines", "")
    (kubeadm / PKI[1:] / "etcd").rename(kubeadm / "srv/etcd")
    link(kubeadm, f"{PKI}/etcd", "/srv/etcd")

    kit = collect(kubeadm)
    assert kit.manifest.missing == [] and unpack(pack(kit)) == kit
    odd = {f"{PKI}/{name}" for name in ("fifo", "dump", "loop", "up", "root", "nowhere")}
    assert set(names(kit.manifest.left_out)) == {*odd, ascii("/etc/kubernetes/two\nlines")}
    assert kit.entries[f"{PKI}/outside.crt"].content == b"outside" and kit.read(f"{PKI}/etcd/ca.key")
    assert "/srv" not in kit.entries


def test_what_is_needed_and_unreadable_too_large_or_restless_is_missing(kubeadm, monkeypatch):
    real, counter = kit_reader.read_small_file, itertools.count()

    def read(path, limit):
        if path.name in ("sa.key", "super-admin.conf"):
            raise PermissionError(13, "Permission denied")
        if path.name == "ca.key" and next(counter) == 0:
            return b"half written"
        return str(next(counter)).encode() if path.name == "sa.pub" else real(path, limit)

    monkeypatch.setattr(kit_reader, "read_small_file", read)
    os.truncate(kubeadm / PKI[1:] / "apiserver.crt", 8 << 30)
    kit = collect(kubeadm)
    assert kit.manifest.missing == [
        f"{PKI}/sa.pub (it keeps changing)",
        f"{PKI}/sa.key (permission denied)",
        f"{PKI}/apiserver.crt (it is larger than 4 MiB)",
    ]
    assert kit.manifest.left_out == ["/etc/kubernetes/super-admin.conf (permission denied)"]
    assert all(b"PRIVATE KEY" in kit.read(f"{PKI}/{name}") for name in ("ca.key", "etcd/ca.key"))


@pytest.mark.parametrize(("limit", "value"), [("MAX_ENTRIES", 70), ("MAX_TOTAL_BYTES", 40_000)])
def test_extra_files_do_not_crowd_out_needed_ones(kubeadm, monkeypatch, limit, value):
    monkeypatch.setattr(kit_reader, limit, value)
    for number in range(50):
        put(kubeadm, f"/etc/kubernetes/a-backup/{number}", "x" * 1000)
    install_coordinator(kubeadm, {"scope": "node"})
    kit = collect(kubeadm)
    assert kit.manifest.missing == [] and "a kit holds at most" in kit.manifest.left_out[0]
    assert kit.read_role("coordinator-config") and kit.read("/etc/kubernetes/super-admin.conf")
    assert len(kit.manifest.left_out) <= 21 and len(files(kit)) < 70
