"""Puts this package's parts behind the interface of `datastores/live.py`."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import TypeVar

from coordinator.config.settings import Settings
from coordinator.core.disks import Disk
from coordinator.core.timeouts import Timeouts
from coordinator.datastores.etcd import stream
from coordinator.datastores.etcd.cluster import EtcdCluster, SnapshotSource
from coordinator.datastores.etcd.health import MemberHealth
from coordinator.datastores.etcd.members import Member, MemberHash, Membership, MemberState
from coordinator.datastores.etcd.watch import MemberConnection, connect_to_member

T = TypeVar("T")


class EtcdDatastore(EtcdCluster):
    """The etcd cluster that the settings name, with its members' health, snapshots and keys."""

    needs_scratch = False

    def __init__(self, settings: Settings, timeouts: Timeouts) -> None:
        files = settings.etcd_cacert, settings.etcd_cert, settings.etcd_key
        super().__init__(EtcdCluster.of(settings).endpoints, *files, timeouts)
        self._health = MemberHealth(settings, self)

    async def check_settings(self) -> None:
        await self.credentials()

    async def version(self, member: Member, membership: Membership, seconds: float) -> str:
        _, status = await self.find(member, membership, seconds, retry=False)
        return str(status.version)

    async def state(self, member: Member, membership: Membership, seconds: float) -> MemberState:
        return await self._health.state(member, membership, seconds)

    async def hash(self, state: MemberState, revision: int) -> MemberHash:
        return await self._health.hash(state, revision)

    async def read_snapshot(
        self,
        source: SnapshotSource,
        scratch: Disk,
        consume: Callable[[stream.CheckedStream], T],
        on_progress: Callable[[int], None],
    ) -> T:
        return await stream.read_snapshot(source, consume, on_progress)

    def connect(self) -> AbstractAsyncContextManager[MemberConnection]:
        return connect_to_member(self)
