"""Copies of snapshots: what is known of one, whether two are the same, and the rules for their names."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property

from coordinator.config.repositories import StoreName, is_shared
from coordinator.config.s3 import S3Place
from coordinator.core.errors import NameTakenError
from coordinator.core.names import (
    AGE_SUFFIX,
    NOTE_PREFIX,
    SQLITE_SUFFIX,
    ZIP_SUFFIX,
    DatastoreKind,
    check_snapshot_name,
    datastore_of,
    snapshot_of,
    time_in_name,
)
from coordinator.datastores.kinds import TRAITS
from coordinator.repository.note_types import Drill, Hold, Suspicion
from coordinator.repository.sidecars import SHA256_KEY, SIZE_KEY, Origin, encode_sidecar

_RANCHER_METADATA = "provisioning-cluster-spec"


@dataclass(frozen=True)
class Copy:
    """One snapshot as one store holds it."""

    store: StoreName
    name: str
    location: str
    size: int
    created: datetime  # The time in the name.
    node: str  # A record's nodeName: the node whose disk holds it, or the one in its label, or `NO_NODE`.
    metadata: Mapping[str, str] = field(default_factory=dict)  # The sidecar; empty without one.
    token_hash: str = ""
    cluster_uid: str = ""
    place: S3Place | None = None
    # From the store's notes, which only the functions in notes.py read.
    drill: Drill | None = None
    hold: Hold | None = None
    suspicion: Suspicion | None = None
    version: str = field(default="", compare=False)  # Changes whenever the stored bytes are written again.

    @property
    def shared(self) -> bool:
        """Whether it is in a store that other nodes and clusters may write to, not on a node's own disk."""
        return is_shared(self.store)

    @property
    def datastore(self) -> DatastoreKind:
        return datastore_of(self.name)

    @property
    def has_checksum(self) -> bool:
        """Whether its sidecar has a hash, or it is of a kind that carries its own."""
        return bool(self.sha256) or TRAITS[self.datastore].has_trailer

    @property
    def damaged(self) -> bool:
        """Whether a drill found it damaged, or its size shows that it is."""
        return self.wrong_size or (self.drill is not None and self.drill.result == "damaged")

    @property
    def wrong_size(self) -> bool:
        """Whether its size contradicts its sidecar."""
        if stated := self.metadata.get(SIZE_KEY):
            return stated != str(self.size)
        # Older sidecars give only the database's size, as it was a moment before the snapshot.
        plain = not self.name.endswith((ZIP_SUFFIX, AGE_SUFFIX))
        passed = self.drill is not None and self.drill.proven is not None
        return plain and not passed and self.origin is not None and self.size < self.origin.database_size // 2

    @property
    def flaw(self) -> str:
        """Why it is damaged or suspect. Empty if it is neither."""
        if self.wrong_size:
            return f"it has {self.size} bytes, which is not the size that its sidecar states"
        if self.drill and self.damaged:
            return self.drill.detail or "a drill found it so"
        return self.suspicion.reason if self.suspicion else ""

    @property
    def trusted(self) -> bool:
        """Whether nothing is known against it: it had quorum, and is neither damaged nor suspect."""
        return self.quorum and not self.damaged and self.suspicion is None

    @cached_property
    def origin(self) -> Origin | None:
        return Origin.from_metadata(self.metadata)

    @property
    def taken_from(self) -> str:
        """The node of the member that was read, which for a local copy need not be the node that holds it."""
        return self.origin.node if self.origin else self.node

    @property
    def quorum(self) -> bool:
        """Whether its member had quorum. Only our own sidecars can say no, so other copies count as yes."""
        return self.origin is None or self.origin.quorum

    @property
    def stated_uid(self) -> str:
        """The UID of the cluster that the copy came from: from the object's label, or else from the sidecar.

        A label is S3 user metadata, such as `k3s-cluster-id`. The sidecar is the fallback because a copying
        tool may have dropped the label, or the label may have the prefix of another distribution.
        """
        return self.cluster_uid or (self.origin.cluster_uid if self.origin else "")

    @property
    def sha256(self) -> str:
        """The SHA-256 of the stored bytes, as the sidecar states it. Empty for another program's copy."""
        return self.metadata.get(SHA256_KEY, "")

    @property
    def sidecar_digest(self) -> str:
        """A hash that changes whenever the sidecar's content does."""
        return hashlib.sha256(encode_sidecar(self.metadata)).hexdigest()[:16]


@dataclass(frozen=True)
class Failure:
    """A copy that should have been made, but was not."""

    copy: Copy  # As it would have been, with size 0.
    message: str
    time: datetime


def taken_under_rancher(copy: Copy | None) -> bool:
    """Whether the copy's sidecar has the cluster description that Rancher adds to every snapshot."""
    return copy is not None and _RANCHER_METADATA in copy.metadata


def same_snapshot(a: Copy, b: Copy) -> bool:
    """Whether two copies hold the same snapshot, so that one may replace the other or be deleted with it.

    When in doubt, they do not. Their names cannot tell. Two clusters with one node name and one schedule make
    the same names and the same round ids. And the copies of one snapshot may have different names: a remote
    one may be encrypted, or may have taken the next free second.
    """
    if of_different_clusters(a, b):
        return False
    if a.origin and b.origin:
        return same_origin(a.origin, b.origin)
    if a.origin or b.origin:
        # One has lost its sidecar, or is not ours. Only the label of an S3 object can still say whose it is.
        return bool(a.stated_uid and b.stated_uid) and _alike(a, b)
    return _alike(a, b)  # k3s records no origin.


def of_different_clusters(a: Copy, b: Copy) -> bool:
    """Whether two copies state different UIDs or different etcd cluster ids."""
    uids = {a.stated_uid, b.stated_uid} - {""}
    etcd_ids = {copy.origin.etcd_cluster_id for copy in (a, b) if copy.origin} - {""}
    return len(uids) > 1 or len(etcd_ids) > 1


def same_origin(a: Origin, b: Origin) -> bool:
    """Whether two sidecars describe one and the same read of one member."""

    def facts(origin: Origin) -> tuple[object, ...]:
        return (
            origin.prefix,
            origin.node,
            origin.round,
            origin.etcd_cluster_id,
            origin.cluster_uid,
            origin.revision_at_least,
            origin.database_size,
            origin.token_hash,
        )

    # A late upload by an older release leaves out the time of the read.
    return facts(a) == facts(b) and (a.read_began == b.read_began or not (a.read_began and b.read_began))


def _alike(a: Copy, b: Copy) -> bool:
    tokens = {a.token_hash, b.token_hash} - {""}
    return a.name == b.name and a.size == b.size and len(tokens) <= 1


def sqlite_names(name: str) -> list[str]:
    """Return the names of SQLite copies that a user may mean, who has left `.sqlite` out of `name`."""
    if datastore_of(name) == "sqlite":
        return []
    plain = snapshot_of(name).removesuffix(ZIP_SUFFIX) + SQLITE_SUFFIX
    return [plain + ZIP_SUFFIX] if name.endswith(ZIP_SUFFIX) else [plain, plain + ZIP_SUFFIX]


def checked_time(name: str) -> datetime:
    """Return the time in a snapshot's name. Any other name raises `UsageError`."""
    created = time_in_name(check_snapshot_name(name))
    assert created
    return created


def may_be_stale(sidecar_name: str, before: datetime) -> bool:
    """Whether a name in the metadata area is a sidecar's, not a note's, and holds a time before `before`."""
    created = time_in_name(sidecar_name)
    return created is not None and created < before and not sidecar_name.startswith(NOTE_PREFIX)


def was_left_by(sidecar: Mapping[str, str], round_id: str) -> bool:
    """Whether this program wrote the sidecar and, unless `round_id` is empty, did so in that round."""
    origin = Origin.from_metadata(sidecar)
    return origin is not None and round_id in ("", origin.round)


def name_taken(location: str) -> NameTakenError:
    """Return the error for a name that other bytes already hold."""
    return NameTakenError(
        f"cannot write {location}: another snapshot holds that name", "save under a new one"
    )


def oldest_first(copies: Iterable[Copy]) -> list[Copy]:
    return sorted(copies, key=lambda copy: (copy.created, copy.name))
