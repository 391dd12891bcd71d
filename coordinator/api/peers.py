"""Calls the coordinators on the other etcd nodes, the peers. Only scope node has any."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Awaitable, Callable

from coordinator.api.client import ApiClient, NoGateError, connect_to_url
from coordinator.backup.members.roster import Roster, Rosters
from coordinator.backup.models import Progress, Round, SaveRequest
from coordinator.config.settings import Settings
from coordinator.config.values import split_address
from coordinator.core.errors import CoordinatorError, NotFoundError, UnavailableError, UsageError
from coordinator.datastores.etcd.members import THIS_HOST, Member, MemberHash, MemberSpace, MemberState
from coordinator.datastores.kinds import TRAITS
from coordinator.defrag.models import Defrag, DefragRequest, MemberRequest, MemberResult
from coordinator.retention.models import Report
from coordinator.status.notifications.models import PeerReport

_POLL_SECONDS = 1.0


class Peers:
    """Calls the coordinator that runs on a given etcd member's node.

    A peer is expected on its member's host, with the same port, TLS setting and api-token as this instance.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    async def save(self, member: Member, request: SaveRequest, progress: Progress) -> Round:
        """Have the peer save its member, and return its finished round. `progress` is updated meanwhile."""
        async with self._connect(member) as peer:
            try:
                part = await peer.start_round(request)
            except NoGateError:  # The asking instance then drills and holds what it can.
                part = await peer.start_round(request.model_copy(update={"verify": False, "hold": None}))
            while part.status == "running":
                for theirs in part.progress:
                    for field in ("total", "received", "stored", "uploaded"):
                        setattr(progress, field, getattr(theirs, field))
                part = await peer.get_round(part.id, _POLL_SECONDS)
        return part

    async def member_state(self, member: Member) -> MemberState:
        async with self._connect(member) as peer:
            return await peer.member_state()

    async def member_hash(self, member: Member, revision: int, seconds: float) -> MemberHash:
        async with self._connect(member) as peer:
            return await peer.member_hash(revision, seconds)

    async def member_space(self, member: Member) -> MemberSpace:
        async with self._connect(member) as peer:
            return await peer.member_space()

    async def defrag_member(self, member: Member, request: MemberRequest, seconds: float) -> MemberResult:
        async with self._connect(member) as peer:
            return await peer.defrag_member(request, seconds)

    async def start_defrag(self, member: Member, request: DefragRequest) -> Defrag:
        async with self._connect(member) as peer:
            return await peer.start_defrag(request)

    async def get_defrag(self, member: Member, run_id: str, wait: float) -> Defrag:
        async with self._connect(member) as peer:
            return await peer.get_defrag(run_id, wait)

    async def exchange_notifications(self, member: Member, own: PeerReport) -> PeerReport:
        async with self._connect(member) as peer:
            return await peer.exchange_notifications(own)

    async def check_alive(self, member: Member) -> None:
        async with self._connect(member) as peer:
            await peer.check_alive()

    async def can_write_journal(self, member: Member, destination: str = "") -> bool:
        """Whether the member's peer writes the journal or is on standby. False if it is unreachable.

        That is in the named destination or, without a name, in the main store.
        """
        try:
            async with self._connect(member) as peer:
                return (await peer.journal_state()).of(destination).state in ("standby", "writing")
        except CoordinatorError:
            return False

    async def ask_all(self, roster: Roster, ask: Callable[[ApiClient], Awaitable[Report]]) -> list[Report]:
        """Call `ask` on all peers at once. A peer that cannot be asked gives a report with that error."""

        async def ask_one(node: str) -> Report:
            try:
                async with self._connect(roster.members[node]) as peer:
                    # Without this, a frozen peer would get the long timeout that real work needs.
                    await peer.check_alive()
                    return await ask(peer)
            except NotFoundError:
                return Report()
            except CoordinatorError as error:
                return Report(errors=[f"{node} was left out: {error}"])

        if isinstance(roster.membership, CoordinatorError):
            return [Report(errors=[f"the other nodes were left out: {roster.membership}"])]
        return await asyncio.gather(*(ask_one(node) for node in roster.members if node != roster.own))

    @contextlib.asynccontextmanager
    async def _connect(self, member: Member) -> AsyncIterator[ApiClient]:
        settings = self._settings
        if not member.hosts:
            raise UnavailableError(
                f"member {member.name} advertises no address at which to reach its coordinator"
            )
        host = f"[{member.hosts[0]}]" if ":" in member.hosts[0] else member.hosts[0]
        scheme, port = "https" if settings.api_tls_cert else "http", split_address(settings.api_listen)[1]
        token = await asyncio.to_thread(settings.secret, "api-token")
        async with connect_to_url(f"{scheme}://{host}:{port}", token, settings.api_tls_ca) as client:
            yield client


async def require_reachable(settings: Settings, rosters: Rosters) -> None:
    """Raise `UsageError` if api-listen is not an address at which the peers will call this instance."""
    host, port = split_address(settings.api_listen)
    if (host in ("0.0.0.0", "::") and port) or not TRAITS[settings.datastore].has_members:
        return
    roster = await rosters.current()
    called = roster.members[roster.own].hosts[:1] if roster.own else ()
    if called:
        reachable = not (await _addresses(host)).isdisjoint(await _addresses(called[0]))
    else:
        reachable = host not in THIS_HOST
    if not (reachable and port):
        where = called[0] if called else "its member's host"
        raise UsageError(
            f"with scope node, peers call this instance at {where}, "
            "on the port that they listen on themselves, "
            f"so api-listen {settings.api_listen} is out of their reach",
            "use 0.0.0.0 or that host, and one fixed port",
        )


async def _addresses(host: str) -> set[str]:
    """Return the host's IP addresses, or just the host if it cannot be resolved."""
    try:
        found = await asyncio.wait_for(
            asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM), 5
        )
    except OSError:
        return {host}
    return {str(entry[4][0]) for entry in found}
