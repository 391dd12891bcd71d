"""The commands of compose.yaml's services. The RIG_* variables in that file give each server's address."""

import hashlib
import os
import secrets
import socket
import sys
from pathlib import Path

import click
import yaml

from coordinator.core.errors import CoordinatorError
from coordinator.rig.certificates import Authority, Identity
from coordinator.rig.instance import BlockingApiClient, write_config
from coordinator.rig.kube import ApiServer
from coordinator.rig.member import EtcdProcess, initial_cluster
from coordinator.rig.process import RigError, child_environment
from coordinator.rig.s3 import Minio

SIMULTANEOUS_POSTS = 20


class Layout:
    """The servers of compose.yaml, as its RIG_* variables describe them. None is started here."""

    def __init__(self) -> None:
        self.credentials, data = Path(_variable("CREDENTIALS")), Path(_variable("DATA"))
        self.config_file = self.credentials / "coordinator.yaml"
        self.members = []
        pairs = zip(_addresses("ETCD_CLIENTS"), _addresses("ETCD_PEERS"), strict=True)
        for number, ((host, port), (_, peer_port)) in enumerate(pairs, 1):
            node = f"n{number}"
            name = f"{node}-{hashlib.sha256(node.encode()).hexdigest()[:8]}"  # The same in every container.
            identity = Identity.at(self.credentials, node)
            self.members.append(EtcdProcess(node, name, data, host, (port, peer_port), identity))
        for member in self.members:
            member.initial_cluster = initial_cluster(self.members)
        endpoints = [member.client_url for member in self.members]
        client = Identity.at(self.credentials, "client")
        self.kube = ApiServer(data, self.credentials, *_addresses("KUBE_APISERVER")[0], endpoints, client)
        self.minio = Minio(data, *_addresses("MINIO")[0])
        if self.config_file.exists():
            self.minio.secret_key = self.secret("etcd-s3-secret-key")

    def secret(self, name: str) -> str:
        return str(yaml.safe_load(self.config_file.read_text())[name])

    def server(self, name: str) -> EtcdProcess | ApiServer | Minio:
        servers: dict[str, EtcdProcess | ApiServer | Minio] = {member.node: member for member in self.members}
        servers |= {"kube": self.kube, "s3": self.minio}
        if name not in servers:
            raise RigError(f"there is no server {name!r}", f"choose from {', '.join(servers)}")
        return servers[name]


def _variable(name: str) -> str:
    if not (value := os.environ.get(f"RIG_{name}")):
        raise RigError(f"RIG_{name} is not set", "run this through compose.yaml")
    return value


def _addresses(name: str) -> list[tuple[str, int]]:
    pairs = (address.rpartition(":") for address in _variable(name).split(","))
    return [(host, int(port)) for host, _, port in pairs]


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
def credentials() -> None:
    """Make the certificates, tokens and keys, unless they exist."""
    layout = Layout()
    if layout.config_file.exists():
        return
    authority = Authority(layout.credentials)
    authority.issue("client")
    for member in layout.members:
        authority.issue(member.node, member.host)
    layout.kube.issue_credentials(authority)
    secret_settings = {
        "api-token": secrets.token_hex(16),
        "etcd-s3-access-key": layout.minio.access_key,
        "etcd-s3-secret-key": layout.minio.secret_key,
    }
    write_config(layout.config_file, secret_settings)  # Last, as it marks the set complete.


@main.command()
@click.argument("name")
def serve(name: str) -> None:
    """Run the named server in place of this process."""
    server = Layout().server(name)
    server.bind = socket.gethostbyname(server.host)  # etcd and kube-apiserver bind addresses, not names.
    command = [str(part) for part in server.command()]
    os.execve(command[0], command, child_environment(server.env))


@main.command()
@click.argument("name")
def health(name: str) -> None:
    """Exit with 0 if the server is ready."""
    sys.exit(0 if Layout().server(name).ready() else 1)


@main.command()
def seed() -> None:
    """Create the Nodes and the bucket, unless they exist."""
    layout, bucket = Layout(), _variable("BUCKET")
    # `compose run` repeats this service beside a running coordinator. The bucket marks it done.
    if bucket not in {entry["Name"] for entry in layout.minio.client.list_buckets()["Buckets"]}:
        layout.kube.create_nodes(layout.members)
        layout.minio.create_bucket(bucket)


@main.command()
@click.option("--scope", type=click.Choice(["cluster", "node"]), default="cluster")
@click.option("--api", "address", required=True, help="The host and port of a coordinator.")
def test(scope: str, address: str) -> None:
    """Run the acceptance scenario."""
    from coordinator.rig.scenario import Scenario  # It loads gRPC, which would slow each health check.

    layout = Layout()
    api = BlockingApiClient(f"http://{address}", layout.secret("api-token"))
    scenario = Scenario(
        api, layout.kube, layout.minio, [member.node for member in layout.members], click.echo, scope
    )
    click.echo("Waiting for a tick of the schedule.")
    scenario.run()
    scenario.burst(SIMULTANEOUS_POSTS)
    click.echo("Passed.")


if __name__ == "__main__":
    try:
        main()
    except CoordinatorError as error:
        sys.exit(f"Error: {error}")
