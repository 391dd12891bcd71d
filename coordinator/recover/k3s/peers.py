"""Asks the servers of a k3s or RKE2 cluster whether they have stopped, and which data they serve."""

import asyncio
from collections.abc import Iterable, Sequence
from urllib.parse import urlsplit

from coordinator.datastores.etcd.channels import Credentials
from coordinator.datastores.etcd.members import MemberProbe
from coordinator.datastores.etcd.probe import probe_member
from coordinator.recover.common import is_recovered, listens
from coordinator.recover.plan import Plan, PlannedHost, https_url
from coordinator.recover.procedure import ETCD_PORT


class Peers:
    """The servers of a plan. Each of the `accesses` is tried, since the CAs may have changed over time."""

    def __init__(self, plan: Plan, accesses: Iterable[Credentials | None], join_port: int) -> None:
        self._plan, self._join_port = plan, join_port
        self.accesses = list(dict.fromkeys(filter(None, accesses)))
        self.etcd_port = urlsplit(plan.hosts[0].client_url).port or ETCD_PORT

    async def ask(self, address: str) -> MemberProbe | None:
        """Return the state of this cluster's etcd member at an address, or None if none answers."""
        url = https_url(address, self.etcd_port)
        answers = await asyncio.gather(*(probe_member(url, access) for access in self.accesses))
        return next(filter(None, answers), None)

    async def answering(self, addresses: Iterable[str]) -> dict[str, MemberProbe]:
        """Ask at all addresses at once, and return the answers by address."""
        asked = list(addresses)
        answers = await asyncio.gather(*map(self.ask, asked))
        return {address: answer for address, answer in zip(asked, answers, strict=True) if answer}

    async def running(self, hosts: Sequence[PlannedHost]) -> list[PlannedHost]:
        """Return the hosts on which a server or an etcd listens. Without quorum, it may answer no call."""

        async def runs(host: PlannedHost) -> bool:
            ports = filter(None, (self._join_port, urlsplit(host.peer_url).port))
            return any(await asyncio.gather(*(listens(host.address, port) for port in ports)))

        found = await asyncio.gather(*map(runs, hosts))
        return [host for host, is_running in zip(hosts, found, strict=True) if is_running]

    async def have_joined(self, hosts: Sequence[PlannedHost]) -> bool:
        """Whether the first server serves the restored data, and each of the hosts that runs etcd votes."""
        first = self._plan.hosts[0]
        member = await self.ask(first.address)
        if not (member and member.quorum and is_recovered(self._plan, member)):
            return False
        voting = {address for m in member.members if m.name and not m.is_learner for address in m.hosts}
        all_vote = all(host.address in voting for host in hosts if host.member)
        return all_vote and await listens(first.address, self._join_port)
