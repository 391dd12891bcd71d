"""One interface to the running cluster's datastore, whether it is etcd or a k3s server's SQLite database.

SQLite appears as a cluster of one member that always has quorum. So rounds, retention and the status treat
both alike.
"""

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol, TypeVar

from coordinator.config.settings import Settings
from coordinator.core.disks import Disk
from coordinator.core.names import DatastoreKind
from coordinator.core.timeouts import TIMEOUTS, Timeouts
from coordinator.datastores.etcd.cluster import SnapshotSource
from coordinator.datastores.etcd.datastore import EtcdDatastore
from coordinator.datastores.etcd.members import Member, MemberHash, Membership, MemberState

T = TypeVar("T")


class SnapshotStream(Protocol):
    """A snapshot's bytes. Iterating blocks, and raises before the end if they are not whole."""

    @property
    def sha256(self) -> str:
        """The SHA-256 in hex of all the bytes. Valid only after the last of them."""

    def __iter__(self) -> Iterator[bytes]: ...


class KeyReader(Protocol):
    """A connection through which the datastore's keys are read."""

    async def has_key(self, key: bytes) -> bool: ...

    def entries(self, revision: int | None = None) -> AsyncIterator[Sequence[Any]]:
        """Yield every KeyValue at `revision`, or else at the current one, in pages."""


class Datastore(Protocol):
    """Where the running cluster keeps its data. It only reads, and its errors are `CoordinatorError`s."""

    kind: DatastoreKind
    needs_scratch: bool  # Whether a snapshot is first built in a temporary file of its size.
    endpoints: tuple[str, ...]  # For messages.
    last_known: Membership | None  # From the last `discover` that succeeded.

    async def check_settings(self) -> None:
        """Raise `UsageError` for settings with which it can never be reached."""

    async def discover(self) -> Membership: ...

    async def position(self) -> tuple[str, int, str | None]:
        """Return the cluster's id, a revision that includes every earlier write, and kube-system's UID."""

    async def member_on_this_host(self) -> int | None: ...

    async def version(self, member: Member, membership: Membership, seconds: float) -> str:
        """Return the member's version of etcd, which is empty if it is none."""

    async def state(self, member: Member, membership: Membership, seconds: float) -> MemberState:
        """Return what the member reports about itself. A failure is returned in `error`, not raised."""

    async def hash(self, state: MemberState, revision: int) -> MemberHash:
        """Return the hash by which several members are compared."""

    async def prepare(self, member: Member, membership: Membership) -> SnapshotSource:
        """Reach a member, so that a snapshot of it holds every earlier write."""

    async def read_snapshot(
        self,
        source: SnapshotSource,
        scratch: Disk,
        consume: Callable[[SnapshotStream], T],
        on_progress: Callable[[int], None],
    ) -> T:
        """Pass a snapshot's bytes to `consume`, which runs in a thread, and return its result.

        `scratch` is the disk for a temporary file. `on_progress` gets the bytes read so far.
        """

    def connect(self) -> AbstractAsyncContextManager[KeyReader]: ...


def open_datastore(settings: Settings, timeouts: Timeouts = TIMEOUTS) -> Datastore:
    """Return the datastore that the settings name. Nothing is read yet."""
    if settings.sqlite_file:
        from coordinator.datastores.sqlite.live import SqliteDatastore  # etcd's users need no SQLite library.

        return SqliteDatastore(settings.sqlite_file, settings.node, settings.disk_reserve)
    return EtcdDatastore(settings, timeouts)
