"""This host's k3s or RKE2 server during a recovery: its files, its token, its unit and its peers."""

import contextlib
import json
import os
import shutil
import socket
from pathlib import Path, PurePosixPath

from coordinator.config.files import read_small_file
from coordinator.config.server.unit import variable_of
from coordinator.core.errors import NotFoundError, PermanentError, UsageError
from coordinator.core.names import token_hash
from coordinator.host.kit import Kit, KitEntry
from coordinator.recover.common import cluster_files, is_below
from coordinator.recover.k3s import overrides
from coordinator.recover.k3s.instructions import distribution_of, install_command
from coordinator.recover.k3s.peers import Peers
from coordinator.recover.k3s.setup import FilesWithKit, ServerSetup, Values, find_service, read_setup
from coordinator.recover.kubeadm.encryption import with_keys
from coordinator.recover.live import server_access
from coordinator.recover.plan import https_url
from coordinator.recover.procedure import Job

_KILLALL, _KILLALL_SECONDS, _STATE_SECONDS = "rke2-killall.sh", 300, 60
# What the server keeps in its directory, apart from the token. All else in `db` stays where it is, which
# covers local snapshots, the coordinator's state, and a `db` that is a mount point.
ETCD_FILES = ("db/etcd", "db/etcd-tmp", "db/reset-flag")
DATABASE = (*ETCD_FILES, "db/state.db", "db/state.db-wal", "db/state.db-shm")
KEYS = ("tls", "cred")
# The server deploys every YAML file below it, also in hidden directories. So it is only ever moved whole.
MANIFESTS = "manifests"


class Server:
    """The server of `job.host`. Methods that are not coroutines block, and properties read only the facts."""

    def __init__(self, job: Job) -> None:
        self.job, self.kind = job, distribution_of(job.plan)

    @property
    def facts(self) -> dict[str, str]:
        return self.job.progress.record.facts

    @property
    def is_first(self) -> bool:
        return self.job.host == self.job.plan.hosts[0]

    @property
    def is_empty(self) -> bool:
        """Whether the host's settings come from its kit."""
        return bool(self.facts.get("empty"))

    @property
    def directory(self) -> str:
        """The server's directory as the host names it, like /var/lib/rancher/k3s/server."""
        return f"{self.facts['data-dir']}/server"

    @property
    def join_port(self) -> int:
        return int(self.facts["join-port"])

    @property
    def join_url(self) -> str:
        """The URL at which this server joins the first. Empty on the first."""
        return "" if self.is_first else https_url(self.job.plan.hosts[0].address, self.join_port)

    @property
    def left_out(self) -> dict[str, str]:
        """The nodes of the old servers, by those of their addresses that the plan no longer uses."""
        return dict(json.loads(self.facts.get("left-out", "{}")))

    @property
    def kubeconfig(self) -> Path | None:
        """The kubeconfig for this host's own API server, if it runs one."""
        return self.path("cred/admin.kubeconfig") if self.facts.get("api-server") else None

    @property
    def restored_file(self) -> Path:
        return self.job.progress.beside(self.path("db/restored.db"), "recovery")

    @property
    def database_paths(self) -> list[Path]:
        """All that must make way for the restored data."""
        return [self.path(name) for name in DATABASE]

    @property
    def reset_lock(self) -> Path:
        return self.restored_file.with_name("reset.lock")

    def path(self, name: str) -> Path:
        """Return where this process finds something in the server's directory."""
        return self.job.machine.path(f"{self.directory}/{name}")

    def old_path(self, name: str) -> Path:
        """Return where something in the server's directory is kept once it has been moved aside."""
        return self.job.progress.beside(self.path(name), "before-recovery")

    def read(self, path: str | Path) -> bytes | None:
        """Return the content of a small file of the host, or None if it cannot be read."""
        with contextlib.suppress(OSError, ValueError):
            return read_small_file(self.job.machine.path(path))
        return None

    def read_setup(self, entries: dict[str, KitEntry] | None = None, unit: str = "") -> ServerSetup:
        """Read the server's settings as they are, or as they will be with these entries of a kit."""
        files = FilesWithKit(self.job.machine.root, entries or {})
        if (service := find_service(files, self.kind, unit or self.facts.get("unit", ""))) is None:
            raise self.not_installed("this host has no systemd unit for it")
        return read_setup(files, self.kind, service)

    def not_installed(self, why: str) -> NotFoundError:
        return NotFoundError(
            f"{self.kind} is not installed as a server: {why}",
            f"install it without starting it: {install_command(self.job.plan)}",
        )

    def kit_files(self) -> dict[str, KitEntry]:
        """Return the kit's entries to put back on an empty host.

        That leaves out the keys. The snapshot has them, and a server refuses files that are newer.
        """
        if not (kit := self.job.kit):
            return {}
        tops = [f"{self._in_kit(kit)}/{name}" for name in ("db", "token", "agent-token", "node-token", *KEYS)]
        return {
            path: entry
            for path, entry in cluster_files(kit).items()
            if PurePosixPath(path).stem != overrides.TEMPORARY and not is_below(path, tops)
        }

    def _in_kit(self, kit: Kit) -> str:
        return kit.manifest.paths.get("server-data", f"/var/lib/rancher/{self.kind}") + "/server"

    def lost_flags(self, setup: ServerSetup) -> Values:
        """Return the old server's flags, if the host is empty and its kit has them without their unit."""
        manifest = self.job.kit.manifest if self.job.kit and self.is_empty else None
        if manifest is None or "server-unit" in manifest.paths:
            return {}
        return overrides.lost_flags(setup, manifest.server_arguments)

    def own_key_files(self, setup: ServerSetup) -> list[str]:
        """Return the paths among the server's keys that its settings name, and that the snapshot lacks."""
        directory = f"{setup.data_directory}/server"
        from_snapshot = [f"{directory}/cred/encryption-config.json"] * setup.is_on("secrets-encryption")
        return sorted(
            path
            for path in setup.named_paths - set(from_snapshot)
            if is_below(path, [f"{directory}/{name}" for name in (*KEYS, "agent-token")])
            and not path.endswith(("-ca.crt", "-ca.key", "/service.key"))
        )

    def own_key_file(self, path: str) -> KitEntry | None:
        """Return one of the `own_key_files`: the kit's on an empty host, and else the one moved aside."""
        top, *rest = PurePosixPath(path).relative_to(self.directory).parts
        kit = self.job.kit if self.is_empty else None
        content = kit.read(path) if kit else self.read(self.old_path(top).joinpath(*rest))
        return None if content is None else KitEntry("file", 0o600, content=content)

    def own_encryption(self, setup: ServerSetup) -> tuple[str, bytes, list[str]] | None:
        """If the operator's EncryptionConfiguration needs keys back, return its path, content and those.

        The server's own one is in the snapshot, and an empty host gets the kit's. Raises `PermanentError` if
        a key that the data needs cannot be had.
        """
        arguments = (text.lstrip("-").partition("=") for text in setup.settings.get("kube-apiserver-arg", []))
        named = [value for name, _, value in arguments if name == "encryption-provider-config"]
        if self.is_empty or not named or setup.is_on("secrets-encryption"):
            return None
        path, kit = os.path.normpath(os.path.join(self.directory, named[-1])), self.job.kit
        moved = self.own_key_file(path) if path in self.own_key_files(setup) else None
        aside = self.job.progress.beside(self.job.machine.path(path), "before-recovery")
        if not (current := moved.content if moved else self.read(aside) or self.read(path)):
            return None  # RKE2's API server may see it at another path than the host.
        old, needed = kit.read_role("encryption-config") if kit else None, self.job.plan.at_rest_keys
        content, added = with_keys(path, current, old, needed, has_kit=kit is not None)
        return (path, content, added) if content and added else None

    def has_unit(self) -> bool:
        """Whether the host has the unit with which the recovered server starts."""
        return (
            find_service(FilesWithKit(self.job.machine.root, {}), self.kind, self.facts["unit"]) is not None
        )

    def configured_token(self, setup: ServerSetup) -> str | None:
        """Return the token in the server's settings: "" if there is none, None if its file is missing."""
        if not (file := setup.value("token-file")):
            return setup.value("token")
        path = os.path.join(self.directory, file)
        from_kit = self.job.kit.read(path) if self.job.kit and self.is_empty else None
        content = from_kit or self.read(path)
        return content.decode(errors="replace").strip() if content else None

    def tokens(self, setup: ServerSetup) -> list[str]:
        """Return the tokens at hand. The kit's comes first, since it names the CA of the snapshot's time."""
        kit, given = self.job.kit, ""
        with contextlib.suppress(UsageError):  # On an empty host, the file is yet to come from the kit.
            given = self.job.settings.secret("token")
        own = [self.configured_token(setup), self.read(self.path("token")), self.read(self.old_path("token"))]
        found = [kit.read_role("token") if kit else None, given, *own]
        texts = (item.decode(errors="replace") if isinstance(item, bytes) else item or "" for item in found)
        return [text.strip() for text in texts if text.strip()]

    def opens_the_data(self, token: str | None) -> bool:
        hashes = self.job.plan.token_hashes
        return bool(token) and (not hashes or token_hash(token or "") in hashes)

    def token(self, setup: ServerSetup) -> str:
        """Return the token that opens the restored data."""
        if token := next(filter(self.opens_the_data, self.tokens(setup)), ""):
            return token
        raise PermanentError("no token on this host opens the snapshot", "give it with --token-file")

    def lasting_settings(self, setup: ServerSetup, token: str) -> Values:
        """Return the settings without which the recovered server would not start again by itself."""
        job, lost = self.job, self.lost_flags(setup)
        setup = setup.with_settings(lost)
        planned = {host.node for host in job.plan.hosts}
        gone = {*self.left_out, *(set(self.left_out.values()) - planned)}
        settings = lost | overrides.for_new_address(setup, job.host)
        if self.is_empty:
            settings |= overrides.for_node_name(setup, job.host.node, socket.gethostname())
        settings |= overrides.for_lost_server(setup, gone, self.join_url)
        own = self.configured_token(setup)
        # Without a configured token, a server with a database reads the one in its directory. So does this
        # token-file.
        has_database, file = job.host.member or self.is_first, setup.value("token-file")
        reads_its_own = (own == "" and has_database) or file == f"{self.directory}/token"
        if not (reads_its_own or (own and token_hash(own) == token_hash(token))):
            settings |= overrides.with_token(token)
        return settings

    def peers(self) -> Peers:
        """Return the cluster's servers, to be asked with the certificates of this host and of its kit."""
        places = (self.path("tls"), self.old_path("tls"))
        accesses = [server_access(self.read, str(place)) for place in places]
        if kit := self.job.kit:
            from_kit = server_access(kit.read, f"{self._in_kit(kit)}/tls")
            accesses.insert(0 if self.is_empty else len(accesses), from_kit)
        return Peers(self.job.plan, accesses, self.join_port)

    def find_killall(self, program: str) -> str | None:
        """Return the path of RKE2's script that stops its pods. The installers put it beside the program."""
        beside = self.job.machine.path(program).with_name(_KILLALL)
        return str(beside) if os.access(beside, os.X_OK) else shutil.which(_KILLALL)

    async def is_started(self, unit: str) -> bool:
        """Whether systemd runs a unit or tries to. A server without quorum never gets past "activating"."""
        done = await self.job.machine.run(["systemctl", "is-active", unit], timeout=_STATE_SECONDS)
        return done.code == 0 or "activating" in done.output.split()

    async def stop(self, unit: str, data_directory: str) -> None:
        """Stop a server and its etcd, and keep a reboot from starting it on half-changed files."""
        machine = self.job.machine
        await machine.systemctl("disable", unit)
        await machine.systemctl("stop", unit)
        if killall := self.facts.get("killall"):  # RKE2's etcd is a pod, which outlives the unit.
            data = {variable_of(self.kind, "data-dir"): str(machine.path(data_directory))}
            if code := (await machine.run([killall], timeout=_KILLALL_SECONDS, variables=data)).code:
                raise PermanentError(f"{killall} failed with exit code {code}", "run it to see why")

    async def start(self, unit: str) -> None:
        """Start the server without waiting. systemd would wait for quorum, and for that without a limit."""
        await self.job.machine.systemctl("start", "--no-block", unit)
