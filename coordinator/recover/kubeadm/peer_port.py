"""Asks etcd members on their peer port which cluster they belong to.

A member that has had no quorum since it started serves no clients, but it answers there.
"""

import asyncio
import contextlib
import http.client
import json
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from coordinator.core.network import client_context
from coordinator.core.threads import in_thread
from coordinator.recover.common import PROBE_SECONDS, listens
from coordinator.recover.kubeadm.addresses import as_address, endpoint_of, host_of
from coordinator.recover.kubeadm.layout import Layout


async def is_open(url: str) -> bool:
    """Whether something accepts connections at a URL's host and port."""
    return await listens(*endpoint_of(url))


async def open_among(urls: Mapping[str, str]) -> dict[str, str]:
    """Return those of some named URLs at which something accepts connections."""
    answers = await asyncio.gather(*map(is_open, urls.values()))
    return {name: url for (name, url), answer in zip(urls.items(), answers, strict=True) if answer}


@dataclass(frozen=True)
class Membership:
    """The cluster that an etcd member belongs to."""

    cluster_id: int
    voters: dict[str, str]  # Peer URLs by name.
    have_run: set[str]  # The peer URLs of the members that have been part of a quorum.


@dataclass(frozen=True)
class Caller:
    """Asks as this host's member would. `read` returns the content of a host's file, and may block."""

    own: Layout
    read: Callable[[str], bytes | None]

    async def ask(self, peer_url: str) -> Membership | None:
        """Return None unless a member answers that has a certificate from the cluster's CA."""
        try:
            return await in_thread(self._ask, peer_url)
        except (OSError, http.client.HTTPException, ValueError, LookupError, TypeError, AttributeError):
            return None

    async def ask_each(self, peer_urls: Mapping[str, str]) -> dict[str, Membership]:
        """Return the answers that came, by the names of the URLs."""
        answers = await asyncio.gather(*map(self.ask, peer_urls.values()))
        return {name: answer for name, answer in zip(peer_urls, answers, strict=True) if answer}

    def _ask(self, peer_url: str) -> Membership:
        # An empty host has these only in its kit, and Python loads a key only from a file. It has no name.
        with tempfile.TemporaryFile(buffering=0) as file:
            path = f"/proc/self/fd/{file.fileno()}"
            file.write(self.read(self.own.etcd_ca) or b"")
            context = client_context(path)
            file.seek(0)
            file.truncate()
            file.write(b"\n".join(self.read(part) or b"" for part in self.own.peer_certificate))
            context.load_cert_chain(path, password="")
        # etcd compares the caller's address with its certificate.
        source = as_address(host_of(self.own.peer_url))
        connection = http.client.HTTPSConnection(
            *endpoint_of(peer_url),
            timeout=PROBE_SECONDS,
            source_address=(source, 0) if source else None,
            context=context,
        )
        with contextlib.closing(connection):
            connection.request("GET", "/members")
            reply = connection.getresponse()
            members = [member for member in json.loads(reply.read(1 << 20)) if not member.get("isLearner")]
            return Membership(
                int(reply.headers["X-Etcd-Cluster-ID"], 16),
                {member.get("name") or f"{member['id']:x}": member["peerURLs"][0] for member in members},
                {url for member in members if member.get("clientURLs") for url in member["peerURLs"]},
            )
