"""The servers, the three instances and the operator's laptop of a soak."""

import contextlib
import http.client
import json
import os
import secrets
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from coordinator.rig import binaries, process
from coordinator.rig.cluster import Rig
from coordinator.rig.fill import fill
from coordinator.rig.instance import Instance
from coordinator.rig.process import RigError
from tests.soak.disks import Disk
from tests.soak.names import SCHEDULED
from tests.support.fault_proxy import FaultProxy
from tests.support.hanging import Mount

NODES = ("n1", "n2", "n3")
OUTAGES = (OSError, http.client.HTTPException, RigError)  # What a call to a server under a fault raises.
RETENTION = 3
DRILL_SECONDS = 60
JOURNAL_SECONDS = 300
# k3s's own, under our prefix and old enough for any retention.
FOREIGN = [f"{SCHEDULED}-n1-{1_600_000_000 + hour * 3600}" for hour in range(RETENTION + 2)]
# The key that a corrupt member serves wrong. It is written once, before the journal starts.
CANARY, RIGHT, WRONG = b"/canary", b"the-canary-is-right", b"the-canary-is-wrong"


@dataclass(frozen=True)
class Setup:
    """The sizes and settings that differ between kinds of run."""

    tick_seconds: int = 10
    filler_megabytes: float = 5  # n3 does not zip, so its uploads have several parts once etcd has grown.
    settings: dict = field(default_factory=dict)  # For every instance, by their public names.
    etcd_tls: bool = True


# For short runs. Most of a run's time goes into waiting for ticks, and much of its CPU time into moving the
# database.
SMALL = Setup(tick_seconds=5, filler_megabytes=0.5, etcd_tls=False)


@dataclass
class World:
    """Everything that a soak has started. Get it from `open_world`."""

    rig: Rig
    setup: Setup
    s3: FaultProxy  # Between the instances and S3.
    instances: dict[str, Instance]
    disks: dict[str, Disk]
    mounts: dict[str, Mount]  # Each node's snapshot directory, which can be made to hang.
    survivor: str  # Its instance is never killed, so that a leak has time to show.
    laptop: Instance  # For commands only. It has the bucket and the age key, and cannot reach the cluster.
    laptop_link: FaultProxy
    key_file: Path
    launched: float  # No instance ran before this time.


@contextlib.contextmanager
def open_world(directory, setup, *, may_mount, bug=None):
    with contextlib.ExitStack() as stack:
        rig = Rig(directory, tls=setup.etcd_tls)
        rig.kube.extra_args.append("--etcd-compaction-interval=1m")
        disks = {node: Disk(rig.scratch / node, may_mount=may_mount) for node in NODES}
        for disk in disks.values():
            stack.callback(disk.close)
        stack.enter_context(rig)
        proxy, link = (stack.enter_context(FaultProxy(rig.minio.url)) for _ in range(2))
        _leave_foreign_copies(rig)
        fill(rig.etcd, setup.filler_megabytes)
        rig.etcdctl("put", CANARY.decode(), RIGHT.decode())
        process.run([binaries.find("age-keygen"), "-o", key_file := directory / "backup.key"])
        recipient = process.run([binaries.find("age-keygen"), "-y", key_file]).stdout.strip()

        port, token, launched = rig.subnet.port(), secrets.token_hex(16), time.time()
        instances, mounts = {}, {}
        for node in NODES:
            settings = rig.settings(
                node,
                scope="node",
                api_token=token,
                api_listen=f"{rig.etcd[node].host}:{port}",
                log_format="json",
                etcd_s3_endpoint=proxy.endpoint,
                etcd_snapshot_name=SCHEDULED,
                etcd_snapshot_compress=node != "n3",
                etcd_snapshot_schedule_cron=f"@every {setup.tick_seconds}s",
                etcd_snapshot_retention=RETENTION,
                etcd_snapshot_reconcile_interval=f"{setup.tick_seconds}s",
                encrypt_to=recipient,
                identity_file=key_file,
                drill_schedule_cron=f"@every {DRILL_SECONDS}s",
                journal=True,
                journal_interval="1s",
                journal_retention=f"{JOURNAL_SECONDS}s",
            )
            home = directory / "instances" / node
            mounts[node] = Mount(rig.snapshot_dir(node), home / "mount")
            instances[node] = _coordinator(home, settings | setup.settings, bug, mounts[node].env)
            rig.instances.append(instances[node].start(wait=False))
        for instance in instances.values():
            instance.wait_ready()
        laptop = _coordinator(directory / "laptop", _laptop_settings(rig, link, key_file), bug, {})
        survivor = _second_by_id(rig)
        yield World(rig, setup, proxy, instances, disks, mounts, survivor, laptop, link, key_file, launched)


def _coordinator(directory, settings, bug, env):
    instance = Instance(directory, settings)
    search = [env.get("PYTHONPATH"), str(Path(__file__).parents[2])]
    instance.env |= env | {"PYTHONPATH": os.pathsep.join(filter(None, search))}
    if bug:
        instance.program = (sys.executable, "-m", "tests.soak.bugs", bug)
    return instance


def _laptop_settings(rig, link, key_file):
    return rig.settings(
        "laptop",
        kube=False,
        etcd_endpoints=f"https://{rig.subnet.host(102)}:{rig.subnet.port()}",  # Nothing listens there.
        etcd_s3_endpoint=link.endpoint,
        identity_file=key_file,
    )


def _leave_foreign_copies(rig):
    directory = rig.snapshot_dir("n1")
    sidecars = directory.parent / ".metadata"
    directory.mkdir()
    sidecars.mkdir()
    for name in FOREIGN:
        rig.etcdctl("snapshot", "save", directory / name, node="n1")
        (sidecars / name).write_text('{"saved-by": "k3s"}')
        for key, file in ((f".metadata/{name}", sidecars / name), (name, directory / name)):
            rig.minio.client.put_object(Bucket=rig.bucket, Key=f"{rig.folder}/{key}", Body=file.read_bytes())


def _second_by_id(rig):
    """Return the node with the second lowest member id.

    The first records the journal. So that one can be killed, and the survivor takes over from it.
    """
    members = json.loads(rig.etcdctl("member", "list", "--write-out=json"))["members"]
    return sorted(members, key=lambda member: member["ID"])[1]["name"].partition("-")[0]
