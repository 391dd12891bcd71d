"""A server's unit, in the form in which the k3s installer writes it."""

from tests.support.hosts import write

UNIT = "etc/systemd/system/k3s.service"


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
