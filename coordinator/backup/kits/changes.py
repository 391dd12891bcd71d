"""Decides whether what was just read from the host is a new kit, and whether it may be stored. No I/O."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from datetime import datetime

from coordinator.core import names
from coordinator.host.kit import Kit
from coordinator.repository.kit_notes import KitNote
from coordinator.repository.note_types import public_key
from coordinator.repository.ownership import Cluster

# The CAs and the service account key, as k3s, RKE2 and kubeadm name them.
_CLUSTER_KEY = re.compile(r"/(([^/]*-)?ca\.(crt|key)|sa\.key|service\.key)$")


def note_for(kit: Kit, archive: bytes, etcd_id: str, recipients: Sequence[str], time: datetime) -> KitNote:
    """Describe a kit. `archive` is the kit as it is packed, before encryption."""
    manifest, token = kit.manifest, (kit.read_role("token") or b"").decode(errors="replace").strip()
    keys = [kit.read(path) for path in kit.entries if _CLUSTER_KEY.search(path)]
    keys += [kit.read_role("encryption-config"), token.encode()]
    return KitNote(
        node=manifest.node,
        time=time,
        cluster_kind=manifest.kind,
        cluster_uid=manifest.cluster_uid,
        etcd_cluster_id=etcd_id,
        kubernetes_version=manifest.kubernetes_version,
        distribution_version=manifest.distribution_version,
        etcd_version=manifest.etcd_version,
        token_hash=names.token_hash(token) if token else "",
        members=[member.node for member in manifest.members],
        member_details=manifest.members,
        recipients=sorted(set(map(public_key, recipients))),
        missing=manifest.missing,
        kms_providers=manifest.kms_providers,
        content_digest=hashlib.sha256(archive).hexdigest(),
        key_digests=sorted({hashlib.sha256(key).hexdigest()[:12] for key in keys if key}),
    )


def last_of(notes: Iterable[KitNote], cluster: Cluster) -> KitNote | None:
    """Return the newest of one node's kits that may be of this cluster.

    A clone has the same UID and perhaps the same node names, so kits of this etcd cluster go first.
    """
    ours = [note for note in notes if note.sha256 and len({note.cluster_uid, cluster.uid} - {""}) <= 1]
    same_etcd = [note for note in ours if cluster.etcd_id and note.etcd_cluster_id == cluster.etcd_id]
    return max(same_etcd or ours, key=lambda note: note.time, default=None)


def is_unchanged(new: KitNote, last: KitNote) -> bool:
    """Whether two kits have the same content, recipients and etcd cluster."""
    same_etcd = new.etcd_cluster_id == last.etcd_cluster_id
    return same_etcd and new.content_digest == last.content_digest and new.recipients == last.recipients


def is_overtaken(last: KitNote, notes: Iterable[KitNote]) -> bool:
    """Whether the node has a later kit of the same cluster, as from a rollback that was undone since."""
    return any(
        note.sha256 and note.time > last.time and note.cluster_uid == last.cluster_uid for note in notes
    )


def why_not_stored(new: KitNote, last: KitNote | None, cluster: Cluster) -> tuple[str, str] | None:
    """Return the cause and the remedy if `new` comes from a broken host, and must not follow `last`.

    `cluster` has only what a server has just confirmed. A kit that has lost files is stored all the same if
    it has a key or recipient that `last` has not. Retention then keeps both.
    """
    if last is None:
        return None
    if last.cluster_uid and cluster.uid_absent:
        return "the datastore holds no kube-system namespace", "restore the cluster, or start its API server"
    if not cluster.uid and not (
        cluster.etcd_id and (cluster.etcd_id == last.etcd_cluster_id or not last.cluster_uid)
    ):
        cause = "neither the datastore nor the API server says which cluster the host belongs to"
        return cause, "bring the datastore back"
    lost = [item for item in new.missing if item not in last.missing]
    if lost and set(new.key_digests) <= set(last.key_digests) and new.recipients == last.recipients:
        more = f" and {len(lost) - 1} more" if len(lost) > 1 else ""
        return f"a new one would lack {lost[0]}{more}", "put that back, or let the coordinator read it"
    return None
