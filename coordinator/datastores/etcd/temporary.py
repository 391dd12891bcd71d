"""Calls to a temporary etcd of our own.

It takes only a socket's path, so it cannot be aimed at a live member.
"""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
from aetcd import rpc

from coordinator.core.errors import PermanentError
from coordinator.datastores.etcd.channels import Credentials, explain
from coordinator.datastores.etcd.cluster import SnapshotSource
from coordinator.datastores.etcd.queries import alarm_name, reported_quota

_QUICK_SECONDS = 10
_READ_SECONDS = 600
_NEEDS_USER = (
    "this data has etcd's user authentication on, and we have no user; check a snapshot with "
    "'--depth pages', and rescue with 'etcdutl snapshot restore --skip-hash-check' on a copy of "
    "member/snap/db"
)


class NeedsUserError(PermanentError):
    """The data has etcd's user authentication on."""


class PrivateEtcd:
    def __init__(self, socket: str) -> None:
        self._socket = socket
        self.source = SnapshotSource(f"unix:{socket}", Credentials(), "", "", 0, 0, quorum=True)

    async def is_ready(self) -> bool:
        """Listing alarms goes through the log, so all earlier entries are applied when it answers."""
        try:
            await self._alarms()
        except NeedsUserError:  # Waiting would not help. Older versions list alarms without a user.
            raise
        except PermanentError:
            return False
        return True

    async def quota(self) -> int | None:
        """As its own metrics report it."""
        return await reported_quota(aiohttp.UnixConnector(self._socket), "http://localhost", _QUICK_SECONDS)

    async def count_keys(self, revision: int) -> tuple[int, int]:
        """The revision that it serves, and the number of keys at `revision`."""
        request = rpc.RangeRequest(key=b"\0", range_end=b"\0", count_only=True, revision=revision)
        async with self._channel("count the keys") as channel:
            answer = await rpc.KVStub(channel).Range(request, timeout=_READ_SECONDS)
        return answer.header.revision, answer.count

    async def hash_at(self, revision: int, compact_to: int) -> tuple[int, int]:
        """HashKV, and the compaction that it starts from. Hashes compare only where that is the same."""
        async with self._channel("hash its keys") as channel:
            if compact_to > 0:
                with contextlib.suppress(rpc.AioRpcError):  # It may be there already.
                    request = rpc.CompactionRequest(revision=compact_to, physical=True)
                    await rpc.KVStub(channel).Compact(request, timeout=_READ_SECONDS)
            stub = rpc.MaintenanceStub(channel)
            answer = await stub.HashKV(rpc.HashKVRequest(revision=revision), timeout=_READ_SECONDS)
        return answer.hash, answer.compact_revision

    async def defragment(self) -> None:
        """With no deadline: it takes what the size demands, and fails if the process dies."""
        async with self._channel("defragment") as channel:
            await rpc.MaintenanceStub(channel).Defragment(rpc.DefragmentRequest())

    async def clear_alarms(self) -> list[str]:
        alarms = await self._alarms()
        async with self._channel("clear an alarm") as channel:
            for alarm in alarms:
                request = rpc.AlarmRequest(
                    action=rpc.AlarmRequest.DEACTIVATE, memberID=alarm.memberID, alarm=alarm.alarm
                )
                await rpc.MaintenanceStub(channel).Alarm(request, timeout=_READ_SECONDS)
        return sorted({alarm_name(alarm.alarm) for alarm in alarms})

    async def _alarms(self) -> list[Any]:
        async with self._channel("list the alarms") as channel:
            request = rpc.AlarmRequest(action=rpc.AlarmRequest.GET)
            return list((await rpc.MaintenanceStub(channel).Alarm(request, timeout=_QUICK_SECONDS)).alarms)

    @contextlib.asynccontextmanager
    async def _channel(self, step: str) -> AsyncIterator[Any]:
        try:
            async with self.source.credentials.channel(self.source.url) as channel:
                yield channel
        except rpc.AioRpcError as error:
            if "user name is empty" in (error.details() or ""):
                raise NeedsUserError(f"the temporary etcd could not {step}: {_NEEDS_USER}") from None
            raise PermanentError(f"the temporary etcd could not {step}: {explain(error)}") from None
