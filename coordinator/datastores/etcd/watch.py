"""Watching the whole keyspace on one member, a whole revision at a time."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Iterator
from typing import Any

from aetcd import rpc

from coordinator.core.errors import PermanentError, TransientError
from coordinator.datastores.etcd.channels import explain
from coordinator.datastores.etcd.cluster import EtcdCluster, UnreachableError
from coordinator.datastores.etcd.queries import linearizable_read
from coordinator.datastores.revisions import Event, Revision

_CALL_SECONDS = 5
_SCAN_SECONDS = 300
_PAGE_KEYS = 200
_LEASES_AT_ONCE = 64
_EVERYTHING = {"key": b"\0", "range_end": b"\0"}
_DELETE = 1


class CompactedError(PermanentError):
    """etcd no longer has the revision."""


class MemberConnection:
    """A connection to a member that had quorum when it was opened. It only reads."""

    def __init__(self, channel: Any, url: str) -> None:
        self._channel = channel
        self._url = url

    async def position(self) -> tuple[str, int]:
        with self._explained():
            return await linearizable_read(self._channel, _CALL_SECONDS)

    async def watch(self, start: int) -> AsyncGenerator[tuple[list[Revision], set[int]], None]:
        """Batches of revisions, with the leases that they name.

        It has no deadline: watch `position` beside it.
        """
        call = rpc.WatchStub(self._channel).Watch(metadata=[("hasleader", "true")])
        number, events, leases = 0, list[Event](), set[int]()
        try:
            with self._explained():
                # In fragments, or catching up on large values would come as one message of gigabytes.
                request = rpc.WatchCreateRequest(**_EVERYTHING, start_revision=start, fragment=True)
                await call.write(rpc.WatchRequest(create_request=request))
                async for answer in call:
                    if answer.compact_revision:
                        raise CompactedError(
                            f"etcd has compacted its history up to revision {answer.compact_revision}"
                        )
                    if answer.canceled:
                        raise TransientError(f"etcd ended the watch: {answer.cancel_reason}")
                    seen, batch = time.time_ns() // 10**6, []
                    for event in answer.events:
                        entry = event.kv
                        if events and entry.mod_revision != number:
                            batch.append(Revision(number, seen, events))
                            events = []
                        number, deleted = entry.mod_revision, event.type == _DELETE
                        events.append(
                            (deleted, (rpc.KeyValue(key=entry.key) if deleted else entry).SerializeToString())
                        )
                        leases.add(entry.lease)
                    if events and not answer.fragment:
                        batch.append(Revision(number, seen, events))
                        events = []
                    if batch:
                        yield batch, leases - {0}
                        leases = leases if events else set()
            raise TransientError(f"{self._url} ended the watch")
        finally:
            call.cancel()

    async def granted_seconds(self, leases: Collection[int]) -> dict[int, int]:
        """A lease that has ended already is left out."""
        stub, waiting, granted = rpc.LeaseStub(self._channel), list(leases), {}
        with self._explained():
            for start in range(0, len(waiting), _LEASES_AT_ONCE):
                calls = [
                    stub.LeaseTimeToLive(rpc.LeaseTimeToLiveRequest(ID=lease), timeout=_CALL_SECONDS)
                    for lease in waiting[start : start + _LEASES_AT_ONCE]
                ]
                for answer in [await call for call in calls]:
                    if answer.grantedTTL > 0:
                        granted[answer.ID] = answer.grantedTTL
        return granted

    async def hash_at(self, revision: int) -> tuple[int, int, str] | None:
        """HashKV, the compaction that it starts from, and the member's version. None if that is compacted."""
        stub = rpc.MaintenanceStub(self._channel)
        with self._explained():
            version = (await stub.Status(rpc.StatusRequest(), timeout=_CALL_SECONDS)).version
            try:
                answer = await stub.HashKV(rpc.HashKVRequest(revision=revision), timeout=_SCAN_SECONDS)
            except rpc.AioRpcError as error:
                if "compacted" in str(error.details()):
                    return None
                raise
        return answer.hash, answer.compact_revision, version

    async def entries(self) -> AsyncIterator[list[Any]]:
        """Every KeyValue at one revision, in pages."""
        stub, key, (_, revision) = rpc.KVStub(self._channel), b"\0", await self.position()
        with self._explained():
            while True:
                request = rpc.RangeRequest(key=key, range_end=b"\0", limit=_PAGE_KEYS, revision=revision)
                page = await stub.Range(request, timeout=_SCAN_SECONDS)
                yield list(page.kvs)
                if not page.more:
                    return
                key = page.kvs[-1].key + b"\0"

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except rpc.AioRpcError as error:
            raise UnreachableError(f"etcd at {self._url}: {explain(error)}") from None
        except asyncio.InvalidStateError:
            raise UnreachableError(f"etcd at {self._url}: the connection ended") from None


@contextlib.asynccontextmanager
async def connect_to_member(
    etcd: EtcdCluster, distrusted: Collection[int] = ()
) -> AsyncIterator[MemberConnection]:
    url, credentials = await etcd.member_with_quorum(distrusted)
    async with credentials.channel(url, streaming=True) as channel:
        yield MemberConnection(channel, url)
