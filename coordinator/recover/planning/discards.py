"""Counts what a recovery discards: the objects that were created, changed or deleted after its point."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, Field

from coordinator.core.errors import PermanentError
from coordinator.core.threads import in_thread
from coordinator.core.times import format_time
from coordinator.datastores.etcd.channels import Credentials
from coordinator.datastores.live import Datastore
from coordinator.objects.contents import ObjectSummary, differences, read_objects
from coordinator.objects.scans import ObjectScan
from coordinator.objects.selection import OTHER, Ref
from coordinator.recover.live import live_objects
from coordinator.recover.planning.point import LoadedPoint, PointLoader
from coordinator.recover.quorum import LiveCluster
from coordinator.restore.output_files import open_draft_file

_NAMED = 5  # Of each kind and change.
# These change all the time, and their controllers write them again.
_NOISE = frozenset(
    {"events", "leases", "masterleases", "peerserverleases", "ranges", "etcdsnapshotfiles.k3s.cattle.io"}
)
_NOISY_OBJECTS = frozenset(
    {Ref("", OTHER, "compact_rev_key")}
    | {Ref("kube-system", "configmaps", f"{name}-etcd-snapshots") for name in ("k3s", "rke2")}
)


class Changed(BaseModel):
    """How many objects of one kind had one sort of change, and the first few of them."""

    count: int = 0
    names: list[str] = Field(default_factory=list, description="As NAMESPACE/NAME, or NAME.")


class KindChanges(BaseModel):
    """What happened to the objects of one kind after the point. The recovery reverses it."""

    kind: str
    created: Changed = Field(default_factory=Changed)
    changed: Changed = Field(default_factory=Changed)
    deleted: Changed = Field(default_factory=Changed)


class Discards(BaseModel):
    """The differences between the point and the latest state that is known."""

    compared_with: str = Field(description="The live cluster, the journal's end or the newest snapshot.")
    live: bool
    revision: int = Field(description="Of that state.")
    kinds: list[KindChanges]


async def against_live(
    objects: Mapping[Ref, ObjectSummary], live: LiveCluster, accesses: Sequence[Credentials]
) -> Discards:
    """Compare a point's objects with those of the running cluster."""
    kinds = await in_thread(changes_between, objects, await live_objects(live, accesses, matters))
    return Discards(compared_with="the running cluster", live=True, revision=live.best.revision, kinds=kinds)


async def against_datastore(
    objects: Mapping[Ref, ObjectSummary], datastore: Datastore, revision: int
) -> Discards:
    """Compare a point's objects with those in this host's own database at `revision`."""
    scan = ObjectScan(matters, ObjectSummary.at)
    async with datastore.connect() as reader:
        await scan.read_member(reader, revision)
    kinds = await in_thread(changes_between, objects, scan.found)
    return Discards(compared_with="this host's database", live=True, revision=revision, kinds=kinds)


async def against_backups(
    objects: Mapping[Ref, ObjectSummary], point: LoadedPoint, loader: PointLoader, directory: Path
) -> Discards:
    """Compare a point's objects with the newest state in the stores, which is loaded in `directory`."""
    async with open_draft_file(directory) as draft:
        newest = await replace(loader, before_reading=None).newest(draft)
        if newest.summary.cluster_uid != point.summary.cluster_uid:
            raise PermanentError("the newest backup is of another cluster")
        is_earlier = newest.time is None or point.time is None or newest.time <= point.time
        if is_earlier and newest.summary.revision < point.summary.revision:
            raise PermanentError("the stores have nothing later")
        later = await in_thread(read_objects, draft, matters, ObjectSummary.at)
    what = "the journal's end" if newest.loaded.window else "the newest snapshot"
    return Discards(
        compared_with=f"{what} ({format_time(newest.time)})" if newest.time else what,
        live=False,
        revision=newest.summary.revision,
        kinds=await in_thread(changes_between, objects, later),
    )


def matters(ref: Ref) -> bool:
    """Whether a change of this object is worth telling the user about."""
    return ref.resource not in _NOISE and ref not in _NOISY_OBJECTS


def changes_between(
    point: Mapping[Ref, ObjectSummary], later: Mapping[Ref, ObjectSummary]
) -> list[KindChanges]:
    """Group the differences that matter by kind."""
    kinds: dict[str, KindChanges] = {}
    for one in differences(point, later):
        if matters(Ref(one.namespace, one.kind, one.name)):
            kind = kinds.setdefault(one.kind, KindChanges(kind=one.kind))
            group = {"added": kind.created, "changed": kind.changed, "removed": kind.deleted}[one.change]
            group.count += 1
            if group.count <= _NAMED:
                group.names.append(f"{one.namespace}/{one.name}" if one.namespace else one.name)
    return [kinds[name] for name in sorted(kinds)]
