"""Control-plane hosts of k3s, RKE2 and kubeadm as directory trees with real certificates, and their kits."""

import base64
import ipaddress
import json
import os
from datetime import UTC, datetime, timedelta
from unittest import mock

import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from coordinator.config.server import discovery
from coordinator.config.settings import load
from coordinator.core import age, names
from coordinator.host.kit import KitMember, pack
from coordinator.host.kit_files import ClusterFacts, collect_kit
from coordinator.repository.kits import KitNote, put_kit
from tests.support.hosts import TOKEN, install

CLUSTER_UID = "11111111-2222-3333-4444-555555555555"
AT_REST_KEY = base64.b64encode(b"the at-rest key of 32 characters").decode()
KUBELET_CLIENT = "/var/lib/kubelet/pki/kubelet-client-current.pem"


def put(root, path, content, mode=0o600):
    """Write the host's file at the absolute `path`. Content that is not text or bytes becomes YAML."""
    file = root / str(path).lstrip("/")
    file.parent.mkdir(parents=True, exist_ok=True)
    text = content if isinstance(content, str | bytes) else yaml.safe_dump(content)
    file.write_bytes(text if isinstance(text, bytes) else text.encode())
    file.chmod(mode)
    return file


def link(root, path, target):
    file = root / path.lstrip("/")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.unlink(missing_ok=True)
    file.symlink_to(target)


def encryption_config(*keys, provider="aescbc"):
    """Return an EncryptionConfiguration with these pairs of name and base64 secret."""
    listed = [{"name": name, "secret": secret} for name, secret in keys or [("key1", AT_REST_KEY)]]
    return {
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "EncryptionConfiguration",
        "resources": [
            {"resources": ["secrets"], "providers": [{provider: {"keys": listed}}, {"identity": {}}]}
        ],
    }


def _key_pem(key):
    traditional = serialization.PrivateFormat.TraditionalOpenSSL
    return key.private_bytes(serialization.Encoding.PEM, traditional, serialization.NoEncryption())


def _alternative_name(host):
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


class Pki:
    """The CAs and the service account key of one cluster. Give the same one to each of its hosts."""

    def __init__(self):
        self._authorities = {}
        self._service_key = ec.generate_private_key(ec.SECP256R1())
        self.service_key = _key_pem(self._service_key)
        self.service_public_key = self._service_key.public_key().public_bytes(
            serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
        )

    def authority(self, name):
        """Return the PEM certificate and key of a CA, which is made on first use."""
        if name not in self._authorities:
            key = ec.generate_private_key(ec.SECP256R1())
            subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
            usage = x509.KeyUsage(True, False, True, False, False, True, False, False, False)
            builder = self._builder(subject, subject, key, key, is_ca=True).add_extension(
                usage, critical=True
            )
            self._authorities[name] = builder.sign(key, hashes.SHA256()), key
        certificate, key = self._authorities[name]
        return certificate.public_bytes(serialization.Encoding.PEM), _key_pem(key)

    def issue(self, authority, name, *hosts, group=None):
        """Return a PEM certificate and key for a client, and with `hosts` for a server too."""
        self.authority(authority)
        issuer, signer = self._authorities[authority]
        key = ec.generate_private_key(ec.SECP256R1())
        parts = [(NameOID.ORGANIZATION_NAME, group), (NameOID.COMMON_NAME, name)]
        subject = x509.Name([x509.NameAttribute(oid, value) for oid, value in parts if value])
        usages = [ExtendedKeyUsageOID.CLIENT_AUTH, *([ExtendedKeyUsageOID.SERVER_AUTH] if hosts else [])]
        builder = self._builder(issuer.subject, subject, key, signer, is_ca=False)
        builder = builder.add_extension(x509.ExtendedKeyUsage(usages), critical=False)
        if hosts:
            listed = list(map(_alternative_name, dict.fromkeys(hosts)))
            builder = builder.add_extension(x509.SubjectAlternativeName(listed), critical=False)
        return builder.sign(signer, hashes.SHA256()).public_bytes(serialization.Encoding.PEM), _key_pem(key)

    @staticmethod
    def _builder(issuer, subject, key, signer, *, is_ca):
        now, public = datetime.now(UTC), key.public_key()
        period = now - timedelta(days=1), now + timedelta(days=365)
        return (
            x509.CertificateBuilder(issuer, subject, public, x509.random_serial_number(), *period)
            .add_extension(x509.BasicConstraints(is_ca, None), critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)
            .add_extension(
                x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False
            )
        )


def _put_pair(root, stem, pair):
    put(root, f"{stem}.crt", pair[0], 0o644)
    put(root, f"{stem}.key", pair[1])


def _kubeconfig(url, ca, user):
    """`user` is a pair of PEM certificate and key, or the path of a file that holds both."""
    encoded = lambda pem: base64.b64encode(pem).decode()  # noqa: E731
    if isinstance(user, str):
        credentials = {"client-certificate": user, "client-key": user}
    else:
        credentials = {"client-certificate-data": encoded(user[0]), "client-key-data": encoded(user[1])}
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [
            {"name": "kubernetes", "cluster": {"server": url, "certificate-authority-data": encoded(ca)}}
        ],
        "users": [{"name": "user", "user": credentials}],
        "contexts": [{"name": "default", "context": {"cluster": "kubernetes", "user": "user"}}],
        "current-context": "default",
    }


def server_host(
    root,
    kind="k3s",
    *,
    node="n1",
    address="10.0.0.1",
    pki=None,
    token=TOKEN,
    data_dir=None,
    arguments=(),
    config=(),
):
    """Write the files of a k3s or RKE2 server that has run. `config` adds keys to its config.yaml."""
    pki, data = pki or Pki(), data_dir or f"/var/lib/rancher/{kind}"
    home, password = f"{data}/server", token.rpartition(":")[2]
    settings = {"node-name": node, **({"data-dir": data_dir} if data_dir else {}), **dict(config)}
    put(root, f"/etc/rancher/{kind}/config.yaml", settings)
    put(root, "/etc/rancher/node/password", f"the-password-of-{node}\n")
    if kind == "k3s":
        install(
            root, "--cluster-init", "--node-ip", address, *arguments, variables=f"K3S_TOKEN='{password}'\n"
        )
        put(root, f"{home}/manifests/coredns.yaml", {"kind": "Deployment"})
    else:
        put(root, f"/etc/rancher/{kind}/config.yaml.d/10-address.yaml", {"node-ip": address})
        command = " ".join(["/usr/local/bin/rke2 server", *arguments])
        unit = f"[Service]\nEnvironmentFile=-/etc/default/%N\nExecStart={command}\n"
        put(root, "/usr/local/lib/systemd/system/rke2-server.service", unit, 0o644)
        put(
            root,
            f"{home}/manifests/rke2-coredns.yaml",
            {"kind": "HelmChart", "spec": {"chartContent": "H4sI"}},
        )
        put(root, f"{data}/agent/pod-manifests/etcd.yaml", {"kind": "Pod"})
    put(root, f"{home}/token", token + "\n")
    for name in ("node-token", "agent-token"):
        link(root, f"{home}/{name}", f"{home}/token")
    for name in ("server-ca", "client-ca", "request-header-ca", "etcd/server-ca", "etcd/peer-ca"):
        _put_pair(root, f"{home}/tls/{name}", pki.authority(name))
    hosts = (node, "localhost", "127.0.0.1", address)
    admin = pki.issue("client-ca", "system:admin", group="system:masters")
    for name, pair in {
        "client-admin": admin,
        "serving-kube-apiserver": pki.issue("server-ca", "kube-apiserver", "kubernetes", *hosts),
        "etcd/client": pki.issue("etcd/server-ca", "etcd-client"),
        "etcd/server-client": pki.issue("etcd/server-ca", "etcd-server", *hosts),
        "etcd/peer-server-client": pki.issue("etcd/peer-ca", "etcd-peer", *hosts),
    }.items():
        _put_pair(root, f"{home}/tls/{name}", pair)
    put(root, f"{home}/tls/service.key", pki.service_key)
    put(root, f"{home}/tls/dynamic-cert.json", "{}")
    put(
        root,
        f"{home}/cred/passwd",
        f"{password},node,node,{kind}:agent\n{password},server,server,{kind}:server\n",
    )
    put(
        root, f"{home}/cred/encryption-config.json", json.dumps(encryption_config(("aescbckey", AT_REST_KEY)))
    )
    kubeconfig = _kubeconfig("https://127.0.0.1:6443", pki.authority("server-ca")[0], admin)
    for path in (f"{home}/cred/admin.kubeconfig", f"/etc/rancher/{kind}/{kind}.yaml"):
        put(root, path, kubeconfig)
    put(root, f"{home}/db/etcd/name", f"{node}-0a1b2c3d")
    put(root, f"{home}/db/etcd/config", {"listen-client-urls": "https://127.0.0.1:2379"})
    for directory in ("", "/tls", "/tls/etcd", "/cred", "/db", "/manifests"):
        (root / f"{home}{directory}".lstrip("/")).chmod(0o700)
    return root


def static_pod(name, flags, mounts, image="registry.example/image:v1.34.3"):
    """Return a manifest as kubeadm writes it. `mounts` gives the host's path and the mount point by name."""
    kinds = {
        key: "FileOrCreate" if path.endswith(".conf") else "DirectoryOrCreate"
        for key, (path, _) in mounts.items()
    }
    container = {
        "name": name,
        "image": image,
        "command": [name, *(f"--{flag}={value}" for flag, value in flags.items())],
        "volumeMounts": [{"name": key, "mountPath": point} for key, (_, point) in mounts.items()],
    }
    volumes = [
        {"name": key, "hostPath": {"path": path, "type": kinds[key]}} for key, (path, _) in mounts.items()
    ]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": name,
            "namespace": "kube-system",
            "labels": {"component": name, "tier": "control-plane"},
        },
        "spec": {"hostNetwork": True, "containers": [container], "volumes": volumes},
    }


def kubeadm_host(
    root, *, node="cp1", address="10.0.0.1", pki=None, members=None, endpoint=None, encryption=None
):
    """Write the files of a kubeadm control-plane host. `members` gives each member's address by its name.

    Its EncryptionConfiguration is /etc/enc/enc.yaml, which the API server sees in /etc/kubernetes/enc.
    """
    pki, top, certs = pki or Pki(), "/etc/kubernetes", "/etc/kubernetes/pki"
    local = f"https://{address}:6443"
    shared = f"https://{endpoint}:6443" if endpoint else local
    for name in ("ca", "front-proxy-ca", "etcd/ca"):
        _put_pair(root, f"{certs}/{name}", pki.authority(name))
    hosts = (node, "localhost", address, "127.0.0.1")
    api_names = (node, "kubernetes", "kubernetes.default.svc", "10.96.0.1", address, endpoint or address)
    for name, pair in {
        "apiserver": pki.issue("ca", "kube-apiserver", *api_names),
        "apiserver-kubelet-client": pki.issue("ca", "kube-apiserver-kubelet-client"),
        "apiserver-etcd-client": pki.issue("etcd/ca", "kube-apiserver-etcd-client"),
        "front-proxy-client": pki.issue("front-proxy-ca", "front-proxy-client"),
        "etcd/server": pki.issue("etcd/ca", node, *hosts),
        "etcd/peer": pki.issue("etcd/ca", node, *hosts),
        "etcd/healthcheck-client": pki.issue("etcd/ca", "kube-etcd-healthcheck-client"),
    }.items():
        _put_pair(root, f"{certs}/{name}", pair)
    put(root, f"{certs}/sa.key", pki.service_key)
    put(root, f"{certs}/sa.pub", pki.service_public_key)
    for name, (url, user) in {
        "admin": (shared, pki.issue("ca", "kubernetes-admin", group="kubeadm:cluster-admins")),
        "super-admin": (shared, pki.issue("ca", "kubernetes-super-admin", group="system:masters")),
        "controller-manager": (local, pki.issue("ca", "system:kube-controller-manager")),
        "scheduler": (local, pki.issue("ca", "system:kube-scheduler")),
        "kubelet": (local, KUBELET_CLIENT),
    }.items():
        put(root, f"{top}/{name}.conf", _kubeconfig(url, pki.authority("ca")[0], user))
    put(root, "/etc/enc/enc.yaml", encryption or encryption_config())
    for name, pod in _control_plane(node, address, members or {node: address}).items():
        put(root, f"{top}/manifests/{name}.yaml", pod)
    _put_kubelet(root, address, pki.issue("ca", f"system:node:{node}", group="system:nodes"))
    return root


def _control_plane(node, address, members):
    top, certs = "/etc/kubernetes", "/etc/kubernetes/pki"
    etcd = {
        "name": node,
        "data-dir": "/var/lib/etcd",
        "advertise-client-urls": f"https://{address}:2379",
        "initial-advertise-peer-urls": f"https://{address}:2380",
        "initial-cluster": ",".join(f"{name}=https://{at}:2380" for name, at in members.items()),
        "listen-client-urls": f"https://127.0.0.1:2379,https://{address}:2379",
        "listen-metrics-urls": "http://127.0.0.1:2381",
        "listen-peer-urls": f"https://{address}:2380",
    }
    for prefix, name in (("", "server"), ("peer-", "peer")):
        etcd |= {
            f"{prefix}cert-file": f"{certs}/etcd/{name}.crt",
            f"{prefix}key-file": f"{certs}/etcd/{name}.key",
            f"{prefix}trusted-ca-file": f"{certs}/etcd/ca.crt",
            f"{prefix}client-cert-auth": "true",
        }
    api_server = {
        "advertise-address": address,
        "secure-port": 6443,
        "client-ca-file": f"{certs}/ca.crt",
        "encryption-provider-config": f"{top}/enc/enc.yaml",
        "etcd-servers": "https://127.0.0.1:2379",
        "etcd-cafile": f"{certs}/etcd/ca.crt",
        "etcd-certfile": f"{certs}/apiserver-etcd-client.crt",
        "etcd-keyfile": f"{certs}/apiserver-etcd-client.key",
        "service-account-key-file": f"{certs}/sa.pub",
        "service-account-signing-key-file": f"{certs}/sa.key",
        "tls-cert-file": f"{certs}/apiserver.crt",
        "tls-private-key-file": f"{certs}/apiserver.key",
    }
    manager = {"kubeconfig": f"{top}/controller-manager.conf", "cluster-signing-key-file": f"{certs}/ca.key"}
    scheduler = {"kubeconfig": f"{top}/scheduler.conf"}
    pki_mount = {"k8s-certs": (certs, certs), "ca-certs": ("/etc/ssl/certs", "/etc/ssl/certs")}
    etcd_mounts = {"etcd-data": ("/var/lib/etcd",) * 2, "etcd-certs": (f"{certs}/etcd",) * 2}
    return {
        "etcd": static_pod("etcd", etcd, etcd_mounts, "registry.example/etcd:3.6.5-0"),
        "kube-apiserver": static_pod(
            "kube-apiserver", api_server, pki_mount | {"enc": ("/etc/enc", f"{top}/enc")}
        ),
        "kube-controller-manager": static_pod(
            "kube-controller-manager", manager, pki_mount | {"kubeconfig": (manager["kubeconfig"],) * 2}
        ),
        "kube-scheduler": static_pod(
            "kube-scheduler", scheduler, {"kubeconfig": (scheduler["kubeconfig"],) * 2}
        ),
    }


def _put_kubelet(root, address, client):
    rotated = "/var/lib/kubelet/pki/kubelet-client-2026-01-01-00-00-00.pem"
    put(root, rotated, b"".join(client))
    link(root, KUBELET_CLIENT, rotated)
    config = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"x509": {"clientCAFile": "/etc/kubernetes/pki/ca.crt"}},
        "resolvConf": "/run/systemd/resolve/resolv.conf",
        "staticPodPath": "/etc/kubernetes/manifests",
    }
    put(root, "/var/lib/kubelet/config.yaml", config, 0o644)
    put(root, "/var/lib/kubelet/kubeadm-flags.env", f'KUBELET_KUBEADM_ARGS="--node-ip={address}"\n', 0o644)
    put(root, "/usr/lib/systemd/system/kubelet.service", "[Service]\nExecStart=/usr/bin/kubelet\n", 0o644)
    drop_in = (
        '[Service]\nEnvironment="KUBELET_KUBECONFIG_ARGS=--kubeconfig=/etc/kubernetes/kubelet.conf '
        '--bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf"\n'
        'Environment="KUBELET_CONFIG_ARGS=--config=/var/lib/kubelet/config.yaml"\n'
        "EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env\nEnvironmentFile=-/etc/default/kubelet\nExecStart=\n"
        "ExecStart=/usr/bin/kubelet $KUBELET_KUBECONFIG_ARGS $KUBELET_CONFIG_ARGS $KUBELET_KUBEADM_ARGS "
        "$KUBELET_EXTRA_ARGS\n"
    )
    put(root, "/usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf", drop_in, 0o644)


def install_coordinator(root, settings):
    """Write the coordinator's own unit and its settings file, as docs/deploy.md does."""
    config = "/etc/etcd-snapshot-coordinator/config.yaml"
    unit = f"[Service]\nExecStart=/opt/etcd-snapshot-coordinator/bin/coordinator serve --config {config}\n"
    put(root, "/etc/systemd/system/etcd-snapshot-coordinator.service", unit, 0o644)
    return put(root, config, settings)


def members_at(**addresses):
    """Return the members of a cluster, from each node's address."""
    return [
        KitMember(name=node, node=node, peer_urls=[f"https://{at}:2380"]) for node, at in addresses.items()
    ]


def collect(root, node=None, *, settings=(), in_pod=False, **facts):
    """Collect the kit of the host at `root`. `facts` are those of `ClusterFacts`, and `settings` flags."""
    flags = {**({"node-name": node} if node else {}), **dict(settings)}
    environment = {"KUBERNETES_SERVICE_HOST": "127.0.0.1"} if in_pod else {}
    with mock.patch.object(discovery, "ROOT", root):
        return collect_kit(
            load(flags, environment).settings, ClusterFacts(**{"cluster_uid": CLUSTER_UID} | facts)
        )


async def store_kit(store, kit, recipient, *, time=None):
    """Encrypt a kit to an age public key, and put it into a repository. Return the `StoredKit`."""
    manifest, token = kit.manifest, kit.read_role("token")
    note = KitNote(
        node=manifest.node,
        time=(time or datetime.now(UTC)).replace(microsecond=0),
        cluster_kind=manifest.kind,
        cluster_uid=manifest.cluster_uid,
        kubernetes_version=manifest.kubernetes_version,
        distribution_version=manifest.distribution_version,
        etcd_version=manifest.etcd_version,
        token_hash=names.token_hash(token.decode()) if token else "",
        members=[member.node for member in manifest.members],
        recipients=[str(recipient)],
        missing=manifest.missing,
        content_digest=os.urandom(8).hex(),
    )
    return await put_kit(store, note, age.encrypt_bytes(pack(kit), [age.parse_recipient(str(recipient))]))
