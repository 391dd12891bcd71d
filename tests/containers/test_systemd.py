"""The unit under real systemd, on a host whose files and etcd are laid out like a k3s server's."""

import json

import pyrage
import pytest
import yaml

from coordinator.rig.certificates import Authority
from tests.containers.hosts import Host
from tests.containers.manual import block, install_bundle
from tests.support import wait_until

pytestmark = [pytest.mark.containers, pytest.mark.timeout(1800)]

UNIT = "etcd-snapshot-coordinator"
SERVER = "/var/lib/rancher/k3s/server"
TLS = f"{SERVER}/tls/etcd"
K3S_UNIT = "/etc/systemd/system/k3s.service"
NAME = "s1-0a1b2c3d"
ETCD = {
    "name": NAME,
    "data-dir": f"{SERVER}/db/etcd",
    "listen-client-urls": "https://127.0.0.1:2379",
    "advertise-client-urls": "https://127.0.0.1:2379",
    "client-transport-security": {
        "cert-file": f"{TLS}/client.crt",
        "key-file": f"{TLS}/client.key",
        "trusted-ca-file": f"{TLS}/server-ca.crt",
        "client-cert-auth": True,
    },
}


@pytest.fixture
def host(images, bundle, tmp_path):
    host = Host(images.docker, images.hosts["node"], "s1", "--network=none")
    try:
        host.start()
        identity = Authority(tmp_path).issue("client")
        for file, name in (
            (identity.ca, "server-ca.crt"),
            (identity.cert, "client.crt"),
            (identity.key, "client.key"),
        ):
            host.write(f"{TLS}/{name}", file.read_text())
        for name in ("token", "tls/server-ca.crt", "tls/server-ca.key", "cred/passwd"):
            host.write(f"{SERVER}/{name}", f"the server's {name}\n")
        host.write("/etc/rancher/node/password", "the node's password\n")
        host.write(f"{SERVER}/db/etcd/name", NAME)
        host.write(f"{SERVER}/db/etcd/config", yaml.safe_dump(ETCD))
        host.write(K3S_UNIT, "[Service]\nExecStart=/usr/local/bin/k3s server\n")
        host.write("/etc/rancher/k3s/config.yaml", "etcd-disable-snapshots: true\n")
        install_bundle(host, bundle)
        host.sh(
            f"ln -s /opt/{UNIT}/deploy deploy\n"
            f"systemd-run --unit=etcd /opt/{UNIT}/bin/etcd --config-file {SERVER}/db/etcd/config"
        )
        yield host
        print(host.sh(f"journalctl --unit={UNIT} --lines=80"))  # pytest shows this only for a failed test.
    finally:
        host.remove()


def test_the_unit_saves_drills_keeps_a_kit_restarts_and_cannot_write_to_etcds_data(host):
    settings = yaml.safe_load(block("deploy.md", "api-listen: 0.0.0.0:9579"))
    settings |= {"catalog": "off", "disk-reserve": 0}
    settings |= {"etcd-snapshot-schedule-cron": "@every 10s", "drill-schedule-cron": "@every 10s"}
    key = pyrage.x25519.Identity.generate()
    settings["recovery-kit-to"] = str(key.to_public())
    host.write("age.key", f"{key}\n")
    host.write("config.yaml", yaml.safe_dump(settings))
    host.sh(block("deploy.md", "openssl rand"))
    host.sh(block("deploy.md", "systemctl enable --now"))

    def show(name):
        return host.sh(f"systemctl show --value --property={name} {UNIT}")

    def drill_results():
        notes = host.run(
            f"cat {SERVER}/db/.metadata/coordinator.drill.* | tr -d '\\n' | sed 's/}}{{/}},{{/g'"
        )
        return {(note["result"], note["depth"]) for note in json.loads(f"[{notes.stdout}]")}

    wait_until(
        lambda: ("good", "boot") in drill_results(), "a drill that boots a copy", timeout=180, interval=1
    )
    config = f"--config /etc/{UNIT}/config.yaml"
    extract = f"coordinator kit extract {config} --identity-file age.key --to kit"
    wait_until(lambda: host.run(extract).returncode == 0, "a recovery kit", timeout=120, interval=1)
    for path in (f"{SERVER}/token", K3S_UNIT, f"/etc/{UNIT}/tls.key", f"/etc/systemd/system/{UNIT}.service"):
        assert host.sh(f"cat kit{path}") == host.sh(f"cat {path}")

    def protected():
        status = json.loads(host.run(f"coordinator status {config} -o json").stdout)
        print(status["reasons"])
        return (status["verdict"], status["serving"]) == ("protected", True)

    wait_until(protected, "the status protected", timeout=120, interval=2)

    first = show("MainPID")
    for path in (f"{SERVER}/db/etcd", f"{SERVER}/tls", "/etc"):
        assert "Read-only file system" in host.run(f"nsenter --mount --target {first} touch {path}/x").stderr

    host.sh(f"kill -KILL {first}")
    wait_until(lambda: show("MainPID") not in ("0", first), "systemd to restart it", timeout=60, interval=1)
    before = set(host.sh(f"ls {SERVER}/db/snapshots").split())
    wait_until(lambda: set(host.sh(f"ls {SERVER}/db/snapshots").split()) - before, "a save", 90, interval=1)
    host.sh(f"systemctl stop {UNIT}")
    assert (show("Result"), show("ExecMainStatus"), show("NRestarts")) == ("success", "0", "1")
