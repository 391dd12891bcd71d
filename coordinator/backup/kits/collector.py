"""Reads this host's kit and encrypts it. The kit is in the clear only here, and only in memory."""

import asyncio
import contextlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from coordinator.backup.kits import changes
from coordinator.backup.members.roster import Roster, Rosters
from coordinator.backup.versions import KnownVersions
from coordinator.config.server import discovery
from coordinator.config.settings import Settings
from coordinator.core.age import encrypt_bytes, parse_recipient
from coordinator.core.disks import disk_at, explain_disk_errors
from coordinator.core.errors import CoordinatorError, PermanentError, TransientError
from coordinator.datastores.etcd.members import Membership
from coordinator.datastores.live import Datastore
from coordinator.host.kit import KitMember, pack
from coordinator.host.kit_files import ClusterFacts, collect_kit
from coordinator.repository.kits import KitNote, StoredKit, sealed_note
from coordinator.repository.ownership import Cluster

_STATUS_SECONDS = 2.0
_SECOND = timedelta(seconds=1)  # A kit's name has whole seconds, and no two of a node share one.


@dataclass(frozen=True)
class SealedKit:
    """An encrypted kit and its note, as they go into every store."""

    note: KitNote
    encrypted: bytes = field(repr=False)


@dataclass(frozen=True)
class KitCollector:
    """Says which kit describes this host now: one that exists already, or a new one."""

    settings: Settings
    datastore: Datastore
    rosters: Rosters
    versions: KnownVersions
    is_recovering: Callable[[], bool]  # Whether a recovery of this host has begun and not ended. Blocking.

    async def collect(
        self, present: SealedKit | None, stored: Sequence[StoredKit], now: datetime
    ) -> SealedKit:
        """Read the host, and return its kit. Raises if it has none, or is in no state to give one.

        `present` is the last result, and `stored` what the stores are known to hold. If the host has not
        changed, the result is one of those. Readers take a node's newest kit, so an older one is not reused.
        """
        roster = await self.rosters.current()
        cluster = await self._confirmed(roster)
        own = [kit for kit in stored if kit.note.node == self.settings.node]
        notes = [*([present.note] if present else []), *(kit.note for kit in own)]
        # Without etcd's id, a clone's kit could not be told from ours.
        last = changes.last_of(notes[:1] if present and not cluster.etcd_id else notes, cluster)
        facts = await self._facts(roster, cluster, last or KitNote())
        # Not earlier than any other kit of this node, even if the clock was set back.
        time = max([now.replace(microsecond=0), *(note.time + _SECOND for note in notes)])
        etcd_id = cluster.etcd_id or (last.etcd_cluster_id if last else "")
        directory = discovery.ROOT / "etc"
        with explain_disk_errors("read the recovery kit from", directory):
            note, archive = await disk_at(directory).run(self._read, facts, etcd_id, time)

        if present and present.note == last and changes.is_unchanged(note, present.note):
            return present
        if last and changes.is_unchanged(note, last) and not changes.is_overtaken(last, notes):
            for kit in own:
                with contextlib.suppress(CoordinatorError):
                    if kit.label == last.label:
                        return SealedKit(last, await kit.read_checked())
            # No intact archive is left. Its replacement serves the same snapshots, so it gets the same place.
            note = note.model_copy(update={"time": last.time + _SECOND})
        elif refusal := changes.why_not_stored(note, last, cluster):
            raise PermanentError(f"the last recovery kit is not replaced, because {refusal[0]}", refusal[1])
        recipients = list(map(parse_recipient, note.recipients))
        encrypted = await asyncio.to_thread(encrypt_bytes, archive, recipients)
        return SealedKit(sealed_note(note, encrypted), encrypted)

    def _read(self, facts: ClusterFacts, etcd_id: str, time: datetime) -> tuple[KitNote, bytes]:
        """Return the note and the unencrypted archive of the host as it is now. Blocking."""
        kit = collect_kit(self.settings, facts)
        if self.is_recovering():  # Afterwards, so that one which began during the reading counts too.
            raise TransientError(
                "no recovery kit is made while a recovery of this host is unfinished",
                "run 'coordinator recover apply' or 'coordinator recover undo' to its end",
            )
        if kit is None:
            raise PermanentError(
                "recovery-kit-to is set, but no k3s, RKE2 or kubeadm control plane is found on this host",
                "run the coordinator on a control-plane host, and in a pod mount that host's files",
            )
        archive = pack(kit)
        return changes.note_for(kit, archive, etcd_id, self.settings.recovery_kit_to, time), archive

    async def _confirmed(self, roster: Roster) -> Cluster:
        """Return the cluster's identity, but nothing remembered: the host may have been set up anew."""
        cluster = await self.rosters.confirmed(roster.cluster)
        if cluster.revision:
            return cluster
        return Cluster(uid=roster.uid_given(None) or "")

    async def _facts(self, roster: Roster, cluster: Cluster, last: KitNote) -> ClusterFacts:
        """Return what the servers say. For one that is down, the last kit's values stay."""
        versions, members = await self.versions.given(roster.facts), last.member_details
        if cluster.revision or not members:
            # Without the Nodes, a member's name is only a guess at that of its node.
            known = {one.name: one.node for one in members} if roster.facts.etcd_nodes is None else {}
            members = [
                KitMember(name=one.name, node=known.get(one.name, node), peer_urls=list(one.peer_urls))
                for node, one in roster.members.items()
            ]
        return ClusterFacts(
            cluster_uid=cluster.uid or last.cluster_uid,
            kubernetes_version=versions.kubernetes or last.kubernetes_version,
            distribution_version=versions.distribution or last.distribution_version,
            etcd_version=await self._etcd_version(roster, last.etcd_version),
            members=members,
            node_arguments=parse_node_arguments(roster.facts.node_arguments.get(self.settings.node, "")),
        )

    async def _etcd_version(self, roster: Roster, last: str) -> str:
        """Return the version of this host's member, or of the first one if it has none, or else `last`."""
        own = roster.members.get(roster.own or self.settings.node)
        members = [own] if own else list(roster.members.values())
        for member in members[:1] if last else members:
            with contextlib.suppress(CoordinatorError):
                assert isinstance(roster.membership, Membership)
                return await self.datastore.version(member, roster.membership, _STATUS_SECONDS)
        return last


def parse_node_arguments(annotation: str) -> list[str] | None:
    """Parse a Node's node-args annotation. Return None if it is absent or no list of strings."""
    with contextlib.suppress(ValueError):
        if isinstance(found := json.loads(annotation), list) and all(isinstance(one, str) for one in found):
            return found
    return None
