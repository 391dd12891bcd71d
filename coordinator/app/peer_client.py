"""What the parts need from the coordinators on the other etcd nodes. `api.peers.Peers` does it over HTTP."""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from coordinator.backup.members.roster import Roster
from coordinator.backup.members.survey import PeerMembers
from coordinator.backup.models import Progress, Round, SaveRequest
from coordinator.datastores.etcd.members import Member
from coordinator.defrag.members import PeerUpkeep
from coordinator.defrag.service import PeerRuns
from coordinator.retention.models import Report
from coordinator.status.notifications.models import PeerReport


class PeerClient(PeerMembers, PeerUpkeep, PeerRuns, Protocol):
    """Calls the coordinators on the other etcd nodes. Only scope node has any."""

    async def save(self, member: Member, request: SaveRequest, progress: Progress) -> Round: ...

    async def can_write_journal(self, member: Member, destination: str = "") -> bool: ...

    async def exchange_notifications(self, member: Member, own: PeerReport) -> PeerReport: ...

    async def ask_all(self, roster: Roster, ask: Callable[[Any], Awaitable[Report]]) -> list[Report]: ...
