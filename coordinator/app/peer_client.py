"""What the parts need from the coordinators on the other etcd nodes. `api.peers.Peers` does it over HTTP."""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from coordinator.backup.members.roster import Roster
from coordinator.backup.models import Progress, Round, SaveRequest
from coordinator.datastores.etcd.members import Member, MemberHash, MemberState
from coordinator.retention.models import Report


class PeerClient(Protocol):
    """Calls the coordinators on the other etcd nodes. Only scope node has any."""

    async def save(self, member: Member, request: SaveRequest, progress: Progress) -> Round: ...

    async def member_state(self, member: Member) -> MemberState: ...

    async def member_hash(self, member: Member, revision: int, seconds: float) -> MemberHash: ...

    async def can_write_journal(self, member: Member) -> bool: ...

    async def ask_all(self, roster: Roster, ask: Callable[[Any], Awaitable[Report]]) -> list[Report]: ...
