"""How a k3s or RKE2 server resets, starts and joins, and what it refuses.

Each server has a directory that stands for its root. Run as a program, this file is `k3s`, `rke2`,
`systemctl` and `rke2-killall.sh`. It follows k3s's source and imports nothing of the coordinator, so that the
two can disagree. Where the real server would go on and do harm, as beside an old member, this one refuses.

Here a server's database is a few files. `k3s_cluster` has the same rules on a real etcd.
"""

import contextlib
import hashlib
import json
import os
import re
import secrets
import shlex
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import yaml

UNITS = {"k3s": "k3s", "rke2": "rke2-server"}
COORDINATOR = "etcd-snapshot-coordinator"
RANCHER = "rancher-system-agent"
HAS_ETCD_3_6 = {"k3s": (1, 33, 13), "rke2": (1, 33, 11)}
VERSIONS = {"k3s": "v1.34.3+k3s1", "rke2": "v1.34.3+rke2r1"}
RESET_DONE = "Managed etcd cluster membership has been reset, restart without --cluster-reset flag now."
SWITCHES = ("cluster-init", "cluster-reset", "etcd-s3", "disable-etcd", "disable-apiserver", "debug")
SHORT = {"s": "server", "t": "token", "i": "node-ip"}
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


def numbers(version):
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


class Server:
    """The host at `address`. Hosts with the same `network` directory can reach each other."""

    def __init__(self, network, address, kind="k3s"):
        self.network, self.address, self.kind = Path(network), address, kind
        self.root, self._state = self.network / address / "root", self.network / address / "run"
        self.data = self.root / "var/lib/rancher" / kind / "server"
        self.config = self.root / "etc/rancher" / kind / "config.yaml"
        self.unit, self.hostname = UNITS[kind], "hostname"
        self.join_port = {"k3s": 6443, "rke2": 9345}[kind]
        units = self.root / ("etc/systemd/system" if kind == "k3s" else "usr/local/lib/systemd/system")
        self._unit_file = units / f"{self.unit}.service"
        self.environment_file = units / ("k3s.service.env" if kind == "k3s" else "rke2-server.env")

    # What a test does to a host.

    def install(self, *flags, config=None, version=None, **variables):
        """As the installer does, without starting it. `flags` and `variables` go into the unit."""
        words = "".join(f" \\\n\t'{word}'" for word in flags)
        own = str(self.environment_file.relative_to(self.root)).replace("rke2-server", "%N")
        environment = f"EnvironmentFile=-/etc/default/%N\nEnvironmentFile=-/{own}"
        command = f"ExecStart=/usr/local/bin/{self.kind} server{words}"
        write(self._unit_file, f"[Service]\nType=notify\n{environment}\n{command}\n")
        write(self.environment_file, "".join(f"{key}='{value}'\n" for key, value in variables.items()))
        self.upgrade(version or VERSIONS[self.kind])
        if config:
            write(self.config, yaml.safe_dump(config))
        self._reload()
        return self

    def upgrade(self, version):
        write(self._state / "version", version)

    def was_running(self, token):
        """Give it the files of a running server whose certificates have changed since the snapshot."""
        for name in ("db/etcd/cluster", "tls/server-ca.crt", "cred/passwd"):
            write(self.data / name, "newer")
        write(self.data / "token", f"{token}\n")
        self.set("service", "etcd", "coordinator")
        return self

    def set(self, *states):
        """Besides the processes, there are "no-images", "enabled", "activating" and "learner"."""
        for state in states:
            write(self._state / state, "yes")

    def stop(self, *processes):
        for process in processes:
            (self._state / process).unlink(missing_ok=True)

    def runs(self, process):
        return (self._state / process).exists()

    @property
    def version(self):
        return read(self._state / "version")

    @property
    def exec_start(self):
        """The command that systemd has loaded."""
        return [self.kind, *json.loads(read(self._state / "command"))[1:]]

    @property
    def cluster(self):
        """The SHA-256 of the snapshot that its running server began with; else `empty`, or nothing."""
        return read(self.data / "db/etcd/cluster") if self.runs("service") else ""

    def shell(self, script, **variables):
        """Run lines as root would on this host, and stop at the first that fails. Return their output."""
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
        return done.stdout

    # Its settings.

    def path(self, on_host):
        """The server works in its data directory."""
        path = self.data / on_host
        return path if path.is_relative_to(self.network.parent) else self.root / path.relative_to("/")

    def settings(self, arguments, environment):
        """The files become flags before the real ones. Of those the last counts, and then the environment."""
        in_files = {}
        for file in (self.config, *sorted(Path(f"{self.config}.d").glob("*.yaml"))):
            for key, value in (yaml.safe_load(read(file)) or {}).items():
                earlier = in_files.get(key[:-1], []) if key.endswith("+") else []
                in_files[key.rstrip("+")] = earlier + (value if isinstance(value, list) else [value])
        given = [(key, str(value)) for key, values in in_files.items() for value in values]
        words = iter(arguments)
        for word in words:
            key, equals, value = word.lstrip("-").partition("=")
            if key == "cluster-init" and self.kind == "rke2":
                raise RefusedError("flag provided but not defined: -cluster-init")
            given.append((key, value if equals else "true" if key in SWITCHES else next(words)))
        if both := [short for short, name in SHORT.items() if {short, name} <= dict(given).keys()]:
            raise RefusedError(f"Cannot use two forms of the same flag: {both[0]} {SHORT[both[0]]}")
        found = {key: environment.get(f"{self.kind.upper()}_{name}", "") for key, name in VARIABLES.items()}
        found |= {SHORT.get(k, k): value.lower() == "true" if k in SWITCHES else value for k, value in given}
        # A list: flags add to the files' addresses, and the first is the node's.
        if addresses := [value for key, value in given if SHORT.get(key, key) == "node-ip"]:
            found |= {"node-ip": addresses[0].split(",")[0], "node-ips": len(",".join(addresses).split(","))}
        return found

    def service_settings(self):
        variables = dict(word.split("=", 1) for word in shlex.split(read(self.environment_file)))
        return self.settings(self.exec_start[2:], variables)

    def _reload(self):
        """systemd reads a unit and its drop-ins only when it is told to."""
        drop_ins = sorted(self.root.glob(f"etc/systemd/system/{self.unit}.service.d/*.conf"))
        text = "\n".join(map(read, (self._unit_file, *drop_ins))).replace("\\\n", " ")
        words = shlex.split(["", *re.findall("^ExecStart=(.*)", text, re.MULTILINE)][-1])
        unescaped = (re.sub(r"\\x(..)", lambda match: chr(int(match[1], 16)), word) for word in words)
        write(self._state / "command", json.dumps([re.sub(r"([$%])\1", r"\1", word) for word in unescaped]))

    # Its rules.

    def reset(self, settings):
        """Return the line that it logs when it has succeeded."""
        if self.runs("etcd"):
            raise RefusedError("etcd is still running: address already in use")
        if settings["server"]:
            raise RefusedError("cannot perform cluster-reset while server URL is set")
        if not (name := settings.get("cluster-reset-restore-path")):
            if (self.data / "db/reset-flag").exists():
                raise RefusedError("Managed etcd cluster membership was previously reset")
            raise RefusedError("this would only reset the membership, and restore nothing")
        if not settings["token"] and not (self.data / "token").exists():
            raise RefusedError("server/token does not exist, please pass --token to complete the restoration")
        if settings.get("etcd-s3"):
            raise RefusedError("failed to download snapshot from S3: the specified key does not exist")
        if settings.get("disable-etcd"):
            raise RefusedError("invalid flag use; --server is required with --disable-etcd")
        if running := [other for other in self._others() if other.runs("etcd") or other.runs("service")]:
            raise RefusedError(f"{running[0].address} still runs, and would go on with the old data")
        if self.runs("coordinator"):
            raise RefusedError("the coordinator still runs, and would record the reset")
        if any(server.runs(RANCHER) for server in (self, *self._others())):
            raise RefusedError("Rancher manages these servers, and would start them again")
        if settings.get("datastore-endpoint") and not (self.data / "db/etcd").exists():
            raise RefusedError("with a datastore-endpoint, this would restore nothing")
        if (self.data / "db/state.db").exists():
            raise RefusedError("older releases would copy state.db over the restored data")
        self._require_host(settings)
        if not (settings["token"] or settings["token-file"] or (self.data / "cred/passwd").exists()):
            write(self.data / "token", secrets.token_hex(16))  # A new server makes itself one first.
        if (etcd := self.data / "db/etcd").exists():
            etcd.rename(etcd.with_name(f"etcd-old-{len(list(etcd.parent.glob('etcd-old-*'))) + 1}"))
        path = self.path(name)
        if path.suffix == ".zip" or not path.is_file():
            raise RefusedError(f"open {path}: no such file or directory")
        snapshot = path.read_bytes()
        if hashlib.sha256(snapshot[:-32]).digest() != snapshot[-32:]:
            raise RefusedError("snapshot missing hash, or its sha256 is not the expected one")
        cluster = hashlib.sha256(snapshot).hexdigest()
        bootstrap = self._restore(path, cluster, settings)
        self._become_member(cluster, bootstrap, settings)
        write(self.data / "db/reset-flag", "")
        if (tls := self.data / "tls").exists():
            shutil.copytree(tls, tls.with_name(f"tls-{len(list(self.data.glob('tls-*'))) + 1}"))
        self._take_keys(bootstrap, settings, overwrite=True)
        return RESET_DONE

    def start(self):
        settings = self.service_settings()
        self._require_host(settings)
        for path in (self.data / "manifests").rglob(".*/**/[!.]*"):
            if path.suffix in (".yaml", ".yml", ".json"):
                raise RefusedError(f"this would deploy {path}")
        is_new, other = not (self.data / "db/etcd/cluster").exists(), None
        if is_new and (database := self.sqlite_file(settings)).exists():
            self._start_on_sqlite(database, settings)
            return
        if settings.get("disable-etcd") and not settings["server"]:
            raise RefusedError("invalid flag use; --server is required with --disable-etcd")
        if settings["server"] and is_new:
            other = self._find_server(settings)
            self._take_keys(other.bootstrap, settings)
            if not settings.get("disable-etcd"):
                self._add_member(other, settings)
                self._become_member(other.cluster, other.bootstrap, settings)
        elif is_new:
            self._become_member("empty", self._found(settings), settings)
        if not settings.get("disable-etcd"):
            if read(self.data / "db/etcd/peer") != self._identity(settings):
                raise RefusedError("this server is not a member of the etcd cluster")
            self._take_keys(self.bootstrap, settings, overwrite=is_new)
            own = read(self.data / "db/etcd/cluster")
            mixed = [o for o in self._others() if o.runs("etcd") and read(o.data / "db/etcd/cluster") != own]
            if mixed and not is_new:
                raise RefusedError(f"{mixed[0].address} runs on other data, perhaps with the same cluster id")
        self._run(settings, other)
        (self.data / "db/reset-flag").unlink(missing_ok=True)

    def sqlite_file(self, settings):
        named = settings.get("datastore-endpoint", "").removeprefix("sqlite://").partition("?")[0]
        return self.path(named or "db/state.db")

    def _start_on_sqlite(self, database, settings):
        """Open the database as kine does, which applies whatever write-ahead log lies beside it."""
        if not settings.get("datastore-endpoint") and (settings.get("cluster-init") or settings["server"]):
            raise RefusedError("this would leave SQLite for etcd")
        try:
            with contextlib.closing(sqlite3.connect(database)) as connection:
                if connection.execute("PRAGMA integrity_check").fetchall() != [("ok",)]:
                    raise RefusedError("database disk image is malformed")
                query = "SELECT value, max(id) FROM kine WHERE name LIKE '/bootstrap/%'"
                bootstrap = json.loads(connection.execute(query).fetchone()[0])
        except sqlite3.Error as error:
            raise RefusedError(str(error)) from error
        self._take_keys(bootstrap, settings)
        self._run_on_sqlite(database, settings)

    @property
    def bootstrap(self):
        """The token's fingerprint, the version, and the files of `tls` and `cred`, as the data has them."""
        return json.loads(read(self.data / "db/etcd/bootstrap"))

    def _require_host(self, settings):
        if self.kind == "rke2" and self.runs("no-images"):
            raise RefusedError("failed to pull the runtime image")
        if settings.get("profile") and "\netcd:" not in "\n" + read(self.root / "etc/passwd"):
            raise RefusedError("missing required: user: unknown user etcd")
        is_hardened = settings.get("profile") == "cis" or settings.get("protect-kernel-defaults") == "True"
        if is_hardened and read(self.root / "proc/sys/kernel/panic") not in ("", "10"):
            raise RefusedError("invalid kernel parameter value kernel.panic")
        if "," in settings.get("cluster-cidr", "") and settings.get("node-ips") == 1:
            raise RefusedError("cluster-cidr and node-ip must share the same IP version")

    def _find_server(self, settings):
        address, _, port = settings["server"].removeprefix("https://").partition(":")
        other = next((other for other in self._others() if other.address == address), None)
        if not (settings["token"] or settings["token-file"]):
            raise RefusedError(f"{self.kind.upper()}_TOKEN is required to join a cluster")
        if not (other and other.cluster) or port != str(self.join_port):
            raise RefusedError(f"failed to get CA certs from {settings['server']}: connection refused")
        if settings.get("cluster-init"):
            raise RefusedError("cluster-init is set on a server that joins")
        if not settings.get("disable-etcd") and any(one.runs("learner") for one in self._others()):
            raise RefusedError("etcdserver: too many learner members in cluster")
        return other

    def _take_keys(self, bootstrap, settings, *, overwrite=False):
        if fingerprint(self._token(settings)) != bootstrap["token"]:
            raise RefusedError("bootstrap data already found and encrypted with different token")
        own, data = numbers(self.version), numbers(bootstrap["version"])
        if own[:2] < data[:2] or own < HAS_ETCD_3_6[self.kind] <= data:
            raise RefusedError(f"the data is from {bootstrap['version']}, which {self.version} cannot read")
        for name, content in bootstrap["files"].items():
            if not overwrite and read(self.data / name) not in ("", content.strip()):
                raise RefusedError(f"{name} newer than datastore and could cause a cluster outage")
        for name, content in bootstrap["files"].items():
            write(self.data / name, content)
        write(self.data / "token", self._token(settings) + "\n")

    def _become_member(self, cluster, bootstrap, settings):
        write(self.data / "db/etcd/cluster", cluster)
        write(self.data / "db/etcd/bootstrap", json.dumps(bootstrap))
        write(self.data / "db/etcd/peer", self._identity(settings))

    def _node(self, settings):
        return settings["node-name"] or self.hostname

    def _identity(self, settings):
        address = settings.get("node-ip") or settings.get("flannel-iface", "default-route")
        return f"{self._node(settings)}=https://{address}:2380"

    def _new_name(self, settings):
        return f"{self._node(settings)}-{secrets.token_hex(4)}"

    def _token(self, settings):
        given = read(self.path(settings["token-file"])) if settings["token-file"] else settings["token"]
        return given or read(self.data / "token")

    # Its database and processes, which `k3s_cluster` replaces.

    def _others(self):
        addresses = {path.parent.name for path in self.network.glob("*/run")} - {self.address}
        return [Server(self.network, address, self.kind) for address in sorted(addresses)]

    def _restore(self, path, cluster, settings):
        """Make db/etcd from a snapshot, and return its bootstrap data."""
        write(self.data / "db/etcd/name", self._new_name(settings))
        (token,) = set(re.findall(rb"/bootstrap/([0-9a-f]{12})", path.read_bytes()))
        return self._bootstrap_of(cluster, token.decode())

    def _found(self, settings):
        """Return the bootstrap data of a new cluster."""
        return self._bootstrap_of("empty", fingerprint(self._token(settings)))

    def _bootstrap_of(self, cluster, token):
        files = dict.fromkeys(("tls/server-ca.crt", "cred/passwd", "cred/encryption-config.json"), cluster)
        return {"token": token, "version": VERSIONS[self.kind], "files": files}

    def _add_member(self, other, settings):
        write(self.data / "db/etcd/name", self._new_name(settings))

    def _run(self, settings, joined):
        self.set("service", *([] if settings.get("disable-etcd") else ["etcd"]))

    def _run_on_sqlite(self, database, settings):
        self.set("service")

    def _start_unit(self, *, block):
        self.start()

    def _restart_coordinator(self):
        self.set("coordinator")

    # Its programs.

    def command(self, program, *arguments, environment=None):
        """Return what the program prints."""
        match program, *arguments:
            case ["systemctl", *words]:
                return self._systemctl(*words)
            case ["rke2-killall.sh"] if self.kind == "rke2":
                self.stop("service", "etcd")
                return ""
            case [self.kind, "--version"]:
                return f"{self.kind} version {self.version} (0123abcd)\ngo version go1.24.11"
            case [self.kind, "server", *flags] if "--cluster-reset" in flags:
                return self.reset(self.settings(flags, environment or {}))
        raise RefusedError(f"unknown command: {program} {shlex.join(arguments)}")

    def _systemctl(self, *words):
        verb, *names = (word.removesuffix(".service") for word in words if not word.startswith("-"))
        is_server = names == [self.unit]
        if (verb, names) == ("is-active", [RANCHER]) and self.runs(RANCHER):
            return "active"
        if names and not (is_server or names == [COORDINATOR]):
            raise RefusedError(f"Unit {names[0]}.service not found.")
        process, enabled = ("service", "enabled") if is_server else ("coordinator", "coordinator-enabled")
        match verb:
            case "cat" if is_server:
                return f"ExecStart={shlex.join(self.exec_start)}"
            case "daemon-reload":
                self._reload()
            case "is-active" if is_server and self.runs("activating"):
                raise RefusedError("activating")
            case "is-active" | "is-enabled":
                if not self.runs(process if verb == "is-active" else enabled):
                    raise RefusedError("no")
            case "enable":
                self.set(enabled)
            case "disable":
                self.stop(enabled)
            case "stop" if is_server:
                if self.runs("coordinator"):
                    raise RefusedError("the coordinator still runs, and must stop first")
                self.stop(process, "activating", *["etcd"] * (self.kind == "k3s"))  # RKE2's etcd is a pod.
            case "stop":
                self.stop(process)
            case "start" if is_server:
                if not self.runs("service"):
                    self._start_unit(block="--no-block" not in words)
            case "restart" if not is_server:
                self._restart_coordinator()
            case _:
                raise RefusedError(f"unknown command: systemctl {shlex.join(words)}")
        return ""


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
        print(Server(*sys.argv[1:4]).command(*sys.argv[4:], environment=os.environ))
    except RefusedError as error:
        sys.exit(str(error))
