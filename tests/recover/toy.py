"""A small kind of cluster for tests of `recover apply` and `undo`: one unit, one database and one token."""

import asyncio
import os
from datetime import UTC, datetime

from coordinator.config.server import discovery
from coordinator.core.names import token_hash
from coordinator.core.threads import in_thread
from coordinator.datastores.bbolt.digest import state_digest
from coordinator.host.kit import Kit, KitEntry, KitManifest
from coordinator.host.machine import Machine
from coordinator.recover import apply, common, live, undo
from coordinator.recover.own_service import start_coordinator, stop_coordinator
from coordinator.recover.plan import Plan, PlannedHost, Point
from coordinator.recover.plan_file import write_plan
from coordinator.recover.procedure import HostState, Procedure, Step
from coordinator.repository.storage import LocalStore
from coordinator.rig.instance import write_config
from tests.recover.planning import namespace
from tests.support import kits, snapshots
from tests.support.machines import age_key
from tests.support.recovery import FakeHost
from tests.support.restores import invoke

HOME, MEMBER, DATABASE = "/var/lib/toy", "/var/lib/toy/member", "/var/lib/toy/member/snap/db"
TOKEN_FILE, TOKEN = "/etc/toy/token", "a-token-that-nobody-may-see"
OWN_UNIT = "etcd-snapshot-coordinator"
OWN_CONFIG, OWN_PROGRAM = f"/etc/{OWN_UNIT}/config.yaml", f"/opt/{OWN_UNIT}/bin/coordinator"
GATE = "/gate"  # While the host has this file, it waits for others.
ADDRESSES = {"cp1": "127.9.9.1", "cp2": "127.9.9.2", "cp3": "127.9.9.3"}
START = 10**12


def database(uid=kits.CLUSTER_UID, **keys):
    """Return an etcd database with this kube-system UID, and these keys after it."""
    more = {f"/{name}".encode(): value.encode() for name, value in keys.items()}
    return snapshots.good(namespace(uid) | more, version="3.6")


class ToyProcedure(Procedure):
    @classmethod
    def describe(cls, plan, command):
        return [command]

    @classmethod
    def replacing_steps(cls, plan, lost):
        return [f"toy replace {host.node}" for host in lost]

    async def inspect(self):
        path = self.job.machine.path
        has_data = path(DATABASE).exists()
        own = path(TOKEN_FILE).exists() and not self.job.replaces_cluster
        token = path(TOKEN_FILE).read_bytes() if own else self.job.kit and self.job.kit.read(TOKEN_FILE)
        self.job.progress.record.facts["active"] = "yes" * await self.job.machine.unit_is("active", "toy")
        return HostState(
            database=path(DATABASE) if has_data else None,
            disk=path(HOME),
            etcd_version=path("/version").read_text() if path("/version").exists() else "3.6.4",
            token_hash=token_hash(token.decode()) if token else "",
        )

    def apply_steps(self):
        job, member = self.job, self.job.machine.path(MEMBER)

        async def write():
            (snap := job.progress.staging(member) / "snap").mkdir(parents=True, exist_ok=True)
            await job.data.to_file(snap / "db")

        async def swap():
            await in_thread(job.progress.place, member)
            if job.progress.record.empty:
                await common.put_files(job, common.cluster_files(job.kit))

        async def gate_is_open():
            return not job.machine.path(GATE).exists()

        async def start():
            await job.machine.systemctl("start", "toy")

        return [
            Step("write", "Write.", write),
            stop_coordinator(job),
            Step("stop", "Stop the toy.", self._stop, until="start"),
            Step("swap", "Swap.", swap),
            Step(
                "others", "Wait.", lambda: job.waits.for_others("cp9", gate_is_open, f"run '{job.command}'")
            ),
            Step("start", "Start the toy.", start),
            start_coordinator(job, None),
        ]

    def undo_steps(self):
        job = self.job

        async def start():
            if job.progress.record.facts["active"]:
                await job.machine.systemctl("start", "toy")

        return [
            stop_coordinator(job),
            Step("stop", "Stop the toy.", self._stop, until="start"),
            Step("back", "Put back.", lambda: in_thread(job.progress.undo)),
            Step("start", "Start the toy.", start),
            start_coordinator(job, None),
        ]

    async def next_steps(self):
        return [f"Next: {self.job.command}"]

    async def _stop(self):
        await self.job.machine.systemctl("stop", "toy")


def install(setattr=setattr, answers=()):
    """Make the commands use the toy, and get only these `MemberProbe`s from etcd, without any connection."""

    async def probe(url, _):
        return next((answer for answer in answers if answer.url == url), None)

    setattr(apply, "procedure_for", lambda _: ToyProcedure)
    setattr(undo, "procedure_for", lambda _: ToyProcedure)
    setattr(live, "probe_member", probe)


def toy_kit(*, settings=b"journal: true\n", more=(), **manifest):
    unit = f"/etc/systemd/system/{OWN_UNIT}.service"
    files = {
        TOKEN_FILE: KitEntry("file", 0o640, content=TOKEN.encode()),
        "/etc/toy/link": KitEntry("link", 0o777, target="token"),
        unit: KitEntry("file", 0o644, content=f"[Service]\nExecStart={OWN_PROGRAM} serve\n".encode()),
        OWN_CONFIG: KitEntry("file", 0o600, content=settings),
    }
    directories = {"/etc": 0o755, "/etc/toy": 0o750, f"/etc/{OWN_UNIT}": 0o700}
    directories |= dict.fromkeys(["/etc/systemd", "/etc/systemd/system"], 0o755)
    described = {"kind": "k3s", "node": "cp1", "cluster_uid": kits.CLUSTER_UID} | manifest
    paths = {"coordinator-unit": unit, "coordinator-config": OWN_CONFIG}
    return Kit(
        KitManifest(paths=paths, coordinator_files=list(paths.values()), **described),
        {path: KitEntry("directory", mode) for path, mode in directories.items()} | files | dict(more),
    )


class ToyHost(FakeHost):
    """A host, and a store outside it that holds the snapshot. `here` runs a command in this process."""

    def __init__(self, directory, monkeypatch, node="cp1"):
        self.store = directory / "store" / "snapshots"
        self.store.mkdir(parents=True)
        identity, self.recipient = age_key(directory / "age.key")
        settings = {"etcd-snapshot-dir": self.store, "identity-file": identity}
        super().__init__(directory, node, ADDRESSES[node], settings)
        for path in ("/etc/hostname", "/var/lib/other"):
            kits.put(self.root, path, node)
        self.snapshot = self.store / "s-cp1-1700000000"
        self.snapshot.write_bytes(database(state="restored"))
        self.answers, self.patch = [], "from tests.recover import toy; toy.install()"
        install(monkeypatch.setattr, self.answers)
        monkeypatch.setattr(discovery, "ROOT", self.root)
        monkeypatch.setattr(Machine, "has_address", lambda _, address: address == self.address)
        monkeypatch.setattr(os, "fsync", lambda _: None)  # No test here cuts the power.
        monkeypatch.setenv("PATH", f"{self.bin}{os.pathsep}{os.environ['PATH']}")

    def fill(self, content=None, token=TOKEN):
        """Make it a running host."""
        kits.put(self.root, DATABASE, content or database(state="restored", later="present"))
        kits.put(self.root, TOKEN_FILE, token)
        self.unit("toy", active=True, enabled=True)
        self.unit(OWN_UNIT, active=True, enabled=True)
        return self

    def plan(self, kit=None, *, point=(), hosts=None, **changes):
        """Write a plan for cp1, cp2 and cp3, and return its file. A `kit` is stored for this host."""
        pinned = {}
        if kit:
            stored = asyncio.run(kits.store_kit(LocalStore(self.store, self.node), kit, self.recipient))
            pinned = {"kit": stored.label, "kit_sha256": stored.note.sha256}
        with snapshots.opened(database(state="restored")) as opened:
            facts = {"digest": state_digest(opened), "size": opened.size, "revision": 3, "keys": 2}
        facts |= {"snapshot": self.snapshot.name, "location": "s3://gone/f/s", "from_journal": False}
        planned = [
            PlannedHost(
                node=node,
                address=address,
                old_address=address,
                member=node,
                peer_url=f"http://{address}:2380",
                client_url=f"http://{address}:2379",
                **(pinned if node == self.node else {}),
            )
            for node, address in ADDRESSES.items()
        ]
        fields = {
            "id": "one",
            "created": datetime.now(UTC),
            "kind": "k3s",
            "cluster_uid": kits.CLUSTER_UID,
            "point": Point(**facts | {"time": datetime.now(UTC), "chosen": True} | dict(point)),
            "start_revision": START,
            "hosts": hosts or planned,
            "etcd_version": "3.6",
            "token_hashes": [token_hash(TOKEN)],
        }
        file = self.directory / f"plan-{len(list(self.directory.glob('plan-*')))}.json"
        write_plan(Plan(**fields | changes), file)
        return file

    def here(self, command, *args, code=0):
        config = write_config(self.directory / "config.yaml", self.settings)
        return invoke("recover", command, *args, "--config", config, code=code).output

    def state(self):
        """Return the files, but those that a recovery keeps for itself, and the state of the units."""
        return self.tree(leftovers=False), sorted(path.name for path in self.units.iterdir())

    def changing_calls(self):
        return [call for call in self.calls() if " is-" not in call]

    def revision(self, path=DATABASE):
        return snapshots.summary(self.path(path).read_bytes()).revision
