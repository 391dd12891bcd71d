"""Which records this process may judge: those of its own bucket and folder, and of its own directory."""

from collections.abc import Iterable, Mapping

from coordinator.catalog.snapshot_file import Record, expired_failures, is_at
from coordinator.config.repositories import StoreName
from coordinator.core.names import is_snapshot_name
from coordinator.core.times import now
from coordinator.kube.facts import ClusterFacts
from coordinator.repository.copies import Copy
from coordinator.repository.repository import Repository
from coordinator.repository.sidecars import SHA256_KEY, Origin


class RecordScope:
    def __init__(self, stores: Mapping[StoreName, Repository], node: str, facts: ClusterFacts) -> None:
        self.stores = stores
        self._node = node
        self._facts = facts

    def covers(self, record: Record) -> bool:
        store = self.stores.get(record.store)
        if store is None or not is_snapshot_name(record.snapshot_name):
            return False
        here = record.location == store.location(record.snapshot_name)
        nowhere = record.failed and not record.location
        if store.place:
            return (here or nowhere) and is_at(record, store.place, by_location=here)
        if nowhere:
            # It names the member that failed, which need not be the node that tried to save it.
            return record.node == self._node or Origin.from_metadata(record.metadata) is not None
        return here and record.node == self._node

    def tends(self, record: Record) -> bool:
        """Also a coordinator's failure for another bucket, or a mistyped one would leave it for ever."""
        return self.covers(record) or (record.failed and Origin.from_metadata(record.metadata) is not None)

    def expired_failures(self, records: Iterable[Record]) -> list[Record]:
        return expired_failures(
            [r for r in records if r.failed and not r.terminating and self.tends(r)], now()
        )

    def supersedes(self, copy: Copy, record: Record) -> bool:
        """Whether `record` is about this very file, under a name that the node no longer has."""
        nodes = self._facts.known.etcd_nodes
        return (
            copy.store == "local"
            and nodes is not None
            and self._node in nodes
            and record.node not in nodes
            and (record.location, record.size) == (copy.location, copy.size)
            and record.metadata.get(SHA256_KEY, "") == copy.sha256
        )

    async def keeps_records_of(self, store: StoreName) -> bool:
        """k3s deletes a local record that names no etcd node, and Rancher could not use it."""
        if store == "s3":
            return True
        nodes = self._facts.known.etcd_nodes
        return self._node in (await self._facts.etcd_nodes() if nodes is None else nodes)
