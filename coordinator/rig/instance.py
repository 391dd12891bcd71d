"""Runs the coordinator as a child process, the way a user runs it."""

import secrets
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from coordinator.rig import network, process
from coordinator.rig.certificates import write_private

COORDINATOR = (sys.executable, "-m", "coordinator")


class BlockingApiClient:
    """A blocking client for the coordinator's HTTP API. An error status is returned, not raised."""

    def __init__(self, url: str, token: str) -> None:
        self.url = url
        self.token = token

    def request(
        self,
        method: str,
        path: str,
        body: Any = None,
        *,
        headers: Mapping[str, str] | None = None,
        timeout: float = 180,
    ) -> network.HttpReply:
        headers = {"Authorization": f"Bearer {self.token}", **(headers or {})}
        return network.request(method, self.url + path, body, headers=headers, timeout=timeout)

    def get(self, path: str, **options: Any) -> network.HttpReply:
        return self.request("GET", path, **options)

    def post(self, path: str = "/v1/snapshots", body: Any = None, **options: Any) -> network.HttpReply:
        return self.request("POST", path, body, **options)


class Instance(process.Server, BlockingApiClient):
    """A `coordinator serve` process, and a client for its API.

    Changes to `settings` and `env` apply from the next `start` or `run`. An address and a token are made up
    unless the settings name them. A setting of None is left out.
    """

    def __init__(self, directory: Path, settings: Mapping[str, Any]) -> None:
        process.Server.__init__(self, "coordinator", directory / "coordinator.log")
        self.program: process.Command = COORDINATOR
        self.config_file = directory / "config.yaml"
        # A killed process leaves temporary files, such as its kubeconfig's certificates.
        (directory / "tmp").mkdir(parents=True, exist_ok=True)
        self.env["TMPDIR"] = str(directory / "tmp")
        self.settings = {"api-token": secrets.token_hex(16), **settings}
        if settings.get("cluster-config"):  # Or the rig's variable, which says off, would beat the file.
            self.env["COORDINATOR_CLUSTER_CONFIG"] = ""
        if "api-listen" not in self.settings:
            subnet = network.Subnet()
            self.settings["api-listen"] = f"{subnet.host(1)}:{subnet.port()}"
            subnet.close()
        self._write_config()

    def _write_config(self) -> Path:
        BlockingApiClient.__init__(self, f"http://{self.settings['api-listen']}", self.settings["api-token"])
        return write_config(self.config_file, self.settings)

    def command(self) -> process.Command:
        return [*self.program, "serve", "--config", self._write_config()]

    def ready(self) -> bool:
        return network.answers(f"{self.url}/readyz")

    def run(self, command: str, *args: str | Path, timeout: float = 180) -> subprocess.CompletedProcess[str]:
        """Run a `coordinator` command with this instance's settings, and return the finished process.

        The service need not be running. A non-zero exit code is returned, not raised.
        """
        line: process.Command = [*self.program, command, "--config", self._write_config(), *args]
        return process.run(line, env=self.env, check=False, timeout=timeout)


def write_config(path: Path, settings: Mapping[str, Any]) -> Path:
    """Write a settings file atomically, leaving out the settings that are None."""
    plain = {
        name: str(value) if isinstance(value, Path) else value
        for name, value in settings.items()
        if value is not None
    }
    # Renamed into place, since commands that run side by side read this file.
    fresh = write_private(path.with_name(f".{path.name}.{secrets.token_hex(4)}"), yaml.safe_dump(plain))
    return fresh.replace(path)
