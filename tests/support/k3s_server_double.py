"""How a k3s or RKE2 server resets, starts and joins, for running restore steps in a real shell.

Each server is a directory that stands for its root. Run as a program, this file is `k3s`, `rke2`, `systemctl`
and `rke2-killall.sh`. It follows k3s's source and imports nothing of the coordinator, so that the two can
disagree. It runs no etcd: a server's database is the file that was restored.
"""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import yaml

UNITS = {"k3s": "k3s", "rke2": "rke2-server"}
PORTS = {"k3s": 6443, "rke2": 9345}
SWITCHES = ("cluster-init", "cluster-reset", "etcd-s3")
VARIABLES = {"server": "URL", "token": "TOKEN", "token-file": "TOKEN_FILE", "node-name": "NODE_NAME"}


class RefusedError(Exception):
    """The real program would exit with this error."""


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def read(path):
    return path.read_text().strip() if path.exists() else ""


def fingerprint(token):
    return hashlib.sha256(token.rpartition(":")[2].encode()).hexdigest()[:12]


class Server:
    """The host at `address`. Hosts with the same `network` directory can reach each other."""

    def __init__(self, network, address, kind="k3s"):
        self.network, self.address, self.kind = Path(network), address, kind
        self.root = self.network / address
        self.data = self.root / "var/lib/rancher" / kind / "server"
        self.config = self.root / "etc/rancher" / kind / "config.yaml"
        self._unit = self.root / "unit.json"
        self._environment_file = self.root / (
            "etc/systemd/system/k3s.service.env"
            if kind == "k3s"
            else "usr/local/lib/systemd/system/rke2-server.env"
        )

    def install(self, *flags, config=None, **variables):
        """As the installer does, without starting it. `flags` and `variables` go into the unit."""
        write(self._unit, json.dumps([self.kind, "server", *flags]))
        write(self._environment_file, "".join(f"{key}='{value}'\n" for key, value in variables.items()))
        if config:
            write(self.config, yaml.safe_dump(config))
        return self

    def was_running(self, token):
        """Give it the files of a running server whose certificates have changed since the snapshot."""
        for name in ("db/etcd/cluster", "tls/server-ca.crt", "cred/passwd"):
            write(self.data / name, "newer")
        write(self.data / "token", f"{token}\n")
        for process in ("service", "etcd", "coordinator"):
            write(self.root / "run" / process, "running")
        return self

    @property
    def exec_start(self):
        return json.loads(self._unit.read_text())

    @property
    def cluster(self):
        """The SHA-256 of the snapshot that its running etcd began with; else `empty`, or nothing."""
        return read(self.data / "db/etcd/cluster") if self.runs("service") else ""

    def runs(self, process):
        return (self.root / "run" / process).exists()

    def shell(self, script, **variables):
        """Run lines as root would on this host, and stop at the first that fails."""
        script = re.sub(r"(?<![\w./])/(etc|var/lib|usr|opt)/", rf"{self.root}/\1/", script)
        program = shlex.join([sys.executable, __file__, str(self.network), self.address, self.kind])
        names = (self.kind, "systemctl", "rke2-killall.sh")
        functions = "".join(f'{name}() {{ {program} {name} "$@"; }}\n' for name in names)
        done = subprocess.run(
            ["bash", "-ec", functions + script],
            env={"PATH": os.environ["PATH"], **variables},
            capture_output=True,
            text=True,
            timeout=120,
        )
        if done.returncode:
            raise RefusedError(done.stderr)

    def settings(self, arguments, environment):
        """Flags beat the drop-ins, which beat config.yaml, which beats the environment."""
        prefix = self.kind.upper()
        found = {key: environment.get(f"{prefix}_{name}", "") for key, name in VARIABLES.items()}
        for file in (self.config, *sorted(Path(f"{self.config}.d").glob("*.yaml"))):
            found |= yaml.safe_load(read(file)) or {}
        words = iter(arguments)
        for word in words:
            key, equals, value = word.removeprefix("--").partition("=")
            found[key] = value != "false" if key in SWITCHES else value if equals else next(words)
        return found

    def service_settings(self):
        variables = dict(word.split("=", 1) for word in shlex.split(read(self._environment_file)))
        return self.settings(self.exec_start[2:], variables)

    def reset(self, settings):
        if self.runs("etcd"):
            raise RefusedError("etcd is still running: address already in use")
        if settings["server"]:
            raise RefusedError("cannot perform cluster-reset while server URL is set")
        if not settings["token"] and not (self.data / "token").exists():
            raise RefusedError("server/token does not exist, please pass --token to complete the restoration")
        if settings.get("etcd-s3"):
            raise RefusedError("failed to download snapshot from S3: the specified key does not exist")
        if (etcd := self.data / "db/etcd").exists():
            etcd.rename(etcd.with_name("etcd-old-1"))
        path = self.data / settings["cluster-reset-restore-path"]  # It works in its data directory.
        if path.suffix == ".zip" or not path.is_file():
            raise RefusedError(f"open {path}: no such file or directory")
        snapshot = path.read_bytes()
        if hashlib.sha256(snapshot[:-32]).digest() != snapshot[-32:]:
            raise RefusedError("snapshot missing hash, or its sha256 is not the expected one")
        (bootstrap,) = set(re.findall(rb"/bootstrap/([0-9a-f]{12})", snapshot))
        self._become_member(hashlib.sha256(snapshot).hexdigest(), bootstrap.decode(), settings)
        self._require_token(settings)

    def start(self):
        settings = self.service_settings()
        if not (self.data / "db/etcd").exists():
            if not settings["server"]:
                self._become_member("empty", fingerprint(self._token(settings)), settings)
            else:
                self._join(settings)
        if read(self.data / "db/etcd/peer") != self._identity(settings):
            raise RefusedError("this server is not a member of the etcd cluster")
        self._require_token(settings)
        write(self.data / "token", self._token(settings))
        for process in ("service", "etcd"):
            write(self.root / "run" / process, "running")

    def stop(self, *processes):
        for process in processes:
            (self.root / "run" / process).unlink(missing_ok=True)

    def _join(self, settings):
        address, _, port = settings["server"].removeprefix("https://").partition(":")
        other = Server(self.network, address, self.kind)
        if not (settings["token"] or settings["token-file"]):
            raise RefusedError(f"{self.kind.upper()}_TOKEN is required to join a cluster")
        if not other.cluster or port != str(PORTS[self.kind]):
            raise RefusedError(f"failed to get CA certs from {settings['server']}: connection refused")
        for name in ("tls/server-ca.crt", "cred/passwd"):
            if read(self.data / name) not in ("", other.cluster):
                raise RefusedError(f"{name} newer than datastore and could cause a cluster outage")
        self._become_member(other.cluster, read(other.data / "db/etcd/bootstrap"), settings)

    def _become_member(self, cluster, bootstrap, settings):
        for name in ("db/etcd/cluster", "tls/server-ca.crt", "cred/passwd"):
            write(self.data / name, cluster)
        write(self.data / "db/etcd/bootstrap", bootstrap)
        write(self.data / "db/etcd/peer", self._identity(settings))

    def _identity(self, settings):
        return (
            f"{settings['node-name'] or 'hostname'}=https://{settings.get('node-ip', 'default-route')}:2380"
        )

    def _token(self, settings):
        given = read(Path(settings["token-file"])) if settings["token-file"] else settings["token"]
        return given or read(self.data / "token")

    def _require_token(self, settings):
        if fingerprint(self._token(settings)) != read(self.data / "db/etcd/bootstrap"):
            raise RefusedError("bootstrap data already found and encrypted with different token")

    def command(self, program, *arguments):
        unit = UNITS[self.kind]
        match program, *arguments:
            case ["systemctl", "cat", name] if name == unit:
                print(f"ExecStart={shlex.join(self.exec_start)}")
            case ["systemctl", "daemon-reload"]:
                pass
            case ["systemctl", "start", name] if name == unit:
                self.start()
            case ["systemctl", "stop", name] if name == unit:
                self.stop("service", *(["etcd"] if self.kind == "k3s" else []))  # RKE2's etcd is a pod.
            case ["systemctl", "stop", "etcd-snapshot-coordinator"]:
                self.stop("coordinator")
            case ["systemctl", "restart", "etcd-snapshot-coordinator"]:
                write(self.root / "run/coordinator", "running")
            case ["rke2-killall.sh"] if self.kind == "rke2":
                self.stop("service", "etcd")
            case [self.kind, "server", *flags] if "--cluster-reset" in flags:
                self.reset(self.settings(flags, os.environ))
            case _:
                raise RefusedError(f"unknown command: {program} {shlex.join(arguments)}")


def numbered(text):
    """The printed steps by their numbers."""
    return {int(step[2]): step for step in text.split("\n\n") if re.match(r"# \d\. ", step)}


def follow(text, first, *others):
    """Do what the printed steps and their comments say. `first` is the server that is reset."""
    step = numbered(text)
    for server in (first, *others):
        server.shell(step[1])
        assert not server.runs("coordinator")
    first.shell("\n".join([step[2], f"SERVER=({shlex.join(first.exec_start)})", step[3], step[4]]))
    for server in others:
        write(server.data / "token", (first.data / "token").read_text())
        server.shell(step[5], RESTORED=first.address)
        assert not server.service_settings().get("cluster-init")
    for server in (first, *others):
        server.shell(step[6])
        assert server.runs("coordinator") and not list(server.config.parent.glob("*.d/*"))


if __name__ == "__main__":
    try:
        Server(*sys.argv[1:4]).command(*sys.argv[4:])
    except RefusedError as error:
        sys.exit(str(error))
