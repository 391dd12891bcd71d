"""Builds and runs kine, through which a k3s server keeps its data in SQLite.

`kine_module` pins it. It is built without cgo, so it has SQLite as translated to Go, where k3s links SQLite's
C code. `python -m coordinator.rig.kine` builds it and prints its path.
"""

import socket
import sys
from pathlib import Path

from coordinator.core.errors import CoordinatorError
from coordinator.rig import binaries, go_builds
from coordinator.rig.process import Command, Server

_MODULE = Path(__file__).with_name("kine_module")
# kine's defaults, which it uses only together with its default path.
_PARAMETERS = "_journal_mode=WAL&_busy_timeout=30000&_synchronous=NORMAL&_txlock=immediate&cache=shared"


def program() -> Path:
    """Build kine unless it is cached, and return its path."""
    directory = go_builds.cache_directory("kine", _MODULE)

    def build() -> None:
        go_builds.build("kine", _MODULE, directory, "tool", remedy="then try again")

    binaries.fill_once(directory, "kine.lock", build)
    return directory / "kine"


class Kine(Server):
    """One kine process on the SQLite database at `path`. It serves etcd's API at `url`, without TLS."""

    def __init__(self, path: Path, log_file: Path, host: str, port: int) -> None:
        super().__init__("kine", log_file)
        self.path, self.host, self.port = path, host, port
        self.url = f"http://{host}:{port}"
        self.extra_args: list[str] = []

    def command(self) -> Command:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        return [
            program(),
            f"--endpoint=sqlite://{self.path}?{_PARAMETERS}",
            f"--listen-address={self.host}:{self.port}",
            "--metrics-bind-address=0",
            *self.extra_args,
        ]

    def ready(self) -> bool:
        with socket.socket() as probe:  # It listens once the database is set up.
            return probe.connect_ex((self.host, self.port)) == 0


if __name__ == "__main__":
    try:
        print(program())
    except CoordinatorError as failure:
        sys.exit(str(failure))
