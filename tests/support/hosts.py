"""A directory tree laid out like a k3s or RKE2 server, and its unit as the k3s installer writes it."""

import shutil

import yaml

TOKEN = "K10abc::server:the-server-password"
UNIT = "etc/systemd/system/k3s.service"


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else yaml.safe_dump(content))
    return path


def write_script(path, commands):
    """Write a shell script that stands for a program."""
    write(path, f"#!/bin/sh\n{commands}\n").chmod(0o755)
    return path


class Host:
    """The configuration and data directories of one server, below a root directory."""

    def __init__(self, root, kind="k3s", data=None):
        self.config = root / "etc/rancher" / kind / "config.yaml"
        self.data = data or root / "var/lib/rancher" / kind
        self.server = self.data / "server"
        self.snapshots = self.server / "db/snapshots"

    def drop_in(self, name, content):
        return write(self.config.with_name("config.yaml.d") / name, content)

    def join(self, rig, node="n1"):
        """Write the files that a running server would have, pointing at the rig's etcd and API server."""
        member, client = rig.etcd[node], rig.etcd.client
        write(self.server / "db/etcd/name", member.name)
        write(self.server / "db/etcd/config", {"listen-client-urls": member.client_url})
        write(self.server / "token", TOKEN + "\n")
        tls = self.server / "tls/etcd"
        tls.mkdir(parents=True)
        for file, name in (
            (client.ca, "server-ca.crt"),
            (client.cert, "client.crt"),
            (client.key, "client.key"),
        ):
            shutil.copy(file, tls / name)
        write(self.server / "cred/admin.kubeconfig", rig.kube.kubeconfig.read_text())
        return self


def install(root, *arguments, variables="", name="k3s"):
    """Write a systemd unit with one quoted argument a line, and its environment file."""
    quoted = "".join(f"\t'{argument}' \\\n" for argument in arguments)
    write(root / f"etc/systemd/system/{name}.service.env", variables)
    return write(
        root / f"etc/systemd/system/{name}.service",
        "[Unit]\nDescription=Lightweight Kubernetes\n\n[Service]\nType=notify\n"
        "EnvironmentFile=-/etc/default/%N\nEnvironmentFile=-/etc/sysconfig/%N\n"
        f"EnvironmentFile=-/etc/systemd/system/{name}.service.env\n"
        "ExecStartPre=/bin/sh -xc '! /usr/bin/systemctl is-enabled --quiet nm-cloud-setup.service'\n"
        f"ExecStart=/usr/local/bin/k3s \\\n    server \\\n{quoted}\n",
    )
