"""The members, as etcd lists them."""

from dataclasses import dataclass
from urllib.parse import urlsplit

THIS_HOST = ("127.0.0.1", "localhost", "::1")


@dataclass(frozen=True)
class Member:
    id: int
    name: str
    client_urls: tuple[str, ...]
    is_learner: bool = False
    peer_urls: tuple[str, ...] = ()

    @property
    def hosts(self) -> tuple[str, ...]:
        """Where other nodes reach this one, best first."""
        hosts = filter(None, (urlsplit(url).hostname for url in self.peer_urls + self.client_urls))
        return tuple(sorted(hosts, key=lambda host: host in THIS_HOST))


@dataclass(frozen=True)
class Membership:
    cluster_id: str
    members: tuple[Member, ...]
    uid: str | None = None  # Of kube-system. Empty if etcd holds none, and None if that is not known.

    @property
    def voters(self) -> list[Member]:
        """A member has no name until it first starts, and no data either."""
        return [member for member in self.members if member.name and not member.is_learner]
