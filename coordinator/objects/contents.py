"""The objects of a snapshot, a moment or the live cluster. Values are kept only where they are asked for."""

import hashlib
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from pydantic import BaseModel

from coordinator.config.repositories import StoreName
from coordinator.core.threads import in_thread
from coordinator.core.times import Moment
from coordinator.datastores.bbolt import mvcc
from coordinator.datastores.bbolt.reader import Database
from coordinator.objects.selection import Ref
from coordinator.repository.repository import Repository
from coordinator.restore.config import RestoreConfig
from coordinator.restore.output_files import DraftFile, open_draft_file
from coordinator.restore.point_in_time import load_point
from coordinator.restore.temporary_etcd.workspace import workspace

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class ObjectSummary:
    size: int
    revision: int
    digest: bytes

    @classmethod
    def at(cls, entry: Any) -> "ObjectSummary":
        value = entry.value
        return cls(len(value), entry.mod_revision, hashlib.sha256(value).digest()[:16])


class Row(BaseModel):
    kind: str
    namespace: str
    name: str


class ObjectRow(Row):
    size: int
    revision: int


class InventoryGroup(BaseModel):
    kind: str
    namespace: str
    count: int
    size: int


class Inventory(BaseModel):
    groups: list[InventoryGroup]
    objects: list[ObjectRow]


class Difference(Row):
    change: Literal["added", "changed", "removed"]


def row_of(ref: Ref) -> dict[str, Any]:
    return {"kind": ref.resource, "namespace": ref.namespace, "name": ref.name}


def read_objects(draft: DraftFile, wanted: Callable[[Ref], bool], take: Callable[[Any], T]) -> dict[Ref, T]:
    """`take` gets each version's KeyValue, and the last one's result stays. Blocking."""
    found: dict[Ref, T] = {}
    database = Database(draft.descriptor)
    bucket = database.bucket(b"key")
    for key, value, _ in database.items(bucket) if bucket else ():
        entry = mvcc.decode(value)
        if value and wanted(ref := Ref.of_key(entry.key)):
            if mvcc.is_deletion(key):
                found.pop(ref, None)
            else:
                found[ref] = take(entry)
    return found


async def objects_at(
    snapshot: str,
    moment: Moment | None,
    stores: Mapping[StoreName, Repository],
    toolkit: RestoreConfig,
    wanted: Callable[[Ref], bool],
    take: Callable[[Any], T],
    *,
    skip_hash_check: bool = False,
) -> dict[Ref, T]:
    async with workspace(toolkit.work_directory) as space, open_draft_file(space.directory) as draft:
        await load_point(
            snapshot, moment, stores, await toolkit.keys(), draft, skip_hash_check=skip_hash_check
        )
        return await in_thread(read_objects, draft, wanted, take)


def inventory(objects: Mapping[Ref, ObjectSummary]) -> Inventory:
    counts, sizes = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for ref, glance in objects.items():
        counts[ref.resource, ref.namespace] += 1
        sizes[ref.resource, ref.namespace] += glance.size
    return Inventory(
        groups=[
            InventoryGroup(kind=kind, namespace=space, count=counts[kind, space], size=size)
            for (kind, space), size in sizes.most_common()
        ],
        objects=[
            ObjectRow(**row_of(ref), size=objects[ref].size, revision=objects[ref].revision)
            for ref in sorted(objects)
        ],
    )


def differences(old: Mapping[Ref, ObjectSummary], new: Mapping[Ref, ObjectSummary]) -> list[Difference]:
    return [
        Difference(
            **row_of(ref), change="added" if ref not in old else "removed" if ref not in new else "changed"
        )
        for ref in sorted(old.keys() | new.keys())
        if ref not in old or ref not in new or old[ref].digest != new[ref].digest
    ]
