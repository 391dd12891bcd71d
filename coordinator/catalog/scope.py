"""Decides which records this process may change: those of its own bucket and folder, and its own directory.

k3s, the other nodes' instances and instances with other S3 settings all write to the same catalog.
"""

from collections.abc import Iterable, Mapping

from coordinator.catalog.snapshot_file import Record, expired_failures, is_at
from coordinator.config.repositories import RecordKind, StoreName
from coordinator.core.names import DatastoreKind, is_snapshot_name
from coordinator.core.times import now
from coordinator.datastores.kinds import TRAITS
from coordinator.kube.facts import ClusterFacts
from coordinator.repository.copies import Copy
from coordinator.repository.repository import Repository
from coordinator.repository.sidecars import SHA256_KEY, Origin


class RecordScope:
    """The part of the catalog that this process is responsible for.

    `stores` holds only the stores whose copies get records. `kinds` maps the name of each to its kind of
    record, "local" or "s3". k3s's formats allow only one store of each kind. Both are empty if k3s knows
    no snapshots of the running `datastore`.
    """

    def __init__(
        self,
        stores: Mapping[StoreName, Repository],
        node: str,
        facts: ClusterFacts,
        datastore: DatastoreKind = "etcd",
    ) -> None:
        stores = stores if TRAITS[datastore].known_to_k3s else {}
        self.kinds = {name: kind for name, store in stores.items() if (kind := store.config.record_kind)}
        self.stores = {name: stores[name] for name in self.kinds}
        self.store_by_kind = {kind: stores[name] for name, kind in self.kinds.items()}
        self._node = node
        self._facts = facts

    def kind_of(self, copy: Copy) -> RecordKind | None:
        """Return the kind of a copy's record, or None if it gets none.

        A copy of SQLite gets none even after a move to etcd, or Rancher would offer to restore etcd from it.
        """
        return self.kinds.get(copy.store) if TRAITS[copy.datastore].known_to_k3s else None

    def owns(self, record: Record) -> bool:
        """Whether a record is about one of our stores, so that we may correct or remove it."""
        store = self.store_by_kind.get(record.store)
        if store is None or not is_snapshot_name(record.snapshot_name):
            return False
        here = record.location == store.location(record.snapshot_name)
        no_location = record.failed and not record.location
        if store.place:
            return (here or no_location) and is_at(record, store.place, by_location=here)
        if no_location:
            # The record names the member that failed, which need not be the node that tried to save it.
            return record.node == self._node or Origin.from_metadata(record.metadata) is not None
        return here and record.node == self._node

    def may_expire(self, record: Record) -> bool:
        """Whether a record is ours, or is a failure that any coordinator recorded.

        Otherwise a failure for a mistyped bucket would stay for ever once the setting is corrected.
        """
        return self.owns(record) or (record.failed and Origin.from_metadata(record.metadata) is not None)

    def expired_failures(self, records: Iterable[Record]) -> list[Record]:
        """Return the failure records that we should remove now, because they are too old or too many."""
        ours = [r for r in records if r.failed and not r.terminating and self.may_expire(r)]
        return expired_failures(ours, now())

    def is_obsolete(self, record: Record, copy: Copy | None, gets_record: bool) -> bool:
        """Whether this process should remove an ETCDSnapshotFile whose copy is gone or has another record.

        `copy` is the copy that `record` describes, or None if that is gone. Without a copy, the record is
        obsolete if this process `owns` it and it is not the record of a failed save.

        With a copy, the caller has found that the record's name is not the one that the copy's record should
        have, so it is a duplicate. It goes only if `gets_record` says that this node writes the rightly named
        one, so that the copy is never left with no record.
        """
        if record.terminating:
            return False
        if copy is None:
            return self.owns(record) and not record.failed
        return gets_record and (self.owns(record) or self.supersedes(copy, record))

    def supersedes(self, copy: Copy, record: Record) -> bool:
        """Whether `record` describes the local `copy`, but dates from before this node was renamed.

        That is so if it has the copy's location, size and SHA-256, and names a node that is no longer an etcd
        node, while this node is one.
        """
        nodes = self._facts.known.etcd_nodes
        return (
            self.kinds[copy.store] == "local"
            and nodes is not None
            and self._node in nodes
            and record.node not in nodes
            and (record.location, record.size) == (copy.location, copy.size)
            and record.metadata.get(SHA256_KEY, "") == copy.sha256
        )

    async def keeps_records_of(self, store: StoreName) -> bool:
        """Whether a store's copies get records from this node. Local ones do only on an etcd node.

        k3s deletes a local record that names no etcd node, and Rancher could not use it.
        """
        if self.kinds[store] == "s3":
            return True
        nodes = self._facts.known.etcd_nodes
        return self._node in (await self._facts.etcd_nodes() if nodes is None else nodes)
